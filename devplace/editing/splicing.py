"""Putting operators into a net and taking them out, so that every other read still sees what it should."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from devplace.editing.draft import Draft
from devplace.editing.renaming import holds_nets, rename_blobs, swap
from devplace.editing.sequence import BlobValue, Node, order_of
from devplace.errors import NetError
from devplace.net import Op


def insert(draft: Draft, ops: Sequence[Op], after: Node | None) -> list[Node]:
    """Add a side branch: nothing that was there reads its results."""
    nodes = draft.add(ops, after)
    _refuse_clobbering(draft, nodes, set())
    return nodes


def splice(draft: Draft, ops: Sequence[Op], after: Node | None, only: Node | None = None) -> list[Node]:
    """Pass the first input of `ops` through them on its way to all of its later readers, or to `only` one."""
    if not (ops and ops[0].inputs and ops[-1].outputs):
        raise NetError("the operators to insert need an input and an output. Pass rewire=False for a side branch.")
    nodes = draft.add(ops[:1], after)
    source = draft.ops.value(ops[0].inputs[0], nodes[0])
    # An operator that works in place has already taken over the later readers.
    passing = BlobValue(source.blob, nodes[0]) if source.blob in ops[0].outputs else source
    readers = [node for node in draft.ops.readers(passing) if order_of(node) > order_of(nodes[0])]
    is_output = draft.is_output(passing)
    if only is not None:
        if only not in readers:
            raise NetError(f"{only} does not read {source.blob!r}, so {ops[0]} cannot go between them.")
        readers, is_output = [only], False
    nodes += draft.add(ops[1:], nodes[0])
    result = BlobValue(ops[-1].outputs[0], nodes[-1])
    _refuse_clobbering(draft, nodes, {(reader, source.blob) for reader in _with_end(readers, is_output)})
    _reroute(draft, readers, is_output, source.blob, result)
    return nodes


def remove(draft: Draft, node: Node) -> None:
    """Take out an operator, and give its first input to the readers of its first output."""
    used = [value for value in draft.ops.written_by(node) if draft.is_used(value)]
    for value in used:
        if not node.inputs or value.blob not in node.outputs[:1]:
            user = next(iter(draft.ops.readers(value)), "the net's outputs")
            raise NetError(
                f"cannot remove {node}: nothing could stand in for {value.blob!r}, which goes to {user}. "
                "Replace the operator, or remove what uses it first."
            )
    if not used or node.inputs[0] == node.outputs[0]:
        draft.ops.delete(node)
        return
    source, (result,) = draft.ops.value(node.inputs[0], node), used
    readers, is_output = draft.ops.readers(result), draft.is_output(result)
    try:
        with draft.journal.atomic():
            draft.ops.delete(node)
            _reroute(draft, readers, is_output, result.blob, source)
    except NetError:
        draft.add([Op("Copy", (source.blob,), (result.blob,), device_option=node.op.device_option)], node, node.outputs)
        draft.ops.delete(node)


def substitute(draft: Draft, old: Sequence[Node], ops: Sequence[Op]) -> list[Node]:
    """Put `ops` where the last of `old` stands or, if a reused name is in the way there, where the first does."""
    ordered = sorted(set(old), key=order_of)
    _refuse_tangles(draft, ordered)
    try:
        with draft.journal.atomic():
            return _substitute_at(draft, ordered, ops, ordered[-1])
    except NetError:
        if len(ordered) == 1:
            raise
    return _substitute_at(draft, ordered, ops, ordered[0])


def _refuse_tangles(draft: Draft, old: list[Node]) -> None:
    """The operators must mean the same when they stand side by side: one value for a name going in, and one out."""
    leaving = set(old)
    held: dict[str, BlobValue] = {}
    written = [value for node in old for value in draft.ops.written_by(node)]
    tangled: list[str] = []
    for node in old:
        tangled += [value.blob for value in draft.ops.read_by(node) if held.setdefault(value.blob, value) != value]
        held.update((value.blob, value) for value in draft.ops.written_by(node))
    for value in written:
        if held[value.blob] != value and (draft.is_output(value) or not leaving.issuperset(draft.ops.readers(value))):
            tangled.append(value.blob)
    if tangled:
        raise NetError(
            f"cannot replace {old[0]} and the others at once: {tangled[0]!r} holds several values that they share "
            "with the rest of the net. Replace them one at a time."
        )


def _substitute_at(draft: Draft, old: list[Node], ops: Sequence[Op], place: Node) -> list[Node]:
    sequence, leaving = draft.ops, set(old)
    sources = {value for node in old for value in sequence.read_by(node) if value.writer not in leaving}
    uses = {
        (reader, value.blob): node
        for node in old
        for value in sequence.written_by(node)
        for reader in _with_end(sequence.readers(value), draft.is_output(value))
        if reader not in leaving
    }
    for node in old:
        if node is not place:
            sequence.delete(node)
    previous = sequence.before(place)
    sequence.delete(place)
    nodes = draft.add(ops, previous, {blob for node in old for blob in node.outputs})
    added, source_blobs = set(nodes), {value.blob for value in sources}
    for node in nodes:
        for value in sequence.read_by(node):
            if value.blob in source_blobs and value not in sources and value.writer not in added:
                raise NetError(f"{node} would read another value of {value.blob!r} than the operators it replaces.")
    for (reader, blob), writer in uses.items():
        if sequence.value(blob, reader).writer not in added:
            user = reader or "the net's outputs"
            raise NetError(f"cannot replace {writer}: {blob!r} goes to {user}, so the new operators must write it.")
    _refuse_clobbering(draft, nodes, uses)
    return nodes


def _reroute(draft: Draft, readers: Sequence[Node], is_output: bool, old: str, new: BlobValue) -> None:
    """Make these readers of the blob `old`, and the net's outputs if `is_output`, take `new` instead."""
    if old != new.blob:
        for reader in readers:
            draft.update(reader, _reading(draft, reader, old, new.blob))
        if is_output:
            if new.blob in draft.outputs:
                raise NetError(f"{new.blob!r} is already an output of the net, so it cannot stand in for {old!r}.")
            draft.set_outputs(map(swap(old, new.blob), draft.outputs))
    for user in _with_end(readers, is_output):
        if (seen := draft.ops.value(new.blob, user)) != new:
            raise NetError(f"{seen.writer} overwrites {new.blob!r} before it is read. Give it another name.")


def _reading(draft: Draft, reader: Node, old: str, new: str) -> Op:
    if not holds_nets(reader.op):
        return replace(reader.op, inputs=tuple(map(swap(old, new), reader.inputs)))
    if BlobValue(old, reader) in draft.ops.written_by(reader) or reader in draft.ops.mentions(new):
        raise NetError(f"the nets in {reader} cannot read {new!r} for {old!r}. Insert an operator that works in place.")
    return rename_blobs(reader.op, swap(old, new))


def _refuse_clobbering(draft: Draft, nodes: Sequence[Node], meant: Collection[tuple[Node | None, str]]) -> None:
    """Only the `meant` pairs of reader and blob, and the new operators themselves, may see what these write."""
    added = set(nodes)
    for node in nodes:
        for value in draft.ops.written_by(node):
            for reader in _with_end(draft.ops.readers(value), draft.is_output(value)):
                if reader not in added and (reader, value.blob) not in meant:
                    user = f"{reader} still reads" if reader else "is an output of the net"
                    raise NetError(
                        f"{node} would overwrite {value.blob!r}, which {user}. "
                        f"Write another blob, such as {draft.fresh_name(value.blob)!r}."
                    )


def _with_end(readers: Sequence[Node], is_output: bool) -> list[Node | None]:
    """None stands for the end of the net, where its outputs are read."""
    return [*readers, None] if is_output else [*readers]
