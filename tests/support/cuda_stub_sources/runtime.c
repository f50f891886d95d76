/* A strict stand-in for CUDA's runtime. It copies, but runs no kernel.
 *
 * The host faults when it touches a GPU's memory. A stream does its work as late as CUDA allows, so a missing wait
 * shows as stale bytes. What a real GPU would refuse or get wrong is logged as `illegal`.
 * cuda_stub.py makes every call that is not here succeed and do nothing. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stand_in.h"

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_LAUNCH = 9, NO_DEVICE = 100, INVALID_DEVICE, NOT_READY = 600 };
enum { NOT_IN_CAPTURE = 900, CAPTURE_INVALIDATED, DEPENDS_ON_CAPTURE = 906 };
enum { MOST_GPUS = 8, PAGE = 4096, LINE = 400 };
#define SPACE_OF_A_GPU ((size_t)1 << 38)

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define APPEND(list, count) (list = realloc(list, ++(count) * sizeof *list), &list[(count) - 1])

static _Thread_local int selected, last_error;

static int fail(int status) { return last_error = status; }

static double setting(const char *name, double otherwise) { return getenv(name) ? atof(getenv(name)) : otherwise; }

void stand_in_note(const char *kind, const void *stream, size_t bytes, const char *format, ...) {
    static int log = -1;
    if (log < 0 && getenv("CUDA_STUB_LOG")) log = open(getenv("CUDA_STUB_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (log < 0) return;
    char detail[LINE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    dprintf(log, "%s %d %d %ju %zu %s\n", kind, getpid(), selected, (uintmax_t)(uintptr_t)stream, bytes, detail);
}

#define ILLEGAL(status, ...) (stand_in_note("illegal", NULL, 0, __VA_ARGS__), fail(status))

/* Devices */

static int gpus(void) { return setting("CUDA_STUB_GPUS", 2); }

static size_t capacity(void) { return setting("CUDA_STUB_GIGABYTES", 80) * 1e9; }

int cudaGetDeviceCount(int *count) { return (*count = gpus()) ? SUCCESS : NO_DEVICE; }

int cudaSetDevice(int index) {
    if (index < 0 || index >= gpus()) return fail(INVALID_DEVICE);
    selected = index;
    return SUCCESS;
}

int cudaGetDevice(int *index) { return *index = selected, SUCCESS; }

int cudaRuntimeGetVersion(int *version) { return *version = 13000, SUCCESS; }

int cudaDriverGetVersion(int *version) { return *version = setting("CUDA_STUB_DRIVER", 13000), SUCCESS; }

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int status = last_error;
    last_error = SUCCESS;
    return status;
}

const char *cudaGetErrorString(int status) {
    if (status >= NOT_IN_CAPTURE) return "operation not permitted when stream is capturing";
    return status == NO_DEVICE ? "no GPU is present" : status == OUT_OF_MEMORY ? "out of memory" : "stand-in failure";
}

const char *cudaGetErrorName(int status) { return cudaGetErrorString(status); }

static int capability(void) { return setting("CUDA_STUB_CAPABILITY", 80); }

/* The limits of an A100: each with its number as an attribute, and its offset in CUDA 13's cudaDeviceProp. */
static const struct { int attribute, offset, value; } LIMITS[] = {
    {8, 296, 48 << 10}, {12, 304, 65536}, {10, 308, 32}, {1, 320, 1024}, {2, 324, 1024}, {3, 328, 1024}, {4, 332, 64},
    {5, 336, INT32_MAX}, {6, 340, 65535}, {7, 344, 65535}, {16, 384, 108}, {39, 604, 2048}, {81, 624, 163 << 10},
    {97, 672, 163 << 10},
};

int cudaGetDeviceProperties(char *properties, int index) {
    memset(properties, 0, 688);
    strcpy(properties, "stand-in GPU");
    properties[256] = 1 + index; /* Its UUID. */
    *(size_t *)(properties + 288) = capacity();
    *(int *)(properties + 360) = capability() / 10, *(int *)(properties + 364) = capability() % 10;
    for (size_t i = 0; i < sizeof LIMITS / sizeof *LIMITS; i++) *(int *)(properties + LIMITS[i].offset) = LIMITS[i].value;
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int attribute, int index) {
    enum { MAJOR = 75, MINOR };
    *value = attribute == MAJOR ? capability() / 10 : attribute == MINOR ? capability() % 10 : 1;
    for (size_t i = 0; i < sizeof LIMITS / sizeof *LIMITS; i++)
        if (LIMITS[i].attribute == attribute) *value = LIMITS[i].value;
    return SUCCESS;
}

/* Addresses */

typedef struct { char *start; size_t bytes; } Block;

static Block *blocks; /* On the GPUs, and pinned on the host. */
static size_t block_count, bytes_in_use, space_used[MOST_GPUS];
static char *forbidden, *reachable; /* Two mappings of the same pages. */

int stand_in_gpu_of(const void *address) {
    size_t gpu = ((uintptr_t)address - (uintptr_t)forbidden) / SPACE_OF_A_GPU;
    return forbidden && gpu < MOST_GPUS ? (int)gpu : -1;
}

void *stand_in_reach(const void *address) {
    return stand_in_gpu_of(address) < 0 ? (void *)address : reachable + ((char *)address - forbidden);
}

static Block *block_around(const void *address, size_t bytes) {
    for (Block *block = blocks; block < blocks + block_count; block++)
        if (block->start <= (char *)address && (char *)address + bytes <= block->start + block->bytes) return block;
    return NULL;
}

static int is_pageable(const void *address) { return stand_in_gpu_of(address) < 0 && !block_around(address, 1); }

static const char *place_of(const void *address) {
    return stand_in_gpu_of(address) >= 0 ? "device" : is_pageable(address) ? "pageable" : "pinned";
}

int cudaPointerGetAttributes(struct { int type, device; const void *on_device, *on_host; } *found, const void *address) {
    LOCKED;
    found->device = stand_in_gpu_of(address);
    found->type = found->device >= 0 ? 2 : !is_pageable(address);
    found->on_device = found->on_host = address;
    return SUCCESS;
}

/* Streams */

enum { KERNEL, COPY, FILL, HOST_CALL, WAIT = 6 }; /* As CUDA numbers the types of a graph's nodes. */

typedef struct Stream Stream;
typedef struct { Stream *stream; size_t position; } Event;
typedef struct {
    int type, byte;
    char *target, *source, *text;
    size_t bytes;
    int owns_source;
    void (*function)(void *);
    Event awaited;
} Work;
typedef struct { Work *nodes; size_t count; int is_invalid; pthread_t thread; } Graph;

struct Stream {
    const void *handle;
    int gpu, is_blocking, is_held;
    Work *pending;
    size_t count, next, ended; /* `ended` counts all work ever done, and `next` that within `pending`. */
    Graph *capture;
};

static Stream **streams;
static size_t stream_count;

#define EACH_STREAM(each) for (Stream **at = streams, *each; at < streams + stream_count && (each = *at); at++)

static int is_default(const void *handle) { return (uintptr_t)handle <= 1; }

/* A handle that was not made here stands for another library's stream. */
static Stream *stream_of(const void *handle) {
    handle = is_default(handle) ? NULL : handle;
    EACH_STREAM(each) if (each->handle == handle && (handle || each->gpu == selected)) return each;
    Stream *made = *APPEND(streams, stream_count) = calloc(1, sizeof(Stream));
    made->handle = handle, made->gpu = selected;
    return made;
}

static Event end_of(Stream *stream) { return (Event){stream, stream->ended + stream->count - stream->next}; }

static void reach(Event event) {
    Stream *stream = event.stream;
    while (stream && stream->ended < event.position) {
        Work work = stream->pending[stream->next++];
        stream->ended++;
        if (stream->next == stream->count) stream->next = stream->count = 0;
        if (work.type == WAIT) reach(work.awaited);
        if (work.type == HOST_CALL) work.function(work.target);
        if (work.type == FILL) memset(stand_in_reach(work.target), work.byte, work.bytes);
        if (work.type == COPY) memmove(stand_in_reach(work.target), stand_in_reach(work.source), work.bytes);
        if (work.owns_source) free(work.source);
    }
}

void stand_in_drain(const void *handle) {
    LOCKED;
    Stream *stream = stream_of(handle);
    if (is_default(handle)) EACH_STREAM(each) if (each->is_blocking && each->gpu == selected) reach(end_of(each));
    reach(end_of(stream));
}

/* Spoils the captures that a call would break. With no stream, the call concerns the whole device. */
static int breaks_capture(Stream *stream, const char *call) {
    int status = SUCCESS;
    EACH_STREAM(each) {
        if (!each->capture) continue;
        int is_implied = stream && !stream->handle && each->is_blocking && each->gpu == selected;
        if (each != stream && !is_implied && (stream || !pthread_equal(each->capture->thread, pthread_self()))) continue;
        each->capture->is_invalid = 1;
        stand_in_note("uncapturable", each->handle, 0, "%s", call);
        status = fail(is_implied ? DEPENDS_ON_CAPTURE : NOT_IN_CAPTURE);
    }
    return status;
}

static int enqueue(const void *handle, Work work) {
    LOCKED;
    Stream *stream = stream_of(handle);
    if (work.type == KERNEL && stream->gpu != selected) return ILLEGAL(INVALID_VALUE, "a stream of another GPU");
    if (stream->capture) {
        work.text = work.text ? strdup(work.text) : NULL;
        *APPEND(stream->capture->nodes, stream->capture->count) = work;
        return stream->capture->is_invalid ? fail(CAPTURE_INVALIDATED) : SUCCESS;
    }
    if (is_default(handle) && breaks_capture(stream, "work on the default stream")) return last_error;
    if (work.type == KERNEL) return stand_in_note("kernel", handle, 0, "%s", work.text), SUCCESS;
    if (work.type == COPY) stand_in_note("copy", handle, work.bytes, "%s %s", place_of(work.source), place_of(work.target));
    if (work.type == COPY && is_pageable(work.source)) { /* CUDA has read it when the call returns. */
        work.source = memcpy(malloc(work.bytes), work.source, work.bytes);
        work.owns_source = 1;
    }
    *APPEND(stream->pending, stream->count) = work;
    if (is_default(handle) || (work.type == COPY && is_pageable(work.target))) stand_in_drain(handle);
    return SUCCESS;
}

static int wait_for(const void *handle, const char *kind) {
    LOCKED;
    if (breaks_capture(stream_of(handle), "a wait")) return last_error;
    stand_in_note(kind, handle, 0, "stream");
    return stand_in_drain(handle), SUCCESS;
}

int cudaStreamSynchronize(void *handle) { return wait_for(handle, "wait"); }

void stand_in_hold(const void *handle, int is_held) {
    LOCKED;
    stream_of(handle)->is_held = is_held;
}

int cudaStreamQuery(void *handle) {
    LOCKED;
    return stream_of(handle)->is_held ? NOT_READY : wait_for(handle, "poll");
}

static void drain_all(void) { EACH_STREAM(each) reach(end_of(each)); }

int cudaDeviceSynchronize(void) {
    LOCKED;
    if (breaks_capture(NULL, "a wait for the device")) return last_error;
    stand_in_note("wait", NULL, 0, "device");
    return drain_all(), SUCCESS;
}

int cudaStreamCreateWithFlags(void **handle, unsigned is_non_blocking) {
    LOCKED;
    stream_of(*handle = malloc(1))->is_blocking = !is_non_blocking;
    return SUCCESS;
}

int cudaStreamCreate(void **handle) { return cudaStreamCreateWithFlags(handle, 0); }

int cudaStreamCreateWithPriority(void **handle, unsigned flags) { return cudaStreamCreateWithFlags(handle, flags); }

int cudaEventCreateWithFlags(Event **event) { return *event = calloc(1, sizeof(Event)), SUCCESS; }

int cudaEventCreate(Event **event) { return cudaEventCreateWithFlags(event); }

int cudaEventDestroy(Event *event) { return free(event), SUCCESS; }

int cudaEventRecord(Event *event, void *handle) {
    LOCKED;
    return *event = end_of(stream_of(handle)), SUCCESS;
}

int cudaEventRecordWithFlags(Event *event, void *handle) { return cudaEventRecord(event, handle); }

int cudaStreamWaitEvent(void *handle, Event *event) { return enqueue(handle, (Work){WAIT, .awaited = *event}); }

static int wait_for_event(Event *event, const char *kind) {
    LOCKED;
    if (event->stream && event->stream->capture) return breaks_capture(event->stream, "a wait for an event");
    stand_in_note(kind, NULL, 0, "event");
    return reach(*event), SUCCESS;
}

int cudaEventSynchronize(Event *event) { return wait_for_event(event, "wait"); }

int cudaEventQuery(Event *event) { return wait_for_event(event, "poll"); }

int cudaLaunchHostFunc(void *handle, void (*function)(void *), void *data) {
    return enqueue(handle, (Work){HOST_CALL, .function = function, .target = data});
}

/* Memory */

int cudaMemGetInfo(size_t *available, size_t *total) { return *available = (*total = capacity()) - bytes_in_use, SUCCESS; }

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

int cudaMalloc(void **address, size_t bytes) {
    LOCKED;
    if (!forbidden) {
        int pages = memfd_create("stand-in GPUs", 0), flags = MAP_SHARED | MAP_NORESERVE;
        if (ftruncate(pages, MOST_GPUS * SPACE_OF_A_GPU)) return fail(OUT_OF_MEMORY);
        forbidden = mmap(NULL, MOST_GPUS * SPACE_OF_A_GPU, PROT_NONE, flags, pages, 0);
        reachable = mmap(NULL, MOST_GPUS * SPACE_OF_A_GPU, PROT_READ | PROT_WRITE, flags, pages, 0);
    }
    if (breaks_capture(NULL, "an allocation")) return last_error;
    if (bytes_in_use + bytes > capacity()) return fail(OUT_OF_MEMORY);
    *address = bytes ? forbidden + selected * SPACE_OF_A_GPU + space_used[selected] : NULL;
    if (!bytes) return SUCCESS;
    *APPEND(blocks, block_count) = (Block){*address, bytes};
    space_used[selected] += whole_pages(bytes), bytes_in_use += bytes;
    return stand_in_note("allocate", NULL, bytes, ""), SUCCESS;
}

int cudaHostRegister(void *address, size_t bytes) {
    LOCKED;
    if (breaks_capture(NULL, "pinning")) return last_error;
    *APPEND(blocks, block_count) = (Block){address, bytes};
    return stand_in_note("pin", NULL, bytes, ""), SUCCESS;
}

int cudaMallocHost(void **address, size_t bytes) {
    *address = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return cudaHostRegister(*address, bytes + 1);
}

int cudaHostAlloc(void **address, size_t bytes) { return cudaMallocHost(address, bytes); }

/* Gives the size of the block that began there, or 0. */
static size_t forget(void *address, const char *kind) {
    LOCKED;
    Block *block = block_around(address, 1);
    if (!address || breaks_capture(NULL, "freeing")) return 0;
    if (!block || block->start != address) return ILLEGAL(INVALID_VALUE, "%s of what is no allocation", kind), 0;
    drain_all();
    block = block_around(address, 1);
    size_t bytes = block->bytes;
    *block = blocks[--block_count];
    return stand_in_note(kind, NULL, bytes, ""), bytes;
}

int cudaFree(void *address) {
    LOCKED;
    size_t bytes = forget(address, "free");
    bytes_in_use -= bytes;
    if (bytes) madvise(stand_in_reach(address), whole_pages(bytes), MADV_REMOVE);
    return bytes || !address ? SUCCESS : last_error;
}

int cudaHostUnregister(void *address) { return forget(address, "unpin") ? SUCCESS : last_error; }

int cudaFreeHost(void *address) {
    size_t bytes = forget(address, "unpin");
    return bytes ? munmap(address, bytes) : address ? last_error : SUCCESS;
}

static int check_range(const void *address, size_t bytes) {
    LOCKED;
    if (is_pageable(address)) return SUCCESS;
    if (!block_around(address, bytes)) return ILLEGAL(INVALID_VALUE, "%zu bytes that are not in one allocation", bytes);
    int gpu = stand_in_gpu_of(address);
    if (gpu >= 0 && gpu != selected) stand_in_note("illegal", NULL, 0, "memory of GPU %d, which is not selected", gpu);
    return SUCCESS;
}

int cudaMemcpyAsync(void *target, void *source, size_t bytes, int direction, void *handle) {
    if (!bytes) return SUCCESS;
    int real_direction = 2 * (stand_in_gpu_of(source) >= 0) + (stand_in_gpu_of(target) >= 0), by_address = 4;
    if (direction != by_address && direction != real_direction)
        stand_in_note("illegal", handle, bytes, "a copy of kind %d that is one of kind %d", direction, real_direction);
    if (check_range(target, bytes) || check_range(source, bytes)) return last_error;
    return enqueue(handle, (Work){COPY, .target = target, .source = source, .bytes = bytes});
}

int cudaMemcpy(void *target, void *source, size_t bytes, int direction) {
    return cudaMemcpyAsync(target, source, bytes, direction, NULL);
}

int cudaMemcpy2DAsync(void *target, size_t target_pitch, void *source, size_t source_pitch, size_t width, size_t height,
                      int direction, void *handle) {
    return stand_in_kernel(handle, "a copy of %zu rows", height), SUCCESS;
}

int cudaMemsetAsync(void *target, int byte, size_t bytes, void *handle) {
    if (!bytes) return SUCCESS;
    if (check_range(target, bytes)) return last_error;
    return enqueue(handle, (Work){FILL, byte, target, .bytes = bytes});
}

int cudaMemset(void *target, int byte, size_t bytes) { return cudaMemsetAsync(target, byte, bytes, NULL); }

/* Kernels */

typedef struct { unsigned x, y, z; } Extent;
typedef struct { Extent grid, block; size_t shared; void *stream; } Launch;

static _Thread_local Launch configured;

void stand_in_kernel(const void *handle, const char *format, ...) {
    char text[LINE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    enqueue(handle, (Work){KERNEL, .text = text});
}

enum { NAME_SLOTS = 1 << 17 };
static struct { const void *function; const char *name; } names[NAME_SLOTS];

static size_t slot_of(const void *function) {
    size_t slot = (uintptr_t)function / 16 % NAME_SLOTS;
    while (names[slot].function && names[slot].function != function) slot = (slot + 1) % NAME_SLOTS;
    return slot;
}

void __cudaRegisterFunction(void *module, const void *function, char *unused, const char *name) {
    size_t slot = slot_of(function);
    names[slot].function = function, names[slot].name = name;
}

int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, SUCCESS; }

unsigned __cudaPushCallConfiguration(Extent grid, Extent block, size_t shared, void *stream) {
    return configured = (Launch){grid, block, shared, stream}, SUCCESS;
}

int __cudaPopCallConfiguration(Extent *grid, Extent *block, size_t *shared, void **stream) {
    *grid = configured.grid, *block = configured.block, *shared = configured.shared, *stream = configured.stream;
    return SUCCESS;
}

int cudaLaunchKernel(const void *function, Extent grid, Extent block, void **arguments, size_t shared, void *stream) {
    const char *name = names[slot_of(function)].name ?: "unnamed";
    size_t threads = (size_t)block.x * block.y * block.z;
    if (!threads || threads > 1024 || grid.x - 1 >= INT32_MAX || grid.y - 1 >= 65535 || grid.z - 1 >= 65535)
        return ILLEGAL(INVALID_LAUNCH, "%u x %u x %u blocks of %zu threads for %s", grid.x, grid.y, grid.z, threads, name);
    return stand_in_kernel(stream, "%.120s", name), last_error;
}

int __cudaLaunchKernel(const void *function, Extent grid, Extent block, void **arguments, size_t shared, void *stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

int cudaLaunchKernelExC(const Launch *launch, const void *function, void **arguments) {
    return cudaLaunchKernel(function, launch->grid, launch->block, arguments, launch->shared, launch->stream);
}

int cudaFuncGetAttributes(struct { size_t memory[3]; int threads, registers, ptx, binary; } *attributes) {
    *attributes = (typeof(*attributes)){.threads = 1024, .registers = 32, .ptx = 80, .binary = 80};
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { return *count = 2, SUCCESS; }

/* Graphs */

int cudaStreamBeginCapture(void *handle) {
    LOCKED;
    Stream *stream = stream_of(handle);
    if (is_default(handle) || stream->capture) return ILLEGAL(NOT_IN_CAPTURE, "a stream that cannot be captured");
    stream->capture = calloc(1, sizeof(Graph));
    stream->capture->thread = pthread_self();
    return stand_in_note("capture", handle, 0, ""), SUCCESS;
}

int cudaStreamIsCapturing(void *handle, int *status) {
    LOCKED;
    Graph *graph = stream_of(handle)->capture;
    return *status = graph ? 1 + graph->is_invalid : 0, SUCCESS;
}

int cudaStreamEndCapture(void *handle, Graph **graph) {
    LOCKED;
    Stream *stream = stream_of(handle);
    if (!stream->capture) return ILLEGAL(INVALID_VALUE, "the end of a capture that has not begun");
    *graph = stream->capture->is_invalid ? NULL : stream->capture;
    stream->capture = NULL;
    return *graph ? SUCCESS : fail(CAPTURE_INVALIDATED);
}

int cudaGraphGetNodes(Graph *graph, Work **nodes, size_t *count) {
    for (size_t i = 0; nodes && i < *count && i < graph->count; i++) nodes[i] = &graph->nodes[i];
    return *count = graph->count, SUCCESS;
}

int cudaGraphNodeGetType(Work *node, int *type) { return *type = node->type, SUCCESS; }

typedef struct { void *array; size_t position[3]; void *address; size_t pitch, width, height; } EndOfCopy;

int cudaGraphMemcpyNodeGetParams(Work *node, struct { EndOfCopy source, target; size_t extent[3]; int kind; } *copy) {
    *copy = (typeof(*copy)){{.address = node->source}, {.address = node->target}, {node->bytes, 1, 1}, 4};
    return SUCCESS;
}

int cudaGraphInstantiate(Graph **executable, Graph *graph) { return *executable = graph, SUCCESS; }

int cudaGraphLaunch(Graph *graph, void *handle) {
    LOCKED;
    stand_in_note("replay", handle, 0, "");
    for (Work *node = graph->nodes; node < graph->nodes + graph->count; node++) {
        if (node->type == HOST_CALL || (node->type == COPY && (is_pageable(node->source) || is_pageable(node->target))))
            return ILLEGAL(INVALID_VALUE, "a replay that relies on what the host had during the capture");
        if (node->bytes && (check_range(node->target, node->bytes) || check_range(node->source, node->bytes))) break;
        enqueue(handle, *node);
    }
    return last_error;
}
