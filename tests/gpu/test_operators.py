"""Every recorded case of an operator, and every case of a gradient rule, at the tolerances that the CPU meets."""

import os

import numpy as np
import onnx_ir as ir
import pytest

import devplace
from devplace.runtime.ort import Program
from tests.autodiff.test_rules import Problem
from tests.support.gradient_cases import CASES
from tests.support.gradients import in_any_runtime
from tests.support.recorded_cases import arrays_of, model_of, read_cases

EVERY = int(os.environ.get("DEVPLACE_TEST_EVERY") or 1)
UNCACHED = {"threads": 1, "cache": False, "disk_cache": False}


@pytest.mark.filterwarnings("ignore::devplace.DevplaceWarning")
@pytest.mark.parametrize("case", read_cases()[::EVERY], ids=lambda case: case["name"])
def test_an_operator_gives_what_caffe2_gave(device, case):
    feeds = arrays_of(case["inputs"])
    specs = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    with devplace.Executor(model_of(case), device, inputs=specs, outputs=list(case["outputs"]), **UNCACHED) as executor:
        results = executor.run({name: feeds[name] for name in executor.inputs})
    for (name, wanted), got in zip(arrays_of(case["outputs"]).items(), results.values(), strict=True):
        rtol = case["rtol"] if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=case["atol"], err_msg=name, strict=True)


@pytest.mark.parametrize("case", CASES[::EVERY], ids=lambda case: case.op)
def test_a_gradient_is_that_of_float64_on_the_cpu(device, case):
    def on_device(proto):
        program = Program.of(ir.from_proto(proto), device, threads=1)
        return lambda feeds: program.run({name: feeds[name] for name in program.inputs})

    expected = Problem(case, np.float64).gradients(in_any_runtime)
    for name, gradient in Problem(case, np.float32).gradients(on_device).items():
        np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=2e-5, err_msg=name)
