"""What is refused on the CPU is refused on a second device too, whose Gather checks nothing."""

import numpy as np
import pytest

from devplace import Executor, Model, Net, Op
from devplace.errors import DataError, RunError
from devplace.training import TrainStep
from tests.support.onnx_models import normal, parse
from tests.support.webgpu import use_webgpu

each_device = pytest.mark.parametrize("device", [lambda: "cpu", use_webgpu], ids=["cpu", "webgpu"])
EMBEDDING = parse("(int64[N, 2] ids) => (float[N, 2, 3] y) { [lookup] y = Gather(table, ids) }", table=normal(5, 3))


@each_device
def test_a_guard_of_an_export_says_what_it_checks(device):
    net = Model(Net((Op.make("PackSegments", ["lengths", "rows"], "packed"),)))
    executor = Executor(net, device(), inputs={"lengths": ("int32", [2]), "rows": ("float32", [3, 2])}, cache=False)
    rows = normal(3, 2)
    np.testing.assert_array_equal(executor.run({"lengths": np.int32([3, 0]), "rows": rows})["packed"][0], rows)
    with pytest.raises(RunError, match="PackSegments"):
        executor.run({"lengths": np.int32([2, 2]), "rows": rows})


@each_device
@pytest.mark.parametrize("wrong", [5, -6])
def test_a_fed_index_out_of_range_fails_alone(device, wrong):
    with Executor(EMBEDDING, device(), max_delay=3600) as executor:
        with pytest.raises(RunError, match=f"Gather 'lookup'.*{wrong}"):
            executor.run({"ids": np.array([[0, wrong]])})
        right, bad = (executor.submit({"ids": np.array([ids])}) for ids in ([4, -5], [wrong, 0]))
    np.testing.assert_array_equal(right.result()["y"], normal(5, 3)[None, [4, 0]])
    assert isinstance(bad.exception(), RunError)


def test_training_checks_the_ids_of_any_embedding_before_they_reach_the_device():
    with (
        TrainStep(EMBEDDING, loss=lambda outputs, batch: (outputs["y"] ** 2).mean(), threads=1) as step,
        pytest.raises(DataError, match="the id 5 of sample 1 is out of range: its table has 5 rows"),
    ):
        step({"ids": np.array([[0, 1], [5, 2]])})
