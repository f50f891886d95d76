"""The kernels that update weights and read tables, beside NumPy code that other tests hold to formulas and Caffe2."""

import numpy as np
import pytest

from devplace.errors import RunError
from devplace.graph import Builder
from devplace.kernels import updates
from devplace.net.recipes.rules import sparse_adagrad
from devplace.runtime.ort import Program
from devplace.training import Settings
from devplace.training.optim.fused import fastest_update
from devplace.training.optim.optimizers import OPTIMIZERS, SGD
from devplace.tuning.kernel_nodes import kernel

pytestmark = pytest.mark.usefixtures("with_kernels")


def after_steps(update, optimizer, size, as_given=lambda gradient: gradient):
    random = np.random.default_rng(size)
    weights, state = random.standard_normal(size, np.float32), np.zeros((len(optimizer.state_names), size), np.float32)
    for count in range(1, 4):
        gradient = as_given(random.standard_normal(size, np.float32))
        update(weights, gradient, tuple(state), np.empty(size, np.float32), 0.1, count)
    return np.vstack([weights, state])


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}, {"optimizer": "adam"}, {"optimizer": "adamw"}],
)
def test_dense_updates(options, weight_decay):
    optimizer = OPTIMIZERS[options.get("optimizer", "sgd")](Settings(weight_decay=weight_decay, **options))
    update = fastest_update(optimizer)
    assert update != optimizer.update
    for size in (0, 7, 1 << 14, 20_003):
        expected = after_steps(optimizer.update, optimizer, size)
        np.testing.assert_allclose(after_steps(update, optimizer, size), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("as_given", [lambda g: g.astype(np.float64), lambda g: np.repeat(g, 2)[::2]])
def test_a_gradient_of_another_type_or_layout(as_given):
    optimizer = SGD(Settings(momentum=0.9))
    found = after_steps(fastest_update(optimizer), optimizer, 20_000, as_given)
    np.testing.assert_allclose(found, after_steps(optimizer.update, optimizer, 20_000), atol=1e-6)


def test_a_subclass_keeps_its_own_update():
    optimizer = type("Own", (SGD,), {})(Settings())
    assert fastest_update(optimizer) == optimizer.update


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize(("row", "is_row_wise"), [((), False), ((7,), False), ((7,), True), ((2, 19), True)])
def test_sparse_adagrad_with_repeated_ids(row, is_row_wise, weight_decay, monkeypatch):
    random = np.random.default_rng(0)
    ids, values = random.integers(9, size=40, dtype=np.int32), random.standard_normal((40, *row), np.float32)
    table = random.standard_normal((10, *row), np.float32)
    squares = random.random(10 if is_row_wise else table.shape, np.float32)
    expected = table.copy(), squares.copy()
    assert updates.sparse_adagrad(table, squares, ids, values, -0.1, 1e-5, weight_decay)
    monkeypatch.setenv("DEVPLACE_KERNELS", "off")
    sparse_adagrad(*expected, ids, values, np.float32([-0.1]), weight_decay=weight_decay)
    for found, array in zip((table, squares), expected, strict=True):
        np.testing.assert_allclose(found, array, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("wrong", [-1, 3])
def test_an_id_outside_the_table_changes_nothing(wrong):
    table, squares = np.zeros((2, 3, 4), np.float32)
    assert not updates.sparse_adagrad(table, squares, np.array([0, wrong]), np.ones((2, 4), np.float32), 1, 1e-5, 0)
    assert not table.any()


def looked_up(table, ids):
    g = Builder("lookup")
    operands = g.input("table", np.float32, table.shape), g.input("ids", np.int64, ids.shape)
    g.output("y", kernel("Lookup", operands, [(len(ids), table.shape[1])])[0])
    return Program.of(g.finish()).run({"table": table, "ids": ids})["y"]


@pytest.mark.parametrize(("count", "width"), [(0, 3), (5, 1), (70, 37)])
def test_rows_are_looked_up_from_either_end(count, width):
    random = np.random.default_rng(0)
    table, ids = random.standard_normal((9, width), np.float32), random.integers(-9, 9, count)
    assert np.array_equal(looked_up(table, ids), table[ids])
    for wrong in (9, -10):
        with pytest.raises(RunError, match=f"index {wrong} is out of range: its table has 9 rows"):
            looked_up(table, np.append(ids, wrong))
