"""What an Executor can be given: a Caffe2 model, an ONNX model, or the path of either.

Finding a source's digest imports onnx only where the caller has done so already.
"""

import contextlib
import json
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from devplace import wire
from devplace.arguments import as_path
from devplace.data import ImageOptions
from devplace.devices.generators import default_generator
from devplace.errors import ConversionError, DevplaceWarning, FileError, GraphError, UsageError, suggestion
from devplace.files import ONNX_MODEL, PathLike, find_onnx_file, read_bytes
from devplace.net import Model, load
from devplace.net.loading import model_files
from devplace.net.readers import reader_outputs
from devplace.net.versions import Dataflow
from devplace.runtime.cache.disk import DiskCache
from devplace.runtime.cache.keys import digest, file_digest
from devplace.tensors import InputSpecs

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir


_METADATA_FIELD = 14
_OLDEST_OPSET = 7
"""ONNX Runtime has no kernels for older ones."""


@dataclass(frozen=True)
class Conversion:
    """The options of `to_onnx`."""

    inputs: InputSpecs = field(default_factory=dict)
    outputs: Sequence[str] = ()
    int8: str = "exact"
    rules: Sequence[str] = ()


class Converted(NamedTuple):
    model: "ir.Model"
    """The caller's to change."""
    readable: list[str]
    """The blobs that the source reads from outside, whether or not the outputs need them."""
    weights: list[str]
    """Those among them that have a value of their own, which an input can replace."""
    storable: bool = True
    """False where the digest does not tell another process all that went into the model."""


class UnknownInputs(ConversionError):
    """The net does not tell the types or ranks of its inputs, but arrays for them will."""

    def __init__(self, problems: Sequence[str], readable: Sequence[str], fed: Sequence[str]) -> None:
        super().__init__(*problems)
        self.readable, self.fed = readable, fed
        """The blobs that the net reads from outside, and those among them that have no value of their own."""


class ModelSource(ABC):
    name: str
    is_caffe2 = False
    """A Caffe2 net has no signature of its own, and can be converted again for inputs of other ranks."""
    is_file = False

    @abstractmethod
    def digest(self, disk: DiskCache | None) -> str:
        """Of the content as it is now."""

    @abstractmethod
    def convert(self, conversion: Conversion) -> Converted: ...

    def completed(self, images: ImageOptions) -> ImageOptions:
        """These options, with what the model itself says of its images."""
        return images

    def metadata_beside(self) -> dict[str, str]:
        """A Caffe2 net has no metadata, but training writes an ONNX model beside it that has."""
        return {}


def source_of(model: "Model | onnx.ModelProto | PathLike", init: PathLike | None) -> ModelSource:
    onnx_file = None
    if isinstance(model, str | os.PathLike) and (onnx_file := find_onnx_file(Path(model))) is None:
        return _NetFiles(Path(model), None if init is None else as_path("init", init))
    if init is not None:
        subject = f"{onnx_file} is an ONNX model" if onnx_file else "the model is loaded already"
        raise UsageError(f"{subject}, and has its own weights. Leave the init net out.")
    if onnx_file:
        return _OnnxFile(onnx_file)
    if isinstance(model, Model):
        return _Net(model)
    import onnx

    if isinstance(model, onnx.ModelProto):
        return _Proto(model)
    raise UsageError(f"cannot run a {type(model).__name__}. Give a devplace.Model, an onnx.ModelProto or a path.")


class _Net(ModelSource):
    is_caffe2 = True

    def __init__(self, model: Model) -> None:
        self._model = model
        self.name = model.source or model.net.name or "the net"

    def digest(self, disk: DiskCache | None) -> str:
        return digest("net", self._model.net, self._model.init, self._model.value_info, self._model.seed)

    def convert(self, conversion: Conversion) -> Converted:
        from devplace.export import export, infer_signature

        model, outputs = self._model, conversion.outputs or None
        readable = [*Dataflow(model.net.ops).free(), *reader_outputs(model.net), *model.net.external_inputs]
        filled = set(Dataflow(model.init.ops).written)
        try:
            infer_signature(model, conversion.inputs, outputs)
        except ConversionError as error:
            fed = [blob for blob in dict.fromkeys(readable) if blob not in filled]
            raise UnknownInputs(error.problems, readable, fed) from None
        exported = export(model, conversion.inputs, outputs, int8=conversion.int8, rules=conversion.rules)
        has_plugins = _uses_plugins(model, conversion.rules)
        weights = [blob for blob in readable if blob in filled]
        return Converted(exported.model, readable, weights, not (has_plugins or model.has_unseeded_fills))

    def completed(self, images: ImageOptions) -> ImageOptions:
        return images.completed_by(self._model.net)

    def metadata_beside(self) -> dict[str, str]:
        return _metadata_in_folder(self._model.files[0]) if self._model.files else {}


class _NetFiles(ModelSource):
    is_caffe2 = is_file = True

    def __init__(self, path: Path, init: Path | None) -> None:
        self.name = str(path)
        self._path, self._init = path, init
        self._seed = default_generator().initial_seed

    def digest(self, disk: DiskCache | None) -> str:
        files = model_files(self._path, self._init)
        if not all(path is None or path.is_file() or not path.exists() for path in files):
            raise FileError(f"{self.name} must be a plain file, and so must its weights. Save it, or load it first.")
        return digest("files", [path and (path.suffix, file_digest(path, disk)) for path in files], self._seed)

    def convert(self, conversion: Conversion) -> Converted:
        return self._load().convert(conversion)

    def completed(self, images: ImageOptions) -> ImageOptions:
        with warnings.catch_warnings(action="ignore", category=DevplaceWarning):  # Converting gave them already.
            return self._load().completed(images)

    def metadata_beside(self) -> dict[str, str]:
        return _metadata_in_folder(model_files(self._path, self._init)[0])

    def _load(self) -> _Net:
        return _Net(replace(load(self._path, self._init), seed=self._seed))


class _Proto(ModelSource):
    def __init__(self, proto: "onnx.ModelProto") -> None:
        self._proto = proto
        self.name = proto.graph.name or "the model"

    def digest(self, disk: DiskCache | None) -> str:
        # In pieces, which takes less memory and works past protobuf's 2 GB.
        return digest("proto", _message_digests(self._proto))

    def convert(self, conversion: Conversion) -> Converted:
        from devplace.graph.files import from_proto

        model = from_proto(self._proto, self.name)
        if _external_files(model):
            raise UsageError(
                f"{self.name} keeps its weights in other files. Give its path, or load them with onnx.load."
            )
        return _select(model, conversion)


class _OnnxFile(ModelSource):
    is_file = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.parent.resolve() / path.name  # A link stays one: its weights may be links beside it.
        self._locations: dict[str, list[str]] = {}

    def digest(self, disk: DiskCache | None) -> str:
        own = file_digest(self._path, disk)
        if own not in self._locations:
            identity = digest("external data", own)
            noted = disk.recall(identity) if disk else None
            self._locations[own] = _external_files(self._load()) if noted is None else json.loads(noted)
            if disk and noted is None and file_digest(self._path, disk) == own:
                disk.note(identity, json.dumps(self._locations[own]))
        # A link to the model has the weights beside its target, or links to them beside itself.
        places = [(self._path.resolve().parent / name, self._path.parent / name) for name in self._locations[own]]
        files = [beside_target if beside_target.exists() else beside_link for beside_target, beside_link in places]
        if not all(path.is_file() for path in files):
            self._load()  # It says which weight is missing.
        return digest("onnx", own, [file_digest(path, disk) for path in files])

    def convert(self, conversion: Conversion) -> Converted:
        return _select(self._load(), conversion)

    def _load(self) -> "ir.Model":
        from devplace.graph.files import load_onnx

        return load_onnx(self._path)


def _metadata_in_folder(net_file: Path) -> dict[str, str]:
    """Found without importing onnx or reading the weights. Other nets in that folder are not the trained one."""
    path = net_file.with_name(ONNX_MODEL)
    if net_file.stem != "predict_net" or not path.is_file():
        return {}
    content, entries = read_bytes(path), {}
    with contextlib.suppress(ValueError, KeyError):
        for entry in (x for x in wire.fields(content) if x.number == _METADATA_FIELD):
            texts = {x.number: content[x.body : x.end].decode() for x in wire.fields(content, entry.body, entry.end)}
            entries[texts[1]] = texts.get(2, "")
    return entries


def _uses_plugins(model: Model, rule_files: Sequence[str]) -> bool:
    """Whether any operator converts by code from outside devplace, also through a rule file's `matcher`."""
    from devplace.export.rules import find_rule
    from devplace.export.table import read_tables

    table = read_tables(rule_files)
    types = {op.type for net in (model.net, model.init) for op in net.walk()}
    rules = (find_rule(table[name].alias_of or name if name in table else name) for name in types)
    return any(rule and (rule.family == "user" or not _is_ours(rule.convert)) for rule in rules)


def _is_ours(function: object) -> bool:
    return getattr(getattr(function, "func", function), "__module__", "devplace.").startswith("devplace.")


def _message_digests(message: Any) -> list[object]:
    parts: list[object] = []
    for descriptor, value in message.ListFields():
        if descriptor.name == "graph":
            parts += ["graph", _message_digests(value)]
        elif descriptor.message_type is None:
            parts += [descriptor.name, str(value)]
        else:
            parts += [descriptor.name, [digest(item.SerializeToString(deterministic=True)) for item in value]]
    return parts


def _external_files(model: "ir.Model") -> list[str]:
    from devplace.graph.files import external_locations

    return external_locations(model)


def _select(model: "ir.Model", conversion: Conversion) -> Converted:
    """The part of an ONNX model that the outputs need. An input with a default keeps it unless it is named."""
    import onnx_ir as ir

    from devplace.graph.opsets import to_current_opset
    from devplace.graph.row_tracking import infer_shapes

    graph = model.graph
    readable = [value.name or "" for value in graph.inputs]
    weights = [name for name in readable if name in graph.initializers]
    if conversion.rules or any(name not in weights for name in conversion.inputs):
        raise UsageError("an ONNX model declares its own inputs and needs no rules. Leave `inputs=` and `rules=` out.")
    for name in conversion.inputs:
        graph.initializers.pop(name).const_value = None
    if conversion.outputs:
        values = {value.name or "": value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
        for name in conversion.outputs:
            if name not in values:
                raise GraphError(f"the output {name!r} is not a value of the model.{suggestion(name, values)}")
        if any(values[name].type is None for name in conversion.outputs):
            infer_shapes(model)
        graph = model.graph = ir.convenience.extract(graph, graph.inputs, list(dict.fromkeys(conversion.outputs)))
    # As plain weights, those with defaults can be folded and laid out ahead of time.
    needed = [value for value in graph.inputs if not conversion.outputs or value.uses() or value.is_graph_output()]
    graph.inputs.clear()
    graph.inputs.extend(value for value in needed if value.name not in graph.initializers)
    model.ir_version = max(model.ir_version, 4)
    if model.opset_imports.get("", model.opset_imports.get("ai.onnx", _OLDEST_OPSET)) < _OLDEST_OPSET:
        model = to_current_opset(model)
    return Converted(model, readable, weights)
