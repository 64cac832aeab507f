// The VNNI kernels of one width, with vpdpbusd written out as Intel's manual defines it.
#define KERNELS emulated
#define VNNI 1
#define add_dot unused_instruction
#if WIDE
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"
#include "sets/vectors_512.h"
#else
#define TARGET "avx2,fma,f16c"
#include "sets/vectors_256.h"
#endif
#undef add_dot

KERNEL Ints add_dot(Ints sum, Ints codes, Ints x) {
  for (int i = 0; i < 64; ++i) ((int32_t*)&sum)[i / 4] += ((uint8_t*)&codes)[i] * ((int8_t*)&x)[i];
  return sum;
}

#include "kernels/kernels.h"

#define STANDS_FOR(name) void name(const Run*, const Stage*, int64_t, int64_t) __attribute__((alias("emulated")));
STANDS_FOR(kernels_avx2) STANDS_FOR(kernels_avx_vnni) STANDS_FOR(kernels_avx512) STANDS_FOR(kernels_avx512_vnni)
