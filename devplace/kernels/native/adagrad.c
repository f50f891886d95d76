/* Caffe2's SparseAdagrad and its row-wise form. Python calls it directly, since it changes its tables in place. */
#include "call.h"

enum { ROWS_AHEAD = 8 };

INLINE Vector square_roots(Vector x) {
  UNROLLED(int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
  return x;
}

/* `squares` has a row for each of the table's, or if `is_row_wise` a number. False, with no change, for a wrong id. */
EXPORTED bool sparse_adagrad(float *table, float *squares, const Size *ids, const float *gradients, Size rows,
                             Size width, Size count, bool is_row_wise, float rate, float epsilon, float decay) {
  for (Size i = 0; i < count; i++) {
    if (ids[i] < 0 || ids[i] >= rows) return false;
  }
  const Size pitch = is_row_wise ? 1 : width;
  for (Size i = 0; i < count; i++, gradients += width) {
    const Size later = ids[least(i + ROWS_AHEAD, count - 1)];
    for (Size at = 0; at < width; at += 16) prefetch(table, later * width + at);
    for (Size at = 0; at < pitch; at += 16) prefetch(squares, later * pitch + at);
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
