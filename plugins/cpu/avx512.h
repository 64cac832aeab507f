// Only functions marked KERNEL or INLINE use AVX-512, so the library loads on any x86-64 processor.
#pragma once
#include <immintrin.h>

#define KERNEL static __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#define INLINE KERNEL inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

// The first `count` of 16 lanes.
INLINE __mmask16 first_lanes(long count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1u << count) - 1; }
