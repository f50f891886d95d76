import math

import numpy as np
import pytest

from devplace.devices import CPU
from devplace.distributed import Communicator
from devplace.errors import UsageError
from devplace.training import Settings
from devplace.training.device.memory import GRADIENT, DeviceMemory
from devplace.training.device.mirror import Mirror
from devplace.training.device.updates import device_update
from devplace.training.job import Job
from devplace.training.optim.groups import Group, Updater
from devplace.training.optim.schedules import schedule
from devplace.training.packing import Packing
from devplace.training.state import TrainState
from tests.support.training_plugins import MaskedDescent, SignDescent

DECAY = 0.1


def sgd(w, g, s, lr, t, momentum=0.0, nesterov=False):
    g = g + DECAY * w
    s["v"] = momentum * s.get("v", 0) + g
    return w - lr * (g + momentum * s["v"] if nesterov else s["v"])


def adam(w, g, s, lr, t, decoupled=False):
    w, g = (w - lr * DECAY * w, g) if decoupled else (w, g + DECAY * w)
    s["m"] = 0.9 * s.get("m", 0) + 0.1 * g
    s["v"] = 0.999 * s.get("v", 0) + 0.001 * g * g
    return w - lr * s["m"] / (1 - 0.9**t) / (np.sqrt(s["v"] / (1 - 0.999**t)) + 1e-3)


def adagrad(w, g, s, lr, t):
    g = g + DECAY * w
    s["h"] = s.get("h", 0) + g * g
    return w - lr * g / (np.sqrt(s["h"]) + 1e-3)


CASES = {
    "sgd": ({"optimizer": "sgd"}, sgd),
    "momentum": ({"momentum": 0.9}, lambda *state: sgd(*state, momentum=0.9)),
    "nesterov": ({"momentum": 0.9, "nesterov": True}, lambda *state: sgd(*state, momentum=0.9, nesterov=True)),
    "adam": ({"optimizer": "adam"}, adam),
    "adamw": ({"optimizer": "adamw"}, lambda *state: adam(*state, decoupled=True)),
    "adagrad": ({"optimizer": "adagrad"}, adagrad),
}


def started(options, weights, rate, mirror=None):
    job = Job("net", None, None, (), None, None, options)
    packings = {"parameters": Packing({"w": weights.shape}, alignment=64), "statistics": Packing({})}
    state, updater = TrainState({}), Updater(job.optimizer, 1.0, rate, {0: Group(1.0, job.settings.weight_decay)})
    state.allocate(job, Communicator(), packings, updater, {}, mirror)
    state.start_from({"w": weights})
    return state.strategy, state


@pytest.mark.parametrize("resident", [False, True], ids=["numpy", "as a graph"])
@pytest.mark.parametrize("name", CASES)
def test_an_optimizer_follows_its_formula(name, resident):
    options, formula = CASES[name]
    random = np.random.default_rng(0)
    expected, state = random.standard_normal(70_001), {}  # More than one block.
    settings = {**options, "weight_decay": DECAY, "epsilon": 1e-3}
    mirror = Mirror(DeviceMemory(CPU, replays=False)) if resident else None
    strategy, trained = started(settings, expected, lambda step: 0.1 / (step + 1), mirror)
    for count in range(1, 5):
        gradient = strategy.gradient[: len(expected)] = random.standard_normal(len(expected))
        if resident:
            mirror.memory.upload(GRADIENT, strategy.gradient)
            strategy.update.record(strategy.steps, strategy.updates)
        strategy.step(0.0)
        expected = formula(expected, gradient, state, 0.1 / count, count)
    np.testing.assert_allclose(trained.weights["w"], expected, atol=2e-5)


def test_an_idle_weights_velocity_never_becomes_denormal():
    strategy, _ = started({"momentum": 0.9}, np.ones(1), lambda step: 0.1)
    for step in range(1100):
        strategy.gradient[0] = step == 0
        strategy.step(0.0)
        assert not 0 < strategy.slots[0][0] < np.finfo(np.float32).tiny
    assert strategy.parameters[0] == pytest.approx(0, abs=1e-5)


def test_only_plain_arithmetic_runs_on_a_device():
    def update(kind):
        updater = Updater(kind(Settings()), 1.0, lambda step: 1.0, {0: Group(1.0, 0.0)})
        return device_update(updater, (), Packing({"w": [64]}), scales=False)

    assert not isinstance(update(SignDescent), str)
    assert "more than element-wise" in update(MaskedDescent)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1] * 8),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"schedule": "step"}, [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]),
        ({"schedule": "step", "decay_at": [7, 1], "decay_factor": 0.5}, [1, *[0.5] * 6, 0.25]),
        ({"schedule": "linear", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [math.cos(math.pi * step / 16) ** 2 for step in range(8)]),
        ({"schedule": "cosine", "warmup_steps": 2}, [0.5, 1, *(math.cos(math.pi * n / 12) ** 2 for n in range(6))]),
    ],
)
def test_schedules(options, expected):
    assert list(map(schedule(Settings(**options), 8), range(8))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "`steps=` must be a whole number from 1"),
        ({"batch_size": 2.5}, "`batch_size=`"),
        ({"steps": 1, "epochs": 1}, "exclude each other"),
        ({"lr": math.nan}, "`lr=`"),
        ({"lr": -1}, "`lr=`"),
        ({"momentum": 1}, "below 1"),
        ({"clip_norm": 0}, "`clip_norm=`"),
        ({"nesterov": True}, "`momentum=` above 0"),
        ({"schedule": "poly"}, "constant, step, cosine, linear"),
        ({"decay_at": [3]}, "`schedule='step'`"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        Settings(**options)
