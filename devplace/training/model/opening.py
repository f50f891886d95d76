"""From what the user gave as a model to its source."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from devplace.devices import Generator
from devplace.errors import UsageError
from devplace.files import PathLike, find_onnx_file
from devplace.graph.files import load_onnx
from devplace.net import Model, load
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
    if isinstance(model, str | os.PathLike):
        if (path := find_onnx_file(Path(model))) is None:
            return Caffe2Source(load(model, init, seed=generator), rules)
        if init is None:
            return OnnxSource(load_onnx(path), str(path), [path])
    if init is not None:
        raise UsageError("--init goes with the path of a Caffe2 net. This model has its weights already.")
    if isinstance(model, Model):
        return Caffe2Source(model, rules)
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(f"cannot train a {type(model).__name__}. Give a Model, an onnx.ModelProto or a path.")
    # The in-memory model shares its tensors with the proto, and renames them in place.
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return OnnxSource(ir.from_proto(copy), "the model")
