/* Operators that work along the last axis.

   LayerNorm:            x, scale, bias?                       ->  y, mean, 1 / deviation
   LayerNormGradient:    dy, x, scale, mean, 1 / deviation     ->  dx, dscale, dbias
   SoftmaxGradient:      dy, y                                 ->  dx, with mode 1 for LogSoftmax
   ChannelScaleGradient: dy, x, scale                          ->  dx, dscale */
#include "exponential.h"
#include "sums.h"

typedef struct {
  Shards shards;
  const float *x, *dy, *scale, *bias;
  float *result, *mean, *inverse, *parts;
  float epsilon;
} Rows;

static void normalise(const void *job, Size index, Size worker) {
  const Rows r = *(const Rows *)job;
  const Size columns = r.shards.columns;
  EACH_ROW(row, r.shards, index) {
    const float *x = r.x + row * columns;
    Vector sum = {0}, squares = {0};
    EACH_VECTOR(at, lanes, columns) sum += load(x + at, lanes);
    const float mean = r.mean[row] = total(sum) / columns;
    EACH_VECTOR(at, lanes, columns) {
      Vector centred = kept(first_lanes(lanes), load(x + at, lanes) - mean);
      squares += centred * centred;
    }
    const float inverse = r.inverse[row] = 1 / sqrtf(total(squares) / columns + r.epsilon);
    EACH_VECTOR(at, lanes, columns) {
      Vector y = (load(x + at, lanes) - mean) * inverse * load(r.scale + at, lanes);
      store(r.result + row * columns + at, lanes, r.bias ? y + load(r.bias + at, lanes) : y);
    }
  }
}

void layer_norm(Call *call, const Settings *s) {
  const Tensor x = input(call, 0);
  Rows r = {rows_of(call, &x), x.data, .epsilon = s->epsilon};
  r.scale = sized_input(call, 1, r.shards.columns), r.bias = optional_input(call, 2, r.shards.columns);
  REQUIRE((s->wanted & 7) == 7, "all its outputs must be wanted");
  r.result = output(call, 0, x.rank, x.shape);
  r.mean = output(call, 1, x.rank - 1, x.shape), r.inverse = output(call, 2, x.rank - 1, x.shape);
  parallel(team_of(call, r.shards), r.shards.count, normalise, &r);
}

static void normalise_back(const void *job, Size index, Size worker) {
  const Rows r = *(const Rows *)job;
  const Size columns = r.shards.columns;
  float *dscale = r.parts + 2 * index * columns, *dbias = dscale + columns;
  clear_floats(dscale, 2 * columns);
  EACH_ROW(row, r.shards, index) {
    const float *x = r.x + row * columns, *dy = r.dy + row * columns, mean = r.mean[row], inverse = r.inverse[row];
    Vector sum = {0}, products = {0};
    EACH_VECTOR(at, lanes, columns) {
      Vector given = load(dy + at, lanes), normal = (load(x + at, lanes) - mean) * inverse;
      Vector scaled = given * load(r.scale + at, lanes);
      sum += scaled, products += scaled * normal;
      add_to(dscale + at, lanes, given * normal), add_to(dbias + at, lanes, given);
    }
    if (!r.result) continue;
    const float shift = total(sum) / columns, tilt = total(products) / columns * inverse;
    EACH_VECTOR(at, lanes, columns) {
      Vector scaled = load(dy + at, lanes) * load(r.scale + at, lanes);
      store(r.result + row * columns + at, lanes, (scaled - shift - (load(x + at, lanes) - mean) * tilt) * inverse);
    }
  }
}

static Rows gradient_rows(Call *call) {
  const Tensor x = input(call, 1);
  return (Rows){rows_of(call, &x), x.data, sized_input(call, 0, x.size), .result = output(call, 0, x.rank, x.shape)};
}

void layer_norm_gradient(Call *call, const Settings *s) {
  Rows r = gradient_rows(call);
  const Size columns = r.shards.columns;
  r.scale = sized_input(call, 2, columns), r.parts = scratch(call, 2 * r.shards.count * columns);
  r.mean = (float *)sized_input(call, 3, r.shards.rows), r.inverse = (float *)sized_input(call, 4, r.shards.rows);
  parallel(team_of(call, r.shards), r.shards.count, normalise_back, &r);
  for (int i = 0; i < 2; i++) {
    const float *parts = r.shards.count ? r.parts + i * columns : NULL;
    add_partial_sums(call, output(call, 1 + i, 1, &columns), parts, r.shards.count, 2 * columns, columns);
  }
}

static void softmax_back(const void *job, Size index, Size worker) {
  const Rows r = *(const Rows *)job;
  EACH_ROW(row, r.shards, index) {
    const Size first = row * r.shards.columns;
    Vector products = {0};
    EACH_VECTOR(at, lanes, r.shards.columns) products += load(r.dy + first + at, lanes) * load(r.x + first + at, lanes);
    const float mean = total(products);
    EACH_VECTOR(at, lanes, r.shards.columns) {
      store(r.result + first + at, lanes, (load(r.dy + first + at, lanes) - mean) * load(r.x + first + at, lanes));
    }
  }
}

static void log_softmax_back(const void *job, Size index, Size worker) {
  const Rows r = *(const Rows *)job;
  EACH_ROW(row, r.shards, index) {
    const Size first = row * r.shards.columns, end = first + r.shards.columns;
    Vector sums = {0}, y[CHAINS];
    EACH_VECTOR(at, lanes, r.shards.columns) sums += load(r.dy + first + at, lanes);
    const float sum = total(sums);
    for (Size run = first; run < end; run += CHAINS * LANES) {
      EACH_CHAIN(i)
        y[i] = run + i * LANES < end ? load(r.x + run + i * LANES, least(LANES, end - run - i * LANES)) : splat(0);
      exponential(y);
      EACH_CHAIN(i) {
        const Size at = run + i * LANES, lanes = least(LANES, end - at);
        if (lanes > 0) store(r.result + at, lanes, load(r.dy + at, lanes) - y[i] * sum);
      }
    }
  }
}

void softmax_gradient(Call *call, const Settings *s) {
  Rows r = gradient_rows(call);
  if (r.result) parallel(team_of(call, r.shards), r.shards.count, s->mode ? log_softmax_back : softmax_back, &r);
}

static void scale_back(const void *job, Size index, Size worker) {
  const Rows r = *(const Rows *)job;
  float *dscale = r.parts + index * r.shards.columns;
  clear_floats(dscale, r.shards.columns);
  EACH_RUN(first, end, r.shards, index)
    EACH_VECTOR(column, lanes, r.shards.columns) {
      Vector scale = load(r.scale + column, lanes), products = {0};
      for (Size at = first + column; at < end; at += r.shards.columns) {
        Vector dy = load_ahead(r.dy + at, lanes, r.shards);
        products += dy * load_ahead(r.x + at, lanes, r.shards);
        if (r.result) store_ahead(r.result, at, lanes, r.shards, dy * scale);
      }
      add_to(dscale + column, lanes, products);
    }
}

void channel_scale_gradient(Call *call, const Settings *s) {
  Rows r = gradient_rows(call);
  const Size columns = r.shards.columns;
  r.scale = sized_input(call, 2, columns), r.parts = scratch(call, r.shards.count * columns);
  parallel(team_of(call, r.shards), r.shards.count, scale_back, &r);
  add_partial_sums(call, output(call, 1, 1, &columns), r.parts, r.shards.count, columns, columns);
}
