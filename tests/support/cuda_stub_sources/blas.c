/* A stand-in for cuBLAS, which logs each product with its arithmetic, and checks where the factors lie. */
#include <stdlib.h>

#include "stand_in.h"

enum { SUCCESS, INVALID_VALUE = 7, TF32_MATH = 3, HALF = 2 };

typedef struct { void *stream; int math; } Handle;

int cublasCreate_v2(Handle **handle) { return *handle = calloc(1, sizeof(Handle)), SUCCESS; }

int cublasSetStream_v2(Handle *handle, void *stream) { return handle->stream = stream, SUCCESS; }

int cublasSetMathMode(Handle *handle, int math) { return handle->math = math, SUCCESS; }

int cublasGetMathMode(Handle *handle, int *math) { return *math = handle->math, SUCCESS; }

static int product(Handle *handle, const char *type, int m, int n, int k, const void *a) {
    if (m < 0 || n < 0 || k < 0 || (m && n && k && stand_in_gpu_of(a) < 0)) {
        stand_in_note("illegal", handle->stream, 0, "a product of %d x %d x %d at %p", m, n, k, a);
        return INVALID_VALUE;
    }
    type = type ?: (handle->math & 15) == TF32_MATH ? "tf32" : "float32";
    return stand_in_kernel(handle->stream, "product %s %d %d %d", type, m, n, k), SUCCESS;
}

#define PRODUCT(name, type)                                                                                 \
    int name(Handle *handle, int turn_a, int turn_b, int m, int n, int k, void *alpha, void *a, int of_a) { \
        return product(handle, type, m, n, k, a);                                                           \
    }

PRODUCT(cublasSgemm_v2, NULL)
PRODUCT(cublasSgemmBatched, NULL)
PRODUCT(cublasSgemmStridedBatched, NULL)
PRODUCT(cublasDgemm_v2, "float64")
PRODUCT(cublasDgemmBatched, "float64")
PRODUCT(cublasDgemmStridedBatched, "float64")
PRODUCT(cublasGemmEx, of_a == HALF ? "float16" : NULL)
PRODUCT(cublasGemmBatchedEx, of_a == HALF ? "float16" : NULL)
PRODUCT(cublasGemmStridedBatchedEx, of_a == HALF ? "float16" : NULL)

#define OTHER(name) \
    int name(Handle *handle) { return stand_in_kernel(handle->stream, #name), SUCCESS; }

OTHER(cublasSgeam)
OTHER(cublasDgeam)
OTHER(cublasScopy_v2)
OTHER(cublasSscal_v2)
