// The vector layer on AVX2, two registers to a vector. vectors_512.h has the comments.
#pragma once
#include "x86.h"

typedef struct {
  __m256 low, high;
} Floats;
typedef struct {
  __m256i low, high;
} Ints;

enum { FLOAT_ROWS = 6, FLOAT_DEPTH = 64, INTEGER_ROWS = VNNI ? 6 : 4, STATE_VECTORS = 2 };
#define FLOAT_VECTORS(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)
#define INTEGER_VECTORS(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)

#define BOTH(type, f, a) (type){f(a.low), f(a.high)}
#define BOTH2(type, f, a, b) (type){f(a.low, b.low), f(a.high, b.high)}
#define BOTH3(type, f, a, b, c) (type){f(a.low, b.low, c.low), f(a.high, b.high, c.high)}

INLINE __m256i first_lanes(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE Floats splat(float x) { return (Floats){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE Floats load(const float* x) { return (Floats){_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }
INLINE Floats load_first(const float* x, int64_t count) {
  if (__builtin_expect(count >= 16, 1)) return load(x);
  return (Floats){_mm256_maskload_ps(x, first_lanes(count)), _mm256_maskload_ps(x + 8, first_lanes(count - 8))};
}
INLINE Floats load_halves(const void* x) {
  return (Floats){_mm256_cvtph_ps(_mm_loadu_si128(x)), _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)x + 1))};
}
INLINE Floats load_first_halves(const void* x, int64_t count) {
  if (count == 8) return (Floats){_mm256_cvtph_ps(_mm_loadu_si128(x)), _mm256_setzero_ps()};
  uint16_t halves[16] = {0};
  if (count > 0) memcpy(halves, x, 2 * (count < 16 ? count : 16));
  return load_halves(halves);
}
INLINE void store(float* y, Floats x) { _mm256_storeu_ps(y, x.low), _mm256_storeu_ps(y + 8, x.high); }
INLINE void store_first(float* y, Floats x, int64_t count) {
  if (__builtin_expect(count >= 16, 1)) store(y, x);
  else _mm256_maskstore_ps(y, first_lanes(count), x.low), _mm256_maskstore_ps(y + 8, first_lanes(count - 8), x.high);
}
INLINE void store_past_caches(float* y, Floats x) { _mm256_stream_ps(y, x.low), _mm256_stream_ps(y + 8, x.high); }
INLINE void store_halves(void* y, Floats x) {
  _mm_storeu_si128(y, _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128((__m128i*)y + 1, _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT));
}

#define ABSOLUTE(x) _mm256_andnot_ps(_mm256_set1_ps(-0.f), x)
#define LESS(a, b) _mm256_cmp_ps(a, b, _CMP_LT_OQ)
#define SWAPPED(x) _mm256_permute_ps(x, 0xb1)
#define EXPONENT(x) _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23))
INLINE Floats add(Floats a, Floats b) { return BOTH2(Floats, _mm256_add_ps, a, b); }
INLINE Floats subtract(Floats a, Floats b) { return BOTH2(Floats, _mm256_sub_ps, a, b); }
INLINE Floats multiply(Floats a, Floats b) { return BOTH2(Floats, _mm256_mul_ps, a, b); }
INLINE Floats divide(Floats a, Floats b) { return BOTH2(Floats, _mm256_div_ps, a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return BOTH3(Floats, _mm256_fmadd_ps, a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return BOTH2(Floats, _mm256_max_ps, a, b); }
INLINE Floats minimum(Floats a, Floats b) { return BOTH2(Floats, _mm256_min_ps, a, b); }
INLINE Floats absolute(Floats x) { return BOTH(Floats, ABSOLUTE, x); }
INLINE Floats square_root(Floats x) { return BOTH(Floats, _mm256_sqrt_ps, x); }
INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  const Floats less = BOTH2(Floats, LESS, a, b);
  return BOTH3(Floats, _mm256_blendv_ps, otherwise, then, less);
}
INLINE Floats swap_neighbours(Floats x) { return BOTH(Floats, SWAPPED, x); }
INLINE Floats bits_to_exponent(Floats x) { return BOTH(Floats, EXPONENT, x); }
INLINE float sum_of(Floats x) { FOLD(add, x.low, x.high); }
INLINE float greatest_of(Floats x) { FOLD(max, x.low, x.high); }

INLINE Ints splat_int(int32_t x) { return (Ints){_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
INLINE Ints load_ints(const void* x) { return (Ints){_mm256_loadu_si256(x), _mm256_loadu_si256((const __m256i*)x + 1)}; }
INLINE Ints to_ints(Floats x) { return BOTH(Ints, _mm256_cvtps_epi32, x); }
INLINE Floats to_floats(Ints x) { return BOTH(Floats, _mm256_cvtepi32_ps, x); }
INLINE void store_bytes(void* y, Ints x) {
  const __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32(x.low, x.high), 0xd8);
  _mm_storeu_si128(y, _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)));
}
#define NIBBLES(x) _mm256_and_si256(high ? _mm256_srli_epi32(x, 4) : x, _mm256_set1_epi8(15))
INLINE Ints nibbles(Ints x, int high) { return BOTH(Ints, NIBBLES, x); }

#if VNNI
INLINE Ints add_dot(Ints sum, Ints codes, Ints x) {
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.low) : "x"(codes.low), "x"(x.low));
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.high) : "x"(codes.high), "x"(x.high));
  return sum;
}
#else
typedef struct {
  Ints magnitudes, signs;
} Signed;

#define CENTRED(x) _mm256_xor_si256(x, _mm256_set1_epi8(-128))
#define ADD_WIDENED(sum, pairs) _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
#define ADD_PAIRS(pairs, codes, x) _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, x))
INLINE Signed to_signed(Ints codes) {
  const Ints centred = BOTH(Ints, CENTRED, codes);
  return (Signed){BOTH(Ints, _mm256_abs_epi8, centred), centred};
}
INLINE Ints add_widened(Ints sum, Ints pairs) { return BOTH2(Ints, ADD_WIDENED, sum, pairs); }
INLINE Ints add_signed_dot(Ints sum, Signed w, Ints x) {
  const Ints flipped = BOTH2(Ints, _mm256_sign_epi8, x, w.signs);
  return add_widened(sum, BOTH2(Ints, _mm256_maddubs_epi16, w.magnitudes, flipped));
}
INLINE Ints add_pairs(Ints pairs, Ints codes, Ints x) { return BOTH3(Ints, ADD_PAIRS, pairs, codes, x); }

// Without VNNI, many rows go a fifth faster or more in 16 bits, where a tile has the registers for six of them.
#define WIDENS_BYTES 1
#define WIDENED(x) _mm256_srai_epi16(odd ? x : _mm256_slli_epi16(x, 8), 8)
INLINE Ints as_ints(Floats x) { return BOTH(Ints, _mm256_castps_si256, x); }
INLINE Ints widened(Ints x, int odd) { return BOTH(Ints, WIDENED, x); }
INLINE Ints add_short_dot(Ints sum, Ints w, const int32_t* pair) {  // Twelve sums leave the compiler no register to waste.
  __m256i x, product;
  __asm__("vpbroadcastd %6, %2; vpmaddwd %2, %4, %3; vpaddd %3, %0, %0; vpmaddwd %2, %5, %2; vpaddd %2, %1, %1"
          : "+x"(sum.low), "+x"(sum.high), "=&x"(x), "=&x"(product)
          : "x"(w.low), "x"(w.high), "m"(*pair));
  return sum;
}
#endif

#define SETTLE(x) __asm__ volatile("" : "+x"((x).low), "+x"((x).high))
