/* Optimizers' updates. Python calls them directly, since they work in place. They round as the NumPy code does. */
#include "call.h"

enum { ROWS_AHEAD = 8 };

INLINE Vector square_roots(Vector x) {
  UNROLLED(int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
  return x;
}

/* Without momentum, `velocity` is NULL. */
EXPORTED void sgd(Size count, float *weights, const float *gradient, float *velocity, float rate, float decay,
                  float momentum, bool is_nesterov) {
  EACH_VECTOR(at, lanes, count) {
    const Vector w = load(weights + at, lanes);
    Vector direction = load(gradient + at, lanes);
    if (decay) direction += w * decay;
    if (velocity) {
      const Vector v = load(velocity + at, lanes) * momentum + direction;
      store(velocity + at, lanes, v);
      direction = is_nesterov ? v * momentum + direction : v;
    }
    store(weights + at, lanes, w - direction * rate);
  }
}

/* `rate` and `epsilon` include the bias corrections. `decay` adds to the gradient, and `shrink` scales the weights. */
EXPORTED void adam(Size count, float *weights, const float *gradient, float *mean, float *mean_square, float rate,
                   float epsilon, float decay, float shrink, double beta1, double beta2) {
  const float old1 = beta1, new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2;
  EACH_VECTOR(at, lanes, count) {
    const Vector w = load(weights + at, lanes) * shrink;
    Vector g = load(gradient + at, lanes);
    if (decay) g += w * decay;
    const Vector m = load(mean + at, lanes) * old1 + g * new1, v = load(mean_square + at, lanes) * old2 + g * g * new2;
    store(mean + at, lanes, m), store(mean_square + at, lanes, v);
    store(weights + at, lanes, w - m / (square_roots(v) + epsilon) * rate);
  }
}

/* Caffe2's. `squares` has a row for each of the table's, or if `is_row_wise` a number. False, with no change, for a
 * wrong id. */
EXPORTED bool sparse_adagrad(float *table, float *squares, const Size *ids, const float *gradients, Size rows,
                             Size width, Size count, bool is_row_wise, float rate, float epsilon, float decay) {
  for (Size i = 0; i < count; i++) {
    if (ids[i] < 0 || ids[i] >= rows) return false;
  }
  const Size pitch = is_row_wise ? 1 : width;
  for (Size i = 0; i < count; i++, gradients += width) {
    const Size later = ids[least(i + ROWS_AHEAD, count - 1)];
    prefetch_row(table, later, width);
    prefetch_row(squares, later, pitch);
    float *w = table + ids[i] * width, *h = squares + ids[i] * pitch;
    Vector sum = {0};
    EACH_VECTOR(at, lanes, is_row_wise ? width : 0) {
      const Vector g = load(gradients + at, lanes) + decay * load(w + at, lanes);
      sum += g * g;
    }
    if (is_row_wise) *h += total(sum) / width;
    EACH_VECTOR(at, lanes, width) {
      const Vector g = load(gradients + at, lanes) + decay * load(w + at, lanes);
      const Vector own = is_row_wise ? splat(*h) : load(h + at, lanes) + g * g;
      if (!is_row_wise) store(h + at, lanes, own);
      add_to(w + at, lanes, g / (square_roots(own) + epsilon) * rate);
    }
  }
  return true;
}
