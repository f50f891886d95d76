"""Every rule against finite differences, and in stock ONNX Runtime with fixed and with free sizes."""

import itertools
import math
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper

from devplace.autodiff import GRADIENT_RULES, no_gradient, vjp
from tests.support.gradient_cases import CASES, Fed, Real
from tests.support.gradients import finite_difference, in_any_runtime, in_onnx_runtime, model_of, tuned_vjp

# By test_control_flow.py, test_definitions.py and test_quantization.py.
TESTED_IN_GRAPHS = """If Loop ConcatFromSequence SequenceAt SequenceConstruct SequenceErase SequenceInsert
    SplitToSequence QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulInteger
    Celu LSTM MaxRoiPool ConvInteger com.microsoft.MatMulNBits""".split()


class Problem:
    """A case's model, inputs and output gradient in one precision. The numbers are the same in both."""

    def __init__(self, case, dtype, free=False):
        random = np.random.default_rng(zlib.crc32(repr(case).encode()))
        self.feeds, constants, specs, names = {}, {}, {}, []
        for position, given in enumerate(case.inputs):
            names.append(name := "" if given is None else f"x{position}")
            if isinstance(given, Real | Fed):
                array = self.feeds[name] = _content(given, dtype, random)
                is_free = free and position not in case.fixed
                specs[name] = array.dtype, [f"{name}_{axis}" if is_free else n for axis, n in enumerate(array.shape)]
            elif given is not None:
                constants[name] = _content(given, dtype, random)
        self.wrt = [name for name, given in zip(names, case.inputs, strict=True) if isinstance(given, Real)]
        outputs = [f"unused{index}" if index != case.differentiated else "y" for index in range(case.outputs)]
        self.forward = model_of([helper.make_node(case.op, names, outputs, **case.attributes)], specs, ["y"], constants)
        self.run = in_any_runtime(self.forward)
        y = self.run(self.feeds)["y"]
        if not self.forward.graph.output[0].type.tensor_type.HasField("shape"):
            element = helper.np_dtype_to_tensor_dtype(y.dtype)
            self.forward.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", element, [None] * y.ndim))
        self.feeds["y_grad"] = np.asarray(random.standard_normal(y.shape, np.float32), y.dtype)

    def gradients(self, runtime, by=vjp):
        backward = by(self.forward, output="y", wrt=self.wrt)
        onnx.checker.check_model(backward, full_check=True)
        results = runtime(backward)(self.feeds)
        for name in self.wrt:
            gradient, variable = results[f"{name}_grad"], self.feeds[name]
            assert (gradient.dtype, gradient.shape) == (variable.dtype, variable.shape)
        return {name: results[f"{name}_grad"] for name in self.wrt}

    def projected(self, feeds):
        return np.sum(self.run(feeds)["y"] * feeds["y_grad"], dtype=np.float64)


def _content(given, dtype, random):
    if isinstance(given, Real):
        count = math.prod(given.shape)
        # One value from the middle of each of an even number of equal parts of the range.
        parts = count + count % 2
        shares = (random.permutation(parts)[:count] + random.uniform(0.2, 0.8, count)) / parts
        return np.float32(given.low + shares * (given.high - given.low)).astype(dtype).reshape(given.shape)
    content = given.content if isinstance(given, Fed) else given
    array = np.asarray(content)
    return array.astype(dtype) if array.dtype == np.float64 else array


each_case = pytest.mark.parametrize("case", CASES, ids=[f"{case.op}-{index}" for index, case in enumerate(CASES)])


def test_every_rule_has_a_case():
    assert {op for op in GRADIENT_RULES if GRADIENT_RULES[op] is not no_gradient} == {
        *(case.op for case in CASES),
        *TESTED_IN_GRAPHS,
    }


@each_case
def test_rule_matches_finite_differences(case):
    problem = Problem(case, np.float64)
    random = np.random.default_rng(0)
    for name, gradient in problem.gradients(in_any_runtime).items():
        for direction in random.standard_normal((3, *gradient.shape)):
            slope = finite_difference(problem.projected, problem.feeds, name, direction, 1e-6)
            assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), name


@each_case
def test_stock_onnx_runtime_agrees_in_float32_with_fixed_and_free_sizes(case):
    expected = Problem(case, np.float64).gradients(in_any_runtime)
    for free, by in itertools.product((False, True), (vjp, tuned_vjp)):
        for name, gradient in Problem(case, np.float32, free).gradients(in_onnx_runtime, by).items():
            np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=2e-5, err_msg=f"{name} {free=} {by}")
