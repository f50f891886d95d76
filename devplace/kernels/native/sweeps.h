/* A window that sweeps over an image. A convolution is one sweep, and its input's gradient one for each phase of its
   stride, over the gradient of the result. */
#pragma once

#include "call.h"

typedef struct {
  Size count, taps;               /* Positions of the window, and its taps. */
  Size size, first, stride, step; /* At position i, tap t reads first + i stride + t step, if that is in [0, size). */
  Size first_tap, tap_step;       /* Which of the kernel's taps that is. */
  Size places, first_place, place_step; /* The size of the result, and where in it position i goes. */
} Axis;

typedef struct {
  Size batch;
  Axis y, x;
} Sweep;

/* One position of a sweep. */
typedef struct {
  Size image, y, x;
} Position;

/* Some of an image's channels. `pitch` leads from one pixel to the next. */
typedef struct {
  float *data;
  Size channels, pitch;
} Pixels;

/* The steps from one weight to the next along each axis. One of the last two is 1. */
typedef struct {
  float *data;
  Size y, x, input, output;
} Weights;

/* result = addend + bias + source * weights. For the weights' gradient, `result` is read and `weights` is written. */
typedef struct {
  Sweep sweep;
  Pixels source, result;
  Weights weights;
  const float *bias, *addend;
} Convolution;

typedef void Method(Call *call, const Convolution *convolution);
Method direct, direct_weights, winograd, winograd_weights, depthwise, depthwise_weights;
bool suits_winograd(const Convolution *convolution);

Tensor image_input(Call *call, int index);
Sweep forward_sweep(Call *call, const Tensor *image, const Window *windows);
Sweep backward_sweep(const Sweep *forward, Size phase_y, Size phase_x);

INLINE Size positions(const Sweep *s) { return s->batch * s->y.count * s->x.count; }

INLINE bool streams_result(const Convolution *c) {
  const Size size = c->sweep.batch * c->sweep.y.places * c->sweep.x.places * c->result.pitch;
  return is_streamed(c->result.data, size, c->result.channels | c->result.pitch);
}

INLINE Position position_at(const Sweep *s, Size index) {
  return (Position){index / s->x.count / s->y.count, index / s->x.count % s->y.count, index % s->x.count};
}

INLINE void advance(const Sweep *s, Position *at) {
  if (++at->x < s->x.count) return;
  at->x = 0;
  if (++at->y == s->y.count) at->y = 0, at->image++;
}

INLINE Size coordinate(const Axis *axis, Size position, Size tap) {
  return axis->first + position * axis->stride + tap * axis->step;
}

INLINE bool is_inside(const Axis *axis, Size at) { return (uint64_t)at < (uint64_t)axis->size; }

INLINE Size source_pixel(const Sweep *s, Size image, Size y, Size x) { return (image * s->y.size + y) * s->x.size + x; }

INLINE Size result_pixel(const Sweep *s, Position at) {
  Size y = s->y.first_place + at.y * s->y.place_step, x = s->x.first_place + at.x * s->x.place_step;
  return (at.image * s->y.places + y) * s->x.places + x;
}

INLINE float *tap_weights(const Convolution *c, Size tap_y, Size tap_x) {
  const Axis *y = &c->sweep.y, *x = &c->sweep.x;
  Size down = y->first_tap + tap_y * y->tap_step, across = x->first_tap + tap_x * x->tap_step;
  return c->weights.data + down * c->weights.y + across * c->weights.x;
}
