/* A stand-in for cuDNN 9, which logs each convolution with its filter and engine, and checks shapes and addresses. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

enum { SUCCESS, BAD_PARAM = 2000, NOT_SUPPORTED = 3000, MOST_AXES = 8 };

typedef struct { void *stream; } Handle;

#define ILLEGAL(status, ...) (stand_in_note("illegal", NULL, 0, __VA_ARGS__), status)

size_t cudnnGetVersion(void) { return 91400; }

const char *cudnnGetErrorString(int status) { return status == BAD_PARAM ? "bad parameter" : "not supported"; }

void cudnnGetLastErrorString(char *text, size_t room) { snprintf(text, room, "%s", ""); }

int cudnnCreate(Handle **handle) { return *handle = calloc(1, sizeof(Handle)), SUCCESS; }

int cudnnSetStream(Handle *handle, void *stream) { return handle->stream = stream, SUCCESS; }

int cudnnGetStream(Handle *handle, void **stream) { return *stream = handle->stream, SUCCESS; }

/* The older interface, of everything but plain convolutions */

int cudnnSetTensorNdDescriptor(void *tensor, int type, int rank, const int *sizes) {
    if (rank > MOST_AXES) return ILLEGAL(NOT_SUPPORTED, "a tensor of %d axes for cuDNN", rank);
    for (int axis = 0; axis < rank; axis++)
        if (sizes[axis] <= 0) return ILLEGAL(BAD_PARAM, "an empty tensor for cuDNN");
    return SUCCESS;
}

int cudnnSetLRNDescriptor(void *norm, unsigned size, double alpha, double beta, double bias) {
    if (size - 1 < 16 && bias >= 1e-5 && beta >= 0.01) return SUCCESS;
    return ILLEGAL(BAD_PARAM, "an LRN of size %u, beta %g and bias %g", size, beta, bias);
}

#define CREATE(name) \
    int cudnnCreate##name##Descriptor(void **made) { return *made = malloc(1), SUCCESS; }
#define NO_ROOM(name) \
    int name(void *handle, void *how, void *from, void *to, size_t *bytes) { return *bytes = 0, SUCCESS; }
#define KERNEL(name) \
    int name(Handle *handle) { return stand_in_kernel(handle->stream, #name), SUCCESS; }

CREATE(Activation) CREATE(Convolution) CREATE(Filter) CREATE(LRN) CREATE(Pooling) CREATE(ReduceTensor) CREATE(Tensor)
NO_ROOM(cudnnGetReductionIndicesSize) NO_ROOM(cudnnGetReductionWorkspaceSize)
KERNEL(cudnnActivationForward) KERNEL(cudnnAddTensor) KERNEL(cudnnLRNCrossChannelForward) KERNEL(cudnnPoolingForward)
KERNEL(cudnnBatchNormalizationForwardInference) KERNEL(cudnnBatchNormalizationForwardTraining)
KERNEL(cudnnConvolutionBiasActivationForward) KERNEL(cudnnConvolutionForward)
KERNEL(cudnnReduceTensor) KERNEL(cudnnRNNForward) KERNEL(cudnnSoftmaxForward)

/* Recurrent layers. Their weights are said to have no elements, so that none is copied. */

CREATE(Dropout) CREATE(RNN) CREATE(RNNData)

int cudnnDropoutGetStatesSize(void *handle, size_t *bytes) { return *bytes = 0, SUCCESS; }

int cudnnGetRNNWeightSpaceSize(void *handle, void *layer, size_t *bytes) { return *bytes = 16, SUCCESS; }

int cudnnGetRNNTempSpaceSizes(void *handle, void *layer, int mode, void *x, size_t *work, size_t *reserve) {
    return *work = *reserve = 0, SUCCESS;
}

int cudnnGetRNNWeightParams(void *handle, void *layer, int index, size_t bytes, void *weights, int gate, void *matrix,
                            void **matrix_at, void *bias, void **bias_at) {
    return *matrix_at = *bias_at = weights, SUCCESS;
}

int cudnnGetTensorNdDescriptor(void *tensor, int room, int *type, int *rank, int *sizes) {
    return *rank = room, memset(sizes, 0, room * sizeof *sizes), SUCCESS;
}

/* The graph interface. The numbers are those of cudnn_graph.h. */

enum { HEURISTICS = 4, FORWARD_CONVOLUTION = 10, TENSOR = 17 };
enum {
    HEURISTICS_GRAPH = 201, HEURISTICS_RESULTS, CONFIGURATION_ENGINE = 300, CONFIGURATION_SHARED_MEMORY = 304,
    PLAN_CONFIGURATION = 401, FORWARD_FILTER = 703, BACKWARD_FILTER = 709, GRAPH_OPERATIONS = 801, GRAPH_ENGINES,
    TENSOR_TYPE = 901, TENSOR_SIZES, PACK_ADDRESSES = 1001, ENGINE_GRAPH = 1300, ENGINE_INDEX, ENGINE_NOTES = 1303,
};
enum { AS_HANDLE, AS_BOOLEAN = 2, AS_INT64, AS_DOUBLE = 5, AS_POINTER, AS_DESCRIPTOR = 15 };
enum { TENSOR_CORES = 0, NONDETERMINISTIC = 4, HALF = 2, MOST_VALUES = 16, MOST_ATTRIBUTES = 24 };

/* In the order in which the heuristics offer them. */
static const struct { const char *name; int count, notes[2]; } ENGINES[] = {
    {"tensor-cores-unordered", 2, {TENSOR_CORES, NONDETERMINISTIC}},
    {"tensor-cores", 1, {TENSOR_CORES}},
    {"unordered", 1, {NONDETERMINISTIC}},
    {"plain"},
};
enum { ENGINE_COUNT = sizeof ENGINES / sizeof *ENGINES };

typedef struct { int name, count; int64_t values[MOST_VALUES]; } Attribute;
typedef struct Descriptor { int type, engine; struct Descriptor *graph; Attribute attributes[MOST_ATTRIBUTES]; } Descriptor;

/* An attribute that was never set is the first empty one. */
static Attribute *find(Descriptor *descriptor, int name) {
    Attribute *each = descriptor->attributes;
    while (each->count && each->name != name && each < descriptor->attributes + MOST_ATTRIBUTES - 1) each++;
    return each;
}

static Descriptor *part(Descriptor *descriptor, int name) { return (Descriptor *)find(descriptor, name)->values[0]; }

int cudnnBackendCreateDescriptor(int type, Descriptor **made) {
    return (*made = calloc(1, sizeof(Descriptor)))->type = type, SUCCESS;
}

int cudnnBackendSetAttribute(Descriptor *descriptor, int name, int as, int64_t count, const void *values) {
    Attribute *attribute = find(descriptor, name);
    int is_wide = as == AS_HANDLE || as == AS_INT64 || as == AS_DOUBLE || as == AS_POINTER || as == AS_DESCRIPTOR;
    *attribute = (Attribute){name, count < MOST_VALUES ? count : MOST_VALUES};
    memcpy(attribute->values, values, is_wide ? 8 * attribute->count : as == AS_BOOLEAN ? 1 : 4);
    if (name == HEURISTICS_GRAPH || name == ENGINE_GRAPH) descriptor->graph = part(descriptor, name);
    if (name == ENGINE_INDEX) descriptor->engine = attribute->values[0];
    if (name == CONFIGURATION_ENGINE || name == PLAN_CONFIGURATION)
        descriptor->graph = part(descriptor, name)->graph, descriptor->engine = part(descriptor, name)->engine;
    return SUCCESS;
}

int cudnnBackendFinalize(Descriptor *descriptor) {
    if (descriptor->type == HEURISTICS) stand_in_note("plan", NULL, 0, "");
    Attribute *sizes = find(descriptor, TENSOR_SIZES);
    for (int axis = 0; descriptor->type == TENSOR && axis < sizes->count; axis++)
        if (sizes->values[axis] <= 0) return ILLEGAL(BAD_PARAM, "an empty tensor for a convolution");
    return SUCCESS;
}

int cudnnBackendGetAttribute(Descriptor *descriptor, int name, int as, int64_t room, int64_t *found, void *values) {
    int64_t count = as == AS_INT64 || name == CONFIGURATION_ENGINE || name == PLAN_CONFIGURATION;
    if (name == CONFIGURATION_SHARED_MEMORY) return *(int *)values = 0, SUCCESS;
    if (name == HEURISTICS_RESULTS) count = ENGINE_COUNT;
    if (name == ENGINE_NOTES) count = ENGINES[descriptor->engine].count;
    if (room && room < count) count = room;
    for (int i = 0; room && values && i < count; i++) {
        if (as == AS_DESCRIPTOR) {
            Descriptor *result = ((Descriptor **)values)[i];
            result->graph = descriptor->graph, result->engine = name == HEURISTICS_RESULTS ? i : descriptor->engine;
        } else if (as == AS_INT64) {
            *(int64_t *)values = name == ENGINE_INDEX ? descriptor->engine : name == GRAPH_ENGINES ? ENGINE_COUNT : 0;
        } else {
            ((int *)values)[i] = ENGINES[descriptor->engine].notes[i];
        }
    }
    if (found) *found = count;
    return SUCCESS;
}

int cudnnBackendExecute(Handle *handle, Descriptor *plan, Descriptor *pack) {
    Attribute *addresses = find(pack, PACK_ADDRESSES);
    for (int i = 0; i < addresses->count; i++)
        if (stand_in_gpu_of((void *)addresses->values[i]) < 0 || addresses->values[i] % 16)
            return ILLEGAL(BAD_PARAM, "a tensor of a convolution at %p", (void *)addresses->values[i]);
    Descriptor *operation = part(plan->graph, GRAPH_OPERATIONS);
    Descriptor *filter = part(operation, operation->type == FORWARD_CONVOLUTION ? FORWARD_FILTER : BACKWARD_FILTER);
    int64_t width = 0;
    for (int axis = 2; filter && axis < find(filter, TENSOR_SIZES)->count; axis++)
        if (find(filter, TENSOR_SIZES)->values[axis] > width) width = find(filter, TENSOR_SIZES)->values[axis];
    int has_tensor_cores = ENGINES[plan->engine].count && ENGINES[plan->engine].notes[0] == TENSOR_CORES;
    const char *type = filter && find(filter, TENSOR_TYPE)->values[0] == HALF ? "float16" : has_tensor_cores ? "tf32" : "float32";
    stand_in_kernel(handle->stream, "convolution %s %s %jd", type, ENGINES[plan->engine].name, (intmax_t)width);
    return SUCCESS;
}
