"""Mixed precision: a graph's matrix products and convolutions in float16, and all that is delicate in float32.

The inputs and outputs keep their types. So a training graph that is converted with its gradients takes float32 weights
and gives float32 gradients, and the sums of its backward pass stay in float32 like those of its forward pass.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from devplace.graph import metadata
from devplace.graph.cleanup import remove_unused
from devplace.graph.names import Names
from devplace.graph.nodes import lineage, operator_of
from devplace.graph.pins import is_pinned
from devplace.graph.row_tracking import infer_shapes
from devplace.tensors import Array

_PRODUCTS = frozenset("Conv ConvTranspose Gemm MatMul".split())
# These only move and select numbers, so rounding before them gives the same as rounding after them.
_EXACT = frozenset(
    """Concat DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Slice SpaceToDepth Split Squeeze Tile
    Transpose Unsqueeze Where""".split()
)
# These may stay in float16 on the way from one product to the next. Any other operator takes float32.
_TOLERANT = frozenset("Add Clip Erf Gelu HardSigmoid HardSwish LeakyRelu Mul Neg Sigmoid Sub Sum Tanh".split())
_TO_INTEGERS = ("Round", "Floor", "Ceil", "QuantizeLinear")
_LIMITS = np.finfo(np.float16)
_OLDEST_OPSET = 6  # Before it, Cast names its type in words.


def with_float16_products(model: ir.Model, weights: Collection[str] = ()) -> ir.Model:
    """A copy of `model`, in any opset, that shares the weights which it does not convert.

    `weights` names the inputs that hold parameters. Like a constant, such a bias is rounded where it is added to a
    product. Any other float32 operand may be a mask or a sum, and keeps the node that reads it in float32.
    """
    model = model.clone()
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return model
    if any(value.type is None for node in model.graph.all_nodes() for value in node.outputs if value.name):
        infer_shapes(model)
    narrow = _Choice(model.graph, weights).nodes
    _Conversion(model.graph, narrow).run()
    remove_unused(model.graph)
    return model


class _Choice:
    """Which nodes compute in float16."""

    def __init__(self, graph: ir.Graph, weights: Collection[str]) -> None:
        self._weights = weights
        candidates = [node for node in graph.all_nodes() if _may_be_narrow(node)]
        products = {node for node in candidates if node.op_type in _PRODUCTS and not _computes_integers(node)}
        early = self._rounding_early(candidates, products)
        # Arithmetic in float16 saves casts between two products. Before a sum or a loss it would only lose digits.
        possible, useful = self._following(candidates, products | early), set(products)
        for node in reversed(candidates):
            if node in possible and any(reader in useful for value in node.outputs for reader in value.consumers()):
                useful.add(node)
        kept = [node for node in candidates if node in useful or node.op_type in _EXACT]
        self.nodes = self._following(kept, products | early)

    def _rounding_early(self, candidates: list[ir.Node], products: set[ir.Node]) -> set[ir.Node]:
        """The exact nodes whose results are only read in float16, and so may be half as large."""
        found = set(products)
        for node in reversed(candidates):
            uses = [reader for value in _floats(node.outputs) for reader in value.consumers() if not _is_blind(reader)]
            is_lookup = node.op_type in ("Gather", "Slice") and self._is_stored(node.inputs[0])
            is_output = any(value.is_graph_output() for value in node.outputs)
            if node.op_type in _EXACT and uses and found.issuperset(uses) and not (is_lookup or is_output):
                found.add(node)
        return found - products

    def _following(self, candidates: list[ir.Node], given: set[ir.Node]) -> set[ir.Node]:
        """`given`, and the nodes that read nothing else but their results and weights."""
        found = set(given)
        for node in candidates:
            operands = [value for value in _floats(node.inputs) if not self._is_stored(value)]
            if node.op_type not in _PRODUCTS and operands and all(value.producer() in found for value in operands):
                found.add(node)
        return found

    def _is_stored(self, value: ir.Value | None) -> bool:
        while value is not None and _constant(value) is None:
            if (node := value.producer()) is None:
                return value.name in self._weights
            value = node.inputs[0] if node.op_type in ("Identity", "Reshape", "Slice", "Split", "Unsqueeze") else None
        return value is not None


class _Conversion:
    """Gives the chosen nodes their types, with one Cast behind each value that is read in the other type."""

    def __init__(self, graph: ir.Graph, narrow: set[ir.Node]) -> None:
        self._graph, self._narrow = graph, narrow
        self._names: Names[object] = Names()
        for each in (graph, *graph.subgraphs()):
            self._names.holders.update(ir.convenience.create_value_mapping(each, include_subgraphs=False))
        self._halves: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        nodes = list(self._graph.all_nodes())
        for node in filter(self._narrow.__contains__, nodes):
            for position, value in enumerate(node.inputs):
                if value is not None and value.dtype == ir.DataType.FLOAT:
                    node.replace_input_with(position, self._half_of(value, node))
            for value in _floats(node.outputs):
                self._narrow_output(node, value)
        for node in filter(_is_blind, nodes):
            if node.inputs[0] in self._halves:
                for position, value in enumerate(_floats(node.inputs)):
                    node.replace_input_with(position, self._half_of(value, node))

    def _half_of(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in self._halves:
            source, graph = value.producer(), value.graph
            assert graph is not None
            half = self._halves[value] = self._like(value, ir.DataType.FLOAT16)
            if (array := _constant(value)) is not None:
                half.const_value = ir.Tensor(array.astype(np.float16), name=half.name)
                self._graph.register_initializer(half)
            elif source is None:
                graph.insert_before(graph[0], _cast(value, half, reader))
            else:
                source.append(_cast(value, half, reader))
        return self._halves[value]

    def _narrow_output(self, node: ir.Node, value: ir.Value) -> None:
        """A float32 copy takes over its name and its readers."""
        wide = self._like(value, ir.DataType.FLOAT)
        value.name, wide.name = wide.name, value.name
        value.replace_all_uses_with(wide, replace_graph_outputs=True)
        value.type = ir.TensorType(ir.DataType.FLOAT16)
        node.append(_cast(value, wide, node))
        self._halves[wide] = value

    def _like(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        name = self._names.take(f"{value.name}/float16", object())
        return ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)


def _cast(source: ir.Value, result: ir.Value, owner: ir.Node) -> ir.Node:
    return ir.node("Cast", [source], {"to": int(result.dtype or 0)}, outputs=[result], metadata_props=lineage(owner))


def _may_be_narrow(node: ir.Node) -> bool:
    operator = operator_of(node)
    if metadata.FULL_PRECISION in node.metadata_props or is_pinned(node) or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    if any(value is not None and value.dtype is None for value in node.inputs):
        return False
    if operator == "Mul" and node.inputs[0] is node.inputs[1]:
        return False  # A square overflows from 256 on.
    is_known = operator in _PRODUCTS or operator in _EXACT or operator in _TOLERANT or _is_shrinking(node)
    constants = (array for value in _floats(node.inputs) if (array := _constant(value)) is not None)
    return is_known and all(map(_fits, constants))


def _is_shrinking(node: ir.Node) -> bool:
    divisor = _constant(node.inputs[1]) if operator_of(node) == "Div" else None
    return divisor is not None and bool(np.all(np.abs(divisor) >= 1))


def _fits(array: Array) -> bool:
    """Whether float16 has the range for it. That rules out a mask of -1e9 and an epsilon, but not infinity."""
    largest = np.abs(array).max(initial=0, where=np.isfinite(array))
    return bool(largest == 0 or float(_LIMITS.smallest_normal) <= largest <= float(_LIMITS.max))


def _computes_integers(product: ir.Node) -> bool:
    """As with positions and quantized numbers. float16 holds whole numbers only up to 2,048."""
    return any(map(_was_integer, product.inputs)) or any(
        reader.op_type in _TO_INTEGERS or (reader.op_type == "Cast" and _is_integer(reader.outputs[0]))
        for reader in product.outputs[0].consumers()
    )


def _was_integer(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type in ("Range", "DequantizeLinear") or (node.op_type == "Cast" and _is_integer(node.inputs[0])):
            return True
        offset = _constant(node.inputs[1]) if node.op_type in ("Add", "Sub") else None
        is_whole_offset = offset is not None and np.array_equal(offset, offset.round())  # Such as a zero point.
        value = node.inputs[0] if node.op_type in _EXACT or node.op_type == "Cast" or is_whole_offset else None
    return False


def _is_integer(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def _is_blind(node: ir.Node) -> bool:
    """Whether it may read either type: for a shape, or for the mask of a Relu's gradient."""
    if operator_of(node) != "Greater":
        return operator_of(node) in ("Shape", "Size")
    source, limit = node.inputs[0].producer() if node.inputs[0] else None, _constant(node.inputs[1])
    if source is not None and source.op_type == "Cast" and source.inputs[0] is not None:  # Of the conversion itself.
        source = source.inputs[0].producer()
    return source is not None and source.op_type == "Relu" and limit is not None and not limit.any()


def _floats(values: Collection[ir.Value | None]) -> Iterator[ir.Value]:
    return iter([value for value in values if value is not None and value.dtype == ir.DataType.FLOAT])


def _constant(value: ir.Value | None) -> Array | None:
    """An initializer that is also an input counts, since a session is never fed one."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
