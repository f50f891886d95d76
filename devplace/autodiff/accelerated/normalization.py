"""Layer norm, whose own kernel gives in one pass what the plain rule works out in seven."""

import numpy as np

from devplace.autodiff.accelerated.table import form_of
from devplace.autodiff.rules import normalization as plain
from devplace.autodiff.rules.common import sum_to_shape
from devplace.graph import Value, metadata
from devplace.graph.derivatives import Gradients, Step


@form_of(plain.layer_normalization)
def layer_normalization(
    step: Step,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Gradients | None:
    g, (dy, *of_statistics) = step.g, step.gradients
    if dy is None or any(gradient is not None for gradient in of_statistics) or x.dtype != np.float32:
        return None
    if x.known_shape is None or not scale.is_static or scale.rank != 1 or x.shape[axis:] != scale.shape:
        return None
    with g.annotated({metadata.FULL_PRECISION: "1"}):
        ones = np.ones(int(scale.shape[0]), x.dtype)
        normal, _, inverse = g.ops("LayerNormalization", x, ones, axis=-1, epsilon=epsilon, outputs=3)
        # A product with this scales a row and takes its mean.
        weights, products = (scale / len(ones)).unsqueeze(1), dy * normal
        dx = (dy * scale - dy @ weights - normal * (products @ weights)) * inverse
        return [dx, sum_to_shape(products, scale), None if bias is None else sum_to_shape(dy, bias)]
