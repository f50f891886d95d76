"""The pass that takes the copies out of a model and joins each blob with its copies again."""

from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from devplace.net import Model, Net, Op
from devplace.net.copies import COPY_OPS
from devplace.net.versions import effects, nested_net, net_effects
from devplace.placement.access import do_bindings
from devplace.placement.boundary import fixed_names, host_inputs, host_outputs
from devplace.placement.options import map_ops, with_explicit_options
from devplace.placement.request import Request
from devplace.placement.twins import rename_in_steps, twins_of, with_twins


def remove_copies(model: Model, request: Request) -> Model:
    """The same computation with no copies between devices, under the names that it had before it was placed.

    Operators keep their devices. Where a copy and its source hold different values later on, it becomes a plain Copy.

    Args:
        model: A Caffe2 model. It is not changed.
        request: What the placement is asked to do.

    Returns:
        The model without those copies.
    """
    model = with_explicit_options(model)
    twins = twins_of(model.net)
    if not twins and not any(_is_copy(op) for net in (model.init, model.net) for op in net.walk()):
        return model
    init, net = (map_ops(net, _inside_do) for net in (model.init, with_twins(model.net, {})))
    if twins:
        init, net = _join(init, net, twins.items(), (), net.external_outputs, were_one=True)
    if links := _links(init, net):
        joined = replace(model, init=init, net=net)
        inputs = host_inputs(joined, request)
        init, net = _join(init, net, links, inputs, host_outputs(joined, inputs))
    return replace(model, init=map_ops(init, _as_plain_copy), net=map_ops(net, _as_plain_copy))


def _is_copy(op: Op) -> bool:
    return op.type in COPY_OPS and len(op.inputs) == len(op.outputs) == 1


def _as_plain_copy(op: Op) -> Op:
    return replace(op, type="Copy") if _is_copy(op) else op


def _inside_do(op: Op) -> Op:
    if op.type != "Do" or (net := nested_net(op, "net")) is None:
        return op
    bindings = do_bindings(op)
    inputs, outputs = ([bindings[blob] for blob in blobs if blob in bindings] for blobs in (op.inputs, op.outputs))
    _, net = _join(Net(), with_twins(net, {}), twins_of(net).items(), inputs, outputs, were_one=True)
    return op.with_args(net=_join(Net(), net, _links(net), inputs, outputs)[1])


def _in_workspace(nets: Iterable[Net]) -> Iterator[Op]:
    for net in nets:
        for op in net.ops:
            yield op
            if op.type in ("If", "While"):
                yield from _in_workspace(op.nested_nets)


def _links(*nets: Net) -> list[tuple[str, str]]:
    return [(op.outputs[0], op.inputs[0]) for op in _in_workspace(nets) if _is_copy(op)]


def _join(
    init: Net,
    net: Net,
    links: Iterable[tuple[str, str]],
    inputs: Collection[str],
    outputs: Collection[str],
    were_one: bool = False,
) -> tuple[Net, Net]:
    """Give linked blobs one name wherever no read can tell. `were_one` says that placement split them."""
    free = net_effects(Net(init.ops + net.ops)).reads
    groups = _groups(links, {*inputs, *outputs, *(() if were_one else free), *fixed_names(init, net)})
    check = _Check(groups, were_one)
    current: _Current = ChainMap({groups[blob]: frozenset([blob]) for blob in free if blob in groups})
    check.run(init, current)
    current.update({groups[blob]: frozenset([blob]) for blob in inputs if blob in groups})
    check.run(net, current)
    next_run = () if were_one else set(net_effects(net).reads).difference(inputs)
    check.read((*outputs, *next_run), current)
    names = {blob: group for blob, group in groups.items() if group not in check.conflicts}
    return _renamed(init, names), _renamed(net, names)


def _groups(links: Iterable[tuple[str, str]], fixed: set[str]) -> dict[str, str]:
    """The name that each linked blob would get: its group's fixed one, or else the source's. Two fixed never join."""
    parents: dict[str, str] = {}

    def root(blob: str) -> str:
        while (parent := parents.setdefault(blob, blob)) != blob:
            parents[blob] = parents[parent]
            blob = parents[parent]
        return blob

    for copy, source in links:
        copy, source = root(copy), root(source)
        if copy not in fixed:
            parents[copy] = source
        elif source not in fixed:
            parents[source] = copy
    return {blob: root(blob) for blob in list(parents)}


_Current = ChainMap[str, frozenset[str]]
"""For each group that has been written, the members that hold the value which the joined blob would hold."""


class _Check:
    """Finds the groups in which some read would see another value if their members were one blob."""

    def __init__(self, groups: Mapping[str, str], were_one: bool) -> None:
        self.conflicts: set[str] = set()
        self._groups = groups
        self._were_one = were_one

    def read(self, blobs: Iterable[str], current: _Current) -> None:
        for blob in filter(self._groups.__contains__, blobs):
            if blob not in current.get(self._groups[blob], (blob,)):
                self.conflicts.add(self._groups[blob])

    def run(self, net: Net, current: _Current) -> None:
        for op in net.ops:
            if op.type == "If":
                self._branches(op, current)
            elif op.type == "While":
                self._loop(op, current)
            else:
                self._plain(op, current)

    def _plain(self, op: Op, current: _Current) -> None:
        reads, writes, _ = effects(op)
        self.read(reads, current)
        group = self._groups.get(op.inputs[0]) if _is_copy(op) else None
        if group is not None and group == self._groups.get(op.outputs[0]):
            current[group] = current.get(group, frozenset(op.inputs)).union(op.outputs)
            return
        for blob in filter(self._groups.__contains__, writes):
            current[self._groups[blob]] = frozenset([blob])
        if not self._were_one:
            # A written name must not become another of the operator's, as its kernel may not work in place.
            members = Counter(self._groups[blob] for blob in {*reads, *writes} if blob in self._groups)
            self.conflicts.update(filter(lambda group: members[group] > 1, (self._groups.get(b, "") for b in writes)))

    def _branches(self, op: Op, current: _Current) -> None:
        self.read(op.inputs[:1], current)
        branches = [current.new_child(), current.new_child()]
        for name, branch in zip(("then_net", "else_net"), branches, strict=True):
            self.run(nested_net(op, name) or Net(), branch)
        _meet(current, branches)

    def _loop(self, op: Op, current: _Current) -> None:
        condition, body = (nested_net(op, name) or Net() for name in ("cond_net", "loop_net"))
        tested = Net((*condition.ops, Op("Test", op.inputs[:1])))
        self.run(tested, first := current.new_child())
        self.run(body, later := first.new_child())
        self.read(net_effects(Net(tested.ops + body.ops)).reads, later)
        _meet(current, [first, later])


def _meet(current: _Current, ends: list[_Current]) -> None:
    """Keep what holds at whichever of these ends a run arrives."""
    for group in {group for end in ends for group in end.maps[0]}:
        current[group] = frozenset.intersection(*(end[group] for end in ends if group in end))


def _renamed(net: Net, names: Mapping[str, str]) -> Net:
    def rename(blob: str) -> str:
        return names.get(blob, blob)

    ops = []
    for op in net.ops:
        if not (op.nested_nets or _is_copy(op)) and names.keys().isdisjoint(op.inputs + op.outputs + op.control_inputs):
            ops.append(op)
            continue
        inputs, outputs = tuple(map(rename, op.inputs)), tuple(map(rename, op.outputs))
        if _is_copy(op) and inputs == outputs:
            continue
        if op.type in ("If", "While"):
            op = op.map_nets(lambda inner: _renamed(inner, names))
            inputs, outputs = tuple(dict.fromkeys(inputs)), tuple(dict.fromkeys(outputs))
        elif op.type.startswith("RecurrentNetwork"):
            op = rename_in_steps(op, rename)
        ops.append(replace(op, inputs=inputs, outputs=outputs, control_inputs=tuple(map(rename, op.control_inputs))))
    declared = set(net.external_inputs)
    inputs = tuple(rename(blob) for blob in net.external_inputs if rename(blob) == blob or rename(blob) not in declared)
    return replace(
        net, ops=tuple(ops), external_inputs=inputs, external_outputs=tuple(map(rename, net.external_outputs))
    )
