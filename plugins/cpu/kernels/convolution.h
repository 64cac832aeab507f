// CONVOLUTION: y is the causal convolution of x, segment by segment, with the state d [places, rows, channels].
// The weights c are a packed float matrix [taps * channels of a group + 1, outputs], with the bias last.
// Number 4 is the taps, and number 0 the groups. A MATMUL that has a c ends with a depthwise one, from y to y.
// Whole texts have no state: number 1 rows of the zeros e come before each, and as many after it as keep its length.
#pragma once

typedef struct {
  const float *state, *x;
  int64_t kept, count, state_stride, stride;
} History;

// Row `at` of a sequence's state followed by its x.
INLINE const float* history_row(const History* h, int64_t at) {
  return at < h->kept || at >= h->kept + h->count ? h->state + at * h->state_stride : h->x + (at - h->kept) * h->stride;
}

// Output channels `start` to `stop`, and their share of the state.
KERNEL void convolve(const Run* run, const Step* step, int64_t start, int64_t stop) {
  const Operand x = step->kind == MATMUL ? step->y : step->x;
  const int64_t taps = step->numbers[4], channels = x.width, groups = step->kind == MATMUL ? channels : step->numbers[0];
  const int64_t inputs = channels / groups, outputs = step->y.width / groups, depth = taps * inputs;
  const int64_t first_kept = start * channels / step->y.width, stop_kept = stop * channels / step->y.width;
  const float* packed = row_of(run, step->c, 0, 0);
  for (const Segment* s = run->segments; s < run->segments + run->segment_count; ++s) {
    History h = {row_of(run, step->e, 0, 0), row_of(run, x, s->offset, 0), step->numbers[1], s->count, 0, stride_of(run, x)};
    float* next = row_of(run, step->d, s->write, 0);
    if (next) h.state = (float*)row_of(run, step->d, s->read, 0) + s->start * channels, h.kept = taps - 1, h.state_stride = channels;
    for (int64_t row = 0; next && row < h.kept + s->keep; ++row) {
      const float* from = history_row(&h, s->count - s->keep + row);
      for (int64_t i = first_kept; i < stop_kept; i += LANES)
        store_first(next + row * channels + i, load_first(from + i, stop_kept - i), stop_kept - i);
    }
    for (int64_t t = s->count - 1; t >= 0; --t) {  // The last row comes first, so y may be x.
      float* y = row_of(run, step->y, s->offset + t, 0);
      const float* read[taps];
      for (int64_t tap = 0; tap < taps; ++tap) read[tap] = history_row(&h, t + tap);
      for (int64_t i = start, live; i < stop; i += live) {
        const float* weights = packed + i / PANEL * (depth + 1) * PANEL + i % PANEL;
        Floats sum;
        if (inputs == 1 && outputs == 1) {
          live = LEAST(LANES, stop - i), sum = load(weights + depth * PANEL);
          for (int64_t tap = 0; tap < taps; ++tap)
            sum = multiply_add(load_first(read[tap] + i, live), load(weights + tap * PANEL), sum);
        } else {  // The lanes are outputs of one group and one panel.
          live = LEAST(LEAST(LANES, outputs - i % outputs), PANEL - i % PANEL), sum = load_first(weights + depth * PANEL, live);
          for (int64_t tap = 0; tap < taps; ++tap) {
            const float* from = read[tap] + i / outputs * inputs;
            for (int64_t k = 0; k < inputs; ++k, weights += PANEL) sum = multiply_add(splat(from[k]), load_first(weights, live), sum);
          }
        }
        store_first(y + i, sum, live);
      }
    }
  }
}
