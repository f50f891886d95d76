#include "sweeps.h"

Tensor image_input(Call *call, int index) {
  Tensor image = input(call, index);
  REQUIRE(image.rank == 4 && image.shape[1] && image.shape[2] && image.shape[3], "it needs images that are not empty");
  return image;
}

static Axis forward_axis(Call *call, Size size, const Window *w) {
  Size room = size + w->before + w->after - (w->taps - 1) * w->dilation - 1;
  REQUIRE(room >= 0, "its window is larger than the image");
  Size count = room / w->stride + 1;
  return (Axis){count, w->taps, size, -w->before, w->stride, w->dilation, 0, 1, count, 0, 1};
}

Sweep forward_sweep(Call *call, const Tensor *image, const Window *windows) {
  Axis y = forward_axis(call, image->shape[1], &windows[0]), x = forward_axis(call, image->shape[2], &windows[1]);
  return (Sweep){image->shape[0], y, x};
}

/* The pixels phase, phase + stride and so on are all read by the same taps, which are evenly spaced. */
static Axis backward_axis(const Axis *f, Size phase) {
  Axis b = {pieces(f->size - phase, f->stride), 0, f->count, 0, 1, 1, 0, 0, f->size, phase, f->stride};
  for (Size tap = f->taps - 1; tap >= 0; tap--) {
    Size distance = phase - coordinate(f, 0, tap);
    if (distance % f->stride) continue;
    if (b.taps == 0) b.first = distance / f->stride, b.first_tap = tap;
    if (b.taps == 1) b.step = distance / f->stride - b.first, b.tap_step = tap - b.first_tap;
    b.taps++;
  }
  return b;
}

Sweep backward_sweep(const Sweep *forward, Size phase_y, Size phase_x) {
  return (Sweep){forward->batch, backward_axis(&forward->y, phase_y), backward_axis(&forward->x, phase_x)};
}
