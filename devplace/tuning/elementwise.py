"""Operators that treat every pixel alike. They join the kernel before them, or else keep the channels last."""

from typing import Any

import onnx_ir as ir

from devplace.graph import Value, metadata
from devplace.graph.nodes import operator_of
from devplace.kernels import DOMAIN
from devplace.tuning.backward import clip_bounds
from devplace.tuning.gates import gate
from devplace.tuning.kernel_nodes import suits_kernels, take_addend
from devplace.tuning.sites import NodeSite, Successor, is_read_once

ELEMENTWISE_OPERATORS = """Abs Add Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max Min Mish
    Mul Neg PRelu Pow Reciprocal Relu Selu Sigmoid Softplus Softsign Sqrt Sub Sum Tanh""".split()

_BIAS = 2


def elementwise(site: NodeSite, *inputs: Value | None, **attributes: Any) -> Successor | None:
    return gate(site, inputs, attributes) or _joined(site, inputs) or _with_channels_last(site, inputs, attributes)


def concat(site: NodeSite, *parts: Value, axis: int) -> Successor | None:
    if not any(map(site.is_channels_last, parts)) or any(part.known_shape is None for part in parts):
        return None
    joined = site.y.g.concat([site.channels_last(part) for part in parts], (0, 3, 1, 2)[axis])
    return Successor(joined, is_channels_last=True, is_own=False)


def transpose(site: NodeSite, x: Value, *, perm: list[int] | None = None) -> Successor | None:
    """A model may move its channels by itself, as ConvNeXt does around each layer norm."""
    if perm is None or len(perm) != 4 or x.known_shape is None or x.ir not in site.findings.successors:
        return None
    if list(perm) == [0, 3, 1, 2]:
        return Successor(site.plain(x), is_channels_last=True, is_own=site.open_kernel(x) is not None)
    return Successor(site.plain(x).transpose(*perm), is_own=False) if site.is_channels_last(x) else None


def _joined(site: NodeSite, inputs: tuple[Value | None, ...]) -> Successor | None:
    """Have the kernel that writes an operand do this node's work too."""
    operator, first = site.node.op_type, inputs[0]
    if operator == "Identity" and first is not None and (earlier := site.findings.successors.get(first.ir)):
        is_transparent = {metadata.STOP_GRADIENT, metadata.GLOBAL_SUM}.isdisjoint(site.node.metadata_props)
        return earlier._replace(is_own=earlier.is_own and is_read_once(first)) if is_transparent else None
    if (bounds := clip_bounds(site.node, site.y.g)) and first is not None and (found := site.open_kernel(first)):
        successor, node = found
        if operator_of(node) == f"{DOMAIN}.BatchNorm" and "low" not in node.attributes:
            node.attributes.update((each.name, each) for each in ir.convenience.convert_attributes(bounds))
            return successor
    if operator not in ("Add", "Sum") or len(inputs) != 2 or not suits_kernels(*inputs):
        return None
    for x, other in (inputs, inputs[::-1]):
        if x is None or other is None or x.shape != site.y.shape or not (found := site.open_kernel(x)):
            continue
        successor, node = found
        if other.shape == x.shape and take_addend(node, site.laid_out(other, successor.is_channels_last).ir):
            return successor
        is_open = operator_of(node) == f"{DOMAIN}.Linear" and node.inputs[_BIAS] is None
        if is_open and not successor.is_channels_last and other.shape == x.shape[-1:]:
            node.replace_input_with(_BIAS, other.ir)
            return successor
    return None


def _with_channels_last(
    site: NodeSite, inputs: tuple[Value | None, ...], attributes: dict[str, Any]
) -> Successor | None:
    given = [x for x in (*inputs, site.y) if x is not None]
    if any(x.known_shape is None or x.rank > 4 for x in given):
        return None
    if not any(site.is_channels_last(x) and x.shape == site.y.shape for x in given):
        return None
    g, operands = site.y.g, [None if x is None else site.channels_last(x) for x in inputs]
    # An Identity's metadata can stop gradients.
    with g.annotated(site.node.metadata_props if site.node.op_type == "Identity" else {}):
        return Successor(g.op(site.node.op_type, *operands, **attributes), is_channels_last=True, is_own=False)
