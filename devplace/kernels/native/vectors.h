/* Vectors as wide as the instruction set that this build is for. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

typedef int64_t Size;

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

enum { FEWEST_STREAMED = 2 << 20 };

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

/* With constant arguments, these two turn loops over small arrays into registers. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for

/* `at` goes over `count` floats by vectors, of which `lanes` are in use. */
#define EACH_VECTOR(at, lanes, count) for (Size at = 0, lanes; (lanes = least(LANES, (count) - at)) > 0; at += LANES)

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size pieces(Size count, Size each) { return (count + each - 1) / each; }
INLINE Size rounded_up(Size count, Size unit) { return pieces(count, unit) * unit; }

/* An odd number of cache lines, so that rows of this pitch do not all fall into one set of the cache. */
INLINE Size odd_pitch(Size floats) { return (pieces(floats, 16) | 1) * 16; }

INLINE Vector splat(float value) { return value - (Vector){0}; }
INLINE Vector choose(Mask mask, Vector yes, Vector no) { return (Vector)(((Mask)yes & mask) | ((Mask)no & ~mask)); }
INLINE Vector kept(Mask mask, Vector values) { return (Vector)((Mask)values & mask); }

INLINE Mask first_lanes(Size lanes) {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Mask each;
  memcpy(&each, numbers, sizeof each);
  return each < (int32_t)lanes;
}

/* The other lanes are zero. */
INLINE Vector load(const float *from, Size lanes) {
  if (__builtin_expect(lanes == LANES, 1)) return *(const UnalignedVector *)from;
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((__mmask16)((1u << lanes) - 1), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)first_lanes(lanes));
#else
  return (Vector){from[0], lanes > 1 ? from[1] : 0, lanes > 2 ? from[2] : 0, 0};
#endif
}

INLINE void store(float *to, Size lanes, Vector values) {
  if (__builtin_expect(lanes == LANES, 1)) {
    *(UnalignedVector *)to = values;
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (__mmask16)((1u << lanes) - 1), values);
#elif defined(__AVX2__) /* Its masked store is very slow on AMD's processors. */
  __m128 rest = _mm256_castps256_ps128(values);
  if (lanes & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(values, 1);
  if (lanes & 2) memcpy(to + (lanes & 4), &rest, 8), rest = _mm_movehl_ps(rest, rest);
  if (lanes & 1) to[lanes - 1] = rest[0];
#else
  to[0] = values[0];
  if (lanes > 1) to[1] = values[1];
  if (lanes > 2) to[2] = values[2];
#endif
}

/* A result that no cache would hold is written past the caches, which saves reading its old lines. It must come in
   whole lines. Only the AVX2 build does so, since the gain was measured only there. */
INLINE bool is_streamed(const float *result, Size size, Size row) {
  return LANES == 8 && size >= FEWEST_STREAMED && row % 16 == 0 && (uintptr_t)result % 64 == 0;
}

INLINE void store_or_stream(bool streams, float *to, Size lanes, Vector values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (streams) return _mm256_stream_ps(to, values);
#endif
  store(to, lanes, values);
}

/* Other threads then see what this one has streamed. */
INLINE void finish_streams(void) {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

/* The processor does not foresee reads that go down a few rows at a time. `ahead` may lie outside the tensor. */
INLINE void prefetch(const float *at, Size ahead) { __builtin_prefetch((const void *)((uintptr_t)at + 4 * ahead)); }

/* Every cache line of one row of a matrix. */
INLINE void prefetch_row(const float *matrix, Size row, Size width) {
  for (Size at = 0; at < width + 15; at += 16) prefetch(matrix, row * width + least(at, width - 1));
}

INLINE void add_to(float *to, Size lanes, Vector values) { store(to, lanes, load(to, lanes) + values); }

INLINE float total(Vector values) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4], sum = {0};
  memcpy(parts, &values, sizeof values);
  UNROLLED(int i = 0; i < LANES / 4; i++) sum += parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* For short runs, where a call of the C library would cost more than the copy. */
INLINE void copy_floats(float *to, const float *from, Size count) {
  EACH_VECTOR(at, lanes, count) store(to + at, lanes, load(from + at, lanes));
}

INLINE void clear_floats(float *to, Size count) {
  EACH_VECTOR(at, lanes, count) store(to + at, lanes, splat(0));
}

/* NaN stays NaN, so that a run that diverges is noticed. */
INLINE Vector clipped(Vector x, float low, float high) {
  x = choose(x < low, splat(low), x);
  return choose(x > high, splat(high), x);
}
