"""Blob versions: which write each read sees, across in-place writes, reused names and nested nets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devplace.net.ops import Net, Op


class Version(NamedTuple):
    """One value of a blob. Number 0 is what it held before the net ran, and each write adds one."""

    blob: str
    number: int


class Effects(NamedTuple):
    """The blobs that an operator touches in its own workspace. Declared ones come first, in their order."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    may_keep: tuple[str, ...] = ()
    """The writes that some runs skip, so that the blob keeps its earlier value."""


class Dataflow:
    """The versions that each operator of a sequence reads and writes, by the operator's position."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.reads: list[tuple[Version, ...]] = []
        self.writes: list[tuple[Version, ...]] = []
        self.kept: list[tuple[Version, ...]] = []
        """Versions that live on in an operator's outputs when a branch or a loop body does not run."""
        self.producer: dict[Version, int] = {}
        self.consumers: dict[Version, list[int]] = defaultdict(list)
        """The operators that read or may keep each version, once each."""
        self._latest: dict[str, Version] = {}
        for position, op in enumerate(ops):
            reads, writes, may_keep = effects(op)
            self.reads.append(tuple(map(self.final, reads)))
            self.kept.append(tuple(map(self.final, may_keep)))
            for version in dict.fromkeys(self.reads[-1] + self.kept[-1]):
                self.consumers[version].append(position)
            written = {blob: Version(blob, self.final(blob).number + 1) for blob in writes}
            self.writes.append(tuple(written[blob] for blob in writes))
            self.producer.update(dict.fromkeys(written.values(), position))
            self._latest.update(written)
        self.consumers = dict(self.consumers)

    def final(self, blob: str) -> Version:
        """The version that the blob holds after the last operator."""
        return self._latest.get(blob) or Version(blob, 0)

    @property
    def written(self) -> list[str]:
        """The blobs that are written, in order of first write."""
        return list(self._latest)

    def free(self, positions: Iterable[int] | None = None) -> list[str]:
        """The blobs that these operators (by default all) read before any operator writes them."""
        reads = self.reads if positions is None else [self.reads[position] for position in positions]
        return list(dict.fromkeys(version.blob for row in reads for version in row if version.number == 0))

    def needed_for(self, wanted: Iterable[Version]) -> list[int]:
        """The positions of the operators on which these versions depend, in order."""
        needed: set[int] = set()
        pending = list(wanted)
        while pending:
            position = self.producer.get(pending.pop())
            if position is not None and position not in needed:
                needed.add(position)
                pending += self.reads[position] + self.kept[position]
        return sorted(needed)


def effects(op: Op) -> Effects:
    """What `op` reads and writes, with what its nested nets do and it does not declare."""
    if op.type in ("If", "While"):
        return _shared_workspace_effects(op)
    if op.type == "Do" and (net := nested_net(op, "net")):
        # Bound blobs are shared both ways, whichever side declares them.
        outer, inner = do_bindings(op), net_effects(net)
        reads, writes, may_keep = ([outer[blob] for blob in blobs if blob in outer] for blobs in inner)
        unwritten = (blob for blob in op.outputs[:-1] if blob not in writes)
        return Effects(_extend(op.inputs, reads), _extend(op.outputs, writes), (*may_keep, *unwritten))
    if op.type == "RecurrentNetwork" and (step := nested_net(op, "step_net")):
        # A step writes in a workspace of its own, but sees the blobs outside.
        private = {*op.args.get("link_internal", []), op.args.get("timestep", "timestep")}
        return Effects(_extend(op.inputs, (b for b in net_effects(step).reads if b not in private)), op.outputs)
    if op.type == "ONNXWhile" and (body := nested_net(op, "body")):
        # A turn gets its index, its condition and the states from the operator, and any other blob from outside.
        states, inner = op.args.get("num_loop_carried_deps"), net_effects(body)
        given = body.external_inputs[: 2 + states if isinstance(states, int) and states >= 0 else len(op.inputs)]
        seen = (*inner.reads, *(blob for blob in body.external_outputs if blob not in inner.writes))
        return Effects(_extend(op.inputs, (blob for blob in seen if blob not in given)), op.outputs)
    return Effects(op.inputs, op.outputs)


def net_effects(net: Net) -> Effects:
    """What running a whole net reads from its workspace and writes there."""
    reads: dict[str, None] = {}
    certain: dict[str, bool] = {}
    for op in net.ops:
        touched = effects(op)
        reads.update((blob, None) for blob in touched.reads if not certain.get(blob))
        skippable = set(touched.may_keep)
        certain.update({blob: certain.get(blob, False) or blob not in skippable for blob in touched.writes})
    return Effects(tuple(reads), tuple(certain), tuple(blob for blob, always in certain.items() if not always))


def _shared_workspace_effects(op: Op) -> Effects:
    """If and While run their nets in their own workspace, whatever they declare."""
    names = ("then_net", "else_net") if op.type == "If" else ("cond_net", "loop_net")
    first, second = (net_effects(nested_net(op, name) or Net()) for name in names)
    always = set(first.writes) - set(first.may_keep)
    if op.type == "If":
        always &= set(second.writes) - set(second.may_keep)
        second_reads = second.reads
    else:
        second_reads = tuple(blob for blob in second.reads if blob not in always)
    writes = _extend(op.outputs, first.writes + second.writes)
    may_keep = tuple(blob for blob in dict.fromkeys(writes) if blob not in always)
    return Effects(_extend(op.inputs, first.reads + second_reads), writes, may_keep)


def do_bindings(op: Op) -> dict[str, str]:
    """The outer blob that each name in a Do's net stands for. Its last input and output are its workspace."""
    outer = dict(enumerate((*op.inputs[:-1], *op.outputs[:-1])))
    names, places = op.args.get("inner_blobs"), op.args.get("outer_blobs_idx")
    if not isinstance(names, list) or not isinstance(places, list):
        return {}
    return {name: outer[place] for name, place in zip(names, places, strict=False) if place in outer}


def nested_net(op: Op, name: str) -> Net | None:
    """The net in the argument `name`, or None."""
    argument = op.argument(name)
    if argument is None or argument.s is None:
        return None if argument is None else argument.n
    from devplace.net.text import parse_text_net  # Old RecurrentNetworks hold their step net as text.

    return parse_text_net(argument.s, f"the argument {name!r} of {op}")


def _extend(declared: tuple[str, ...], more: Iterable[str]) -> tuple[str, ...]:
    known = set(declared)
    return declared + tuple(blob for blob in dict.fromkeys(more) if blob not in known)
