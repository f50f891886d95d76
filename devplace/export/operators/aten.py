"""The few PyTorch functions that nets from Caffe2's ONNX backend call, for want of an operator."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import REQUIRED, OpContext
from devplace.export.rules import rule
from devplace.graph import Value


@rule("ATen", ignores=["cudnn_enable"], note="only layer_norm, nonzero and where")
def call_pytorch(op: OpContext, x: Value, *rest: Value, operator: str) -> Value:
    match operator, rest:
        case "where", (chosen, otherwise):
            return op.g.where(x.cast(np.bool_), chosen, otherwise)
        case "nonzero", () if x.rank:
            return op.g.op("NonZero", x.cast(np.bool_)).transpose()
        case "layer_norm", (_, _):
            return _layer_norm(op, x, rest)
    raise op.error(
        f"it calls PyTorch's {operator!r} on {1 + len(rest)} inputs, which is not supported. "
        "Export the model from PyTorch to ONNX, or choose outputs before it with --output."
    )


def _layer_norm(op: OpContext, x: Value, affine: Sequence[Value]) -> Value:
    axis = x.rank - len(op.args("normalized_shape", int, REQUIRED))
    return op.g.op("LayerNormalization", x, *affine, axis=axis, epsilon=op.arg("eps", float))
