"""What Caffe2's Save operator and predictor exporter write: blobs in a minidb, and perhaps a net among them."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from devplace.errors import FileError, NetError
from devplace.net import limits, minidb
from devplace.net.dtypes import dtype_of
from devplace.net.fills import fill_ops, quantized_fill
from devplace.net.messages import MessageReader, read_only, too_many_parts
from devplace.net.ops import Net, Op
from devplace.net.schema import BlobProto, Message, MetaNetDef
from devplace.net.tensor_protos import shaped, tensor_array
from devplace.net.wire import Buffer

_META_NET = "!!META_NET_DEF"
_CHUNK_SEPARATOR = b"#%"


class Checkpoint(NamedTuple):
    init: Net
    net: Net | None = None
    """Only a predictor export has one."""


def read_checkpoint(content: Buffer, what: str) -> Checkpoint:
    chunks: dict[bytes, list[minidb.Record]] = defaultdict(list)
    for number, record in enumerate(minidb.records(content, what)):
        if number == 0 and not _is_blob(content[record.start : record.end]):
            raise FileError(
                f"{what} is a dataset, or is damaged: its records are not blobs. Pass a dataset with --data."
            )
        if number >= limits.MAX_PARTS:
            raise too_many_parts(what)
        chunks[content[record.key_start : record.start].partition(_CHUNK_SEPARATOR)[0]].append(record)
    ops: list[Op] = []
    meta = None
    for key, records in chunks.items():
        try:
            blobs = [BlobProto.FromString(content[record.start : record.end]) for record in records]
            if key.decode() == _META_NET:
                meta = MetaNetDef.FromString(blobs[0].content or b"".join(blobs[0].tensor.string_data))
            else:
                ops += _blob_ops(key.decode(), blobs)
        except (DecodeError, ValueError, NetError) as error:
            raise FileError(
                f"{what} is truncated or damaged: cannot read the blob {key.decode(errors='replace')!r}: "
                f"{str(error).rstrip('.')}. Copy or save it again."
            ) from error
    return Checkpoint(Net(tuple(ops))) if meta is None else _predictor(meta, ops, what)


def _is_blob(value: bytes) -> bool:
    try:
        return bool(BlobProto.FromString(value).type)
    except DecodeError:
        return False


def _blob_ops(name: str, blobs: list[Message]) -> tuple[Op, ...]:
    kind = blobs[0].type
    if blobs[0].HasField("tensor"):
        return fill_ops(name, read_only(tensor_array(*(blob.tensor for blob in blobs))))
    if kind == "Int8TensorCPU":
        tensor = blobs[0].qtensor
        integers = shaped(np.array(tensor.data, np.int32).astype(dtype_of(tensor.data_type)), tensor.dims)
        if not tensor.bias.is_integer() or abs(tensor.bias) >= 2**31:
            raise ValueError(f"its zero point is {tensor.bias}")
        return (quantized_fill(name, integers, tensor.scale, int(tensor.bias)),)
    if kind == "std::unique_ptr<std::mutex>":
        return (Op.make("CreateMutex", (), name),)
    if kind in ("", "Tensor"):
        raise ValueError("it has no content")
    # Readers, counters and the like have no place in an init net.
    return ()


def _predictor(meta: Message, weights: list[Op], what: str) -> Checkpoint:
    reader = MessageReader(what)
    nets = {entry.key: reader.net(entry.value) for entry in meta.nets}
    names = {entry.key: tuple(blob for blob in entry.value if isinstance(blob, str)) for entry in meta.blobs}
    net = nets.get("PREDICT_NET_TYPE")
    if net is None:
        raise FileError(f"{what} is a predictor export with no predict net. Export it again with one.")
    inputs, outputs = names.get("INPUTS_BLOB_TYPE", ()), names.get("OUTPUTS_BLOB_TYPE", ())
    # The exporter's init nets load the weights from this same file, and put zeros in the inputs and outputs.
    placeholders = {(blob,) for blob in inputs + outputs}
    further = [
        op
        for key in ("GLOBAL_INIT_NET_TYPE", "PREDICT_INIT_NET_TYPE")
        for op in nets.get(key, Net()).ops
        if op.inputs != ("!!PREDICTOR_DBREADER",) and not (op.type == "ConstantFill" and op.outputs in placeholders)
    ]
    stored = {blob for op in weights for blob in op.outputs}
    if missing := [blob for blob in names.get("PARAMETERS_BLOB_TYPE", ()) if blob not in stored]:
        raise FileError(f"{what} is truncated: it lacks the weight {missing[0]!r}. Copy or export it again.")
    return Checkpoint(Net((*weights, *further)), replace(net, external_outputs=outputs or net.external_outputs))
