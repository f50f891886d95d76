"""What Caffe2's Save operator and predictor exporter write: blobs in a database, and perhaps a net among them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from devplace.errors import FileError, NetError
from devplace.files import release_pages
from devplace.net import limits, minidb
from devplace.net.dtypes import dtype_of
from devplace.net.fills import fill_ops, quantized_fill
from devplace.net.lmdb_files import is_lmdb, open_lmdb
from devplace.net.messages import MessageReader, read_only, too_many_parts
from devplace.net.ops import Net, Op
from devplace.net.schema import BlobProto, Message, MetaNetDef
from devplace.net.tensor_protos import shaped, tensor_array
from devplace.wire import Buffer

_META_NET = "!!META_NET_DEF"
_RELEASED_FROM_BYTES = 1 << 20
CHUNK_SEPARATOR = b"#%"
MUTEX = "std::unique_ptr<std::mutex>"


class SavedBlobs(NamedTuple):
    init: Net
    net: Net | None
    """Only a predictor export has one."""
    left_out: dict[str, str]
    """What kind of thing each blob is that no init net can make."""


def is_database(content: Buffer) -> bool:
    return minidb.is_minidb(content) or is_lmdb(content)


def read_checkpoint(content: Buffer, path: Path) -> SavedBlobs:
    chunks: dict[bytes, list[Callable[[], bytes]]] = defaultdict(list)
    ops: list[Op] = []
    left_out = {}
    meta = None
    key = b""
    try:
        for number, (key, read) in enumerate(_records(content, path)):
            if number == 0 and not _is_blob(read()):
                raise FileError(
                    f"{path} is a dataset, or is damaged: its records are not blobs. Pass a dataset with `data=`."
                )
            if number >= limits.MAX_PARTS:
                raise too_many_parts(str(path))
            chunks[key.partition(CHUNK_SEPARATOR)[0]].append(read)
        for key, reads in chunks.items():
            first, others = BlobProto.FromString(reads[0]()), (BlobProto.FromString(read()) for read in reads[1:])
            if key.decode() == _META_NET:
                meta = MetaNetDef.FromString(first.content or b"".join(first.tensor.string_data))
            elif made := _blob_ops(key.decode(), first, others):
                ops += made
            else:
                left_out[key.decode()] = f"a {first.type:.80}"
    except (DecodeError, ValueError, NetError) as error:
        raise FileError(
            f"{path} is truncated or damaged: cannot read the blob {key.decode(errors='replace')!r}: "
            f"{str(error).rstrip('.')}. Copy or save it again."
        ) from error
    init, net = (Net(tuple(ops)), None) if meta is None else _predictor(meta, ops, str(path))
    return SavedBlobs(init, net, left_out)


def holds_blobs(content: Buffer, path: Path) -> bool:
    """Whether a database is a checkpoint or a predictor export, and not a dataset."""
    return any(_is_blob(read()) for _, read in islice(_records(content, path), 1))


def is_predictor_export(content: Buffer, path: Path) -> bool:
    return any(key.startswith(_META_NET.encode()) for key, _ in _records(content, path))


def _records(content: Buffer, path: Path) -> Iterator[tuple[bytes, Callable[[], bytes]]]:
    """Each key, and a way to read its value, so that only one blob's records are in memory at a time."""
    if not is_lmdb(content):
        for record in minidb.records(content, str(path)):
            yield content[record.key_start : record.start], partial(_cut, content, record.start, record.end)
        return
    if not path.is_file():
        raise FileError(f"{path} is an LMDB, which can be read only from its file. Pass its path.")
    database = open_lmdb(path, FileError)
    yield from ((database.key(index), partial(database.value, index)) for index in range(len(database)))


def _cut(content: Buffer, start: int, end: int) -> bytes:
    value = content[start:end]
    if len(value) >= _RELEASED_FROM_BYTES:
        release_pages(np.frombuffer(content, np.uint8, end - start, start))
    return value


def _is_blob(value: bytes) -> bool:
    try:
        return bool(BlobProto.FromString(value).type)
    except DecodeError:
        return False


def _blob_ops(name: str, first: Message, others: Iterator[Message]) -> tuple[Op, ...]:
    kind = first.type
    if first.HasField("tensor"):
        return fill_ops(name, read_only(tensor_array(first.tensor, (blob.tensor for blob in others))))
    if kind == "Int8TensorCPU":
        tensor = first.qtensor
        integers = shaped(np.array(tensor.data, np.int32).astype(dtype_of(tensor.data_type)), tensor.dims)
        if not tensor.bias.is_integer() or abs(tensor.bias) >= 2**31:
            raise ValueError(f"its zero point is {tensor.bias}")
        return (quantized_fill(name, integers, tensor.scale, int(tensor.bias)),)
    if kind == MUTEX:
        return (Op.make("CreateMutex", (), name),)
    if kind in ("", "Tensor"):
        raise ValueError("it has no content")
    # Readers, counters and the like have no place in an init net.
    return ()


def _predictor(meta: Message, weights: list[Op], what: str) -> tuple[Net, Net]:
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
    return Net((*weights, *further)), replace(net, external_outputs=outputs or net.external_outputs)
