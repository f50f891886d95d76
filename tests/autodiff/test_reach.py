"""Which weights a gradient reaches."""

import onnx_ir as ir

from devplace.autodiff.reach import reached_from

MODEL = """
    <ir_version: 10, opset_import: ["" : 21]>
    main (float[2] a, float[2] b, float[2] c, float[2] d, float[2] e, float[1] scales, bool flag) => (float[2] y) {
        chosen, unused = If (flag) <
            then_branch = yes () => (float[2] p, float[2] q) { p = Neg (a)  q = Neg (b) },
            else_branch = no () => (float[2] r, float[2] s) { r = Floor (b)  s = Neg (b) }
        >
        turns = Constant <value_int = 3> ()
        last, other, idle = Loop (turns, flag, chosen, c, d) <
            body = turn (int64 i, bool go, float[2] h, float[2] k, float[2] m)
                => (bool on, float[2] h2, float[2] k2, float[2] m2) {
                on = Identity (go)  h2 = Mul (h, k)  k2 = Mul (k, e)  m2 = Mul (m, h)
            }
        >
        y = Resize (last, "", scales)
    }"""


def reached_inputs(**options):
    graph = ir.from_onnx_text(MODEL).graph
    reached = reached_from(graph.outputs, **options)
    return [value.name for value in graph.inputs if value in reached]


def test_only_the_branch_outputs_and_loop_states_that_matter_are_followed():
    assert reached_inputs() == ["a", "c", "e"]


def test_a_caller_can_skip_inputs():
    assert reached_inputs(skip=lambda node, position: node.op_type == "Mul" and position == 1) == ["a"]
