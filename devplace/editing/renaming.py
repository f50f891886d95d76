"""Renaming blobs in an operator, with the nets and the arguments that mention them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from devplace.net.ops import Argument, Net, Op
from devplace.net.versions import nested_net

Rename = Callable[[str], str]

_RECURRENT = ("RecurrentNetwork", "RecurrentNetworkGradient")
_STEP_NETS = ("step_net", "backward_step_net")
_RECURRENT_BLOB_ARGUMENTS = {
    "alias_dst",
    "alias_src",
    "backward_link_external",
    "backward_link_internal",
    "link_external",
    "link_internal",
    "param_grads",
    "recompute_blobs_on_backward",
    "recurrent_states",
    "timestep",
}


def rename_blobs(op: Op, rename: Rename) -> Op:
    """`op` with `rename` applied to every blob that it mentions."""
    op = replace(
        op,
        inputs=tuple(map(rename, op.inputs)),
        outputs=tuple(map(rename, op.outputs)),
        control_inputs=tuple(map(rename, op.control_inputs)),
    )
    if op.type in _RECURRENT:
        op = _rename_recurrent_arguments(op, rename)
    # A Do binds its net's blobs by position, so their names are its own affair.
    return op if op.type == "Do" else op.map_nets(lambda net: rename_in_net(net, rename))


def rename_in_net(net: Net, rename: Rename) -> Net:
    return replace(
        net,
        ops=tuple(rename_blobs(op, rename) for op in net.ops),
        external_inputs=tuple(map(rename, net.external_inputs)),
        external_outputs=tuple(map(rename, net.external_outputs)),
    )


def swap(old: str, new: str) -> Rename:
    return lambda blob: new if blob == old else blob


def mentioned_blobs(op: Op) -> Iterator[str]:
    """Every name that `rename_blobs` would be asked about. A new blob must take none of them."""
    if not holds_nets(op):
        return iter(op.inputs + op.outputs + op.control_inputs)
    seen: dict[str, str] = {}
    rename_blobs(op, lambda blob: seen.setdefault(blob, blob))
    return iter(seen)


def holds_nets(op: Op) -> bool:
    return op.type in _RECURRENT or bool(op.nested_nets)


def _rename_recurrent_arguments(op: Op, rename: Rename) -> Op:
    changes: dict[str, object] = {name: nested_net(op, name) for name in _STEP_NETS}  # Text becomes a net.
    if "timestep" not in op.args and rename("timestep") != "timestep":
        changes["timestep"] = "timestep"
    op = op.with_args(**changes)

    def renamed(argument: Argument) -> Argument:
        if argument.name not in _RECURRENT_BLOB_ARGUMENTS:
            return argument
        value = argument.value
        return Argument.of(argument.name, list(map(rename, value)) if isinstance(value, list) else rename(value))

    return replace(op, arguments=tuple(map(renamed, op.arguments)))
