// build: cc -O2 -mno-red-zone
// A return address may be secret, as when a context that was saved beside a secret is switched to.
#include "../../../include/cfx.h"
#include "show.h"

__attribute__((noipa)) static int answer(int length)
{
    cfx_classify((char *)__builtin_frame_address(0) + 8, length);
    return length;
}

int main(void)
{
    for (int length = 1; length <= 8; length++) {
        int sum = 0;
        for (int round = 0; round < 200; round++)
            sum += answer(length);
        SHOW(sum);
    }
}
