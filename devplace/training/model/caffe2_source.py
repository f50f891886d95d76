"""A Caffe2 net as the subject of training. Of a training net, only the forward pass is used."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from devplace.data import ImageOptions
from devplace.data.samples import Samples
from devplace.editing import strip_training
from devplace.errors import ConversionError
from devplace.export import export, infer_signature, input_names
from devplace.export.signature import make_plan
from devplace.files import ONNX_MODEL, PathLike
from devplace.net import Model, Op, fills
from devplace.net.readers import reader_outputs
from devplace.net.roles.outputs import find_outputs
from devplace.net.roles.training_nets import TrainingNet, without_frees
from devplace.net.versions import Dataflow
from devplace.tensors import Array, InputSpecs, TensorSpec
from devplace.training.model.source import Forward, Labelled

# Where each operator that makes a whole batch's loss has it among its outputs.
_LOSS_OUTPUTS = {"SoftmaxWithLoss": 1, "SpatialSoftmaxWithLoss": 1, "AveragedLoss": 0, "SmoothL1Loss": 0}
_SEED_SUFFIX = "_autogen_grad"


class Caffe2Source:
    def __init__(self, model: Model, rules: Sequence[PathLike]) -> None:
        self._model = model = without_frees(model)
        self._export = partial(export, rules=rules)
        self._roles = TrainingNet(model.net.ops, model.weights)
        self._flow = self._roles.flow
        self.name = model.source or "the net"
        self.files: Sequence[Path] = model.files
        self.outputs = find_outputs(model)
        self.blobs: Collection[str] = self._flow.written

    def losses(self) -> list[str]:
        ops = self._model.net.ops
        seeded = [op.inputs[0] for op in ops if op.inputs and any(blob.endswith(_SEED_SUFFIX) for blob in op.outputs)]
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

    def inputs(self, outputs: Sequence[str], samples: Samples, given: InputSpecs) -> dict[str, TensorSpec]:
        flow = self._flow
        # An init net often fills an input with a dummy, which must not pass for a weight.
        free = flow.free(flow.needed_for(map(flow.final, outputs)))
        dummies = {blob: (None, None) for blob in free if blob in self._model.weights and samples.has(blob)}
        plan = make_plan(self._model, {**dummies, **given}, outputs)
        names = [*plan.inputs, *plan.unknown_inputs]
        names.sort(key=[*reader_outputs(self._model.net), *free, *names].index)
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
                chosen[name] = (wanted.dtype, stored.shape if is_taken else wanted.shape)
        found = infer_signature(self._model, {**dummies, **chosen}, outputs).inputs
        return {name: found[name] for name in names}

    def image_options(self, given: ImageOptions) -> ImageOptions:
        return given.completed_by(self._model.net)

    def forward(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[str]) -> Forward:
        return Forward(self._export(self._model, inputs, outputs, training=True).model, self._weights())

    def save(self, folder: Path, weights: Mapping[str, Array], inputs: Mapping[str, TensorSpec]) -> None:
        deployed = strip_training(_without_random_fills(self._model.with_weights(weights)))
        fed = {name: inputs[name] for name in Dataflow(deployed.net.ops).free() if name in inputs}
        samples = {name: TensorSpec(dtype, (1, *(shape or ())[1:])) for name, (dtype, shape) in fed.items()}
        kept = {name: spec for name, spec in deployed.value_info.items() if name in input_names(deployed)}
        deployed = replace(deployed, value_info={**kept, **samples})
        deployed.save(folder)
        try:
            exported = self._export(deployed, dict.fromkeys(fed, (None, None)))
        except ConversionError:
            exported = self._export(deployed, fed)  # The net does not take images of other sizes.
        exported.save(folder / ONNX_MODEL)

    def _is_looked_up(self, blob: str, stored: TensorSpec) -> bool:
        """Gather takes indices of any shape, so several for a sample are kept as they are."""
        is_index = any(op.type == "Gather" and op.inputs[1:] == (blob,) for op in self._model.net.ops)
        return is_index and (stored.shape or ())[1:] not in ((), (1,))

    def _weights(self) -> set[str]:
        """What the init net makes; but of a net that has an optimizer, only what that updates."""
        ops = self._model.net.ops
        weights = set(Dataflow(self._model.init.ops).written)
        if updated := weights.intersection(blob for position in self._roles.backward for blob in ops[position].outputs):
            statistics = (op.inputs[3:5] for op in ops if op.type == "SpatialBN" and op.inputs[1] in updated)
            weights = updated.union(*statistics)
        fixed = (op.inputs[1:] for op in ops if op.type == "AffineChannel" and not op.args.get("is_learnable"))
        return weights.difference(*fixed)


def _without_random_fills(model: Model) -> Model:
    """The rest was trained beside the values that these gave, and a later run of the init net would draw others."""
    ops: list[Op] = []
    for position, op in enumerate(model.init.ops):
        if fills.is_fill(op) and fills.is_random(op):
            given = fills.fill_ops(op.outputs[0], model.filled(position))
            ops += (replace(each, device_option=op.device_option) for each in given)
        else:
            ops.append(op)
    return replace(model, init=replace(model.init, ops=tuple(ops)))


def _flattens_to(stored: TensorSpec, wanted: TensorSpec) -> bool:
    """FC takes a sample of any shape that has the right number of values."""
    sizes = [dim for dim in (stored.shape or ())[1:] if isinstance(dim, int)]
    return len(sizes) > 1 and wanted.shape is not None and wanted.shape[1:] == (math.prod(sizes),)
