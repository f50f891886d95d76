"""Counting the messages inside a large one before protobuf builds them, as each costs many times its two bytes."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from devplace import wire
from devplace.net import limits
from devplace.net.schema import Message


def holds_too_many(content: bytes, descriptor: Message) -> bool:
    """Whether a serialised message holds more messages, at any depth, than a net within the limits can."""
    # Device options are messages too, one for each operator at most.
    allowed = 2 * limits.MAX_PARTS
    return len(content) > 2 * allowed and any(islice(_depths(content, descriptor), allowed, None))


def is_too_deep(content: bytes, descriptor: Message) -> bool:
    # Each level is an argument, its net and an operator.
    return any(depth > 3 * (limits.MAX_NESTING + 1) for depth in _depths(content, descriptor))


def _depths(content: bytes, descriptor: Message) -> Iterator[int]:
    """The depth of each message inside this one."""
    pending = [(0, len(content), descriptor, 1)]
    while pending:
        position, end, descriptor, depth = pending.pop()
        while (position := _after_list_items(content, position, end, descriptor)) < end:
            field = wire.field_at(content, position, end)
            position = field.end
            known = descriptor.fields_by_number.get(field.number)
            if known and known.message_type and field.wire_type == wire.DELIMITED:
                pending.append((field.body, field.end, known.message_type, depth + 1))
                yield depth


def _after_list_items(content: bytes, start: int, end: int, descriptor: Message) -> int:
    run = _list_items().match(content, start, end) if descriptor.name == "Argument" else None
    return run.end() if run else start


@cache
def _list_items() -> re.Pattern[bytes]:
    """An argument's floats, ints and short strings, which are passed over with no Python for each."""
    short_strings = b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(0x80))
    return re.compile(rb"(?:\x30[\x80-\xff]{0,9}[\x00-\x7f]|\x2d.{4}|\x3a(?:%s)){0,4096}" % short_strings, re.DOTALL)
