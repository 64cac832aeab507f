// What follows a product, done to each task's columns of y while they are in that thread's cache.
#include "avx512.h"
#include "kernels.h"

INLINE void square_positives(float* y, __mmask16 live) {
  const __m512 kept = _mm512_max_ps(_mm512_setzero_ps(), _mm512_maskz_loadu_ps(live, y));  // In this order NaN stays NaN.
  _mm512_mask_storeu_ps(y, live, _mm512_mul_ps(kept, kept));
}

SHARED_KERNEL void finish_task(const Product* p, int64_t task) {
  const int64_t start = first_panel(p, task) * PANEL, stop = LEAST(first_panel(p, task + 1) * PANEL, p->outputs);
  for (int64_t row = 0; p->squared_relu && row < p->rows; ++row)
    for (int64_t i = start; i < stop; i += 16) square_positives(p->y + row * p->outputs + i, first_lanes(stop - i));
  if (p->convolution) convolve_part(p->convolution, 0, p->rows, start, stop);
}
