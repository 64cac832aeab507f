// What the vector layers for x86-64 share. A layer gives `Floats` and `Ints` of 16 lanes, whatever its registers hold,
// and rounds as every other does. So all instruction sets give the same bits.
//
// Only functions with these marks use the set's instructions, so the library loads on any x86-64 processor.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define TARGETED __attribute__((target(TARGET)))
#define KERNEL static TARGETED __attribute__((noinline))
#define INLINE static TARGETED inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE float from_half(uint16_t x) { return _cvtsh_ss(x); }

// Returns what `restore_denormals` takes.
INLINE unsigned flush_denormals(void) {
  const unsigned mode = _mm_getcsr();
  return _mm_setcsr(mode | _MM_FLUSH_ZERO_ON), mode;
}
INLINE void restore_denormals(unsigned mode) { _mm_setcsr(mode); }

// Other threads see what `store_past_caches` wrote only after this.
INLINE void finish_stores(void) { _mm_sfence(); }

#define FOLD(kind, low, high)                                                                   \
  const __m256 eight = _mm256_##kind##_ps(low, high);                                           \
  __m128 four = _mm_##kind##_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)); \
  four = _mm_##kind##_ps(four, _mm_movehl_ps(four, four));                                      \
  return _mm_cvtss_f32(_mm_##kind##_ss(four, _mm_movehdup_ps(four)))
