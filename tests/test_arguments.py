"""An argument of a wrong type is named at the call."""

import json

import numpy as np
import pytest

import devplace
from devplace import Editor, Executor, Trainer, editing, placement
from devplace.errors import UsageError
from tests.support.small_models import SAMPLE_NETS

PATH = SAMPLE_NETS / "digits"
DATA = PATH / "train.npz"
MODEL = devplace.load(PATH)
IMAGES = {"data": np.zeros((2, 1, 8, 8), np.float32)}


@pytest.mark.parametrize(
    "call",
    [
        Editor,
        devplace.to_onnx,
        lambda model: devplace.place(model, "cuda:0"),
        placement.explain,
        placement.misplaced,
        editing.strip_training,
        editing.take_replica,
        editing.fold_batch_norm,
        lambda model: editing.new_head(model, 3),
        lambda model: editing.freeze(model, "pool2"),
        lambda model: editing.diff(MODEL, model),
        lambda model: editing.join({"a": model}),
    ],
)
def test_a_path_in_place_of_a_model_points_to_load(call):
    with pytest.raises(UsageError, match=r"devplace\.load"):
        call(PATH)


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("path", lambda: devplace.load(MODEL)),
        ("path", lambda: devplace.load(7)),
        ("init", lambda: devplace.load(PATH, IMAGES)),
        ("folder", lambda: MODEL.save(None)),
        ("inputs", lambda: devplace.to_onnx(MODEL, ["data"])),
        ("outputs", lambda: devplace.to_onnx(MODEL, outputs=[0])),
        ("rules", lambda: devplace.to_onnx(MODEL, rules=[{}])),
        ("fallback", lambda: devplace.place(MODEL, "cuda:0", [1])),
        ("inputs", lambda: devplace.place(MODEL, "cuda:0", inputs=["data"])),
        ("specs", lambda: devplace.place(MODEL, "cuda:0", specs={})),
        ("the input 'data'", lambda: Executor(MODEL, inputs=IMAGES)),
        ("outputs", lambda: Executor(MODEL, outputs=0)),
        ("threads", lambda: Executor(MODEL, threads="2")),
        ("disk_cache", lambda: Executor(MODEL, disk_cache="folder")),
        ("max_batch", lambda: Executor(MODEL, max_batch=None)),
        ("out", lambda: Executor(MODEL).run(IMAGES, out=np.zeros((2, 10), np.float32))),
        ("the function", lambda: devplace.batched(32)),
        ("lr", lambda: Trainer(MODEL, DATA, lr="0.1")),
        ("batch_size", lambda: Trainer(MODEL, DATA, batch_size=None)),
        ("optimizer", lambda: Trainer(MODEL, DATA, optimizer=object)),
        ("betas", lambda: Trainer(MODEL, DATA, betas=0.9)),
        ("generator", lambda: Trainer(MODEL, DATA, generator=3)),
        ("a dataset", lambda: Trainer(MODEL, IMAGES["data"]).plan()),
        ("ranks", lambda: Trainer(MODEL, DATA).plan("2")),
        ("progress", lambda: Trainer(MODEL, DATA).fit(DATA, progress=True)),
        ("a node", lambda: Editor(MODEL).remove("conv1")),
        ("an operator", lambda: Editor(MODEL).append("Relu")),
    ],
)
def test_the_argument_is_named(named, call):
    with pytest.raises(UsageError, match=f"{named} cannot be .* Give "):
        call()


def test_one_name_is_not_taken_for_its_letters():
    assert "pool2" in devplace.place(MODEL, "cuda:0", outputs="pool2").net.external_outputs
    assert editing.strip_training(MODEL, "pool2").net.external_outputs == ("pool2",)


def test_settings_may_be_numpys_numbers(tmp_path):
    Trainer(MODEL, DATA, steps=np.int64(2), lr=np.float32(0.5)).fit(tmp_path)
    assert json.loads(np.load(tmp_path / "checkpoint.npz")["header"].tobytes())["run"]["lr"] == 0.5
