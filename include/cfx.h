/* Optional annotations for cfx. They are no-ops in a program that is neither analysed nor hardened,
 * and need no library. */
#ifndef CFX_H
#define CFX_H

#include <stddef.h>

#if defined(__x86_64__) && defined(__GNUC__)
/* A seven-byte nop that cfx recognises, with the range in rdi and rsi. */
#define CFX_MARKER_(kind, address, length) \
    __asm__ __volatile__(".byte 0x0f, 0x1f, 0x80, " #kind ", 0x78, 0x66, 0x63" \
                         : : "D"(address), "S"(length) : "memory")
#else
#define CFX_MARKER_(kind, address, length) ((void)(address), (void)(length))
#endif

/* The bytes are secret from here on, as is everything computed from them. */
static __inline__ void cfx_classify(const void *address, size_t length)
{
    CFX_MARKER_(0x01, address, length);
}

/* The bytes are public from here on: a signature, a ciphertext, a public key. */
static __inline__ void cfx_declassify(const void *address, size_t length)
{
    CFX_MARKER_(0x02, address, length);
}

#undef CFX_MARKER_

#endif
