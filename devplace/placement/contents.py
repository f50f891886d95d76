"""What each blob holds, as far as that decides where it can go."""

from collections import ChainMap
from collections.abc import Mapping
from enum import Enum

import numpy as np

from devplace.net import Model, Op
from devplace.net.dtypes import dtype_of
from devplace.net.fills import fill_spec, is_fill
from devplace.placement.request import Request
from devplace.tensors import DType


class Content(Enum):
    FLOAT32 = "float32"
    OTHER = "a tensor of another or an unknown type"
    HOST_ONLY = "strings, a quantised tensor or a handle"


Contents = ChainMap[str, Content]

_RESULT_LIKE_FIRST_INPUT = frozenset(
    {
        *("Abs", "Alias", "AliasWithName", "BatchGather", "BatchMatMul", "BatchPermutation", "Clip", "Concat", "Copy"),
        *("Expand", "ExpandDims", "Flatten", "FlattenToVec", "Gather", "MatMul", "Negative", "NCHW2NHWC", "NHWC2NCHW"),
        *("Pow", "PrependDim", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Reshape", "ResizeLike", "Scale"),
        *("Sign", "Slice", "Split", "Sqr", "Sqrt", "Squeeze", "StopGradient", "Tile", "TopK", "Transpose"),
    }
)
_ONE_TYPE_THROUGHOUT = frozenset({"Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "Mean", "Concat"})
# The CPU's kernels for these types, and for their gradients, take and give float32 alone.
_FLOAT32_ONLY = (
    *("Adam", "AffineChannel", "Atan", "AveragePool", "AveragedLoss", "BBoxTransform", "BoxWithNMSLimit", "Conv"),
    *("ChannelShuffle", "Dropout", "Elu", "FC", "GenerateProposals", "GroupNorm", "InstanceNorm", "Int8Dequantize"),
    *("LRN", "LayerNorm", "LeakyRelu", "LearningRate", "MaxPool", "MomentumSGD", "PRelu", "PackedInt8BGRA", "PadImage"),
    *("Relu", "ResizeNearest", "RoIAlign", "Sigmoid", "Softmax", "SparseLengths", "SpatialBN", "Tanh", "WeightedSum"),
)


def input_contents(model: Model, request: Request) -> dict[str, Content]:
    """What the caller and value_info.json say of the inputs."""
    dtypes = {name: spec.dtype for name, spec in model.value_info.items()}
    dtypes.update({name: np.dtype(dtype) for name, (dtype, _) in request.inputs.items() if dtype is not None})
    return {name: _of_dtype(dtype) for name, dtype in dtypes.items()}


def reads_float32(op: Op, contents: Mapping[str, Content]) -> bool:
    """Whether the operator's data is certain to be float32."""
    data = op.inputs if op.type in _ONE_TYPE_THROUGHOUT else op.inputs[:1]
    return op.type.startswith(_FLOAT32_ONLY) or any(contents.get(blob) is Content.FLOAT32 for blob in data)


def result_of(op: Op, contents: Mapping[str, Content]) -> Content:
    """What the operator's first output holds."""
    if op.type.startswith(("Create", "Int8", "String")) or op.type.endswith("Create"):
        return Content.FLOAT32 if op.type == "Int8Dequantize" else Content.HOST_ONLY
    if op.type in ("Cast", "ConstantFill"):
        return _of_data_type(op.args.get("to" if op.type == "Cast" else "dtype", _implied_data_type(op)))
    if is_fill(op):
        return _of_dtype(fill_spec(op).dtype)
    if op.type in _RESULT_LIKE_FIRST_INPUT and Content.HOST_ONLY in map(contents.get, op.inputs[:1]):
        return Content.HOST_ONLY
    typed = op.type in _RESULT_LIKE_FIRST_INPUT or op.type in _ONE_TYPE_THROUGHOUT or op.type.startswith(_FLOAT32_ONLY)
    return Content.FLOAT32 if typed and reads_float32(op, contents) else Content.OTHER


def record_writes(op: Op, contents: Contents) -> None:
    """Update `contents` for an operator that holds no net."""
    first = result_of(op, contents)
    alike = op.type == "Split" or (op.type.endswith("Gradient") and op.type.startswith(_FLOAT32_ONLY))
    for position, blob in enumerate(op.outputs):
        if position == 0 or alike:
            contents[blob] = first
        elif blob not in op.inputs:
            contents[blob] = Content.OTHER


def join(contents: Contents, branches: list[Contents]) -> None:
    """Update `contents` after any one of its children has run."""
    for blob in {blob for branch in branches for blob in branch.maps[0]}:
        possible = {branch[blob] for branch in branches if blob in branch}
        if Content.HOST_ONLY in possible:
            contents[blob] = Content.HOST_ONLY
        else:
            contents[blob] = possible.pop() if len(possible) == 1 else Content.OTHER


def _implied_data_type(op: Op) -> str:
    return "INT64" if op.type == "ConstantFill" and isinstance(op.args.get("value"), int) else "FLOAT"


def _of_data_type(data_type: int | str) -> Content:
    return _of_dtype(dtype_of(data_type))


def _of_dtype(dtype: DType) -> Content:
    if dtype.kind in "OSUT":
        return Content.HOST_ONLY
    return Content.FLOAT32 if dtype == np.float32 else Content.OTHER
