/* The matrix product at the heart of every convolution and linear layer. */
#pragma once

#include "call.h"

/* The right operand comes in panels of up to this many columns, each a matrix of its own with whole vectors to a row.
 */
enum { PANEL = 64 };
/* A tile's sums, one row of `b` and one number of `a` fill the registers. */
enum { TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, STRIP = TILE_VECTORS * LANES };

INLINE Size panel_width(Size columns, Size first) { return rounded_up(least(PANEL, columns - first), LANES); }

/* Rows of memory that the products to come will read. Each tile asks for a few of their cache lines. */
typedef struct {
  const float *first;
  Size rows, pitch, length;
  Size row, at, lines; /* How far it has come, and how many lines a tile asks for. */
} Upcoming;

/* Spread over so many tiles. */
INLINE Upcoming upcoming(const float *first, Size rows, Size pitch, Size length, Size tiles) {
  return (Upcoming){first, rows, pitch, length, .lines = pieces(rows * pieces(length, 16), most(tiles, 1))};
}

INLINE Size tiles_of(Size rows, Size columns) { return pieces(rows, TILE_ROWS) * pieces(columns, STRIP); }

/* c = start + bias + a b, for one panel b. */
typedef struct {
  Size rows, columns, depth;
  const float *a;
  Size a_row, a_step; /* From one row of `a` to the next, and from one column to the next. */
  const float *b;
  float *c;
  Size c_row;
  const Size *places; /* Where each row of `c` starts, if they are not `c_row` apart. */
  const float *start; /* Laid out as `c`, which it may be. NULL stands for zeros, as it does for `bias`. */
  const float *bias;
  Size a_tile; /* From one tile of rows of `a` to the next, if `pack_tiles` wrote it. */
  Size b_row;  /* From one row of `b` to the next, if it is part of a wider matrix. */
  Upcoming *upcoming;
  int upcoming_count;
  bool streams;
} Product;

void multiply(const Product *product);

/* Copies an `a` whose rows lie side by side to `tiles`, in the order in which it is read, and points to that. */
void pack_tiles(Product *product, float *tiles);
INLINE Size tiles_size(Size rows, Size depth) { return pieces(rows, TILE_ROWS) * odd_pitch(depth * TILE_ROWS); }

/* Writes the panel that holds these rows and columns of a matrix, in which one of the two steps is 1. */
void pack_panel(float *panel, const float *from, Size rows, Size row_step, Size columns, Size column_step);
