"""`load`: from the files that a user has to a `Model`."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from devplace.arguments import as_path
from devplace.devices.generators import Generator, default_generator
from devplace.errors import DevplaceWarning, FileError, NetError
from devplace.files import PathLike, read_bytes
from devplace.net import checks, limits
from devplace.net.array_files import NpzFile, is_npy, is_npz
from devplace.net.checkpoints import Checkpoint, read_checkpoint
from devplace.net.fills import fill_ops, renamed_weight
from devplace.net.folders import find_init_net, find_nets, find_value_info
from devplace.net.lmdb_files import is_lmdb
from devplace.net.minidb import is_minidb
from devplace.net.model import Model
from devplace.net.net_files import parse_net
from devplace.net.ops import Net, Op
from devplace.net.pickles import is_pickle, read_pickled_arrays
from devplace.net.value_info import read_value_info
from devplace.net.versions import net_effects
from devplace.net.wire import Buffer
from devplace.tensors import Array

_FIRST_REPLICA = "gpu_0/"


def load(path: PathLike, init: PathLike | None = None, *, seed: int | Generator | None = None) -> Model:
    """Read a model. Formats are told apart by content.

    `path` is a binary or text net, a predictor export, or a folder that holds predict_net.* and init_net.* (or model.*
    and model_init.*). `init` is an init net, a minidb checkpoint, a Detectron .pkl or an .npz, and replaces any weights
    that `path` brings. Random fills derive their values from `seed`, or else from the default generator's seed.
    """
    generator = seed if isinstance(seed, Generator) else default_generator() if seed is None else Generator(seed)
    net_file, init_file, info_file = model_files(path, init)
    net, init_net = _read_net(net_file)
    checks.check_bindings(net, net_file)
    if init_file is None:
        checks.check_alone(net, net_file)
    else:
        init_net = _read_init(init_file, net)
        checks.check_bindings(init_net, init_file)
        checks.check_pair(net, init_net, net_file, init_file)
    checks.check_filled_size(net, net_file)
    checks.check_filled_size(init_net, init_file or net_file)
    return Model(
        net,
        init_net,
        read_value_info(info_file) if info_file else {},
        source=str(path),
        seed=generator.initial_seed,
        seed_chosen=seed is not None,
        files=tuple(filter(None, (net_file, init_file, info_file))),
    )


def model_files(path: PathLike, init: PathLike | None = None) -> tuple[Path, Path | None, Path | None]:
    """The net, the weights and the value_info.json that `load` would read."""
    path, init = as_path("path", path), None if init is None else as_path("init", init)
    try:
        net_file, init_file = find_nets(path) if path.is_dir() else (path, None)
        if init is not None:
            init_file = find_init_net(init) if init.is_dir() else init
        return net_file, init_file, find_value_info(net_file.parent) if net_file.parent.is_dir() else None
    except OSError as error:
        raise FileError(
            f"cannot read {error.filename or path}: {error.strerror}. Check the path and its permissions."
        ) from error


def _read_net(path: Path) -> tuple[Net, Net]:
    """The net, and the weights that come with it."""
    content = read_bytes(path)
    _refuse_datasets(content, path)
    if is_npz(content):
        raise FileError(f"{path} is a dataset or a file of weights, not a net. Pass it with --data or --init.")
    if not (is_minidb(content) or is_pickle(content)):
        return parse_net(content, path), Net()
    checkpoint = read_checkpoint(content, str(path)) if is_minidb(content) else Checkpoint(Net())
    if checkpoint.net is None:
        kind = "a checkpoint" if is_minidb(content) else "a pickle"
        raise FileError(f"{path} is {kind}, which can hold weights but no net. Pass the net, and this with --init.")
    return checkpoint.net, checkpoint.init


def _read_init(path: Path, net: Net) -> Net:
    content = read_bytes(path)
    _refuse_datasets(content, path)
    if is_minidb(content):
        return _fitted_to(net, read_checkpoint(content, str(path)).init)
    if is_pickle(content):
        return _fitted_to(net, _fills_of(read_pickled_arrays(content, str(path)), path))
    if is_npz(content):
        arrays = NpzFile(content, path)
        if arrays.unpacked_bytes > limits.MAX_INFLATED_BYTES:
            raise FileError(
                f"{path} unpacks to more than {limits.MAX_INFLATED_BYTES >> 30} GiB, which is the limit. "
                "Save it with numpy.savez, which does not compress."
            )
        return _fitted_to(net, _fills_of(arrays, path))
    return parse_net(content, path)


def _refuse_datasets(content: Buffer, path: Path) -> None:
    if is_npy(content) or is_lmdb(content):
        raise FileError(f"{path} is a dataset or a single array, not a model. Pass a dataset with --data.")


def _fills_of(arrays: Mapping[str, Array], path: Path) -> Net:
    """NumPy makes float64 unless told otherwise, and Caffe2's layers take float32 alone."""
    wide = [name for name, array in arrays.items() if array.dtype.name == "float64"]
    if sized := [name for name in wide if arrays[name].ndim]:
        message = f"{path}: {sized[0]!r} and any other float64 weights are read as float32."
        warnings.warn(message, DevplaceWarning, stacklevel=4)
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
        other = blob.removeprefix(_FIRST_REPLICA) if blob.startswith(_FIRST_REPLICA) else _FIRST_REPLICA + blob
        if other in wanted and other not in present:
            names[blob] = other

    def renamed(blobs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed_weight(blob, names) for blob in blobs)

    return replace(
        init, ops=tuple(replace(op, inputs=renamed(op.inputs), outputs=renamed(op.outputs)) for op in init.ops)
    )
