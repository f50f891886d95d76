"""ONNX to ONNX: other opsets, and the forms that other runtimes accept."""

from devplace.lowering import runtimes as _runtimes  # noqa: F401  Registers the built-in ones.
from devplace.lowering.forms import Forms, NoFormError, Site
from devplace.lowering.pipeline import lower
from devplace.lowering.targets import RUNTIMES, Runtime

__all__ = ["RUNTIMES", "Forms", "NoFormError", "Runtime", "Site", "lower"]
