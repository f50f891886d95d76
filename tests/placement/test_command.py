import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import devplace
from devplace.net import Op
from devplace.placement import draw, explain, place
from tests.support.command_line import devplace_command
from tests.support.placement_nets import model_of

SAMPLES = Path(__file__).parents[2] / "sample_nets"
SVG = "{http://www.w3.org/2000/svg}"


def test_the_report_gives_reasons_and_bytes(tmp_path):
    options = ("--device", "cuda:1", "--fallback", "Softmax", "--input", "data:5x1x8x8", "--output", "logits")
    report = devplace_command("place", SAMPLES / "digits", *options, "-o", tmp_path, "--json").json
    assert report["fallbacks"] == [
        {"type": "Softmax", "name": "prob", "reason": "matches the fallback entry 'Softmax'"}
    ]
    assert [(copy["blob"], copy["from"], copy["to"], copy["bytes"]) for copy in report["copies"]] == [
        ("data", "cpu", "cuda:1", 5 * 64 * 4),
        ("logits", "cuda:1", "cpu", 5 * 10 * 4),
    ]
    assert (
        devplace.load(tmp_path).net
        == place(devplace.load(SAMPLES / "digits"), "cuda:1", "Softmax", outputs=["logits"]).net
    )
    text = devplace_command("place", SAMPLES / "digits", *options).out
    assert "1.28 kB" in text
    assert "matches the fallback entry 'Softmax'" in text


def test_a_placed_net_converts_to_the_same_function():
    placed = place(devplace.load(SAMPLES / "digits"), "cuda:0", ["Relu"])
    with devplace.Executor(placed, device="cpu") as executor:
        actual = executor.run(dict(np.load(SAMPLES / "digits" / "inputs.npz")))
    np.testing.assert_allclose(actual["prob"], np.load(SAMPLES / "digits" / "expected.npz")["prob"], atol=1e-5)


def test_what_ideep_needs_is_no_news_to_the_converter(tmp_path):
    converted = devplace_command("convert", SAMPLES / "digits", "--device", "ideep", "-o", tmp_path / "net.onnx")
    assert "warning" not in converted.err


def test_a_net_that_cannot_be_converted_is_placed_all_the_same(tmp_path):
    model_of(Op.make("MyOp", "x", "a"), Op.make("Relu", "a", "y")).save(tmp_path)
    report = devplace_command("place", tmp_path, "--device", "cuda", "--minimize-copies", "--json").json
    assert report["operators"] == {"cpu": 2}


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--device", "cdua"], 2, "Did you mean 'cuda'"),
        (["--device", "webgpu"], 1, "convert --device webgpu"),
        (["--device", "cuda", "--draw", "picture.png"], 2, "picture.svg"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, options, status, message):
    assert message in devplace_command("place", SAMPLES / "digits", "-o", tmp_path / "out", *options, status=status).err
    assert not any(tmp_path.iterdir())


def test_the_input_is_never_overwritten(tmp_path):
    folder = shutil.copytree(SAMPLES / "digits", tmp_path / "net")
    assert "one of the inputs" in devplace_command("place", folder, "--device", "cuda", "-o", folder, status=2).err


def test_the_picture_shows_every_operator_in_its_devices_colour(tmp_path):
    devplace_command("place", SAMPLES / "detector", "--device", "cuda", "--draw", tmp_path / "net.svg")
    fills = {}
    for box in ElementTree.parse(tmp_path / "net.svg").iterfind(f"{SVG}g[{SVG}title]"):
        fills.setdefault(box.find(f"{SVG}rect").get("fill"), []).append(box.findall(f"{SVG}text")[1].text)
    assert ["GenerateProposals", "BBoxTransform", "BoxWithNMSLimit"] in fills.values()
    assert [len(kinds) for kinds in fills.values() if kinds[0].startswith("copy to")] == [6]


def test_a_long_net_keeps_its_text_size_and_names_stay_text():
    name = '<script>alert("&")</script>\x1b\x00'
    ops = [replace(Op.make("Relu", f"b{index}", f"b{index + 1}"), name=name) for index in range(600)]
    picture = ElementTree.fromstring(draw(explain(place(model_of(*ops), "cuda"))))
    assert {element.tag.removeprefix(SVG) for element in picture.iter()} == {
        "svg",
        "g",
        "rect",
        "text",
        "title",
        "path",
    }
    assert 1 < int(picture.get("width")) / int(picture.get("height")) < 2
    corners = [(box.get("x"), box.get("y")) for box in picture.iterfind(f"{SVG}g/{SVG}rect")]
    assert len(set(corners)) == len(corners) == 604
