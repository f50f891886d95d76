"""The loaded models of one executor. One normally serves every call; some calls need the model prepared another way."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from devplace import tracing
from devplace.data.preprocessing import Preprocessing, read_preprocessing
from devplace.devices import Stream
from devplace.errors import ConversionError, DataError, DevplaceError, RunError, UsageError
from devplace.runtime.loaded import LoadedModel, Workspace
from devplace.runtime.loading import ModelLoader
from devplace.runtime.ort import DeviceTensor, SessionSettings
from devplace.runtime.sources import Conversion, UnknownInputs
from devplace.tensors import InputSpecs

_MAX_VARIANTS = 16


class Variants:
    """A model is prepared again for inputs of other ranks, for a fed weight, for a CUDA stream and for a trace."""

    def __init__(self, loader: ModelLoader, conversion: Conversion, settings: SessionSettings) -> None:
        self._loader, self._conversion, self._settings = loader, conversion, settings
        self.source = loader.source
        self._others: dict[Hashable, LoadedModel | DevplaceError] = {}
        self._lock = threading.Lock()
        self._trace = tracing.active()
        self._main: LoadedModel | None = None
        self._latest: LoadedModel | None = None
        self.readable: Sequence[str]
        self.unknown_inputs: Sequence[str] = ()
        """The inputs of a net that does not tell their types or ranks."""
        try:
            self._main = loader.load(conversion, settings)
            self.readable = self._main.facts.readable
        except UnknownInputs as error:
            self._problems, self.readable, self.unknown_inputs = error.problems, error.readable, error.fed

    @property
    def knows_inputs(self) -> bool:
        return self._main is not None

    @property
    def main(self) -> LoadedModel:
        """For a net that does not tell its inputs, the model of the latest call."""
        if (loaded := self._main or self._latest) is None:
            raise ConversionError(*self._problems)
        return loaded

    def preprocessing(self) -> Preprocessing:
        """What the model remembers of the data that it was trained on."""
        own = {} if self._main is None else self._main.facts.metadata
        return read_preprocessing({**self.source.metadata_beside(), **own}, self.source.name)

    def admit(
        self, inputs: Mapping[str, Any], stream: Stream | None
    ) -> tuple[LoadedModel, Workspace, Mapping[str, Any]]:
        """The loaded model for these inputs, and the inputs as it takes them."""
        if stream is None and (main := self._main) is not None and type(inputs) is dict and tracing.active() is None:
            workspace = main.known(inputs)
            if workspace is not None and workspace.is_exact:
                return main, workspace, inputs
        if type(inputs) is not dict:
            if not isinstance(inputs, Mapping):
                raise DataError(f"cannot run on a {type(inputs).__name__}. Give the inputs by name, in a dict.")
            inputs = dict(inputs)
        cuda_stream = None if stream is None else stream.cuda_stream
        if stream is not None and cuda_stream is not None and stream.device != self._settings.device:
            raise UsageError(f"a model on {self._settings.device} cannot run on {stream!r}. Use one of its own device.")
        if self._main is None:
            loaded = self._latest = self._for_unknown_inputs(inputs, cuda_stream)
            return loaded, *loaded.admit(inputs)
        is_plain = cuda_stream is None and tracing.active() in (None, self._trace)
        loaded = self._main if is_plain else self._load({}, cuda_stream)
        try:
            return loaded, *loaded.admit(inputs)
        except DataError as mismatch:
            if not (specs := self._differing(loaded, inputs)):
                raise
            try:
                loaded = self._load(specs, cuda_stream)
            except (ConversionError, RunError, UsageError) as error:
                if fed := ", ".join(repr(name) for name in specs if name not in loaded.program.inputs):
                    raise DataError(f"cannot feed the weight {fed} with what was given: {error}") from None
                raise mismatch from None
        return loaded, *loaded.admit(inputs)

    def _differing(self, loaded: LoadedModel, inputs: Mapping[str, Any]) -> InputSpecs:
        """The weights among the inputs, and the inputs whose rank is not the one that was inferred."""
        specs: dict[str, Any] = {}
        for name, array in _arrays(inputs).items():
            spec = loaded.program.inputs.get(name)
            if spec is None and name in loaded.facts.weights:
                specs[name] = ("float32" if array.dtype.kind == "f" else array.dtype.name, array.shape)
            elif spec is not None and self._is_inferred(name) and len(spec.shape or ()) != len(array.shape):
                specs[name] = (spec.dtype.name, (None,) * len(array.shape))
        # Naming some inputs changes how the others are inferred.
        inferred = {name: spec for name, spec in loaded.program.inputs.items() if self._is_inferred(name)}
        return specs and {**inferred, **specs}

    def _is_inferred(self, name: str) -> bool:
        return self.source.is_caffe2 and name not in self._conversion.inputs

    def _for_unknown_inputs(self, inputs: Mapping[str, Any], cuda_stream: int | None) -> LoadedModel:
        arrays = {name: array for name, array in _arrays(inputs).items() if self._is_inferred(name)}
        shapes = {name: (None,) * len(array.shape) for name, array in arrays.items()}
        try:
            return self._load({name: (arrays[name].dtype.name, shape) for name, shape in shapes.items()}, cuda_stream)
        except ConversionError:
            # Such as float64 arrays for a net with float32 weights, or an operator that must know a size.
            narrow = {name: "float32" if x.dtype.kind == "f" else x.dtype.name for name, x in arrays.items()}
            return self._load({name: (narrow[name], array.shape) for name, array in arrays.items()}, cuda_stream)

    def _load(self, specs: InputSpecs, cuda_stream: int | None) -> LoadedModel:
        specs = dict(sorted(specs.items()))
        key: tuple[Any, ...] = (tuple(specs.items()), cuda_stream, tracing.active())
        if (found := self._others.get(key)) is None:
            with self._lock:
                if (found := self._others.get(key)) is None:
                    conversion = replace(self._conversion, inputs={**self._conversion.inputs, **specs})
                    try:
                        found = self._loader.load(conversion, replace(self._settings, cuda_stream=cuda_stream))
                    except ConversionError as error:
                        found = ConversionError(*error.problems)  # So that a repeated bad call costs little.
                    if len(self._others) >= _MAX_VARIANTS:
                        del self._others[next(iter(self._others))]
                    self._others[key] = found
        if isinstance(found, DevplaceError):
            raise ConversionError(*found.args)
        return found


def _arrays(inputs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {name: x if isinstance(x, DeviceTensor) else np.asarray(x) for name, x in inputs.items()}
    except ValueError as error:
        raise DataError(f"one of the inputs {list(inputs)} is not an array: {error}. Give arrays.") from error
