"""Gradients through branches, loops and sequences, against finite differences."""

import numpy as np
import onnx
import pytest

from devplace.autodiff import vjp
from devplace.errors import GraphError
from tests.support.gradients import assert_slopes, in_onnx_runtime

RANDOM = np.random.default_rng(0)
FEEDS = {
    name: RANDOM.standard_normal(shape, np.float32) * 0.6
    for name, shape in {"x": (4, 2, 3), "h": (2, 3), "w": (3, 3)}.items()
}
CONSTANTS = """zero = Constant <value_int = 0> ()  one = Constant <value_int = 1> ()  two = Constant <value_int = 2> ()
    axis0 = Constant <value_ints = [0]> ()  steps = Shape <end = 1> (x)  turns = Squeeze (steps)"""

GRAPHS = {
    "a branch that reads other values than its sibling": """
        more = Greater (n, one)
        a, b = If (more) <
            then_branch = t () => (p, q) { m = MatMul (h, w)  p = Tanh (m)  q = Identity (h) },
            else_branch = e () => (r, s) { r = ReduceSum <keepdims = 0> (x, axis0)  s = Mul (r, r) }
        >
        y = Mul (a, b)""",
    "branches whose results differ in shape": """
        more = Greater (n, one)
        a = If (more) <then_branch = t () => (p) { p = MatMul (h, w) }, else_branch = e () => (r) { r = Sin (w) }>
        y = Mul (a, a)""",
    "branches whose results differ in rank": """
        more = Greater (n, one)
        y = If (more) <then_branch = t () => (p) { p = MatMul (x, w) }, else_branch = e () => (r) { r = Sin (h) }>""",
    "a recurrence over the first rows, with a weight used twice": """
        last, all = Loop (n, "", h) <body = b (int64 i, bool go, s) => (on, s2, out) {
            on = Identity (go)  row = Gather (x, i)  m = MatMul (s, w)  a = Gemm <transB = 1, alpha = 0.5> (m, w, row)
            s2 = Tanh (a)  out = Mul (s2, h)
        }>
        total = ReduceSum <keepdims = 0> (all)
        y = Mul (last, total)""",
    "a while loop that reads a table and a slice": """
        start = Less (zero, n)
        y = Loop ("", start, h) <body = b (int64 i, bool go, s) => (on, s2) {
            next = Add (i, one)  on = Less (next, n)  at = Mod (i, two)  looked = Gather <axis = 1> (w, at)
            from = Unsqueeze (i, axis0)  to = Unsqueeze (next, axis0)  cut = Slice (x, from, to, axis0)
            row = ReduceSum <keepdims = 0> (cut, axis0)  a = Mul (s, looked)  b = Add (a, row)  s2 = Sin (b)
        }>""",
    "a state that grows": """
        y = Loop (n, "", h) <body = b (int64 i, bool go, s) => (on, s2) {
            on = Identity (go)  m = MatMul (s, w)  t = Tanh (m)  row = Gather (x, i)  s2 = Concat <axis = 0> (t, row)
        }>""",
    "states that swap, of which one starts as a constant": """
        fixed = Constant <value = float[3] {1, 2, 3}> ()
        y, other = Loop (n, "", fixed, h) <body = b (int64 i, bool go, s, t) => (on, s2, t2) {
            on = Identity (go)  s2 = Sin (t)  t2 = Mul (s, h)
        }>""",
    "a branch in a loop in a loop": """
        y = Loop (n, "", h) <body = b (int64 i, bool go, s) => (on, s2) {
            on = Identity (go)
            s2 = Loop (i, "", s) <body = c (int64 j, bool go2, t) => (on2, t2) {
                on2 = Identity (go2)  first = Equal (j, zero)
                t2 = If (first) <
                    then_branch = t () => (p) { m = MatMul (t, w)  p = Tanh (m) },
                    else_branch = e () => (r) { row = Gather (x, j)  r = Mul (t, row) }
                >
            }>
        }>""",
    "a scan backwards along another axis": """
        first = Gather <axis = 1> (x, zero)
        last, y = Scan (first, x, h) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (s, a, c) => (s2, out) {
                m = MatMul (s, w)  p = Mul (a, c)  t = Add (m, p)  s2 = Tanh (t)  out = Neg (s2)
            }
        >""",
    "results that a loop appends to a list": """
        list = SequenceConstruct (h)
        last, all = Loop (n, "", h, list) <body = b (int64 i, bool go, s, l) => (on, s2, l2) {
            on = Identity (go)  row = Gather (x, i)  m = Gemm (s, w, row)  s2 = Tanh (m)  l2 = SequenceInsert (l, s2)
        }>
        y = ConcatFromSequence <axis = 1> (all)""",
    "a list of items that differ in length": """
        list = SequenceEmpty <dtype = 1> ()
        all = Loop (turns, "", list) <body = b (int64 i, bool go, l) => (on, l2) {
            on = Identity (go)  to = Unsqueeze (i, axis0)  cut = Slice (x, axis0, to, axis0)  m = MatMul (cut, w)
            l2 = SequenceInsert (l, m)
        }>
        y = ConcatFromSequence <axis = 0> (all)""",
    "a list that is edited at places known at run time": """
        rows = SplitToSequence <keepdims = 0> (x)  longer = SequenceInsert (rows, h, n)
        shorter = SequenceErase (longer, one)  item = SequenceAt (shorter, n)
        all = ConcatFromSequence <axis = -1, new_axis = 1> (shorter)  total = ReduceSumSquare <keepdims = 0> (all)
        y = Mul (item, total)""",
    "pieces along another axis": """
        pieces = SplitToSequence <axis = 2> (x, two)  at = Mod (n, two)  y = SequenceAt (pieces, at)""",
    "a list whose course is known": """
        pieces = SplitToSequence <axis = 1> (w, two)  more = SequenceInsert (pieces, w, zero)
        fewer = SequenceErase (more)  y = ConcatFromSequence <axis = 1> (fewer)""",
    "a function of each item": """
        rows = SplitToSequence (x)
        mapped = SequenceMap (rows) <body = b (float[1, ?, 3] r) => (float[1, ?, 3] m) { m = MatMul (r, w) }>
        y = ConcatFromSequence <axis = 0> (mapped)""",
}


def model(nodes, sizes=("T", "N")):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        main (float[{sizes[0]}, {sizes[1]}, 3] x, float[{sizes[1]}, 3] h, float[3, 3] w, int64 n) => (float[] y) {{
            {CONSTANTS}
            {nodes}
        }}""")


@pytest.mark.parametrize("sizes", [(4, 2), ("T", "N")], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", GRAPHS)
def test_gradient(name, sizes):
    for count in (0, 1, 3):
        assert_slopes(model(GRAPHS[name], sizes), {**FEEDS, "n": np.array(count)}, list(FEEDS))


def test_a_turn_of_the_backward_loop_has_one_product_and_fills_no_whole_sequence():
    nodes = """y = Loop (turns, "", h) <body = b (int64 i, bool go, s) => (on, s2) {
        on = Identity (go)  row = Gather (x, i)  m = Gemm (s, w, row)  s2 = Tanh (m)
    }>"""
    *_, backward = (
        node for node in vjp(model(nodes), output="y", wrt=list(FEEDS)).graph.node if node.op_type == "Loop"
    )
    operators = [node.op_type for node in backward.attribute[0].g.node]
    assert operators.count("Gemm") == 1
    assert not {"Pad", "ScatterElements", "ConstantOfShape", "NonZero"} & set(operators)


def test_numbers_that_a_loop_draws_are_kept():
    nodes = """y = Loop (n, "", h) <body = b (int64 i, bool go, s) => (on, s2) {
        on = Identity (go)  noise = RandomNormalLike (s)  s2 = Mul (s, noise)
    }>"""
    feeds = {**FEEDS, "n": np.array(3), "y_grad": np.ones((2, 3), np.float32)}
    results = in_onnx_runtime(vjp(model(nodes), output="y", wrt=["h"]))(feeds)
    np.testing.assert_allclose(results["h_grad"] * FEEDS["h"], results["y"], rtol=1e-5)


def test_a_weight_that_is_stored_in_a_branch():
    nodes = """more = Greater (n, one)
        y = If (more) <
            then_branch = t () => (p) <float[3] own = {1, 2, 3}> { p = Mul (h, own) },
            else_branch = e () => (r) { r = Neg (h) }
        >"""
    feeds = {**FEEDS, "n": np.array(3), "y_grad": np.ones((2, 3), np.float32)}
    results = in_onnx_runtime(vjp(model(nodes), output="y", wrt=["own"]))(feeds)
    np.testing.assert_allclose(results["own_grad"], FEEDS["h"].sum(0), rtol=1e-6)
    with pytest.raises(GraphError, match="'p' is computed inside a branch or a loop"):
        vjp(model(nodes), output="y", wrt=["p"])
