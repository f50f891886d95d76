"""Getting back the parameters behind tensors that PyTorch's exporters have computed from them.

Such a tensor would take other steps than its parameter: a class token that was expanded to the batch would become
several tokens, and the transposed copy of a tied embedding would drift away from it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.graph.splicing import Splicer
from devplace.tensors import Array
from devplace.training.passes import pytorch

DERIVED_FROM = "devplace.derived_from"
"""On a value that the file stores, but that is now computed: the weight that it is computed from."""

# The exporter names each value after the PyTorch function that made it, and those within a function `val`.
_REPEATING = frozenset("broadcast_to embedding expand expand_as gather index index_select repeat tile".split())
_REARRANGING = frozenset(
    """_to_copy _unsafe_view alias cat chunk clone contiguous convert_element_type_default flatten flip getitem narrow
    permute reshape roll select slice split split_with_sizes squeeze stack t to transpose type_as unbind unsqueeze val
    view zeros""".split()
)
_SHIFTING = frozenset({"add", "sub", "neg"})  # With one parameter, these leave its steps as they are.


class _Function(NamedTuple):
    op_type: str
    apply: Callable[[Array], Array]
    invert: Callable[[Array], Array]


_INVERTIBLE = {
    "exp": _Function("Exp", np.exp, np.log),
    "neg": _Function("Neg", np.negative, np.negative),
    "sigmoid": _Function("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda y: np.log(y / (1 - y))),
    "softplus": _Function("Softplus", lambda x: np.logaddexp(x, 0), lambda y: y + np.log(-np.expm1(-y))),
    "tanh": _Function("Tanh", np.tanh, np.arctanh),
}


class Derived(NamedTuple):
    """How a tensor of the file follows from a weight that trains."""

    weight: str
    compute: Callable[[Array], Array]


class Unfolding(NamedTuple):
    derived: dict[str, Derived]
    """By the name in the file. Each comes after the one that it follows from."""
    inexact: list[str]
    """The tensors that train as they are, though that is not how their parameters would."""


def unfold(model: ir.Model, records: pytorch.Records, weights: Sequence[ir.Value]) -> Unfolding:
    """In place. Each of `weights` that can be traced to its parameter becomes the output of nodes that read that."""
    splicer, first = Splicer(model), model.graph[0]
    ties: dict[str, Derived] = {}
    for copy, original, is_transposed in _copies(weights, records):
        ties[copy.name or ""] = Derived(original.name or "", np.transpose if is_transposed else np.asarray)
        _replace(copy, splicer.before(first, "Transpose" if is_transposed else "Identity", original))
    first = model.graph[0]
    result = Unfolding({}, [])
    seen: dict[str, ir.Value] = {}
    for value in weights:
        name, parameters = value.name or "", records.parameters(value)
        if name in ties or not parameters:
            continue
        if any(_overlap(seen.setdefault(parameter, value), value) for parameter in parameters):
            result.inexact.append(name)
        if not pytorch.folded_from(value):
            continue
        steps = [_stem(step) for step in (*pytorch.folded_from(value), name) if step not in records.is_parameter]
        arithmetic = [step for step in steps if step not in _REARRANGING]
        derived = None
        if not _REPEATING.isdisjoint(map(_stem, (*pytorch.folded_from(value), name))):
            derived = _without_repeats(splicer, first, value, parameters[0])
        elif len(parameters) == 1 and _SHIFTING.issuperset(arithmetic):
            continue
        elif arithmetic:
            # Only the last step's place is recorded, which tells the order of two.
            is_ordered = len(arithmetic) == 1 or (len(arithmetic) == 2 and arithmetic[-1] == steps[-1])
            if len(records.sources(value)) == 1 and is_ordered and _INVERTIBLE.keys() >= set(arithmetic):
                derived = _inverted(splicer, first, value, parameters[0], [_INVERTIBLE[step] for step in arithmetic])
            result.inexact.extend([] if derived else [name])
        if derived:
            result.derived[name] = derived
    result.derived.update(ties)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for name, (weight, _) in result.derived.items():
        values[name].metadata_props[DERIVED_FROM] = values[weight].metadata_props.get(DERIVED_FROM, weight)
    return result


def with_derived(weights: Mapping[str, Array], derived: Mapping[str, Derived]) -> dict[str, Array]:
    """`weights`, and the tensors that follow from them."""
    arrays = dict(weights)
    for name, (weight, compute) in derived.items():
        if weight in arrays:
            arrays[name] = np.asarray(compute(arrays[weight]))
    return arrays


def _copies(weights: Sequence[ir.Value], records: pytorch.Records) -> Iterator[tuple[ir.Value, ir.Value, bool]]:
    """Each folded tensor that equals another of its parameter, with that one, and whether it is transposed."""
    known: dict[tuple[object, ...], ir.Value] = {}
    for value in sorted(weights, key=lambda value: bool(pytorch.folded_from(value)) or pytorch.is_anonymous(value)):
        parameters, array = tuple(records.parameters(value)), _array(value)
        is_folded = bool(parameters and pytorch.folded_from(value))
        forms = [False, True][: 1 + (array.ndim == 2)] if is_folded else []
        if pytorch.is_anonymous(value) and array.ndim == 2 and np.ptp(array) > 0:
            forms = [True]  # With no record, equal values are the evidence, and these are in no copy of a layer.
        for is_transposed in forms:
            form = array.T if is_transposed else array
            original = known.get(_key(parameters, form))
            if original is not None and np.array_equal(_array(original), form):
                yield value, original, is_transposed
                break
        else:
            if not pytorch.is_anonymous(value):
                known.setdefault(_key(parameters, array), value)


def _key(parameters: tuple[str, ...], array: Array) -> tuple[object, ...]:
    return parameters, array.shape, array.flat[-16:].tobytes()


def _overlap(first: ir.Value, second: ir.Value) -> bool:
    """Whether two tensors hold the same part of their parameter, as opposed to two slices of it."""
    if first is second:
        return False
    a, b = np.unique(_array(first)), np.unique(_array(second))
    return min(a.size, b.size) > 1 and 2 * np.intersect1d(a, b, assume_unique=True).size > min(a.size, b.size)


def _without_repeats(splicer: Splicer, first: ir.Node, value: ir.Value, name: str) -> Derived | None:
    """Train each different vector once. They lie along the axis that leaves the fewest values."""
    array = _array(value)
    if array.ndim < 2 or not array.size:
        return None
    if np.ptp(array) == 0:  # Its values tell nothing, so only the first axis, the batch, counts as repeated.
        table, axis = array[0].reshape(-1, array.shape[-1]), array.ndim - 1
        rows = np.broadcast_to(np.arange(len(table)).reshape(array.shape[1:-1]), array.shape[:-1])
    else:
        axes = [axis for axis in reversed(range(array.ndim)) if array.shape[axis] > 1]
        table, rows, axis = min((_vectors(array, axis) for axis in axes), key=lambda found: found[0].size)
    if table.size == array.size:
        return None
    weight = splicer.initializer(name, table)
    result = splicer.before(first, "Gather", weight, rows.astype(np.int64))
    if axis != array.ndim - 1:
        order = list(range(array.ndim - 1))
        order.insert(axis, array.ndim - 1)
        result = splicer.before(first, "Transpose", result, perm=order)
    _replace(value, result)
    return Derived(weight.name or "", lambda trained: np.moveaxis(trained[rows], -1, axis))


def _vectors(array: Array, axis: int) -> tuple[Array, Array, int]:
    moved = np.moveaxis(array, axis, -1)
    table, rows = np.unique(moved.reshape(-1, moved.shape[-1]), axis=0, return_inverse=True)
    return table, rows.reshape(moved.shape[:-1]), axis


def _inverted(
    splicer: Splicer, first: ir.Node, value: ir.Value, name: str, functions: Sequence[_Function]
) -> Derived | None:
    start = _array(value).astype(np.float64)
    with np.errstate(all="ignore"):
        for function in reversed(functions):
            start = function.invert(start)
    if not np.isfinite(start).all():
        return None
    result = weight = splicer.initializer(name, np.asarray(start, np.float32))
    for function in functions:
        result = splicer.before(first, function.op_type, result)
    _replace(value, result)

    def compute(trained: Array) -> Array:
        for function in functions:
            trained = function.apply(trained)
        return trained

    return Derived(weight.name or "", compute)


def _replace(initializer: ir.Value, computed: ir.Value) -> None:
    assert initializer.graph is not None
    computed.type, computed.shape = initializer.type, initializer.shape
    initializer.replace_all_uses_with(computed, replace_graph_outputs=True)
    del initializer.graph.initializers[initializer.name or ""]
    computed.name = initializer.name


def _array(value: ir.Value) -> Array:
    assert value.const_value is not None
    return value.const_value.numpy()


def _stem(name: str) -> str:
    return re.sub(r"(_\d+)+$", "", name)
