"""On which device an operator needs each of its inputs, and leaves each of its outputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devplace.devices import CPU, Device
from devplace.errors import NetError
from devplace.net import Net, Op
from devplace.net.versions import effects, nested_net
from devplace.placement.kernels import kernels_of
from devplace.placement.options import device_of


class Access(NamedTuple):
    blob: str
    device: Device
    reads: bool
    lenient: bool = False
    """A read that takes the blob from the host as well as from `device`."""

    @property
    def meeting_point(self) -> Device:
        """Where the blob can wait for this access. Only a strict read proves that ideep can hold its type."""
        return CPU if self.device.kind == "ideep" and (self.lenient or not self.reads) else self.device


def accesses(op: Op) -> tuple[list[Access], list[Access]]:
    """The reads and the writes of an operator other than If and While, declared ones first and in their order."""
    if op.type == "Do":
        return _do_accesses(op)
    device = device_of(op)
    read, written, _ = effects(op)
    reads = [Access(blob, device, True) for blob in read]
    writes = [Access(blob, device, False) for blob in written]
    if device == CPU:
        return reads, writes
    table = kernels_of(device.kind)
    if device.kind == "ideep" and op.type in table.wrapped:
        reads = [access._replace(lenient=True) for access in reads]
    shape_input = (0,) if op.type.endswith("Fill") and op.args.get("input_as_shape") else ()
    either = () if op.type == "Shape" else table.either_inputs.get(op.type, ())
    _move_to_host(reads, (*table.host_inputs.get(op.type, ()), *either, *shape_input))
    _move_to_host(writes, table.host_outputs.get(op.type, ()))
    return reads, writes


def first_accesses(net: Net) -> dict[str, Access]:
    """How each blob is first touched when the net runs."""
    first: dict[str, Access] = {}
    for access in accesses_in_order(net):
        first.setdefault(access.blob, access)
    return first


def do_bindings(op: Op) -> dict[str, str]:
    """The name that each of a Do's blobs has inside it."""
    outer = op.inputs[:-1] + op.outputs[:-1]
    inner, positions = op.args.get("inner_blobs", []), op.args.get("outer_blobs_idx", [])
    try:
        return {outer[position]: name for name, position in zip(inner, positions, strict=True)}
    except (IndexError, TypeError, ValueError):
        raise NetError(f"the blob bindings of {op} do not fit its inputs and outputs. Correct the net.") from None


def do_devices(op: Op) -> dict[str, Device]:
    """The one device on which each bound blob enters and leaves a Do, by its inner name."""
    first = first_accesses(nested_net(op, "net") or Net())
    return {inner: first[inner].meeting_point if inner in first else CPU for inner in do_bindings(op).values()}


def _do_accesses(op: Op) -> tuple[list[Access], list[Access]]:
    inside = do_devices(op)
    devices = {outer: inside[inner] for outer, inner in do_bindings(op).items()}
    reads = [Access(blob, devices.get(blob, CPU), True) for blob in op.inputs]
    return reads, [Access(blob, devices.get(blob, CPU), False) for blob in op.outputs]


def accesses_in_order(net: Net) -> Iterator[Access]:
    """Every access to the net's workspace, those of both branches of an If included."""
    for op in net.ops:
        if op.type in ("If", "While"):
            yield from (Access(blob, CPU, True) for blob in op.inputs[:1])
            for name in ("then_net", "else_net", "cond_net", "loop_net"):
                yield from accesses_in_order(nested_net(op, name) or Net())
        else:
            for group in accesses(op):
                yield from group


def _move_to_host(group: list[Access], positions: Sequence[int]) -> None:
    for position in positions:
        if -len(group) <= position < len(group):
            group[position] = group[position]._replace(device=CPU, lenient=False)
