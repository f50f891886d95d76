"""The whole job of `devplace convert`: from files to a verified ONNX file, for one net or for a tree of them."""

from devplace.converting.conversion import ConvertedFile, convert
from devplace.converting.trees import NetOutcome, convert_tree
from devplace.converting.verifying import Verified

__all__ = ["ConvertedFile", "NetOutcome", "Verified", "convert", "convert_tree"]
