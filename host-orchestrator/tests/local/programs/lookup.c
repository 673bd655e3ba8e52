// Given a character set, converts to it and looks a user up, both through modules that glibc loads.
#include <iconv.h>
#include <nss.h>
#include <pwd.h>
#include <stdio.h>

int main(int count, char **arguments)
{
    if (count < 2)
        return 0;
    char text[] = "\xe6\x97\xa5\xe6\x9c\xac", converted[16] = "", *from = text, *to = converted;
    size_t left = sizeof text - 1, room = sizeof converted - 1;
    iconv(iconv_open(arguments[1], "UTF-8"), &from, &left, &to, &room);
    __nss_configure_lookup("passwd", "compat");
    struct passwd *user = getpwuid(0);
    printf("%s %s\n", converted, user ? user->pw_name : "nobody");
    return left || !user;
}
