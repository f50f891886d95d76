import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from devplace import Op
from devplace.converting import convert_tree
from devplace.errors import FileError
from tests.support.command_line import devplace_command
from tests.support.small_models import SAMPLE_NETS, model_of
from tests.support.stock_onnxruntime import run_stock


def layer(**weights):
    return model_of(Op.make("FC", ["x", "w", "b"], "y"), **{"w": (2, 3), "b": (2,), **weights})


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "nets"
    layer().save(root / "team" / "good")
    model_of(Op.make("Oddity", "x", "h"), Op.make("Python", "h", "y")).save(root / "odd")
    model_of(Op.make("Oddity", "x", "y")).save(root / "team" / "odd")
    (root / "broken").mkdir()
    (root / "broken" / "predict_net.pb").write_bytes(b"\xff\xff")
    return root


def statuses(outcomes):
    return {outcome.net: outcome.status for outcome in outcomes}


def test_a_tree_goes_on_after_failures_and_reports_what_blocks_it(tree, tmp_path):
    out = devplace_command("convert", tree, "-o", tmp_path / "out", "--jobs", 2, status=1).out
    assert "Operators that block nets: Oddity (2), Python (1)" in out
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["totals"] == {"converted": 1, "up to date": 0, "failed": 3}
    assert report["blocking_operators"] == {"Oddity": ["odd", "team/odd"], "Python": ["odd"]}
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.onnx")] == ["out/team/good.onnx"]


def test_only_what_has_changed_is_converted_again(tree, tmp_path):
    def status(**options):
        return statuses(convert_tree(tree, tmp_path / "out", jobs=1, **options))["team/good"]

    assert [status(), status(), status(force=True)] == ["converted", "up to date", "converted"]
    layer(b=np.float32([5, 6])).save(tree / "team" / "good")
    assert [status(), status(opset=17), status(opset=17)] == ["converted", "converted", "up to date"]
    (tmp_path / "out" / "team" / "good.onnx").write_text("damaged")
    assert status(opset=17) == "converted"


def test_several_pairs_in_one_folder_each_get_their_own_weights(tmp_path):
    (tree := tmp_path / "nets").mkdir()
    for bias, name in enumerate(["a", "b"]):
        layer(b=np.float32([bias, bias])).save(tmp_path / name)
        for file in ("predict_net.pb", "init_net.pb"):
            shutil.copy(tmp_path / name / file, tree / f"{name}_{file}")
    outcomes = convert_tree(tree, tmp_path / "out", jobs=1, inputs={"x": (1, 3), "other": (2,)})
    results = [run_stock(tmp_path / "out" / each.file, {"x": np.zeros((1, 3), np.float32)})["y"] for each in outcomes]
    assert np.ravel(results).tolist() == [0, 0, 1, 1]


def test_a_report_of_version_1_is_read_and_a_file_of_the_users_is_kept(tmp_path):
    (out := tmp_path / "out").mkdir()
    shutil.copy(Path(__file__).with_name("report_version_1.json"), out / "report.json")
    assert statuses(convert_tree(SAMPLE_NETS / "digits", out, verify=True)) == {".": "converted"}
    (out / "report.json").write_text('{"mine": 1}')
    with pytest.raises(FileError, match="would be overwritten"):
        convert_tree(SAMPLE_NETS / "digits", out)
