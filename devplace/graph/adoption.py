"""Learning the types and shapes of a graph that was built elsewhere, and inlining some of its nodes on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph import inference, metadata, operands
from devplace.graph.cleanup import disconnect, subgraphs
from devplace.graph.control import common_spec, exact_spec, stacked_spec
from devplace.graph.derivatives import attached_rule
from devplace.graph.nodes import attributes_of, describe, operator_of, values_read
from devplace.graph.symbols import UNNAMED
from devplace.graph.value import SequenceSpec, Value
from devplace.tensors import Dim, TensorSpec

if TYPE_CHECKING:
    from devplace.graph.builder import Builder

_LARGEST_FOLDED_CAST = 1024


class Adoption:
    """Tells a builder about existing nodes. Where inference fails, the types that the file declares stand."""

    def __init__(
        self, g: Builder, inline: Callable[[ir.Node], bool] | None = None, input_sizes: Collection[Dim] = ()
    ) -> None:
        self._g, self._inline, self._input_sizes = g, inline, input_sizes
        self._meanings: dict[Dim, Dim] = {}
        """What the file's own names for sizes were found to stand for."""

    def add_graph(self, graph: ir.Graph) -> None:
        for node in list(graph):
            self.add(node)

    def add(self, node: ir.Node) -> list[ir.Value]:
        """The node's outputs, or those that took their place."""
        if self._inline is not None and self._inline(node) and (outputs := self._replace(node)) is not None:
            return outputs
        try:
            {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(operator_of(node), self._plain)(node)
        except GraphError:
            self._by_other_means(node)
        return list(node.outputs)

    def sizes_around(self, node: ir.Node) -> set[Dim]:
        """The sizes that are settled before the node runs."""
        sizes = set(self._input_sizes)
        for value in filter(None, values_read(node)):
            with contextlib.suppress(GraphError):
                known = self._g.wrap(value)
                sizes.update(exact_spec(known).shape or (), known.elements or ())
        return {factor for size in sizes if isinstance(size, str) for factor in self._g.symbols.factors(size)}

    def _plain(self, node: ir.Node) -> None:
        g = self._g
        if operator_of(node) != node.op_type or any(subgraphs(node)):
            raise GraphError("ONNX cannot infer it")
        if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            g.declare(node.outputs[0], TensorSpec.of(array := tensor.numpy()), array)
            return
        values = [None if value is None else g.wrap(value) for value in node.inputs]
        settings, attributes = attributes_of(node), list(node.attributes.values())
        specs = inference.infer(node.op_type, values, attributes, len(node.outputs), g.model.opset_imports[""])
        is_copy_of_weight = node.op_type == "Cast" and (specs[0].nbytes or 0) > _LARGEST_FOLDED_CAST
        folded, elements = (None, None) if is_copy_of_weight else g.evaluate(node.op_type, values, settings, specs)
        with self._declaring(node):
            results = [g.declare(output, spec, folded) for output, spec in zip(node.outputs, specs, strict=True)]
            if folded is None:
                g.learn(results, node.op_type, values, settings, elements)

    def _if(self, node: ir.Node) -> None:
        branches = [node.attributes[name].as_graph() for name in ("else_branch", "then_branch")]
        for graph in branches:
            # A size's name may mean one thing in each branch.
            meanings = dict(self._meanings)
            self._add_subgraph(graph, [])
            self._meanings = meanings
        if (condition := self._wrapped(node.inputs)[0].constant) is not None:
            branches = [branches[bool(condition.item())]] * 2
        pairs = list(zip(*(self._wrapped(graph.outputs) for graph in branches), strict=True))
        specs = [common_spec(exact_spec(a), exact_spec(b)) for a, b in pairs]
        declared = [output.shape for output in node.outputs]
        self._declare_all(node, specs)
        for output, spec, shape, both in zip(node.outputs, specs, declared, pairs, strict=True):
            # A file must declare a rank for its outputs, even where each branch gives another.
            if spec.shape is None and all(value.known_shape is not None for value in both):
                self._g.declare(output, spec)
                output.shape = shape

    def _loop(self, node: ir.Node) -> None:
        [body] = subgraphs(node)
        g, settled = self._g, self.sizes_around(node)
        counters = [
            TensorSpec(np.dtype(dtype), _declared_shape(value) or ())
            for dtype, value in zip((np.int64, np.bool_), body.inputs, strict=False)
        ]
        states = [exact_spec(value) for value in self._wrapped(node.inputs[2:])]
        # The shapes of the first turn may not last, so they are loosened until a turn leaves them as they are.
        while True:
            with self._on_trial(body):
                self._add_subgraph(body, [*counters, *states], counts_turns=True)
                looser = [self._after_turn(*pair) for pair in zip(states, body.outputs[1:], strict=False)]
            if looser == states:
                break
            states = looser
        self._add_subgraph(body, [*counters, *states], counts_turns=True)

        def lasting(spec: TensorSpec) -> TensorSpec:
            sizes = (size if g.symbols.follows_from(size, settled) else None for size in spec.shape or ())
            return type(spec)(spec.dtype, None if spec.shape is None else tuple(sizes))

        for position, (start, state) in enumerate(zip(node.inputs[2:], body.inputs[2:], strict=True)):
            if (item := _appended_to_empty(start, state, body.outputs[1 + position])) is not None:
                states[position] = SequenceSpec(*exact_spec(g.wrap(item)))
        extras = [
            stacked_spec(extra, self.turns(node, body)) for extra in self._wrapped(body.outputs[1 + len(states) :])
        ]
        self._declare_all(node, [lasting(spec) for spec in (*states, *extras)])

    def _after_turn(self, state: TensorSpec, output: ir.Value) -> TensorSpec:
        try:
            return common_spec(state, exact_spec(self._g.wrap(output)))
        except GraphError:
            return type(state)(state.dtype, None)

    def turns(self, node: ir.Node, body: ir.Graph) -> Dim:
        """Known where nothing can end the loop early."""
        count, start = (None if value is None else self._g.wrap(value) for value in node.inputs[:2])
        proceed = body.outputs[0]
        while (producer := proceed.producer()) is not None and producer.op_type == "Identity" and producer.inputs[0]:
            proceed = producer.inputs[0]
        is_true = (start is None or start.constant) and (proceed is body.inputs[1] or self._g.wrap(proceed).constant)
        turns = count.elements[0] if count is not None and count.elements and is_true else None
        return max(turns, 0) if isinstance(turns, int) else turns

    def _scan(self, node: ir.Node) -> None:
        if attached_rule(node) is not None:
            return  # We built it with its shapes, and nothing will look into its body.
        [body] = subgraphs(node)
        settings, inputs = attributes_of(node), self._wrapped(node.inputs)
        first = len(inputs) - settings["num_scan_inputs"]
        specs, turns = [exact_spec(state) for state in inputs[:first]], None
        for x, axis in zip(inputs[first:], settings.get("scan_input_axes") or [0] * len(inputs), strict=False):
            shape = list(x.shape)
            turns = shape.pop(axis)
            specs.append(TensorSpec(x.dtype, tuple(shape)))
        self._add_subgraph(body, specs)
        extras = self._wrapped(body.outputs[first:])
        del specs[first:]
        for extra, axis in zip(extras, settings.get("scan_output_axes") or [0] * len(extras), strict=True):
            sizes: list[Dim] = list(extra.shape)
            sizes.insert(axis % (extra.rank + 1), turns)
            specs.append(TensorSpec(extra.dtype, tuple(sizes)))
        self._declare_all(node, specs)

    def _add_subgraph(self, graph: ir.Graph, specs: Sequence[TensorSpec], *, counts_turns: bool = False) -> None:
        g = self._g
        for value, spec in zip(graph.inputs, specs, strict=False):
            if spec.shape is not None or isinstance(spec, SequenceSpec) or value.shape is None:
                g.declare(value, spec)
            else:
                g.declare(value, TensorSpec(spec.dtype, (None,) * value.shape.rank()))
        if counts_turns:
            g.wrap(graph.inputs[0]).elements = (g.symbols.fresh(),)
        with g.inside(graph):
            self.add_graph(graph)

    def _by_other_means(self, node: ir.Node) -> None:
        """From the operator's definition, or else from the file and from the nodes that read its outputs."""
        if self._inline is not None:
            for graph in subgraphs(node):
                self._add_subgraph(graph, [])
        with contextlib.suppress(GraphError), self._g.subgraph("scratch") as scratch:
            try:
                results = None if any(subgraphs(node)) else define(self._g, node)
            finally:
                for built in scratch:
                    disconnect(built)
            self._declare_all(node, [None if result is None else exact_spec(result) for result in results or ()])
        for output in node.outputs:
            if output.type is None and (dtype := _dtype_that_is_read(output, self._g.model.opset_imports[""])):
                output.dtype = dtype

    def _replace(self, node: ir.Node) -> list[ir.Value] | None:
        g, notes = self._g, dict(node.metadata_props)
        if metadata.SOURCE_TYPE not in notes:
            notes |= {metadata.SOURCE_TYPE: node.op_type, metadata.SOURCE_NAME: node.name or node.outputs[0].name or ""}
        outputs = list(node.outputs)
        with g.before(node), g.annotated(notes):
            try:
                if (results := define(g, node)) is None:
                    return None
                for position, old in enumerate(node.outputs):
                    if (result := results[position] if position < len(results) else None) is not None and old.name:
                        declared = _declared_shape(old)
                        self._reconcile(new := g.substitute(old, result), declared, ())
                        outputs[position] = new.ir
                    elif old.uses() or old.is_graph_output():
                        raise GraphError(f"its output {old.name!r} is not covered")
            except GraphError as error:
                reason = str(error).rstrip(".")
                raise GraphError(f"cannot write {describe(node)} in the operators that train: {reason}.") from None
        disconnect(node)
        assert node.graph is not None
        node.graph.remove(node)
        return outputs

    def _declare_all(self, node: ir.Node, specs: Sequence[TensorSpec | None]) -> None:
        with self._declaring(node):
            for output, spec in zip(node.outputs, specs, strict=False):
                if spec is not None:
                    self._g.declare(output, spec)

    @contextlib.contextmanager
    def _declaring(self, node: ir.Node) -> Iterator[None]:
        """After the block, the shapes that the file declared for the node's outputs fill the gaps."""
        declared = [(output, output.shape) for output in node.outputs if output.shape is not None]
        yield
        for output, shape in declared:
            if output.type is not None and not (self._g.wrap(output).is_static and shape.is_static()):
                self._reconcile(self._g.wrap(output), _sizes(shape), self.sizes_around(node))

    def _reconcile(self, value: Value, declared: Sequence[Dim] | None, settled: Collection[Dim]) -> None:
        if declared is None or value.items is not None or len(value.known_shape or declared) != len(declared):
            return
        symbols, hints = self._g.symbols, []
        for found, name in zip(value.known_shape or [None] * len(declared), declared, strict=False):
            meaning = self._meanings.get(name, name)
            if isinstance(found, int) or (found and all(part in self._input_sizes for part in symbols.factors(found))):
                meaning = None
            elif not (isinstance(meaning, int) or meaning in self._input_sizes):
                meaning = None if found in settled or symbols.is_computed(found) else meaning
            if meaning is None and isinstance(name, str) and name not in self._input_sizes:
                self._meanings.setdefault(name, found)
            hints.append(meaning)
        with contextlib.suppress(GraphError):
            self._g.refine(value, hints)

    @contextlib.contextmanager
    def _on_trial(self, graph: ir.Graph) -> Iterator[None]:
        """Nothing is inlined in the block, and what it learns of the graph is forgotten."""
        graphs = (graph, *graph.subgraphs())
        values = [value for inner in graphs for value in (*inner.inputs, *(v for node in inner for v in node.outputs))]
        types = [(value, value.type, value.shape) for value in values]
        outer = self._inline, dict(self._meanings)
        self._inline = None
        try:
            yield
        finally:
            self._inline, self._meanings = outer
            for value, value_type, shape in types:
                value.type, value.shape = value_type, shape
                self._g.forget(value)

    def _wrapped(self, values: Sequence[ir.Value | None]) -> list[Value]:
        return [self._g.wrap(value) for value in values if value is not None]


def define(g: Builder, node: ir.Node) -> Sequence[Value | None] | None:
    from devplace.graph import definitions  # Most models need none of them.

    return definitions.define(g, node)


def declared_spec(value: ir.Value) -> TensorSpec | None:
    if value.dtype is None:
        return None
    if isinstance(value.type, ir.SequenceType):
        return SequenceSpec(value.dtype.numpy(), None)
    return TensorSpec(value.dtype.numpy(), _declared_shape(value)) if isinstance(value.type, ir.TensorType) else None


def _declared_shape(value: ir.Value) -> tuple[Dim, ...] | None:
    return None if value.shape is None else _sizes(value.shape)


def _sizes(shape: ir.Shape) -> tuple[Dim, ...]:
    dims = (dim if isinstance(dim, int) else dim.value for dim in shape)
    return tuple(None if dim in (-1, "", UNNAMED) else dim for dim in dims)


def _appended_to_empty(start: ir.Value | None, state: ir.Value, updated: ir.Value) -> ir.Value | None:
    """The tensor that each turn adds to a sequence that starts empty."""
    maker, inserter = None if start is None else start.producer(), updated.producer()
    if maker is None or inserter is None or (maker.op_type, inserter.op_type) != ("SequenceEmpty", "SequenceInsert"):
        return None
    return inserter.inputs[1] if inserter.inputs[0] is state else None


def _dtype_that_is_read(value: ir.Value, opset: int) -> ir.DataType | None:
    """The type that a standard operator needs the value to have, given its other operands and its results."""
    pending, seen = [value], {value}
    while pending:
        for node, position in pending.pop().uses():
            if operator_of(node) != node.op_type or not inference.has_schema(node.op_type, opset):
                continue
            schema = inference.schema_of(node.op_type, opset)
            variables = [
                *operands.type_variables(schema.inputs, len(node.inputs)),
                *operands.type_variables(schema.outputs, len(node.outputs)),
            ]
            for other, variable in zip((*node.inputs, *node.outputs), variables, strict=True):
                if other is None or other in seen or variable != variables[position] or any(subgraphs(node)):
                    continue
                if other.dtype is not None:
                    return other.dtype
                seen.add(other)
                pending.append(other)
    return None
