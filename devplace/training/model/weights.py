"""Telling a model's weights from its constants. ONNX stores both as initializers."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import onnx_ir as ir

from devplace.errors import UsageError, suggestion
from devplace.tensors import Array
from devplace.training.passes import pytorch

# The inputs from which on these operators take settings or statistics, though they are floats.
_FIRST_SETTING = {"BatchNormalization": 3, "Dropout": 1, "Resize": 1, "Upsample": 1, "Clip": 1, "Pad": 1, "RoiAlign": 1}
_FIRST_SETTING |= {"SoftmaxCrossEntropyLoss": 1, "NegativeLogLikelihoodLoss": 1, "CastLike": 1, "RotaryEmbedding": 1}
_FIRST_SETTING |= {"QuantizeLinear": 1, "DequantizeLinear": 1, "GatherBlockQuantized": 1, "GroupQueryAttention": 7}
_LAYERS = frozenset(
    """BatchNormalization Conv ConvTranspose GRU Gemm GroupNormalization InstanceNormalization LSTM LayerNormalization
    MatMul PRelu RMSNormalization RNN""".split()
)
# Tools that simplify or optimize a model make initializers of its Constant nodes.
_CONSTANT_NAME = re.compile(r".*/Constant(OfShape)?(_\d+)?_output_0|ortshared_.*")
_BUFFER_NAME = re.compile(
    r"(.*[._])?(inv_freq|(cos|sin)_(cached?|table)|masked_bias|mask|anchors|anchor_grid)|(.*\.)?(pixel_)?(mean|std)"
)
_AUTHORS_NAME = re.compile(r"[A-Za-z]\w*(\.\w+)*(?<!\d)")  # Tools number the names that they make.
_MASKED_BELOW = -1e4


@dataclass(frozen=True)
class Weight:
    """What is known of one float initializer before the loss is."""

    names: tuple[str, ...]
    """Its own, and those that it had before it was exported or placed. The last is the one that its author knows."""
    kind: Literal["weight", "frozen", "constant"]
    reason: str
    is_certain: bool = False
    """The exporter or the user says that it is a weight, so it trains wherever it is read."""

    def matches(self, glob: str) -> bool:
        return any(fits(name, glob) for name in self.names)


def fits(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def named_by(glob: str, weights: Mapping[str, Weight]) -> list[str]:
    """The weights that `glob` matches under any of their names; failing that, those of the modules that it matches."""
    found = ([name for name, weight in weights.items() if weight.matches(each)] for each in (glob, f"{glob}.*"))
    return next(filter(None, found), [])


def require_named(keyword: str, glob: str, weights: Mapping[str, Weight], what: str = "weight") -> list[str]:
    if names := named_by(glob, weights):
        return names
    known = [name for weight in weights.values() for name in weight.names]
    hint = suggestion(glob, known) or f" The model has {listed(weight.names[-1] for weight in weights.values())}."
    raise UsageError(f"`{keyword}=` {glob!r} matches no {what}.{hint}")


def overruled(weights: Mapping[str, Weight], train: Sequence[str]) -> dict[str, Weight]:
    """With all that the globs of `train` match taken for weights."""
    result = dict(weights)
    for glob in train:
        for name in require_named("train", glob, weights):
            result[name] = replace(weights[name], kind="weight", reason=f"`train=` {glob!r}", is_certain=True)
    return result


def is_setting(node: ir.Node, position: int) -> bool:
    if node.op_type == "MatMulNBits":
        return position in (2, 3)
    return position >= _FIRST_SETTING.get(node.op_type, len(node.inputs))


def is_statistic(value: ir.Value) -> bool:
    return any(node.op_type == "BatchNormalization" and position > 2 for node, position in value.uses())


def classify(value: ir.Value, records: pytorch.Records, *, is_from_pytorch: bool) -> Weight:
    """By what the exporter recorded; where it recorded nothing, by the name, the readers and the values."""
    names = tuple(dict.fromkeys([value.name or "", *_other_names(value, records)]))
    sources, parameters = records.sources(value), records.parameters(value)
    kind = value.metadata_props.get(pytorch.KIND)
    if is_statistic(value):
        return Weight(names, "weight", "a running statistic of batch norm")
    if parameters or kind == "PARAMETER":
        return Weight(names, "weight", "a parameter in PyTorch", is_certain=True)
    if sources or kind:
        return Weight(names, "constant", "a buffer in PyTorch")
    if records.is_parameter and pytorch.folded_from(value):
        return Weight(names, "constant", "PyTorch computed it from no parameter")
    if reason := _sign_of_a_constant(value, is_from_pytorch and not records.is_parameter):
        return Weight(names, "constant", reason)
    return Weight(names, "weight", "nothing marks it as a constant")


def listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def _other_names(value: ir.Value, records: pytorch.Records) -> Iterator[str]:
    yield from records.parameters(value) or records.sources(value)
    for node, position in value.uses():
        if not (module := pytorch.module_of(node)):
            continue
        is_matrix = (node.op_type, position) in (("Gather", 0), ("Transpose", 0), ("MatMul", 1), ("Gemm", 1))
        if records.is_parameter:
            if is_matrix and records.parameters(value) and f"{module}.weight" in records.is_parameter:
                yield f"{module}.weight"  # Of tied weights, the file keeps one name.
        elif pytorch.is_anonymous(value) or (value.name or "").startswith("val_"):
            is_bias = node.op_type in _LAYERS and position == (3 if node.op_type in ("LSTM", "GRU", "RNN") else 2)
            if node.op_type in _LAYERS or (value.const_value is not None and value.const_value.size > 1):
                yield f"{module}.{'bias' if is_bias else 'weight' if node.op_type in _LAYERS else value.name}"
            # A module that is never called itself is missing from the nodes' names, but not from its bias's.
            partners = (each for add in node.outputs[0].consumers() if add.op_type == "Add" for each in add.inputs)
            biases = (each.name or "" for each in partners if each is not None and each.is_initializer() and is_matrix)
            yield from (name.removesuffix("bias") + "weight" for name in biases if name.endswith("bias"))


def _sign_of_a_constant(value: ir.Value, has_pytorch_names: bool) -> str:
    assert value.const_value is not None
    name, uses = value.name or "", value.uses()
    if uses and all(is_setting(*use) for use in uses):
        return f"a setting of {next(iter(uses)).node.op_type}"
    if _is_group_norm_dummy(value):
        return "the fixed scale or bias inside a group norm"
    if _CONSTANT_NAME.fullmatch(name) and not _is_in_layer(value):
        return "it was a Constant node"
    if value.graph and name.endswith("_scale") and f"{name[:-6]}_quantized" in value.graph.initializers:
        return "the scale of a quantised weight"
    if _is_in_layer(value):
        return ""
    if _BUFFER_NAME.fullmatch(name):
        return "it is named like a buffer"
    if value.const_value.size == 1:
        # The TorchScript exporter writes the numbers in a model's code as Constant nodes, and its tensors by name.
        is_traced = has_pytorch_names and not any((node.name or "").startswith("node_") for node, _ in uses)
        is_weight = "bias" in name or (is_traced and _AUTHORS_NAME.fullmatch(name) and _is_moderate(value))
        return "" if is_weight else "a single number outside a layer"
    if all(node.op_type in ("Gather", "Transpose") for node, _ in uses) and not pytorch.is_anonymous(value):
        return ""  # An embedding, which is too large to look through.
    array = value.const_value.numpy().astype(np.float32, copy=False)
    if not np.isfinite(array).all() or _holds_only(array, 0, array[array <= _MASKED_BELOW].min(initial=np.inf)):
        return "a mask: it holds infinities, or zeros and one very negative number"
    if array.ndim > 1 and _holds_only(array, 0, 1):
        return "a mask: it holds only zeros and ones"
    if _is_sinusoid_table(array):
        return "a table of sines and cosines"
    if array.size <= 4 and all(node.op_type in ("Sub", "Div") and _is_raw(node.inputs[0]) for node, _ in uses):
        return "it normalises the input"
    return ""


def _is_in_layer(value: ir.Value) -> bool:
    return any(node.op_type in _LAYERS and position for node, position in value.uses())


def _is_moderate(value: ir.Value) -> bool:
    """Not an epsilon, nor the number that stands for minus infinity."""
    assert value.const_value is not None
    size = abs(float(value.const_value.numpy().flat[0]))
    return size == 0 or 1e-4 < size < -_MASKED_BELOW


def _holds_only(array: Array, first: float, second: float) -> bool:
    is_first, is_second = array == first, array == second
    return bool(is_first.any() and is_second.any() and (is_first | is_second).all())


def _is_sinusoid_table(array: Array) -> bool:
    """Its first position has the angle 0, and the next two follow from it by doubling."""
    rows = np.squeeze(array)
    if rows.ndim != 2 or len(rows) < 3 or not np.isin(rows[0], (0, 1)).all() or not np.ptp(rows[:3], axis=0).any():
        return False
    cosines = np.where(rows[0] == 1, 2 * rows[1] ** 2 - 1, 0)
    squares = np.where(rows[0] == 1, cosines**2, 4 * rows[1] ** 2 * (1 - rows[1] ** 2))
    return bool(np.allclose(rows[2] ** 2, squares, atol=1e-2))


def _is_group_norm_dummy(value: ir.Value) -> bool:
    assert value.const_value is not None
    readers = value.consumers()
    if not readers or any(node.op_type != "InstanceNormalization" for node in readers):
        return False
    sources = (x.producer() for node in readers if (x := node.inputs[0]) is not None)
    is_grouped = all(source is not None and source.op_type == "Reshape" for source in sources)
    return is_grouped and np.unique(value.const_value.numpy()).tolist() in ([0], [1])


def _is_raw(value: ir.Value | None) -> bool:
    """Whether it is an input, at most cast, rearranged and normalised."""
    node = None if value is None else value.producer()
    if node is None:
        return value is not None and not value.is_initializer()
    return node.op_type in ("Cast", "Transpose", "Sub", "Div") and _is_raw(node.inputs[0])
