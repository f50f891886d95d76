/* LookupGradient: dy, table, indices (int64) -> dtable, for a Gather of whole rows. */
#include "sums.h"

typedef struct {
  Shards table;
  const Size *indices;
  Size count;
  const float *dy;
  float *result;
} Lookup;

/* Each thread owns some of the table's rows and reads all indices, so a row's terms are added in their order. */
static void add_rows(const void *job, Size index, Size worker) {
  const Lookup l = *(const Lookup *)job;
  const Size first = index * l.table.each, end = least(first + l.table.each, l.table.rows), width = l.table.columns;
  memset(l.result + first * width, 0, (end - first) * width * sizeof(float));
  for (Size i = 0; i < l.count; i++) {
    Size row = l.indices[i] + (l.indices[i] < 0 ? l.table.rows : 0);
    if (row < first || row >= end) continue;
    EACH_VECTOR(at, lanes, width) add_to(l.result + row * width + at, lanes, load(l.dy + i * width + at, lanes));
  }
}

void lookup_gradient(Call *call, const Settings *s) {
  const Tensor table = input(call, 1), indices = input(call, 2);
  REQUIRE(table.rank == 2, "its table is not a matrix");
  Lookup l = {rows_of(call, &table), (const Size *)indices.data, indices.size};
  l.dy = sized_input(call, 0, l.count * l.table.columns);
  for (Size i = 0; i < l.count; i++) {
    REQUIRE(l.indices[i] >= -l.table.rows && l.indices[i] < l.table.rows, "an index is out of range");
  }
  if (!(l.result = output(call, 0, 2, table.shape)) || !table.size) return;
  const Team team = team_of(call, l.table);
  l.table.each = pieces(l.table.rows, team.threads);
  parallel(team, pieces(l.table.rows, l.table.each), add_rows, &l);
}
