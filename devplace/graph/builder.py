"""Building ONNX graphs. Each node is checked as it is added, so a mistake raises where it is made."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

import devplace
from devplace.errors import GraphError
from devplace.graph import inference, metadata, operands, peepholes, shapes, sizes
from devplace.graph.adoption import Adoption, declared_spec
from devplace.graph.cleanup import remove_unused
from devplace.graph.control import exact_spec
from devplace.graph.folding import Folder
from devplace.graph.names import Names
from devplace.graph.nodes import is_random
from devplace.graph.symbols import UNNAMED, Symbols
from devplace.graph.value import Operand, SequenceSpec, Size, Value
from devplace.tensors import Array, Dim, TensorSpec

OPSET = 21
IR_VERSION = 10

_LONGEST_SHARED_CONSTANT = 64
_SOURCE_KEYS = (metadata.SOURCE_TYPE, metadata.SOURCE_NAME, metadata.SOURCE_OUTPUT)


class Builder:
    """Adds nodes to a model. Constants are folded, repeated nodes are shared, and unused ones go at `finish`."""

    def __init__(self, name: str = "main", *, rewrites: Sequence[peepholes.Rewrite] = ()) -> None:
        graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": OPSET})
        self.model = ir.Model(
            graph, ir_version=IR_VERSION, producer_name="devplace", producer_version=devplace.__version__
        )
        self._graph = graph
        self._rewrites = (peepholes.skip_identity, peepholes.merge_transposes, *rewrites)
        self._values: dict[ir.Value, Value] = {}
        self._value_names: Names[ir.Value] = Names()
        self._node_names: Names[ir.Node] = Names()
        self._labelled: set[ir.Value] = set()
        self._constants: dict[Hashable, Value] = {}
        self._built: ChainMap[Hashable, list[Value]] = ChainMap()
        self._annotations: dict[str, str] = {}
        self._folder = Folder()
        self._successor: ir.Node | None = None
        self._input_sizes: dict[Dim, tuple[Value, int]] = {}
        self.symbols = Symbols()
        self.adoption = Adoption(self)

    @classmethod
    def from_model(cls, model: ir.Model, *, inline: Callable[[ir.Node], bool] | None = None) -> Builder:
        """A builder that appends to `model`, in place. Initializers that are not inputs count as constants."""
        self = cls()
        self.model, self._graph = model, model.graph
        for graph in (model.graph, *model.graph.subgraphs()):
            for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
                self._value_names.holders[value.name or ""] = value
                self._labelled.add(value)
            self._node_names.holders.update((node.name or "", node) for node in graph)
        for value in model.graph.inputs:
            if isinstance(value.type, ir.TensorType):
                for axis, size in enumerate(self.wrap(value).known_shape or ()):
                    self._input_sizes.setdefault(size, (self.wrap(value), axis))
        self.adoption = Adoption(self, inline, self._input_sizes)
        self.adoption.add_graph(model.graph)
        self.adoption = Adoption(self, None, self._input_sizes)
        return self

    @property
    def graph(self) -> ir.Graph:
        """The graph that new nodes go to."""
        return self._graph

    def wrap(self, value: ir.Value) -> Value:
        """What the builder knows of a value of its model."""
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

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[Dim] | None) -> Value:
        """An input of the graph being built: the model's, which keeps exactly this name, or a subgraph's."""
        return self.typed_input(name, TensorSpec(np.dtype(dtype), None if shape is None else tuple(shape)))

    def typed_input(self, name: str, spec: TensorSpec) -> Value:
        value = self.declare(ir.Value(), spec)
        self.name(value.ir, name, exactly=self._graph is self.model.graph)
        self._graph.inputs.append(value.ir)
        return value

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
        """An initializer, held by reference. Python floats become float32. Small unnamed ones are shared."""
        array = np.asarray(content, dtype)
        if dtype is None and array.dtype == np.float64 and not isinstance(content, np.ndarray | np.generic):
            array = array.astype(np.float32)
        is_shared = name is None and array.size <= _LONGEST_SHARED_CONSTANT
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else None
        if key in self._constants:
            return self._constants[key]
        value = self.declare(ir.Value(const_value=ir.Tensor(array)), TensorSpec.of(array), array)
        self.name(value.ir, name or "const", is_label=name is not None or is_shared)
        if is_shared:
            self._constants[key] = value
        return value

    def parameter(self, name: str, array: Array) -> Value:
        """An initializer that training may change: it keeps exactly this name, and nothing is folded through it."""
        value = self.declare(ir.Value(const_value=ir.Tensor(array)), TensorSpec.of(array))
        self.name(value.ir, name, exactly=True)
        self.model.graph.register_initializer(value.ir)
        return value

    def op(self, op_type: str, /, *inputs: Operand | None, **attributes: Any) -> Value:
        """The output of a new node. An attribute that is None is left out; a dtype or an array is converted."""
        return self.ops(op_type, *inputs, outputs=1, **attributes)[0]

    def ops(self, op_type: str, /, *inputs: Operand | None, outputs: int, **attributes: Any) -> list[Value]:
        """The first `outputs` outputs of a new node."""
        schema = inference.schema_of(op_type, self.model.opset_imports[""])
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        variables = operands.type_variables(schema.inputs, len(inputs))
        values = [
            given
            if given is None or isinstance(given, Value)
            else self.constant(operands.literal(given, position, inputs, variables))
            for position, given in enumerate(inputs)
        ]
        settings = {name: _attribute_value(given) for name, given in attributes.items() if given is not None}
        typed = next(
            (v for v, variable in zip(values, variables, strict=True) if variable == "T" and v is not None), None
        )
        if typed is None or (wide := operands.kernel_type(op_type, typed.dtype)) == typed.dtype:
            return self._build(op_type, values, settings, outputs)
        widened = [v.cast(wide) if v is not None and t == "T" else v for v, t in zip(values, variables, strict=True)]
        results = zip(
            self._build(op_type, widened, settings, outputs),
            operands.type_variables(schema.outputs, outputs),
            strict=True,
        )
        return [result.cast(typed.dtype) if variable == "T" else result for result, variable in results]

    def node(
        self, op_type: str, inputs: Sequence[Value | None], attributes: Sequence[ir.Attr], specs: Sequence[TensorSpec]
    ) -> list[Value]:
        """A node exactly as given, unchecked, whose outputs have these types."""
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
        """Add a finished node under new names. An output that is named "" stays left out."""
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

    def size_from_inputs(self, symbol: str) -> Value | None:
        """A size of an adopted model, from its inputs' shapes. Asking a later value would keep that one in memory."""
        terms = self.symbols.polynomial(symbol)
        sources = [self._input_sizes.get(factor) for factor in self.symbols.factors(symbol)]
        if not all(source is not None and source[0].ir.is_graph_input() for source in sources):
            return None
        total: Any = None
        with self.annotated(dict.fromkeys(self._annotations, "")):
            for term, coefficient in terms.items():
                product: Any = coefficient
                for value, axis in (self._input_sizes[factor] for factor in term):
                    product = self.op("Shape", value, start=axis, end=axis + 1) * product
                total = product if total is None else total + product
        return total  # type: ignore[no-any-return]

    def sizes(self, dims: Sequence[Size]) -> Value:
        """An int64 vector of these sizes."""
        parts: list[Operand] = []
        for is_known, run in itertools.groupby(dims, lambda dim: not isinstance(dim, Value)):
            group: list[Any] = list(run)
            parts += [np.array(group, np.int64)] if is_known else [dim.cast(np.int64).ravel() for dim in group]
        return self.op("Concat", *parts, axis=0) if parts else self.constant([], np.int64)

    def scalar(self, size: Size, dtype: DTypeLike = np.int64) -> Value:
        """A size, or any tensor of one element, with rank 0."""
        return size.reshape([]).cast(dtype) if isinstance(size, Value) else self.constant(size, dtype)

    def range(self, count: Size, dtype: DTypeLike = np.int64) -> Value:
        return self.op("Range", 0, self.scalar(count), 1).cast(dtype)

    def full(self, dims: Sequence[Size] | Value, fill: float, dtype: DTypeLike) -> Value:
        shape = dims if isinstance(dims, Value) else self.sizes(dims)
        return self.op("ConstantOfShape", shape, value=np.array([fill], dtype))

    def concat(self, parts: Sequence[Operand], axis: int = 0) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def where(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Value:
        return self.op("Where", condition, chosen, otherwise)

    def refine(self, value: Value, shape: Sequence[Dim]) -> Value:
        """Record what the caller knows of a shape and inference cannot tell. None says nothing of a size."""
        known = self._symbolic([None] * len(shape)) if value.known_shape is None else value.known_shape
        clashes = (isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(known, shape, strict=False))
        if len(known) != len(shape) or any(clashes):
            raise GraphError(f"{value.spec} does not have the shape {list(shape)} that is needed")
        value.known_shape = tuple(
            old if new is None or isinstance(old, int) or (isinstance(new, str) and old[:1] != UNNAMED) else new
            for old, new in zip(known, shape, strict=True)
        )
        if not value.ir.is_graph_input():
            _write_type(value)
        return value

    def label(self, value: Value, name: str) -> None:
        """Give a readable name to a value that has none yet."""
        if name and value.ir not in self._labelled:
            self.name(value.ir, name)

    @contextlib.contextmanager
    def annotated(self, annotations: Mapping[str, str]) -> Iterator[None]:
        """Add this metadata to the nodes built in the block. An empty text takes a key away."""
        outer = self._annotations
        self._annotations = {key: text for key, text in {**outer, **annotations}.items() if text}
        try:
            yield
        finally:
            self._annotations = outer

    @contextlib.contextmanager
    def subgraph(self, name: str) -> Iterator[ir.Graph]:
        """In the block, nodes, inputs and outputs go to a new graph, which can read the enclosing graphs' values."""
        with self.inside(ir.Graph([], [], nodes=[], name=name)):
            yield self._graph

    @contextlib.contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """In the block, nodes go to the end of this subgraph."""
        outer = self._graph, self._built, self._successor
        self._graph, self._built, self._successor = graph, self._built.new_child(), None
        try:
            yield
        finally:
            self._graph, self._built, self._successor = outer

    @contextlib.contextmanager
    def before(self, node: ir.Node) -> Iterator[None]:
        """In the block, new nodes go before `node`, which is in the current graph."""
        outer, self._successor = self._successor, node
        try:
            yield
        finally:
            self._successor = outer

    def substitute(self, old: ir.Value, value: Value) -> Value:
        """A copy of `value` that takes the name, the readers and the notes of `old`."""
        new = self.copy(value)
        if value.dtype.kind in "bi":
            new.constant = value.constant
        old.replace_all_uses_with(new.ir, replace_graph_outputs=True)
        self._value_names.holders[old.name or ""], new.ir.name = new.ir, old.name
        self._labelled.add(new.ir)
        new.ir.metadata_props.update(old.metadata_props)
        return new

    def copy(self, value: Value) -> Value:
        """A new Identity, through which nothing is folded or merged."""
        [result] = self.node("Identity", [value], [], [exact_spec(value)])
        result.elements = value.elements
        return result

    def output(self, name: str, value: Value) -> Value:
        """Add an output. It has exactly this name, unless an input, a parameter or another output has it."""
        is_main = self._graph is self.model.graph
        producer, rank = value.ir.producer(), value.usual_rank
        if value.ir.name != name or not is_main or value.ir.is_graph_output() or producer is None:
            is_free = producer is not None and producer.graph is self._graph and not value.ir.is_graph_output()
            if not is_free:
                with self.annotated({} if producer is None else {**producer.metadata_props, **self._annotations}):
                    value = self.copy(value)
            if is_main:
                self.name(value.ir, self._output_name(name), exactly=True)
        if is_main and value.known_shape is None and value.items is None:
            # ONNX demands a rank of every output, and ONNX Runtime only warns when it turns out to be another.
            value.ir.shape = ir.Shape([None] * rank)
        self._graph.outputs.append(value.ir)
        return value

    def finish(self) -> ir.Model:
        graph = self.model.graph
        for value in reversed(remove_unused(graph)):
            if value.const_value is not None and value.producer() is None and not value.is_initializer():
                graph.register_initializer(value)
        return self.model

    def _build(self, op_type: str, values: list[Value | None], settings: dict[str, Any], outputs: int) -> list[Value]:
        present = [value for value in values if value is not None]
        if outputs == 1 and present and len(present) == len(values):
            for rewrite in self._rewrites:
                if (replacement := rewrite(op_type, present, settings)) is not None:
                    return [replacement]
        tags = sorted(item for item in self._annotations.items() if item[0] not in _SOURCE_KEYS)
        key = (op_type, *values, outputs, _frozen(settings), *tags)
        if key not in self._built or is_random(op_type):
            attributes = self._attributes(op_type, settings)
            specs = inference.infer(op_type, values, attributes, outputs, self.model.opset_imports[""])
            folded, elements = self.evaluate(op_type, values, settings, specs)
            if folded is not None:
                source = next((value.ir.name for value in present if value.constant is not None), None)
                return [self.constant(folded, name=source if folded.size > _LONGEST_SHARED_CONSTANT else None)]
            self._built[key] = self.node(op_type, values, attributes, specs)
            self.learn(self._built[key], op_type, values, settings, elements)
        return list(self._built[key])

    def evaluate(
        self, op_type: str, values: Sequence[Value | None], settings: Mapping[str, Any], specs: Sequence[TensorSpec]
    ) -> tuple[Array | None, tuple[Dim, ...] | None]:
        """A node's only output if it is constant, and else the sizes that it holds."""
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
        """Record what the symbols among a node's inputs say about its results."""
        computed = shapes.computed_shapes(self.symbols, op_type, values, settings, len(results))
        for result, shape in zip(results, computed, strict=False):
            if shape is not None:
                self.refine(result, shape)
        if elements is not None:
            results[0].elements = self._symbolic(elements)

    def forget(self, value: ir.Value) -> None:
        self._values.pop(value, None)

    def _attributes(self, op_type: str, settings: Mapping[str, Any]) -> list[ir.Attr]:
        declared = inference.attribute_types(op_type, self.model.opset_imports[""])
        attributes = []
        for name, setting in settings.items():
            if name not in declared:
                raise GraphError(f"ONNX's {op_type} has no attribute {name!r}")
            try:
                attributes.append(ir.convenience.convert_attribute(name, setting, declared[name]))
                ir.serde.serialize_attribute(attributes[-1])
            except (TypeError, ValueError, ir.serde.SerdeError):
                raise GraphError(f"the attribute {name!r} of ONNX's {op_type} cannot be {setting!r}") from None
        return attributes

    def declare(self, value: ir.Value, spec: TensorSpec, constant: Array | None = None) -> Value:
        """Record the type of a value, and its content where that is constant."""
        items = spec if isinstance(spec, SequenceSpec) else None
        shape = None if spec.shape is None or items else self._symbolic(spec.shape)
        known = self._values[value] = Value(self, value, spec.dtype, shape, constant, items=items)
        if constant is not None and constant.dtype.kind == "i" and constant.ndim <= 1 and constant.size <= 64:
            known.elements = tuple(constant.reshape(-1).tolist())
        _write_type(known)
        return known

    def _symbolic(self, dims: Sequence[Dim]) -> tuple[int | str, ...]:
        return tuple(self.symbols.fresh() if dim is None else dim for dim in dims)

    def _output_name(self, wanted: str) -> str:
        holders, graph = self._value_names.holders, self.model.graph
        names = (f"{wanted}_{count}" if count else wanted for count in itertools.count())
        return next(name for name in names if name not in holders or not _is_interface(holders[name], graph))

    def name(self, value: ir.Value, name: str, *, exactly: bool = False, is_label: bool = True) -> None:
        holder = self._value_names.holders.get(name, value)
        if exactly and holder is not value:
            if _is_interface(holder, self.model.graph):
                raise GraphError(f"the graph already has an input, output or parameter named {name!r}. Rename one.")
            self._value_names.holders[name] = value
            holder.name = self._value_names.take(name, holder)
        value.name = self._value_names.take(name, value)
        if is_label:
            self._labelled.add(value)


def _is_interface(value: ir.Value, graph: ir.Graph) -> bool:
    return value.graph is graph and (value.is_graph_input() or value.is_graph_output() or value.is_initializer())


def _write_type(value: Value) -> None:
    shape = value.spec.shape
    tensor = ir.TensorType(ir.DataType.from_numpy(value.dtype))
    value.ir.type = tensor if value.items is None else ir.SequenceType(tensor)
    value.ir.shape = None if shape is None else ir.Shape(shape)


def _is_packed(dtype: ir.DataType) -> bool:
    return dtype != ir.DataType.STRING and dtype.bitwidth < 8


def _attribute_value(given: Any) -> Any:
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        return int(ir.DataType.from_numpy(np.dtype(given)))
    if isinstance(given, np.ndarray):
        return ir.Tensor(given)
    if isinstance(given, list | tuple | range):
        return [_attribute_value(item) for item in given]
    return given.item() if isinstance(given, np.generic) else int(given) if isinstance(given, bool) else given


def _frozen(settings: Mapping[str, Any]) -> Hashable:
    return tuple(
        (name, (setting.dtype, setting.tobytes()) if isinstance(setting, ir.Tensor) else repr(setting))
        for name, setting in sorted(settings.items())
    )
