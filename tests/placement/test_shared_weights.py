"""A weight that operators on two devices read has a copy, and is still one weight."""

import numpy as np
import pytest

from devplace import Editor, Executor, Op, place
from devplace.errors import NetError
from tests.support.small_models import model_of

X = np.float32([[1, -2], [3, 4]])
NEW = np.float32([[2, 1], [0, -1]])
LAYERS = (Op.make("MatMul", ["x", "w"], "h"), Op.make("MatMul", ["h", "w"], "y"))
PLACED = place(model_of(*LAYERS, w=np.eye(2, dtype="f")), "cuda:0", fallback=["y"])


def result(model):
    with Executor(model, "cpu", inputs={"x": ("float32", (2, 2))}, disk_cache=False) as executor:
        return executor.run({"x": X})["y"]


@pytest.mark.parametrize("name", ["w", "w_cpu"])
def test_either_name_sets_both_copies(name):
    editor = Editor(PLACED)
    editor.set_weight(name, NEW)
    for model in (PLACED.with_weights({name: NEW}), editor.model()):
        np.testing.assert_array_equal(result(model), X @ NEW @ NEW)
        assert list(model.weights) == ["w"]


def test_the_copies_cannot_be_given_two_values():
    with pytest.raises(NetError, match="one weight"):
        PLACED.with_weights({"w": NEW, "w_cpu": -NEW})


def test_unsharing_leaves_the_other_devices_copy_alone():
    editor = Editor(PLACED)
    editor.set_weight(editor.unshare("w", editor.find("MatMul")[0]), NEW)
    np.testing.assert_array_equal(result(editor.model()), X @ NEW)
