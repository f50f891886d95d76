/* A Gather of whole rows.

   Lookup:         table, indices (int64)      ->  y
   LookupGradient: dy, table, indices (int64)  ->  dtable */
#include <stdio.h>

#include "sums.h"

enum { ROWS_AHEAD = 16 };

typedef struct {
  Shards table;
  const Size *indices;
  Size count;
  const float *dy;
  float *result;
} Lookup;

static Lookup lookup_of(Call *call, const Tensor *table, const Tensor *indices) {
  REQUIRE(table->rank == 2, "its table is not a matrix");
  const Lookup l = {rows_of(call, table), (const Size *)indices->data, indices->size};
  for (Size i = 0; i < l.count; i++) {
    if (l.indices[i] >= -l.table.rows && l.indices[i] < l.table.rows) continue;
    char message[100];
    snprintf(message, sizeof message, "the index %jd is out of range: its table has %jd rows", (intmax_t)l.indices[i],
             (intmax_t)l.table.rows);
    fail(call, message);
  }
  return l;
}

INLINE Size row_at(const Lookup *l, Size place) {
  return l->indices[place] + (l->indices[place] < 0 ? l->table.rows : 0);
}

/* The rows of a large table are in no cache, so it asks for many at once. */
void lookup(Call *call, const Settings *s) {
  const Tensor table = input(call, 0), indices = input(call, 1);
  const Lookup l = lookup_of(call, &table, &indices);
  const Size width = l.table.columns, shape[] = {l.count, width};
  REQUIRE(indices.rank == 1, "its indices are not a vector");
  float *y = output(call, 0, 2, shape);
  for (Size i = 0; y && i < l.count; i++) {
    const Size later = row_at(&l, least(i + ROWS_AHEAD, l.count - 1));
    prefetch_row(table.data, later, width);
    copy_floats(y + i * width, table.data + row_at(&l, i) * width, width);
  }
}

/* Each thread owns some of the table's rows and reads all indices, so a row's terms are added in their order. */
static void add_rows(const void *job, Size index, Size worker) {
  const Lookup l = *(const Lookup *)job;
  const Size first = index * l.table.each, end = least(first + l.table.each, l.table.rows), width = l.table.columns;
  memset(l.result + first * width, 0, (end - first) * width * sizeof(float));
  for (Size i = 0; i < l.count; i++) {
    Size row = row_at(&l, i);
    if (row < first || row >= end) continue;
    EACH_VECTOR(at, lanes, width) add_to(l.result + row * width + at, lanes, load(l.dy + i * width + at, lanes));
  }
}

void lookup_gradient(Call *call, const Settings *s) {
  const Tensor table = input(call, 1), indices = input(call, 2);
  Lookup l = lookup_of(call, &table, &indices);
  l.dy = sized_input(call, 0, l.count * l.table.columns);
  if (!(l.result = output(call, 0, 2, table.shape)) || !table.size) return;
  const Team team = team_of(call, l.table);
  l.table.each = pieces(l.table.rows, team.threads);
  parallel(team, pieces(l.table.rows, l.table.each), add_rows, &l);
}
