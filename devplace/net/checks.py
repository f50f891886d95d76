"""Checks on loaded nets: that they belong together, that their blobs can be followed, and that fills are not huge."""

import warnings
from pathlib import Path

from devplace.errors import DevplaceWarning, FileError, NetError
from devplace.net import fills, limits
from devplace.net.layers import layer_weights
from devplace.net.ops import Argument, Net, Op
from devplace.net.versions import net_effects

# A Load is refused wherever its weights are used.
_WITHOUT_EFFECT = frozenset(
    """Assert Barrier Checkpoint CloseBlobsQueue EnforceFinite EnqueueBlobs Load Print ResetCounter ResetCursor Save
    Snapshot Summarize""".split()
)

# The lists through which an operator ties the blobs of its nested net to its own, and the kind of their items.
_BINDINGS: dict[str, dict[str, type]] = {
    "Do": {"inner_blobs": str, "outer_blobs_idx": int},
    "RecurrentNetwork": {
        **dict.fromkeys(("alias_src", "alias_dst", "link_internal", "link_external", "recurrent_states"), str),
        "param_grads": str,
        "initial_recurrent_state_ids": int,
    },
}


def check_bindings(net: Net, path: Path) -> None:
    for op in net.walk():
        _check_repeated_arguments(op, path)
        for name, kind in _BINDINGS.get(op.type.removesuffix("Gradient"), {}).items():
            given = op.args.get(name, [])
            if not isinstance(given, list) or not all(isinstance(item, kind) for item in given):
                items = "names" if kind is str else "whole numbers"
                raise NetError(f"{path}: the argument {name!r} of {op} must be a list of {items}. Correct the net.")
        if op.type == "RecurrentNetwork" and not isinstance(op.args.get("timestep", ""), str):
            raise NetError(f"{path}: the argument 'timestep' of {op} must be a name. Correct the net.")


def _check_repeated_arguments(op: Op, path: Path) -> None:
    seen: dict[str, Argument] = {}
    for argument in op.arguments:
        first = seen.setdefault(argument.name, argument)
        if first is not argument and first != argument:
            message = f"{path}: {op} has two values for {argument.name!r}, which Caffe2 refuses. The last one is used."
            warnings.warn(message, DevplaceWarning, stacklevel=4)


def check_pair(net: Net, init: Net, net_file: Path, init_file: Path) -> None:
    used, made = net_effects(net), net_effects(init)
    # An init net runs first, so it cannot read what only the net writes.
    if not used.reads and set(made.reads) & set(used.writes):
        raise FileError(
            f"the nets are swapped: {net_file} fills the weights that {init_file} reads. "
            f"Pass {init_file} as the net, and {net_file} with `init=`."
        )
    if made.reads and not any(map(fills.is_fill, init.ops)) and set(made.reads) & set(layer_weights(init)):
        raise FileError(
            f"{init_file} is a predict net, not an init net: it fills no weight. Pass the init net with `init=`."
        )
    free = set(used.reads)
    wanted = [blob for blob in layer_weights(net) if blob in free]
    written = set(made.writes)
    missing = [blob for blob in wanted if blob not in written]
    needed = free.union(*(op.inputs for op in init.ops))
    unused = [blob for blob in made.writes if blob not in needed]
    if missing and unused and len(missing) == len(wanted):
        raise FileError(
            f"{init_file} holds the weights of another net: {net_file} needs {_some(missing)}, "
            f"but it has {_some(unused)}. Pass the init net that belongs to it."
        )
    if missing and unused:
        warnings.warn(
            f"{init_file} may hold the weights of another net: it lacks {_some(missing)}, which {net_file} needs, "
            f"and has {_some(unused)}, which go unused.",
            DevplaceWarning,
            stacklevel=3,
        )


def check_without_weights(net: Net, init_file: Path) -> None:
    """Caffe2 writes an init net with no operators as no bytes, and so does a download that failed."""
    free = set(net_effects(net).reads)
    if wanted := [blob for blob in layer_weights(net) if blob in free]:
        raise FileError(
            f"{init_file} is empty, but the net needs the weights {_some(wanted)}. Download or export it again; "
            "to feed them, pass the net alone."
        )


def check_init_effects(init: Net, path: Path) -> None:
    """Only what an init net writes is followed, so an operator that names no output would vanish."""
    for op in init.walk():
        if not (op.outputs or op.nested_nets or op.type in _WITHOUT_EFFECT):
            message = f"{path}: {op} is never run, so any weight that it would load or change keeps its first value."
            warnings.warn(f"{message} Pass a checkpoint of the result with `init=`.", DevplaceWarning, stacklevel=3)


def check_alone(net: Net, net_file: Path) -> None:
    if _only_fills(net) and "init" in net_file.stem.lower():
        warnings.warn(
            f"{net_file} only fills blobs, like an init net. Pass the predict net, and this file with `init=`.",
            DevplaceWarning,
            stacklevel=3,
        )


def check_filled_size(net: Net, path: Path) -> None:
    total = 0
    for op in net.walk():
        if fills.is_fill(op) and not fills.is_given(op):
            try:
                total += fills.fill_spec(op).nbytes or 0
            except NetError:
                continue  # Whatever needs this fill reports it, together with the net's other problems.
    if total > limits.MAX_FILLED_BYTES:
        raise FileError(
            f"the constant and random fills of {path} ask for {total >> 30} GiB, over the limit of "
            f"{limits.MAX_FILLED_BYTES >> 30} GiB. Check their 'shape' arguments."
        )


def _only_fills(net: Net) -> bool:
    return bool(net.ops) and all(map(fills.is_fill, net.ops))


def _some(blobs: list[str]) -> str:
    return ", ".join(map(repr, blobs[:3])) + (f" and {len(blobs) - 3} more" if len(blobs) > 3 else "")
