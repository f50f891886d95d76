"""Sequences of tensors. The gradient of a sequence is one vector: those of its items, flattened and joined."""

from collections.abc import Callable

import numpy as np

from devplace.autodiff.rules.common import filled_like, rule
from devplace.autodiff.rules.indexing import undo_rearranging
from devplace.graph import Value, loop
from devplace.graph.derivatives import Gradients, Step


def zero_gradient(x: Value) -> Value:
    if x.items is not None:
        return x.g.full([_sizes(x).sum()], 0, x.dtype)
    return filled_like(x, 0)


@rule("SequenceConstruct")
def construct(step: Step, *items: Value) -> Gradients:
    g = step.g
    parts = g.ops("Split", step.dy, g.sizes([g.op("Size", item) for item in items]), outputs=len(items))
    return [part.reshape_like(item) for part, item in zip(parts, items, strict=True)]


@rule("SequenceInsert")
def insert(step: Step, sequence: Value, item: Value, position: Value | None = None) -> Gradients:
    g, dy, size = step.g, step.dy, step.g.op("Size", item)
    start = g.op("Size", dy) - size if position is None else _sizes(sequence).slice(0, 0, position).sum()
    rest = [dy.slice(0, 0, start), *([] if position is None else [dy.slice(0, start + size)])]
    return [g.concat(rest), dy.slice(0, start, start + size).reshape_like(item)]


@rule("SequenceAt")
def item_at(step: Step, sequence: Value, position: Value) -> Gradients:
    g, sizes = step.g, _sizes(sequence)
    before = sizes.slice(0, 0, position).sum()
    return [g.op("Pad", step.dy.ravel(), g.sizes([before, sizes.sum() - before - g.op("Size", step.dy)]))]


@rule("SequenceErase")
def erase(step: Step, sequence: Value, position: Value | None = None) -> Gradients:
    g, sizes, index = step.g, _sizes(sequence), -1 if position is None else position
    start, gap = sizes.slice(0, 0, index).sum(), g.full([sizes.gather(index)], 0, sequence.dtype)
    return [g.concat([step.dy.slice(0, 0, start), gap, step.dy.slice(0, start)])]


@rule("SplitToSequence")
def split(step: Step, x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Gradients:
    if x.axis(axis) == 0:
        return [step.dy.reshape_like(x)]
    return [undo_rearranging(step.dy, x, lambda places: _joined(x.g.op("SplitToSequence", places, lengths, axis=axis)))]


@rule("ConcatFromSequence")
def concat(step: Step, sequence: Value, *, axis: int, new_axis: int = 0) -> Gradients:
    if axis == 0 or new_axis:
        return [(step.dy.move_axis(axis, 0) if axis else step.dy).ravel()]
    lengths = _of_each(sequence, lambda item: step.g.op("Shape", item).gather(axis))
    return [_joined(step.g.op("SplitToSequence", step.dy, lengths, axis=axis))]


def _sizes(sequence: Value) -> Value:
    return _of_each(sequence, lambda item: item.g.op("Size", item))


def _of_each(sequence: Value, number: Callable[[Value], Value]) -> Value:
    g = sequence.g

    def turn(index: Value, states: list[Value]) -> tuple[None, list[Value], list[Value]]:
        return None, [], [number(g.op("SequenceAt", sequence, index))]

    return loop(g, turn, [], count=g.op("SequenceLength", sequence))[0]


def _joined(sequence: Value) -> Value:
    g = sequence.g

    def turn(index: Value, states: list[Value]) -> tuple[None, list[Value], list[Value]]:
        return None, [g.op("SequenceInsert", states[0], g.op("SequenceAt", sequence, index).ravel())], []

    # ONNX Runtime cannot join a sequence that has no item.
    start = g.op("SequenceConstruct", g.constant(np.empty(0, sequence.dtype)))
    [vectors] = loop(g, turn, [start], count=g.op("SequenceLength", sequence))
    return g.refine(g.op("ConcatFromSequence", vectors, axis=0), [None])
