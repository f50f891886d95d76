"""Dropout whose masks the graph computes from the seed, the step and each value's place in the whole batch.

So a sample's mask does not depend on the rank that takes it or on how far it is padded, and there is no state to save.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.devices import Generator
from devplace.errors import TrainingError
from devplace.graph import Builder, Size, Value
from devplace.graph.cleanup import subgraphs
from devplace.graph.nodes import describe, lineage
from devplace.training.passes.batch import BATCH
from devplace.training.passes.nesting import carry, inner_nodes
from devplace.training.passes.shapes import declared_count, sample_count

PLACE = "training/place"
"""The input that holds the step, and how many of its samples come before this batch."""

_ONNX_RATIO = 0.5
_PRIME = 2**31 - 1
_TURNS = 1_000_003


class Dropout(NamedTuple):
    output: str
    ratio: float
    batch_axis: int | None
    """None if the value does not depend on the samples."""


def find_dropouts(g: Builder, outputs: Sequence[str]) -> list[Dropout]:
    """Those of these Dropout nodes that drop anything, in a graph whose batch is dynamic unless it must be fixed."""
    found, batch = [], declared_count(g)
    for name in outputs:
        node = _node_of(g[name])
        given = node.inputs[1] if len(node.inputs) > 1 else None
        ratio = _ONNX_RATIO if given is None else g.wrap(given).constant
        if ratio is None or not 0 <= ratio < 1:
            raise TrainingError(
                f"cannot train {describe(node)}: it needs a constant ratio below 1. Turn it off with `freeze=`."
            )
        shape = g[name].known_shape or (BATCH,) * (g[name].known_shape is None)
        # The batch may share its axis, as with attention heads.
        shared = [
            at
            for at, size in enumerate(shape)
            if isinstance(size, str) or (isinstance(batch, int) and size % batch == 0)
        ]
        axis = shape.index(batch) if batch in shape else next(iter(shared), None)
        found += [Dropout(name, float(ratio), axis)] if ratio > 0 else []
    return found


def apply_dropouts(g: Builder, dropouts: Sequence[Dropout], generator: Generator) -> None:
    """Replace these Dropout nodes by products with masks."""
    if not dropouts:
        return
    samples, place = sample_count(g), g.input(PLACE, np.int64, [2])
    first, chosen = place.gather(1), {each.output: (index, each) for index, each in enumerate(dropouts)}

    def apply_in(graph: ir.Graph, draw: Value) -> None:
        """`draw` is the step, mixed with the turn of each loop around `graph`."""
        for node in list(graph):
            if node.outputs[0].name in chosen:
                index, dropout = chosen[node.outputs[0].name or ""]
                assert node.inputs[0] is not None
                x = g.wrap(node.inputs[0])
                with g.annotated(lineage(node)):
                    kept = _mask(x, dropout, samples, draw, first, generator.derive("dropout", index).numpy())
                    dropped = x * (kept.cast(x.dtype) * (1 / (1 - dropout.ratio)))
                for old, new in zip(node.outputs, (dropped, kept), strict=False):
                    old.replace_all_uses_with(new.ir, replace_graph_outputs=True)
            elif any(inner.outputs[0].name in chosen for inner in inner_nodes(node)):
                apply_inside(node, draw)

    def apply_inside(node: ir.Node, draw: Value) -> None:
        def in_turn(body: ir.Graph, turn: Value) -> Value:
            apply_in(body, (draw * _TURNS + turn) % _PRIME)
            return turn + 1

        if node.op_type == "Scan":  # It does not count its turns itself.
            carry(g, node, g.constant(0, np.int64), in_turn)
            return
        for body in subgraphs(node):
            with g.inside(body):
                if node.op_type == "Loop":
                    in_turn(body, g.scalar(g.wrap(body.inputs[0])))
                else:
                    apply_in(body, draw)

    apply_in(g.model.graph, place.gather(0))
    g.model.graph.sort()


def _mask(x: Value, dropout: Dropout, samples: Size, step: Value, first: Value, random: np.random.Generator) -> Value:
    """The product of a random word for each row and one for each column, which wraps round, is a random word."""
    g, flat = x.g, x.reshape([samples, -1]) if x.known_shape is None else x
    keys = []
    for axis, size in enumerate(flat.dims or [1]):
        positions = g.range(size)
        if axis == dropout.batch_axis:
            positions = positions + first * g.scalar(size // samples)
        keys.append((positions * _factor(random)).with_rank(flat.rank - axis))
    rows, columns = (_scrambled(sum(part, step * _factor(random)), random) for part in (keys[:-1], keys[-1:]))
    words = (rows * 2 - _PRIME).cast(np.int32) * (columns * 2 - _PRIME).cast(np.int32)
    return (words >= min(round(dropout.ratio * 2**32) - 2**31, _PRIME)).reshape_like(x)


def _scrambled(key: Value, random: np.random.Generator) -> Value:
    """Numbers below the prime that show nothing of the key's regular steps."""
    for _ in range(2):
        key = (key + _factor(random)) % _PRIME
        key = key * key
    return key % _PRIME


def _factor(random: np.random.Generator) -> int:
    return int(random.integers(_PRIME // 8, _PRIME))


def _node_of(value: Value) -> ir.Node:
    node = value.ir.producer()
    assert node is not None
    return node
