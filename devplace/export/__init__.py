"""Caffe2 nets to standard ONNX."""

from devplace.export.context import OpContext, Quantized
from devplace.export.exporter import Export, blob_specs, export, to_onnx
from devplace.export.operators import load_builtin_rules
from devplace.export.rules import rule
from devplace.export.signature import Signature, infer_signature, input_names

__all__ = [
    "Export",
    "OpContext",
    "Quantized",
    "Signature",
    "blob_specs",
    "export",
    "infer_signature",
    "input_names",
    "rule",
    "to_onnx",
]

load_builtin_rules()
