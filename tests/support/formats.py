"""Small models and files for the tests of reading and writing."""

import struct
from pathlib import Path

import numpy as np

from devplace import wire
from devplace.net import Model, Net, Op

NET_FIXTURES = Path(__file__).parents[1] / "net" / "fixtures"
DATA_FIXTURES = Path(__file__).parents[1] / "data" / "fixtures"

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 6181001\n"
HTML_PAGE = b'\n\n<!DOCTYPE html>\n<html lang="en"><head><title>404</title></head></html>'
NEAR_MISSES = {"LFS": LFS_POINTER, "HTML": HTML_PAGE, "empty": b""}

TEXT_FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
}


def small_model(prefix=""):
    """A 20 by 30 layer, whose weights are long enough for the fast readers."""
    names = [prefix + name for name in ("data", "fc_w", "fc_b", "fc")]
    net = Net((Op.make("FC", names[:3], names[3]),), "small", tuple(names[:3]), (names[3],))
    rng = np.random.default_rng(0)
    weights = {names[1]: rng.standard_normal((20, 30), np.float32), names[2]: rng.standard_normal(20, np.float32)}
    return Model(net).with_weights(weights)


def assert_same(actual, expected):
    """Equal in type, shape and values. Strings may be objects on one side."""
    actual, expected = (array.astype("S") if array.dtype == object else array for array in (actual, expected))
    np.testing.assert_array_equal(actual, expected, strict=True)


def field(number, content):
    return wire.header(number, len(content)) + content


def minidb_bytes(records):
    return b"".join(struct.pack("<ii", len(key), len(value)) + key + value for key, value in records.items())


def resident_bytes(mapped_file):
    """How much of it is in this process's memory, on Linux."""
    mapping = Path("/proc/self/smaps").read_text().partition(str(mapped_file))[2]
    return int(mapping.partition("Rss:")[2].split()[0]) << 10


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
