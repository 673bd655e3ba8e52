/* convert [CHARSET]: does nothing, or loads a gconv module and the unwinder and converts a word. */
#include <execinfo.h>
#include <iconv.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    if (argc < 2)
        return 0;
    char word[] = "\xe6\x97\xa5\xe6\x9c\xac", converted[16] = "";
    char *from = word, *to = converted;
    size_t unread = sizeof word - 1, room = sizeof converted - 1;
    iconv_t converter = iconv_open(argv[1], "UTF-8");
    if (converter == (iconv_t)-1 || iconv(converter, &from, &unread, &to, &room))
        return 1;
    void *frames[2];
    printf("%s %d\n", converted, backtrace(frames, 2));
    return 0;
}
