/* Convolutions and linear layers: their shapes, and the choice of a method. A linear layer is a 1x1 convolution.

   Forward:  x, weights, bias?, addend?  ->  y
   Gradient: dy, x, weights, addend?     ->  dx + addend, dweights, dbias

   A convolution's weights are height x width x inputs x outputs. A linear layer's are inputs x outputs, or with
   mode 1 the reverse. */
#include "sums.h"
#include "sweeps.h"

typedef struct {
  Convolution whole; /* With all groups' channels. */
  Tensor x, weights, y;
  Size groups;
} Layer;

static Layer convolution_layer(Call *call, const Settings *s, int first) {
  const Tensor x = image_input(call, first), w = input(call, first + 1);
  const Size inputs = x.shape[3], outputs = w.shape[3];
  REQUIRE(w.rank == 4 && w.shape[0] == s->windows[0].taps && w.shape[1] == s->windows[1].taps,
          "its weights do not fit its window");
  REQUIRE(inputs == w.shape[2] * s->group && outputs && outputs % s->group == 0, "its weights do not fit the channels");
  const Sweep sweep = forward_sweep(call, &x, s->windows);
  const Weights weights = {w.data, w.shape[1] * w.shape[2] * outputs, w.shape[2] * outputs, outputs, 1};
  const Tensor y = {NULL, 4, positions(&sweep) * outputs, {sweep.batch, sweep.y.count, sweep.x.count, outputs}};
  return (Layer){{sweep, {x.data, inputs, inputs}, {NULL, outputs, outputs}, weights}, x, w, y, s->group};
}

static Layer linear_layer(Call *call, const Settings *s, int first) {
  const Tensor x = input(call, first), w = input(call, first + 1);
  const Shards rows = rows_of(call, &x);
  const Size inputs = rows.columns, outputs = w.shape[!s->mode];
  REQUIRE(w.rank == 2 && w.shape[!!s->mode] == inputs && outputs, "its weights do not fit its input");
  const Axis one = {1, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1};
  const Weights weights = {w.data, 0, 0, s->mode ? 1 : outputs, s->mode ? inputs : 1};
  Tensor y = x;
  y.shape[y.rank - 1] = outputs, y.size = rows.rows * outputs;
  return (Layer){{{rows.rows, one, one}, {x.data, inputs, inputs}, {NULL, outputs, outputs}, weights}, x, w, y, 1};
}

static Convolution with_sides_swapped(Convolution c) {
  return (Convolution){
      c.sweep, c.result, c.source, {c.weights.data, c.weights.y, c.weights.x, c.weights.output, c.weights.input}};
}

static void run(Call *call, const Convolution *whole, Size groups, bool is_for_weights, bool is_swapped) {
  if (!positions(&whole->sweep)) return;
  Convolution c = *whole;
  const bool is_depthwise = groups > 1 && groups == c.source.channels && groups == c.result.channels;
  if (is_depthwise) groups = 1;
  c.source.channels /= groups, c.result.channels /= groups;
  Method *method = is_for_weights ? direct_weights : direct;
  if (is_depthwise) method = is_for_weights ? depthwise_weights : depthwise;
  else if (suits_winograd(&c)) method = is_for_weights ? winograd_weights : winograd;
  for (Size group = 0; group < groups; group++) {
    const Size source = group * c.source.channels, result = group * c.result.channels;
    c.source.data = whole->source.data + source, c.result.data = whole->result.data + result;
    c.weights.data = whole->weights.data + (is_swapped ? source : result);
    if (c.bias) c.bias = whole->bias + result;
    if (c.addend) c.addend = whole->addend + result;
    method(call, &c);
    release_scratch(call);
  }
}

static void forward(Call *call, Layer layer) {
  Convolution c = layer.whole;
  c.bias = optional_input(call, 2, c.result.channels), c.addend = optional_input(call, 3, layer.y.size);
  if ((c.result.data = output(call, 0, layer.y.rank, layer.y.shape))) run(call, &c, layer.groups, false, false);
}

static void gradient(Call *call, Layer layer) {
  Convolution c = layer.whole;
  c.result.data = (float *)sized_input(call, 0, layer.y.size);
  Convolution back = with_sides_swapped(c);
  back.addend = optional_input(call, 3, layer.x.size);
  back.result.data = output(call, 0, layer.x.rank, layer.x.shape);
  c.weights.data = output(call, 1, layer.weights.rank, layer.weights.shape);
  float *dbias = output(call, 2, 1, &c.result.channels);
  if (dbias) sum_columns(call, dbias, c.result.data, shards_of(positions(&c.sweep), c.result.channels));
  if (c.weights.data) {
    if (!layer.y.size) memset(c.weights.data, 0, layer.weights.size * sizeof(float));
    Convolution by_rows = c.weights.output == 1 ? c : with_sides_swapped(c);
    run(call, &by_rows, layer.groups, true, false);
  }
  for (Size y = 0; back.result.data && y < least(c.sweep.y.stride, c.sweep.y.size); y++) {
    for (Size x = 0; x < least(c.sweep.x.stride, c.sweep.x.size); x++) {
      back.sweep = backward_sweep(&c.sweep, y, x);
      run(call, &back, layer.groups, false, true);
    }
  }
}

void convolution(Call *call, const Settings *s) { forward(call, convolution_layer(call, s, 0)); }
void convolution_gradient(Call *call, const Settings *s) { gradient(call, convolution_layer(call, s, 1)); }
void linear(Call *call, const Settings *s) { forward(call, linear_layer(call, s, 0)); }
void linear_gradient(Call *call, const Settings *s) { gradient(call, linear_layer(call, s, 1)); }
