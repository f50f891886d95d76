"""Caffe2's minidb: records one after another, each two int32 sizes, a key and a value."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from devplace.errors import FileError
from devplace.wire import Buffer

_SIZES = struct.Struct("<ii")
_LONGEST_KEY = 4096


class Record(NamedTuple):
    """The key lies in [key_start, start), and the value in [start, end)."""

    key_start: int
    start: int
    end: int


def is_minidb(content: Buffer) -> bool:
    if len(content) < _SIZES.size:
        return False
    key_size, value_size = _SIZES.unpack_from(content)
    # Text in UTF-32 starts with two small numbers too, but the would-be key then has zeros in it.
    return bool(
        0 < key_size <= _LONGEST_KEY and value_size > 0 and content[_SIZES.size + 1 : _SIZES.size + 4] != b"\0\0\0"
    )


def records(content: Buffer, what: str) -> Iterator[Record]:
    position = number = 0
    while position < len(content):
        key_start = position + _SIZES.size
        key_size, value_size = _SIZES.unpack_from(content, position) if key_start <= len(content) else (1, 0)
        if not 0 < key_size <= _LONGEST_KEY or value_size < 0:
            raise FileError(f"{what} is damaged: record {number} has impossible sizes. Copy or write it again.")
        position = key_start + key_size + value_size
        if position > len(content):
            raise FileError(f"{what} is truncated: it ends inside record {number}. Copy or write it again.")
        yield Record(key_start, key_start + key_size, position)
        number += 1


def record(key: bytes, value: bytes) -> bytes:
    return _SIZES.pack(len(key), len(value)) + key + value
