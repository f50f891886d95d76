"""Protobuf's wire format: where a message's fields lie, found without reading their content."""

from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

Buffer = bytes | mmap

VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 = range(6)


class WireError(ValueError):
    """The bytes are not what their format allows."""


class TruncatedError(WireError):
    """The bytes end in the middle of something."""


class Field(NamedTuple):
    """A field lies in [start, end), and its content, after the tag and any length, in [body, end)."""

    number: int
    wire_type: int
    start: int
    body: int
    end: int


def fields(content: Buffer, start: int = 0, end: int | None = None) -> Iterator[Field]:
    end = len(content) if end is None else end
    while start < end:
        field = field_at(content, start, end)
        yield field
        start = field.end


def field_at(content: Buffer, start: int, end: int) -> Field:
    """The field that begins at `start`. A group counts as one field."""
    field = _token_at(content, start, end)
    if field.wire_type == GROUP_END:
        raise WireError("a group ends that never began")
    position, depth = field.end, int(field.wire_type == GROUP_START)
    while depth:
        inner = _token_at(content, position, end)
        depth += (inner.wire_type == GROUP_START) - (inner.wire_type == GROUP_END)
        position = inner.end
        if depth > 100 or position - start > 1 << 20:
            raise WireError("a group is too deep or too long")
    return field if position == field.end else field._replace(end=position)


def _token_at(content: Buffer, start: int, end: int) -> Field:
    tag, body = _varint_at(content, start, end, longest=5)
    number, wire_type = tag >> 3, tag & 7
    if not 0 < number < 1 << 29 or wire_type > FIXED32:
        raise WireError("a field has an impossible tag")
    if wire_type == DELIMITED:
        size, body = _varint_at(content, body, end, longest=6)
    elif wire_type == VARINT:
        size = _varint_at(content, body, end, longest=10)[1] - body
    else:
        size = 8 if wire_type == FIXED64 else 4 if wire_type == FIXED32 else 0
    if body + size > end:
        raise TruncatedError(f"at least {body + size - end:,} bytes are missing")
    return Field(number, wire_type, start, body, body + size)


def _varint_at(content: Buffer, start: int, end: int, longest: int) -> tuple[int, int]:
    if start < end and content[start] < 0x80:
        return content[start], start + 1
    value = 0
    for index, byte in enumerate(content[start : min(end, start + longest)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    if start + longest > end:
        raise TruncatedError("it ends inside a field")
    raise WireError("a number is too long")


def header(number: int, size: int) -> bytes:
    """What precedes `size` bytes of content in the field `number`, which is below 16."""
    encoded = [number << 3 | DELIMITED]
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])
