"""Model folders: finding the nets in one, and writing one."""

from collections.abc import Mapping
from pathlib import Path

from devplace.errors import FileError
from devplace.files import Outputs
from devplace.net.binary import write_binary_net
from devplace.net.ops import Net
from devplace.net.text import write_text_net
from devplace.net.value_info import value_info_json
from devplace.tensors import TensorSpec

NAMELESS_NET = Net(other_fields=b"\x0a\x00")
"""How a net with nothing in it is stored: with `name: ""`, as a file of no bytes looks like a failed download."""

_PAIRS = (("predict_net", "init_net"), ("model", "model_init"))
# The zoo ships predict_net.pb beside predict_net.pbtxt. Of several files, the first suffix here wins.
_SUFFIXES = (".pb", ".pbtxt", ".prototxt", ".txt", ".minidb", ".npz", ".pkl")
_NEVER_NETS = (".onnx", ".png", ".svg", ".dot", ".pdf", ".json", ".md", ".py", ".log", ".yaml", ".bak", ".md5")


def find_nets(folder: Path) -> tuple[Path, Path | None]:
    """The net and the init net, if there is one."""
    for net_stem, init_stem in _PAIRS:
        if net := _find(folder, net_stem):
            return net, _find(folder, init_stem)
    names = sorted(path.name for path in _listing(folder))
    if {"data.mdb", "CURRENT"} & set(names) or any(name.lower().endswith(".npy") for name in names):
        raise FileError(f"{folder} is a dataset, not a model. Pass it with --data, and a net in its place.")
    held = f"holds {', '.join(names[:6])}{', ...' * (len(names) > 6)}" if names else "is empty"
    raise FileError(
        f"{folder} has no predict_net.* or model.* that could be a Caffe2 net: it {held}. "
        "Pass the net's file, and its weights with --init."
    )


def find_init_net(folder: Path) -> Path:
    for _, init_stem in _PAIRS:
        if init := _find(folder, init_stem):
            return init
    raise FileError(f"{folder} is a folder with no init_net.* or model_init.*. Pass the file of weights with --init.")


def find_value_info(folder: Path) -> Path | None:
    # Unlike a listing, a pattern finds nothing in a folder that may only be passed through.
    return min(folder.glob("".join(f"[{letter}{letter.upper()}]" for letter in "value_info.json")), default=None)


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.is_dir())
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}. Check the path and its permissions.") from error


def _named(folder: Path, stem: str) -> list[Path]:
    return [path for path in _listing(folder) if path.stem.lower() == stem and path.suffix.lower() not in _NEVER_NETS]


def _rank(path: Path) -> int:
    return _SUFFIXES.index(path.suffix.lower()) if path.suffix.lower() in _SUFFIXES else len(_SUFFIXES)


def _find(folder: Path, stem: str) -> Path | None:
    found = sorted(_named(folder, stem), key=_rank)
    if len(found) > 1 and _rank(found[0]) == _rank(found[1]):
        raise FileError(f"{folder} holds both {found[0].name} and {found[1].name}. Pass the files that you mean.")
    return found[0] if found else None


def save_folder(folder: Path, net: Net, init: Net, value_info: Mapping[str, TensorSpec], text: bool) -> None:
    suffix = ".pbtxt" if text else ".pb"
    nets = {folder / f"predict_net{suffix}": net, folder / f"init_net{suffix}": init}
    nets = {path: NAMELESS_NET if written == Net() else written for path, written in nets.items()}
    old_value_info = None
    if folder.is_dir():
        old_value_info = find_value_info(folder)
        for path in nets:
            _refuse_if_hidden(path)
    with Outputs() as outputs:
        for path, written in nets.items():
            with outputs.open(path) as file:
                if text:
                    write_text_net(written, file, str(path))
                else:
                    write_binary_net(written, file)
        # What an earlier model left there must not pass for this one's.
        if value_info or old_value_info:
            with outputs.open(old_value_info or folder / "value_info.json") as file:
                file.write(value_info_json(value_info))


def _refuse_if_hidden(path: Path) -> None:
    for other in _named(path.parent, path.stem):
        if _rank(other) <= _rank(path) and not (path.exists() and other.exists() and other.samefile(path)):
            raise FileError(f"{other} would be loaded in place of the new {path.name}. Move it or use another folder.")
