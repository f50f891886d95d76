"""A model, a loss and some samples, checked against each other and made into one forward graph for all shapes."""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from devplace import tracing
from devplace.data import Dataset
from devplace.data.conforming import conform
from devplace.data.dataset import column_for
from devplace.data.layouts import BY_SHAPE
from devplace.data.pixels import Normalization, as_bytes
from devplace.data.ragged import RAGGED, Ragged
from devplace.data.samples import Samples
from devplace.devices import CPU, Device
from devplace.errors import DataError, DevplaceError, DevplaceWarning, TrainingError, UsageError, suggestion
from devplace.files import array_chunks
from devplace.graph import Builder, Value, metadata
from devplace.graph.nodes import describe
from devplace.tensors import Array, Dim, InputSpecs, TensorSpec
from devplace.training.losses import AROUND
from devplace.training.model.source import Source
from devplace.training.model.trainable import find_trainable
from devplace.training.model.weights import listed
from devplace.training.objective.attaching import Target
from devplace.training.objective.building import COUNTS, MEANS, build_objective
from devplace.training.objective.numpy_functions import graph_type
from devplace.training.objective.terms import OWN, choose_terms, find_target, predictions
from devplace.training.passes.batch import BATCH
from devplace.training.passes.dropout import find_dropouts
from devplace.training.passes.pixels import take_bytes
from devplace.training.passes.shapes import mark_batch, with_shapes
from devplace.training.passes.statistics import lone_value_norms
from devplace.training.probe import Probe
from devplace.training.settings import Settings

PROBED_SAMPLES = 3
BYTE_DEVICES = ("cuda",)
"""WebGPU's provider would convert bytes on the CPU."""

_LABELS_AT_A_TIME = 1 << 22
_ANY_FLOATS = TensorSpec(np.dtype(np.float32), None)


class Task:
    """`for_metrics` keeps all the model's predictions and all the data's arrays, and not only what the loss reads."""

    def __init__(
        self, source: Source, samples: Samples, settings: Settings, given: InputSpecs, *, for_metrics: bool = False
    ) -> None:
        self.source, self.sizes_vary, self.for_metrics = source, samples.varies, for_metrics
        self.layouts = layouts = samples.layouts
        self.byte_inputs: Mapping[str, Normalization] = {}
        """The inputs that the training graphs take as bytes. Known once the first of them is built."""
        self._offered_bytes: Mapping[str, Normalization] = {}
        terms = choose_terms(source, settings)
        labelled = [each for term in terms if term.kind == OWN and (each := source.labelled(term.outputs[0]))]
        named = [*(name for term in terms for name in term.outputs), *(each.scores for each in labelled)]
        self.outputs = list(dict.fromkeys([*named, *(predictions(source) if for_metrics else ())]))
        inputs = source.inputs(self.outputs, samples, given)
        terms = [t._replace(target=t.target or find_target(samples, inputs)) if t.is_attached else t for t in terms]
        targets = {term.target: _ANY_FLOATS for term in terms if term.target and term.target not in inputs}
        dataset = samples.fit({name: layouts[name].by_sample(spec) for name, spec in inputs.items()} | targets)
        found = {name: dataset.specs[name] for name in inputs}
        fed = inputs if samples.varies else {name: layouts[name].fed_spec(spec) for name, spec in found.items()}
        forward = source.forward(fed, self.outputs)
        self.planned_device = _take_plan(forward.model.graph)
        weights = {name for name, weight in forward.weights.items() if weight.kind != "constant"}
        self.graph_checksum = _structure_checksum(forward.model.graph, weights)
        self._fixed = forward.fixed_batch
        self.batch: int | str = self._fixed[0] if self._fixed else BATCH
        """The size of the inputs' batch axis."""

        count = self._fixed[0] if self._fixed else PROBED_SAMPLES
        rows = np.arange(count) % len(dataset)
        example = dataset.take(rows)
        shapes = {name: self.declared(name, spec) for name, spec in found.items()}
        g = with_shapes(forward.model, shapes, self.outputs)
        for name in [name for name in inputs if not layouts[name].lengths][:1]:
            mark_batch(g[name].ir, layouts[name].axis)
        columns = _Columns(g, self, samples, found, example)
        probe = Probe(
            lambda rows: {key: layouts[key].fed(example[key][rows]) for key in inputs}, count, settings.threads or 1
        )
        self.objective = build_objective(g, terms, labelled, weights, columns, probe, settings)
        if for_metrics:
            columns.add_the_rest()
        self.columns, self.feeds = columns.specs, columns.feeds
        """The arrays that a batch must have, and which of them feeds each input of the graph."""
        self.dataset = (dataset if list(self.columns) == list(dataset.specs) else samples).fit(self.columns)
        self._example = self.dataset.take(rows)
        layouts.require_lengths(self._example, self.dataset.name, rows)
        self._turned = [(name, layouts[column]) for name, column in self.feeds.items() if not layouts[column].is_plain]
        self._probe = Probe(
            lambda rows: self.fed({key: x[rows] for key, x in self._example.items()}), count, settings.threads or 1
        )

        self.model = g.finish()
        self.trainable = find_trainable(self.model.graph, g[MEANS].ir, forward.weights, settings.freeze)
        self.dropouts = find_dropouts(g, self.trainable.dropouts)
        self.lone_value_norms = lone_value_norms(g, self.trainable.batch_norms)
        _warn_of_nested_norms(self.model.graph, self.trainable.batch_norms if settings.sync_batch_norm else ())
        self._check_layouts(settings)
        source.require_savable(self.trainable, self.outputs)

    def fed(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """A batch, whose columns have their samples first, as the graph's inputs take it."""
        fed = {name: arrays[column] for name, column in self.feeds.items()}
        for name, layout in self._turned:
            fed[name] = layout.fed(fed[name])
        return fed

    def offer_bytes(self) -> Dataset:
        """The dataset with its pixels as bytes, which a loader promises to train on if there are `byte_inputs`."""
        checked = {check.input for check in self.objective.checks}
        plain = [name for name, column in self.feeds.items() if name == column and self.layouts[name].is_plain]
        graph_outputs = {value.name for value in self.model.graph.outputs}
        names = [name for name in plain if name not in checked | graph_outputs]
        dataset, self._offered_bytes = as_bytes(self.dataset, names)
        return dataset

    def read_bytes(self, g: Builder, device: Device) -> Builder:
        """Make a training graph take the pixels that are offered as bytes, where they have a bus to cross."""
        self.byte_inputs = self._offered_bytes if device.kind in BYTE_DEVICES else {}
        return take_bytes(g, self.byte_inputs)

    def fed_shapes(self, size: int) -> tuple[tuple[Dim, ...], ...]:
        """Of the graph's inputs, for so many samples like the first."""
        return tuple(self.layouts[key].fed_shape(self._example[key].shape, size) for key in self.feeds.values())

    def dynamic(self, shapes: Iterable[tuple[Dim, ...]], *, keeps_sizes: bool) -> tuple[tuple[Dim, ...], ...]:
        """These shapes of the graph's inputs with a dynamic batch; and with every size dynamic, unless it is kept."""
        found = []
        for column, shape in zip(self.feeds.values(), shapes, strict=True):
            layout, sizes = self.layouts[column], [size if keeps_sizes else None for size in shape]
            sizes[layout.axis] = None if layout.lengths else self.batch
            found.append(tuple(sizes))
        return tuple(found)

    def declared(self, name: str, spec: TensorSpec) -> tuple[Dim, ...]:
        """The shape of the input that this column feeds."""
        sizes = tuple(None if self.sizes_vary else size for size in spec.shape or ())
        return self.layouts[name].fed_shape(sizes, self.batch)

    def fit(self, arrays: Mapping[str, Array], name: str = "the batch") -> dict[str, Array]:
        """The columns of one batch, with their types, and with their shapes and targets checked."""
        fitted = {key: conform(key, arrays[column_for(key, arrays, name)], spec) for key, spec in self.columns.items()}
        if len(sizes := {len(array): key for key, array in fitted.items()}) > 1:
            told = ", ".join(f"{key!r} has {size}" for size, key in sizes.items())
            raise DataError(f"the arrays of {name} differ in their number of samples: {told}. Put the batch first.")
        self.require_sizes(sizes)
        self.layouts.require_lengths(fitted, name)
        self.check_targets(fitted, name)
        return fitted

    def check_targets(self, arrays: Mapping[str, Array], name: str, first: int = 0) -> bool:
        """Raise if the loss cannot take these targets. Tells whether it ignores any."""
        ignores = False
        for check in self.objective.checks:
            column: Any = arrays[self.feeds[check.input]]
            values, wrong = check.wrong(targets := column.values if isinstance(column, Ragged) else column)
            if wrong.any():
                place = tuple(np.argwhere(wrong)[0])
                sample = place[0] if targets is column else column.offsets.searchsorted(place[0], "right") - 1
                problem = check.problem.format(value=f"{values[place]:g}", sample=first + sample)
                raise DataError(f"{name}, in {self.feeds[check.input]!r}: {problem}")
            ignores |= check.ignored is not None and bool((targets == check.ignored).any())
        return ignores

    def check_dataset(self, dataset: Dataset, rows: range) -> bool:
        """As `check_targets`, for these samples. Their other arrays are not read."""
        if not self.objective.checks:
            return False
        targets = dataset.select(dict.fromkeys(self.feeds[check.input] for check in self.objective.checks))
        stride = max(1, _LABELS_AT_A_TIME // max(1, sum(array.size for array in targets.take([0]).values())))
        pieces = (rows[start : start + stride] for start in range(0, len(rows), stride))
        return sum(self.check_targets(targets.take(np.asarray(piece)), dataset.name, piece[0]) for piece in pieces) > 0

    def require_sizes(self, sizes: Iterable[int]) -> None:
        """Raise if the model cannot take one of these numbers of samples."""
        for size in sizes if self._fixed else ():
            if self._fixed and size not in (0, self._fixed[0]):
                raise TrainingError(
                    f"the model takes batches of exactly {self._fixed[0]}, as {self._fixed[1]}, and a rank "
                    f"would get {size} samples. Export it with a dynamic batch size, or give each rank "
                    f"{self._fixed[0]} at a time and use `accumulate=`."
                )

    def warn_of_coupling(self, ranks: int, accumulate: int) -> None:
        """Warn if the loss of a batch is not the weighted mean of the losses of its parts."""
        parts = accumulate * (1 if self.objective.gathers else ranks)
        if parts == 1 or self._fixed:
            return
        self.check_targets(self._example, self.dataset.name)
        rows = np.arange(self._probe.size)
        whole, *pieces = self._losses([rows, rows[:1], rows[1:]])
        joined = sum(each[MEANS] * each[COUNTS] for each in pieces) / np.maximum(sum(e[COUNTS] for e in pieces), 1e-30)
        if np.allclose(joined, whole[MEANS], 1e-3, 1e-7) or not np.isfinite(whole[MEANS]).all():
            return
        if np.allclose(sum(each[MEANS] for each in pieces), whole[MEANS], 1e-3, 1e-7):
            problem = (
                "ends in a sum. Ranks and accumulated batches are averaged, so a sum over the batch and its gradient "
                f"come out {parts} times smaller than in one batch. Make it a mean."
            )
        else:
            problem = (
                "couples the samples of a batch: it is not the mean of its parts. Each rank and each accumulated batch "
                "sees only its own samples, so it differs from the loss of one large batch. Between ranks, a loss "
                "function can join them with devplace.training.losses.all_gather."
            )
        warnings.warn(f"the loss, {self.objective.description}, {problem}", DevplaceWarning, stacklevel=2)

    def count(self, fed: Mapping[str, Array]) -> Array:
        """How many things each of the loss's means is over, without running the model."""
        return self._counter({**fed, **{name: floats(fed[name]) for name, floats in self.byte_inputs.items()}})[COUNTS]

    def verify(self, folder: Path, weights: Mapping[str, Array]) -> None:
        """Raise unless the model that was saved there computes what the forward graph does with these weights."""
        outputs = self._probe.of(self.model, self._values(self.outputs), weights)(self._probe.example)
        with tracing.paused():
            self.source.verify(folder, self._probe.example, outputs)

    def arrays(self, names: Iterable[str]) -> dict[str, Array]:
        """These weights as the model came with them."""
        tensors = {name: self.model.graph.initializers[name].const_value for name in names}
        return {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}

    def shapes(self, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays(names).items()}

    def checksum(self, names: Iterable[str]) -> str:
        return f"checksum {_checksum(self.arrays(sorted(names)).values()):08x}"

    @cached_property
    def _counter(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        return self._probe.of(self.model, self._values([COUNTS]))

    def _values(self, names: Iterable[str]) -> list[ir.Value]:
        outputs = {value.name: value for value in self.model.graph.outputs}
        return [outputs[name] for name in names]

    def _losses(self, batches: Iterable[Array]) -> list[dict[str, Array]]:
        """For each of these choices of the probe's samples."""
        run = self._probe.of(self.model, self._values([MEANS, COUNTS]))
        return [run({AROUND: np.zeros(2, np.int64)} | self._probe.take(rows)) for rows in batches]

    def _check_layouts(self, settings: Settings) -> None:
        """Where a shape alone told how a column lies, the samples' order must not matter to the loss."""
        names = [*self.columns, *(name.rpartition("/")[2] for name in self.columns)]
        for keyword in ("batch_axes", "lengths"):
            for name in getattr(settings, keyword).keys() - names:
                hint = suggestion(name, self.columns) or f" Name one of {listed(self.columns, 10)}."
                raise UsageError(f"`{keyword}=` names {name!r}, which the model does not read.{hint}")
        guessed = [name for name, x in self._example.items() if x.ndim > 1 and self.layouts[name].reason == BY_SHAPE]
        if not guessed or not any(layout.axis for _, layout in self._turned):
            return
        self.check_targets(self._example, self.dataset.name)
        rows = np.arange(self._probe.size)
        before, after = (each[MEANS] for each in self._losses([rows, np.roll(rows, 1)]))
        if not np.allclose(before, after, 2e-5, 1e-7, equal_nan=True):
            told = ", ".join(f"{name!r} along axis {self.layouts[name].axis}" for name in guessed)
            raise DataError(
                f"by their shapes, {self.dataset.name} has the samples of {told}. But then the loss changes with the "
                "order of the samples, so the model takes one of these otherwise. Transpose it, or name its axis with "
                "`batch_axes=`."
            )


class _Columns:
    """The arrays of the data that the graph reads: at first the model's inputs, and then what the loss asks for."""

    def __init__(
        self, g: Builder, task: Task, samples: Samples, inputs: Mapping[str, TensorSpec], example: Mapping[str, Array]
    ) -> None:
        self._g, self._task, self._samples, self._example = g, task, samples, example
        self.sizes_vary, self.feeds = samples.varies, {name: name for name in inputs}
        self.specs = {
            name: _spec_of(samples.layouts[name].by_sample(g[name].spec), spec) for name, spec in inputs.items()
        }
        self.names: Sequence[str] = list(dict.fromkeys([*inputs, *samples.columns]))

    def value(self, name: str, dtype: type | None = None) -> Value:
        if name in self.feeds:
            return self._g[name].cast(dtype or self._g[name].dtype)
        # The data's name may be a blob's too, as when the model's output and its target are both `y`.
        fed = f"training/target {name}"
        if fed not in self.feeds:
            spec = self.specs[name] = self._stored(name, dtype)
            sizes = enumerate(self._task.declared(name, spec))
            self._g.input(fed, spec.dtype, [size or f"{fed} {axis}" for axis, size in sizes])
            self.feeds[fed] = name
        return self._g[fed].cast(dtype or self._g[fed].dtype)

    def target(self, name: str) -> Target:
        def holds_floats() -> bool:
            return (stored := self._samples.stored(name, 1, decode=True)) is not None and stored.dtype.kind == "f"

        def samples_first(dtype: type) -> Value:
            return self.value(name, dtype).move_axis(layout.axis, 0) if layout.axis else self.value(name, dtype)

        if (layout := self._samples.layouts[name]).lengths:
            raise UsageError(
                f"{name!r} is ragged ({layout.reason}), and a built-in loss takes targets of one shape. "
                "Give a function as `loss=`."
            )
        return Target(name, self._example[name].astype(np.float32), holds_floats, samples_first)

    def add_the_rest(self) -> None:
        for name in self._samples.columns:
            if all(name != taken.rpartition("/")[2] for taken in self.specs):
                with contextlib.suppress(DevplaceError):
                    self.specs[name] = self._stored(name, None)

    def _stored(self, name: str, dtype: type | None) -> TensorSpec:
        if dtype is not None:
            stored: TensorSpec | None = TensorSpec(np.dtype(dtype), self._example[name].shape)
        else:
            stored = self._samples.stored(name, self._samples.columns.index(name), decode=True)
            stored = stored and self._samples.layouts[name].by_sample(stored)
        if stored is None or stored.dtype.kind not in "biuf":
            raise DataError(f"{name!r} of {self._samples.name} holds no numbers. Convert it.")
        sizes = (None if self.sizes_vary and size != RAGGED else size for size in (stored.shape or ())[1:])
        return TensorSpec(stored.dtype if dtype else graph_type(stored.dtype), (BATCH, *sizes))


def _spec_of(taken: TensorSpec, found: TensorSpec) -> TensorSpec:
    sizes = (size if isinstance(size, int) or size == RAGGED else None for size in (taken.shape or ())[1:])
    return TensorSpec(found.dtype, (BATCH, *sizes))


def _checksum(arrays: Iterable[Array], total: int = 0) -> int:
    for array in arrays:
        for chunk in array_chunks(array):
            total = zlib.crc32(chunk.view(np.uint8).data, total)
    return total


def _structure_checksum(graph: ir.Graph, weights: Collection[str]) -> str:
    """Of the operators, their wiring and their constants. Names and copies, which placing changes, do not count."""
    numbers: dict[ir.Value | None, int] = {}
    nodes = []
    for node in graph.all_nodes():
        read = [numbers.setdefault(value, len(numbers)) for value in node.inputs]
        if node.op_type == "Identity":
            numbers[node.outputs[0]] = read[0]
            continue
        plain = (each for each in node.attributes.values() if each.type != ir.AttributeType.GRAPH)
        nodes.append((node.op_type, read, sorted(f"{each.name}={_content(each.value)}" for each in plain)))
    order = {number: place for place, number in enumerate(dict.fromkeys(n for _, read, _ in nodes for n in read))}
    text = ascii([(op_type, [order[number] for number in read], settings) for op_type, read, settings in nodes])
    constants = (
        value for value in numbers if value is not None and value.is_initializer() and value.name not in weights
    )
    arrays = (value.const_value.numpy() for value in constants if value.const_value is not None)
    return f"{len(nodes)} nodes with the checksum {_checksum(arrays, zlib.crc32(text.encode())):08x}"


def _content(value: object) -> object:
    return zlib.crc32(value.tobytes()) if isinstance(value, ir.TensorProtocol) else value


def _take_plan(graph: ir.Graph) -> Device | None:
    """The accelerator that a placed model names. A model that is placed on the CPU as a whole pins nothing."""
    planned = [device for node in graph if (device := node.metadata_props.get(metadata.DEVICE))]
    if accelerators := [device for device in planned if Device.parse(device).kind != CPU.kind]:
        return Device.parse(accelerators[0])
    for node in graph.all_nodes() if len(planned) == len(graph) else ():
        for key in metadata.PIN_KEYS:
            node.metadata_props.pop(key, None)
    return None


def _warn_of_nested_norms(graph: ir.Graph, batch_norms: Collection[str]) -> None:
    for node in graph.all_nodes():
        if node.graph is not graph and node.outputs[0].name in batch_norms:
            message = f"{describe(node)} is inside a branch or a loop, where `sync_batch_norm=True` does not reach."
            warnings.warn(message, DevplaceWarning, stacklevel=2)
