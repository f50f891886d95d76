"""Binary nets. Large float lists are read as views of the file, and large lists are written in pieces.

Protobuf parses and writes everything else, one operator at a time, so its 2 GB limit does not apply to the file.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from devplace import wire
from devplace.errors import NetError
from devplace.files import array_chunks, release_pages
from devplace.net import limits
from devplace.net.messages import MessageReader, to_message, too_many_parts
from devplace.net.ops import Argument, Net, Op
from devplace.net.schema import ARG_FLOATS, ARG_INTS, NET_OP, OP_ARG, ArgumentDef, NetDef, OperatorDef
from devplace.tensors import Array
from devplace.wire import DELIMITED, FIXED32, Buffer, Field

_FLOAT_TAG = ARG_FLOATS << 3 | FIXED32
_TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])

_LARGE_BYTES = 1024
"""Below this, protobuf is faster than a view."""
_LARGEST_MESSAGE = 2**31 - 1
_TAGS_AT_ONCE = 1 << 19
_MOST_FIELDS_BESIDE_FLOATS = 16
_VARINT_STEPS = np.uint64(1) << np.arange(7, 64, 7, dtype=np.uint64)


def parse_binary_net(content: Buffer, what: str, large_bytes: int = _LARGE_BYTES) -> Net:
    """Raises WireError or protobuf's DecodeError if `content` is not a well-formed message."""
    found: list[Field] = []
    for field in wire.fields(content):
        found.append(field)
        _release(content, field)
        if len(found) > limits.MAX_PARTS:
            raise too_many_parts(what)
    reader = MessageReader(what)
    op_fields = [field for field in found if _is_message(field, NET_OP)]
    reader.count(len(op_fields))
    ops = tuple(_read_op(content, field, reader, large_bytes) for field in op_fields)
    rest = b"".join(content[field.start : field.end] for field in found if not _is_message(field, NET_OP))
    return replace(reader.net(reader.parse(NetDef, rest)), ops=ops)


def _is_message(field: Field, number: int) -> bool:
    return field.number == number and field.wire_type == DELIMITED


def _release(content: Buffer, field: Field) -> None:
    if field.end - field.start >= _LARGE_BYTES:
        release_pages(np.frombuffer(content, np.uint8, field.end - field.start, field.start))


def _read_op(content: Buffer, op_field: Field, reader: MessageReader, large_bytes: int) -> Op:
    if op_field.end - op_field.body < large_bytes:
        return reader.op(reader.parse(OperatorDef, content[op_field.body : op_field.end]))
    kept: list[bytes] = []
    views: list[Array | None] = []
    for field in wire.fields(content, op_field.body, op_field.end):
        if len(kept) > limits.MAX_PARTS:
            reader.count(len(kept))
        is_argument = _is_message(field, OP_ARG)
        cut = _cut_floats(content, field) if is_argument and field.end - field.body >= large_bytes else None
        kept.append(wire.header(OP_ARG, len(cut.rest)) + cut.rest if cut else content[field.start : field.end])
        if is_argument:
            views.append(cut.floats if cut else None)
    _release(content, op_field)
    op = reader.op(reader.parse(OperatorDef, b"".join(kept)))
    pairs = zip(op.arguments, views, strict=True)
    return replace(op, arguments=tuple(old if view is None else replace(old, floats=view) for old, view in pairs))


class _Cut(NamedTuple):
    floats: Array
    rest: bytes


def _cut_floats(content: Buffer, argument: Field) -> _Cut | None:
    """An argument's floats and its other fields, if the floats lie in one run. Anything odd is left to protobuf."""
    floats = None
    others: list[Field] = []
    position = argument.body
    while position < argument.end:
        field = wire.field_at(content, position, argument.end)
        position = field.end
        size = field.end - field.body
        if field.number != ARG_FLOATS and len(others) < _MOST_FIELDS_BESIDE_FLOATS:
            others.append(field)
        elif field.number != ARG_FLOATS or floats is not None:
            return None
        elif content[field.start] == _FLOAT_TAG:
            floats = _tagged_floats(content, field.start, argument.end)
            position = field.start + len(floats) * _TAGGED_FLOAT.itemsize
        elif content[field.start] == ARG_FLOATS << 3 | DELIMITED and size and size % 4 == 0:
            floats = np.frombuffer(content, "<f4", size // 4, field.body)
        else:
            return None
    return None if floats is None else _Cut(floats, b"".join(content[field.start : field.end] for field in others))


def _tagged_floats(content: Buffer, start: int, end: int) -> Array:
    """The run of floats at `start`, each behind its tag, as a view with a stride of five bytes."""
    rows = np.frombuffer(content, _TAGGED_FLOAT, (end - start) // _TAGGED_FLOAT.itemsize, start)
    for first in range(0, len(rows), _TAGS_AT_ONCE):
        tags = rows["tag"][first : first + _TAGS_AT_ONCE]
        is_other = tags != _FLOAT_TAG
        release_pages(tags)
        if is_other.any():
            return rows["value"][: first + int(is_other.argmax())]
    return rows["value"]


def write_binary_net(net: Net, file: IO[bytes]) -> None:
    """Write the bytes that Caffe2 would, in constant memory."""
    for piece in _net_pieces(net):
        file.writelines(piece.chunks)


def net_bytes(net: Net) -> bytes:
    """The net as one message, which protobuf must be able to parse."""
    pieces = list(_net_pieces(net))
    if sum(piece.size for piece in pieces) > _LARGEST_MESSAGE:
        raise NetError(f"the net {net.name!r} is over protobuf's limit of 2 GB for a message. Save it with `save`.")
    return b"".join(chunk for piece in pieces for chunk in piece.chunks)


def _net_pieces(net: Net) -> Iterator["_Piece"]:
    before, after = _split(to_message(replace(net, ops=()), NetDef()).SerializePartialToString(), NET_OP)
    yield _Piece.of(before)
    for op in net.ops:
        yield from _in_field(NET_OP, _op_pieces(op))
    yield _Piece.of(after)


class _Piece(NamedTuple):
    """Bytes whose number is known before they are made."""

    size: int
    chunks: Iterable[bytes | memoryview]

    @classmethod
    def of(cls, content: bytes) -> "_Piece":
        return cls(len(content), [content])


def _in_field(number: int, pieces: list[_Piece]) -> list[_Piece]:
    return [_Piece.of(wire.header(number, sum(piece.size for piece in pieces))), *pieces]


def _split(message: bytes, number: int) -> tuple[bytes, bytes]:
    """A serialised message, cut where the field `number` belongs."""
    position = next((field.start for field in wire.fields(message) if field.number > number), len(message))
    return message[:position], message[position:]


def _op_pieces(op: Op) -> list[_Piece]:
    if not any(map(_has_large_list, op.arguments)):
        return [_Piece.of(to_message(op, OperatorDef()).SerializePartialToString())]
    before, after = _split(to_message(replace(op, arguments=()), OperatorDef()).SerializePartialToString(), OP_ARG)
    arguments = [piece for argument in op.arguments for piece in _in_field(OP_ARG, _argument_pieces(argument))]
    return [_Piece.of(before), *arguments, _Piece.of(after)]


def _has_large_list(argument: Argument) -> bool:
    return any(array is not None and array.nbytes >= _LARGE_BYTES for array in (argument.floats, argument.ints))


def _argument_pieces(argument: Argument) -> list[_Piece]:
    rest = to_message(replace(argument, floats=None, ints=None), ArgumentDef()).SerializePartialToString()
    before, after = _split(rest, ARG_INTS)
    pieces = [_Piece.of(before)]
    if argument.floats is not None:
        pieces.append(_Piece(argument.floats.size * _TAGGED_FLOAT.itemsize, _float_chunks(argument.floats)))
    if argument.ints is not None:
        chunks = (ArgumentDef(ints=chunk.tolist()).SerializeToString() for chunk in array_chunks(argument.ints))
        pieces.append(_Piece(_tagged_varints_size(argument.ints), chunks))
    return [*pieces, _Piece.of(after)]


def _float_chunks(floats: Array) -> Iterator[memoryview]:
    for chunk in array_chunks(floats):
        rows = np.full(chunk.size * _TAGGED_FLOAT.itemsize, _FLOAT_TAG, np.uint8)
        rows.view(_TAGGED_FLOAT)["value"] = chunk
        yield rows.data


def _tagged_varints_size(ints: Array) -> int:
    extra_bytes = (np.searchsorted(_VARINT_STEPS, chunk.astype(np.uint64), "right") for chunk in array_chunks(ints))
    return 2 * ints.size + sum(int(extra.sum()) for extra in extra_bytes)
