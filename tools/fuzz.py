"""Fuzz one of devplace's own readers: `python -m tools.fuzz TARGET --seconds 600`.

Each case damages a sound input. The reader must give a result or a DevplaceError, quickly and in little memory, and a
result must agree with an independent reader where there is one. The tests run the first cases of each target.
"""

import argparse
import contextlib
import io
import itertools
import logging
import pickle
import random
import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from devplace.cli.options import parse_inputs
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from devplace import wire
from devplace.data import open_dataset
from devplace.errors import DevplaceError, DevplaceWarning
from devplace.files import decode_text
from devplace.net import Model, Net, Op, fills
from devplace.net.binary import parse_binary_net, write_binary_net
from devplace.net.checkpoints import read_checkpoint
from devplace.net.messages import MessageReader
from devplace.net.net_files import parse_nets
from devplace.net.pickles import read_pickled_arrays
from devplace.net.schema import NetDef
from devplace.net.text import parse_text_net, write_text_net
from tools import fuzz_models
from tools.fuzzing import Target, damaging, fixtures, mutate, or_none

SLOWEST_SECONDS = 10
MEMORY_BYTES = 4 << 30


def _field(number, content):
    return wire.header(number, len(content)) + content


def odd_binary_net(rng):
    """Sound on the outside, so that the damage reaches the scanner: floats tagged, packed, split and out of order."""

    def piece():
        floats = np.array([rng.random() for _ in range(rng.choice((0, 1, 3, 30)))], "<f4")
        tagged = b"".join(b"\x2d" + value.tobytes() for value in floats)
        other = (
            _field(1, b"values"),
            _field(4, b"\x2d" * 10),
            b"\x30\x2d",
            b"\x15\x2d\x2d\x2d\x2d",
            b"\x6b\x08\x01\x6c",
        )
        return rng.choice((tagged, tagged, tagged, _field(5, floats.tobytes()), b"\xad\x00\0\0\0\0", *other))

    def damaged(content):
        return mutate(content, rng) if rng.random() < 0.15 else content

    def op():
        arguments = [_field(5, damaged(b"".join(piece() for _ in range(rng.randint(1, 3))))) for _ in range(2)]
        parts = [_field(2, b"w"), _field(4, b"GivenTensorFill"), *arguments]
        rng.shuffle(parts)
        return _field(2, damaged(b"".join(parts)))

    return damaged(_field(1, b"net") + op() + _field(7, b"x") + op())


def _use(net):
    model = Model(Net(), net)
    for position, op in enumerate(net.ops):
        with contextlib.suppress(DevplaceError):
            if fills.is_fill(op) and fills.fill_spec(op).nbytes < 1 << 20:
                assert model.filled(position).shape == fills.fill_spec(op).shape


def check_wire(content):
    ours = or_none(lambda: parse_binary_net(content, "case", large_bytes=0), wire.WireError, DecodeError)
    theirs = or_none(lambda: MessageReader("case").net(NetDef.FromString(content)), DecodeError)
    assert ours == theirs, "the scanner and protobuf disagree"
    net = or_none(lambda: parse_nets(content, Path("case")))
    if isinstance(net, Net) and net.ops:
        file = io.BytesIO()
        write_binary_net(net, file)
        assert parse_nets(file.getvalue(), Path("copy")) == net, "saving lost something"
        _use(net)
    return net is not None


def check_text(content):
    text = decode_text(content)
    ours = or_none(lambda: parse_text_net(content, "case"))
    theirs = or_none(
        lambda: MessageReader("case").net(text_format.Parse(text, NetDef())), text_format.ParseError, ValueError
    )
    assert ours == theirs, "the fast path and protobuf disagree"
    if ours is not None:
        _use(ours)
    return ours is not None


def check_dataset(content):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case")
        path.write_bytes(content)
        dataset = or_none(lambda: open_dataset(path))
        return dataset is not None and or_none(lambda: dataset.take(range(min(len(dataset), 100)))) is not None


def check_minidb(content):
    checkpoint = or_none(lambda: read_checkpoint(content, Path("case")))
    if checkpoint is not None:
        dict(Model(Net(), checkpoint.init).weights)
    return check_dataset(content) or checkpoint is not None


def check_pickle(content):
    arrays = or_none(lambda: read_pickled_arrays(content, "case")[0])
    assert arrays is None or all(array.dtype.kind in "biuf" for array in arrays.values())
    return arrays is not None


def check_input(content):
    specs = or_none(lambda: parse_inputs([content.decode(errors="surrogateescape")]))
    for name, (dtype, shape) in (specs or {}).items():
        written = f"{name}:{'x'.join('?' if size is None else str(size) for size in shape)}"
        assert parse_inputs([written + (f":{np.dtype(dtype).name}" if dtype else "")]) == specs, (
            "it reads back otherwise"
        )
    return specs is not None


@cache
def _text_nets():
    rng = np.random.default_rng(0)
    step = Net((Op.make("Relu", "x", "y", sizes=range(70), note="floats: 1 # cuda"),))
    net = Net((*fills.fill_ops("w", rng.standard_normal(70, np.float32)), Op.make("If", "c", "y", then_net=step)), "n")
    file = io.BytesIO()
    write_text_net(net, file, "sample")
    return [file.getvalue(), file.getvalue().replace(b"\n", b" ")]


@cache
def _pickles():
    blobs = {"w": np.ones((2, 3), "f"), "t": np.ones((2, 3), "i8").T, "s": np.float32(2), "e": np.ones(0), "x": [{1}]}
    return fixtures("net/fixtures/*.pkl") + [pickle.dumps(blobs, protocol) for protocol in range(6)]


@cache
def _array_files():
    files = [io.BytesIO() for _ in range(3)]
    np.save(files[0], np.ones((3, 2), "f"))
    np.savez(files[1], data=np.ones((3, 2), order="F"), label=np.arange(3))
    np.savez_compressed(files[2], data=np.ones((3, 2), ">f4"))
    return [file.getvalue() for file in files]


def _binary_net(rng):
    return odd_binary_net(rng) if rng.random() < 0.8 else mutate(rng.choice(fixtures("net/fixtures/*.pb")), rng)


_INPUTS = [b"data:Nx3x224x224", b"gpu_0/label:N:int32", b"count::int64", b"a:b:1,?,H:half"]
TARGETS = {
    "wire": Target(_binary_net, check_wire),
    "text": Target(damaging(_text_nets), check_text),
    "minidb": Target(damaging(lambda: fixtures("*/fixtures/*.minidb")), check_minidb),
    "pickle": Target(damaging(_pickles), check_pickle),
    "arrays": Target(damaging(_array_files), check_dataset),
    "input": Target(damaging(lambda: _INPUTS), check_input),
    **fuzz_models.TARGETS,
}


def run_case(target, number):
    """Whether the reader accepted the case. Its number is all that is needed to make it again."""
    content = TARGETS[target].make(random.Random(number))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DevplaceWarning)
            warnings.simplefilter("error", RuntimeWarning)
            return TARGETS[target].check(content)
    except Exception as error:
        error.add_note(f"Repeat it with: python -m tools.fuzz {target} --first {number} --seconds 0")
        raise


def main():
    import resource  # Not on Windows, where the tests import this module too.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    arguments = parser.parse_args()
    logging.getLogger("onnx_ir").addHandler(logging.NullHandler())
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    end = time.monotonic() + arguments.seconds
    accepted = 0
    for number in itertools.count(arguments.first):
        start = time.process_time()
        accepted += run_case(arguments.target, number)
        if time.process_time() - start > SLOWEST_SECONDS:
            sys.exit(f"case {number} took more than {SLOWEST_SECONDS} s")
        if time.monotonic() >= end:
            break
    print(f"{arguments.target}: {number + 1 - arguments.first:,} cases, {accepted:,} accepted, no fault")


if __name__ == "__main__":
    main()
