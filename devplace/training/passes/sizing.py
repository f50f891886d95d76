"""Copies of a forward graph for one batch size. With every shape known, no shape arithmetic is left to run."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from devplace.errors import TrainingError
from devplace.graph import Builder
from devplace.graph.nodes import describe, lineage
from devplace.tensors import TensorSpec
from devplace.training.passes.dropout import MaskInput

_ONNX_DROPOUT_RATIO = 0.5


def sized(model: ir.Model, columns: Mapping[str, TensorSpec], size: int, variables: Iterable[str] = ()) -> Builder:
    """A builder on a copy of `model` that takes `size` samples. The initializers in `variables` become inputs."""
    model = model.clone()
    graph = model.graph
    symbols: dict[str, int] = {}
    fixed = fixed_batch(model)
    if fixed not in (None, size):
        _resize_constants(graph, fixed or 0, size)
    for value in graph.inputs:
        shape = sized_shape(columns[value.name or ""], size)
        declared = zip(value.shape or (), shape, strict=False)
        symbols.update((str(dim), known) for dim, known in declared if not isinstance(dim, int) and dim.value)
        value.shape = ir.Shape(shape)
    for node in graph.all_nodes():
        for value in node.outputs:
            if fixed not in (None, size):
                value.shape = None
            elif value.shape is not None:
                value.shape = ir.Shape([symbols.get(str(dim), dim) for dim in value.shape])
    for name in variables:
        value = graph.initializers.pop(name)
        tensor, value.const_value = value.const_value, None
        assert tensor is not None
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        graph.inputs.append(value)
    graph.outputs.clear()
    return Builder.from_model(model)


def sized_shape(spec: TensorSpec, size: int) -> tuple[int, ...]:
    return (size, *(int(dim or 0) for dim in (spec.shape or ())[1:]))


def fixed_batch(model: ir.Model) -> int | None:
    """The batch size that the model declares, if it declares one."""
    firsts = (value.shape[0] for value in model.graph.inputs if value.shape)
    return next((dim for dim in firsts if isinstance(dim, int) and dim > 0), None)


def mask_inputs(
    model: ir.Model, columns: Mapping[str, TensorSpec], dropouts: Sequence[str], size: int
) -> dict[str, MaskInput]:
    """For each Dropout that drops anything, by its output, the mask that it needs."""
    if not dropouts:
        return {}
    g = sized(model, columns, size)
    try:
        larger = sized(model, columns, size + 1)
    except TrainingError:
        larger = None  # The model takes only its own batch size.
    masks: dict[str, MaskInput] = {}
    for name in dropouts:
        node = g[name].ir.producer()
        assert node is not None
        given = node.inputs[1] if len(node.inputs) > 1 else None
        ratio = _ONNX_DROPOUT_RATIO if given is None else g.wrap(given).constant
        shape = [dim for dim in g[name].known_shape or () if isinstance(dim, int)]
        if ratio is None or not 0 <= ratio < 1 or tuple(shape) != g[name].known_shape:
            raise TrainingError(
                f"cannot train {describe(node)}: it needs a constant ratio below 1, and a shape that follows from "
                "the inputs' shapes. Turn it off with --freeze."
            )
        if larger is None:
            axis = next((axis for axis, dim in enumerate(shape) if dim % size == 0), None)
        else:
            axis = next((axis for axis, dim in enumerate(shape) if dim != larger[name].shape[axis]), None)
        if axis is not None:
            shape[axis] //= size
        if ratio > 0:
            masks[name] = MaskInput(f"training/mask {len(masks)}", float(ratio), tuple(shape), axis)
    return masks


def apply_masks(g: Builder, masks: Mapping[str, MaskInput]) -> None:
    """Replace these Dropout nodes by products with new inputs."""
    for name, mask in masks.items():
        node = g[name].ir.producer()
        assert node is not None
        assert node.inputs[0] is not None
        x = g.wrap(node.inputs[0])
        kept = g.input(mask.name, np.bool_, x.shape)
        with g.annotated(lineage(node)):
            dropped = x * (kept.cast(x.dtype) * (1 / (1 - mask.ratio)))
        for old, new in zip(node.outputs, (dropped, kept), strict=False):
            old.replace_all_uses_with(new.ir, replace_graph_outputs=True)
    if masks:
        g.model.graph.sort()


def _resize_constants(graph: ir.Graph, old: int, new: int) -> None:
    """An exporter that was given one batch size writes it into each Reshape. Change it where its place is certain."""
    batched = set(graph.inputs)
    for node in graph:
        if batched.isdisjoint(node.inputs):
            continue
        batched.update(node.outputs)
        x, target = node.inputs if node.op_type == "Reshape" else (None, None)
        if x not in batched or target is None or (tensor := ir.convenience.get_const_tensor(target)) is None:
            continue
        sizes = tensor.numpy()
        if not all(value is not None and value.shape and value.shape[0] == old for value in (x, node.outputs[0])):
            raise TrainingError(
                f"the model takes batches of exactly {old}, because of {describe(node)}, and a rank would get {new} "
                f"samples. Export it with a free batch size, or give each rank {old} at a time and use --accumulate."
            )
        if sizes[0] > 0:
            name = f"{node.outputs[0].name}/sizes"
            resized = ir.val(name, const_value=ir.Tensor(np.array([new, *sizes[1:]], np.int64), name=name))
            graph.register_initializer(resized)
            node.replace_input_with(1, resized)
