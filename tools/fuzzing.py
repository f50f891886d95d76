"""What the targets of `tools.fuzz` share."""

import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from devplace.errors import DevplaceError

TESTS = Path(__file__).resolve().parents[1] / "tests"
_TOKENS = [
    *(bytes([byte]) for byte in b"\x00\x01\x0a\x12\x2a\x2d\x2b\x2c\x30\x7f\x80\xff"),
    *(b"\xad\x00", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\x80" * 9 + b"\x01"),
    *(
        token.encode()
        for token in ("{", "}", '"', "'", "#", "\\", "\n", " ", "-", "e99", ".", "0", "floats: ", "x", ":")
    ),
]


def mutate(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice((0, 1, 1, 1, 2, 3, 8))):
        at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        size = rng.choice((1, 1, 2, 5, 40))
        match rng.randrange(12):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + size]
            case 2:
                content[at:at] = content[other : other + size]
            case 3:
                content[at:at] = rng.choice(_TOKENS)
            case 4 | 5 | 6 | 7:
                token = rng.choice(_TOKENS)
                content[at : at + len(token)] = token
            case _:
                content[at : at + 1] = rng.randbytes(1)
    return bytes(content)


def or_none(read, *errors):
    try:
        return read()
    except (DevplaceError, *errors):
        return None


@cache
def fixtures(*patterns):
    return [path.read_bytes() for pattern in patterns for path in sorted(TESTS.glob(pattern))]


def damaging(samples):
    return lambda rng: mutate(rng.choice(samples()), rng)


class Target(NamedTuple):
    make: Callable[[random.Random], Any]
    check: Callable[[Any], bool]
    """Raises if the reader is at fault. Otherwise says whether it accepted the input."""
