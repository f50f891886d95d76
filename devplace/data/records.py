"""Samples that are a database's records: TensorProtos, or the Datum messages of Caffe 1."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf.message import DecodeError

from devplace.data.augmentation import Draw
from devplace.data.databases import Database
from devplace.data.decoding import ImageDecoder
from devplace.data.images import ImageOptions, ImageTransform, image_of_pixels
from devplace.data.workers import written_by_process
from devplace.errors import DataError
from devplace.net.schema import BlobProto, CaffeDatum, Message, TensorProto, TensorProtos
from devplace.net.tensor_protos import tensor_array
from devplace.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

_FIRST_TENSOR_TAG = b"\x0a"


class RecordSource:
    """The first record sets the columns. The first column goes through the image options if it holds images."""

    def __init__(self, database: Database, what: str, options: ImageOptions, wanted: TensorSpec | None) -> None:
        self._database = database
        self._what = what
        self._transform = None
        self._decoder = ImageDecoder(options.background)
        if not len(database):
            raise DataError(f"{what} is empty: it has no records. Write it again.")
        try:
            _refuse_checkpoint(database.value(0), what)
            tensors = _tensors(database.value(0))
            names = [tensor.name for tensor in tensors]
            if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
                names = ["data", "label", *(f"column_{position}" for position in range(2, len(names)))][: len(names)]
            specs = {
                name: TensorSpec.of(tensor_array(tensor)) for name, tensor in zip(names[1:], tensors[1:], strict=True)
            }
            takes_strings = wanted is not None and np.dtype(wanted.dtype).kind == "O"
            if options != ImageOptions() or (tensors[0].data_type == TensorProto.STRING and not takes_strings):
                self._transform = ImageTransform(options, wanted, self._image(tensors[0], 0))
            first = self._transform.spec if self._transform else TensorSpec.of(tensor_array(tensors[0]))
        except (DecodeError, ValueError) as error:
            raise self._unreadable(0, error) from error
        self.specs: Mapping[str, TensorSpec] = {names[0]: first, **specs}
        self.images = self._transform.options if self._transform else None

    def __len__(self) -> int:
        return len(self._database)

    def read(self, indices: Array, out: dict[str, Array], draws: Sequence[Draw] = ()) -> None:
        columns = [(position, name, out[name]) for position, name in enumerate(self.specs) if name in out]
        for row, index in enumerate(indices.tolist()):
            try:
                tensors = self._tensors(index)
                for position, name, buffer in columns:
                    if position == 0 and self._transform:
                        self._write(self._transform, tensors[0], index, buffer[row], draws[row] if draws else None)
                        continue
                    sample = tensor_array(tensors[position])
                    dtype, shape = self.specs[name]
                    if buffer.dtype.kind == "O" != dtype.kind and (
                        not sample.size or sample.shape[1:] == (shape or ())[1:]
                    ):
                        buffer[row] = sample  # Of a ragged column.
                    elif (sample.dtype, sample.shape) == (dtype, shape):
                        buffer[row, ...] = sample
                    else:
                        raise ValueError(
                            f"its {name!r} is {TensorSpec.of(sample)}, but the first is {self.specs[name]}"
                        )
            except (DecodeError, ValueError) as error:
                raise self._unreadable(index, error) from error

    def whole_records(self) -> Iterator[list[Array]]:
        """Each record's tensors as they are stored, whatever their shapes."""
        for index in range(len(self)):
            try:
                tensors = self._tensors(index)
                yield [np.atleast_1d(tensor_array(tensor)) for tensor in tensors]
            except (DecodeError, ValueError) as error:
                raise self._unreadable(index, error) from error

    def _tensors(self, index: int) -> list[Message]:
        tensors = _tensors(self._database.value(index))
        if len(tensors) != len(self.specs):
            raise ValueError(f"it has {len(tensors)} tensors, but the first record has {len(self.specs)}")
        return tensors

    def _write(self, transform: ImageTransform, tensor: Message, index: int, out: Array, draw: Draw | None) -> None:
        encoded = tensor.string_data if tensor.data_type == TensorProto.STRING else []
        if not (len(encoded) == 1 and written_by_process(encoded[0], self._decoder.background, transform, out, draw)):
            transform.write(self._image(tensor, index), out, draw)

    def _image(self, tensor: Message, index: int) -> "Image":
        if tensor.data_type != TensorProto.STRING:
            return image_of_pixels(tensor_array(tensor))
        if len(tensor.string_data) != 1:
            raise ValueError(f"it holds {len(tensor.string_data)} strings where one encoded image should be")
        return self._decoder.decode(tensor.string_data[0], f"record {index} of {self._what}")

    def _unreadable(self, index: int, error: Exception) -> DataError:
        key = self._database.key(index).decode(errors="backslashreplace")
        problem = "it is not a TensorProtos message" if isinstance(error, DecodeError) else error
        return DataError(
            f"cannot read record {index} (key {key!r:.100}) of {self._what}: {problem}. Write it again, or take it out."
        )


def _refuse_checkpoint(value: bytes, what: str) -> None:
    try:
        is_blob = value.startswith(_FIRST_TENSOR_TAG) and BlobProto.FromString(value).type
    except DecodeError:
        return
    if is_blob:
        raise DataError(
            f"{what} is a checkpoint or a predictor export, not a dataset. Pass it as the net or with `init=`."
        )


def _tensors(value: bytes) -> list[Message]:
    if not value.startswith(_FIRST_TENSOR_TAG):
        return _datum_tensors(CaffeDatum.FromString(value))
    tensors = list(TensorProtos.FromString(value).protos)
    for tensor in tensors:
        # Writers often leave out the shape of a list.
        count = max(map(len, (tensor.float_data, tensor.int32_data, tensor.int64_data, tensor.double_data)))
        if count != 1 and not (tensor.dims or tensor.string_data or tensor.byte_data or tensor.raw_data):
            tensor.dims.append(count)
    return tensors


def _datum_tensors(datum: Message) -> list[Message]:
    dims = (datum.channels, datum.height, datum.width)
    if datum.encoded:
        data = TensorProto(data_type=TensorProto.STRING, string_data=[datum.data])
    elif datum.data:
        data = TensorProto(data_type=TensorProto.BYTE, dims=dims, byte_data=datum.data)
    elif datum.float_data:
        data = TensorProto(dims=dims, float_data=datum.float_data)
    else:
        raise ValueError("it holds no tensors")
    return [data, TensorProto(data_type=TensorProto.INT32, int32_data=[datum.label])]
