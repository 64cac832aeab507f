// The steps that work a row at a time. A row's last few values go through the same instructions as the others.
#pragma once
#include "attention.h"
#include "functions.h"
#include "matmul.h"

INLINE float total_of(const float* x, int64_t size) {
  Floats sum = splat(0);
  EACH_VECTOR(size, sum = add(sum, load_first(x + i, left));)
  return sum_of(sum);
}

// NORM: of each run of number 0 values, centred first if number 1 is set, times a, plus b. Factor 0 is the epsilon.
KERNEL void normalise(const Step* step, const float* x, const float* weight, const float* bias, float* y) {
  const int64_t size = step->numbers[0];
  for (int64_t at = 0; at < step->y.width; at += size) {
    const Floats mean = splat(step->numbers[1] ? total_of(x + at, size) / size : 0);
    Floats sum = splat(0);
    EACH_VECTOR(size, {
      Floats centred = subtract(load_first(x + at + i, left), mean);
      if (left < LANES) centred = if_less(lane_numbers(), splat(left), centred, splat(0));
      sum = multiply_add(centred, centred, sum);
    })
    const Floats scale = splat(1 / __builtin_sqrtf(sum_of(sum) / size + step->factors[0]));
    EACH_VECTOR(size, {
      const Floats result = multiply(multiply(subtract(load_first(x + at + i, left), mean), scale), load_first(weight + at + i, left));
      store_first(y + at + i, bias ? add(result, load_first(bias + at + i, left)) : result, left);
    })
  }
}

// ROTARY: turns the first number 1 values of each head of size number 0, by this token's cosines a and sines b.
// If number 2 is set, the pairs are neighbours, and a and b have a value for each of both, with the first sine negated.
KERNEL void rotate(const Step* step, const float* x, const float* cos, const float* sin, float* y) {
  const int64_t size = step->numbers[0], rotated = step->numbers[1], half = rotated / 2;
  for (const float* end = x + step->y.width; x < end; x += size, y += size) {
    if (step->numbers[2]) EACH_VECTOR(rotated, {
        const Floats pairs = load_first(x + i, left), turned = multiply(swap_neighbours(pairs), load_first(sin + i, left));
        store_first(y + i, multiply_add(pairs, load_first(cos + i, left), turned), left);
      })
    else EACH_VECTOR(half, {
        const Floats first = load_first(x + i, left), second = load_first(x + half + i, left);
        const Floats c = load_first(cos + i, left), s = load_first(sin + i, left);
        store_first(y + i, multiply_add(first, c, negate(multiply(second, s))), left);
        store_first(y + half + i, multiply_add(second, c, multiply(first, s)), left);
      })
    if (rotated < size) memcpy(y + rotated, x + rotated, (size - rotated) * sizeof *y);
  }
}

// Of x and a. One of them may be narrower than y: each of its values then stands for a run of number 0.
KERNEL void combine(const Step* step, const float* x, const float* other, float* y) {
  const int64_t size = step->numbers[0], x_narrow = step->x.width < step->y.width, a_narrow = step->a.width < step->y.width;
#define COMBINE(kind, result)                                                                                \
  case kind:                                                                                                 \
    EACH_VECTOR(size, {                                                                                      \
      const Floats a = x_narrow ? splat(*x) : load_first(x + i, left), b = a_narrow ? splat(*other) : load_first(other + i, left); \
      store_first(y + i, result, left);                                                                      \
    })                                                                                                       \
    break;
  for (const float* end = y + step->y.width; y < end; y += size, x += x_narrow ? 1 : size, other += a_narrow ? 1 : size)
    switch (step->kind) {
      COMBINE(ADD, add(a, b))
      COMBINE(SUBTRACT, subtract(a, b))
      COMBINE(MULTIPLY, multiply(a, b))
      COMBINE(DIVIDE, divide(a, b))
      COMBINE(MAXIMUM, maximum(b, a))  // The lowering gives these a constant b, so NaN stays NaN.
      COMBINE(MINIMUM, minimum(b, a))
    }
}

INLINE Floats square(Floats x) { return multiply(x, x); }

KERNEL void apply(const Step* step, const float* x, float* y) {
#define APPLY(kind, result)                       \
  case kind:                                      \
    EACH_VECTOR(step->y.width, {                  \
      const Floats a = load_first(x + i, left);   \
      store_first(y + i, result, left);           \
    })                                            \
    break;
  switch (step->kind) {
    APPLY(SQRT, square_root(a))
    APPLY(EXP, square(exponential(minimum(splat(88), multiply(a, splat(0.5f))))))  // By halves, it has the whole range.
    APPLY(SIGMOID, sigmoid(a))
    APPLY(TANH, hyperbolic_tangent(a))
    APPLY(ERF, with_sign_of(a, subtract(splat(1), error_tail(a))))
    APPLY(SILU, multiply(a, sigmoid(a)))
    APPLY(GELU, gelu(a))
    APPLY(GELU_TANH, gelu_by_tanh(a))
    APPLY(SQUARED_RELU, square(maximum(splat(0), a)))
    APPLY(ELU, if_less(a, splat(0), multiply(splat(step->factors[0]), exponential_less_one(a)), a))
    APPLY(SOFTPLUS, softplus(a))
    default:
      for (int64_t i = 0; i < step->y.width; ++i) y[i] = (step->kind == LOG ? logf : step->kind == SIN ? sinf : cosf)(x[i]);
  }
}

INLINE void run_on_row(const Run* run, const Step* step, int64_t row, int64_t thread) {
  const float *x = row_of(run, step->x, row, thread), *a = row_of(run, step->a, row, thread), *b = row_of(run, step->b, row, thread);
  float* y = row_of(run, step->y, row, thread);
  const int64_t size = step->numbers[0];
  switch (step->kind) {
    case COPY: memcpy(y, x, step->y.width * sizeof *y); break;
    case CONCAT:  // runs of number 0 values from x, in turns with runs of number 1 from a
      for (const float* end = x + step->x.width; x < end; x += size, a += step->numbers[1], y += size + step->numbers[1])
        memcpy(y, x, size * sizeof *y), memcpy(y + size, a, step->numbers[1] * sizeof *y);
      break;
    case GATHER:  // the runs of number 0 values of x that start where the integers a say
      for (int64_t i = 0; i < step->a.width; ++i)
        if (size == 1) y[i] = x[((const int32_t*)a)[i]];
        else memcpy(y + i * size, x + ((const int32_t*)a)[i], size * sizeof *y);
      break;
    case SELECT:  // the row of a that x names
      memcpy(y, row_of(run, step->a, *(const int64_t*)x, 0), step->y.width * sizeof *y);
      break;
    case SUM:  // of each run of number 0 values, divided by number 1
      for (int64_t i = 0; i < step->y.width; ++i) y[i] = total_of(x + i * size, size) / step->numbers[1];
      break;
    case LOOKUP: look_up(run, step, *(const int64_t*)x + (*(const int64_t*)x < 0 ? step->numbers[4] : 0), y); break;
    case QUANTIZE:  // Experts have several inputs in a row.
      for (int64_t i = 0, count = step->x.width / size; i < count; ++i)
        quantize(run, step, x + i * size, (int8_t*)(y + i * (step->y.width / count)));
      break;
    case NORM: normalise(step, x, a, b, y); break;
    case ROTARY: rotate(step, x, a, b, y); break;
    case WRITE_KEYS:
    case WRITE_VALUES: write_cache(run, step, x, row); break;
    default: step->kind < SQRT ? combine(step, x, a, y) : apply(step, x, y);
  }
}
