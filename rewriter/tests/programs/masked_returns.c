// build: cc -O2 -mno-red-zone
// A return address may be secret, as when a context that was saved beside a secret is switched to.
#include "../../../include/cfx.h"
#include "show.h"

__attribute__((noipa)) static int answer(int length)
{
    cfx_classify((char *)__builtin_frame_address(0) + 8, length);
    return length;
}

// With the stack `skew` bytes off, the callee's push shares a granule with its return address.
__attribute__((noipa)) static long push_and_pop(long value, long skew)
{
    __asm__("sub %1, %%rsp; call 1f; jmp 2f\n"
            "1: push %0; pop %0; ret\n"
            "2: add %1, %%rsp"
            : "+&r"(value)
            : "r"(skew)
            : "cc", "memory");
    return value;
}

int main(void)
{
    for (int length = 1; length <= 8; length++) {
        int sum = 0;
        for (int round = 0; round < 200; round++)
            sum += answer(length);
        SHOW(sum);
    }
    static long secret = 3;
    cfx_classify(&secret, sizeof secret);
    for (int skew = 1; skew < 8; skew++) {
        int sum = 0;
        for (int round = 0; round < 200; round++)
            sum += push_and_pop(secret, skew);
        SHOW(sum);
    }
}
