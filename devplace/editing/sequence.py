"""A changing sequence of operators that always knows which write each read sees.

It answers what `devplace.net.versions.Dataflow` does, from the same `effects`, but a change costs about as much as
the operator has blobs, whatever the length of the net.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from devplace.editing.journal import UndoLog
from devplace.editing.renaming import mentioned_blobs
from devplace.errors import NetError
from devplace.net.ops import Op
from devplace.net.versions import effects

_GAP = 1 << 64
order_of = attrgetter("_order")


class Node:
    """A handle to one operator of an editor. It follows the operator through every edit, until it is removed."""

    __slots__ = ("_effects", "_next", "_op", "_order", "_previous", "_sequence")

    def __init__(self, op: Op) -> None:
        self._op, self._effects = op, effects(op)
        self._order = 0
        self._previous = self._next = self
        self._sequence: OpSequence | None = None

    @property
    def op(self) -> Op:
        """The operator as it is now."""
        return self._op

    @property
    def type(self) -> str:
        """The operator's type, such as `Conv`."""
        return self._op.type

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the blobs that it reads."""
        return self._op.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the blobs that it writes."""
        return self._op.outputs

    @property
    def args(self) -> Mapping[str, Any]:
        """Its arguments as Python values, by name."""
        return self._op.args

    def producer(self, input: int = 0) -> Node | None:
        """Find the operator that wrote one of this one's inputs.

        Args:
            input: The input's position.

        Returns:
            The operator, or None for an input of the net or a weight.

        Raises:
            NetError: The operator has been removed.
        """
        return self._owner().value(self.inputs[input], self).writer

    def consumers(self, output: int = 0) -> list[Node]:
        """Find the operators that read one of this one's outputs.

        Args:
            output: The output's position.

        Returns:
            Those that read it before anything overwrites it, in order.

        Raises:
            NetError: The operator has been removed.
        """
        return self._owner().readers(BlobValue(self.outputs[output], self))

    def __str__(self) -> str:
        return str(self._op)

    def __repr__(self) -> str:
        return f"<{self.type} {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    def _owner(self) -> OpSequence:
        if self._sequence is None:
            raise NetError(f"{self} has been removed from its net. Find the operator that took its place.")
        return self._sequence


class BlobValue(NamedTuple):
    """What a blob holds from one write to the next. Without a writer, what it held before the net ran."""

    blob: str
    writer: Node | None


class OpSequence:
    def __init__(self, ops: Iterable[Op], journal: UndoLog) -> None:
        self._journal = journal
        self._ends = Node(Op(""))  # The list is a ring through this node, whose order is 0.
        self._length = 0
        self._readers: dict[str, list[Node]] = defaultdict(list)
        self._writers: dict[str, list[Node]] = defaultdict(list)
        self._mentions: dict[str, dict[Node, None]] = defaultdict(dict)
        for op in ops:
            self._link(Node(op), self._ends._previous)

    def __iter__(self) -> Iterator[Node]:
        node = self._ends._next
        while node is not self._ends:
            yield node
            node = node._next

    def __len__(self) -> int:
        return self._length

    def __contains__(self, node: Node) -> bool:
        return node._sequence is self

    @property
    def last(self) -> Node | None:
        return self.before(self._ends)

    def before(self, node: Node) -> Node | None:
        return None if node._previous is self._ends else node._previous

    def value(self, blob: str, at: Node | None = None) -> BlobValue:
        """What `blob` holds just before `at` runs, or at the end."""
        count = self.writes_before(blob, at)
        return BlobValue(blob, self._writers[blob][count - 1] if count else None)

    def writes_before(self, blob: str, at: Node | None = None) -> int:
        writers = self._writers.get(blob, [])
        return len(writers) if at is None else bisect_left(writers, at._order, key=order_of)

    def read_by(self, node: Node) -> list[BlobValue]:
        """What the operator reads, and what lives on through it if a branch or a loop body does not run."""
        return [self.value(blob, node) for blob in _used(node)]

    def written_by(self, node: Node) -> list[BlobValue]:
        return [BlobValue(blob, node) for blob in dict.fromkeys(node._effects.writes)]

    def readers(self, value: BlobValue) -> list[Node]:
        start, stop = self._reader_span(value)
        return self._readers.get(value.blob, [])[start:stop]

    def reader_count(self, value: BlobValue) -> int:
        start, stop = self._reader_span(value)
        return stop - start

    def is_final(self, value: BlobValue) -> bool:
        return self.value(value.blob) == value

    def is_written(self, blob: str) -> bool:
        return bool(self._writers.get(blob))

    def free_reads(self, node: Node) -> list[str]:
        """The blobs that `node` needs and no earlier operator writes."""
        return [blob for blob in node._effects.reads if not self.writes_before(blob, node)]

    def mentions(self, blob: str) -> list[Node]:
        """The operators that name `blob` in any way, even as a private blob of a nested net."""
        return list(self._mentions.get(blob, ()))

    def is_mentioned(self, blob: str) -> bool:
        return bool(self._mentions.get(blob))

    def ancestors(self, nodes: Iterable[Node | None], stop: frozenset[BlobValue] = frozenset()) -> set[Node]:
        """These operators, and all on which they depend other than through the values in `stop`."""
        found: set[Node] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node is not None and node not in found:
                found.add(node)
                pending += [value.writer for value in self.read_by(node) if value not in stop]
        return found

    def insert(self, ops: Iterable[Op], after: Node | None) -> list[Node]:
        """Put `ops` after that operator, or at the start."""
        nodes: list[Node] = []
        for op in ops:
            after = self._insert_one(Node(op), after or self._ends)
            nodes.append(after)
        return nodes

    def delete(self, node: Node) -> None:
        previous = node._previous
        self._unlink(node)
        self._journal.record(lambda: self._link(node, previous))

    def update(self, node: Node, op: Op) -> None:
        old = node._op
        self._set(node, op)
        self._journal.record(lambda: self._set(node, old))

    def _insert_one(self, node: Node, previous: Node) -> Node:
        self._link(node, previous)
        self._journal.record(lambda: self._unlink(node))
        return node

    def _reader_span(self, value: BlobValue) -> tuple[int, int]:
        readers, writers = self._readers.get(value.blob, []), self._writers.get(value.blob, [])
        since = value.writer._order if value.writer else 0
        following = bisect_right(writers, since, key=order_of)
        start = bisect_right(readers, since, key=order_of)
        if following == len(writers):
            return start, len(readers)
        return start, bisect_right(readers, writers[following]._order, key=order_of)

    def _set(self, node: Node, op: Op) -> None:
        touched = effects(op)
        self._unindex(node)
        node._op, node._effects = op, touched
        self._index(node)

    def _link(self, node: Node, previous: Node) -> None:
        node._previous, node._next, node._sequence = previous, previous._next, self
        previous._next._previous = previous._next = node
        self._length += 1
        self._number(node)
        self._index(node)

    def _unlink(self, node: Node) -> None:
        self._unindex(node)
        node._previous._next, node._next._previous = node._next, node._previous
        node._sequence = None
        self._length -= 1

    def _number(self, node: Node) -> None:
        """Give `node` an order between its neighbours'.

        Where there is no room, the followers are spread out until their span exceeds the square of their count,
        which costs O(log n) for each insertion on average (Dietz and Sleator's list labelling).
        """
        base, crowd, bound = node._previous._order, [node], node._next
        while bound is not self._ends and bound._order - base <= len(crowd) ** 2:
            crowd.append(bound)
            bound = bound._next
        step = _GAP if bound is self._ends else (bound._order - base) // (len(crowd) + 1)
        for place, member in enumerate(crowd, 1):
            member._order = base + place * step

    def _index(self, node: Node) -> None:
        for row in self._rows(node):
            insort(row, node, key=order_of)
        for blob in mentioned_blobs(node._op):
            self._mentions[blob][node] = None

    def _unindex(self, node: Node) -> None:
        for row in self._rows(node):
            del row[bisect_left(row, node._order, key=order_of)]
        for blob in mentioned_blobs(node._op):
            self._mentions[blob].pop(node, None)

    def _rows(self, node: Node) -> list[list[Node]]:
        written = dict.fromkeys(node._effects.writes)
        return [self._readers[blob] for blob in _used(node)] + [self._writers[blob] for blob in written]


def _used(node: Node) -> Iterable[str]:
    return dict.fromkeys(node._effects.reads + node._effects.may_keep)
