"""One rule for each ONNX operator, by family. Importing a family registers its rules."""

from devplace.autodiff.rules import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    convolution,
    indexing,
    linear,
    losses,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    spectral,
)
from devplace.autodiff.rules.common import GRADIENT_RULES, sum_to_shape
from devplace.autodiff.rules.constants import no_gradient

__all__ = ["GRADIENT_RULES", "no_gradient", "sum_to_shape"]
