"""If and Loop nodes, built from Python functions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph.cleanup import disconnect
from devplace.graph.value import SequenceSpec, Size, Value
from devplace.tensors import Dim, TensorSpec

if TYPE_CHECKING:
    from devplace.graph.builder import Builder

LoopBody = Callable[[Value, list[Value]], tuple[Value | None, Sequence[Value], Sequence[Value]]]


def branch(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Add an If node.

    Args:
        condition: A boolean of one element. If it is constant, only the chosen function is called.
        then: Builds the results for a condition that holds.
        otherwise: Builds as many results, of the same types, for one that does not.

    Returns:
        The results of the branch that runs.

    Raises:
        GraphError: A result has another type in each branch.
    """
    g = condition.g
    if condition.constant is not None:
        return list(then() if condition.constant.item() else otherwise())
    graphs, results = [], []
    for name, build in (("then_branch", then), ("else_branch", otherwise)):
        with g.subgraph(name) as graph:
            results.append([g.output("", value) for value in build()])
        graphs.append(ir.AttrGraph(name, graph))
    specs = [common_spec(exact_spec(a), exact_spec(b)) for a, b in zip(*results, strict=True)]
    merged = g.node("If", [condition], graphs, specs) if specs else []
    for value, *paths in zip(merged, *results, strict=True):
        value.usual_rank = max(len(path.known_shape or ()) or path.usual_rank for path in paths)
    return merged


def along_given_axis(axis: Value, rank: int, build: Callable[[int], Value]) -> Value:
    """`build(axis)`, for an axis among the first `rank` that may only be known at run time and is not negative."""
    if axis.constant is not None:
        return build(int(axis.constant.item()))
    if rank == 1:
        return build(0)
    return branch(axis.equal(rank - 1), lambda: [build(rank - 1)], lambda: [along_given_axis(axis, rank - 1, build)])[0]


def loop(
    g: Builder, body: LoopBody, initial: Sequence[Value], *, count: Size | None = None, condition: Value | None = None
) -> list[Value]:
    """Add a Loop node.

    Args:
        g: The builder.
        body: `body(index, states)` gives whether to go on (or None), the new states, and the extras of this turn. It is
            called again, with looser shapes, if a state turns out to change its shape.
        initial: The states before the first turn.
        count: The most turns to take.
        condition: Whether to take the first turn.

    Returns:
        The final states, then the stacked extras. After no turn at all, ONNX Runtime gives an extra the size 0 wherever
        its size is not a constant.

    Raises:
        GraphError: A turn changes the type of a state.
    """
    specs = [exact_spec(value) for value in initial]
    trips = None if count is None else g.scalar(count)
    while True:
        with g.subgraph("body") as graph:
            index, running = g.input("index", np.int64, ()), g.input("running", np.bool_, ())
            index.elements = (g.symbols.fresh(),)
            states = [g.typed_input("state", spec) for spec in specs]
            proceed, updated, extras = body(index, list(states))
            g.output("", running if proceed is None else proceed.reshape([]))
            for value in (*updated, *extras):
                g.output("", value)
        looser = [common_spec(spec, exact_spec(new)) for spec, new in zip(specs, updated, strict=True)]
        if looser == specs:
            break
        specs = looser
        for node in graph:
            disconnect(node)
    turns = (
        trips.elements[0] if trips is not None and trips.elements and proceed is None and condition is None else None
    )
    # A size that changes from turn to turn means nothing outside the loop.
    own = {*index.elements, *(size for state in states for size in state.known_shape or ())}
    own -= {size for spec in specs for size in spec.shape or ()}
    specs += [stacked_spec(extra, turns, own) for extra in extras]
    start = g.constant(True) if condition is None else condition.reshape([])
    return g.node("Loop", [trips, start, *initial], [ir.AttrGraph("body", graph)], specs) if specs else []


def exact_spec(value: Value) -> TensorSpec:
    """With the symbols that users do not see."""
    return value.items or TensorSpec(value.dtype, value.known_shape)


def common_spec(first: TensorSpec, second: TensorSpec) -> TensorSpec:
    """What holds for a value that has the one type or the other."""
    if first.dtype != second.dtype:
        raise GraphError(f"a value is {first.dtype} on one path and {second.dtype} on another, which ONNX forbids")
    shape = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    return (SequenceSpec if isinstance(first, SequenceSpec) else TensorSpec)(first.dtype, shape)


def stacked_spec(extra: Value, turns: Dim, changing: Collection[Dim] = ()) -> TensorSpec:
    if extra.known_shape is None:
        return TensorSpec(extra.dtype, None)
    return TensorSpec(extra.dtype, (turns, *(None if size in changing else size for size in extra.known_shape)))
