import onnx_ir as ir
import pytest

from devplace.graph import metadata
from devplace.graph.pins import is_pinned, pin_nodes
from tests.support.onnx_models import parse

CHAIN = """(float[4] x) => (float[4] y) <float[4] a, float[4] b> {
    [first] a = Relu(x)
    [second] b = Neg(a)
    [third] y = Abs(b)
}"""
BRANCHES = """(float[4] x, bool c) => (float[4] y) {
    [choice] y = If<then_branch=t() => (float[4] p) { [negate] p = Neg(x) },
                    else_branch=e() => (float[4] q) { [tangent] q = Tan(x) }>(c)
}"""


def model_of(graph, opset=21):
    return ir.from_proto(parse(graph, opset))


def pinned(model, *arguments):
    reasons = pin_nodes(model, *arguments)
    assert set(reasons) == set(filter(is_pinned, model.graph.all_nodes()))
    return {node.name: reason for node, reason in reasons.items()}


@pytest.mark.parametrize("entry", ["Neg", "second", "s*d", "Negative", "blob_b", "cuda=Neg"])
def test_an_entry_matches_the_node_or_its_source(entry):
    model = model_of(CHAIN)
    model.graph[1].metadata_props.update({metadata.SOURCE_TYPE: "Negative", metadata.SOURCE_OUTPUT: "blob_b"})
    assert list(pinned(model, "cuda:1", [entry])) == ["second"]
    assert [node.metadata_props[metadata.DEVICE] for node in model.graph] == ["cuda:1", "cpu", "cuda:1"]


def test_the_default_list_applies_to_source_operators_until_it_is_lifted():
    model = model_of(CHAIN)
    model.graph[0].metadata_props[metadata.SOURCE_TYPE] = "BoxWithNMSLimit"
    assert pinned(model, "cuda") == {"first": "on the default fallback list"}
    assert pinned(model, "cuda", ["!BoxWithNMSLimit"]) == {}


def test_pins_that_the_model_holds_are_kept_on_another_device():
    model = model_of(CHAIN)
    pin_nodes(model, "cuda", ["Abs"])
    assert pinned(model, "webgpu") == {"third": "pinned in the model"}


def test_planning_for_the_cpu_leaves_no_pin_behind():
    model = model_of(CHAIN)
    pin_nodes(model, "cuda", ["Abs"])
    assert pinned(model, "cpu", ["Neg"]) == {}
    assert pinned(model, "cuda") == {}


def test_the_kernel_table_counts_versions_and_types():
    pool = "(float[1,1,4] x) => (float[1,1,3] y) { [pool] y = MaxPool<kernel_shape=[2]>(x) }"
    assert pinned(model_of(pool, 21), "cuda") == {}
    assert pinned(model_of(pool, 22), "cuda") == {"pool": "no kernel for version 22 of MaxPool"}
    pad = "(int32[1] x, int64[2] pads) => (int32[?] y) { [pad] y = Pad(x, pads) }"
    assert pinned(model_of(pad), "cuda") == {"pad": "no kernel for Pad on int32"}


def test_subgraphs_are_planned_and_follow_a_pinned_owner():
    assert pinned(model_of(BRANCHES), "cuda") == {"tangent": "no kernel for Tan"}
    assert set(pinned(model_of(BRANCHES), "cuda", ["If"])) == {"choice", "negate", "tangent"}
