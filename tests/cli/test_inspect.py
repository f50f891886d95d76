from dataclasses import replace

import devplace
from devplace import Device, Op
from tests.support.command_line import devplace_command
from tests.support.small_models import SAMPLE_NETS, model_of


def test_a_net_is_described():
    report = devplace_command("inspect", SAMPLE_NETS / "digits", "--input", "data:2x1x8x8", "--json").json
    assert report["outputs"] == [{"name": "prob", "dtype": "float32", "shape": [2, 10]}]
    assert report["operators"][0]["outputs"][0]["shape"] == [2, 16, 8, 8]
    assert report["parameters"] == sum(w.size for w in devplace.load(SAMPLE_NETS / "digits").weights.values())
    assert (report["operator_counts"]["Conv"], report["misplaced"], report["problems"]) == (2, [], [])


def test_faults_are_reported_and_names_stay_text(tmp_path):
    on_gpu = replace(Op.make("Relu", "x", "y\x1b[2J"), device_option=Device.parse("cuda:0").to_option())
    model_of(on_gpu, Op.make("Sqr", "y\x1b[2J", "z"), Op.make("Oddity", "z", "out")).save(tmp_path)
    out = devplace_command("inspect", tmp_path, "--ops").out
    assert all(words in out for words in ("Misplaced blobs", "1 cuda:0", "Oddity (writes 'out'): no rule"))
    assert "\x1b" not in out


def test_the_support_table_can_be_searched():
    assert [row["op_type"] for row in devplace_command("ops", "conv?d", "--json").json] == [
        "Conv1D",
        "Conv2D",
        "Conv3D",
    ]
    assert "Did you mean" in devplace_command("ops", "Sigmiod", status=1).err
