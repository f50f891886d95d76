from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from devplace import DevplaceWarning, place
from devplace.graph.files import from_proto
from devplace.graph.pins import pin_nodes
from devplace.placement import explain
from tests.support.command_line import devplace_command
from tests.support.onnx_models import normal, parse

GRAPH = """(float[N, 8] x) => (float[N, 8] y) {
    [fc] a = MatMul(x, w)
    [tangent] b = Tan(a)
    [size] s = Shape(b)
    [same] c = Reshape(b, s)
    [relu] d = Relu(c)
    [soft] y = Softmax(d)
}"""
MODEL = parse(GRAPH, w=normal(8, 8))


def fallbacks(model):
    return {step.label: step.reason for step in explain(model).fallbacks}


def copies(model, **options):
    return [
        (step.label, str(step.transfer.destination), step.transfer.bytes) for step in explain(model, **options).copies
    ]


def test_fallbacks_and_copies_are_explained_and_only_metadata_changes():
    placed = place(MODEL, "cuda:1", ["Softmax"])
    assert fallbacks(placed) == {"tangent": "no kernel for Tan", "soft": "matches the fallback entry 'Softmax'"}
    assert copies(placed, inputs={"x": (2, 8)}) == [
        ("x", "cuda:1", 64),
        ("a", "cpu", 64),
        ("b", "cuda:1", 64),
        ("d", "cpu", 64),
    ]
    assert list(map(onnx.printer.to_text, placed.graph.node)) == list(map(onnx.printer.to_text, MODEL.graph.node))
    assert not MODEL.graph.node[0].metadata_props


def test_cheap_nodes_between_two_fallbacks_move_to_the_cpu():
    placed = place(MODEL, "cuda:0", ["Softmax"], minimize_copies=True)
    assert list(fallbacks(placed)) == ["tangent", "same", "relu", "soft"]
    assert [name for name, *_ in copies(placed)] == ["x", "a"]


def test_a_choice_is_kept_when_the_model_is_planned_again_but_a_missing_kernel_is_not():
    placed = place(MODEL, "cuda:0", ["relu"])
    assert [node.name for node in pin_nodes(from_proto(placed), "webgpu")] == ["relu"]
    assert fallbacks(place(placed, "cuda:0")) == fallbacks(placed)
    assert list(fallbacks(place(placed, "cuda:0", ["!relu"]))) == ["tangent"]
    assert fallbacks(place(placed, "cpu")) == {}


def test_a_misspelt_entry_is_pointed_out():
    with pytest.warns(DevplaceWarning, match="'Sofmax' matches no operator. Did you mean 'Softmax'"):
        place(MODEL, "cuda:0", ["Sofmax"])


def test_the_command_writes_a_model_that_runs_and_a_picture(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    files = ("-o", tmp_path / "placed.onnx", "--draw", tmp_path / "placed.svg")
    report = devplace_command("place", tmp_path / "model.onnx", "--device", "cuda:0", *files, "--json").json
    assert (report["operators"], len(report["copies"])) == ({"cuda:0": 5, "cpu": 1}, 4)
    assert "no kernel for Tan" in "".join(ElementTree.parse(tmp_path / "placed.svg").getroot().itertext())
    np.savez(tmp_path / "x.npz", x=(x := normal(2, 8, seed=1)))
    options = ("--data", tmp_path / "x.npz", "--device", "cpu", "--no-cache", "-o", tmp_path / "y.npz")
    devplace_command("run", tmp_path / "placed.onnx", *options)
    powers = np.exp(np.maximum(np.tan(x @ normal(8, 8)), 0))
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], powers / powers.sum(1, keepdims=True), atol=1e-4)
