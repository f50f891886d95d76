"""From the user's ONNX model to the one that trains: in opset 21 and float32, with each weight an initializer."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from devplace.devices import Generator
from devplace.errors import DevplaceWarning, UsageError
from devplace.graph import metadata
from devplace.graph.cleanup import remove_unused
from devplace.graph.names import Names
from devplace.graph.nodes import describe
from devplace.graph.opsets import to_current_opset
from devplace.graph.splicing import Splicer
from devplace.training.model import released
from devplace.training.model.stored import StoredModel, content, is_float, tensors_of
from devplace.training.model.weights import Weight, classify, fits, listed, overruled, require_named
from devplace.training.passes import pytorch
from devplace.training.passes.adapters import graft, is_only_linear, linear_layers
from devplace.training.passes.detaching import restore_detaches
from devplace.training.passes.inference_mode import spell_out_batch_statistics
from devplace.training.passes.unfolding import Derived, unfold
from devplace.training.passes.widening import half_types, widen
from devplace.training.settings import Settings

_KEEP_THEM = "Export with optimize=False to keep the model's own weights."


class AdapterNames(NamedTuple):
    down: str
    up: str
    scale: float


@dataclass
class Prepared:
    model: ir.Model
    weights: dict[str, Weight]
    derived: dict[str, Derived] = field(default_factory=dict)
    adapters: dict[str, AdapterNames] = field(default_factory=dict)
    """By the stored matrix that each adapts."""


def prepare(stored: StoredModel, settings: Settings, generator: Generator, *, as_released: bool) -> Prepared:
    model = stored.model.clone()
    records = pytorch.Records(stored.model.graph)
    own = set(model.graph.initializers)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 4)  # Before that, they had to be inputs.
    _lift_tensors(model, settings, with_constants=not as_released)
    if model.functions:
        InlinePass()(model)
    model.graph.sort()
    for position, value in enumerate(list(model.graph.outputs)):
        # A classifier's scores train, not the dictionaries that are made of them.
        if (node := value.producer()) is not None and node.op_type == "ZipMap" and node.inputs[0] is not None:
            model.graph.outputs[position] = node.inputs[0]
    remove_unused(model.graph)
    _label_nodes(model.graph)
    floats = {name: value for name, value in model.graph.initializers.items() if name in stored and is_float(value)}
    if as_released:
        weights = {name: released.classify(value) for name, value in floats.items() if name in own}
        return Prepared(_inferred(to_current_opset(model)), weights)

    is_from_pytorch = model.producer_name == "pytorch"
    weights = {name: classify(value, records, is_from_pytorch=is_from_pytorch) for name, value in floats.items()}
    doubts = list(_what_the_exporter_changed(stored, records, weights)) if settings.lora is None else []
    doubts += [
        f"PyTorch's model detaches an input of {describe(node)}, and the file does not tell which, so here the "
        "gradient passes. Export with optimize=False."
        for node in restore_detaches(model)[:1]
    ]
    if half_types(model):
        widen(model)
    model = to_current_opset(model)
    spell_out_batch_statistics(model)
    prepared = Prepared(model, weights)
    if settings.lora is not None:
        _add_adapters(prepared, records, settings, generator)
    prepared.weights = overruled(prepared.weights, settings.train)
    if inexact := _unfold(prepared, records):
        doubts.append(
            f"PyTorch's exporter has computed {listed(inexact)} from the model's parameters in a way that cannot be "
            f"undone, so training takes other steps than it would in PyTorch. {_KEEP_THEM}"
        )
    for message in doubts:
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    _inferred(model)
    return prepared


def _inferred(model: ir.Model) -> ir.Model:
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


def _lift_tensors(model: ir.Model, settings: Settings, *, with_constants: bool) -> None:
    """Make initializers of the main graph out of those of subgraphs, and of the Constant nodes that are weights."""
    tensors = {name: value for name, value in tensors_of(model).items() if not value.is_graph_output()}
    # Some converters write every weight as a Constant node.
    has_weights = any(
        not value.producer() and is_float(value) and content(value).size > 1 for value in tensors.values()
    )
    for name, value in tensors.items():
        node, tensor = value.producer(), content(value)
        if node is None:
            is_lifted = value.graph is not model.graph and not value.is_graph_input()
        else:
            is_asked = not has_weights or any(fits(name, glob) for glob in settings.train)
            is_lifted = (
                with_constants and is_float(value) and ((is_asked and tensor.size > 1) or name in settings.train)
            )
        if is_lifted and (graph := value.graph) is not None:
            lifted = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            lifted.metadata_props.update(value.metadata_props)
            value.replace_all_uses_with(lifted)
            if node is None:
                del graph.initializers[value.name or ""]
            else:
                graph.remove(node)
            model.graph.initializers[name] = lifted


def _label_nodes(graph: ir.Graph) -> None:
    """Nodes that are derived from these inherit the labels, for `freeze`, pins, messages and the timeline.

    Training knows values by name, so those of two branches must not share one.
    """
    names: Names[ir.Value] = Names()
    names.holders.update(ir.convenience.create_value_mapping(graph))
    for node in graph.all_nodes():
        if metadata.SOURCE_TYPE not in node.metadata_props:
            node.metadata_props[metadata.SOURCE_TYPE] = node.op_type
            node.metadata_props[metadata.SOURCE_NAME] = node.name or ""
            node.metadata_props[metadata.SOURCE_OUTPUT] = node.outputs[0].name or ""
        for value in (value for value in node.outputs if value.name and node.graph is not graph):
            value.name = names.take(value.name or "", value)


def _what_the_exporter_changed(
    stored: StoredModel, records: pytorch.Records, weights: Mapping[str, Weight]
) -> Iterator[str]:
    if stored.untied:
        yield (
            f"PyTorch's exporter has merged weights that were equal into {listed(stored.untied)}, so each layer gets a "
            f"copy. {_KEEP_THEM}"
        )
    if folded := list(pytorch.folded_batch_norms(stored.model.graph)):
        yield (
            f"PyTorch's exporter has folded batch norm into {len(folded)} of the layers, starting with "
            f"{describe(folded[0])}, so the model trains without it. To keep it, export with optimize=False, or with "
            "dynamo=False and training=TrainingMode.TRAINING."
        )
    named = {name for weight in weights.values() for name in weight.names}
    # What no node's module owns was not used, and the weights of a folded batch norm have been named above.
    lost = [
        name
        for module, names in records.missing().items()
        if not any(each.endswith("running_mean") for each in names)
        for name in names
        if records.is_parameter[name] and name not in named and name.rpartition(".")[0] == module
    ]
    if lost:
        yield (
            f"the file lacks the parameters {listed(lost)}, which therefore do not train. Either the model does not "
            f"use them, or PyTorch's exporter dropped them for adding zero or multiplying by one. {_KEEP_THEM}"
        )


def _add_adapters(prepared: Prepared, records: pytorch.Records, settings: Settings, generator: Generator) -> None:
    rank, splicer = settings.lora or 1, Splicer(prepared.model)
    layers = {value.name or "": (value, uses) for value, uses in linear_layers(prepared.model.graph).items()}
    known = {}
    for name, (value, uses) in layers.items():
        weight = prepared.weights.get(name)
        if value.is_initializer() and (weight is None or weight.kind == "weight"):
            modules = [pytorch.module_of(use.node) for use in uses]
            own = [
                each.removesuffix(".weight") for each in (weight.names if weight else ()) if each.endswith(".weight")
            ]
            names = [*own[:1], *modules, *own, *(weight.names if weight else [name]), *(use.node.name for use in uses)]
            known[name] = Weight(tuple(dict.fromkeys(filter(None, names))), "weight", "an adapter", is_certain=True)
    if not known:
        raise UsageError("`lora=` adapts layers that multiply by a stored matrix, such as Gemm. The model has none.")
    chosen = [name for glob in settings.lora_layers for name in require_named("lora_layers", glob, known, "layer")]
    chosen = chosen or [name for name in known if is_only_linear(*layers[name])]
    frozen = {"kind": "frozen", "reason": "`lora=` trains adapters in its place"}
    prepared.weights = {
        name: replace(weight, **frozen) if weight.kind == "weight" else weight  # type: ignore[arg-type]
        for name, weight in prepared.weights.items()
    }
    for name in (name for name in known if name in chosen):
        uses, layer = layers[name][1], known[name].names[0]
        uses = [use for use in uses if use.is_transposed == uses[0].is_transposed]
        # As PEFT starts them: the first like a new linear layer, and the second at zero.
        bound = 1 / math.sqrt(uses[0].inputs)
        start = generator.derive("lora", layer).numpy().uniform(-bound, bound, (rank, uses[0].inputs))
        down = splicer.initializer(f"{layer}.lora_A", start.astype(np.float32))
        up = splicer.initializer(f"{layer}.lora_B", np.zeros((uses[0].outputs, rank), np.float32))
        adapter = AdapterNames(down.name or "", up.name or "", (settings.lora_alpha or rank) / rank)
        graft(splicer, uses, down, up, adapter.scale)
        prepared.adapters[name] = adapter
        prepared.weights |= {each: replace(known[name], names=(each,)) for each in (adapter.down, adapter.up)}


def _unfold(prepared: Prepared, records: pytorch.Records) -> list[str]:
    weights, initializers = prepared.weights, prepared.model.graph.initializers
    values = [
        initializers[name] for name, weight in weights.items() if weight.kind == "weight" and name in initializers
    ]
    prepared.derived, inexact = unfold(prepared.model, records, values)
    for name, (source, _) in prepared.derived.items():
        while source in prepared.derived:
            source = prepared.derived[source].weight
        old = weights.pop(name)
        new = weights.get(source, replace(old, names=(source,)))
        weights[source] = replace(new, names=(*(each for each in old.names if each not in new.names), *new.names))
    return inexact
