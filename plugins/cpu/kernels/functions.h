// Functions of each lane, to a few units in the last place. NaN stays NaN.
#pragma once
#include <math.h>

// Runs a block for the vector at each `i`. `left` is a constant for all but a last, partial one, so those need no mask.
#define EACH_VECTOR(size, ...)                                                            \
  for (int64_t i = 0, all = (size); i < all; i = all) {                                   \
    for (const int64_t left = LANES; i + LANES <= all; i += LANES) { __VA_ARGS__ }        \
    for (const int64_t left = all - i; i < all; i = all) { __VA_ARGS__ }                  \
  }

// e^x as *power * (1 + the result), for x from -87 to 88.
INLINE Floats reduced_exponential(Floats x, Floats* power) {
  const Floats rounder = splat(0x1.8p23f + 127), shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Floats n = subtract(shifted, rounder);
  *power = bits_to_exponent(shifted);
  x = multiply_add(n, splat(-0.693359375f), x);  // ln 2 in two parts, of which this one is exact
  x = multiply_add(n, splat(2.12194440e-4f), x);
  static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1};
  Floats sum = splat(1.f / 5040);
  UNROLLED for (int i = 0; i < 6; ++i) sum = multiply_add(sum, x, splat(taylor[i]));
  return multiply(sum, x);
}

// For x up to 88. It is 0 below -80, which keeps the slow denormal numbers out of what follows.
INLINE Floats exponential(Floats x) {
  Floats power;
  const Floats rest = reduced_exponential(maximum(splat(-80), x), &power);
  return if_less(x, splat(-80), splat(0), multiply_add(rest, power, power));
}

INLINE Floats negate(Floats x) { return subtract(splat(0), x); }
INLINE Floats with_sign_of(Floats x, Floats magnitude) { return if_less(x, splat(0), negate(magnitude), magnitude); }

INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(negate(absolute(x)));
  return divide(if_less(x, splat(0), small, splat(1)), add(splat(1), small));
}

// e^x - 1, for x up to 0.
INLINE Floats exponential_less_one(Floats x) {
  Floats power;
  const Floats rest = reduced_exponential(maximum(splat(-80), x), &power);
  return multiply_add(rest, power, subtract(power, splat(1)));
}

// By ln(1 + e) = 2 atanh(e / (2 + e)).
INLINE Floats softplus(Floats x) {
  const Floats small = exponential(negate(absolute(x))), z = divide(small, add(splat(2), small));
  Floats sum = splat(2.f / 15);
  UNROLLED for (int odd = 13; odd > 0; odd -= 2) sum = multiply_add(sum, multiply(z, z), splat(2.f / odd));
  return multiply_add(sum, z, maximum(splat(0), x));
}

INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats less_one = exponential_less_one(multiply(splat(-2), absolute(x)));
  return with_sign_of(x, divide(negate(less_one), add(splat(2), less_one)));
}

// 1 - erf(|x|), to 2e-7: formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats error_tail(Floats x) {
  static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Floats t = divide(splat(1), multiply_add(absolute(x), splat(0.3275911f), splat(1)));
  Floats sum = splat(1.061405429f);
  UNROLLED for (int i = 0; i < 4; ++i) sum = multiply_add(sum, t, splat(terms[i]));
  return multiply(multiply(sum, t), exponential(negate(multiply(x, x))));
}

INLINE Floats gelu(Floats x) {
  const Floats tail = multiply(splat(0.5f), error_tail(multiply(x, splat(0.707106781f))));
  return multiply(x, if_less(x, splat(0), tail, subtract(splat(1), tail)));
}

INLINE Floats gelu_by_tanh(Floats x) {
  const Floats cubic = multiply(x, multiply_add(multiply(x, x), splat(0.044715f), splat(1)));
  return multiply(x, sigmoid(multiply(cubic, splat(1.59576912f))));
}

INLINE Floats lane_numbers(void) {
  static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}
