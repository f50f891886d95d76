/* Gate:         x, any?  ->  x g(x), where the mode chooses g. The second input only makes it wait for that value.
   GateGradient: dy, x    ->  dx
   ClipGradient: dy, y    ->  dx, for Relu too */
#include "call.h"
#include "exponential.h"

enum { GELU, TANH_GELU, SILU };
enum { BLOCK = 16384 };

typedef struct {
  const Settings *settings;
  const float *x, *dy;
  float *result;
  Size size;
  bool streams;
} Elements;

INLINE Vector magnitude(Vector x) { return (Vector)((Mask)x & 0x7fffffff); }

/* g(x), and its derivative. */
INLINE void gating(const Vector *x, const int mode, Vector *g, Vector *slope) {
  Vector t[CHAINS];
  if (mode == GELU) { /* The tail of the normal distribution, by formula 26.2.17 of Abramowitz and Stegun. */
    static const float tail[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.31938153f};
    EACH_CHAIN(i) t[i] = 1 / (1 + 0.2316419f * magnitude(x[i])), slope[i] = -0.5f * x[i] * x[i];
    exponential(slope);
    polynomial(g, t, tail, 5);
    EACH_CHAIN(i) slope[i] *= 0.39894228f, g[i] *= t[i] * slope[i];
    EACH_CHAIN(i) g[i] = choose(x[i] < 0.f, g[i], 1 - g[i]);
    return;
  }
  const float linear = 1.59576912f, cubic = linear * 0.044715f;
  EACH_CHAIN(i) t[i] = -magnitude(mode == SILU ? x[i] : x[i] * (linear + cubic * x[i] * x[i]));
  exponential(t);
  EACH_CHAIN(i) {
    Vector large = 1 / (1 + t[i]);
    g[i] = choose(x[i] < 0.f, t[i] * large, large);
    slope[i] = t[i] * large * large * (mode == SILU ? splat(1) : linear + 3 * cubic * x[i] * x[i]);
  }
}

INLINE void gate_vectors(const Elements *e, Size first, Size count, const int mode, const bool is_gradient) {
  Vector x[CHAINS], g[CHAINS], slope[CHAINS];
  EACH_CHAIN(i) x[i] = i * LANES < count ? load(e->x + first + i * LANES, least(LANES, count - i * LANES)) : splat(0);
  gating(x, mode, g, slope);
  EACH_CHAIN(i) {
    Size at = first + i * LANES, lanes = least(LANES, count - i * LANES);
    if (lanes > 0)
      store_or_stream(e->streams, e->result + at, lanes,
                      is_gradient ? load(e->dy + at, lanes) * (g[i] + x[i] * slope[i]) : x[i] * g[i]);
  }
}

INLINE void gate_elements(const Elements *e, Size first, const int mode, const bool is_gradient) {
  const Size end = least(first + BLOCK, e->size);
  for (; first < end; first += CHAINS * LANES) gate_vectors(e, first, end - first, mode, is_gradient);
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
    store_or_stream(e.streams, e.result + first + at, lanes,
                    kept(~((y <= low) | (y >= high)), load(e.dy + first + at, lanes)));
  }
}

static void each_element(Call *call, const Settings *s, Task *task, bool is_gradient) {
  REQUIRE(s->mode >= GELU && s->mode <= SILU, "its mode is unknown");
  const Tensor x = input(call, is_gradient);
  Elements e = {s, x.data, is_gradient ? sized_input(call, 0, x.size) : NULL, output(call, 0, x.rank, x.shape), x.size};
  e.streams = is_streamed(e.result, x.size, x.size);
  if (e.result) parallel(team_for(call, x.size / LANES), pieces(x.size, BLOCK), task, &e);
}

void gate(Call *call, const Settings *s) { each_element(call, s, gate_block, false); }
void gate_gradient(Call *call, const Settings *s) { each_element(call, s, gate_block, true); }
void clip_gradient(Call *call, const Settings *s) { each_element(call, s, clip_block, true); }
