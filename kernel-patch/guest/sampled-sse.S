/* sampled.S for a processor without XSAVE, and so without AVX. */
#define SSE_ONLY
#include "sampled.S"
