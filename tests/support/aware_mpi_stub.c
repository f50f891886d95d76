/* Loaded before MPICH, this makes it CUDA-aware over the stand-in runtime, for blocking sums in place. */
#include <dlfcn.h>
#include <stddef.h>

#include "stand_in.h"

typedef int Allreduce(const void *source, void *target, long count, int type, int how, int ranks);

int MPIX_Query_cuda_support(void) { return 1; }

int MPI_Allreduce_c(const void *source, void *target, long count, int type, int how, int ranks) {
    Allreduce *real = dlsym(dlopen("libmpi.so.12", RTLD_LAZY | RTLD_NOLOAD), "PMPI_Allreduce_c");
    if (stand_in_gpu_of(target) >= 0) stand_in_note("allreduce", NULL, count * sizeof(float), "mpi");
    return real(source, stand_in_reach(target), count, type, how, ranks);
}
