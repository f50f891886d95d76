"""A Caffe2 net as the subject of training. Of a training net, only the forward pass is used."""

import contextlib
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from devplace.data import ImageOptions
from devplace.data.layouts import SampleLayout
from devplace.data.samples import Samples
from devplace.editing import strip_training
from devplace.errors import ConversionError, DevplaceWarning, TrainingError, UsageError
from devplace.export import Export, export, infer_signature, input_names
from devplace.export.signature import make_plan
from devplace.files import ONNX_MODEL, PathLike
from devplace.graph.files import load_onnx
from devplace.graph.splicing import Splicer
from devplace.net import Model, Net, load
from devplace.net.copies import originals
from devplace.net.readers import reader_outputs
from devplace.net.roles.outputs import find_outputs
from devplace.net.roles.training_nets import TrainingNet, without_frees
from devplace.net.versions import Dataflow
from devplace.tensors import Array, InputSpecs, TensorSpec
from devplace.training.model.caffe2_nets import one_replica, with_shared_states, with_trained_weights
from devplace.training.model.layouts import of_net
from devplace.training.model.source import Forward, Labelled
from devplace.training.model.trainable import Trainable
from devplace.training.model.verifying import require_outputs, run
from devplace.training.model.weights import Weight, listed, overruled
from devplace.training.settings import Settings

# Where each operator that makes a whole batch's loss has it among its outputs.
_LOSS_OUTPUTS = {"SoftmaxWithLoss": 1, "SpatialSoftmaxWithLoss": 1, "AveragedLoss": 0, "SmoothL1Loss": 0}
_SEED_SUFFIX = "_autogen_grad"


class Caffe2Source:
    written: Sequence[str] = (ONNX_MODEL, "predict_net.pb", "init_net.pb", "value_info.json")

    def __init__(self, model: Model, rules: Sequence[PathLike], settings: Settings, *, as_released: bool) -> None:
        if settings.lora is not None:
            raise UsageError("`lora=` adapts ONNX models. Convert the net with `devplace convert`, and train that.")
        self.whole = model = without_frees(model)
        """The net as it was given, with its optimizer's operators and all of its replicas."""
        named = settings.loss if isinstance(settings.loss, str) else settings.output
        model, self.replicas = (model, 1) if as_released else one_replica(model, named)
        model = with_shared_states(model)
        self._model, self._settings, self.weights = model, settings, model.weights
        self._originals = {} if as_released else originals(model.init)
        self._export = partial(export, rules=rules)
        self._roles = TrainingNet(model.net.ops, model.weights)
        self._flow = self._roles.flow
        self.name = model.source or "the net"
        self.files: Sequence[Path] = model.files
        self.net: Net | None = model.net
        self.as_released = as_released
        self.outputs = find_outputs(model)
        self.blobs: Collection[str] = self._flow.written
        self.catalogue = overruled(self._catalogue(), settings.train)
        self._inputs: Mapping[str, TensorSpec] = {}
        self._trained_outputs: Sequence[str] = ()
        self._saved_weights: Mapping[str, Array] = {}

    def losses(self) -> list[str]:
        ops = self._model.net.ops
        seeded = [op.inputs[0] for op in ops if op.inputs and any(blob.endswith(_SEED_SUFFIX) for blob in op.outputs)]
        # data_parallel_model starts the backward pass itself, under another name.
        fills = (op for op in ops if op.type == "ConstantFill" and op.inputs and op.args.get("value") == 1)
        seeded += [op.inputs[0] for op in fills if op.outputs == (f"{op.inputs[0]}_grad",)]
        if seeded or "loss" in self.blobs:
            return seeded or ["loss"]
        # A loss that other operators go on with is a part of one, which only the user can name.
        made = [
            version
            for op, writes in zip(ops, self._flow.writes, strict=True)
            if op.type in _LOSS_OUTPUTS
            for version in writes[_LOSS_OUTPUTS[op.type] :][:1]
        ]
        readers = (position for version in made for position in self._flow.consumers.get(version, ()))
        further = [blob for position in readers for blob in ops[position].outputs]
        return list(dict.fromkeys([*(version.blob for version in made), *further]))

    def labelled(self, loss: str) -> Labelled | None:
        flow, ops = self._flow, self._model.net.ops
        for position in reversed(flow.needed_for([flow.final(loss)])):
            op = ops[position]
            if op.type == "LabelCrossEntropy":
                scores = flow.reads[position][0]
            elif op.type == "SoftmaxWithLoss" and not op.args.get("label_prob") and op.args.get("axis", 1) == 1:
                scores = flow.writes[position][0]
            else:
                continue
            labels = flow.reads[position][1]
            # A placed net reads a copy of its labels.
            while labels.number and ops[flow.producer[labels]].type.startswith(("Copy", "StopGradient")):
                labels = flow.reads[flow.producer[labels]][0]
            is_fed = not labels.number or labels.blob in reader_outputs(self._model.net)
            return Labelled(scores.blob, 1, labels.blob) if is_fed and scores == flow.final(scores.blob) else None
        return None

    def input_ranks(self, outputs: Sequence[str]) -> dict[str, int | None]:
        plan = make_plan(self._model, {}, outputs)
        ranks = {name: None if shape is None else len(shape) for name, (_, shape) in plan.inputs.items()}
        return {name: ranks.get(name) for name in self._in_order([*plan.inputs, *plan.unknown_inputs], outputs)}

    def layouts(self) -> dict[str, SampleLayout]:
        return of_net(self._model.net.ops, self._flow)

    def inputs(self, outputs: Sequence[str], samples: Samples, given: InputSpecs) -> dict[str, TensorSpec]:
        # An init net often fills an input with a dummy, which must not pass for a weight.
        dummies = {blob: (None, None) for blob in self._free(outputs) if blob in self.weights and samples.has(blob)}
        plan = make_plan(self._model, {**dummies, **given}, outputs)
        names = self._in_order([*plan.inputs, *plan.unknown_inputs], outputs)
        chosen = {**given}
        for position, name in enumerate(names):
            wanted, declared = plan.inputs.get(name), self._model.value_info.get(name)
            if name in given or (stored := samples.stored(name, position, decode=wanted is None)) is None:
                if name not in given and declared is not None and declared.shape and wanted is not None:
                    chosen[name] = (wanted.dtype, ("N", *declared.shape[1:]))  # Images are cut to this size.
            elif wanted is None:
                chosen[name] = (np.float32 if stored.dtype.kind == "f" else stored.dtype, stored.shape)
            else:
                is_taken = _flattens_to(stored, wanted) or self._is_looked_up(name, stored)
                is_taken |= not samples.layouts[name].is_plain and _has_the_sizes(stored, wanted)
                chosen[name] = (wanted.dtype, stored.shape if is_taken else wanted.shape)
        found = infer_signature(self._model, {**dummies, **chosen}, outputs).inputs
        specs = {name: found[name] for name in names}
        if samples.varies:
            dynamic = {name: _dynamic(specs[name], plan.inputs.get(name)) for name in names if name not in given}
            with contextlib.suppress(ConversionError), warnings.catch_warnings(action="ignore"):
                self._export(self._model, specs | dynamic, outputs, training=True)
                specs |= dynamic
        return specs

    def image_options(self, given: ImageOptions) -> ImageOptions:
        return given.completed_by(self._model.net)

    def forward(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[str]) -> Forward:
        self._inputs, self._trained_outputs = inputs, outputs
        model = self._export(self._model, inputs, outputs, training=True).model
        _join_copies(model.graph, self._originals)
        for value in list(model.graph.outputs) if self.replicas > 1 else ():
            if value.name in self.losses() and (node := value.producer()) is not None:
                # The net follows the sum of its replicas' losses, and this one stands for them all.
                end = (splicer := Splicer(model)).reopen(node, value.index() or 0)
                total = splicer.before(end, "Mul", value, np.float32(self.replicas))
                total.type, total.shape = value.type, value.shape
                end.replace_input_with(0, total)
        return Forward(model, self.catalogue)

    def require_savable(self, trainable: Trainable, outputs: Sequence[str]) -> None:
        self._trained_outputs = outputs
        deployed = self._deployed(self._model)
        converted = self._flow.needed_for(map(self._flow.final, outputs))
        is_proved = {each.blob for at in converted for each in self._flow.writes[at]} >= {
            *deployed.net.external_outputs
        }
        messages = []
        if not is_proved and (found := self._exported(deployed))[1]:
            messages.append(f"{ONNX_MODEL} will end at {listed(found[0].outputs)}, because {found[1]}")
        kept = {self._original(blob) for blob in Dataflow(deployed.net.ops).free()}
        if lost := [name for name in trainable.parameters if name not in kept]:
            messages.append(f"{listed(lost)} train, but serve only the loss, so the saved net will lack them.")
        for message in messages:
            warnings.warn(message, DevplaceWarning, stacklevel=2)

    def result(self, weights: Mapping[str, Array], notes: Mapping[str, str] | None = None) -> Model:
        return self._deployed(with_trained_weights(self._model, weights, self._originals))

    def save(self, folder: Path, weights: Mapping[str, Array], notes: Mapping[str, str] | None = None) -> None:
        deployed, self._saved_weights = self.result(weights), weights
        exported = self._exported(deployed)[0]
        exported.model.metadata_props.update(notes or {})
        deployed.save(folder)
        exported.save(folder / ONNX_MODEL)

    def verify(self, folder: Path, batch: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        net, exported = load(folder / "predict_net.pb", folder / "init_net.pb"), load_onnx(folder / ONNX_MODEL)
        flow = Dataflow(net.net.ops)
        fed = {*self._inputs, *Dataflow(net.init.ops).written}
        names = [value.name or "" for value in exported.graph.outputs if value.name in flow.written]
        names = [name for name in names if fed.issuperset(flow.free(flow.needed_for([flow.final(name)])))]
        expected = {name: outputs[name] for name in names if name in outputs}
        with warnings.catch_warnings(action="ignore", category=DevplaceWarning):
            if not expected and (names := [name for name in names if name in self.blobs]):
                # The trainer computed only a loss, which is not deployed, so its graph is asked for the predictions.
                expected = run(self._trainers_graph(names), batch)
            if expected:
                specs = {name: spec for name, spec in self._inputs.items() if name in flow.free()}
                require_outputs(
                    folder / "predict_net.pb", self._export(net, specs, list(expected)).model, batch, expected
                )
                require_outputs(folder / ONNX_MODEL, exported, batch, expected)

    def _trainers_graph(self, outputs: Sequence[str]) -> ir.Model:
        model = self._export(self._model, self._inputs, outputs, training=True).model
        _join_copies(model.graph, self._originals)
        for name in self._saved_weights.keys() & model.graph.initializers.keys():
            model.graph.initializers[name].const_value = ir.Tensor(self._saved_weights[name], name=name)
        return model

    def _predictions(self) -> list[str]:
        return [name for name in self._trained_outputs if name not in (*self.losses(), self._settings.loss)]

    def _deployed(self, model: Model) -> Model:
        """The net for inference, which computes what was trained even where the net does not declare that."""
        deployed = strip_training(model)
        written = Dataflow(deployed.net.ops).written
        if missing := [name for name in self._predictions() if name not in written]:
            deployed = strip_training(model, [*deployed.net.external_outputs, *missing])
        fed = {name: self._inputs[name] for name in Dataflow(deployed.net.ops).free() if name in self._inputs}
        samples = {
            name: TensorSpec(dtype, (1, *shape[1:]))
            for name, (dtype, shape) in fed.items()
            if shape and all(isinstance(size, int) for size in shape[1:])
        }
        kept = {name: spec for name, spec in deployed.value_info.items() if name in input_names(deployed)}
        return replace(deployed, value_info={**kept, **samples})

    def _exported(self, deployed: Model) -> tuple[Export, str]:
        """With dynamic sizes if the net takes them; and whole, or else up to what was trained, with the reason."""
        fed = {name: self._inputs[name] for name in Dataflow(deployed.net.ops).free() if name in self._inputs}
        first = None
        for outputs in (None, *filter(None, [self._predictions()])):
            for inputs in (dict.fromkeys(fed, (None, None)), fed):
                try:
                    return self._export(deployed, inputs, outputs), str(first) if outputs else ""
                except ConversionError as error:
                    first = first if outputs else error
        raise TrainingError(f"the trained net could not be saved as {ONNX_MODEL}, because {first}") from first

    def _original(self, blob: str) -> str:
        return self._originals.get(blob, blob)

    def _free(self, outputs: Sequence[str]) -> list[str]:
        return self._flow.free(self._flow.needed_for(map(self._flow.final, outputs)))

    def _in_order(self, inputs: list[str], outputs: Sequence[str]) -> list[str]:
        return sorted(inputs, key=[*reader_outputs(self._model.net), *self._free(outputs), *inputs].index)

    def _is_looked_up(self, blob: str, stored: TensorSpec) -> bool:
        """Gather takes indices of any shape, so several for a sample are kept as they are."""
        is_index = any(op.type == "Gather" and op.inputs[1:] == (blob,) for op in self._model.net.ops)
        return is_index and (stored.shape or ())[1:] not in ((), (1,))

    def _catalogue(self) -> dict[str, Weight]:
        """What the init net makes; but of a net that has an optimizer, only what that updates is a weight."""
        ops, original = self._model.net.ops, self._original
        names: dict[str, list[str]] = {}
        for blob in Dataflow(self._model.init.ops).written:
            names.setdefault(original(blob), [original(blob)]).extend([blob] if blob in self._originals else [])
        constants = {}
        if updated := names.keys() & {original(blob) for each in self._roles.backward for blob in ops[each].outputs}:
            statistics = (op.inputs[3:5] for op in ops if op.type == "SpatialBN" and original(op.inputs[1]) in updated)
            updated.update(original(blob) for pair in statistics for blob in pair)
            constants = dict.fromkeys(names.keys() - updated, "the net's optimizer does not update it")
        for op in ops:
            if op.type == "AffineChannel" and not op.args.get("is_learnable"):
                constants |= dict.fromkeys(map(original, op.inputs[1:]), "its AffineChannel lacks is_learnable")
        reason = "the net's optimizer updates it" if updated else "the init net makes it"
        return {
            name: Weight(tuple(aliases), "constant" if name in constants else "weight", constants.get(name, reason))
            for name, aliases in names.items()
        }


def _join_copies(graph: ir.Graph, original_of: Mapping[str, str]) -> None:
    """A placed net has a weight on each device that reads it, and they train as one."""
    for name in [name for name in graph.initializers if name in original_of]:
        copy = graph.initializers.pop(name)
        if original_of[name] in graph.initializers:
            copy.replace_all_uses_with(graph.initializers[original_of[name]])
        else:
            copy.name = original_of[name]
            graph.register_initializer(copy)


def _dynamic(spec: TensorSpec, wanted: TensorSpec | None) -> TensorSpec:
    """With every size dynamic that the net's weights do not fix."""
    shape = spec.shape or ()
    fixed = wanted.shape if wanted and wanted.shape and len(wanted.shape) == len(shape) else [None] * len(shape)
    sizes = zip(shape, fixed, strict=True)
    return spec._replace(
        shape=tuple(own if isinstance(own, str) else x if isinstance(x, int) else None for own, x in sizes)
    )


def _has_the_sizes(stored: TensorSpec, wanted: TensorSpec) -> bool:
    """What the net seems to take may have its batch elsewhere, or lack an axis of size 1."""
    sizes = [[size for size in spec.shape or () if isinstance(size, int) and size != 1] for spec in (stored, wanted)]
    return set(sizes[1]) <= set(sizes[0])


def _flattens_to(stored: TensorSpec, wanted: TensorSpec) -> bool:
    """FC takes a sample of any shape that has the right number of values."""
    sizes = [dim for dim in (stored.shape or ())[1:] if isinstance(dim, int)]
    return len(sizes) > 1 and wanted.shape is not None and wanted.shape[1:] == (math.prod(sizes),)
