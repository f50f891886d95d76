"""Runs every scenario of the strategy tests in one job, which saves starting MPI for each. Rank 0 saves the results."""

import hashlib
import pickle
import sys
import time
from pathlib import Path

import numpy as np

from devplace.distributed import Part, connect
from tests.support.toy_training import Toy, sgd

STEPS = 6
NAMES = ("allreduce", "parameter-server", "neighbors", "local-sgd", "batched-server")
LARGE = 600_003
# Name: the toy's size and batch, the strategy and its options, and the optimizer's.
SYNCHRONOUS = {
    "allreduce": ((1000, 7), "allreduce", {}, {}),
    "tiny model": ((3, 7), "allreduce", {}, {}),
    "idle ranks": ((1000, 2), "allreduce", {}, {}),
    "many buckets": ((LARGE, 3), "allreduce", {}, {}),
    "clipped": ((LARGE, 3), "allreduce", {}, {"clip_norm": 500.0}),
    "server": ((300_000, 5), "parameter-server", {}, {}),
    "server, clipped": ((1000, 2), "parameter-server", {}, {"clip_norm": 5.0}),
    "local-sgd, k=1": ((1000, 7), "local-sgd", {"k": 1}, {}),
    "batched, never stale": ((1000, 7), "batched-server", {"k": 1, "staleness": 0}, {}),
}


def synchronous(world):
    results = {}
    for label, (shape, name, options, optimizer) in SYNCHRONOUS.items():
        toy = Toy(*shape)
        strategy = toy.start(world, name, options, **optimizer)
        losses, state = toy.train(strategy, STEPS)
        results[label] = losses, state, world.allgather([hashlib.sha1(strategy.parameters).hexdigest(), losses])
    return results


def resident(world):
    toy = Toy(LARGE, 3)
    on_device, velocity = toy.initial.copy(), np.zeros(toy.size, np.float32)

    def update(part, step, updates):
        sgd(Part(part.where, on_device, part.gradient, (velocity,)), step, updates)

    strategy = toy.start(world, "allreduce", update=update, resident=True, clip_norm=500.0)
    for _ in range(STEPS):
        toy.step(strategy, parameters=on_device)
    return on_device, strategy.parameters.copy(), world.allgather(hashlib.sha1(on_device).hexdigest())


def overlapped(world):
    """Only some ranks announce gradients early, and what is not yet announced is poison."""
    toy = Toy(LARGE, 3)
    strategy = toy.start(world, "allreduce")
    for step in range(STEPS):
        loss, gradient, _ = toy.part(strategy.parameters, step, world.rank, world.size)
        strategy.gradient[:] = np.nan
        for start, end in ((500_000, LARGE), (200_000, 500_000), (0, 200_000)):
            strategy.gradient[start:end] = gradient[start:end]
            if (world.rank + step) % 3:
                strategy.ready(start)
            time.sleep(0.002)
        strategy.step(loss)
    return strategy.overlaps, strategy.parameters.copy()


def compressed(world):
    toy = Toy(LARGE, 3)
    return toy.train(toy.start(world, "allreduce", {"compression": "fp16"}), STEPS)


def replicas(world):
    results = {}
    for name, options in (("neighbors", {}), ("local-sgd", {"k": "4"})):
        toy = Toy()
        strategy = toy.start(world, name, options)
        toy.train(strategy, STEPS)
        with strategy.consensus():
            consensus, spread = strategy.parameters.copy(), strategy.spread()
            inside = toy.train(strategy, STEPS)[1]
        results[name] = consensus, spread, inside, toy.train(strategy, STEPS)[1]
    return results


def resumed(world):
    """For each strategy: an unbroken run, the state half way, and a run resumed from that."""
    results = {}
    for name in NAMES[:4]:
        toy = Toy()
        unbroken = toy.train(toy.start(world, name), STEPS)[1]
        half_way = toy.train(toy.start(world, name), STEPS // 2)[1]
        results[name] = unbroken, half_way, toy.train(toy.start(world, name, state=half_way), STEPS)[1]
    return results


def resumed_from_one_rank(world):
    toy = Toy()
    half_way = toy.train(toy.start(world.split(world.rank), "neighbors"), STEPS // 2)[1]
    return {name: toy.train(toy.start(world, name, state=half_way), STEPS)[1] for name in NAMES}


def stopped(world):
    """The last rank asks to stop once, in step 3. Gives the step at which each rank does, and then goes on."""
    results = {}
    for name in NAMES:
        toy = Toy()
        strategy = toy.start(world, name)
        while not toy.step(strategy, world.rank == world.size - 1 and strategy.steps == 2).stop:
            if strategy.steps % 3 == 0:
                strategy.state()
        with strategy.consensus():
            steps = world.allgather(strategy.steps)
        stops_again = any([toy.step(strategy).stop for _ in range(8)])  # noqa: C419
        with strategy.consensus():
            results[name] = steps, any(world.allgather(stops_again))
    return results


def asynchronous(world):
    """The last rank is slow. Each update adds 1 to the first parameter, which so tells a gradient's age."""
    toy = Toy()

    def update(part, step, updates):
        clock = part.parameters[0]
        sgd(part, step, updates)
        part.parameters[0] = clock + 1

    toy.initial[0] = 0
    strategy = toy.start(world, "batched-server", {"k": "1", "staleness": "2"}, update=update)
    missed = []
    for step in range(60):
        began = float(strategy.parameters[0])
        loss, strategy.gradient[:], share = toy.part(strategy.parameters, step, world.rank, world.size)
        time.sleep(0.003 * (world.rank == world.size - 1))
        strategy.step(loss, share=share)
        missed.append(float(strategy.parameters[0]) - began - 1)
    with strategy.consensus():
        return max(world.allgather(max(missed))), strategy.updates, strategy.parameters.copy()


def exchanges(world):
    """The communicator's own methods."""
    count = 300_001
    mine = np.arange(count, dtype=np.float64) + world.rank
    summed, shifted, scattered = mine.copy(), np.empty(count), np.empty(count)
    world.allreduce(summed)
    world.shift(mine, shifted, 1)
    rows = world.gather(mine)
    world.scatter(None if rows is None else rows[::-1], scattered)
    facts = [world.local_rank, world.local_size, world.hosts, world.threads, world.host().size]
    return summed, rows, world.allgather([shifted[0], scattered[0]]), world.allgather(facts)


def train_and_report(size):
    """The ranks, those that share memory with this one, and whether two steps went right."""
    world, toy = connect(), Toy(size, 2)
    parameters = toy.train(toy.start(world, "allreduce"), 2)[1]["parameters"]
    return world.size, world.host().size, np.allclose(parameters, toy.expected(2)[0], atol=5e-6)


SCENARIOS = (
    synchronous,
    resident,
    overlapped,
    compressed,
    replicas,
    resumed,
    resumed_from_one_rank,
    stopped,
    asynchronous,
    exchanges,
)

if __name__ == "__main__":
    communicator = connect()
    with communicator.guard():
        outcomes = {scenario.__name__: scenario(communicator) for scenario in SCENARIOS}
        if communicator.rank == 0:
            Path(sys.argv[1]).write_bytes(pickle.dumps(outcomes))
