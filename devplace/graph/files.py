"""Reading and writing .onnx files. Weights are streamed out, so that saving takes little memory."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from devplace import wire
from devplace.errors import FileError, GraphError
from devplace.files import Outputs, PathLike, array_chunks, read_bytes
from devplace.graph.mapped_weights import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW_DATA, split_weights
from devplace.near_misses import explain

LARGEST_SINGLE_FILE = 2_000_000_000
"""Protobuf cannot read more than 2 GiB, so weights that total more than this go to a file beside the model."""

_STREAMED_FROM_BYTES = 1024
_EXTERNAL_ALIGNMENT = 1 << 16  # Lets ONNX Runtime map the weights on every system.
_MAP_TYPE, _DECLARED_LOCATION = "devplace.map_type", "devplace.location"


def load_onnx(path: PathLike) -> ir.Model:
    """The model in a file. The weights of a large file stay on disk, as do external ones, which must lie beside it."""
    content = read_bytes(path)
    try:
        message, weights = (content, {}) if isinstance(content, bytes) else split_weights(content)
        proto = onnx.ModelProto.FromString(message)
    except (DecodeError, wire.WireError):
        proto = onnx.ModelProto()
    if not proto.HasField("graph") or not proto.opset_import:
        cause = explain(content) or "is not an ONNX model, or is truncated. Check the path, or fetch it again."
        raise FileError(f"{path} {cause}")
    model = from_proto(proto, str(path))
    for name, value in model.graph.initializers.items():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = _behind_link(value.const_value, Path(path))
        elif name in weights:
            value.const_value = weights[name]
    folder = Path(path).resolve().parent
    for tensor in tensors(model):
        if tensor.dtype == ir.DataType.UNDEFINED:
            raise FileError(f"{path} is damaged: the tensor {tensor.name!r} has no type. Fetch or export it again.")
        if isinstance(tensor, ir.ExternalTensor):
            tensor.base_dir = folder
            _check_external(tensor, folder, path)
        elif isinstance(tensor, ir.serde.TensorProtoTensor) and (not weights or tensor.raw.HasField("raw_data")):
            _check_values(tensor, path)
    return model


def _behind_link(tensor: ir.ExternalTensor, path: Path) -> ir.ExternalTensor:
    """In Hugging Face's cache, the model and its weights are links into one folder, where they have other names."""
    if not path.is_symlink() or "\0" in str(tensor.location):
        return tensor
    folder, data = path.resolve().parent, (path.parent / tensor.location).resolve()
    if (folder / tensor.location).exists() or not data.is_relative_to(folder):
        return tensor
    notes: dict[str, Any] = {"doc_string": tensor.doc_string, "metadata_props": tensor.metadata_props}
    place = (data.relative_to(folder), tensor.offset, tensor.length)
    linked = ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=tensor.name or "", **notes)
    linked.meta[_DECLARED_LOCATION] = tensor.location
    return linked


def external_locations(model: ir.Model) -> list[str]:
    """What the model's file calls the files of its weights."""
    external = (tensor for tensor in tensors(model) if isinstance(tensor, ir.ExternalTensor))
    return sorted({str(tensor.meta.get(_DECLARED_LOCATION, tensor.location)) for tensor in external})


def from_proto(proto: onnx.ModelProto, what: str = "the model") -> ir.Model:
    """`proto` is left as it is. An output that holds maps, such as ZipMap's, has no type until it is saved again."""
    for value in proto.graph.input:
        if _holds_map(value.type):
            raise FileError(f"{what} takes a map as its input {value.name!r}. Export it with tensors as its inputs.")
    maps = {
        value.name: value.type for value in (*proto.graph.value_info, *proto.graph.output) if _holds_map(value.type)
    }
    if maps:
        proto = copy.copy(proto)
        for value in (*proto.graph.value_info, *proto.graph.output):
            if value.name in maps:
                value.ClearField("type")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise FileError(f"{what} is not a valid ONNX model: {error.__cause__}. Export it again.") from error
    _check_names(model, what)
    _put_in_order(model, what)
    for output in model.graph.outputs:
        if output.name in maps:
            output.meta[_MAP_TYPE] = maps[output.name].SerializeToString()
    return model


def _check_names(model: ir.Model, what: str) -> None:
    """Protobuf hands over as bytes a name that is not UTF-8."""
    for node in model.graph.all_nodes():
        values = (value.name for value in (*node.inputs, *node.outputs) if value is not None)
        for name in (node.op_type, node.domain, node.name, *node.attributes, *values):
            if isinstance(name, bytes):
                raise FileError(f"{what} is damaged: the name {name[:80]!r} is not UTF-8. Fetch or export it again.")


def _put_in_order(model: ir.Model, what: str) -> None:
    """ONNX Runtime takes nodes in any order, and so do we."""
    read = (value for node in model.graph.all_nodes() for value in node.inputs)
    for value in (*read, *model.graph.outputs):
        if value is not None and value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise FileError(
                f"{what} uses {value.name!r}, which no node, input or dense weight gives. Export the model again."
            )
    try:
        model.graph.sort()
    except ValueError:
        raise FileError(f"{what} is not a valid ONNX model: its nodes form a cycle. Export it again.") from None


def _holds_map(kind: onnx.TypeProto) -> bool:
    inner = kind.WhichOneof("value")
    return inner == "map_type" or (
        inner in ("sequence_type", "optional_type") and _holds_map(getattr(kind, inner).elem_type)
    )


def external_files(model: ir.Model) -> list[Path]:
    """The files beside the model that hold its weights."""
    return list({Path(tensor.path): None for tensor in tensors(model) if isinstance(tensor, ir.ExternalTensor)})


def save_onnx(model: ir.Model, path: PathLike, outputs: Outputs | None = None, *, external: bool = False) -> None:
    """Write `model` atomically, or as one of `outputs`. Past 2 GB or if `external`, weights go to `path` + `.data`."""
    streamed = _large_weights(model)
    is_split = sum(tensor.nbytes for _, tensor in streamed) > (0 if external else LARGEST_SINGLE_FILE)
    proto = without_weights(model)
    with contextlib.ExitStack() as stack:
        outputs = outputs or stack.enter_context(Outputs())
        if is_split:
            data_path = Path(f"{Path(path).resolve()}.data")
            with outputs.open(data_path) as file:
                proto.graph.initializer.extend(_write_external(file, data_path.name, streamed))
        with outputs.open(path) as file:
            file.write(proto.SerializeToString())
            if not is_split:
                _append_initializers(file, streamed)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model in one message, with its weights."""
    streamed = _large_weights(model)
    if sum(tensor.nbytes for _, tensor in streamed) > LARGEST_SINGLE_FILE:
        raise GraphError("the model is larger than a ModelProto can hold (2 GB). Save it to a file instead.")
    proto = without_weights(model)
    for name, tensor in streamed:
        header = proto.graph.initializer.add()
        header.CopyFrom(_header(name, tensor))
        header.raw_data = b"".join(_content(tensor))
    return proto


def check(model: ir.Model) -> None:
    """Run ONNX's full check, without reading the weights."""
    proto = without_weights(model)
    declared = {value.name for value in proto.graph.input}
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy())
        for name, tensor in _large_weights(model)
        if name not in declared
    )
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise GraphError(f"the ONNX model is not valid: {' '.join(str(error).split())}") from error


def without_weights(model: ir.Model) -> onnx.ModelProto:
    """The model's message, less the main graph's large initializers."""
    initializers = model.graph.initializers
    everything, large = dict(initializers), [name for name, _ in _large_weights(model)]
    try:
        for name in large:
            del initializers[name]
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise GraphError(f"the ONNX model is damaged, and cannot be written: {cause}. Export it again.") from error
    finally:
        initializers.clear()
        initializers.update(everything)
    # Exporters note on a weight where it came from.
    noted = (everything[name] for name in large if everything[name].metadata_props or everything[name].doc_string)
    proto.graph.value_info.extend(ir.serde.serialize_value(value) for value in noted if not value.is_graph_input())
    for value, declared in zip(model.graph.outputs, proto.graph.output, strict=True):
        if _MAP_TYPE in value.meta:
            declared.type.ParseFromString(value.meta[_MAP_TYPE])
    return proto


def _large_weights(model: ir.Model) -> list[tuple[str, ir.TensorProtocol]]:
    return [
        (name, tensor)
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and (tensor.nbytes >= _STREAMED_FROM_BYTES or isinstance(tensor, ir.ExternalTensor))
    ]


def _append_initializers(file: IO[bytes], weights: Sequence[tuple[str, ir.TensorProtocol]]) -> None:
    """Protobuf merges a message that occurs twice, so each weight can follow as a graph of one initializer."""
    for name, tensor in weights:
        start = _header(name, tensor).SerializeToString() + wire.header(TENSOR_RAW_DATA, tensor.nbytes)
        for field in (GRAPH_INITIALIZER, MODEL_GRAPH):
            start = wire.header(field, len(start) + tensor.nbytes) + start
        file.write(start)
        file.writelines(_content(tensor))


def _write_external(
    file: IO[bytes], location: str, weights: Sequence[tuple[str, ir.TensorProtocol]]
) -> Iterator[onnx.TensorProto]:
    for name, tensor in weights:
        file.write(bytes(-file.tell() % _EXTERNAL_ALIGNMENT))
        header = _header(name, tensor)
        header.data_location = onnx.TensorProto.EXTERNAL
        for key, text in (("location", location), ("offset", file.tell()), ("length", tensor.nbytes)):
            header.external_data.add(key=key, value=str(text))
        file.writelines(_content(tensor))
        yield header


def _header(name: str, tensor: ir.TensorProtocol) -> onnx.TensorProto:
    header = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    if tensor.doc_string:
        header.doc_string = tensor.doc_string
    for key, text in tensor.metadata_props.items():
        header.metadata_props.add(key=key, value=text)
    return header


def _content(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    if tensor.dtype.bitwidth < 8:
        yield tensor.tobytes()
        return
    for chunk in array_chunks(tensor.numpy()):
        yield chunk.view(np.uint8).data


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Every initializer and constant, those of subgraphs and functions too."""
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
                    yield attribute.as_tensor()


def _check_values(tensor: ir.TensorProtocol, model_path: PathLike) -> None:
    try:
        tensor.numpy()
    except (ValueError, TypeError, OverflowError, AssertionError) as error:
        raise FileError(
            f"{model_path} is damaged: the values of {tensor.name!r} do not fit its type and shape ({error}). "
            "Fetch or export it again."
        ) from error


def _check_external(tensor: ir.ExternalTensor, folder: Path, model_path: PathLike) -> None:
    where = f"{model_path} keeps the weight {tensor.name!r} in {str(tensor.location)!r}"
    if "\0" in str(tensor.location) or not (data := (folder / tensor.location).resolve()).is_relative_to(folder):
        raise FileError(f"{where}, outside its own folder, which is not allowed. Save its weights beside it.")
    if not data.is_file():
        raise FileError(f"{where}, which is missing. Copy that file beside the model.")
    if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise FileError(f"{where}, which is truncated. Copy that file again.")
    if data.stat().st_nlink > 1:
        raise FileError(f"{where}, which has several hard links, and ONNX refuses such a file. Replace it by a copy.")
