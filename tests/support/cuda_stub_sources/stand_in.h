/* What the stand-in for CUDA's runtime offers to the stand-ins for other libraries. */
#include <stddef.h>

/* Log a call. `kind` is one word. */
void stand_in_note(const char *kind, const void *stream, size_t bytes, const char *format, ...);

/* Log work on a stream. While the stream is captured, it is logged at each launch of the graph instead. */
void stand_in_kernel(const void *stream, const char *format, ...);

/* The GPU that an address belongs to, or -1. */
int stand_in_gpu_of(const void *address);

/* Where the host can reach what lies at an address, which may be a GPU's. */
void *stand_in_reach(const void *address);

/* Do all that was put on a stream. This is not logged as a wait. */
void stand_in_drain(const void *stream);

/* While a stream is held, cudaStreamQuery says that it is busy. */
void stand_in_hold(const void *stream, int is_held);
