/* The kernels as a library of custom operators. It needs none of ONNX Runtime's headers and links to nothing of it. */
#include <setjmp.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "call.h"

/* OrtApi is a table of functions that only ever grows. These are places in its version 17. */
enum {
  API_VERSION = 17,
  CREATE_STATUS = 0,
  CREATE_DOMAIN = 26,
  ADD_TO_DOMAIN = 27,
  ADD_DOMAIN = 28,
  TENSOR_DATA = 51,
  RANK = 61,
  DIMENSIONS = 62,
  TENSOR_SHAPE = 65,
  CREATE_HOST_MEMORY_INFO = 69,
  ALLOCATE = 75,
  FREE = 76,
  FLOAT_ATTRIBUTE = 85,
  INT_ATTRIBUTE = 86,
  INPUT_COUNT = 88,
  GET_INPUT = 90,
  GET_OUTPUT = 91,
  RELEASE_STATUS = 93,
  RELEASE_SHAPE = 99,
  RELEASE_ALLOCATOR = 132,
  INTS_ATTRIBUTE = 163,
  GET_ALLOCATOR = 253,
  PARALLEL_FOR = 274,
};
enum {
  INVALID_ARGUMENT = 2,
  FLOAT_TENSOR = 1,
  INT64_TENSOR = 7,
  OPTIONAL = 1,
  ARENA = 1,
  MOST_SCRATCHES = 8,
  WORK_FOR_A_THREAD = 8192
};

typedef void Function(void);
typedef void *Handle;
typedef void *Status;

static Function *const *api;
static Handle domain, host_memory;

#define API(place, ...) ((Status (*)(__VA_ARGS__))api[place])

static void release(int place, Handle handle) { ((void (*)(Handle))api[place])(handle); }

struct Call {
  Handle context, allocator, scratches[MOST_SCRATCHES];
  const Settings *settings;
  int scratch_count;
  Status status;
  jmp_buf end;
};

static void check(Call *call, Status status) {
  if ((call->status = status)) longjmp(call->end, 1);
}

_Noreturn void fail(Call *call, const char *message) {
  call->status = API(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, message);
  longjmp(call->end, 1);
}

static float *data_of(Call *call, Handle value) {
  static float nothing[1]; /* An empty tensor is still there, so it must not be NULL. */
  void *data;
  check(call, API(TENSOR_DATA, Handle, void **)(value, &data));
  return data ? data : nothing;
}

static Tensor input_if_given(Call *call, int index) {
  Tensor tensor = {.size = 1};
  Handle value = NULL, shape;
  size_t count, rank;
  check(call, API(INPUT_COUNT, Handle, size_t *)(call->context, &count));
  if ((size_t)index < count) check(call, API(GET_INPUT, Handle, size_t, Handle *)(call->context, index, &value));
  if (!value) return tensor;
  tensor.data = data_of(call, value);
  check(call, API(TENSOR_SHAPE, Handle, Handle *)(value, &shape));
  API(RANK, Handle, size_t *)(shape, &rank);
  API(DIMENSIONS, Handle, Size *, size_t)(shape, tensor.shape, least(rank, MOST_AXES));
  release(RELEASE_SHAPE, shape);
  REQUIRE(rank <= MOST_AXES, "an input has more than 8 axes");
  for (; tensor.rank < (Size)rank; tensor.rank++) tensor.size *= tensor.shape[tensor.rank];
  return tensor;
}

Tensor input(Call *call, int index) {
  Tensor tensor = input_if_given(call, index);
  REQUIRE(tensor.data, "an input is missing");
  return tensor;
}

const float *optional_input(Call *call, int index, Size size) {
  Tensor tensor = input_if_given(call, index);
  REQUIRE(!tensor.data || tensor.size == size, "the sizes of its inputs do not fit each other");
  return tensor.data;
}

const float *sized_input(Call *call, int index, Size size) {
  const float *data = optional_input(call, index, size);
  REQUIRE(data, "an input is missing");
  return data;
}

float *output(Call *call, int index, Size rank, const Size *shape) {
  bool is_wanted = call->settings->wanted >> index & 1;
  const Size empty = 0;
  Handle value = NULL;
  check(call, API(GET_OUTPUT, Handle, size_t, const Size *, size_t, Handle *)(
                  call->context, index, is_wanted ? shape : &empty, is_wanted ? rank : 1, &value));
  REQUIRE(value, "an output is missing");
  return is_wanted ? data_of(call, value) : NULL;
}

float *scratch(Call *call, Size floats) {
  REQUIRE(call->scratch_count < MOST_SCRATCHES, "it asks for working memory too often");
  if (!call->allocator) {
    check(call, API(GET_ALLOCATOR, Handle, Handle, Handle *)(call->context, host_memory, &call->allocator));
  }
  Handle memory = NULL;
  check(call, API(ALLOCATE, Handle, size_t, Handle *)(call->allocator, most(floats, 1) * sizeof(float), &memory));
  REQUIRE(memory, "there is not enough memory");
  return call->scratches[call->scratch_count++] = memory;
}

void release_scratch(Call *call) {
  while (call->scratch_count) API(FREE, Handle, Handle)(call->allocator, call->scratches[--call->scratch_count]);
}

Team team_for(Call *call, Size work) {
  return (Team){call, most(1, least(call->settings->threads, work / WORK_FOR_A_THREAD))};
}

typedef struct {
  Task *task;
  const void *job;
  Size tasks;
  _Atomic Size next;
} Queue;

static void work(void *shared, size_t worker) {
  Queue *queue = shared;
  for (Size index; (index = atomic_fetch_add(&queue->next, 1)) < queue->tasks;) queue->task(queue->job, index, worker);
  finish_streams();
}

void parallel(Team team, Size tasks, Task *task, const void *job) {
  Size workers = least(team.threads, tasks);
  Queue queue = {task, job, tasks, 0};
  if (workers <= 1) return work(&queue, 0);
  check(team.call, API(PARALLEL_FOR, Handle, void (*)(void *, size_t), size_t, size_t, void *)(team.call->context, work,
                                                                                               workers, 0, &queue));
}

/* OrtCustomOp as of version 17, and then our own fields. */
typedef struct Definition {
  uint32_t version;
  Function *create_without_status;
  const char *(*name_of)(const struct Definition *);
  const char *(*provider_of)(const struct Definition *);
  int (*input_type)(const struct Definition *, size_t);
  size_t (*input_count)(const struct Definition *);
  int (*output_type)(const struct Definition *, size_t);
  size_t (*output_count)(const struct Definition *);
  Function *compute_without_status;
  void (*destroy)(void *);
  int (*input_need)(const struct Definition *, size_t);
  int (*output_need)(const struct Definition *, size_t);
  int (*input_memory)(const struct Definition *, size_t);
  Function *for_variadic_operands[4];
  Status (*create)(const struct Definition *, const void *, Handle, void **);
  Status (*compute)(void *, Handle);
  Function *infer_shapes, *first_version, *last_version, *of_later_versions[4];
  const char *name;
  Operator *run;
  size_t inputs, outputs;
  bool ends_in_indices;
} Definition;

typedef struct {
  Operator *run;
  Settings settings;
} Kernel;

/* An attribute that the node does not have keeps its default. */
static void allow_missing(Status status) {
  if (status) release(RELEASE_STATUS, status);
}

static Status create(const Definition *definition, const void *table, Handle node, void **result) {
  Settings s = {.group = 1, .threads = 1, .wanted = -1, .low = -INFINITY, .high = INFINITY};
  Size w[10] = {1, 1, 1, 0, 0, 1, 1, 1, 0, 0};
  size_t count = 10;
  allow_missing(API(INTS_ATTRIBUTE, Handle, const char *, Size *, size_t *)(node, "windows", w, &count));
#define READ(place, field) allow_missing(API(place, Handle, const char *, __typeof__(&s.field))(node, #field, &s.field))
  READ(INT_ATTRIBUTE, group), READ(INT_ATTRIBUTE, mode), READ(INT_ATTRIBUTE, threads), READ(INT_ATTRIBUTE, wanted);
  READ(FLOAT_ATTRIBUTE, epsilon), READ(FLOAT_ATTRIBUTE, low), READ(FLOAT_ATTRIBUTE, high);
  bool is_valid = count == 10 && s.group > 0 && s.threads > 0;
  for (int i = 0; i < 10; i++) is_valid &= w[i] >= (i % 5 < 3) && w[i] < 1 << 20;
  memcpy(s.windows, w, sizeof w);
  s.threads = least(s.threads, MOST_THREADS);
  Kernel *kernel = *result = is_valid ? malloc(sizeof *kernel) : NULL;
  if (!kernel) return API(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, "its attributes are out of range");
  *kernel = (Kernel){definition->run, s};
  return NULL;
}

/* Apart from `compute`, whose variables `longjmp` would leave undefined. */
static __attribute__((noinline)) void attempt(const Kernel *kernel, Call *call) {
  if (!setjmp(call->end)) kernel->run(call, &kernel->settings);
}

static Status compute(void *kernel, Handle context) {
  Call call = {.context = context, .settings = &((Kernel *)kernel)->settings};
  attempt(kernel, &call);
  release_scratch(&call);
  if (call.allocator) release(RELEASE_ALLOCATOR, call.allocator);
  return call.status;
}

static const char *name_of(const Definition *d) { return d->name; }
static const char *on_the_cpu(const Definition *d) { return NULL; }
static size_t input_count(const Definition *d) { return d->inputs; }
static size_t output_count(const Definition *d) { return d->outputs; }
static int float_tensor(const Definition *d, size_t index) { return FLOAT_TENSOR; }
static int input_type(const Definition *d, size_t index) {
  return d->ends_in_indices && index + 1 == d->inputs ? INT64_TENSOR : FLOAT_TENSOR;
}
static int optional(const Definition *d, size_t index) { return OPTIONAL; }
static int as_usual(const Definition *d, size_t index) { return 0; }

#define DEFINE(...)              \
  {.version = API_VERSION,       \
   .name_of = name_of,           \
   .provider_of = on_the_cpu,    \
   .input_type = input_type,     \
   .input_count = input_count,   \
   .output_type = float_tensor,  \
   .output_count = output_count, \
   .destroy = free,              \
   .input_need = optional,       \
   .output_need = as_usual,      \
   .input_memory = as_usual,     \
   .create = create,             \
   .compute = compute,           \
   .name = __VA_ARGS__}

static const Definition definitions[] = {
    DEFINE("BatchNorm", batch_norm, 6, 4),
    DEFINE("BatchNormGradient", batch_norm_gradient, 6, 3),
    DEFINE("ChannelScaleGradient", channel_scale_gradient, 3, 2),
    DEFINE("ClipGradient", clip_gradient, 2, 1),
    DEFINE("Convolution", convolution, 4, 1),
    DEFINE("ConvolutionGradient", convolution_gradient, 4, 3),
    DEFINE("Gate", gate, 2, 1),
    DEFINE("GateGradient", gate_gradient, 2, 1),
    DEFINE("LayerNorm", layer_norm, 3, 3),
    DEFINE("LayerNormGradient", layer_norm_gradient, 5, 3),
    DEFINE("Linear", linear, 4, 1),
    DEFINE("LinearGradient", linear_gradient, 4, 3),
    DEFINE("Lookup", lookup, 2, 1, true),
    DEFINE("LookupGradient", lookup_gradient, 3, 1, true),
    DEFINE("PoolLargest", max_pool, 1, 1),
    DEFINE("PoolLargestGradient", max_pool_gradient, 2, 1),
    DEFINE("PoolMean", average_pool, 1, 1),
    DEFINE("PoolMeanGradient", average_pool_gradient, 2, 1),
    DEFINE("SoftmaxGradient", softmax_gradient, 2, 1),
};

/* The caller sees to it that the first call ends before a second begins. */
EXPORTED Status RegisterCustomOps(Handle options, Function *const *(*const *base)(uint32_t)) {
  if (!domain) {
    api = base[0](API_VERSION);
    Status status = API(CREATE_HOST_MEMORY_INFO, int, int, Handle *)(ARENA, 0, &host_memory);
    if (status || (status = API(CREATE_DOMAIN, const char *, Handle *)("devplace", &domain))) return status;
    for (size_t i = 0; i < sizeof definitions / sizeof *definitions; i++) {
      if ((status = API(ADD_TO_DOMAIN, Handle, const Definition *)(domain, &definitions[i]))) return status;
    }
  }
  return API(ADD_DOMAIN, Handle, Handle)(options, domain);
}

/* The floats in the widest vector that this processor and its operating system have. */
EXPORTED int widest_vector(void) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 16 : 8;
  }
#endif
  return 4;
}
