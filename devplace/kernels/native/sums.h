/* Sums that threads share. Each shard of the terms has a partial sum of its own, and those are added in order. */
#pragma once

#include "call.h"

/* The rows of a matrix, in shards that stay in the cache. */
typedef struct {
  Size rows, columns, each, count, run;
} Shards;

/* Rows are added in registers, so many at a time. Wide ones would crowd into a few sets of the cache. */
enum { ROW_RUN = 8, WIDE_ROW = 256, WIDE_ROW_RUN = 2 };

INLINE Shards shards_of(Size rows, Size columns) {
  Size each = most(32, 32768 / most(columns, 1) / ROW_RUN * ROW_RUN);
  return (Shards){rows, columns, each, pieces(rows, each), columns < WIDE_ROW ? ROW_RUN : WIDE_ROW_RUN};
}

#define EACH_ROW(row, shards, index) \
  for (Size row = (index) * (shards).each; row < least(((index) + 1) * (shards).each, (shards).rows); row++)

/* `first` and `end` go over the runs of one shard, as offsets into the matrix. */
#define EACH_RUN(first, end, shards, index)                                                \
  for (Size first = (index) * (shards).each * (shards).columns, end,                       \
            last = least(((index) + 1) * (shards).each, (shards).rows) * (shards).columns; \
       (end = least(first + (shards).run * (shards).columns, last)) > first; first = end)

/* Reads a vector, and asks for the same one of a later run. */
INLINE Vector load_ahead(const float *from, Size lanes, Shards shards) {
  prefetch(from, most(shards.run * shards.columns, 1024));
  return load(from, lanes);
}

INLINE void store_ahead(float *result, Size at, Size lanes, Shards shards, Vector values) {
  const bool streams = is_streamed(result, shards.rows * shards.columns, shards.columns);
  if (!streams) prefetch(result + at, most(shards.run * shards.columns, 1024));
  store_or_stream(streams, result + at, lanes, values);
}

INLINE Team team_of(Call *call, Shards shards) { return team_for(call, shards.rows * shards.columns / LANES); }

/* The matrix that a tensor is when its last axis holds the columns. */
Shards rows_of(Call *call, const Tensor *tensor);

/* `count` partial sums of `size` floats, `pitch` apart. Nothing is done if `sum` is NULL. */
void add_partial_sums(Call *call, float *sum, const float *parts, Size count, Size pitch, Size size);

void sum_columns(Call *call, float *sum, const float *matrix, Shards shards);
