"""The names under which a blob exists on several devices.

A name belongs to one device for good. A blob has its own name on one device, its home, and a twin on each other one.
The net lists its twins in an argument, so that they can be told from the user's blobs and merged again.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from devplace.devices import Device
from devplace.net import Argument, Net, Op

_ARGUMENT = "devplace_twins_v1"
# The arguments in which a RecurrentNetwork names blobs of its workspace.
_BLOB_ARGUMENTS = ("alias_src", "alias_dst", "link_external", "param_grads", "recurrent_states")


class TwinNames:
    """The names in one workspace. `taken` are all that exist. A blob outside `homes` is at home where first used."""

    def __init__(self, taken: Iterable[str], homes: Mapping[str, Device]) -> None:
        self.twins: dict[str, str] = {}
        self._taken = set(taken)
        self._homes = dict(homes)
        self._names: dict[tuple[str, Device], str] = {}

    def on(self, blob: str, device: Device) -> str:
        if self._homes.setdefault(blob, device) == device:
            return blob
        if (blob, device) not in self._names:
            name = f"{blob}_{str(device).replace(':', '')}"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._names[blob, device], self.twins[name] = name, blob
        return self._names[blob, device]


def twins_of(net: Net) -> dict[str, str]:
    """The blob behind each twin that the net lists."""
    listed = next((argument.strings for argument in net.arguments if argument.name == _ARGUMENT), ())
    names = [name.decode(errors="surrogateescape") for name in listed]
    return dict(zip(names[::2], names[1::2], strict=False))


def with_twins(net: Net, twins: dict[str, str]) -> Net:
    names = tuple(name.encode(errors="surrogateescape") for pair in twins.items() for name in pair)
    others = tuple(argument for argument in net.arguments if argument.name != _ARGUMENT)
    return replace(net, arguments=(*others, Argument(_ARGUMENT, strings=names)) if names else others)


def names_in(*nets: Net) -> set[str]:
    names = {blob for net in nets for op in net.walk() for blob in op.inputs + op.outputs}
    return names.union(*(net.external_inputs + net.external_outputs for net in nets))


def rename_in_steps(op: Op, rename: Callable[[str], str]) -> Op:
    """Rename outer blobs in the arguments and the step nets of a RecurrentNetwork or its gradient."""

    def in_step(net: Net) -> Net:
        ops = (
            replace(old, inputs=tuple(map(rename, old.inputs)), outputs=tuple(map(rename, old.outputs)))
            for old in net.ops
        )
        return replace(
            net,
            ops=tuple(inner.map_nets(in_step) for inner in ops),
            external_inputs=tuple(map(rename, net.external_inputs)),
            external_outputs=tuple(map(rename, net.external_outputs)),
        )

    listed = {name: list(map(rename, op.args[name])) for name in _BLOB_ARGUMENTS if name in op.args}
    return op.with_args(**listed).map_nets(in_step)
