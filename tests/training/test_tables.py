"""Sparse gradients under the built-in optimizers. The judge is the dense update, which other tests hold to PyTorch."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from devplace import Trainer
from devplace.net.recipes.rows import Occurrences, sum_rows
from devplace.training import TrainStep
from tests.support.command_line import devplace_command
from tests.support.training_runs import assert_close, changed, losses_in, train_on_ranks

ROWS, WIDTH = 1 << 14, 16
# This strategy takes no sparse gradients, and gives what allreduce does.
DENSE = "parameter-server"


def embedding_model(rows=ROWS, *, tied=False):
    """One table is read twice, once with ids that count from its end."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        embedding (int64[N, 3] ids, int64[N] user) => (float[N, 3] logits) {{
            axes = Constant<value_ints = [1]>()
            rows = Gather(table, ids)
            pooled = ReduceSum<keepdims = 0>(rows, axes)
            own = Gather(table, user)
            joined = Add(pooled, own)
            hidden = Tanh(joined)
            {"mean = ReduceMean(table) shifted = Add(hidden, mean)" if tied else "shifted = Identity(hidden)"}
            logits = MatMul(shifted, weight)
        }}""")
    random = np.random.default_rng(0)
    for name, shape in (("table", (rows, WIDTH)), ("weight", (WIDTH, 3))):
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 3, name))
    return model


def samples(count=22):
    random = np.random.default_rng(1)
    ids = random.choice([0, 5, 77, ROWS - 1, ROWS - 2], (count, 3))
    return {"ids": ids, "user": random.integers(-3, 3, count), "label": random.integers(0, 3, count)}


def weights_in(folder):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(folder / "model.onnx").graph.initializer}


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adagrad", "accumulate": 2},
        {"clip_norm": 0.5, "weight_decay": 0.1, "groups": {"table": {"weight_decay": 0, "lr": 0.7}}},
    ],
)
def test_rows_are_updated_as_the_whole_table_would_be_and_checkpoints_serve_both(settings, tmp_path):
    def train(folder, steps, strategy="allreduce"):
        trainer = Trainer(
            embedding_model(), samples(), lr=0.1, batch_size=7, steps=steps, strategy=strategy, **settings
        )
        trainer.fit(tmp_path / folder, resume=True)
        return trainer

    assert train("dense", 6, DENSE).plan()["sparse"] == []
    assert train("mixed", 2).plan()["sparse"] == ["table"]
    for steps, strategy in ((4, DENSE), (6, "allreduce")):
        with pytest.warns(match="`strategy=` was"):
            train("mixed", steps, strategy)

    assert_close(weights_in(tmp_path / "mixed"), weights_in(tmp_path / "dense"))


@pytest.mark.parametrize("settings", [{"momentum": 0.9}, {"weight_decay": 0.1}, {"optimizer": "adam"}, {"tied": True}])
def test_a_table_is_dense_where_a_step_changes_rows_that_it_has_not_looked_up(settings):
    model = embedding_model(tied=settings.pop("tied", False))

    assert Trainer(model, samples(), **settings).plan()["sparse"] == []


def test_three_ranks_exchange_their_rows(tmp_path):
    onnx.save(embedding_model(), tmp_path / "net.onnx")
    np.savez(tmp_path / "data.npz", **samples())
    # An epoch ends with one sample, which leaves two ranks with none.
    given = [tmp_path / "net.onnx", "--data", tmp_path / "data.npz", "--optimizer", "adagrad", "--batch-size", 7]
    given += ["--epochs", 2, "--clip-norm", 1]

    train_on_ranks(3, {tmp_path / "ranks": given})

    devplace_command("train", *changed(given, "--strategy", DENSE), "-o", tmp_path / "dense")
    assert_close(weights_in(tmp_path / "ranks"), weights_in(tmp_path / "dense"))
    np.testing.assert_allclose(losses_in(tmp_path / "ranks"), losses_in(tmp_path / "dense"), atol=1e-5)


def test_neither_a_step_nor_a_checkpoint_copies_a_table(tmp_path):
    rows = 1 << 20
    with TrainStep(embedding_model(rows), optimizer="adagrad") as step:
        step(samples())
        tracemalloc.start()
        step(samples())
        step.save(tmp_path)
        saved = step.state.strategy.steps
        step(samples())
        step.restore(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

    assert step.state.step == saved
    assert peak < 0.6 * rows * WIDTH * 4


@pytest.mark.parametrize("count", [0, 1, 200])
def test_repeated_ids_take_their_turns(count):
    random = np.random.default_rng(count)
    ids, values = random.geometric(0.2, count) % 30, random.standard_normal((count, 2))
    table, expected, totals = np.ones((30, 2)), np.ones((30, 2)), np.zeros((30, 2))
    for place, value in zip(ids, values, strict=True):
        expected[place] = np.sin(expected[place] + value)
        totals[place] += value

    Occurrences(ids).update(lambda part, rows: np.sin(rows + part, out=rows), values, [table])
    distinct, sums = sum_rows(ids, values)

    np.testing.assert_allclose(table, expected)
    assert distinct.tolist() == sorted(set(ids))
    np.testing.assert_allclose(sums, totals[distinct])


def test_rows_in_many_blocks_are_all_updated():
    ids, table = np.random.default_rng(0).integers(0, 3000, 5000), np.zeros((3000, 32), np.float32)

    Occurrences(ids).update(lambda part, rows: np.add(rows, part, out=rows), np.ones((5000, 32), np.float32), [table])

    np.testing.assert_array_equal(table.T, np.tile(np.bincount(ids, minlength=3000), (32, 1)))
