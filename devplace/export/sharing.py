"""Blobs that share their storage in Caffe2, where a write to one of them changes the others."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from devplace.errors import ConversionError
from devplace.export.context import OpContext, Quantized
from devplace.export.rules import Rule
from devplace.graph import Value
from devplace.net import Net, Op
from devplace.net.versions import effects

SHARED_WRITE = "shared write"
"""The type of the operator that makes such a change explicit. No Caffe2 operator has a space in its name."""

_ALIASES = ("Alias", "AliasWithName")
_WITH_NEW_STORAGE = (*_ALIASES, "ATen", "Free", "RecurrentNetwork")
_UNCHANGED_IN_PLACE = frozenset(
    """Copy EnsureCPUOutput EnsureDense ExpandDims Flatten FlattenToVec MergeDim NanCheck NegateGradient PrependDim
    Reshape ResizeLike Squeeze StopGradient""".split()
)


class _Member(NamedTuple):
    """A blob's place in a shared storage."""

    storage: Hashable
    cause: Op
    is_certain: bool
    """False if only a branch or a loop shares it, which may not run."""


def changes_values(op: Op, blob: str) -> bool:
    """Whether an operator that writes `blob` gives its elements other values."""
    keeps = op.type in _UNCHANGED_IN_PLACE or (op.type == "Dropout" and op.args.get("is_test"))
    return not (keeps and op.inputs[:1] == (blob,))


def shared_writes(init: Net, net: Net) -> dict[int, list[Op]]:
    """The operators that must follow each position of `net`; those for the init net come after position -1."""
    if not any(op.type in (*_ALIASES, "RecurrentNetwork") for each in (init, net) for op in each.walk()):
        return {}
    steps = [(-1, op, is_inner) for outer in init.ops for op, is_inner in _unrolled(outer)]
    steps += [(position, op, is_inner) for position, outer in enumerate(net.ops) for op, is_inner in _unrolled(outer)]
    members: dict[str, _Member] = {}
    added: dict[int, list[Op]] = {}
    for index, (position, op, is_inner) in enumerate(steps):
        for blob, other in _changed_pairs(members, op):
            cause = members[other].cause
            is_exact = members[blob].is_certain and members[other].is_certain and not is_inner and position >= 0
            # The ends of a recurrent state differ in size, so sizes cannot tell whether a write keeps the storage.
            is_part = cause.type not in _ALIASES
            facts = {"is_exact": is_exact and (blob in op.inputs or not is_part), "is_part": is_part}
            change = Op.make(SHARED_WRITE, [other, blob], other, cause=str(cause), writer=str(op), **facts)
            reads = (later.inputs for place, later, _ in steps[index + 1 :] if place == position) if is_inner else ()
            if position >= 0 and any(other in names for names in reads):
                # The branch or loop goes on to read it, so all its results depend on it.
                change = replace(change, outputs=(other, *effects(net.ops[position]).writes))
            added.setdefault(position, []).append(change)
        _rebind(members, op, index, is_inner)
    return added


def _changed_pairs(members: Mapping[str, _Member], op: Op) -> Iterator[tuple[str, str]]:
    """Each blob that the operator writes, with each other one that this changes."""
    for blob in op.outputs if op.type not in _WITH_NEW_STORAGE else ():
        if blob in members and changes_values(op, blob):
            sharing = (name for name, member in members.items() if member.storage == members[blob].storage)
            yield from ((blob, other) for other in sharing if other not in op.outputs)


def _unrolled(op: Op, is_inner: bool = False) -> Iterator[tuple[Op, bool]]:
    """The operators that run in the net's own workspace. A loop's come twice, as each turn follows another."""
    if op.type not in ("If", "While"):
        yield op, is_inner
        return
    for net in op.nested_nets * (2 if op.type == "While" else 1):
        for inner in net.ops:
            yield from _unrolled(inner, True)


def _rebind(members: dict[str, _Member], op: Op, index: int, is_inner: bool) -> None:
    if op.type in _ALIASES and op.inputs and op.outputs:
        source = members.setdefault(op.inputs[0], _Member(index, op, True))
        members[op.outputs[0]] = source._replace(is_certain=source.is_certain and not is_inner)
    elif op.type in _WITH_NEW_STORAGE:
        for blob in members.keys() & op.outputs:
            member = members.pop(blob)
            members.update({blob: member._replace(is_certain=False)} if is_inner else {})
    if op.type == "RecurrentNetwork":
        # All steps of a state and its last step are two ends of one tensor.
        pairs = zip(op.args.get("alias_src", ()), op.args.get("alias_dst", ()), strict=False)
        members.update({target: _Member((index, source), op, not is_inner) for source, target in pairs})


def _after_write(
    op: OpContext,
    blob: Value | Quantized,
    written: Value | Quantized,
    *,
    cause: str,
    writer: str,
    is_exact: bool,
    is_part: bool,
) -> Value:
    """Caffe2 keeps a blob's storage while its type and size stay."""
    if is_exact and isinstance(blob, Value) and isinstance(written, Value) and blob.dtype == written.dtype:
        if is_part:
            own, new = (op.g.sizes([x.size()]) for x in (blob, written))
            common = op.g.op("Min", own, new)
            parts = [blob.ravel().slice(0, 0, own - common), written.ravel().slice(0, new - common)]
            return op.g.concat(parts).reshape_like(blob)
        if _element_count(blob) == _element_count(written):
            return written.reshape_like(blob)
    kept, changed = op.source.inputs
    raise ConversionError(
        f"{cause} makes {kept!r} share its storage with {changed!r}, and what {kept!r} holds after {writer} depends on "
        f"how Caffe2 reuses memory. Let that operator write a new blob, or give {kept!r} a Copy."
    )


def _element_count(x: Value) -> tuple[int, list[str]]:
    """Its known factor, and the symbols of the others."""
    known = math.prod(size for size in x.shape if isinstance(size, int))
    return known, sorted(size for size in x.shape if isinstance(size, str))


SHARED_WRITE_RULE = Rule(_after_write)
