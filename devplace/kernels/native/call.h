/* What a kernel sees of ONNX Runtime. Tensors are float32, and images are batch x height x width x channels. */
#pragma once

#include <math.h>

#include "vectors.h"

#define EXPORTED __attribute__((visibility("default")))

enum { MOST_AXES = 8, MOST_THREADS = 256 };

typedef struct {
  float *data;
  Size rank, size, shape[MOST_AXES];
} Tensor;

typedef struct {
  Size taps, stride, dilation, before, after;
} Window;

/* The attributes of a node. Each operator reads those that it needs. */
typedef struct {
  Window windows[2];
  Size group, mode, threads;
  Size wanted; /* One bit for each output. The others are left empty. */
  float epsilon, low, high;
} Settings;

typedef struct Call Call;

/* Ends the operator with this error. Only the thread that the operator was called on may fail. */
_Noreturn void fail(Call *call, const char *message);
#define REQUIRE(condition, message) ((condition) ? (void)0 : fail(call, message))

Tensor input(Call *call, int index);
/* The data of an input that must have this many values, or NULL if the node leaves it out. */
const float *optional_input(Call *call, int index, Size size);
const float *sized_input(Call *call, int index, Size size);
/* NULL if it is not wanted. */
float *output(Call *call, int index, Size rank, const Size *shape);

/* Working memory from the session's arena, which goes back at `release_scratch` or when the operator ends. */
float *scratch(Call *call, Size floats);
void release_scratch(Call *call);

/* The threads that share a piece of work. Their working memory must not affect a result, so results repeat. */
typedef struct {
  Call *call;
  Size threads;
} Team;

typedef void Task(const void *job, Size index, Size worker);

/* The session's threads, or fewer where `work` (about a count of vector operations) does not repay waking them. */
Team team_for(Call *call, Size work);
void parallel(Team team, Size tasks, Task *task, const void *job);

typedef void Operator(Call *call, const Settings *settings);
Operator average_pool, average_pool_gradient, batch_norm, batch_norm_gradient, channel_scale_gradient, clip_gradient,
    convolution, convolution_gradient, gate, gate_gradient, layer_norm, layer_norm_gradient, linear, linear_gradient,
    lookup, lookup_gradient, max_pool, max_pool_gradient, softmax_gradient;
