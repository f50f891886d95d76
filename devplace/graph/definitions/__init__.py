"""Operators written in simpler ones, by family. Importing a family registers its definitions."""

from devplace.graph.definitions import attention, control, fused, newer, padding, quantized, recurrent, sampling  # noqa: F401
from devplace.graph.definitions.table import DEFINITIONS, OWN_OPSET, define, has_function

__all__ = ["DEFINITIONS", "OWN_OPSET", "define", "has_function"]
