import json
import os
import subprocess
import sys

import numpy as np
import pytest

from devplace.devices import Backend, Device, DeviceOption, generators
from devplace.devices.generators import Generator, default_generator, manual_seed, manual_seed_all
from devplace.errors import UsageError
from devplace.net import Op
from devplace.net.fills import evaluate_fill


@pytest.fixture(autouse=True)
def fresh_defaults(monkeypatch):
    monkeypatch.setattr(generators, "_defaults", generators._Defaults())


def draw(generator):
    return generator.numpy().integers(2**62, size=3).tolist()


def test_a_generator_is_numpys_stream_for_its_seed():
    generator, reference = Generator(7), np.random.default_rng(7)
    assert draw(generator) + draw(generator) == reference.integers(2**62, size=6).tolist()
    assert generator.initial_seed == 7


def test_derived_streams_depend_on_the_seed_and_the_identity_alone():
    used = Generator(1)
    draw(used)
    assert draw(used.derive("w", np.int64(2))) == draw(Generator(1).derive("w", 2))
    identities = [(), ("w", 2), ("w", "2"), ("w2",), (2, "w")]
    streams = {tuple(draw(Generator(seed).derive(*identity))) for seed in (1, 2) for identity in identities}
    assert len(streams) == 10


def test_the_state_survives_json():
    generator, other = Generator(3), Generator()
    draw(generator)
    other.state = json.loads(json.dumps(generator.state))
    assert (other.initial_seed, draw(other)) == (3, draw(generator))


@pytest.mark.parametrize("state", [{}, None, {"seed": 1, "stream": {"bit_generator": "MT19937"}}])
def test_a_wrong_state_changes_nothing(state):
    generator = Generator(3)
    with pytest.raises(UsageError, match="not a generator's state"):
        generator.state = state
    assert generator.state == Generator(3).state


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1"])
def test_wrong_seeds(seed):
    with pytest.raises(UsageError, match="cannot be a seed"):
        Generator(seed)


def test_each_device_has_one_default():
    assert default_generator("cuda") is default_generator(Device("cuda", 0))
    manual_seed(5, "cuda:1")
    assert [default_generator(name).initial_seed for name in ("cpu", "cuda:0", "cuda:1")] == [0, 0, 5]


def test_seeding_all_reaches_devices_used_before_and_after():
    before = default_generator()
    draw(before)
    manual_seed_all(9)
    assert draw(before) == draw(default_generator("cuda:3")) == draw(Generator(9))


def test_a_fill_draws_from_its_devices_default():
    on_gpu = Op("GaussianFill", (), ("w",), device_option=DeviceOption(1, 2))
    manual_seed(4, "cuda:2")
    assert evaluate_fill(on_gpu) == evaluate_fill(on_gpu, Generator(4))
    assert default_generator().state == Generator().state


def test_a_backend_supplies_its_default(monkeypatch):
    class Vendors(Generator):
        pass

    monkeypatch.setattr(generators, "BACKENDS", {"npu": Backend("npu", "NpuProvider", generator=Vendors)})
    manual_seed_all(6)
    generator = default_generator(Device("npu"))
    assert (type(generator), type(generator.derive("w")), generator.initial_seed) == (Vendors, Vendors, 6)


FORK_WHILE_LOCKED = """
import os, signal, threading, time
from devplace.devices import generators
stream = generators.manual_seed(1).numpy()
stream.random()
held = threading.Event()
def draw_slowly():
    with generators._defaults.lock, stream.bit_generator.lock:
        held.set()
        time.sleep(0.2)
threading.Thread(target=draw_slowly).start()
held.wait()
if os.fork() == 0:
    signal.alarm(60)
    print(generators.default_generator().numpy().random(), flush=True)
    generators.manual_seed_all(2)
    os._exit(0)
raise SystemExit(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_child_goes_on_from_the_parents_state_though_another_thread_was_drawing():
    output = subprocess.check_output([sys.executable, "-c", FORK_WHILE_LOCKED], timeout=90)
    assert float(output) == np.random.default_rng(1).random(2)[1]
