"""Building ONNX graphs. Each node is checked as it is added, so a mistake raises where it is made."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

import devplace
from devplace.errors import GraphError
from devplace.graph import inference, metadata, operands, peepholes
from devplace.graph.adoption import Adoption
from devplace.graph.cleanup import remove_unused
from devplace.graph.ledger import Ledger, is_interface
from devplace.graph.nodes import is_random
from devplace.graph.value import Operand, Size, Value
from devplace.tensors import Array, Dim, TensorSpec

OPSET = 21
IR_VERSION = 10

_LONGEST_SHARED_CONSTANT = 64
_SOURCE_KEYS = (metadata.SOURCE_TYPE, metadata.SOURCE_NAME, metadata.SOURCE_OUTPUT)


class Builder(Ledger):
    """Adds nodes to a model. Constants are folded, repeated nodes are shared, and unused ones go at `finish`.

    Args:
        name: The name of the new graph.
        rewrites: Functions that may give a value to use in place of a node that is about to be built.

    Attributes:
        model: The `onnx_ir.Model` that is being built.
    """

    def __init__(self, name: str = "main", *, rewrites: Sequence[peepholes.Rewrite] = ()) -> None:
        graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": OPSET})
        version = devplace.__version__
        super().__init__(ir.Model(graph, ir_version=IR_VERSION, producer_name="devplace", producer_version=version))
        self._rewrites = (peepholes.skip_identity, peepholes.merge_transposes, *rewrites)
        self._constants: dict[Hashable, Value] = {}
        self._input_sizes: dict[Dim, tuple[Value, int]] = {}
        self.adoption = Adoption(self)

    @classmethod
    def from_model(cls, model: ir.Model, *, inline: Callable[[ir.Node], bool] | None = None) -> Builder:
        """Make a builder that appends to an existing model, in place, and infer the shapes of its values.

        Args:
            model: A sorted model in opset 21. Its initializers that are not inputs count as constants.
            inline: Tells which nodes are to give way to their definition in simpler operators.

        Returns:
            The builder. `g[name]` gives a value of the model.

        Raises:
            GraphError: A node that is to be inlined has a form that its definition does not cover.
        """
        self = cls()
        Ledger.__init__(self, model)
        for value in model.graph.inputs:
            if isinstance(value.type, ir.TensorType):
                for axis, size in enumerate(self.wrap(value).known_shape or ()):
                    self._input_sizes.setdefault(size, (self.wrap(value), axis))
        self.adoption = Adoption(self, inline, self._input_sizes)
        self.adoption.add_graph(model.graph)
        self.adoption = Adoption(self, None, self._input_sizes)
        return self

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[Dim] | None) -> Value:
        """Add an input to the graph that is being built.

        Args:
            name: Its name. An input of the main graph gets exactly this one.
            dtype: Its element type.
            shape: Its sizes, with a name or None for a dynamic one. None if even the rank is unknown.

        Returns:
            The input.

        Raises:
            GraphError: An input, an output or a parameter has that name.
        """
        return self.typed_input(name, TensorSpec(np.dtype(dtype), None if shape is None else tuple(shape)))

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
        """Add an initializer, which is held by reference. Small unnamed ones are shared.

        Args:
            content: The numbers. Python floats become float32.
            dtype: The element type, where it is not that of `content`.
            name: A name for it. A number is appended if that is taken.

        Returns:
            The constant.
        """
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
        """Add an initializer that training may change, so that nothing is folded through it.

        Args:
            name: Its exact name.
            array: Its content.

        Returns:
            The parameter.

        Raises:
            GraphError: An input, an output or a parameter has that name.
        """
        value = self.declare(ir.Value(const_value=ir.Tensor(array)), TensorSpec.of(array))
        self.name(value.ir, name, exactly=True)
        self.model.graph.register_initializer(value.ir)
        return value

    def op(self, op_type: str, /, *inputs: Operand | None, **attributes: Any) -> Value:
        """Add a node that has one output.

        Args:
            op_type: The operator, as opset 21 has it.
            *inputs: Values, arrays or Python numbers, which take the type that the operator needs. None leaves one out.
            **attributes: The attributes. One that is None is left out, and a dtype or an array is converted.

        Returns:
            The output, or a constant where it can be computed now.

        Raises:
            GraphError: ONNX has no such operator or attribute, or the inputs do not fit it.
        """
        return self.ops(op_type, *inputs, outputs=1, **attributes)[0]

    def ops(self, op_type: str, /, *inputs: Operand | None, outputs: int, **attributes: Any) -> list[Value]:
        """Add a node that has several outputs.

        Args:
            op_type: The operator, as opset 21 has it.
            *inputs: Values, arrays or Python numbers, which take the type that the operator needs. None leaves one out.
            outputs: How many outputs it has.
            **attributes: The attributes. One that is None is left out, and a dtype or an array is converted.

        Returns:
            The outputs.

        Raises:
            GraphError: ONNX has no such operator or attribute, or the inputs do not fit it.
        """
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

    def sizes(self, dims: Sequence[Size]) -> Value:
        """Join sizes into a shape.

        Args:
            dims: Numbers, and values of one element.

        Returns:
            An int64 vector.
        """
        parts: list[Operand] = []
        for is_known, run in itertools.groupby(dims, lambda dim: not isinstance(dim, Value)):
            group: list[Any] = list(run)
            parts += [np.array(group, np.int64)] if is_known else [dim.cast(np.int64).ravel() for dim in group]
        return self.op("Concat", *parts, axis=0) if parts else self.constant([], np.int64)

    def scalar(self, size: Size, dtype: DTypeLike = np.int64) -> Value:
        """Give a size the rank 0.

        Args:
            size: A number, or any value of one element.
            dtype: The result's element type.

        Returns:
            The scalar.
        """
        return size.reshape([]).cast(dtype) if isinstance(size, Value) else self.constant(size, dtype)

    def range(self, count: Size, dtype: DTypeLike = np.int64) -> Value:
        """Count up from 0.

        Args:
            count: How many numbers.
            dtype: Their type.

        Returns:
            A vector.
        """
        return self.op("Range", 0, self.scalar(count), 1).cast(dtype)

    def full(self, dims: Sequence[Size] | Value, fill: float, dtype: DTypeLike) -> Value:
        """Repeat one number.

        Args:
            dims: The sizes, or an int64 vector of them.
            fill: The number.
            dtype: Its type.

        Returns:
            A tensor of that shape.
        """
        shape = dims if isinstance(dims, Value) else self.sizes(dims)
        return self.op("ConstantOfShape", shape, value=np.array([fill], dtype))

    def concat(self, parts: Sequence[Operand], axis: int = 0) -> Value:
        """Join tensors along an axis that they have.

        Args:
            parts: The tensors.
            axis: The axis.

        Returns:
            The joined tensor.
        """
        return self.op("Concat", *parts, axis=axis)

    def where(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Value:
        """Choose element by element, with broadcasting.

        Args:
            condition: Booleans.
            chosen: The result where they are true.
            otherwise: The result where they are false.

        Returns:
            The chosen elements.
        """
        return self.op("Where", condition, chosen, otherwise)

    def output(self, name: str, value: Value) -> Value:
        """Add an output to the graph that is being built.

        Args:
            name: Its name, with a number appended if an input, a parameter or another output has it.
            value: What it holds.

        Returns:
            The output, which may be a copy of `value`.
        """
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
        """Remove what no output needs, and register the constants that are left.

        Returns:
            The model.
        """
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

    def _output_name(self, wanted: str) -> str:
        holders, graph = self._value_names.holders, self.model.graph
        names = (f"{wanted}_{count}" if count else wanted for count in itertools.count())
        return next(name for name in names if name not in holders or not is_interface(holders[name], graph))

    def size_from_inputs(self, symbol: str) -> Value | None:
        """Internal to devplace.

        A size of an adopted model, from its inputs' shapes. Asking a later value would keep that one in memory.
        """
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
