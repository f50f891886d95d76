"""A new last layer for an ONNX model."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.editing.first_values import xavier
from devplace.editing.onnx.additions import Additions
from devplace.editing.onnx.cutting import ancestors, cut, downstream, prune
from devplace.errors import GraphError, UsageError
from devplace.graph import files
from devplace.graph.nodes import describe, operator_of, values_read
from devplace.graph.user_models import declare, fed_inputs, find_value, spec_of, values_by_name, with_shapes
from devplace.tensors import Array, Dim, TensorSpec

_LAYERS = ("Gemm", "MatMul", "Conv")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_ANY_WIDTH = frozenset(
    """ArgMax AveragePool Cast Clip Dropout Flatten GlobalAveragePool GlobalMaxPool Identity Log LogSoftmax MaxPool
    NegativeLogLikelihoodLoss ReduceMax ReduceMean Relu Reshape Sigmoid Softmax SoftmaxCrossEntropyLoss Squeeze Tanh
    Transpose Unsqueeze""".split()
)
_TOKEN_MASK = "attention_mask"
_NUMPY_BROADCASTING = 7


class _Head(NamedTuple):
    layer: ir.Node
    weight: TensorSpec
    axis: int
    """Where the weight has its classes."""
    width: int


def widen(model: ir.Model, classes: int, seed: int) -> None:
    """The last layer before the first output gets new weights for `classes` classes."""
    known = values_by_name(with_shapes(model).graph)
    head = _last_layer(model.graph, known)
    was_valid, additions = _fault(model) is None, Additions(model)
    layer, sizes = head.layer, [size for size in head.weight.shape or () if isinstance(size, int)]
    del sizes[head.axis]
    drawn = xavier(_name(layer.inputs[1]), (classes, *sizes), seed).astype(head.weight.dtype)
    _refill(additions, layer, 1, np.ascontiguousarray(np.moveaxis(drawn, 0, head.axis)), "head.weight")
    if len(layer.inputs) > 2 and layer.inputs[2] is not None:
        _refill(additions, layer, 2, np.zeros(classes, drawn.dtype), "head.bias")
    following = _following(layer.outputs[0])
    changed = {layer.outputs[0], *(value for node in following for value in node.outputs)}
    for node in following:
        _adapt(additions, node, changed, known, head, classes)
    for value in changed | {value for node in downstream(layer.outputs[0]) for value in node.outputs}:
        value.shape = _resized(value.shape, head.width, classes) if value.is_graph_output() else None
    prune_weights(model.graph)
    if was_valid and (fault := _fault(model)):
        raise _no_head(f"what follows {describe(layer)} depends on its width ({fault})")


def add_classifier(model: ir.Model, after: str, classes: int, pool: str | None, seed: int) -> None:
    """All that follows `after` makes way for a linear layer and a softmax."""
    features = find_value(model.graph, after)
    mask = next((value for value in fed_inputs(model.graph) if value.name == _TOKEN_MASK), None)
    cut(model, {}, [_name(features)])
    spec = spec_of(features)
    if spec is None or spec.shape is None or len(spec.shape) < 2 or spec.dtype.kind in "biuO":
        raise _unknown_features(after, spec)
    batches = {found.shape[0] for found in map(spec_of, fed_inputs(model.graph)) if found and found.shape}
    if spec.shape[0] not in batches and any(isinstance(size, str) and size in batches for size in spec.shape):
        raise GraphError(f"{after!r} is {spec}, and a head needs the batch on the first axis. Choose a later value.")
    additions = Additions(model)
    x, sizes = _pooled(additions, features, spec, pool, mask if mask in model.graph.inputs else None)
    if not isinstance(width := sizes[-1], int):
        raise _unknown_features(after, spec)
    drawn = xavier("head.weight", (classes, width), seed).astype(spec.dtype)
    weight = additions.weight("head.weight", drawn if len(sizes) == 2 else np.ascontiguousarray(drawn.T))
    bias = additions.weight("head.bias", np.zeros(classes, spec.dtype))
    old_style = {"broadcast": 1} if additions.opset < _NUMPY_BROADCASTING else {}
    if len(sizes) == 2:
        logits = additions.node("Gemm", [x, weight, bias], "logits", None, transB=1, **old_style)
    else:
        product = additions.node("MatMul", [x, weight], "head_product")
        logits = additions.node("Add", [product, bias], "logits", None, **old_style)
    prob = model.graph.outputs[0] = additions.node("Softmax", [logits], "prob", axis=len(sizes) - 1)
    declare(prob, TensorSpec(spec.dtype, (*sizes[:-1], classes)))


def _pooled(
    additions: Additions, x: ir.Value, spec: TensorSpec, pool: str | None, mask: ir.Value | None
) -> tuple[ir.Value, tuple[Dim, ...]]:
    """The features of each sample, or of each position, on the last axis; and their shape."""
    batch, *sizes = spec.shape or ()
    is_fixed = all(isinstance(size, int) for size in sizes)
    if len(sizes) == 1:
        return x, (batch, *sizes)
    is_tokens = len(sizes) == 2 and (isinstance(sizes[1], int) or mask is not None)
    if pool in ("first", "none") and not is_tokens:
        raise UsageError(f'`pool="{pool}"` is for [batch, tokens, features], and {x.name!r} is {spec}. Leave it out.')
    if pool == "none":
        return x, (batch, *sizes)
    name = f"{x.name}_pooled"
    if pool == "first":
        first = additions.weight("first_token", np.array(0, np.int64))
        return additions.node("Gather", [x, first], name, axis=1), (batch, sizes[1])
    if pool is None and is_fixed and not (is_tokens and mask):
        return additions.node("Flatten", [x], f"{x.name}_flat"), (batch, math.prod(map(int, sizes)))  # type: ignore[arg-type]
    if is_tokens and mask is not None and len(mask.shape or ()) == 2:
        counts = additions.node("Cast", [mask], "token_counts", to=int(ir.DataType.from_numpy(spec.dtype)))
        counts = additions.node("Unsqueeze", [counts], "token_weights", axes=[2])
        kept = additions.node("Mul", [x, counts], f"{x.name}_masked")
        total, count = (additions.node("ReduceSum", [v], f"{v.name}_sum", axes=[1], keepdims=0) for v in (kept, counts))
        return additions.node("Div", [total, count], name), (batch, sizes[1])
    channels = len(sizes) if is_tokens or not isinstance(sizes[0], int) else 1
    axes = [axis for axis in range(1, len(sizes) + 1) if axis != channels]
    return additions.node("ReduceMean", [x], name, axes=axes, keepdims=0), (batch, sizes[channels - 1])


def _last_layer(graph: ir.Graph, known: dict[str, ir.Value]) -> _Head:
    node = graph.outputs[0].producer() if graph.outputs else None
    while node is not None and (operator_of(node) in _ANY_WIDTH or operator_of(node) in _ARITHMETIC):
        operands = node.inputs if node.op_type in _ARITHMETIC else node.inputs[:1]
        computed = [
            value for value in operands if value and not (_constant(value) is not None or _is_scalar(value, known))
        ]
        if len(computed) != 1:
            break
        node = computed[0].producer()
    if node is None or operator_of(node) not in _LAYERS:
        source = describe(node) if node else "no layer"
        raise _no_head(f"the first output comes from {source}, not from a Gemm, a MatMul or a Conv")
    weight = node.inputs[1]
    spec = spec_of(known[weight.name]) if weight and weight.name else None
    if weight is None or not _is_made_of_weights(weight) or spec is None or spec.nbytes is None or not spec.shape:
        raise _no_head(f"the second input of {describe(node)} is not a weight")
    if node.attributes.get_int("group", 1) != 1 or (node.op_type != "Conv" and len(spec.shape) != 2):
        raise _no_head(f"{describe(node)} has groups")
    axis = 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1
    return _Head(node, spec, axis, int(spec.shape[axis] or 0))


def _following(value: ir.Value) -> dict[ir.Node, None]:
    """The nodes that compute with the scores. What only takes their shape follows by itself."""
    found: dict[ir.Node, None] = {}
    pending = [value]
    while pending:
        for node in pending.pop().consumers():
            if node not in found and node.op_type not in ("Shape", "Size"):
                found[node] = None
                pending += node.outputs if node.op_type != "ArgMax" else ()
    return found


def _adapt(
    additions: Additions, node: ir.Node, changed: set[ir.Value], known: dict[str, ir.Value], head: _Head, classes: int
) -> None:
    """Give a bias the new width, and so a constant shape that names the old one."""
    operator = operator_of(node)
    others = [(at, value) for at, value in enumerate(node.inputs) if value is not None and value not in changed]
    if operator in _ARITHMETIC:
        for position, value in (other for other in others if not _is_scalar(other[1], known) or head.width == 1):
            old = _constant(value)
            if operator == "Add" and old is not None and old.size == head.width and head.width in old.shape:
                bias = np.zeros(_replaced(list(old.shape), head.width, classes) or [classes], old.dtype)
                _refill(additions, node, position, bias, "head.bias")
            elif not _is_scalar(value, known):
                raise _no_head(f"{describe(node)} may depend on the width of {describe(head.layer)}")
    elif operator not in _ANY_WIDTH or (operator.endswith("Loss") and len(others) > 1):
        raise _no_head(f"{describe(node)} may depend on the width of {describe(head.layer)}")
    elif operator == "Reshape" and (shape := node.inputs[-1]) is not None:
        joiner = shape.producer()
        is_joined = joiner is not None and joiner.op_type == "Concat" and len(shape.uses()) == 1
        holder = joiner if joiner is not None and is_joined else node
        parts = {at: _constant(part) for at, part in enumerate(holder.inputs) if part and (is_joined or at)}
        naming = [(at, part.tolist()) for at, part in parts.items() if part is not None and head.width in part]
        for position, sizes in naming:
            if len(naming) > 1 or (new := _replaced(sizes, head.width, classes)) is None:
                raise _no_head(f"several sizes in the shape of {describe(node)} could be the classes")
            _refill(additions, holder, position, np.array(new, np.int64), "head_shape")


def _refill(additions: Additions, node: ir.Node, position: int, array: Array, name: str) -> None:
    """A weight that only this node reads keeps its name."""
    old = node.inputs[position]
    if old is not None and old.is_initializer() and len(old.uses()) == 1 and not old.is_graph_output():
        old.const_value, old.shape = ir.tensor(array, name=old.name), ir.Shape(array.shape)
    else:
        node.replace_input_with(position, additions.weight(name, array))


def prune_weights(graph: ir.Graph) -> None:
    """Unlike `prune`, this keeps the inputs that callers feed."""
    inputs = fed_inputs(graph)
    prune(graph)
    others = [value for value in graph.inputs if value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend([*inputs, *others])


def _replaced(sizes: list[int], old: int, new: int) -> list[int] | None:
    return [new if size == old else size for size in sizes] if sizes.count(old) == 1 else None


def _resized(shape: ir.Shape | None, old: int, new: int) -> ir.Shape | None:
    if shape is None:
        return None
    is_clear = list(shape).count(old) == 1
    return ir.Shape([(new if is_clear else None) if size == old else size for size in shape])


def _constant(value: ir.Value) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_scalar(value: ir.Value, known: dict[str, ir.Value]) -> bool:
    spec = spec_of(known.get(value.name or "", value))
    return spec is not None and spec.shape is not None and all(size == 1 for size in spec.shape)


def _is_made_of_weights(value: ir.Value) -> bool:
    """Whether no input goes into it, as with a tied, a quantised or a half-precision weight."""
    read = (value, *(each for node in ancestors(value) for each in values_read(node)))
    return not any(each is not None and each.is_graph_input() and not each.is_initializer() for each in read)


def _fault(model: ir.Model) -> str | None:
    try:
        files.check(model)
    except GraphError as error:
        return str(error)[:300]
    return None


def _name(value: ir.Value | None) -> str:
    return (value and value.name) or ""


def _no_head(reason: str) -> GraphError:
    return GraphError(f"cannot find a last layer to replace: {reason}. Name the value to put it after with `after=`.")


def _unknown_features(name: str, spec: TensorSpec | None) -> GraphError:
    return GraphError(
        f"cannot tell how many features {name!r} has for each sample: it is {spec or 'of unknown shape'}. "
        "Fix the sizes of the model's inputs with `inputs=`, or choose another value."
    )
