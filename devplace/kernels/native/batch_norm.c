/* Batch norm over all axes but the last, with the residual and the clip behind it.

   Forward:  x, scale, bias, residual?, mean?, variance?  ->  y, mean, variance, unbiased variance
   Gradient: dy, x, scale, bias, mean, variance           ->  dx, dscale, dbias

   Without a given mean and variance it takes the batch's. The gradient's mode 1 says that they were given. It finds
   again from x where the clip applied, so y need not be kept. */
#include "sums.h"

typedef struct {
  Shards shards;
  float low, high;
  const float *x, *bias, *residual, *dy, *mean;
  float *slope, *parts, *result, *shift, *tilt;
} Norm;

/* Sums of the distances from the shard's first row, which keep their digits however far from 0 the mean is. */
static void sum_moments(const void *job, Size index, Size worker) {
  const Norm n = *(const Norm *)job;
  const Size columns = n.shards.columns;
  float *sums = n.parts + 2 * index * columns;
  clear_floats(sums, 2 * columns);
  EACH_RUN(first, end, n.shards, index)
    EACH_VECTOR(column, lanes, columns) {
      Vector origin = load(n.x + index * n.shards.each * columns + column, lanes), sum = {0}, squares = {0};
      for (Size at = first + column; at < end; at += columns) {
        Vector distance = load_ahead(n.x + at, lanes, n.shards) - origin;
        sum += distance, squares += distance * distance;
      }
      add_to(sums + column, lanes, sum), add_to(sums + columns + column, lanes, squares);
    }
}

static void take_moments(Call *call, Norm *n, float *mean, float *variance) {
  const Shards s = n->shards;
  n->parts = scratch(call, 2 * s.count * s.columns);
  parallel(team_of(call, s), s.count, sum_moments, n);
  double *restrict sums = (double *)scratch(call, 4 * s.columns), *restrict squares = sums + s.columns;
  memset(sums, 0, 2 * s.columns * sizeof *sums);
  for (Size index = 0; index < s.count; index++) {
    const float *part = n->parts + 2 * index * s.columns, *origin = n->x + index * s.each * s.columns;
    const double rows = least(s.each, s.rows - index * s.each);
    for (Size c = 0; c < s.columns; c++) {
      double shift = (double)origin[c] - n->x[c];
      sums[c] += part[c] + rows * shift;
      squares[c] += part[s.columns + c] + shift * (2.0 * part[c] + rows * shift);
    }
  }
  for (Size c = 0; c < s.columns; c++) {
    double distance = sums[c] / s.rows, spread = squares[c] / s.rows - distance * distance;
    mean[c] = s.rows ? (float)(n->x[c] + distance) : NAN, variance[c] = spread < 0 ? 0 : (float)spread;
  }
}

static void find_slopes(Call *call, Norm *n, const float *scale, const float *variance, float epsilon) {
  n->slope = scratch(call, n->shards.columns);
  for (Size c = 0; c < n->shards.columns; c++) n->slope[c] = scale[c] / sqrtf(variance[c] + epsilon);
}

#define CHANNEL_VALUES(n)                                                                  \
  const Vector mean = load(n.mean + column, lanes), slope = load(n.slope + column, lanes), \
               bias = load(n.bias + column, lanes)

static void normalise(const void *job, Size index, Size worker) {
  const Norm n = *(const Norm *)job;
  EACH_ROW(row, n.shards, index) {
    EACH_VECTOR(column, lanes, n.shards.columns) {
      CHANNEL_VALUES(n);
      const Size at = row * n.shards.columns + column;
      Vector y = (load_ahead(n.x + at, lanes, n.shards) - mean) * slope + bias;
      if (n.residual) y += load_ahead(n.residual + at, lanes, n.shards);
      store_ahead(n.result, at, lanes, n.shards, clipped(y, n.low, n.high));
    }
  }
}

void batch_norm(Call *call, const Settings *s) {
  const Tensor x = input(call, 0);
  Norm n = {rows_of(call, &x), s->low, s->high, x.data};
  const Size columns = n.shards.columns, rows = n.shards.rows;
  const float *scale = sized_input(call, 1, columns), *given_mean = optional_input(call, 4, columns);
  n.bias = sized_input(call, 2, columns), n.residual = optional_input(call, 3, x.size);
  REQUIRE((s->wanted & 15) == 15, "all its outputs must be wanted");
  n.result = output(call, 0, x.rank, x.shape);
  float *mean = output(call, 1, 1, &columns), *variance = output(call, 2, 1, &columns),
        *unbiased = output(call, 3, 1, &columns);
  if (given_mean) copy_floats(mean, given_mean, columns), copy_floats(variance, sized_input(call, 5, columns), columns);
  else take_moments(call, &n, mean, variance);
  for (Size c = 0; c < columns; c++) unbiased[c] = variance[c] * (float)((double)rows / most(rows - 1, 1));
  n.mean = mean;
  find_slopes(call, &n, scale, variance, s->epsilon);
  parallel(team_of(call, n.shards), n.shards.count, normalise, &n);
}

INLINE Vector unclipped_gradient(const Norm *n, Vector dy, Vector y) {
  return kept(~((y <= n->low) | (y >= n->high)), dy);
}

static void sum_gradients(const void *job, Size index, Size worker) {
  const Norm n = *(const Norm *)job;
  float *sums = n.parts + 2 * index * n.shards.columns;
  clear_floats(sums, 2 * n.shards.columns);
  EACH_RUN(first, end, n.shards, index)
    EACH_VECTOR(column, lanes, n.shards.columns) {
      CHANNEL_VALUES(n);
      Vector sum = {0}, products = {0};
      for (Size at = first + column; at < end; at += n.shards.columns) {
        Vector centred = load_ahead(n.x + at, lanes, n.shards) - mean,
               dy = unclipped_gradient(&n, load_ahead(n.dy + at, lanes, n.shards), centred * slope + bias);
        sum += dy, products += dy * centred;
      }
      add_to(sums + column, lanes, sum), add_to(sums + n.shards.columns + column, lanes, products);
    }
}

/* It goes backwards, since the last shards of the pass before are still in the cache. */
static void input_gradient(const void *job, Size index, Size worker) {
  const Norm n = *(const Norm *)job;
  EACH_ROW(row, n.shards, n.shards.count - 1 - index) {
    EACH_VECTOR(column, lanes, n.shards.columns) {
      CHANNEL_VALUES(n);
      const Vector shift = load(n.shift + column, lanes), tilt = load(n.tilt + column, lanes);
      const Size at = row * n.shards.columns + column;
      Vector centred = load_ahead(n.x + at, lanes, n.shards) - mean,
             dy = unclipped_gradient(&n, load_ahead(n.dy + at, lanes, n.shards), centred * slope + bias);
      store_ahead(n.result, at, lanes, n.shards, (dy - shift - centred * tilt) * slope);
    }
  }
}

void batch_norm_gradient(Call *call, const Settings *s) {
  const Tensor x = input(call, 1);
  Norm n = {rows_of(call, &x), s->low, s->high, x.data, .dy = sized_input(call, 0, x.size)};
  const Size columns = n.shards.columns;
  const float *variance = sized_input(call, 5, columns);
  n.bias = sized_input(call, 3, columns), n.mean = sized_input(call, 4, columns);
  find_slopes(call, &n, sized_input(call, 2, columns), variance, s->epsilon);
  n.result = output(call, 0, x.rank, x.shape);
  float *dscale = output(call, 1, 1, &columns), *dbias = output(call, 2, 1, &columns);
  const Size shards = s->mode && !dscale && !dbias ? 0 : n.shards.count;
  n.parts = scratch(call, 2 * shards * columns), n.shift = scratch(call, 2 * columns), n.tilt = n.shift + columns;
  parallel(team_of(call, n.shards), shards, sum_gradients, &n);
  add_partial_sums(call, n.shift, n.parts, shards, 2 * columns, 2 * columns);
  const float share = s->mode ? 0 : 1.f / n.shards.rows;
  for (Size c = 0; c < columns; c++) {
    if (dbias) dbias[c] = n.shift[c];
    if (dscale) dscale[c] = n.tilt[c] / sqrtf(variance[c] + s->epsilon);
    n.shift[c] *= share, n.tilt[c] *= share / (variance[c] + s->epsilon);
  }
  if (n.result) parallel(team_of(call, n.shards), n.shards.count, input_gradient, &n);
}
