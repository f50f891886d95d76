"""Dynamic sizes through the arithmetic that exporters write, held to the shapes that ONNX Runtime gives."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import pytest

from devplace.autodiff import differentiate
from devplace.graph import Builder
from tests.support.gradients import in_onnx_runtime

PRELUDE = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "vendor": 1]>
    main (float[B, S, 6] x) => (float[] y)
    <int64[1] c0 = {0}, int64[1] c1 = {1}, int64[1] c2 = {2}, int64[1] c3 = {3}, int64[1] c6 = {6},
     int64[1] rest = {-1}, int64[1] end = {9223372036854775807}, int64 zero = {0}, int64 one = {1},
     float[1, 4, 1] table = {1, 2, 3, 4}, float[2, 6] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}> {
        shape = Shape (x)  b = Gather (shape, c0)  s = Slice (shape, c1, c2)
"""
CASES = [
    ("t = Concat <axis = 0> (rest, c6)  y = Reshape (x, t)", ["B*S", "6"]),
    ("r = Flatten <axis = 2> (x)  t = Concat <axis = 0> (b, rest, c2, c3)  y = Reshape (r, t)", ["B", "S", "2", "3"]),
    ("n = Mul (b, s)  m = Div (n, b)  k = Squeeze (m)  r = Range (zero, k, one)  y = Cast <to = 1> (r)", ["S"]),
    ("p = Slice (table, c0, s, c1)  y = Add (x, p)", ["B", "S", "6"]),
    ("j = Concat <axis = 1> (x, x)  y = Slice (j, s, end, c1)", ["B", "S", "6"]),
    ("j = Concat <axis = 1> (x, x)  p, y = Split <axis = 1, num_outputs = 2> (j)", ["B", "S", "6"]),
    ("t = Concat <axis = 0> (c1, c2, c1)  y = Tile (x, t)", ["B", "2*S", "6"]),
    ("t = Concat <axis = 0> (c0, c1)  p = Pad (x, t, , c1)  y = Slice (p, c1, end, c1)", ["B", "S", "6"]),
    ("y = AveragePool <kernel_shape = [3], pads = [1, 1]> (x)", ["B", "S", "6"]),
    (
        """t = Concat <axis = 0> (b, rest, s)  ones = Constant <value_ints = [1, 1, 1]> ()  keep = Equal (t, rest)
        u = Where (keep, ones, t)  y = Expand (table, u)""",
        ["B", "4", "S"],
    ),
    ("g = com.microsoft.FastGelu (x)  y = Neg (g)", ["B", "S", "6"]),
    (
        """n = Squeeze (s)  first = Gather <axis = 1> (x, zero)
        last, y = Loop (n, "", first) <body = b (int64 i, bool go, h) => (on, h2, out) {
            on = Identity (go)  row = Gather <axis = 1> (x, i)  h2 = Add (h, row)  out = Neg (h2)
        }>""",
        ["S", "B", "6"],
    ),
]


def model(nodes):
    return ir.from_onnx_text(f"{PRELUDE}{nodes} }}")


def spelt(g, size):
    terms = g.symbols.polynomial(size).items()
    return "+".join("*".join([str(factor)] * (factor != 1 or not term) + list(term)) for term, factor in terms)


@pytest.mark.parametrize(("nodes", "expected"), CASES)
def test_sizes_are_followed(nodes, expected):
    run = in_onnx_runtime(ir.to_proto(model(nodes)))
    g = Builder.from_model(model(nodes))
    assert [spelt(g, size) for size in g["y"].shape] == expected
    for batch, length in itertools.product((1, 2), (1, 3)):
        sizes = {"B": batch, "S": length}
        wanted = [math.prod(sizes.get(factor) or int(factor) for factor in size.split("*")) for size in expected]
        assert list(run({"x": np.zeros((batch, length, 6), np.float32)})["y"].shape) == wanted


def test_sizes_that_may_differ_have_different_symbols():
    g = Builder.from_model(
        model("""late = Slice (x, c1, end, c1)  early = Slice (x, c0, rest, c1)  head = Slice (x, c0, c2, c1)
            n = Sub (s, c1)  t = Concat <axis = 0> (b, n, rest)  y = Reshape (x, t)""")
    )
    late, early, head, reshaped = (g[name].shape[1] for name in ("late", "early", "head", "y"))
    assert late == early
    assert len({"S", late, head, reshaped}) == 4


def test_a_gradient_checks_for_no_broadcast_and_keeps_no_activation_for_its_shape():
    nodes = """t = Concat <axis = 0> (rest, c6)  rows = Reshape (x, t)  h = Tanh (rows)
        u = Concat <axis = 0> (b, rest, c6)  back = Reshape (h, u)  y = Add (back, x)"""
    graph = differentiate(model(nodes), "y", {"x": "dx"}).graph
    assert "NonZero" not in {node.op_type for node in graph}
    assert {node.inputs[0].name for node in graph if node.op_type == "Shape"} == {"x"}


def test_the_readers_of_an_unknown_operator_tell_its_type():
    nodes = "h = vendor.Layer (x)  r = Relu (h)  y = Gemm <transB = 1> (r, w)"
    assert Builder.from_model(model(nodes))["y"].spec == (np.float32, (None, 2))
    assert differentiate(model(nodes), "y", {"w": "dw"}).graph.outputs[-1].shape == [2, 6]
