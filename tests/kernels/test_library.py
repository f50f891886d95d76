"""The C library: each kernel on random shapes, its checks, and the choice of a build."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import devplace
from devplace import kernels
from devplace.errors import UsageError
from devplace.training import TrainStep
from tests.support import kernel_cases
from tests.support.command_line import devplace_command
from tests.support.gradients import in_onnx_runtime
from tests.support.kernel_cases import FAMILIES

pytestmark = pytest.mark.usefixtures("with_kernels")
ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "sample_nets" / "digits"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_build_agrees_with_the_standard_graph(family, monkeypatch):
    for number, name in enumerate(kernels.builds()):
        monkeypatch.setenv("DEVPLACE_KERNELS", name)
        for seed in range(8):
            kernel_cases.check(family, 100 * number + seed)


def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    """The portable build, in which the sanitizers see every access."""
    sources = sorted((ROOT / "devplace" / "kernels" / "native").glob("*.c"))
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, *sources, "-lm", "-o", tmp_path / "checked.so"], check=True)
    runtimes = (
        subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True) for name in ("libasan", "libstdc++")
    )
    variables = {"LD_PRELOAD": " ".join(map(str.strip, runtimes)), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [
        sys.executable,
        "-m",
        kernel_cases.__name__,
        tmp_path / "checked.so",
        os.environ.get("KERNEL_CASES", "6"),
    ]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    script = "import sys, pytest; from devplace import kernels; kernels.builds = lambda: {'portable': sys.argv[1]}; "
    script += "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', 'tests/kernels/test_updates.py']))"
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "checked.so"], cwd=ROOT, env=os.environ | variables, check=True
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_threads_give_the_same_bits_each_time(family):
    net = family(np.random.default_rng(3))
    first, *others = (net.results(threads=3, runtime=partial(in_onnx_runtime, threads=real))[0] for real in (3, 3, 1))
    assert all(np.array_equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize(
    ("operator", "shapes", "outputs", "attributes", "message"),
    [
        ("Convolution", [(1, 4, 4, 3), (1, 1, 2, 5)], 1, {}, "do not fit the channels"),
        ("Convolution", [(1, 4, 4, 3), (3, 3, 3, 5)], 1, {}, "do not fit its window"),
        ("Convolution", [(4, 4, 3), (1, 1, 3, 5)], 1, {}, "needs images"),
        ("Convolution", [(1, 4, 4, 3), (1, 1, 3, 5), (4,)], 1, {}, "do not fit each other"),
        ("ConvolutionGradient", [(1, 4, 3, 5), (1, 4, 4, 3), (1, 1, 3, 5)], 3, {}, "do not fit each other"),
        ("PoolLargest", [(1, 2, 2, 3)], 1, {"windows": [3, 1, 1, 0, 0] * 2}, "larger than the image"),
        ("PoolMean", [(1, 2, 2, 3)], 1, {"windows": [1, 0, 1, 0, 0] * 2}, "out of range"),
        ("Linear", [(2, 3), (4, 5)], 1, {}, "do not fit its input"),
        ("Linear", [(2, 3)], 1, {}, "is missing"),
        ("BatchNorm", [(2, 3), (3,), (2,)], 4, {}, "do not fit each other"),
        ("LayerNorm", [(), ()], 3, {}, "no last axis"),
        ("GateGradient", [(2,), (3,)], 1, {}, "do not fit each other"),
        ("Gate", [(1,) * 9], 1, {}, "more than 8 axes"),
    ],
)
def test_wrong_shapes_are_refused(operator, shapes, outputs, attributes, message):
    feeds = {f"x{index}": np.zeros(shape, np.float32) for index, shape in enumerate(shapes)}
    names = [f"y{index}" for index in range(outputs)]
    declared = ([helper.make_tensor_value_info(name, 1, None) for name in each] for each in (feeds, names))
    graph = helper.make_graph(
        [helper.make_node(operator, feeds, names, domain=kernels.DOMAIN, **attributes)], "g", *declared
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(kernels.DOMAIN, 1)]
    with pytest.raises(Exception, match=message):
        in_onnx_runtime(helper.make_model(graph, opset_imports=opsets, ir_version=10))(feeds)


def test_training_agrees_with_kernels_and_without_and_saves_none(monkeypatch, tmp_path):
    batch, losses = {name: array[:32] for name, array in np.load(DIGITS / "train.npz").items()}, {}
    for choice in ("off", ""):
        monkeypatch.setenv("DEVPLACE_KERNELS", choice)
        with TrainStep(devplace.load(DIGITS), lr=0.05, momentum=0.9) as step:
            losses[choice] = [step(batch) for _ in range(4)]
            step.save_model(tmp_path)
    np.testing.assert_allclose(losses[""], losses["off"], rtol=1e-4)
    assert [opset.domain for opset in onnx.load(tmp_path / "model.onnx").opset_import] == [""]


def test_a_dry_run_says_which_kernels_serve_or_why_none_do(monkeypatch, tmp_path):
    def said():
        return " ".join(
            devplace_command(
                "train", DIGITS, "--data", DIGITS / "train.npz", "-o", tmp_path, "--epochs", 1, "--dry-run"
            ).out.split()
        )

    monkeypatch.setenv("DEVPLACE_KERNELS", "portable")
    assert "with the portable kernels" in said()
    monkeypatch.setenv("DEVPLACE_KERNELS", "neon")
    with pytest.raises(UsageError, match=r"choose one of: .*portable, off"):
        kernels.library()
    monkeypatch.delenv("DEVPLACE_KERNELS")
    monkeypatch.setattr(kernels, "builds", dict)
    assert "no kernels, since devplace was installed without a C compiler" in said()
