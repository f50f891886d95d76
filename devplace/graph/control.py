"""If and Loop nodes, built from Python functions."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph.builder import Builder
from devplace.graph.cleanup import disconnect
from devplace.graph.value import Size, Value
from devplace.tensors import Dim, TensorSpec

Shape = tuple[Dim, ...] | None
LoopBody = Callable[[Value, list[Value]], tuple[Value | None, Sequence[Value], Sequence[Value]]]


def branch(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """The results of `then` where the one-element `condition` holds, and else those of `otherwise`."""
    g = condition.g
    if condition.constant is not None:
        return list(then() if condition.constant.item() else otherwise())
    graphs, results = [], []
    for name, build in (("then_branch", then), ("else_branch", otherwise)):
        with g.subgraph(name) as graph:
            results.append([g.output("", value) for value in build()])
        graphs.append(ir.AttrGraph(name, graph))
    specs = [TensorSpec(_same_type(a, b), _common(a.known_shape, b.known_shape)) for a, b in zip(*results, strict=True)]
    merged = g.node("If", [condition], graphs, specs) if specs else []
    for value, *paths in zip(merged, *results, strict=True):
        value.usual_rank = max(len(path.known_shape or ()) or path.usual_rank for path in paths)
    return merged


def loop(
    g: Builder, body: LoopBody, initial: Sequence[Value], *, count: Size | None = None, condition: Value | None = None
) -> list[Value]:
    """Run `body` at most `count` times, while the condition holds: the final states, then the stacked extras.

    `body(index, states)` gives (whether to go on, or None; the new states; the extras of this turn). It is called
    again, with looser shapes, if a state turns out to change its shape. After no turn at all, ONNX Runtime gives an
    extra the size 0 wherever its size is not a constant.
    """
    shapes: list[Shape] = [value.known_shape for value in initial]
    trips = None if count is None else g.scalar(count)
    while True:
        with g.subgraph("body") as graph:
            index, running = g.input("index", np.int64, ()), g.input("running", np.bool_, ())
            states = [g.input("state", value.dtype, shape) for value, shape in zip(initial, shapes, strict=True)]
            proceed, updated, extras = body(index, list(states))
            g.output("", running if proceed is None else proceed.reshape([]))
            for value in (*updated, *extras):
                g.output("", value)
        looser = [_common(shape, new.known_shape) for shape, new in zip(shapes, updated, strict=True)]
        if looser == shapes:
            break
        shapes = looser
        for node in graph:
            disconnect(node)
    # A size that changes from turn to turn means nothing outside the loop.
    outer = {size for shape in shapes for size in shape or ()}
    own = {size: None for state in states for size in state.known_shape or () if size not in outer}
    specs = [TensorSpec(_same_type(a, b), shape) for a, b, shape in zip(initial, updated, shapes, strict=True)]
    turns = (
        trips.elements[0] if trips is not None and trips.elements and proceed is None and condition is None else None
    )
    for extra in extras:
        stacked = (turns, *(own.get(size, size) for size in extra.known_shape or ()))
        specs.append(TensorSpec(extra.dtype, None if extra.known_shape is None else stacked))
    start = g.constant(True) if condition is None else condition.reshape([])
    return g.node("Loop", [trips, start, *initial], [ir.AttrGraph("body", graph)], specs) if specs else []


def _common(first: Shape, second: Shape) -> Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _same_type(first: Value, second: Value) -> np.dtype[np.generic]:
    if first.dtype != second.dtype:
        raise GraphError(f"a value is {first.dtype} on one path and {second.dtype} on another, which ONNX forbids")
    return first.dtype
