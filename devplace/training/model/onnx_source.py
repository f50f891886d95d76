"""An ONNX model as the subject of training."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from devplace.data import ImageOptions
from devplace.data.layouts import SampleLayout
from devplace.data.preprocessing import read_preprocessing
from devplace.data.samples import Samples
from devplace.devices import Generator
from devplace.errors import UsageError
from devplace.files import ONNX_MODEL, release_pages
from devplace.graph import Builder
from devplace.graph.files import external_files, load_onnx, save_onnx, to_proto, without_weights
from devplace.graph.opsets import to_current_opset
from devplace.net import Net
from devplace.tensors import Array, InputSpecs, TensorSpec
from devplace.training.model.adapter_files import with_adapters, write_adapters
from devplace.training.model.layouts import of_graph
from devplace.training.model.preparing import prepare
from devplace.training.model.source import ADAPTERS, Forward, Labelled
from devplace.training.model.stored import Adapter, StoredModel
from devplace.training.model.trainable import Trainable
from devplace.training.model.verifying import cut, require_outputs, run
from devplace.training.passes.batch import BatchAxes, declared_batch, free_batch
from devplace.training.passes.shapes import large_weights
from devplace.training.passes.unfolding import with_derived
from devplace.training.settings import Settings

_LOSS_OPERATORS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


class OnnxSource:
    net: Net | None = None

    def __init__(
        self, model: ir.Model, path: Path | None, settings: Settings, generator: Generator, *, as_released: bool = False
    ) -> None:
        """`model` is consumed. `generator` gives adapters their first values."""
        self._data_files = external_files(model)
        self.name, self.as_released = str(path or "the model"), as_released
        self.files: Sequence[Path] = [] if path is None else [path, *self._data_files]
        _declare(model, settings.output)
        self.weights = StoredModel(model, inline=settings.lora is not None, as_released=as_released)
        self._prepared = prepare(self.weights, settings, generator, as_released=as_released)
        self._model, self.catalogue = self._prepared.model, self._prepared.weights
        self._values = ir.convenience.create_value_mapping(self._model.graph, include_subgraphs=False)
        self._mixes_samples = False
        self._axes: BatchAxes = {}
        self.outputs = [value.name or "" for value in self._model.graph.outputs]
        stored = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self.blobs: Collection[str] = {name: None for name in self._values if name in stored}
        self.written: Sequence[str] = [ONNX_MODEL, *([f"{ONNX_MODEL}.data"] if self._data_files else [])]
        if settings.lora_save == "adapters":
            self.written = [ADAPTERS]

    def losses(self) -> list[str]:
        outputs = (value for value in self._model.graph.outputs if value.dtype and value.dtype.is_floating_point())
        return [value.name or "" for value in outputs if value.name == "loss" or _is_from_loss_operator(value)]

    def labelled(self, loss: str) -> Labelled | None:
        return None  # The labels of ONNX's loss operators are found in the graph.

    def input_ranks(self, outputs: Sequence[str]) -> dict[str, int | None]:
        inputs = cut(self._model, outputs).graph.inputs
        return {value.name or "": None if value.shape is None else len(value.shape) for value in inputs}

    def layouts(self) -> dict[str, SampleLayout]:
        return of_graph(self._model.graph)

    def inputs(self, outputs: Sequence[str], samples: Samples, given: InputSpecs) -> dict[str, TensorSpec]:
        if given:
            raise UsageError(f"{self.name} declares its own inputs. Leave `inputs=` out.")
        g = Builder()
        specs = {value.name or "": g.wrap(value).spec for value in cut(self._model, outputs).graph.inputs}
        layouts = {name: samples.layouts[name] for name in specs}
        self._axes = {name: None if layout.lengths else layout.axis for name, layout in layouts.items()}
        return {name: layouts[name].fed_spec(layouts[name].by_sample(spec)) for name, spec in specs.items()}

    def image_options(self, given: ImageOptions) -> ImageOptions:
        return given.over(read_preprocessing(self.weights.model.metadata_props, self.name).images)

    def forward(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[str]) -> Forward:
        model = cut(self._model, outputs)
        for value in model.graph.inputs:
            if value.shape is None and (shape := inputs[value.name or ""].shape) is not None:
                value.shape = ir.Shape(shape)
        changing = {name for name, weight in self.catalogue.items() if weight.kind == "weight"}
        model, self._mixes_samples, obstacle = free_batch(model, changing, _evaluate, self._axes)
        fixed = (
            (declared_batch(model, self._axes) or 0, f"its batch size is built into {obstacle}") if obstacle else None
        )
        return Forward(model, self.catalogue, fixed)

    def require_savable(self, trainable: Trainable, outputs: Sequence[str]) -> None:
        without_weights(self.weights.model)

    def result(self, weights: Mapping[str, Array], notes: Mapping[str, str] | None = None) -> onnx.ModelProto:
        return to_proto(self._trained(weights, notes))

    def save(self, folder: Path, weights: Mapping[str, Array], notes: Mapping[str, str] | None = None) -> None:
        if ADAPTERS in self.written:
            write_adapters(folder / ADAPTERS, self.weights, *self._as_stored(weights), notes or {})
        else:
            save_onnx(self._trained(weights, notes), folder / ONNX_MODEL, external=bool(self._data_files))

    def verify(self, folder: Path, batch: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        path = folder / self.written[0]
        for array in large_weights(self.weights.model).values():  # The saved model's take their place in memory.
            release_pages(array)
        model = with_adapters(self.weights, path) if path.name == ADAPTERS else load_onnx(path)
        outputs = {name: np.asarray(array) for name, array in outputs.items() if name in self.blobs}
        model = cut(model, outputs)
        batch = {value.name: batch[value.name] for value in model.graph.inputs if value.name and value.name in batch}
        counts = (x.shape[axis] for name, x in batch.items() if (axis := self._axes.get(name, 0)) is not None)
        size, count = declared_batch(model, self._axes), max(counts, default=0)
        if size not in (None, count):
            is_plain = set(self._axes.values()) <= {0} and all(x.shape[:1] == (count,) for x in outputs.values())
            if self._mixes_samples or not is_plain:
                model = free_batch(to_current_opset(model), (), _evaluate, self._axes).model
            else:  # The file keeps its fixed batch, which these samples fill.
                rows = np.arange(size or 0) % count
                batch, outputs = ({name: np.asarray(x)[rows] for name, x in each.items()} for each in (batch, outputs))
        require_outputs(path, model, batch, outputs)

    def _trained(self, weights: Mapping[str, Array], notes: Mapping[str, str] | None) -> ir.Model:
        model = self.weights.with_weights(*self._as_stored(weights))
        model.metadata_props.update(notes or {})
        return model

    def _as_stored(self, weights: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Adapter]]:
        """An adapter that the outputs do not need has not been trained, and one that is half frozen has one half."""
        arrays, start = with_derived(weights, self._prepared.derived), self._model.graph.initializers

        def latest(name: str) -> Array:
            tensor = start[name].const_value
            assert tensor is not None
            return weights.get(name, tensor.numpy())

        adapters = {
            name: Adapter(latest(down), latest(up), scale)
            for name, (down, up, scale) in self._prepared.adapters.items()
            if up in weights
        }
        return {name: array for name, array in arrays.items() if name in self.weights}, adapters


def _declare(model: ir.Model, output: str | None) -> None:
    """Make an output of a head that leads to none, so that it trains and the saved model gives it."""
    value = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False).get(output or "")
    if value is not None and value.producer() and not value.uses() and not value.is_graph_output():
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        model.graph.outputs.append(value)


def _evaluate(model: ir.Model, value: ir.Value) -> Array | None:
    part = cut(model, [value.name or ""])
    return None if part.graph.inputs else run(part, {})[value.name or ""]


def _is_from_loss_operator(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and node.op_type in _LOSS_OPERATORS and value.index() == 0
