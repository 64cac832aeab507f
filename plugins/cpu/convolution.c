// Causal depthwise convolution over token-major rows, every one of which is real.
#include "avx512.h"
#include "kernels.h"

enum { ROWS_PER_TASK = 16 };

// Row `at` of a sequence's state followed by its x.
static inline const float* history(const Convolution* c, int64_t sequence, int64_t at) {
  const int64_t kept = c->taps - 1;
  return at < kept ? c->state + (sequence * kept + at) * c->channels
                   : c->x + (sequence * c->length + at - kept) * c->channels;
}

// Channels `start` to `stop` of some rows. The last row comes first, so with all the rows y may be x.
SHARED_KERNEL void convolve_part(const Convolution* c, int64_t first_row, int64_t stop_row, int64_t start, int64_t stop) {
  const int64_t channels = c->channels, kept = c->taps - 1;
  for (int64_t row = stop_row - 1; row >= first_row; --row) {
    const int64_t sequence = row / c->length, t = row % c->length;
    float* next_state = t == c->length - 1 ? c->next_state + sequence * kept * channels : NULL;
    for (int64_t i = start; i < stop; i += 16) {
      const __mmask16 live = first_lanes(stop - i);
      const float* weights = c->weights + i / PANEL * (c->taps + 1) * PANEL + i % PANEL;
      __m512 sum = _mm512_loadu_ps(weights + c->taps * PANEL);
      for (int64_t tap = 0; tap < c->taps; ++tap) {
        const __m512 x = _mm512_maskz_loadu_ps(live, history(c, sequence, t + tap) + i);
        sum = _mm512_fmadd_ps(x, _mm512_loadu_ps(weights + tap * PANEL), sum);
        if (next_state && tap) _mm512_mask_storeu_ps(next_state + (tap - 1) * channels + i, live, x);
      }
      _mm512_mask_storeu_ps(c->y + row * channels + i, live, sum);
    }
  }
}

static void convolve_rows(void* data, size_t task) {
  const Convolution* c = data;
  const int64_t first = task * ROWS_PER_TASK;
  convolve_part(c, first, LEAST(first + ROWS_PER_TASK, c->batch * c->length), 0, c->channels);
}

void convolve(void* pool, const Convolution* c) {
  run_tasks(pool, convolve_rows, (c->batch * c->length + ROWS_PER_TASK - 1) / ROWS_PER_TASK, (void*)c);
}
