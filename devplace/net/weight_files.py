"""Weights that come without an init net: checkpoints, pickles and .npz files."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from devplace.errors import DevplaceWarning, FileError, NetError
from devplace.net import limits
from devplace.net.array_files import NpzFile, is_npz
from devplace.net.checkpoints import is_database, read_checkpoint
from devplace.net.fills import fill_ops, renamed_weight
from devplace.net.ops import Net, Op
from devplace.net.pickles import is_pickle, read_pickled_arrays
from devplace.net.readers import READER_OPS
from devplace.net.versions import net_effects
from devplace.tensors import Array
from devplace.wire import Buffer

_FIRST_REPLICA = "gpu_0/"


def read_weights(content: Buffer, path: Path, net: Net) -> Net | None:
    """An init net for `net`, or None if `content` has none of these formats."""
    left_out: Mapping[str, str] = {}
    if is_database(content):
        weights, _, left_out = read_checkpoint(content, path)
    elif is_pickle(content):
        arrays, left_out = read_pickled_arrays(content, str(path))
        weights = _fills_of(arrays, path)
    elif is_npz(content):
        archive = NpzFile(content, path)
        if archive.unpacked_bytes > limits.MAX_INFLATED_BYTES:
            raise FileError(
                f"{path} unpacks to more than {limits.MAX_INFLATED_BYTES >> 30} GiB, which is the limit. "
                "Save it with numpy.savez, which does not compress."
            )
        weights = _fills_of(archive, path)
    else:
        return None
    warn_of_left_out(left_out, net, path)
    return _fitted_to(net, weights)


def warn_of_left_out(left_out: Mapping[str, str], net: Net, path: Path) -> None:
    """A reader or a queue is not missed, since a dataset takes its place."""
    if not left_out:
        return
    replaced = {blob for op in net.ops if op.type in READER_OPS for blob in op.inputs}
    kinds = {blob.removeprefix(_FIRST_REPLICA): kind for blob, kind in left_out.items()}
    for blob in net_effects(net).reads:
        if (kind := kinds.get(blob.removeprefix(_FIRST_REPLICA))) and blob not in replaced:
            message = f"{path}: the net reads {blob!r}, which is left out, as it is {kind} and not a tensor."
            warnings.warn(f"{message} Save it as an array, or feed it.", DevplaceWarning, stacklevel=5)


def _fills_of(arrays: Mapping[str, Array], path: Path) -> Net:
    """NumPy makes float64 unless told otherwise, and Caffe2's layers take float32 alone."""
    wide = [name for name, array in arrays.items() if array.dtype.name == "float64"]
    if sized := [name for name in wide if arrays[name].ndim]:
        message = f"{path}: {sized[0]!r} and any other float64 weights are read as float32."
        warnings.warn(message, DevplaceWarning, stacklevel=5)
    try:
        with np.errstate(all="ignore"):
            narrowed = {**arrays, **{name: arrays[name].astype(np.float32) for name in wide}}
        return Net(tuple(op for name, array in narrowed.items() for op in fill_ops(name, array)))
    except NetError as error:
        raise FileError(f"{path}: {error}") from None


def _fitted_to(net: Net, weights: Net) -> Net:
    """An init net from bare weights. A training net counts its steps under a mutex, which is rarely saved with them."""
    init = _named_for(net, weights)
    present = {blob for op in (*init.ops, *net.ops) for blob in op.outputs}
    mutexes = dict.fromkeys(blob for op in net.ops if op.type == "AtomicIter" for blob in op.inputs[:1])
    return replace(
        init, ops=(*init.ops, *(Op.make("CreateMutex", (), blob) for blob in mutexes if blob not in present))
    )


def _named_for(net: Net, init: Net) -> Net:
    """Weights are often saved without the `gpu_0/` of the net that trained them, or with it for a net that has none."""
    wanted = set(net_effects(net).reads)
    present = {blob for op in init.ops for blob in op.outputs}
    names = {}
    for blob in present - wanted:
        for scope in (_FIRST_REPLICA, "cpu_0/"):
            other = blob.removeprefix(scope) if blob.startswith(scope) else scope + blob
            if other in wanted and other not in present:
                names[blob] = other

    def renamed(blobs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed_weight(blob, names) for blob in blobs)

    return replace(
        init, ops=tuple(replace(op, inputs=renamed(op.inputs), outputs=renamed(op.outputs)) for op in init.ops)
    )
