"""Gradients of ONNX graphs, as ONNX graphs in standard operators."""

from devplace.autodiff.models import differentiate, vjp

__all__ = ["differentiate", "vjp"]
