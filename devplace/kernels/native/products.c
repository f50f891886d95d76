#include "products.h"

enum { SHORT_TILE_ROWS = 4 };

INLINE void fetch_some(Upcoming *u) {
  Size row = u->row, at = u->at;
  for (Size line = 0; line < u->lines && row < u->rows; line++) {
    __builtin_prefetch(u->first + row * u->pitch + at, 0, 2);
    if ((at += 16) >= u->length) at = 0, row++;
  }
  u->row = row, u->at = at;
}

INLINE void tile(const Product *p, Size row, Size rows, Size column, const int height, const int vectors) {
  const Size pitch = p->b_row ? p->b_row : rounded_up(p->columns, LANES), step = p->a_step;
  const Size last_lanes = least(LANES, p->columns - column - (vectors - 1) * LANES);
  const float *a[TILE_ROWS], *b = p->b + column;
  for (int i = 0; i < p->upcoming_count; i++) fetch_some(&p->upcoming[i]);
  Size places[TILE_ROWS];
  Vector sums[TILE_ROWS][TILE_VECTORS];
  UNROLLED(int i = 0; i < height; i++) {
    Size own = row + least(i, rows - 1); /* Spare rows repeat the last, and are not stored. */
    a[i] = p->a + (p->a_tile ? own / TILE_ROWS * p->a_tile + own % TILE_ROWS : own * p->a_row);
    places[i] = column + (p->places ? p->places[own] : own * p->c_row);
    UNROLLED(int j = 0; j < vectors; j++) {
      sums[i][j] = splat(0);
      if (!p->streams) __builtin_prefetch(p->c + places[i] + j * LANES, 1);
      if (p->start && p->start != p->c) __builtin_prefetch(p->start + places[i] + j * LANES);
    }
  }
  for (Size at = 0, end = p->depth * step; at < end; at += step, b += pitch) {
    Vector right[TILE_VECTORS];
    UNROLLED(int j = 0; j < vectors; j++) right[j] = load(b + j * LANES, LANES);
    UNROLLED(int i = 0; i < height; i++) {
      Vector left = splat(a[i][at]);
      UNROLLED(int j = 0; j < vectors; j++) sums[i][j] += left * right[j];
    }
  }
  const float *bias = p->bias, *start = p->start;
  float *c = p->c;
  const bool streams = p->streams;
  UNROLLED(int i = 0; i < height; i++) {
    if (i >= rows) break;
    UNROLLED(int j = 0; j < vectors; j++) {
      Size lanes = j == vectors - 1 ? last_lanes : LANES, at = places[i] + j * LANES;
      if (bias) sums[i][j] += load(bias + column + j * LANES, lanes);
      if (start) sums[i][j] += load(start + at, lanes);
      store_or_stream(streams, c + at, lanes, sums[i][j]);
    }
  }
}

INLINE void strip(const Product *p, Size column, const int vectors) {
  Size row = 0;
  for (; p->rows - row > 2 * SHORT_TILE_ROWS || (p->rows - row - 1) / 2 == 2; row += TILE_ROWS) {
    tile(p, row, least(TILE_ROWS, p->rows - row), column, TILE_ROWS, vectors);
  }
  for (; row < p->rows; row += SHORT_TILE_ROWS) {
    tile(p, row, least(SHORT_TILE_ROWS, p->rows - row), column, SHORT_TILE_ROWS, vectors);
  }
}

void multiply(const Product *p) {
  for (Size column = 0; column < p->columns; column += STRIP) {
    Size vectors = pieces(p->columns - column, LANES);
    if (vectors >= TILE_VECTORS) strip(p, column, TILE_VECTORS);
    else if (vectors == 1) strip(p, column, 1);
    else if (vectors == 2) strip(p, column, 2);
    else strip(p, column, TILE_VECTORS - 1);
  }
}

void pack_tiles(Product *p, float *tiles) {
  const Size pitch = tiles_size(1, p->depth), whole = p->rows / TILE_ROWS, rest = p->rows % TILE_ROWS;
  for (Size k = 0; k < p->depth; k++) {
    const float *from = p->a + k * p->a_step;
    float *to = tiles + k * TILE_ROWS;
    for (Size i = 0; i < whole; i++, from += TILE_ROWS, to += pitch) memcpy(to, from, TILE_ROWS * sizeof *to);
    for (Size i = 0; i < rest; i++) to[i] = from[i];
  }
  p->a = tiles, p->a_step = TILE_ROWS, p->a_tile = pitch;
}

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

INLINE void transpose_four(float *to, Size to_pitch, const float *from, Size from_pitch) {
  Four r[4];
  UNROLLED(int i = 0; i < 4; i++) r[i] = *(const Four *)(from + i * from_pitch);
  Four a = {r[0][0], r[1][0], r[0][1], r[1][1]}, b = {r[0][2], r[1][2], r[0][3], r[1][3]};
  Four c = {r[2][0], r[3][0], r[2][1], r[3][1]}, d = {r[2][2], r[3][2], r[2][3], r[3][3]};
  *(Four *)to = (Four){a[0], a[1], c[0], c[1]};
  *(Four *)(to + to_pitch) = (Four){a[2], a[3], c[2], c[3]};
  *(Four *)(to + 2 * to_pitch) = (Four){b[0], b[1], d[0], d[1]};
  *(Four *)(to + 3 * to_pitch) = (Four){b[2], b[3], d[2], d[3]};
}

void pack_panel(float *panel, const float *from, Size rows, Size row_step, Size columns, Size column_step) {
  const Size pitch = rounded_up(columns, LANES);
  if (column_step == 1) {
    for (Size row = 0; row < rows; row++, panel += pitch, from += row_step) {
      EACH_VECTOR(at, lanes, columns) store(panel + at, LANES, load(from + at, lanes));
    }
    return;
  }
  for (Size top = 0; top < rows; top += 64) { /* So many rows of the panel stay in the first cache. */
    Size bottom = least(top + 64, rows);
    for (Size column = 0; column < pitch; column += 4) {
      Size row = top;
      for (; column + 4 <= columns && row + 4 <= bottom; row += 4) {
        transpose_four(panel + row * pitch + column, pitch, from + column * column_step + row, column_step);
      }
      for (; row < bottom; row++) {
        for (Size j = column; j < column + 4; j++)
          panel[row * pitch + j] = j < columns ? from[j * column_step + row] : 0;
      }
    }
  }
}
