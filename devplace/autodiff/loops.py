"""The gradient of Loop: a second Loop, which takes the turns in reverse order.

The forward loop keeps the states and the matrix products of each turn, and the rest is computed again. A weight's
gradient is one product over all turns, and that of a sequence that is read row by row is stacked, not summed.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from devplace.autodiff.branches import nodes_before, refuse_new_draws
from devplace.autodiff.reach import between
from devplace.autodiff.rules.common import rule
from devplace.autodiff.rules.indexing import undo_gather
from devplace.autodiff.rules.sequences import zero_gradient
from devplace.autodiff.walk import Totals, backpropagate
from devplace.errors import GraphError
from devplace.graph import Size, Value, loop
from devplace.graph.control import exact_spec, stacked_spec
from devplace.graph.copying import Replay
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.nodes import is_random, operator_of, values_read
from devplace.tensors import Dim, TensorSpec

_KEPT = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


@rule("Loop")
def repeated(step: Step, *inputs: Value | None, body: ir.Graph) -> Gradients:
    return _Reversal(step, _Forward(step, body)).gradients()


class _Forward:
    """The forward loop, which gets one more output for each value that is needed on the way back."""

    def __init__(self, step: Step, body: ir.Graph) -> None:
        self.g, self.node, self.body = step.g, step.node, body
        self.index, self.running, *self.states = map(self.g.wrap, body.inputs)
        self.initial = [self.g.wrap(value) for value in self.node.inputs[2:] if value is not None]
        self._settled = self.g.adoption.sizes_around(self.node)
        self._stacks: dict[Value, Value] = {}
        turns = self.g.adoption.turns(self.node, body)
        self._turns: int | str = self.g.symbols.fresh() if turns is None else turns
        self.turns: Size = self._turns if isinstance(self._turns, int) else self.stacked(self.index).dim(0)

    def is_lasting(self, size: Dim) -> bool:
        return self.g.symbols.follows_from(size, self._settled)

    def can_stack(self, value: ir.Value | None) -> bool:
        shape = None if value is None or value.type is None else self.g.wrap(value).known_shape
        return shape is not None and all(map(self.is_lasting, shape))

    def stacked(self, value: Value) -> Value:
        if value not in self._stacks:
            with self.g.inside(self.body):
                self.g.output("", value)
            self.node.resize_outputs(len(self.body.outputs) - 1)
            for output in self.node.outputs:
                self.g.name(output, output.name or f"{self.node.name}/kept")
            self._stacks[value] = self.g.declare(self.node.outputs[-1], stacked_spec(value, self._turns))
        return self._stacks[value]

    def replay(self, index: Value, states: list[Value]) -> Replay:
        running = self.g.constant(np.ones((1,) * self.running.rank, np.bool_))
        inputs = [index.with_rank(self.index.rank), running, *states]
        return Replay(self.g, self.body, inputs, keeps_size=self.is_lasting)

    def history(self, position: int) -> Value:
        """A sequence of what a state was before each turn. Its shape changes, so the whole loop runs once more."""

        def turn(index: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
            *states, so_far = carried
            updated = self.replay(index, states).outputs[1 : 1 + len(states)]
            return None, [*updated, self.g.op("SequenceInsert", so_far, states[position])], []

        empty = self.g.op("SequenceEmpty", dtype=self.states[position].dtype)
        return loop(self.g, turn, [*self.initial, empty], count=self.turns)[-1]


@dataclass(frozen=True)
class _Deferred:
    """A node that reads an outer value, whose gradient is found after the loop, for all turns at once."""

    node: ir.Node
    position: int
    finish: Callable[[Value], Value]
    """Takes the gradients of the node's output, stacked in the order of the turns."""


class _Reversal:
    def __init__(self, step: Step, forward: _Forward) -> None:
        self._step, self._g, self._forward = step, step.g, forward
        node, body = step.node, forward.body
        self._read = values_read(node)
        variables = [value for value, needed in zip(self._read, step.needed, strict=True) if needed and value]
        results = [y for y, dy in zip(node.outputs, step.gradients, strict=False) if dy is not None]
        self._varying = between(variables, results, leaves=set(filter(None, self._read)))
        self._outer = [
            self._g.wrap(value)
            for value, needed in list(zip(self._read, step.needed, strict=True))[len(node.inputs) :]
            if needed and value
        ]
        on_path = [inner for inner in body if not self._varying.isdisjoint(inner.outputs)]
        self._deferred = [found for inner in on_path if (found := self._deferral(inner))]
        late = {(each.node, each.position) for each in self._deferred}
        read_in_turns = {v for inner in on_path for at, v in enumerate(values_read(inner)) if (inner, at) not in late}
        self._summed = [value for value in self._outer if value.ir in read_in_turns or value.ir in body.outputs]
        live = [position for position, state in enumerate(forward.states) if state.ir in self._varying]
        self._appended = {position: item for position in live if (item := self._only_appended(position)) is not None}
        self._carried = [position for position in live if position not in self._appended]
        self._histories = {
            state: forward.history(position)
            for position, state in enumerate(forward.states)
            if state.items is None and not forward.can_stack(state.ir)
        }
        self._stack_of: dict[ir.Node, int] = {}

    def gradients(self) -> Gradients:
        forward, node = self._forward, self._step.node
        start = [self._of_output(position) for position in self._carried] + list(map(zero_gradient, self._summed))
        self._of_lists = {position: self._of_output(position) for position in self._appended}
        results = loop(self._g, self._turn, start, count=forward.turns)
        of_states = dict(zip(self._carried, results, strict=False))
        for position in self._appended:
            of_states[position] = self._of_lists[position].slice(0, 0, self._offset(position, 0))
        terms = {value.ir: [total] for value, total in zip(self._summed, results[len(self._carried) :], strict=False)}
        for each in self._deferred:
            if each.node in self._stack_of and (source := each.node.inputs[each.position]) is not None:
                stack = results[len(start) + self._stack_of[each.node]].slice(0, -1, None, -1)
                terms.setdefault(source, []).append(each.finish(stack))
        sums = {value: functools.reduce(operator.add, parts) for value, parts in terms.items()}
        of_outer = [None if value is None else sums.get(value) for value in self._read[len(node.inputs) :]]
        return [None, None, *map(of_states.get, range(len(forward.states))), *of_outer]

    def _turn(self, count: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        g, forward = self._g, self._forward
        index = g.scalar(forward.turns - 1) - count
        # Stand-ins, until it is known which states the gradients read.
        states = [
            g.node("Identity", [start], [], [exact_spec(state)])[0]
            for start, state in zip(forward.initial, forward.states, strict=True)
        ]
        replay = forward.replay(index, states)
        totals = backpropagate(
            g,
            self._seeds(replay, index, carried),
            [*(states[position] for position in self._carried), *self._outer],
            leaves={*(state.ir for state in states), *filter(None, self._read)},
            deferred={(replay.node(each.node), each.position) for each in self._deferred},
        )
        updated = [totals[x.ir] if x.ir in totals else zero_gradient(x) for x in (states[at] for at in self._carried)]
        for value, total in zip(self._summed, carried[len(updated) :], strict=True):
            updated.append(total + totals[value.ir] if value.ir in totals else total)
        extras = self._extras(replay, totals)
        self._read_what_is_kept(replay, index, [*updated, *extras])
        return None, updated, extras

    def _seeds(self, replay: Replay, index: Value, carried: list[Value]) -> Iterator[tuple[Value, Value]]:
        outputs, first_extra = self._forward.body.outputs[1:], len(self._forward.states)
        for position, gradient in zip(self._carried, carried, strict=False):
            yield replay[outputs[position]], self._g.copy(gradient)
        for position, item in self._appended.items():
            start, stop = (self._offset(position, turn) for turn in (index, index + 1))
            yield replay[item.ir], self._of_lists[position].slice(0, start, stop).reshape_like(replay[item.ir])
        for output, stack in list(zip(outputs, self._step.gradients, strict=False))[first_extra:]:
            if stack is not None:
                yield replay[output], stack.gather(index)

    def _extras(self, replay: Replay, totals: Totals) -> list[Value]:
        extras: dict[Value, int] = {}
        for each in self._deferred:
            if (gradient := totals.get(replay[each.node.outputs[0]].ir)) is not None:
                self._stack_of[each.node] = extras.setdefault(gradient, len(extras))
        return list(extras)

    def _read_what_is_kept(self, replay: Replay, index: Value, results: list[Value]) -> None:
        g, forward = self._g, self._forward
        costly = [node for node in forward.body if operator_of(node) in _KEPT or is_random(node.op_type)]
        products = [g.wrap(value) for node in costly for value in node.outputs if forward.can_stack(value)]
        originals = {replay[value.ir].ir: value for value in (*forward.states, *products)}
        nodes = nodes_before(results, g.graph, originals)
        refuse_new_draws(g, nodes)
        for copy in dict.fromkeys(value for node in nodes for value in values_read(node)):
            if copy is None or (original := originals.get(copy)) is None or (maker := copy.producer()) is None:
                continue
            with g.before(maker):
                if forward.can_stack(original.ir):
                    kept = forward.stacked(original).gather(index)
                elif original in self._histories:
                    refuse_new_draws(g, forward.body)
                    kept = g.op("SequenceAt", self._histories[original], index)
                else:
                    raise GraphError(f"its body both reads and changes the sequence {original.ir.name!r}. Use a tensor")
            copy.replace_all_uses_with(kept.ir)

    def _of_output(self, position: int) -> Value:
        gradient = self._step.gradients[position]
        return zero_gradient(self._g.wrap(self._step.node.outputs[position])) if gradient is None else gradient

    def _only_appended(self, position: int) -> Value | None:
        """The tensor that each turn appends to a sequence, if nothing else is done with that."""
        state, updated = self._forward.states[position].ir, self._forward.body.outputs[1 + position]
        node = updated.producer()
        if node is None or node.op_type != "SequenceInsert" or list(state.consumers()) != [node] or updated.uses():
            return None
        item, *place = node.inputs[1:]
        return self._g.wrap(item) if item and not any(place) and self._forward.can_stack(item) else None

    def _offset(self, position: int, turn: Size) -> Size:
        """Where the item of this turn starts in the gradient of the finished sequence."""
        item = self._appended[position]
        sizes: list[Any] = [size if isinstance(size, int) else self._g.size_from_inputs(size) for size in item.shape]
        size = self._forward.stacked(item).size(1) if any(size is None for size in sizes) else math.prod(sizes)
        return self._of_lists[position].dim(0) - (self._forward.turns - turn) * size

    def _deferral(self, node: ir.Node) -> _Deferred | None:
        g, forward, op_type = self._g, self._forward, operator_of(node)
        position = 1 if op_type in ("Gemm", "MatMul") else 0
        if op_type not in ("Gather", "Gemm", "MatMul", "Slice") or not forward.can_stack(node.outputs[0]):
            return None
        source, partner = (g.wrap(value) for value in (node.inputs[position], node.inputs[1 - position]) if value)
        if source not in self._outer or source.known_shape is None or not forward.can_stack(partner.ir):
            return None
        is_of_this_turn = partner.elements is not None and partner.elements == forward.index.elements
        finish: Callable[[Value], Value] | None = None
        if op_type == "Gather":
            axis = source.axis(node.attributes.get_int("axis", 0))
            finish = functools.partial(self._of_rows if is_of_this_turn else self._of_table, source, axis, partner)
        elif op_type == "Slice" and is_of_this_turn and len(node.inputs) == 4 and node.inputs[3]:
            axes = g.wrap(node.inputs[3]).constant
            if axes is not None and g.wrap(node.outputs[0]).shape[axes.item()] == 1:
                finish = functools.partial(self._of_rows, source, source.axis(axes.item()), partner)
        elif position and source.rank == 2 and partner.rank > 1 and not node.attributes.get_int("transA", 0):
            finish = functools.partial(self._of_weight, node, source, partner)
        return None if finish is None else _Deferred(node, position, finish)

    def _of_rows(self, source: Value, axis: int, index: Value, stack: Value) -> Value:
        turns, dims = self._forward.turns, source.dims
        rows = _reshaped(stack, [turns, *dims[:axis], *dims[axis + 1 :]]).move_axis(0, axis)
        if rows.shape[axis] == source.shape[axis]:
            return rows
        return self._g.op("Pad", rows, self._g.sizes([0, dims[axis] - turns]), None, [axis])

    def _of_table(self, source: Value, axis: int, indices: Value, stack: Value) -> Value:
        places, dims = self._forward.stacked(indices).ravel(), source.dims
        rows = _reshaped(stack.move_axis(0, axis), [*dims[:axis], places.dim(0), *dims[axis + 1 :]])
        return undo_gather(rows, places, axis, dims[axis])

    def _of_weight(self, node: ir.Node, weight: Value, x: Value, stack: Value) -> Value:
        is_transposed = node.attributes.get_int("transB", 0)
        sides = (stack, self._forward.stacked(x)) if is_transposed else (self._forward.stacked(x), stack)
        left, right = (_reshaped(side, [side.size(0, -1), size]) for side, size in zip(sides, weight.dims, strict=True))
        return self._g.op("Gemm", left, right, transA=1, alpha=node.attributes.get_float("alpha", 1.0))


def _reshaped(stack: Value, dims: list[Size]) -> Value:
    """After no turn at all, ONNX Runtime gives a stack the size 0 wherever its size is not a constant."""
    g, target = stack.g, stack.g.sizes(dims)
    spec = TensorSpec(stack.dtype, target.elements or (None,) * len(dims))
    return g.node("Reshape", [stack, target], [ir.AttrInt64("allowzero", 1)], [spec])[0]
