import shutil
from pathlib import Path

import numpy as np
import pytest

import devplace
from tests.support.command_line import devplace_command
from tests.support.edited_nets import SAMPLE_NETS, lines

DIGITS = SAMPLE_NETS / "digits"
RECORDED = Path(__file__).with_name("recorded")


def test_with_no_edits_it_converts_between_formats(tmp_path):
    devplace_command("edit", RECORDED / "recurrent", "-o", tmp_path / "text", "--text")
    devplace_command("edit", tmp_path / "text", "-o", tmp_path / "binary")
    assert (tmp_path / "text/init_net.pbtxt").read_text().startswith("name:")
    assert devplace.load(tmp_path / "binary") == devplace.load(RECORDED / "recurrent")
    assert devplace_command("diff", tmp_path / "text", tmp_path / "binary", "--exit-code").out == "no differences\n"


def test_edits_combine_and_take_the_names_of_the_given_net(tmp_path):
    edits = ("--strip-training", "--replica", 1, "--new-head", 5, "--freeze", "gpu_1/conv2", "--fold-batch-norm")
    report = devplace_command("edit", RECORDED / "data_parallel", "-o", tmp_path, *edits, "--json").json
    model = devplace.load(tmp_path)
    assert lines(model) == [
        *("Conv data conv1_w conv1_b > bn1", "Relu bn1 > bn1", "Dropout bn1 > drop1"),
        *("Conv drop1 conv2_w conv2_b > conv2", "StopGradient conv2 > conv2"),
        *("FC conv2 logits_w logits_b > logits", "Softmax logits > prob"),
    ]
    assert model.weights["logits_w"].shape == (5, 12)
    assert (report["outputs"], report["removed"]["SpatialBN"], report["operators"]) == (["prob"], 2, 7)


def test_an_output_is_not_folded_away(tmp_path):
    result = devplace_command(
        "edit", DIGITS, "-o", tmp_path, "--fold-batch-norm", "--output", "conv1", "--output", "bn1"
    )
    assert [each.type for each in devplace.load(tmp_path).net.ops] == ["Conv", "SpatialBN"]
    assert "outputs: conv1, bn1" in result.out
    assert "not folded" in result.err


def test_an_input_cuts_the_net_and_is_declared(tmp_path):
    devplace_command("edit", DIGITS, "-o", tmp_path, "--input", "drop3:Bx64")
    model = devplace.load(tmp_path)
    assert lines(model) == ["FC drop3 logits_w logits_b > logits", "Softmax logits > prob"]
    assert model.value_info == {"drop3": (np.dtype("float32"), ("B", 64))}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--output", "porb"], 1, "Did you mean 'prob'"),
        (["--strip-training", "--output", "porb"], 1, "Did you mean 'prob'"),
        (["--replica", 0], 1, "has no replica 0"),
        (["--freeze", "data"], 1, "nothing to freeze"),
        (["--after", "fc3"], 2, "--new-head"),
    ],
)
def test_a_failed_edit_writes_nothing(tmp_path, arguments, status, message):
    assert message in devplace_command("edit", DIGITS, "-o", tmp_path / "out", *arguments, status=status).err
    assert not list(tmp_path.iterdir())


def test_the_input_is_never_overwritten(tmp_path):
    folder = shutil.copytree(DIGITS, tmp_path / "digits")
    assert "one of the inputs" in devplace_command("edit", folder, "-o", folder, "--fold-batch-norm", status=2).err


def test_diff_names_what_an_edit_changed(tmp_path):
    devplace_command("edit", DIGITS, "-o", tmp_path, "--new-head", 3)
    assert devplace_command("diff", DIGITS, tmp_path, "--exit-code", status=1).out.splitlines() == [
        "changed weight 'logits_w': float32[10, 64] -> float32[3, 64]",
        "changed weight 'logits_b': float32[10] -> float32[3]",
    ]
    report = devplace_command(
        "diff", DIGITS, DIGITS, "--other-init", DIGITS / "untrained_init_net.pbtxt", "--json"
    ).json
    assert not report["same"]
    assert {(found["part"], found["change"]) for found in report["differences"]} == {("weight", "changed")}
