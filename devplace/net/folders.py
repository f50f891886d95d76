"""Writing a model's folder."""

from collections.abc import Mapping
from pathlib import Path

from devplace.errors import FileError
from devplace.files import Outputs
from devplace.net.binary import write_binary_net
from devplace.net.finding import files_named, find_value_info, rank_of
from devplace.net.net_files import NAMELESS_NET
from devplace.net.ops import Net
from devplace.net.text import write_text_net
from devplace.net.value_info import value_info_json
from devplace.tensors import TensorSpec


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
    for other in files_named(path.parent, path.stem):
        if rank_of(other) <= rank_of(path) and not (path.exists() and other.exists() and other.samefile(path)):
            raise FileError(f"{other} would be loaded in place of the new {path.name}. Move it or use another folder.")
