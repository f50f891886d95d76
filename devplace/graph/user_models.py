"""An ONNX model as a user hands it over and gets it back, and what is known of its values."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from devplace.arguments import as_path
from devplace.errors import FileError, GraphError, UsageError, suggestion
from devplace.files import find_onnx_file
from devplace.graph import files
from devplace.graph.opsets import to_current_opset
from devplace.tensors import Dim, InputSpecs, TensorSpec, format_shape

# ONNX's inference makes up these names for the sizes that it cannot find.
_MADE_UP_SIZE = "unk__"
# Before this opset, inference loses even the rank at a Reshape to a computed shape.
_FOLLOWS_SHAPES = 14


def is_onnx(given: object) -> bool:
    if isinstance(given, str | os.PathLike):
        return find_onnx_file(as_path("model", given)) is not None
    return isinstance(given, onnx.ModelProto | ir.Model)


def private_copy(given: object) -> ir.Model:
    """Of anything for which `is_onnx` holds. The weights are shared, and never changed."""
    if isinstance(given, ir.Model):
        return given.clone()
    if not isinstance(given, onnx.ModelProto):
        path = as_path("model", given)
        return files.load_onnx(find_onnx_file(path) or path)
    model = files.from_proto(given)
    if files.external_files(model):
        raise FileError("the ModelProto does not say in which folder its external weights lie. Pass its path instead.")
    return model


def in_the_form_of(given: object, model: ir.Model) -> Any:
    """A path or a ModelProto is answered with a ModelProto."""
    return model if isinstance(given, ir.Model) else files.to_proto(model)


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Old models list their weights as inputs too."""
    return [value for value in graph.inputs if not value.is_initializer()]


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return ir.convenience.create_value_mapping(graph, include_subgraphs=False)


def find_value(graph: ir.Graph, name: str, values: Mapping[str, ir.Value] | None = None) -> ir.Value:
    """The value of that name, or else the first output of the node of that name."""
    values = values or values_by_name(graph)
    if name in values:
        return values[name]
    nodes = {node.name: node for node in graph if node.name and node.outputs}
    if name not in nodes:
        hint = suggestion(name, [*values, *nodes]) or " `devplace inspect --ops` lists them."
        raise GraphError(f"the model has no value or node {name!r} in its main graph.{hint}")
    return nodes[name].outputs[0]


def spec_of(value: ir.Value) -> TensorSpec | None:
    """None unless the value is a tensor of a known type."""
    if value.is_initializer() and (tensor := value.const_value) is not None:
        return TensorSpec(tensor.dtype.numpy(), tuple(tensor.shape.numpy()))
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return None
    return TensorSpec(value.type.dtype.numpy(), None if value.shape is None else tuple(map(_size, value.shape)))


def declare(value: ir.Value, spec: TensorSpec) -> None:
    value.type = ir.TensorType(ir.DataType.from_numpy(spec.dtype))
    value.shape = None if spec.shape is None else ir.Shape(spec.shape)


def with_shapes(model: ir.Model, inputs: InputSpecs | None = None) -> ir.Model:
    """A copy whose values have the types and shapes that can be inferred, once those of `inputs` are narrowed."""
    shaped = model.clone()
    narrow_inputs(shaped, inputs or {})
    infer = ShapeInferencePass(check_type=False, strict_mode=False)
    if shaped.opset_imports.get("", _FOLLOWS_SHAPES) < _FOLLOWS_SHAPES:
        with contextlib.suppress(GraphError):
            newer = values_by_name(infer(to_current_opset(shaped.clone())).model.graph)
            for value in (value for node in shaped.graph for value in node.outputs if value.shape is None):
                if value.name in newer and (spec := spec_of(newer[value.name])):
                    declare(value, spec)
    return infer(shaped).model


def narrow_inputs(model: ir.Model, inputs: InputSpecs) -> None:
    """Fix or rename dynamic sizes of inputs, in place. A size that has a name changes wherever that name stands."""
    fed = {value.name or "": value for value in fed_inputs(model.graph)}
    sizes: dict[str, Dim] = {}
    for name, (dtype, shape) in inputs.items():
        if name not in fed:
            raise GraphError(f"the model has no input {name!r}.{suggestion(name, fed) or f' It has {list(fed)}.'}")
        old = spec_of(fed[name])
        if old is None or (dtype is not None and np.dtype(dtype) != old.dtype):
            raise UsageError(f"the input {name!r} is {old or 'no tensor'}, which is part of the model. Give no dtype.")
        if shape is None:
            continue
        declared = (None,) * len(shape) if old.shape is None else old.shape
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(isinstance(was, int) and now not in (was, None) for was, now in pairs):
            raise UsageError(
                f"the input {name!r} is {old}, and cannot become {format_shape(tuple(shape))}. Only its dynamic sizes "
                "can be set: for others, export the model again."
            )
        for was, now in pairs:
            if isinstance(was, str) and now is not None and sizes.setdefault(was, now) != now:
                raise UsageError(f"the size {was!r} is given as both {sizes[was]} and {now}. Give it one value.")
        fed[name].shape = ir.Shape([was if now is None else now for was, now in pairs])
    if sizes:
        for graph in model.graphs():
            for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
                if value.shape is not None and not (value.name in inputs and value.graph is model.graph):
                    value.shape = ir.Shape([sizes.get(str(dim), dim) for dim in value.shape])


def _size(dim: int | ir.SymbolicDim) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else None  # Some exporters write -1 for a dynamic size.
    return None if dim.value is None or dim.value.startswith(_MADE_UP_SIZE) else dim.value
