"""A model, a loss and a dataset, checked against each other and made into one forward graph."""

import math
import warnings
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from devplace.data import Dataset
from devplace.data.samples import Samples
from devplace.devices import CPU, Device
from devplace.errors import DataError, DevplaceWarning, UsageError, suggestion
from devplace.files import array_chunks
from devplace.graph import Builder, metadata
from devplace.graph.nodes import describe
from devplace.tensors import Array, InputSpecs, TensorSpec
from devplace.training import losses
from devplace.training.losses import Classes, Objective
from devplace.training.model.source import Labelled, Source
from devplace.training.model.trainable import find_trainable
from devplace.training.passes import sizing
from devplace.training.settings import Settings

LOSS = "training/loss"

_TARGET_NAMES = ("label", "labels", "target", "targets", "y")
_LABELS_AT_A_TIME = 1 << 22
_ANY_FLOATS = TensorSpec(np.dtype(np.float32), None)


class Task:
    def __init__(self, source: Source, samples: Samples, settings: Settings, given: InputSpecs, ranks: int) -> None:
        self.source = source
        kind, root = _choose_loss(source, settings)
        labelled = source.labelled(root) if kind is None else None
        outputs = list(dict.fromkeys([root, *([labelled.scores] if labelled else [])]))
        inputs = source.inputs(outputs, samples, given)
        target = "" if kind is None else settings.target or _find_target(samples, inputs)
        dataset = samples.fit({**inputs, **({target: _ANY_FLOATS} if target and target not in inputs else {})})
        self.columns = dataset.specs
        """What the graph is fed with."""
        self._model, weights = source.forward({name: self.columns[name] for name in inputs}, outputs)
        self.planned_device = _take_plan(self._model.graph)

        size = sizing.fixed_batch(self._model) or math.ceil(min(settings.batch_size, len(dataset)) / ranks)
        g = sizing.sized(self._model, self.columns, size)
        if kind is None:
            self.objective = _own_loss(g, root, labelled)
            if (parts := ranks * settings.accumulate) > 1 and losses.is_sum(g[root]):
                message = (
                    f"the loss {root!r} ends in a sum. Ranks and accumulated batches are averaged, so a sum over the "
                    f"batch and its gradient come out {parts} times smaller than in one batch. Make it a mean."
                )
                warnings.warn(message, DevplaceWarning, stacklevel=2)
        else:
            kind = kind or _guess_loss(g, root, target, samples, self.columns[target], size)
            self.objective, dtype = losses.attach(kind, g[root], size, target, self.columns[target])
            if target not in inputs:
                self.columns[target] = self.columns[target]._replace(dtype=dtype)
        self.dataset = dataset.fit(self.columns)

        graph = self._model.graph
        value = ir.convenience.create_value_mapping(graph, include_subgraphs=False)[self.objective.value]
        self.trainable = find_trainable(graph, value, weights, settings.freeze)
        self.masks = sizing.mask_inputs(self._model, self.columns, self.trainable.dropouts, size)
        _warn_of_nested_layers(graph)

    def sized(self, size: int, variables: Iterable[str]) -> Builder:
        """The graph for `size` samples, with no outputs yet. These weights, and the target, are inputs."""
        g = sizing.sized(self._model, self.columns, size, variables)
        declared = {value.name for value in g.model.graph.inputs}
        for name, spec in self.columns.items():
            if name not in declared:
                g.input(name, spec.dtype, sizing.sized_shape(spec, size))
        return g

    def require_sizes(self, sizes: Iterable[int]) -> None:
        """Raise now if the model cannot take one of these numbers of samples."""
        if sizing.fixed_batch(self._model) is not None:
            for size in filter(None, sizes):
                self.sized(size, ())

    def held_out(self, samples: Samples) -> Dataset:
        dataset = samples.fit(self.columns)
        if dataset.classes and self.dataset.classes and dataset.classes != self.dataset.classes:
            raise DataError(
                f"{dataset.name} and {self.dataset.name} have folders for different classes, so their labels "
                "differ in meaning. Give both the same folders."
            )
        return dataset

    def check_labels(self, dataset: Dataset, rows: range) -> None:
        """Raise if one of these samples has a label that is not a class of the net."""
        if (classes := self.objective.classes) is None:
            return
        labels = dataset.select([classes.labels])
        stride = max(1, _LABELS_AT_A_TIME // labels.take([0])[classes.labels].size)
        for start in range(rows.start, rows.stop, stride):
            values = labels.take(np.arange(start, min(start + stride, rows.stop)))[classes.labels]
            if (wrong := ((values < 0) | (values >= classes.count)) & (values != classes.ignored)).any():
                place = tuple(np.argwhere(wrong)[0])
                raise DataError(
                    f"{dataset.name}: the label {values[place]} of sample {start + place[0]} is out of "
                    f"range: the net has {classes.count} classes, so labels run from 0 to "
                    f"{classes.count - 1}. Renumber the labels, or give the net a new head with `devplace edit`."
                )

    def arrays(self, names: Iterable[str]) -> dict[str, Array]:
        """These weights as the model came with them."""
        tensors = {name: self._model.graph.initializers[name].const_value for name in names}
        return {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}

    def shapes(self, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays(names).items()}

    def checksum(self, names: Iterable[str]) -> str:
        total = 0
        for array in self.arrays(sorted(names)).values():
            for chunk in array_chunks(array):
                total = zlib.crc32(chunk.view(np.uint8).data, total)
        return f"checksum {total:08x}"

    def fingerprint(self) -> str:
        """Of the graph and all of its weights."""
        graph = self._model.graph
        nodes = [
            (node.op_type, [v and v.name for v in node.inputs], *map(str, node.attributes.values())) for node in graph
        ]
        structure = zlib.crc32(ascii(nodes).encode())
        return f"{len(nodes)} nodes ({structure:08x}), weights of {self.checksum(graph.initializers)}"


def _choose_loss(source: Source, settings: Settings) -> tuple[str | None, str]:
    """The kind of loss to attach, and to which blob. None for a loss of the net; empty where the data must tell."""
    loss = settings.loss
    if loss is None and settings.output is None and settings.target is None and (own := source.losses()):
        if len(own) > 1:
            raise UsageError(f"{source.name} has several losses: {_listed(own)}. Choose one with --loss.")
        loss = own[0]
    if loss is not None and (loss not in losses.ATTACHED or (loss in source.blobs and settings.output is None)):
        if loss not in source.blobs:
            hint = suggestion(loss, [*source.blobs, *losses.ATTACHED]) or " Give a blob, cross-entropy or mse."
            raise UsageError(f"the loss {loss!r} is not a blob of {source.name}.{hint}")
        if settings.output is not None or settings.target is not None:
            raise UsageError(
                f"the loss {loss!r} is the net's own, so it takes no --output or --target. Leave them out."
            )
        return None, loss
    outputs = [name for name in source.outputs if name not in source.losses()]
    if settings.output is None and len(outputs) != 1:
        raise UsageError(
            f"{source.name} has the outputs {_listed(outputs) or 'of a loss only'}. "
            "Name the one to train with --output, or name a loss of the net with --loss."
        )
    output = settings.output or outputs[0]
    if output not in source.blobs:
        raise UsageError(f"the output {output!r} is not a blob of {source.name}.{suggestion(output, source.blobs)}")
    return loss or "", output


def _find_target(samples: Samples, inputs: Mapping[str, TensorSpec]) -> str:
    fed = {*inputs, *(name.rpartition("/")[2] for name in inputs)}
    spare = [name for name in samples.columns if name not in fed]
    if likely := [name for name in _TARGET_NAMES if name in spare] or (spare if len(spare) == 1 else []):
        return likely[0]
    samples.fit(inputs)  # If the inputs are missing too, that is the better message.
    raise DataError(
        f"cannot tell which array of {samples.name} the net should predict: it has {_listed(samples.columns)}. "
        "Name one `label`, or choose one with --target."
    )


def _guess_loss(g: Builder, output: str, target: str, samples: Samples, column: TensorSpec, size: int) -> str:
    shape = g[output].known_shape or ()
    if losses.is_softmax(g[output]) or math.prod(sizing.sized_shape(column, size)) != math.prod(
        dim for dim in shape if isinstance(dim, int)
    ):
        return losses.CROSS_ENTROPY
    stored = samples.stored(target, 1, decode=True)
    if stored is None or stored.dtype.kind != "f":
        raise UsageError(
            f"{target!r} has a whole number for each value of {output!r}, which may be meant in two ways. "
            "Pass --loss mse or --loss cross-entropy."
        )
    return losses.MSE


def _own_loss(g: Builder, name: str, labelled: Labelled | None) -> Objective:
    loss = g[name]
    if loss.dtype.kind != "f":
        raise UsageError(f"the loss {name!r} is {loss.spec}, and a loss must be a float. Choose another.")
    if losses.is_softmax(loss):
        raise UsageError(
            f"{name!r} comes from a Softmax, so it is a prediction and not a loss. To train it against the labels, "
            "name it with --output instead."
        )
    classes = None
    if labelled and isinstance(count := g[labelled.scores].dim(labelled.axis), int):
        fits = g[labelled.scores].size() == count * g[labelled.labels].size()
        classes = Classes(labelled.scores, labelled.axis, count, labelled.labels, labelled.ignored) if fits else None
    is_single = loss.known_shape is not None and all(dim == 1 for dim in loss.known_shape)
    return Objective(None, name, f"{'' if is_single else 'the mean of '}the blob {name!r}", classes=classes)


def _take_plan(graph: ir.Graph) -> Device | None:
    """The accelerator that a placed model names. A model that is placed on the CPU as a whole pins nothing."""
    planned = [device for node in graph if (device := node.metadata_props.get(metadata.DEVICE))]
    if accelerators := [device for device in planned if Device.parse(device).kind != CPU.kind]:
        return Device.parse(accelerators[0])
    for node in graph.all_nodes() if len(planned) == len(graph) else ():
        for key in metadata.PIN_KEYS:
            node.metadata_props.pop(key, None)
    return None


def _warn_of_nested_layers(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if node.graph is not graph and node.op_type in ("Dropout", "BatchNormalization"):
            message = f"{describe(node)} is inside a branch or a loop, where it stays in inference mode."
            warnings.warn(message, DevplaceWarning, stacklevel=2)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, list(names)[:10]))
