// Only functions with one of these three marks use AVX-512, so the library loads on any x86-64 processor.
#pragma once
#include <immintrin.h>

#define SHARED_KERNEL __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#define KERNEL static SHARED_KERNEL
#define INLINE KERNEL inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

// The first `count` of 16 lanes.
INLINE __mmask16 first_lanes(long count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1u << count) - 1; }

// Weights that are read once bypass the last cache, which then keeps the K/V cache and the interpreter.
enum { FETCH_NOTHING, FETCH_ONCE, FETCH_TO_KEEP };

INLINE int fetch_for(long row, long rows) { return row ? FETCH_NOTHING : rows <= 6 ? FETCH_ONCE : FETCH_TO_KEEP; }

// The 256 bytes that will be needed 8 KiB from now.
INLINE void fetch_ahead(const void* at, int how) {
  const char* ahead = (const char*)at + 8192;
  if (how == FETCH_ONCE)
    UNROLLED for (int line = 0; line < 4; ++line) _mm_prefetch(ahead + 64 * line, _MM_HINT_NTA);
  if (how == FETCH_TO_KEEP)
    UNROLLED for (int line = 0; line < 4; ++line) _mm_prefetch(ahead + 64 * line, _MM_HINT_T0);
}
