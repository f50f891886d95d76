"""`load`: from the files that a user has to a `Model`."""

from pathlib import Path

from devplace.devices.generators import Generator, default_generator
from devplace.files import PathLike, read_bytes
from devplace.net.binary import parse_binary_net
from devplace.net.folders import find_nets, find_value_info
from devplace.net.model import Model
from devplace.net.ops import Net
from devplace.net.text import is_text, parse_text_net
from devplace.net.value_info import read_value_info


def load(path: PathLike, init: PathLike | None = None, *, seed: int | Generator | None = None) -> Model:
    net_file, init_file = find_nets(Path(path)) if Path(path).is_dir() else (Path(path), None)
    init_file = Path(init) if init is not None else init_file
    info = find_value_info(net_file.parent)
    generator = Generator(seed) if isinstance(seed, int) else seed or default_generator()
    return Model(
        _read(net_file),
        _read(init_file) if init_file else Net(),
        read_value_info(info) if info else {},
        str(path),
        generator.initial_seed,
        seed is not None,
        tuple(filter(None, (net_file, init_file, info))),
    )


def _read(path: Path) -> Net:
    content = read_bytes(path)
    return parse_text_net(content[:], str(path)) if is_text(content) else parse_binary_net(content, str(path))
