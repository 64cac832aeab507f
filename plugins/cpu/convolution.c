// Causal depthwise convolution over token-major rows, every one of which is real.
#include <string.h>

#include "avx512.h"
#include "kernels.h"

enum { ROWS_PER_TASK = 16 };

// Row `at` of a sequence's state followed by its x.
static inline const float* history(const Convolution* c, int64_t sequence, int64_t at) {
  const int64_t kept = c->taps - 1;
  return at < kept ? c->state + (sequence * kept + at) * c->channels
                   : c->x + (sequence * c->length + at - kept) * c->channels;
}

KERNEL void convolve_rows(void* data, size_t task) {
  const Convolution* c = data;
  const int64_t first = task * ROWS_PER_TASK, channels = c->channels;
  for (int64_t row = first; row < LEAST(first + ROWS_PER_TASK, c->batch * c->length); ++row) {
    const int64_t sequence = row / c->length, t = row % c->length;
    float* y = c->y + row * channels;
    for (int64_t tap = 0; tap < c->taps; ++tap) {
      const float *x = history(c, sequence, t + tap), *weight = c->weight + tap * channels;
      const float* so_far = tap ? y : c->bias;
      for (int64_t i = 0; i < channels; i += 16) {
        const __mmask16 live = first_lanes(channels - i);
        const __m512 sum = so_far ? _mm512_maskz_loadu_ps(live, so_far + i) : _mm512_setzero_ps();
        _mm512_mask_storeu_ps(
            y + i, live, _mm512_fmadd_ps(_mm512_maskz_loadu_ps(live, x + i), _mm512_maskz_loadu_ps(live, weight + i), sum));
      }
    }
    for (int64_t kept = 0; t == c->length - 1 && kept < c->taps - 1; ++kept)
      memcpy(c->next_state + (sequence * (c->taps - 1) + kept) * channels, history(c, sequence, c->length + kept),
             channels * sizeof(float));
  }
}

void convolve(void* pool, const Convolution* c) {
  run_tasks(pool, convolve_rows, (c->batch * c->length + ROWS_PER_TASK - 1) / ROWS_PER_TASK, (void*)c);
}
