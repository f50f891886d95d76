"""Writing blobs as Caffe2's Save operator does, a piece at a time, for its Load operator to read."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from devplace import wire
from devplace.files import PathLike, array_chunks, atomic_write
from devplace.net import minidb
from devplace.net.checkpoints import CHUNK_SEPARATOR, MUTEX
from devplace.net.dtypes import data_type_of
from devplace.net.schema import BlobProto
from devplace.tensors import Array

_TENSOR_FIELD, _FLOAT_DATA_FIELD = 3, 3


def write_checkpoint(path: PathLike, arrays: Mapping[str, Array], mutexes: Iterable[str] = ()) -> None:
    """A minidb, which appears whole or not at all."""
    with atomic_write(path) as file:
        for name, array in arrays.items():
            for number, blob in enumerate(_segments(name, array)):
                file.write(minidb.record(name.encode() + CHUNK_SEPARATOR + b"%d" % number, blob))
        for name in mutexes:
            file.write(minidb.record(name.encode(), BlobProto(name=name, type=MUTEX, content=b"").SerializeToString()))


def _segments(name: str, array: Array) -> Iterator[bytes]:
    end = 0
    for piece in array_chunks(array):
        blob = BlobProto(name=name, type="Tensor")
        tensor, floats = blob.tensor, b""
        tensor.dims.extend(array.shape)
        tensor.data_type, tensor.segment.begin, tensor.segment.end = data_type_of(array.dtype), end, end + piece.size
        end += piece.size
        if piece.dtype == np.float32:
            # Protobuf would take floats one by one. A message that is given twice is merged, so they follow as bytes.
            field = wire.header(_FLOAT_DATA_FIELD, piece.nbytes)
            floats = wire.header(_TENSOR_FIELD, len(field) + piece.nbytes) + field + piece.tobytes()
        elif piece.dtype == np.float16:
            tensor.int32_data.extend(piece.view(np.uint16).tolist())
        else:
            kind = {"float64": "double", "int64": "int64", "object": "string"}.get(piece.dtype.name, "int32")
            getattr(tensor, f"{kind}_data").extend((piece.astype(np.int32) if kind == "int32" else piece).tolist())
        yield blob.SerializeToString() + floats
