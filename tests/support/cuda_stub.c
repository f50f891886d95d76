/* The few CUDA calls that must do something for ONNX Runtime's CUDA provider to load, partition and copy.
 * Device memory is host memory. cuda_stub.py makes every other call succeed and do nothing. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static _Thread_local int selected;

static int gpus(void) {
    const char *text = getenv("CUDA_STUB_GPUS");
    return text ? atoi(text) : 2;
}

static void note(const char *call, const void *stream) {
    const char *path = getenv("CUDA_STUB_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s %d %d %ju\n", call, (int)getpid(), selected, (uintmax_t)(uintptr_t)stream);
        fclose(log);
    }
}

static int allocate(void **address, size_t bytes) {
    *address = calloc(bytes ? bytes : 1, 1);
    return *address ? SUCCESS : OUT_OF_MEMORY;
}

int cudaGetDeviceCount(int *count) {
    *count = gpus();
    return *count ? SUCCESS : NO_DEVICE;
}

int cudaSetDevice(int index) {
    if (index < 0 || index >= gpus()) return INVALID_DEVICE;
    selected = index;
    return SUCCESS;
}

int cudaGetDevice(int *index) {
    *index = selected;
    return SUCCESS;
}

const char *cudaGetErrorString(int status) { return status == NO_DEVICE ? "no GPU is present" : "stand-in failure"; }

const char *cudaGetErrorName(int status) { return cudaGetErrorString(status); }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = (size_t)8 << 30;
    return SUCCESS;
}

int cudaMalloc(void **address, size_t bytes) {
    note("allocate", NULL);
    return allocate(address, bytes);
}

int cudaMallocHost(void **address, size_t bytes) { return allocate(address, bytes); }

int cudaFree(void *address) {
    free(address);
    return SUCCESS;
}

int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaMemcpy(void *target, const void *source, size_t bytes, int direction) {
    memmove(target, source, bytes);
    return SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t bytes, int direction, void *stream) {
    note("copy", stream);
    return cudaMemcpy(target, source, bytes, direction);
}

int cudaStreamCreateWithFlags(void **stream, unsigned flags) { return allocate(stream, 1); }

int cudaStreamDestroy(void *stream) { return cudaFree(stream); }

int cudaStreamIsCapturing(void *stream, int *capturing) {
    *capturing = 0;
    return SUCCESS;
}
