#include "sums.h"

enum { BLOCK = 1024 };

Shards rows_of(Call *call, const Tensor *tensor) {
  REQUIRE(tensor->rank && tensor->shape[tensor->rank - 1], "its input has no last axis, or an empty one");
  return shards_of(tensor->size / tensor->shape[tensor->rank - 1], tensor->shape[tensor->rank - 1]);
}

typedef struct {
  float *sum;
  const float *parts;
  Size count, pitch, size;
} Partial;

static void add_block(const void *job, Size index, Size worker) {
  const Partial p = *(const Partial *)job;
  const Size first = index * BLOCK, size = least(BLOCK, p.size - first);
  clear_floats(p.sum + first, size);
  for (Size run = 0; run < p.count; run += ROW_RUN) {
    EACH_VECTOR(at, lanes, size) {
      Vector sum = {0};
      for (Size i = run; i < least(run + ROW_RUN, p.count); i++) sum += load(p.parts + i * p.pitch + first + at, lanes);
      add_to(p.sum + first + at, lanes, sum);
    }
  }
}

void add_partial_sums(Call *call, float *sum, const float *parts, Size count, Size pitch, Size size) {
  Partial job = {sum, parts, count, pitch, size};
  if (sum) parallel(team_for(call, count * size / LANES), pieces(size, BLOCK), add_block, &job);
}

typedef struct {
  Shards shards;
  const float *matrix;
  float *parts;
} Columns;

static void sum_shard(const void *job, Size index, Size worker) {
  const Columns c = *(const Columns *)job;
  float *part = c.parts + index * c.shards.columns;
  clear_floats(part, c.shards.columns);
  EACH_RUN(first, end, c.shards, index)
    EACH_VECTOR(column, lanes, c.shards.columns) {
      Vector sum = {0};
      for (Size at = first + column; at < end; at += c.shards.columns)
        sum += load_ahead(c.matrix + at, lanes, c.shards);
      add_to(part + column, lanes, sum);
    }
}

void sum_columns(Call *call, float *sum, const float *matrix, Shards shards) {
  Columns job = {shards, matrix, scratch(call, shards.count * shards.columns)};
  parallel(team_of(call, shards), shards.count, sum_shard, &job);
  add_partial_sums(call, sum, job.parts, shards.count, shards.columns, shards.columns);
}
