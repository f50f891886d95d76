"""`load`: from the files or the messages that a user has to a `Model`."""

from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from devplace import near_misses
from devplace.arguments import as_path, require
from devplace.devices.generators import Generator, default_generator
from devplace.errors import FileError, UsageError
from devplace.files import PathLike, read_bytes
from devplace.net import checks
from devplace.net.array_files import is_npy, is_npz
from devplace.net.checkpoints import is_database, read_checkpoint
from devplace.net.finding import find_init_net, find_nets, find_value_info
from devplace.net.model import Model
from devplace.net.net_files import is_blank, parse_nets
from devplace.net.ops import Net
from devplace.net.pickles import is_pickle
from devplace.net.plans import take_net
from devplace.net.schedule import Schedule
from devplace.net.value_info import read_value_info
from devplace.net.weight_files import read_weights, warn_of_left_out
from devplace.wire import Buffer


@runtime_checkable
class Serializable(Protocol):
    """A protobuf message, whichever copy of Caffe2's schema its class came from."""

    def SerializeToString(self) -> bytes: ...


NetSource = PathLike | bytes | bytearray | memoryview | Serializable


class _Content(NamedTuple):
    data: Buffer
    path: Path
    """For what was given in memory, only what messages call it."""
    is_message: bool = False


def load(
    path: NetSource, init: NetSource | None = None, *, seed: int | Generator | None = None, net: str | None = None
) -> Model:
    """Read a Caffe2 model from files or from memory. Formats are told apart by their content.

    Args:
        path: A binary or text net, a predictor export or a PlanDef, as a path, as bytes or as a protobuf message; or
            a folder that holds a net and its weights.
        init: An init net, a minidb or LMDB checkpoint, a Detectron .pkl or an .npz, in any of the same forms. It
            replaces any weights that `path` brings.
        seed: What random fills derive their values from. By default, the default generator's seed.
        net: The name of the net to take from a PlanDef that has several.

    Returns:
        The net with its init net, and the input shapes of any value_info.json beside it.

    Raises:
        FileError: A file cannot be read, is of another kind, or does not belong with the other.
        NetError: A net is malformed.
        UsageError: An argument has the wrong type, or `net` is given for something other than a PlanDef.
    """
    generator = seed if isinstance(seed, Generator) else default_generator() if seed is None else Generator(seed)
    require("net", net, str | None, "the name of a net in a PlanDef; the net itself is the first argument")
    net_content, init_content = _in_memory(path, "the net"), _in_memory(init, "the init net")
    net_file = init_file = info_file = None
    if net_content is None:
        net_file, init_file, info_file = _files(path, None if init_content else init, needs_init=init is None)
        net_content = _Content(read_bytes(net_file), net_file)
    elif init is not None and init_content is None:
        init_file = _init_file(as_path("init", init))
    main, init_net = _read_net(net_content, net)
    checks.check_bindings(main, net_content.path)
    if init_file is not None:
        init_content = _Content(read_bytes(init_file), init_file)
    if init_content is None:
        checks.check_alone(main, net_content.path)
    else:
        init_net = _read_init(init_content, main)
        checks.check_pair(main, init_net, net_content.path, init_content.path)
    checks.check_bindings(init_net, (init_content or net_content).path)
    checks.check_init_effects(init_net, (init_content or net_content).path)
    checks.check_filled_size(main, net_content.path)
    checks.check_filled_size(init_net, (init_content or net_content).path)
    return Model(
        main,
        init_net,
        read_value_info(info_file) if info_file else {},
        source=str(path) if net_file else "",
        seed=generator.initial_seed,
        seed_chosen=seed is not None,
        files=tuple(filter(None, (net_file, init_file, info_file))),
    )


def model_files(path: PathLike, init: PathLike | None = None) -> tuple[Path, Path | None, Path | None]:
    """The net, the weights and the value_info.json that `load` would read."""
    return _files(path, init, needs_init=init is None)


def _files(path: object, init: object, needs_init: bool) -> tuple[Path, Path | None, Path | None]:
    path = as_path("path", path)
    try:
        net_file, init_file = find_nets(path, needs_init) if path.is_dir() else (path, None)
        info_file = find_value_info(net_file.parent) if net_file.parent.is_dir() else None
    except OSError as error:
        raise _unreadable(error, path) from error
    return net_file, init_file if init is None else _init_file(as_path("init", init)), info_file


def _init_file(init: Path) -> Path:
    try:
        return find_init_net(init) if init.is_dir() else init
    except OSError as error:
        raise _unreadable(error, init) from error


def _unreadable(error: OSError, path: Path) -> FileError:
    return FileError(f"cannot read {error.filename or path}: {error.strerror}. Check the path and its permissions.")


def _in_memory(given: object, what: str) -> _Content | None:
    if callable(proto := getattr(given, "Proto", None)):  # Caffe2's core.Net and core.Plan.
        given = proto()
    if isinstance(given, Serializable) and not isinstance(given, type):
        return _Content(given.SerializeToString(), Path(what), is_message=True)
    return _Content(bytes(given), Path(what)) if isinstance(given, bytes | bytearray | memoryview) else None


def _read_net(content: _Content, name: str | None) -> tuple[Net, Net]:
    """The net, and the weights that come with it."""
    data, path, is_message = content
    _refuse_array(data, path)
    if is_npz(data):
        raise FileError(f"{path} is a dataset or a file of weights, not a net. Pass it with `data=` or `init=`.")
    if is_pickle(data):
        raise FileError(
            f"{path} is a pickle, which holds weights but no net. Pass the net, and this with `init=`. "
            f"{near_misses.DETECTRON_REMEDY}"
        )
    init = Net()
    if is_database(data):
        init, found, left_out = read_checkpoint(data, path)
        if found is None:
            raise FileError(
                f"{path} is a checkpoint, which holds weights but no net. Pass the net, and this with `init=`."
            )
        warn_of_left_out(left_out, found, path)
    elif isinstance(parsed := parse_nets(data, path, is_binary=is_message), Schedule):
        return take_net(parsed, name, str(path))
    else:
        found = parsed
    if name not in (None, found.name):
        raise UsageError(f"{path} holds one net, {found.name!r}, and is no PlanDef to choose from. Leave out `net=`.")
    return found, init


def _read_init(content: _Content, net: Net) -> Net:
    data, path, is_message = content
    _refuse_array(data, path)
    if is_blank(data):
        checks.check_without_weights(net, path)
        return Net()
    if (weights := read_weights(data, path, net)) is not None:
        return weights
    parsed = parse_nets(data, path, is_binary=is_message)
    if isinstance(parsed, Schedule):
        raise FileError(f"{path} is a PlanDef, not an init net. Pass it as the net: it brings its own init nets.")
    return parsed


def _refuse_array(content: Buffer, path: Path) -> None:
    if is_npy(content):
        raise FileError(f"{path} is a dataset or a single array, not a model. Pass a dataset with `data=`.")
