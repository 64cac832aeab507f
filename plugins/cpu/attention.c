// Causal attention over a cache that is written in place. The softmax is kept up block by block of keys,
// so no score matrix is ever stored. The head size is a multiple of 16.
#include <math.h>
#include <string.h>

#include "avx512.h"
#include "kernels.h"

enum { QUERIES = 64, KEYS = 96, TILED_FROM = 12 };

// For x <= 0, to about one unit in the last place. NaN stays NaN.
INLINE __m512 exponential(__m512 x) {
  const __mmask16 kept = _mm512_cmp_ps_mask(x, _mm512_set1_ps(-80), _CMP_NLT_UQ);
  x = _mm512_maskz_mov_ps(kept, x);
  const __m512 n = _mm512_roundscale_ps(_mm512_mul_ps(x, _mm512_set1_ps(1.44269504f)), _MM_FROUND_TO_NEAREST_INT);
  x = _mm512_fnmadd_ps(n, _mm512_set1_ps(0.693359375f), x);  // ln 2 in two parts, of which this one is exact
  x = _mm512_fnmadd_ps(n, _mm512_set1_ps(-2.12194440e-4f), x);
  static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  __m512 sum = _mm512_set1_ps(1.f / 5040);
  UNROLLED for (int i = 0; i < 7; ++i) sum = _mm512_fmadd_ps(sum, x, _mm512_set1_ps(taylor[i]));
  return _mm512_maskz_scalef_ps(kept, sum, n);
}

// One head of one token of qkv, times `scale`, and turned to its position if `rotate`.
INLINE void read_head(const Attention* a, int64_t sequence, int64_t t, int64_t head, int rotate, float scale,
                      float* restrict to) {
  const int64_t size = a->size, half = size / 2;
  const float* x = a->qkv + ((sequence * a->length + t) * (a->heads + 2 * a->kv_heads) + head) * size;
  if (!rotate || !a->cos) {
    for (int64_t i = 0; i < size; ++i) to[i] = x[i] * scale;
    return;
  }
  const int64_t at = LEAST(a->positions[sequence] + t, a->table_rows - 1) * half;
  for (int64_t i = 0; i < half; ++i) {
    to[i] = (x[i] * a->cos[at + i] - x[half + i] * a->sin[at + i]) * scale;
    to[half + i] = (x[half + i] * a->cos[at + i] + x[i] * a->sin[at + i]) * scale;
  }
}

static inline int64_t cache_offset(const Attention* a, int64_t sequence, int64_t head) {
  return (sequence * a->kv_heads + head * a->kv_heads / a->heads) * a->capacity * a->size;
}

KERNEL void write_cache(void* data, size_t task) {
  const Attention* a = data;
  const int64_t sequence = task / a->kv_heads, head = task % a->kv_heads;
  for (int64_t t = 0; t < a->length; ++t) {
    const int64_t at = (task * a->capacity + a->positions[sequence] + t) * a->size;
    read_head(a, sequence, t, a->heads + head, 1, 1, a->keys + at);
    read_head(a, sequence, t, a->heads + a->kv_heads + head, 0, 1, a->values + at);
  }
}

// One query, with the lanes across a head's channels. It reads K and V once, as fast as memory gives them.
INLINE void one_query(const Attention* a, int64_t sequence, int64_t head, int64_t t, const int vectors) {
  const int64_t size = 16 * vectors, count = a->positions[sequence] + t + 1;
  const float *keys = a->keys + cache_offset(a, sequence, head), *values = a->values + cache_offset(a, sequence, head);
  const float slope = a->slopes ? a->slopes[head] : 0;
  _Alignas(64) float q[MAX_HEAD_SIZE], scores[16];
  read_head(a, sequence, t, head, 1, a->scale, q);
  __m512 out[MAX_HEAD_SIZE / 16], total = _mm512_setzero_ps();
  UNROLLED for (int v = 0; v < vectors; ++v) out[v] = _mm512_setzero_ps();
  float peak = -INFINITY;
  for (int64_t start = 0; start < count; start += 16) {
    const int live = LEAST(16, count - start);
    for (int j = 0; j < live; ++j) {
      const int64_t at = (start + j) * size;
      __m512 sum = _mm512_setzero_ps();
      UNROLLED for (int v = 0; v < vectors; ++v) {
        _mm_prefetch((const char*)(keys + at + 16 * (size + v)), _MM_HINT_T0);
        _mm_prefetch((const char*)(values + at + 16 * (size + v)), _MM_HINT_T0);
        sum = _mm512_fmadd_ps(_mm512_load_ps(q + 16 * v), _mm512_loadu_ps(keys + at + 16 * v), sum);
      }
      scores[j] = _mm512_reduce_add_ps(sum) - slope * (count - 1 - start - j);
    }
    const __m512 found = _mm512_mask_load_ps(_mm512_set1_ps(-INFINITY), first_lanes(live), scores);
    const float largest = _mm512_reduce_max_ps(found);
    if (largest > peak) {
      const __m512 shrink = exponential(_mm512_set1_ps(peak - largest));
      UNROLLED for (int v = 0; v < vectors; ++v) out[v] = _mm512_mul_ps(out[v], shrink);
      total = _mm512_mul_ps(total, shrink), peak = largest;
    }
    const __m512 weights = exponential(_mm512_sub_ps(found, _mm512_set1_ps(peak)));
    total = _mm512_add_ps(total, weights);
    _mm512_store_ps(scores, weights);
    for (int j = 0; j < live; ++j)
      UNROLLED for (int v = 0; v < vectors; ++v)
        out[v] = _mm512_fmadd_ps(_mm512_set1_ps(scores[j]), _mm512_loadu_ps(values + (start + j) * size + 16 * v), out[v]);
  }
  float* y = a->y + ((sequence * a->length + t) * a->heads + head) * size;
  const __m512 share = _mm512_set1_ps(1 / _mm512_reduce_add_ps(total));
  UNROLLED for (int v = 0; v < vectors; ++v) _mm512_storeu_ps(y + 16 * v, _mm512_mul_ps(out[v], share));
}

KERNEL void few_queries(void* data, size_t task) {
  const Attention* a = data;
  const int64_t sequence = task / a->heads, head = task % a->heads;
  for (int64_t t = 0; t < a->length; ++t) {
    if (a->size == 64) one_query(a, sequence, head, t, 4);  // Constant sizes keep the sums in registers.
    else if (a->size == 128) one_query(a, sequence, head, t, 8);
    else one_query(a, sequence, head, t, a->size / 16);
  }
}

typedef __m512 Lanes[QUERIES / 16];  // one value for each query of a tile

// out[r] = out[r] * keep + sum over k of x[r * across + k * along] * y[k], for `rows` values of r.
INLINE void accumulate(Lanes* out, const __m512* keep, const float* x, int64_t across, int64_t along, const Lanes* y,
                       int64_t depth, const int rows) {
  Lanes sums[6];
  UNROLLED for (int r = 0; r < rows; ++r)
    UNROLLED for (int v = 0; v < 4; ++v) sums[r][v] = keep ? _mm512_mul_ps(out[r][v], keep[v]) : _mm512_setzero_ps();
  for (int64_t k = 0; k < depth; ++k)
    UNROLLED for (int r = 0; r < rows; ++r) {
      const __m512 factor = _mm512_set1_ps(x[r * across + k * along]);
      UNROLLED for (int v = 0; v < 4; ++v) sums[r][v] = _mm512_fmadd_ps(factor, y[k][v], sums[r][v]);
    }
  UNROLLED for (int r = 0; r < rows; ++r)
    UNROLLED for (int v = 0; v < 4; ++v) out[r][v] = sums[r][v];
}

// Up to 64 queries, with the lanes across the queries: K and V need no transposing, and softmax no shuffles.
KERNEL void many_queries(void* data, size_t task) {
  const Attention* a = data;
  const int64_t tiles = (a->length + QUERIES - 1) / QUERIES, size = a->size;
  const int64_t sequence = task / tiles / a->heads, head = task / tiles % a->heads, first = task % tiles * QUERIES;
  const int64_t live = LEAST(QUERIES, a->length - first), position = a->positions[sequence] + first;
  const float *keys = a->keys + cache_offset(a, sequence, head), *values = a->values + cache_offset(a, sequence, head);
  const __m512 slope = _mm512_set1_ps(a->slopes ? a->slopes[head] : 0), masked = _mm512_set1_ps(-INFINITY);
  const __m512 lane = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);

  Lanes q[size], out[size], scores[KEYS], peak, total, shrink;
  memset(q, 0, sizeof q), memset(out, 0, sizeof out);
  for (int64_t i = 0; i < live; ++i) {
    float row[MAX_HEAD_SIZE];
    read_head(a, sequence, first + i, head, 1, a->scale, row);
    for (int64_t d = 0; d < size; ++d) ((float*)q[d])[i] = row[d];
  }
  for (int v = 0; v < 4; ++v) peak[v] = masked, total[v] = _mm512_setzero_ps();

  for (int64_t start = 0; start < position + live; start += KEYS) {
    const int64_t count = LEAST(KEYS, position + live - start);
    int64_t j = 0;
    for (; j + 6 <= count; j += 6) accumulate(scores + j, NULL, keys + (start + j) * size, size, 1, q, size, 6);
    for (; j < count; ++j) accumulate(scores + j, NULL, keys + (start + j) * size, size, 1, q, size, 1);
    for (int v = 0; v < 4; ++v) {
      for (j = 0; j < count && (a->slopes || start + count > position); ++j) {
        const __m512 distance = _mm512_add_ps(lane, _mm512_set1_ps(position + 16 * v - start - j));
        const __mmask16 ahead = _mm512_cmp_ps_mask(distance, _mm512_setzero_ps(), _CMP_LT_OQ);
        scores[j][v] = _mm512_mask_mov_ps(_mm512_fnmadd_ps(slope, distance, scores[j][v]), ahead, masked);
      }
      __m512 largest = peak[v], sum = _mm512_setzero_ps();
      for (j = 0; j < count; ++j) largest = _mm512_max_ps(largest, scores[j][v]);
      for (j = 0; j < count; ++j)
        sum = _mm512_add_ps(sum, scores[j][v] = exponential(_mm512_sub_ps(scores[j][v], largest)));
      shrink[v] = exponential(_mm512_sub_ps(peak[v], largest));
      peak[v] = largest, total[v] = _mm512_fmadd_ps(total[v], shrink[v], sum);
    }
    for (int64_t d = 0; d < size; d += 4) accumulate(out + d, shrink, values + start * size + d, 1, size, scores, count, 4);
  }
  for (int64_t i = 0; i < live; ++i) {
    float* y = a->y + ((sequence * a->length + first + i) * a->heads + head) * size;
    const float share = 1 / ((float*)total)[i];
    for (int64_t d = 0; d < size; ++d) y[d] = ((float*)out[d])[i] * share;
  }
}

void attend(void* pool, const Attention* a) {
  if (a->length < TILED_FROM) {
    run_tasks(NULL, write_cache, a->batch * a->kv_heads, (void*)a);
    run_tasks(pool, few_queries, a->batch * a->heads, (void*)a);
  } else {
    run_tasks(pool, write_cache, a->batch * a->kv_heads, (void*)a);
    run_tasks(pool, many_queries, a->batch * a->heads * ((a->length + QUERIES - 1) / QUERIES), (void*)a);
  }
}
