// x times fp32 weights. Each sum is taken in the same order for any number of rows.
#include "avx512.h"
#include "kernels.h"

enum { TILE_ROWS = 6, DEPTH = 192 };  // DEPTH inputs of a panel are 48 KiB, which all the rows then reuse.

// `rows` is a constant at each call, so the sums stay in registers.
INLINE void tile(const Product* p, int64_t panel, int64_t row, int64_t start, const int rows, const int fetch) {
  const int64_t inputs = p->inputs, stop = LEAST(start + DEPTH, inputs);
  const float *weights = (const float*)p->weights + (panel * inputs + start) * PANEL, *x = p->x + row * inputs;
  float* y = p->y + row * p->outputs + panel * PANEL;
  __mmask16 live[4];
  __m512 sums[TILE_ROWS][4];
  UNROLLED for (int v = 0; v < 4; ++v) {
    live[v] = first_lanes(p->outputs - panel * PANEL - 16 * v);
    UNROLLED for (int r = 0; r < rows; ++r) {
      const float* so_far = start ? y + r * p->outputs : p->bias ? p->bias + panel * PANEL : NULL;
      sums[r][v] = so_far ? _mm512_maskz_loadu_ps(live[v], so_far + 16 * v) : _mm512_setzero_ps();
    }
  }
  for (int64_t k = start; k < stop; ++k, weights += PANEL) {
    fetch_ahead(weights, fetch);
    __m512 column[4];
    UNROLLED for (int v = 0; v < 4; ++v) column[v] = _mm512_loadu_ps(weights + 16 * v);
    UNROLLED for (int r = 0; r < rows; ++r) {
      const __m512 factor = _mm512_set1_ps(x[r * inputs + k]);
      UNROLLED for (int v = 0; v < 4; ++v) sums[r][v] = _mm512_fmadd_ps(factor, column[v], sums[r][v]);
    }
  }
  UNROLLED for (int r = 0; r < rows; ++r)
    UNROLLED for (int v = 0; v < 4; ++v) _mm512_mask_storeu_ps(y + r * p->outputs + 16 * v, live[v], sums[r][v]);
}

KERNEL void multiply_panels(void* data, size_t task) {
  const Product* p = data;
  for (int64_t panel = first_panel(p, task); panel < first_panel(p, task + 1); ++panel)
    for (int64_t start = 0; start < p->inputs; start += DEPTH)
      for (int64_t row = 0; row < p->rows; row += TILE_ROWS) switch (LEAST(p->rows - row, TILE_ROWS)) {
#define ROWS(n)                                             \
  case n:                                                   \
    tile(p, panel, row, start, n, fetch_for(row, p->rows)); \
    break;
          ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
        }
  finish_task(p, task);
}

void multiply_floats(void* pool, const Product* p) { run_tasks(pool, multiply_panels, p->tasks, (void*)p); }
