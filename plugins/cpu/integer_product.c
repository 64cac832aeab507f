// x times int8 or int4 weights. Each row of x is rounded to int8 block by block, and the arithmetic is
// the same for any number of rows, so a row's result never depends on its neighbours.
#include <stdlib.h>
#include <string.h>

#include "avx512.h"
#include "kernels.h"

enum { TILE_ROWS = 6, ROUNDED_PER_TASK = 16 };

typedef struct {
  float scale;
  int32_t offset;  // Cancels the weights' offset binary.
} Block;

typedef struct {
  const Product* p;
  int8_t* rounded;  // [rows, inputs]
  Block* blocks;    // [rows, inputs / block]
} Job;

KERNEL void round_rows(void* data, size_t task) {
  const Job* job = data;
  const Product* p = job->p;
  const int64_t per_row = p->inputs / p->block, first = task * ROUNDED_PER_TASK;
  for (int64_t b = first * per_row; b < LEAST(first + ROUNDED_PER_TASK, p->rows) * per_row; ++b) {
    const float* x = p->x + b * p->block;
    __m512 peak = _mm512_set1_ps(1e-30f), spoilt = _mm512_setzero_ps();
    for (int i = 0; i < p->block; i += 16) {
      peak = _mm512_max_ps(_mm512_abs_ps(_mm512_loadu_ps(x + i)), peak);
      spoilt = _mm512_fmadd_ps(_mm512_loadu_ps(x + i), _mm512_setzero_ps(), spoilt);  // NaN must stay NaN.
    }
    const float largest = _mm512_reduce_max_ps(peak);
    __m512i sum = _mm512_setzero_si512();
    for (int i = 0; i < p->block; i += 16) {
      const __m512i codes = _mm512_cvtps_epi32(_mm512_mul_ps(_mm512_loadu_ps(x + i), _mm512_set1_ps(127 / largest)));
      _mm_storeu_si128((__m128i*)(job->rounded + b * p->block + i), _mm512_cvtsepi32_epi8(codes));
      sum = _mm512_add_epi32(sum, codes);
    }
    job->blocks[b].scale = largest / 127 + _mm512_reduce_add_ps(spoilt);
    job->blocks[b].offset = -((uint32_t)_mm512_reduce_add_epi32(sum) << (p->bits - 1));
  }
}

// GCC copies the intrinsic's accumulator to another register at each step, which spills a full tile.
INLINE __m512i add_products(__m512i sum, __m512i weights, __m512i inputs) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

// `rows` and `bits` are constants at each call, so the sums stay in registers.
INLINE void tile(const Job* job, int64_t panel, int64_t row, const int rows, const int bits) {
  const Product* p = job->p;
  const int64_t inputs = p->inputs, block = p->block, per_row = inputs / block;
  const uint8_t* codes = p->weights + panel * inputs * PANEL * bits / 8;
  const float* scales = p->scales + panel * per_row * PANEL;
  const int8_t* x = job->rounded + row * inputs;
  const Block* blocks = job->blocks + row * per_row;
  const int fetch = fetch_for(row, p->rows);
  const __m512i nibble = _mm512_set1_epi8(15);
  _Alignas(64) float totals[TILE_ROWS][PANEL];
  UNROLLED for (int r = 0; r < rows; ++r)
    UNROLLED for (int v = 0; v < 4; ++v) _mm512_store_ps(totals[r] + 16 * v, _mm512_setzero_ps());

  for (int64_t b = 0; b < per_row; ++b, scales += PANEL) {
    __m512i sums[TILE_ROWS][4];
    UNROLLED for (int r = 0; r < rows; ++r)
      UNROLLED for (int v = 0; v < 4; ++v) sums[r][v] = _mm512_set1_epi32(blocks[r * per_row + b].offset);
    fetch_ahead((const char*)scales - 7168, fetch);
    for (const int8_t* end = x + block; x < end; codes += 4 * PANEL) {
      fetch_ahead(codes, fetch);
      UNROLLED for (int half = 0; half < 8 / bits; ++half, x += 4) {
        __m512i weights[4];
        UNROLLED for (int v = 0; v < 4; ++v) {
          weights[v] = _mm512_loadu_si512(codes + 64 * v);
          if (bits == 4) weights[v] = _mm512_and_si512(half ? _mm512_srli_epi32(weights[v], 4) : weights[v], nibble);
        }
        UNROLLED for (int r = 0; r < rows; ++r) {
          int32_t bytes;  // Not _mm_loadu_si32, which early releases of GCC 11 get wrong.
          memcpy(&bytes, x + r * inputs, 4);
          const __m512i four = _mm512_set1_epi32(bytes);
          UNROLLED for (int v = 0; v < 4; ++v) sums[r][v] = add_products(sums[r][v], weights[v], four);
        }
        __asm__ volatile("" ::: "memory");  // Or both halves' weights are held at once, and the sums spill.
      }
    }
    UNROLLED for (int r = 0; r < rows; ++r) {
      const __m512 scale = _mm512_set1_ps(blocks[r * per_row + b].scale);
      UNROLLED for (int v = 0; v < 4; ++v) {
        const __m512 part = _mm512_mul_ps(_mm512_cvtepi32_ps(sums[r][v]), _mm512_loadu_ps(scales + 16 * v));
        _mm512_store_ps(totals[r] + 16 * v, _mm512_fmadd_ps(part, scale, _mm512_load_ps(totals[r] + 16 * v)));
      }
    }
  }
  for (int v = 0; v < 4; ++v) {
    const int64_t column = panel * PANEL + 16 * v;
    const __mmask16 live = first_lanes(p->outputs - column);
    const __m512 bias = p->bias ? _mm512_maskz_loadu_ps(live, p->bias + column) : _mm512_setzero_ps();
    for (int r = 0; r < rows; ++r)
      _mm512_mask_storeu_ps(p->y + (row + r) * p->outputs + column, live,
                            _mm512_add_ps(_mm512_load_ps(totals[r] + 16 * v), bias));
  }
}

KERNEL void multiply_panels(void* data, size_t task) {
  const Job* job = data;
  for (int64_t panel = first_panel(job->p, task); panel < first_panel(job->p, task + 1); ++panel)
    for (int64_t row = 0; row < job->p->rows; row += TILE_ROWS) switch (LEAST(job->p->rows - row, TILE_ROWS)) {
#define ROWS(n)                                                                     \
  case n:                                                                           \
    job->p->bits == 8 ? tile(job, panel, row, n, 8) : tile(job, panel, row, n, 4); \
    break;
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
      }
  finish_task(job->p, task);
}

int multiply_integers(void* pool, const Product* p) {
  const size_t blocks = p->rows * (p->inputs / p->block);
  Block* memory = malloc(blocks * (sizeof(Block) + p->block) + 1);
  if (!memory) return 0;
  Job job = {p, (int8_t*)(memory + blocks), memory};
  run_tasks(pool, round_rows, (p->rows + ROUNDED_PER_TASK - 1) / ROUNDED_PER_TASK, &job);
  run_tasks(pool, multiply_panels, p->tasks, &job);
  free(memory);
  return 1;
}
