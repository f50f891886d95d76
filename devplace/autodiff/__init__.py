"""Gradients of ONNX graphs, as ONNX graphs in standard operators."""

from devplace.autodiff import branches, loops  # noqa: F401  Importing them registers their rules.
from devplace.autodiff.models import differentiate, vjp
from devplace.autodiff.rules import GRADIENT_RULES, no_gradient, sum_to_shape
from devplace.graph.derivatives import Gradients, Step

__all__ = ["GRADIENT_RULES", "Gradients", "Step", "differentiate", "no_gradient", "sum_to_shape", "vjp"]
