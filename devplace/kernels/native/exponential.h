/* The exponential function of several vectors at once. */
#pragma once

#include "vectors.h"

/* Each step is taken for several vectors before the next, since one long chain would leave the processor waiting. */
enum { CHAINS = 4 };
#define EACH_CHAIN(i) UNROLLED(int i = 0; i < CHAINS; i++)

/* The coefficients begin with that of the highest power. */
INLINE void polynomial(Vector *y, const Vector *x, const float *coefficients, const int count) {
  EACH_CHAIN(i) y[i] = splat(coefficients[0]);
  UNROLLED(int k = 1; k < count; k++)
    EACH_CHAIN(i) y[i] = y[i] * x[i] + coefficients[k];
}

/* In place, for x <= 0. A result that is too small to matter is 0, which keeps slow denormal numbers away. */
INLINE void exponential(Vector *x) {
  static const float taylor[] = {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  const float rounder = 12582912.f + 127; /* Adding it leaves the biased exponent in the low bits. */
  Vector shifted[CHAINS], rest[CHAINS], series[CHAINS];
  EACH_CHAIN(i) shifted[i] = x[i] * 1.44269504f + rounder;
  EACH_CHAIN(i) rest[i] = x[i] - (shifted[i] - rounder) * 0.693359375f + (shifted[i] - rounder) * 2.12194440e-4f;
  polynomial(series, rest, taylor, 8);
  EACH_CHAIN(i) x[i] = kept(~(x[i] < -60.f), series[i]) * kept(~(x[i] < -60.f), (Vector)((Bits)shifted[i] << 23));
}
