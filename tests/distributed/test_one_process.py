"""What needs no second rank: options, plugins, plans, divergence, compression and signals."""

import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from devplace.distributed import STRATEGIES, Communicator, StopSignals, create_strategy
from devplace.distributed.communicator import name_ranks
from devplace.distributed.compression import allreduce_in_half, from_half_bits, to_half_bits
from devplace.errors import PluginError, TrainingError, UsageError
from tests.support.mpi import PYTHON, run_ranks
from tests.support.strategy_scenarios import NAMES
from tests.support.toy_training import Toy

PLUGIN = """
from devplace.distributed import Outcome, Strategy

class Scaled(Strategy):
    def __init__(self, factor: float, loud=False, note: str = ""):
        self.factor, self.loud, self.note = factor, loud, note

    def exchange(self, loss, stop):
        self.communicator.allreduce(self.gradient)
        self.apply(self.gradient * self.factor)
        return Outcome(loss, stop)
"""


def test_the_built_in_strategies():
    assert set(STRATEGIES) >= set(NAMES)
    assert [name for name in NAMES if STRATEGIES[name].in_step] == ["allreduce", "parameter-server"]


def test_a_strategy_from_a_module_takes_typed_options(tmp_path, monkeypatch):
    (tmp_path / "scaled_strategy.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    strategy = create_strategy("scaled_strategy:Scaled", {"factor": "2", "loud": "Yes", "note": "7"})
    assert repr((strategy.factor, strategy.loud, strategy.note)) == "(2.0, True, '7')"
    with pytest.raises(UsageError, match="needs the option 'factor'"):
        create_strategy("scaled_strategy:Scaled")


def test_a_strategy_from_an_entry_point_trains_on_two_ranks(tmp_path):
    (tmp_path / "scaled_strategy.py").write_text(PLUGIN)
    (record := tmp_path / "scaled-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: scaled\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[devplace.strategies]\nscaled = scaled_strategy:Scaled\n")
    program = (
        "from tests.support.strategy_scenarios import *; toy = Toy();"
        "state = toy.train(toy.start(connect(), 'scaled', {'factor': '1'}), 4)[1];"
        "np.testing.assert_allclose(state['parameters'], toy.expected(4)[0], atol=5e-6)"
    )
    run_ranks(2, *PYTHON, "-c", program, environment={"PYTHONPATH": str(tmp_path)})


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("alreduce", {}, PluginError, "Did you mean 'allreduce'"),
        ("json:JSONDecoder", {}, PluginError, "not a strategy"),
        ("devplace.distributed:Strategy", {}, PluginError, "incomplete"),
        ("allreduce", {"compresion": "fp16"}, UsageError, "Did you mean 'compression'"),
        ("allreduce", {"compression": "fp8"}, UsageError, "Choose none or fp16"),
        ("neighbors", {"k": "2"}, UsageError, "It takes: none"),
        ("local-sgd", {"k": "2.5"}, UsageError, "type int"),
        ("local-sgd", {"k": "0"}, UsageError, "1 or more"),
        ("batched-server", {"staleness": "-1"}, UsageError, "0 or more"),
        ("batched-server", {"k": "2"}, UsageError, "k=2 of 1 ranks"),
    ],
)
def test_wrong_names_and_options(name, options, error, message):
    with pytest.raises(error, match=message):
        Toy().start(Communicator(), name, options)


def test_only_allreduce_leaves_parameters_on_a_device():
    with pytest.raises(TrainingError, match="on the host"):
        Toy().start(Communicator(), "neighbors", resident=True)


def test_the_state_of_another_model_is_refused():
    with pytest.raises(TrainingError, match=r"shape \(5,\), not \(1000,\)"):
        Toy().start(Communicator(), "allreduce", state={"parameters": np.zeros(5)})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize(("loss", "gradient", "message"), [(np.nan, 0, "loss is nan"), (1, np.inf, "gradient is not")])
def test_what_is_not_finite_stops_the_run(name, clip_norm, loss, gradient, message):
    strategy = Toy().start(Communicator(), name, clip_norm=clip_norm)
    strategy.gradient[-1] = gradient
    with pytest.raises(TrainingError, match=f"{message}.* at step 1"):
        strategy.step(loss)
    assert_array_equal(strategy.parameters, Toy().initial)


@pytest.mark.parametrize(
    ("name", "options", "hosts", "buckets", "sent"),
    [
        ("allreduce", {}, [4], (854_272, *[2**20] * 3), 0),
        ("allreduce", {}, [2, 2], (1_902_848, 2_097_152), 2_000_000),
        ("allreduce", {"compression": "fp16"}, [2, 3], (951_424, 1_048_576), 1_000_000),
        ("parameter-server", {}, [4], (*[2**20] * 3, 854_272), 8_000_000),
        ("neighbors", {}, [2], (*[2**20] * 3, 854_272), 4_000_000),
        ("local-sgd", {"k": 10}, [4], (*[2**20] * 3, 854_272), 600_000),
        ("batched-server", {}, [4], (*[2**20] * 3, 854_272), 12_000_000),
    ],
)
def test_plans_for_a_million_parameters(name, options, hosts, buckets, sent):
    assert create_strategy(name, options).plan(1_000_000, hosts)[1:] == (buckets, sent)


@pytest.mark.parametrize("magnitude", [0, 1e-42, 1e-12, 1, 1e9, 1e38])
def test_compression_neither_overflows_nor_flushes_to_zero(magnitude):
    values = (np.linspace(-1, 1, 101) * magnitude).astype(np.float32)
    summed = values.copy()
    allreduce_in_half(Communicator(), summed, exact=3)
    assert_array_equal(summed[:3], values[:3])
    assert_allclose(summed, values, rtol=2**-10, atol=2e-45)


def test_half_conversions_agree_with_numpy():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    assert_array_equal(from_half_bits(halves.view(np.int16)), halves)
    values = halves * np.float32(0.9993)
    mine, numpys = to_half_bits(values.copy()).astype(np.uint16).view(np.float16), values.astype(np.float16)
    # Ties may go either way.
    assert_allclose(np.abs(mine - values), np.abs(numpys - values), rtol=0, atol=2.0**-37)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_compression_does_not_hide_what_is_not_finite(poison):
    values = np.array([1, poison, 2], np.float32)
    allreduce_in_half(Communicator(), values)
    assert not np.isfinite(values[1])


def test_ranks_are_named_in_runs():
    assert [name_ranks(ranks) for ranks in ([3], [1, 2], [7, 0, 4, 5, 6])] == ["rank 3", "ranks 1, 2", "ranks 0, 4-7"]


def test_the_first_ctrl_c_asks_and_the_second_interrupts():
    earlier = signal.getsignal(signal.SIGINT)
    with StopSignals() as signals:
        os.kill(os.getpid(), signal.SIGINT)
        assert signals.received == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) == earlier
