"""Building the nodes of a subgraph or a function again, on other values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from devplace.graph.value import Value
from devplace.tensors import Dim

if TYPE_CHECKING:
    from devplace.graph.builder import Builder


class Replay:
    """Copies of a graph's nodes, in the builder's current graph. None is folded, or shared with an earlier node."""

    def __init__(
        self,
        g: Builder,
        graph: ir.Graph,
        inputs: Sequence[Value | None],
        arguments: Mapping[str, ir.Attr] | None = None,
        keeps_size: Callable[[Dim], bool] | None = None,
    ) -> None:
        """`arguments` are the attributes that a function's nodes refer to.

        `keeps_size` tells which sizes, of those that the builder knows in `graph`, also hold for the copies.
        """
        self._g, self._arguments = g, arguments or {}
        self._copies: dict[ir.Value | None, ir.Value | None] = dict.fromkeys(graph.inputs)
        self._copies.update((old, new.ir) for old, new in zip(graph.inputs, inputs, strict=False) if new is not None)
        self._copy_initializers(graph)
        for node in graph:
            self._copies.update(zip(node.outputs, g.adoption.add(self._copy(node)), strict=True))
            for value in node.outputs if keeps_size else ():
                if keeps_size and value.name and value.type and (shape := g.wrap(value).known_shape) is not None:
                    g.refine(self[value], [size if keeps_size(size) else None for size in shape])
        self._outputs = list(graph.outputs)

    def __getitem__(self, value: ir.Value) -> Value:
        """The copy of a value, or the value itself if it belongs to an outer graph."""
        return self._g.wrap(self._copies.get(value) or value)

    def node(self, original: ir.Node) -> ir.Node:
        copy = self[original.outputs[0]].ir.producer()
        assert copy is not None
        return copy

    @property
    def outputs(self) -> list[Value]:
        return [self[value] for value in self._outputs]

    def _copy(self, node: ir.Node) -> ir.Node:
        attributes = list(filter(None, map(self._copy_attribute, node.attributes.values())))
        outputs = [_blank(value) for value in node.outputs]
        inputs = [self._copies.get(value, value) for value in node.inputs]
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)
        copy.metadata_props.update(node.metadata_props)
        copy.meta.update(node.meta)
        self._g.insert(copy)
        self._copies.update(zip(node.outputs, outputs, strict=True))
        return copy

    def _copy_attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.is_ref():
            given = self._arguments.get(attribute.ref_attr_name or "")
            return None if given is None else ir.Attr(attribute.name, given.type, given.value)
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        graph = attribute.as_graph()
        with self._g.subgraph(graph.name or attribute.name) as copy:
            for value in graph.inputs:
                copy.inputs.append(blank := _blank(value))
                self._g.name(blank, "state")
                self._copies[value] = blank
            self._copy_initializers(graph)
            for node in graph:
                self._copy(node)
            for value in graph.outputs:
                result = self._copies.get(value) or value
                if result.producer() is None:
                    self._g.insert(identity := ir.Node("", "Identity", [result], outputs=[_blank(value)]))
                    result = identity.outputs[0]
                copy.outputs.append(result)
        return ir.AttrGraph(attribute.name, copy)

    def _copy_initializers(self, graph: ir.Graph) -> None:
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            self._copies[value] = self._g.constant(value.const_value.numpy(), name=name).ir


def _blank(value: ir.Value) -> ir.Value:
    shape = None if value.shape is None else value.shape.copy()
    return ir.Value(name=None if value.name else "", type=value.type, shape=shape)
