/* Gate:         x, any?  ->  x g(x), where the mode chooses g. The second input only makes it wait for that value.
   GateGradient: dy, x    ->  dx
   ClipGradient: dy, y    ->  dx, for Relu too */
#include "call.h"

enum { GELU, TANH_GELU, SILU };
enum { BLOCK = 16384 };

typedef struct {
  const Settings *settings;
  const float *x, *dy;
  float *result;
  Size size;
} Elements;

/* For x <= 0. Where the result would be too small to matter it is 0, which keeps slow denormal numbers away. */
INLINE Vector exponential(Vector x) {
  const float rounder = 12582912.f; /* 1.5 * 2^23: adding it leaves the nearest whole number in the low bits. */
  Mask is_tiny = x < -60.f;
  x = kept(~is_tiny, x);
  Vector shifted = x * 1.44269504f + rounder, twos = shifted - rounder;
  Vector r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  Vector series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))))));
  return kept(~is_tiny, series * (Vector)((((Mask)shifted + 127) & 255) << 23));
}

INLINE Vector magnitude(Vector x) { return (Vector)((Mask)x & 0x7fffffff); }

/* g(x), and its derivative in `slope`. */
INLINE Vector gating(Vector x, const int mode, Vector *slope) {
  if (mode == GELU) { /* The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun. */
    Vector t = 1 / (1 + 0.2316419f * magnitude(x));
    *slope = 0.39894228f * exponential(-0.5f * x * x);
    Vector tail = *slope * t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    return choose(x < 0.f, tail, 1 - tail);
  }
  const float linear = 1.59576912f, cubic = linear * 0.044715f;
  Vector u = mode == SILU ? x : x * (linear + cubic * x * x), power = exponential(-magnitude(u)), large = 1 / (1 + power);
  *slope = power * large * large;
  if (mode == TANH_GELU) *slope *= linear + 3 * cubic * x * x;
  return choose(u < 0.f, power * large, large);
}

INLINE void gate_elements(const Elements *e, Size first, const int mode, const bool is_gradient) {
  EACH_VECTOR(at, lanes, least(BLOCK, e->size - first)) {
    Vector x = load(e->x + first + at, lanes), slope, g = gating(x, mode, &slope);
    store(e->result + first + at, lanes, is_gradient ? load(e->dy + first + at, lanes) * (g + x * slope) : x * g);
  }
}

static void gate_block(const void *job, Size index, Size worker) {
  const Elements e = *(const Elements *)job;
  UNROLLED(int mode = GELU; mode <= SILU; mode++) {
    if (mode == e.settings->mode && e.dy) gate_elements(&e, index * BLOCK, mode, true);
    else if (mode == e.settings->mode) gate_elements(&e, index * BLOCK, mode, false);
  }
}

static void clip_block(const void *job, Size index, Size worker) {
  const Elements e = *(const Elements *)job;
  const float low = e.settings->low, high = e.settings->high;
  const Size first = index * BLOCK;
  EACH_VECTOR(at, lanes, least(BLOCK, e.size - first)) {
    Vector y = load(e.x + first + at, lanes);
    store(e.result + first + at, lanes, kept(~((y <= low) | (y >= high)), load(e.dy + first + at, lanes)));
  }
}

static void each_element(Call *call, const Settings *s, Task *task, bool is_gradient) {
  REQUIRE(s->mode >= GELU && s->mode <= SILU, "its mode is unknown");
  const Tensor x = input(call, is_gradient);
  Elements e = {s, x.data, is_gradient ? sized_input(call, 0, x.size) : NULL, output(call, 0, x.rank, x.shape), x.size};
  if (e.result) parallel(team_for(call, x.size / LANES), pieces(x.size, BLOCK), task, &e);
}

void gate(Call *call, const Settings *s) { each_element(call, s, gate_block, false); }
void gate_gradient(Call *call, const Settings *s) { each_element(call, s, gate_block, true); }
void clip_gradient(Call *call, const Settings *s) { each_element(call, s, clip_block, true); }
