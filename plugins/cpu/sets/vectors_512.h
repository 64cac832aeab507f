// The vector layer on AVX-512. A `count` is of the first lanes, and may be any number.
#pragma once
#include "x86.h"

typedef __m512 Floats;
typedef __m512i Ints;

// How many rows a tile has, and how many vectors of columns then fit the registers.
enum { FLOAT_ROWS = 6, FLOAT_DEPTH = 192, INTEGER_ROWS = VNNI ? 6 : 4, STATE_VECTORS = 4 };
#define FLOAT_VECTORS(rows) 4
#define INTEGER_VECTORS(rows) 4

INLINE __mmask16 first_lanes(int64_t count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1u << count) - 1; }

INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats load(const float* x) { return _mm512_loadu_ps(x); }
INLINE Floats load_first(const float* x, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), x); }
INLINE Floats load_halves(const void* x) { return _mm512_cvtph_ps(_mm256_loadu_si256(x)); }
INLINE Floats load_first_halves(const void* x, int64_t count) {
  return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), x));
}
INLINE void store(float* y, Floats x) { _mm512_storeu_ps(y, x); }
INLINE void store_first(float* y, Floats x, int64_t count) { _mm512_mask_storeu_ps(y, first_lanes(count), x); }
INLINE void store_past_caches(float* y, Floats x) { _mm512_stream_ps(y, x); }  // To a whole cache line.
INLINE void store_halves(void* y, Floats x) { _mm256_storeu_si256(y, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
INLINE Floats subtract(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
INLINE Floats multiply(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
INLINE Floats divide(Floats a, Floats b) { return _mm512_div_ps(a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }  // b, if either is NaN
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats absolute(Floats x) { return _mm512_abs_ps(x); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}
INLINE Floats swap_neighbours(Floats x) { return _mm512_permute_ps(x, 0xb1); }
INLINE Floats bits_to_exponent(Floats x) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23)); }
INLINE float sum_of(Floats x) { FOLD(add, _mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)); }
INLINE float greatest_of(Floats x) { FOLD(max, _mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)); }

INLINE Ints splat_int(int32_t x) { return _mm512_set1_epi32(x); }
INLINE Ints load_ints(const void* x) { return _mm512_loadu_si512(x); }
INLINE Ints to_ints(Floats x) { return _mm512_cvtps_epi32(x); }
INLINE Floats to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
INLINE void store_bytes(void* y, Ints x) { _mm_storeu_si128(y, _mm512_cvtsepi32_epi8(x)); }
INLINE Ints nibbles(Ints x, int high) { return _mm512_and_si512(high ? _mm512_srli_epi32(x, 4) : x, _mm512_set1_epi8(15)); }

#if VNNI
// Adds to each lane the products of its four unsigned and four signed bytes.
INLINE Ints add_dot(Ints sum, Ints codes, Ints x) {
  // GCC copies the intrinsic's accumulator to another register at each step, which spills a full tile.
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
  return sum;
}
#else
// vpmaddubsw saturates at 16 bits, which a magnitude times a signed byte from -127 on stays within.
typedef struct {
  Ints magnitudes;
  __mmask64 positive;
} Signed;

INLINE Signed to_signed(Ints codes) {
  return (Signed){_mm512_abs_epi8(_mm512_xor_si512(codes, _mm512_set1_epi8(-128))), _mm512_movepi8_mask(codes)};
}
INLINE Ints add_widened(Ints sum, Ints pairs) { return _mm512_add_epi32(sum, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))); }
INLINE Ints add_signed_dot(Ints sum, Signed w, Ints x) {
  Ints negated = _mm512_sub_epi8(_mm512_setzero_si512(), x);
  return add_widened(sum, _mm512_maddubs_epi16(w.magnitudes, _mm512_mask_blend_epi8(w.positive, negated, x)));
}
INLINE Ints add_pairs(Ints pairs, Ints codes, Ints x) { return _mm512_add_epi16(pairs, _mm512_maddubs_epi16(codes, x)); }
#endif

// Makes the compiler finish a sum here, and not hold its terms in registers that a tile has no room for.
#define SETTLE(x) __asm__ volatile("" : "+v"(x))
