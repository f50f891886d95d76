"""The pass that inserts copies, so that every operator finds its inputs on the device where it reads them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from devplace.devices import CPU, Device
from devplace.net import Model, Net, Op
from devplace.net.roles.outputs import tensorless_outputs
from devplace.net.versions import Dataflow, effects, nested_net, net_effects
from devplace.placement.access import Access, accesses, accesses_in_order, do_bindings, do_devices, first_accesses
from devplace.placement.boundary import fixed_names, host_inputs, host_outputs
from devplace.placement.kernels import TO_DEVICE, TO_HOST
from devplace.placement.options import on_device
from devplace.placement.removal import remove_copies
from devplace.placement.request import Request
from devplace.placement.twins import TwinNames, names_in, rename_in_steps, with_twins


def insert_copies(model: Model, request: Request) -> Model:
    """Give the model exactly the copies that its operators' devices call for. Needless ones that it had are gone.

    Args:
        model: A Caffe2 model. It is not changed.
        request: What the placement is asked to do.

    Returns:
        A model in which every operator finds its inputs on its own device.
    """
    model = remove_copies(model, request)
    inputs = host_inputs(model, request)
    outputs = host_outputs(model, inputs)
    order = list(accesses_in_order(model.net))
    # A blob's own name goes to its last value, or to its fill if it is a weight.
    weights = set(net_effects(model.init).writes)
    homes = {access.blob: access.device for access in order if not access.reads and access.blob not in weights}
    homes.update(dict.fromkeys([*inputs, *outputs, *fixed_names(model.init, model.net)], CPU))
    names = TwinNames(names_in(model.init, model.net), homes)
    touched = net_effects(model.net)
    init = _Block(names)
    init.run(model.init, {*touched.reads, *outputs})

    # The net may run many times, so it is a loop after the init net: weights are copied once, in the init net.
    first = {access.blob: access for access in reversed(order)}
    carried = set(touched.reads).intersection(first) - inputs
    anchors = {blob: first[blob].meeting_point for blob in touched.writes if blob in carried}
    main = init.loop_body(anchors)
    # An "input" that a branch writes before anything reads it may never be fed.
    main.values.update((blob, _Value((CPU,), blob not in first or first[blob].reads)) for blob in inputs)
    main.run(model.net, {*outputs, *anchors})
    for blob, device in [*anchors.items(), *((blob, CPU) for blob in outputs)]:
        main.settle(blob, device)
    return replace(model, init=init.as_net(model.init), net=with_twins(main.as_net(model.net), names.twins))


class _Value(NamedTuple):
    devices: tuple[Device, ...]
    """Those that hold the blob's present value. None do where it is no tensor."""
    certain: bool = True
    """False where only some runs have written the blob, so that it must not be copied ahead of need."""


@dataclass
class _Block:
    """A sequence of operators under construction, and where it has left the blobs that it wrote."""

    names: TwinNames
    outer: _Block | None = None
    ops: list[Op] = field(default_factory=list)
    values: dict[str, _Value] = field(default_factory=dict)

    def run(self, net: Net, live_after: Collection[str]) -> None:
        flow = Dataflow(net.ops) if any(op.type in ("If", "While") for op in net.ops) else None
        for position, op in enumerate(net.ops):
            if flow and op.type in ("If", "While"):
                live = {
                    version.blob: None
                    for version in flow.writes[position]
                    if version in flow.consumers or (version.blob in live_after and version == flow.final(version.blob))
                }
                self.ops.append(self._branches(op, live) if op.type == "If" else self._loop(op, live))
            else:
                self.ops.append(self._plain(op))

    def as_net(self, original: Net) -> Net:
        """Caffe2 refuses a net that declares inputs and reads a blob that is not among them."""
        net = replace(original, ops=tuple(self.ops))
        if not net.external_inputs:
            return net
        declared = set(net.external_inputs)
        twins = (name for name in net_effects(net).reads if name not in declared and name in self.names.twins)
        return replace(net, external_inputs=(*net.external_inputs, *twins))

    def loop_body(self, anchors: dict[str, Device]) -> _Block:
        """A block that may run again and again, and so must find and leave each blob that it changes on one device."""
        body = _Block(self.names, self)
        for blob, device in anchors.items():
            before = self._find(blob)
            self.settle(blob, device)
            body.values[blob] = _Value((device,), before is not None and before.certain)
        return body

    def fetch(self, blob: str, device: Device) -> str:
        """The name of the blob's present value on `device`. A copy goes to the outermost block that has that value."""
        owner = self._owner(blob)
        value = owner.values.setdefault(blob, _Value((CPU,)))
        if value.devices and device not in value.devices:
            if not value.certain and owner is not self:
                owner, self.values[blob] = self, value
            source = value.devices[0] if device == CPU else CPU
            far = source if device == CPU else device
            copy_type = (TO_HOST if device == CPU else TO_DEVICE)[far.kind]
            copy = Op(copy_type, (owner.fetch(blob, source),), (self.names.on(blob, device),))
            owner.ops.append(on_device(copy, far))
            owner.values[blob] = value._replace(devices=(*owner.values[blob].devices, device))
        return self.names.on(blob, device)

    def settle(self, blob: str, device: Device) -> None:
        """Bring the blob to `device`, if it has been written at all."""
        if self._find(blob) is not None:
            self.fetch(blob, device)

    def _owner(self, blob: str) -> _Block:
        block = self
        while blob not in block.values and block.outer is not None:
            block = block.outer
        return block

    def _find(self, blob: str) -> _Value | None:
        return self._owner(blob).values.get(blob)

    def _devices(self, blob: str) -> tuple[Device, ...]:
        value = self._find(blob)
        return value.devices if value else ()

    def _any_name(self, blob: str) -> str:
        return self.names.on(blob, (*self._devices(blob), CPU)[0])

    def _read(self, access: Access) -> str:
        stays = access.lenient and access.device not in self._devices(access.blob)
        return self.fetch(access.blob, CPU if stays else access.device)

    def _plain(self, op: Op) -> Op:
        reads, writes = accesses(op)
        if op.type == "Do":
            op = self._do(op, writes)
        read = [self._read(access) for access in reads]
        written = tuple(self.names.on(access.blob, access.device) for access in writes)
        control = tuple(map(self._any_name, op.control_inputs))
        self.values.update((access.blob, _Value((access.device,))) for access in writes)
        self.values.update((blob, _Value(())) for blob in tensorless_outputs(op))
        if op.type.startswith("RecurrentNetwork"):
            renamed = dict(zip((access.blob for access in reads + writes), (*read, *written), strict=True))
            op = rename_in_steps(op, lambda blob: renamed.get(blob, blob))
        inputs = tuple(read[: len(op.inputs)])
        if (inputs, written, control) == (op.inputs, op.outputs, op.control_inputs):
            return op
        return replace(op, inputs=inputs, outputs=written, control_inputs=control)

    def _do(self, op: Op, writes: list[Access]) -> Op:
        """A Do has a workspace of its own, in which each bound blob has one name and so one device."""
        net, devices, bindings = nested_net(op, "net") or Net(), do_devices(op), do_bindings(op)
        inside = _Block(TwinNames(names_in(net) | set(devices), devices))
        touched = net_effects(net)
        passed_through = {*touched.reads, *touched.may_keep}
        for access in writes:
            if bindings.get(access.blob) in passed_through:
                self.settle(access.blob, access.device)
        known = (inner for outer, inner in bindings.items() if outer in op.inputs or self._find(outer))
        inside.values.update((blob, _Value((devices[blob],))) for blob in known)
        results = [bindings[blob] for blob in op.outputs if blob in bindings]
        inside.run(net, set(results))
        for blob in results:
            inside.settle(blob, devices[blob])
        return op.with_args(net=with_twins(inside.as_net(net), inside.names.twins))

    def _branches(self, op: Op, live: Collection[str]) -> Op:
        condition = [self.fetch(blob, CPU) for blob in op.inputs[:1]]
        blocks = {name: _Block(self.names, self) for name in ("then_net", "else_net")}
        for name, block in blocks.items():
            block.run(nested_net(op, name) or Net(), live)
        after = {}
        for blob in effects(op).writes:
            if not any(block._devices(blob) for block in blocks.values()):
                continue
            values = [block._find(blob) for block in blocks.values()]
            certain = all(value and value.certain for value in values)
            # A branch that left the blob alone comes first, so that the copy goes into the branch that wrote it.
            holders = sorted((b for b in blocks.values() if b._devices(blob)), key=lambda b: blob in b.values)
            shared = [device for device in holders[0]._devices(blob) if device in holders[-1]._devices(blob)]
            if blob not in live:
                shared = list(holders[0]._devices(blob))
            elif not shared or not certain:
                first = holders[0]._devices(blob)[0]
                shared = [first if certain and first.kind != "ideep" else CPU]
                for block in holders:
                    block.fetch(blob, shared[0])
            after[blob] = _Value(tuple(shared), certain)
        return self._close(op, condition, blocks, after)

    def _loop(self, op: Op, live: Collection[str]) -> Op:
        nets = {name: nested_net(op, name) or Net() for name in ("cond_net", "loop_net")}
        first = first_accesses(Net((op,)))
        touched = [net_effects(net) for net in nets.values()]
        carried = {*live, *op.inputs[:1], *touched[0].reads, *touched[1].reads}
        written = dict.fromkeys(touched[0].writes + touched[1].writes)
        overwritten = set(touched[0].writes).difference(touched[0].reads, touched[0].may_keep, op.inputs[:1])
        anchors = {blob: self._anchor(first[blob], blob in overwritten) for blob in written if blob in carried}
        condition = [self.fetch(blob, CPU) for blob in op.inputs[:1]]
        blocks = {name: self.loop_body(anchors) for name in nets}
        for name, block in blocks.items():
            block.run(nets[name], anchors)
            for blob, device in anchors.items():
                block.fetch(blob, device)
        after = {blob: blocks["cond_net"].values[blob]._replace(devices=(anchors[blob],)) for blob in anchors}
        return self._close(op, condition, blocks, after)

    def _anchor(self, first: Access, overwritten: bool) -> Device:
        """Where a blob waits between a loop's turns. A value that is not needed, or may be unset, stays where it is."""
        before = self._find(first.blob)
        if before and before.certain and not overwritten:
            return first.meeting_point
        return (*self._devices(first.blob), CPU)[0]

    def _close(self, op: Op, condition: list[str], blocks: dict[str, _Block], after: dict[str, _Value]) -> Op:
        """The If or While with its new nets, declaring the names that they use."""
        nets = {}
        for name, block in blocks.items():
            if (original := nested_net(op, name)) or block.ops:
                net = block.as_net(original or Net(name=name))
                nets[name] = replace(net, external_outputs=block._declared_outputs(net))
        inner = effects(replace(op.with_args(**nets), inputs=(), outputs=()))
        readable = [name for name in inner.reads if self._exists(name)]
        inputs = dict.fromkeys([*condition, *self._declared(op.inputs[1:], readable)])
        outputs = dict.fromkeys(self._declared(op.outputs, inner.writes))
        self.values.update(after)
        return replace(op.with_args(**nets), inputs=tuple(inputs), outputs=tuple(outputs))

    def _exists(self, name: str) -> bool:
        blob = self.names.twins.get(name, name)
        return any(self.names.on(blob, device) == name for device in self._devices(blob) or (CPU,))

    def _declared_outputs(self, net: Net) -> tuple[str, ...]:
        written = set(net_effects(net).writes)
        finals = (self._any_name(blob) for blob in net.external_outputs)
        return tuple(new if new in written else old for old, new in zip(net.external_outputs, finals, strict=True))

    def _declared(self, blobs: Iterable[str], used: Iterable[str]) -> Iterator[str]:
        """For each of `blobs`, those of its names that are in use, or else one that exists."""
        by_blob: dict[str, list[str]] = {}
        for name in used:
            by_blob.setdefault(self.names.twins.get(name, name), []).append(name)
        for blob in blobs:
            yield from by_blob.get(blob) or [self._any_name(blob)]
