"""Finding the net and its weights among the files of a folder."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Literal

from devplace import near_misses
from devplace.errors import DevplaceError, DevplaceWarning, FileError
from devplace.files import read_bytes
from devplace.net.checkpoints import holds_blobs, is_database, is_predictor_export
from devplace.net.fills import is_fill
from devplace.net.lmdb_files import DATA_FILE
from devplace.net.net_files import parse_nets
from devplace.net.ops import Net
from devplace.net.pickles import is_pickle
from devplace.net.versions import net_effects

_Role = Literal["net", "weights"]

_PAIRS = (("predict_net", "init_net"), ("model", "model_init"))
# The zoo ships predict_net.pb beside predict_net.pbtxt. Of several files, the first suffix here wins.
_SUFFIXES = (".pb", ".pbtxt", ".prototxt", ".txt", ".minidb", ".npz", ".pkl", ".netdef")
_NEVER_NETS = (".onnx", ".png", ".svg", ".dot", ".pdf", ".json", ".md", ".py", ".log", ".yaml", ".bak", ".md5", ".data")
_NET_WORDS = {"predict", "pred", "deploy"}
# The first model zoo calls its init net exec_net.
_WEIGHT_WORDS = {"init", "exec", "weights", "params"}
_OTHER_WORDS = {"net", "model", "param"}
_MOST_CANDIDATES = 64


def find_nets(folder: Path, needs_init: bool = True) -> tuple[Path, Path | None]:
    """The net and its weights, if there are any. The usual names count first, then other names, then the content."""
    folder = _latest_version(folder)
    for net_stem, init_stem in _PAIRS:
        if net := _find(folder, net_stem):
            init = _find(folder, init_stem) if needs_init else None
            if init or not needs_init:
                return net, init
            # The net may well have no weights, so only a file whose name says so is taken for them.
            named = [path for path in _candidates(folder) if _role_by_name(path) == "weights"]
            named = [path for path in named if _subject(path) <= _subject(net)] or named
            return net, _taken_for(net, named[0]) if len(named) == 1 else None
    if (folder / DATA_FILE).is_file():
        return folder / DATA_FILE, None
    found = _by_role(folder)
    if not found["net"]:
        raise _no_net(folder)
    if found["net"][1:]:
        raise _ambiguous(folder, "nets", found["net"])
    (net,), weights = found["net"], found["weights"] if needs_init else []
    if weights[1:]:
        raise _ambiguous(folder, "files of weights", weights)
    return net, _taken_for(net, weights[0]) if weights else None


def _taken_for(net: Path, weights: Path) -> Path:
    if not _subject(weights) <= _subject(net):
        message = f"{weights} is taken for the weights of {net.name}. Pass `init=` to choose others."
        warnings.warn(message, DevplaceWarning, stacklevel=5)
    return weights


def find_init_net(folder: Path) -> Path:
    folder = _latest_version(folder)
    for _, init_stem in _PAIRS:
        if init := _find(folder, init_stem):
            return init
    if (folder / DATA_FILE).is_file():
        return folder / DATA_FILE
    _refuse_leveldb(folder)
    weights = _by_role(folder)["weights"]
    if weights[1:]:
        raise _ambiguous(folder, "files of weights", weights)
    if not weights:
        raise FileError(f"{folder} is a folder with no init net or checkpoint. Pass the file of weights with `init=`.")
    return weights[0]


def find_value_info(folder: Path) -> Path | None:
    # Unlike a listing, a pattern finds nothing in a folder that may only be passed through.
    return min(folder.glob("".join(f"[{letter}{letter.upper()}]" for letter in "value_info.json")), default=None)


def files_named(folder: Path, stem: str) -> list[Path]:
    return [path for path in _listing(folder) if path.stem.lower() == stem and path.suffix.lower() not in _NEVER_NETS]


def rank_of(path: Path) -> int:
    """Of two files with one stem, the one with the lower rank is loaded."""
    return _SUFFIXES.index(path.suffix.lower()) if path.suffix.lower() in _SUFFIXES else len(_SUFFIXES)


def _latest_version(folder: Path) -> Path:
    """Triton keeps each version of a model in a numbered folder beside config.pbtxt, and serves the highest."""
    if any(path.name != "config.pbtxt" and path.suffix.lower() != ".txt" for path in _candidates(folder)):
        return folder
    versions = [path for path in folder.iterdir() if path.name.isdecimal() and any(path.glob("*.netdef"))]
    latest = max(versions, key=lambda path: int(path.name), default=folder)
    if versions[1:]:
        message = f"{folder} holds {len(versions)} versions, and {latest.name} is taken. For another, pass its folder."
        warnings.warn(message, DevplaceWarning, stacklevel=5)
    return latest


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.is_dir())
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}. Check the path and its permissions.") from error


def _find(folder: Path, stem: str) -> Path | None:
    found = sorted(files_named(folder, stem), key=rank_of)
    if len(found) > 1 and rank_of(found[0]) == rank_of(found[1]):
        raise FileError(f"{folder} holds both {found[0].name} and {found[1].name}. Pass the files that you mean.")
    return found[0] if found else None


def _candidates(folder: Path) -> list[Path]:
    """One file for each net that is there both as binary and as text."""
    chosen: dict[tuple[str, str], Path] = {}
    for path in sorted(_listing(folder), key=rank_of):
        suffix = path.suffix.lower()
        if suffix in _SUFFIXES and not path.name.startswith(".") and path.is_file():
            chosen.setdefault((path.stem.lower(), suffix if suffix in (".minidb", ".npz", ".pkl") else ""), path)
    return sorted(chosen.values())


def _words(path: Path) -> set[str]:
    return set(re.findall("[a-z0-9]+", path.stem.lower()))


def _subject(path: Path) -> set[str]:
    """What a name says beside its file's role, such as `mnist` in mnist_init_net.pb."""
    return _words(path) - _NET_WORDS - _WEIGHT_WORDS - _OTHER_WORDS


def _role_by_name(path: Path) -> _Role | None:
    """A name that tells is believed, so that a damaged file is reported and not passed over."""
    if path.suffix.lower() == ".txt":
        return None
    if _words(path) & _WEIGHT_WORDS:
        return "weights"
    return "net" if _words(path) & _NET_WORDS and path.suffix.lower() not in (".npz", ".pkl") else None


def _role_by_content(path: Path) -> _Role | None:
    try:
        content = read_bytes(path)
        if is_database(content) and not holds_blobs(content, path):
            return None
        if is_database(content):
            return "net" if is_predictor_export(content, path) else "weights"
        if is_pickle(content):
            return "weights"
        parsed = parse_nets(content, path)
    except DevplaceError:
        return None
    if not isinstance(parsed, Net):
        return "net"
    if not parsed.ops:
        return None
    return "weights" if any(map(is_fill, parsed.ops)) and not net_effects(parsed).reads else "net"


def _by_role(folder: Path) -> dict[_Role | None, list[Path]]:
    candidates = _candidates(folder)
    if len(candidates) > _MOST_CANDIDATES:
        raise _ambiguous(folder, "files that could be nets", candidates)
    found: dict[_Role | None, list[Path]] = defaultdict(list)
    for path in candidates:
        found[_role_by_name(path) or _role_by_content(path)].append(path)
    return found


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + ", ..." * (len(names) > 6)


def _ambiguous(folder: Path, what: str, paths: list[Path]) -> FileError:
    return FileError(
        f"{folder} holds several {what}: {_some([path.name for path in paths])}. "
        "Pass the net's file, and its weights with `init=`."
    )


def _refuse_leveldb(folder: Path) -> None:
    if (folder / "CURRENT").is_file():
        raise FileError(
            f"{folder} is a LevelDB or a RocksDB, which devplace reads neither as a checkpoint nor as a dataset. "
            "Turn it into a minidb or an LMDB with Caffe2's convert_db."
        )


def _no_net(folder: Path) -> FileError:
    _refuse_leveldb(folder)
    paths = _listing(folder)
    suffixes = {path.suffix.lower() for path in paths}
    if ".npy" in suffixes:
        return FileError(f"{folder} is a dataset, not a model. Pass it with `data=`, and a net in its place.")
    held = f"holds {_some([path.name for path in paths])}" if paths else "is empty"
    remedy = "Pass the net's file, and its weights with `init=`."
    if suffixes & {".pkl", ".yaml", ".yml"}:
        remedy = near_misses.DETECTRON_REMEDY
    return FileError(f"{folder} has no predict_net.* or other file that could be a Caffe2 net: it {held}. {remedy}")
