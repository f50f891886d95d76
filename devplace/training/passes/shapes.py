"""Copies of a graph for given shapes. The more sizes are known, the less shape arithmetic is left to run."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from devplace.graph import Builder, Size, Value
from devplace.tensors import Array, Dim

# A smaller constant is worth its copy in a session, which folds and repacks it.
_SHARED_FROM_BYTES = 256 << 10
_BATCH_AXIS = "devplace.batch_axis"


def with_shapes(
    model: ir.Model, shapes: Mapping[str, Sequence[Dim]], outputs: Iterable[str], variables: Iterable[str] = ()
) -> Builder:
    """A builder on a copy with these outputs, whose inputs have these shapes. A size of None stays as it is declared.

    The initializers in `variables` become inputs.
    """
    model = model.clone()
    graph = model.graph
    symbols: dict[str | None, Dim] = {}
    for value in graph.inputs:
        if (shape := shapes.get(value.name or "")) is not None:
            old = [size if isinstance(size, int) else size.value for size in value.shape or ()] or [None] * len(shape)
            pairs = list(zip(old, shape, strict=False))
            symbols.update((was, size) for was, size in pairs if isinstance(was, str) and size is not None)
            value.shape = ir.Shape([was if size is None else size for was, size in pairs])
    for value in (value for node in graph.all_nodes() for value in node.outputs if value.shape is not None):
        value.shape = ir.Shape([symbols.get(str(size), size) for size in value.shape or ()])
    as_inputs(model, variables)
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in dict.fromkeys(outputs))
    return Builder.from_model(model)


def mark_batch(value: ir.Value, axis: int) -> None:
    """Make this input the one that counts the samples, also in copies of its graph."""
    value.metadata_props[_BATCH_AXIS] = str(axis)


def _batch_of(g: Builder) -> tuple[Value, int]:
    """The input that counts the samples, and the axis along which it does."""
    inputs = g.model.graph.inputs
    value = next((value for value in inputs if _BATCH_AXIS in value.metadata_props), inputs[0])
    return g.wrap(value), int(value.metadata_props.get(_BATCH_AXIS, 0))


def sample_count(g: Builder) -> Size:
    value, axis = _batch_of(g)
    return value.dim(axis)


def declared_count(g: Builder) -> Dim:
    value, axis = _batch_of(g)
    return value.shape[axis]


def as_inputs(model: ir.Model, names: Iterable[str]) -> None:
    for name in names:
        value = model.graph.initializers.pop(name)
        tensor, value.const_value = value.const_value, None
        assert tensor is not None
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        model.graph.inputs.append(value)


def large_weights(model: ir.Model) -> dict[str, Array]:
    """The initializers that sessions should read where they lie. A convolution is faster with a constant kernel."""
    return {
        name: array
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None
        and tensor.nbytes >= _SHARED_FROM_BYTES
        and not any(node.op_type == "Conv" for node in value.consumers())
        and (array := tensor.numpy()).dtype.kind in "biuf"
    }
