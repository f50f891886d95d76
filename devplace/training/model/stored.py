"""The user's ONNX model, changed only where training forces that, into which trained weights are written back."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from devplace.graph.names import Names
from devplace.graph.splicing import Splicer
from devplace.tensors import Array
from devplace.training.model import released
from devplace.training.model.weights import classify
from devplace.training.passes import pytorch
from devplace.training.passes.adapters import graft, is_only_linear, linear_layers
from devplace.training.passes.inference_mode import set_inference_mode
from devplace.training.passes.untying import restore_biases, untie
from devplace.training.passes.widening import half_types

_SMALL_BYTES = 1024


class Adapter(NamedTuple):
    """A layer computes `x @ (weight + scale * up @ down).T`."""

    down: Array
    up: Array
    scale: float


class StoredModel(Mapping[str, Array]):
    """Also its tensors, by the names of `tensors_of`."""

    def __init__(self, model: ir.Model, *, inline: bool = False, as_released: bool = False) -> None:
        """`model` is consumed. Layers inside its functions take adapters only if it is told to `inline` them."""
        self.model, self.untied = model, []
        if inline and model.functions:
            InlinePass()(model)
        set_inference_mode(model, always=as_released)
        if model.producer_name == "pytorch" and as_released:
            released.untie(model.graph)
        elif model.producer_name == "pytorch":
            judge = functools.partial(classify, records=pytorch.Records(model.graph), is_from_pytorch=True)
            self.untied = untie(model, lambda value: is_float(value) and judge(value).kind == "weight")
            restore_biases(model)
        self._tensors = tensors_of(model)
        for value in self._tensors.values():
            # Only the main graph's large tensors are saved beside it, and ONNX Runtime needs shapes inside it.
            is_beside = value.graph is model.graph and value.is_initializer() and content(value).nbytes >= _SMALL_BYTES
            if isinstance(tensor := content(value), ir.ExternalTensor) and not is_beside:
                _set(value, tensor.numpy)

    def __getitem__(self, name: str) -> Array:
        return content(self._tensors[name]).numpy()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def with_weights(self, weights: Mapping[str, Array], adapters: Mapping[str, Adapter]) -> ir.Model:
        """A copy with these tensors, each in the type that it had, and with these adapters on its matrices."""
        model = self.model.clone()
        tensors, layers, splicer = tensors_of(model), linear_layers(model.graph), Splicer(model)
        for name, array in weights.items():
            _set(tensors[name], functools.partial(np.asarray, array))
        for name, adapter in adapters.items():
            uses = layers[weight := tensors[name]]
            if is_only_linear(weight, uses) and all(use.is_plain and use[1:] == uses[0][1:] for use in uses):
                _set(weight, functools.partial(_merged, content(weight), adapter, uses[0].is_transposed))
                continue
            # Quantised values cannot take in a small change, and a tied embedding must not.
            x = uses[0].node.inputs[0]
            known = ir.DataType.FLOAT if uses[0].node.op_type == "MatMulInteger" else x and x.dtype
            dtype = (known if isinstance(known, ir.DataType) else min(half_types(model) or [ir.DataType.FLOAT])).numpy()
            down = splicer.initializer(f"{name}.lora_A", adapter.down.astype(dtype))
            graft(
                splicer, uses, down, splicer.initializer(f"{name}.lora_B", (adapter.scale * adapter.up).astype(dtype))
            )
        return model


def tensors_of(model: ir.Model) -> dict[str, ir.Value]:
    """Initializers and the values of Constant nodes, in subgraphs too. A name that several have gets a number."""
    names: Names[ir.Value] = Names()
    names.holders.update(ir.convenience.create_value_mapping(model.graph))
    found = {}
    for graph in model.graphs():
        constants = [node.outputs[0] for node in graph if node.op_type == "Constant" and "value" in node.attributes]
        for value in (*graph.initializers.values(), *constants):
            found[names.take(value.name or "", value)] = value
    return found


def content(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor


def is_float(value: ir.Value) -> bool:
    """The types of 8 bits and fewer are quantised values, which do not train."""
    return (dtype := content(value).dtype).is_floating_point() and dtype.bitwidth > 8


def _merged(weight: ir.TensorProtocol, adapter: Adapter, is_transposed: bool) -> Array:
    up = adapter.scale * adapter.up
    change = up @ adapter.down if is_transposed else adapter.down.T @ up.T
    change += weight.numpy()
    return change


def _set(value: ir.Value, make: Callable[[], Array]) -> None:
    """The array is made as it is written, so that one merged matrix at a time is in memory."""
    old = content(value)
    tensor = ir.LazyTensor(
        lambda: ir.Tensor(make().astype(old.dtype.numpy(), copy=False), old.dtype),
        old.dtype,
        ir.Shape(old.shape.numpy()),
        name=old.name,
        doc_string=old.doc_string,
        metadata_props=dict(old.metadata_props),
    )
    if (node := value.producer()) is None:
        value.const_value = tensor
    else:
        node.attributes["value"] = ir.AttrTensor("value", tensor)
