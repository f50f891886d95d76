/* The matrix product at the heart of every convolution and linear layer. */
#pragma once

#include "call.h"

/* The right operand comes in panels of up to this many columns, each a matrix of its own with whole vectors to a row. */
enum { PANEL = 64, TILE_ROWS = 6 };

INLINE Size panel_width(Size columns, Size first) { return rounded_up(least(PANEL, columns - first), LANES); }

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
} Product;

void multiply(const Product *product);

/* Writes the panel that holds these rows and columns of a matrix, in which one of the two steps is 1. */
void pack_panel(float *panel, const float *from, Size rows, Size row_step, Size columns, Size column_step);
