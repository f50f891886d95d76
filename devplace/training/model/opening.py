"""From what the user gave as a model to its source."""

import copy
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from devplace.devices import Generator, default_generator
from devplace.errors import DevplaceWarning, UsageError
from devplace.files import PathLike, find_onnx_file
from devplace.graph.files import external_files, from_proto, load_onnx
from devplace.net import Model, load
from devplace.training.model import released
from devplace.training.model.caffe2_source import Caffe2Source
from devplace.training.model.onnx_source import OnnxSource
from devplace.training.model.source import Source
from devplace.training.settings import Settings


def open_source(
    model: Model | onnx.ModelProto | PathLike,
    init: PathLike | None,
    rules: Sequence[PathLike],
    generator: Generator | None,
    settings: Settings,
    *,
    as_released: bool = False,
) -> Source:
    """With `as_released`, exactly those weights train that did in the first release, for its checkpoints."""
    path = find_onnx_file(Path(model)) if isinstance(model, str | os.PathLike) else None
    if isinstance(model, str | os.PathLike) and path is None:
        model, init = load(model, init, seed=generator), None
    if init is not None:
        raise UsageError("`init=` goes with the path of a Caffe2 net. This model has its weights already.")

    def opened(*, as_released: bool) -> Source:
        if isinstance(model, Model):
            return Caffe2Source(model, rules, settings, as_released=as_released)
        loaded = _from_message(model) if path is None else load_onnx(path)
        return OnnxSource(loaded, path, settings, generator or default_generator(), as_released=as_released)

    source = opened(as_released=as_released)
    if as_released:
        with warnings.catch_warnings(action="ignore", category=DevplaceWarning):
            today = opened(as_released=False)
        released.warn_of_differences(source.catalogue, today.catalogue)
    return source


def _from_message(model: object) -> ir.Model:
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(f"cannot train a {type(model).__name__}. Give a Model, an onnx.ModelProto or a path.")
    # The in-memory model shares its tensors with the proto, and renames them in place.
    loaded = from_proto(copy.deepcopy(model))
    if external_files(loaded):
        raise UsageError("the model has external data, and a message does not say in which folder. Give its path.")
    return loaded
