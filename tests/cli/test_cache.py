import numpy as np
import onnx

from tests.support.command_line import devplace_command
from tests.support.onnx_models import dense, normal


def test_the_cache_is_shown_and_cleared_and_other_files_are_spared(cache_folder, tmp_path):
    onnx.save(dense(normal(7, 5, seed=11)), model := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", x=normal(1, 7))
    devplace_command("run", model, "--data", data, "--no-cache", "--threads", 1)
    assert not cache_folder.exists()
    assert "0 models" in devplace_command("cache").out
    devplace_command("run", model, "--data", data, "--threads", 2)
    (entry,) = devplace_command("cache", "--json").json["entries"]
    assert (entry["model"], entry["device"]) == (str(model), "cpu")
    assert str(model) in devplace_command("cache").out
    (cache_folder / "thesis.txt").touch()
    assert "Removed 1 model " in devplace_command("cache", "clear").out
    assert [path.name for path in cache_folder.iterdir()] == ["thesis.txt"]
