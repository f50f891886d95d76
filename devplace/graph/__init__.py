"""The strict ONNX builder, constant folding and pins on nodes."""

from devplace.graph.builder import Builder
from devplace.graph.control import branch, loop
from devplace.graph.value import Operand, Size, Value

__all__ = ["Builder", "Operand", "Size", "Value", "branch", "loop"]
