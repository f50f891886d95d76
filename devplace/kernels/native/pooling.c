/* Forward: x -> y. Gradient: dy, x -> dx.

   The mode of max pooling says whether equal maxima divide the gradient, and that of average pooling whether
   the padding counts. */
#include "sweeps.h"

typedef struct {
  Sweep sweep;
  Size channels, mode;
  const float *x, *dy;
  float *result;
  bool is_max, halves; /* That is max pooling whose 2x2 windows cover each pixel once. */
} Pool;

/* The taps of one position that lie inside the image: their first offset, and so many lines of so many taps. */
typedef struct {
  Size first, lines, line_step, taps, tap_step;
} Inside;

INLINE Size taps_inside(const Axis *axis, Size position, Size *first) {
  Size low = 0, high = axis->taps;
  while (low < high && coordinate(axis, position, low) < 0) low++;
  while (low < high && coordinate(axis, position, high - 1) >= axis->size) high--;
  *first = coordinate(axis, position, low);
  return high - low;
}

INLINE bool is_halved(const Axis *a) {
  return a->taps == 2 && a->stride == 2 && a->step == 1 && !a->first && a->size == 2 * a->count;
}

INLINE Inside inside(const Pool *p, Position at) {
  const Sweep *s = &p->sweep;
  Size y = 2 * at.y, x = 2 * at.x;
  const Size lines = p->halves ? 2 : taps_inside(&s->y, at.y, &y), taps = p->halves ? 2 : taps_inside(&s->x, at.x, &x);
  return (Inside){source_pixel(s, at.image, y, x) * p->channels, lines, s->y.step * s->x.size * p->channels, taps,
                  s->x.step * p->channels};
}

#define EACH_TAP(at, w, channel)                                                                            \
  _Pragma("GCC unroll 2") for (Size line = 0; line < w.lines; line++)                                       \
      _Pragma("GCC unroll 2") for (Size tap = 0, at = w.first + line * w.line_step + channel; tap < w.taps; \
                                   tap++, at += w.tap_step)

INLINE float share_of(const Pool *p, Inside w) {
  return 1.f / most(p->mode ? p->sweep.y.taps * p->sweep.x.taps : w.lines * w.taps, 1);
}

INLINE Vector largest(const Pool *p, Inside w, Size channel, Size lanes) {
  Vector best = splat(-INFINITY);
  EACH_TAP(at, w, channel) {
    Vector x = load(p->x + at, lanes);
    best = choose((x > best) | (x != x), x, best);
  }
  return best;
}

/* Defines a task with code of its own for the windows that halve. */
#define TASK(name, index)                                                                                  \
  INLINE void name##_for(const Pool p, Size index);                                                        \
  static void name(const void *job, Size index, Size worker) {                                             \
    const Pool p = *(const Pool *)job;                                                                     \
    if (p.halves) name##_for((Pool){p.sweep, p.channels, p.mode, p.x, p.dy, p.result, true, true}, index); \
    else name##_for(p, index);                                                                             \
  }                                                                                                        \
  INLINE void name##_for(const Pool p, Size index)

TASK(pool_line, index) {
  for (Position here = {index / p.sweep.y.count, index % p.sweep.y.count, 0}; here.x < p.sweep.x.count; here.x++) {
    const Inside w = inside(&p, here);
    float *y = p.result + result_pixel(&p.sweep, here) * p.channels;
    EACH_VECTOR(channel, lanes, p.channels) {
      Vector sum = {0};
      if (!p.is_max) EACH_TAP(at, w, channel) sum += load(p.x + at, lanes);
      store(y + channel, lanes, p.is_max ? largest(&p, w, channel, lanes) : sum * share_of(&p, w));
    }
  }
}

INLINE void spread_over_maxima(const Pool *p, Inside w, Size channel, Size lanes, Vector dy) {
  const Vector best = largest(p, w, channel, lanes);
  if (p->mode) {
    Vector count = {0};
    EACH_TAP(at, w, channel) count += kept(load(p->x + at, lanes) == best, splat(1));
    dy /= count;
  }
  EACH_TAP(at, w, channel) {
    const Vector share = kept(load(p->x + at, lanes) == best, dy);
    store(p->result + at, lanes, p->halves ? share : share + load(p->result + at, lanes));
  }
}

/* Windows overlap, so one thread has a whole image. It clears each line just before the first window reaches it. */
TASK(spread_image, image) {
  const Sweep *s = &p.sweep;
  Size cleared = 0;
  for (Position here = {image, 0, 0}; here.y < s->y.count; here.y++) {
    Size reach = here.y + 1 < s->y.count ? least(coordinate(&s->y, here.y, s->y.taps - 1) + 1, s->y.size) : s->y.size;
    for (; !p.halves && cleared < reach; cleared++)
      clear_floats(p.result + source_pixel(s, image, cleared, 0) * p.channels, s->x.size * p.channels);
    for (here.x = 0; here.x < s->x.count; here.x++) {
      const Inside w = inside(&p, here);
      EACH_VECTOR(channel, lanes, p.channels) {
        Vector dy = load(p.dy + result_pixel(s, here) * p.channels + channel, lanes);
        if (p.is_max) spread_over_maxima(&p, w, channel, lanes, dy);
        else EACH_TAP(at, w, channel) add_to(p.result + at, lanes, dy * share_of(&p, w));
      }
    }
  }
}

static void pool(Call *call, const Settings *s, bool is_max, bool is_gradient) {
  const Tensor x = image_input(call, is_gradient);
  Pool p = {forward_sweep(call, &x, s->windows), x.shape[3], s->mode, x.data, .is_max = is_max};
  p.halves = is_max && is_halved(&p.sweep.y) && is_halved(&p.sweep.x);
  const Size shape[] = {p.sweep.batch, p.sweep.y.count, p.sweep.x.count, p.channels};
  if (is_gradient) p.dy = sized_input(call, 0, positions(&p.sweep) * p.channels);
  if (!(p.result = output(call, 0, 4, is_gradient ? x.shape : shape))) return;
  const Team team = team_for(call, x.size / LANES);
  parallel(team, is_gradient ? shape[0] : shape[0] * shape[1], is_gradient ? spread_image : pool_line, &p);
}

void max_pool(Call *call, const Settings *s) { pool(call, s, true, false); }
void max_pool_gradient(Call *call, const Settings *s) { pool(call, s, true, true); }
void average_pool(Call *call, const Settings *s) { pool(call, s, false, false); }
void average_pool_gradient(Call *call, const Settings *s) { pool(call, s, false, true); }
