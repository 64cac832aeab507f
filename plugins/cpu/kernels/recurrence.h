// RECURRENCE: the queries x, keys a and values b, with the state d [places, heads * key size, value size], the
// logarithms of the decay c, and beta e for the delta rule. ../../../runtime/graph/recurrence.py has the formula.
// The numbers are the heads, the heads of x and a, the key size, and what has a decay of its own.
//
// The columns of a head's state do not affect each other. So a strip of them goes through all of a segment's tokens
// while it is in the first cache, and memory is read and written once. Each token takes the same steps in any chunk.
#pragma once
#include "functions.h"

enum { NO_DECAY, BY_HEAD, BY_KEY, BY_VALUE, STRIP = STATE_VECTORS * LANES, STREAMED_STATE = 1 << 12 };

// One token's step on one strip.
typedef struct {
  const float *q, *k, *v, *beta, *factors, *logs;  // the decay as `factors` by key, or as `logs` by key and value
  const float* from;
  float *to, *y;
  int64_t size, from_stride, to_stride, logs_stride;
  const float* ahead;  // A turn that streams fetches as much from there as it reads.
} Turn;

#define EACH_PART UNROLLED for (int h = 0; h < STATE_VECTORS; ++h)
// Even and odd rows have sums of their own, so that a product need not wait for the last.
#define EACH_ROW for (int64_t pair = 0; pair < t.size; pair += 2) UNROLLED for (int odd = 0; odd < 2; ++odd) if (pair + odd < t.size)

// `live` is a constant for a whole strip, and the others always.
INLINE void turn(const Turn t, const int64_t live, const int by_value, const int streams) {
  Floats u[STATE_VECTORS], sums[2][STATE_VECTORS];
  EACH_PART u[h] = load_first(t.v + h * LANES, live - h * LANES), sums[0][h] = sums[1][h] = splat(0);
  if (t.beta) {
    EACH_ROW {
      const int64_t i = pair + odd;
      const Floats key = splat(t.k[i] * t.factors[i]);
      EACH_PART sums[odd][h] = multiply_add(load_first(t.from + i * t.from_stride + h * LANES, live - h * LANES), key, sums[odd][h]);
    }
    EACH_PART u[h] = multiply(splat(*t.beta), subtract(u[h], add(sums[0][h], sums[1][h]))), sums[0][h] = sums[1][h] = splat(0);
  }
  EACH_ROW {
    const int64_t i = pair + odd;
    const Floats key = splat(t.k[i]), query = splat(t.q[i]), factor = splat(by_value ? 1 : t.factors[i]);
    EACH_PART {
      const int64_t left = live - h * LANES;
      const Floats kept = by_value ? exponential(load_first(t.logs + i * t.logs_stride + h * LANES, left)) : factor;
      const Floats state = multiply_add(load_first(t.from + i * t.from_stride + h * LANES, left), kept, multiply(key, u[h]));
      float* to = t.to + i * t.to_stride + h * LANES;
      if (streams) __builtin_prefetch(t.ahead + i * STRIP + h * LANES, 0, 2), store_past_caches(to, state);
      else store_first(to, state, left);
      sums[odd][h] = multiply_add(state, query, sums[odd][h]);
    }
  }
  EACH_PART store_first(t.y + h * LANES, add(sums[0][h], sums[1][h]), live - h * LANES);
}

KERNEL void whole_turn(const Turn* t) { turn(*t, STRIP, 0, 0); }
KERNEL void streamed_turn(const Turn* t) { turn(*t, STRIP, 0, 1); }
KERNEL void whole_turn_by_value(const Turn* t) { turn(*t, STRIP, 1, 0); }
KERNEL void last_turn(const Turn* t, int64_t live) { turn(*t, live, t->logs != NULL, 0); }

KERNEL void recur(const Run* run, const Step* step, int64_t task) {
  const int64_t heads = step->numbers[0], size = step->numbers[2], decay = step->numbers[3], parts = state_parts(step);
  const int64_t width = step->y.width / heads, head = task / parts % heads, key_head = head / (heads / step->numbers[1]);
  const int64_t first = task % parts * STATE_COLUMNS, stop = LEAST(first + STATE_COLUMNS, width);
  const Segment* s = run->segments + task / parts / heads;
  const float* before = (float*)row_of(run, step->d, s->read, 0) + head * size * width;
  float* after = (float*)row_of(run, step->d, s->write, 0) + head * size * width;
  // One token on a large state waits for memory alone. So the next head's is fetched meanwhile, and `after` is never read.
  const int streams = s->count == 1 && parts == 1 && size * width >= STREAMED_STATE && width % STRIP == 0 && (uintptr_t)after % 64 == 0;
  for (int64_t i = 0; i < size && !streams; ++i)  // In the order of memory, which the strips are not.
    for (int64_t at = i * width + first; at < i * width + stop; at += LANES) __builtin_prefetch(before + at, 0, 2), __builtin_prefetch(after + at, 0, 2);

  // A state that decays and gets nothing would end in denormal numbers, which are slow.
  const unsigned mode = flush_denormals();
  _Alignas(64) float strip[size * STRIP], factors[size + LANES];
  for (int64_t column = first; column < stop; column += STRIP)
    for (int64_t token = 0, row = s->offset; token < s->count; ++token, ++row) {
      const float *logs = row_of(run, step->c, row, 0), *beta = row_of(run, step->e, row, 0);
      const Floats same = decay == BY_HEAD ? exponential(splat(logs[head])) : splat(1);
      for (int64_t i = 0; i < size && decay != BY_VALUE; i += LANES)
        store(factors + i, decay == BY_KEY ? exponential(load_first(logs + head * size + i, size - i)) : same);
      const int ends = token + 1 == s->count;
      const Turn t = {(float*)row_of(run, step->x, row, 0) + key_head * size, (float*)row_of(run, step->a, row, 0) + key_head * size,
                      (float*)row_of(run, step->b, row, 0) + head * width + column, beta ? beta + head : NULL, factors,
                      decay == BY_VALUE ? logs + head * size * width + column : NULL, token ? strip : before + column,
                      ends ? after + column : strip, (float*)row_of(run, step->y, row, 0) + head * width + column,
                      size, token ? STRIP : width, ends ? width : STRIP, width, streams ? before + (width + column) * size : NULL};
      if (stop - column < STRIP) last_turn(&t, stop - column);
      else (t.logs ? whole_turn_by_value : streams ? streamed_turn : whole_turn)(&t);
    }
  if (streams) finish_stores();
  restore_denormals(mode);
}
