"""The records behind the builder: what is known of each value, what it is called, and where new nodes go."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph import metadata, shapes, sizes
from devplace.graph.adoption import declared_spec
from devplace.graph.control import exact_spec
from devplace.graph.folding import Folder
from devplace.graph.names import Names
from devplace.graph.symbols import UNNAMED, Symbols
from devplace.graph.value import SequenceSpec, Value
from devplace.tensors import Array, Dim, TensorSpec

if TYPE_CHECKING:
    from devplace.graph.builder import Builder

_data_type = functools.cache(ir.DataType.from_numpy)


class Ledger:
    """The part of `Builder` that transformations of whole graphs use."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.symbols = model, Symbols()
        self._graph = model.graph
        self._successor: ir.Node | None = None
        self._values: dict[ir.Value, Value] = {}
        self._value_names: Names[ir.Value] = Names()
        self._node_names: Names[ir.Node] = Names()
        self._labelled: set[ir.Value] = set()
        self._built: ChainMap[Hashable, list[Value]] = ChainMap()
        self._annotations: dict[str, str] = {}
        self._folder = Folder()
        for graph in (model.graph, *model.graph.subgraphs()):
            for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
                self._value_names.holders[value.name or ""] = value
                self._labelled.add(value)
            self._node_names.holders.update((node.name or "", node) for node in graph)

    @property
    def graph(self) -> ir.Graph:
        """Internal to devplace. The graph that new nodes go to."""
        return self._graph

    def wrap(self, value: ir.Value) -> Value:
        """Internal to devplace. What the builder knows of a value of its model."""
        if value not in self._values:
            if (tensor := value.const_value) is not None and not value.is_graph_input():
                # Reading packed weights as an array would unpack them.
                array = None if _is_packed(tensor.dtype) else tensor.numpy()
                self.declare(value, TensorSpec(tensor.dtype.numpy(), tuple(tensor.shape.numpy())), array)
            elif (spec := declared_spec(value)) is not None:
                self.declare(value, spec)
            else:
                raise GraphError(f"the type of {value.name!r} is not known. Run ONNX's shape inference on the model.")
        return self._values[value]

    def __getitem__(self, name: str) -> Value:
        if name not in self._value_names.holders:
            raise GraphError(f"the graph has no value named {name!r}. Check the name.")
        return self.wrap(self._value_names.holders[name])

    def declare(self, value: ir.Value, spec: TensorSpec, constant: Array | None = None) -> Value:
        """Internal to devplace. Record the type of a value, and its content where that is constant."""
        items = spec if isinstance(spec, SequenceSpec) else None
        shape = None if spec.shape is None or items else self._symbolic(spec.shape)
        known = self._values[value] = Value(cast("Builder", self), value, spec.dtype, shape, constant, items=items)
        if constant is not None and constant.dtype.kind == "i" and constant.ndim <= 1 and constant.size <= 64:
            known.elements = tuple(constant.reshape(-1).tolist())
        _write_type(known)
        return known

    def forget(self, value: ir.Value) -> None:
        self._values.pop(value, None)

    def refine(self, value: Value, shape: Sequence[Dim]) -> Value:
        """Record what the caller knows of a shape and inference cannot tell.

        Args:
            value: The value.
            shape: Its sizes. None says nothing of a size.

        Returns:
            The same value.

        Raises:
            GraphError: It is known to have another shape.
        """
        if value.known_shape == shape:
            return value
        known = self._symbolic([None] * len(shape)) if value.known_shape is None else value.known_shape
        clashes = (isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(known, shape, strict=False))
        if len(known) != len(shape) or any(clashes):
            raise GraphError(f"{value.spec} does not have the shape {list(shape)} that is needed")
        before, value.known_shape = (
            value.known_shape,
            tuple(
                old if new is None or isinstance(old, int) or (isinstance(new, str) and old[:1] != UNNAMED) else new
                for old, new in zip(known, shape, strict=True)
            ),
        )
        if value.known_shape != before and not value.ir.is_graph_input():
            _write_type(value)
        return value

    def evaluate(
        self, op_type: str, values: Sequence[Value | None], settings: Mapping[str, Any], specs: Sequence[TensorSpec]
    ) -> tuple[Array | None, tuple[Dim, ...] | None]:
        """Internal to devplace. A node's only output if it is constant, and else the sizes that it holds."""
        spec = specs[0]
        if len(specs) == 1 and all(value is None or value.constant is not None for value in values):
            arrays = [None if value is None else value.constant for value in values]
            if (folded := self._folder.fold(op_type, arrays, settings, spec)) is not None:
                return folded, None
        present = [value for value in values if value is not None]
        if spec.shape is None or len(spec.shape) > 1 or isinstance(spec, SequenceSpec):
            return None, None
        if op_type == "Equal" and (equal := sizes.compared_elements(present)) is not None:
            return np.array(equal).reshape((-1,) * len(spec.shape)), None
        if spec.dtype.name not in ("int32", "int64"):
            return None, None
        elements = sizes.computed_elements(self.symbols, op_type, present, settings)
        if elements is not None and all(isinstance(element, int) for element in elements):
            return np.array(elements, spec.dtype).reshape((-1,) * len(spec.shape)), None
        return None, elements

    def learn(
        self,
        results: Sequence[Value],
        op_type: str,
        values: Sequence[Value | None],
        settings: Mapping[str, Any],
        elements: Sequence[Dim] | None,
    ) -> None:
        """Internal to devplace. Record what the symbols among a node's inputs say about its results."""
        if not all(result.is_static for result in results):
            computed = shapes.computed_shapes(self.symbols, op_type, values, settings, len(results))
            for result, shape in zip(results, computed, strict=False):
                if shape is not None:
                    self.refine(result, shape)
        if elements is not None:
            results[0].elements = self._symbolic(elements)

    def name(self, value: ir.Value, name: str, *, exactly: bool = False, is_label: bool = True) -> None:
        holder = self._value_names.holders.get(name, value)
        if exactly and holder is not value:
            if is_interface(holder, self.model.graph):
                raise GraphError(f"the graph already has an input, output or parameter named {name!r}. Rename one.")
            self._value_names.holders[name] = value
            holder.name = self._value_names.take(name, holder)
        value.name = self._value_names.take(name, value)
        if is_label:
            self._labelled.add(value)

    def label(self, value: Value, name: str) -> None:
        """Internal to devplace. Give a readable name to a value that has none yet."""
        if name and value.ir not in self._labelled:
            self.name(value.ir, name)

    def typed_input(self, name: str, spec: TensorSpec) -> Value:
        value = self.declare(ir.Value(), spec)
        self.name(value.ir, name, exactly=self._graph is self.model.graph)
        self._graph.inputs.append(value.ir)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Value | None], attributes: Sequence[ir.Attr], specs: Sequence[TensorSpec]
    ) -> list[Value]:
        """Internal to devplace. A node exactly as given, unchecked, whose outputs have these types."""
        results = [self.declare(ir.Value(), spec) for spec in specs]
        node = ir.Node(
            "",
            op_type,
            [None if value is None else value.ir for value in inputs],
            attributes,
            outputs=[result.ir for result in results],
        )
        self.insert(node)
        return results

    def insert(self, node: ir.Node) -> None:
        """Internal to devplace. Add a finished node under new names. An output that is named "" stays left out."""
        node.metadata_props.update({**self._annotations, **node.metadata_props})
        origin = node.metadata_props.get(metadata.SOURCE_NAME) or node.metadata_props.get(metadata.SOURCE_OUTPUT)
        node.name = self._node_names.take(f"{origin}/{node.op_type}" if origin else node.op_type, node)
        for output in node.outputs:
            if output.name != "":
                self.name(output, node.name, is_label=False)
        if self._successor is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(self._successor, node)

    def copy(self, value: Value) -> Value:
        """Internal to devplace. A new Identity, through which nothing is folded or merged."""
        [result] = self.node("Identity", [value], [], [exact_spec(value)])
        result.elements = value.elements
        return result

    def substitute(self, old: ir.Value, value: Value) -> Value:
        """Internal to devplace. A copy of `value` that takes the name, the readers and the notes of `old`."""
        new = self.copy(value)
        if value.dtype.kind in "bi":
            new.constant = value.constant
        old.replace_all_uses_with(new.ir, replace_graph_outputs=True)
        self._value_names.holders[old.name or ""], new.ir.name = new.ir, old.name
        self._labelled.add(new.ir)
        new.ir.metadata_props.update(old.metadata_props)
        return new

    @contextlib.contextmanager
    def annotated(self, annotations: Mapping[str, str]) -> Iterator[None]:
        """Internal to devplace. Add this metadata to the nodes built in the block. An empty text takes a key away."""
        outer = self._annotations
        self._annotations = {key: text for key, text in {**outer, **annotations}.items() if text}
        try:
            yield
        finally:
            self._annotations = outer

    @contextlib.contextmanager
    def subgraph(self, name: str) -> Iterator[ir.Graph]:
        """Internal to devplace.

        In the block, nodes, inputs and outputs go to a new graph, which can read the enclosing graphs' values.
        """
        with self.inside(ir.Graph([], [], nodes=[], name=name)):
            yield self._graph

    @contextlib.contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Internal to devplace. In the block, nodes go to the end of this subgraph."""
        outer = self._graph, self._built, self._successor
        self._graph, self._built, self._successor = graph, self._built.new_child(), None
        try:
            yield
        finally:
            self._graph, self._built, self._successor = outer

    @contextlib.contextmanager
    def before(self, node: ir.Node) -> Iterator[None]:
        """Internal to devplace. In the block, new nodes go before `node`, which is in the current graph."""
        outer, self._successor = self._successor, node
        try:
            yield
        finally:
            self._successor = outer

    def _symbolic(self, dims: Sequence[Dim]) -> tuple[int | str, ...]:
        return tuple(self.symbols.fresh() if dim is None else dim for dim in dims)


def is_interface(value: ir.Value, graph: ir.Graph) -> bool:
    return value.graph is graph and (value.is_graph_input() or value.is_graph_output() or value.is_initializer())


def _write_type(value: Value) -> None:
    shape = value.known_shape if value.is_static else value.spec.shape
    tensor = ir.TensorType(_data_type(value.dtype))
    value.ir.type = tensor if value.items is None else ir.SequenceType(tensor)
    value.ir.shape = None if shape is None else ir.Shape(shape)


def _is_packed(dtype: ir.DataType) -> bool:
    return dtype != ir.DataType.STRING and dtype.bitwidth < 8
