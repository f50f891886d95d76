"""The values with which an optimizer's blobs start."""

import numpy as np

from devplace.net.copies import is_device_copy
from devplace.net.dtypes import dtype_of
from devplace.net.model import Model
from devplace.tensors import Array


def stored_value(model: Model, blob: str) -> Array | None:
    """Read-only. A checkpoint holds it, while an init net makes state as a constant in the shape of its weight."""
    if blob in model.weights:
        return model.weights[blob]
    shaped_by = None
    for op in reversed(model.init.ops):
        if op.outputs != (blob,) or len(op.inputs) != 1:
            continue
        if op.type == "ConstantFill" and not op.args.get("input_as_shape") and op.inputs[0] in model.weights:
            shaped_by = op
        elif not (op.type == "Copy" or is_device_copy(op)):
            return None
        blob = op.inputs[0]
        if blob in model.weights:
            if shaped_by is None:
                return model.weights[blob]
            value = np.array(shaped_by.args.get("value", 0), dtype_of(shaped_by.args.get("dtype", 1)))
            return np.broadcast_to(value, (*model.weights[blob].shape, *shaped_by.args.get("extra_shape", ())))
    return None
