"""Measure the exchange between two network namespaces, and project each strategy to 512 ranks. Needs root.

    python -m benchmarks.scale [--quick] [--step-ms MS] [--parameters N] [--ranks-per-host N]

It prints the tables of docs/scale.md, which explains the model.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks.harness import run_process
from benchmarks.namespaces import cluster
from devplace.distributed import Communicator, Strategy, UpdateRule, connect, create_strategy
from devplace.distributed.communicator import PIECE
from devplace.distributed.compression import allreduce_in_half
from devplace.distributed.strategies.batched_server import BatchedServer
from devplace.distributed.strategies.local_sgd import LocalSgd

MESSAGE_BYTES = [4**power for power in range(3, 13)]
CHECKED_PARAMETERS, CHECKED_STEPS = 4_000_000, 4 * LocalSgd.k
RANKS = (16, 32, 64, 128, 256, 512)
VARIANTS = {
    "allreduce": ("allreduce", {}),
    "allreduce, fp16": ("allreduce", {"compression": "fp16"}),
    "parameter-server": ("parameter-server", {}),
    "neighbors": ("neighbors", {}),
    "local-sgd": ("local-sgd", {}),
    "batched-server": ("batched-server", {}),
}


@dataclass(frozen=True)
class Machine:
    latency: float
    bandwidth: float
    """Bytes a second that a host sends while it receives as many."""
    adding: float
    """Bytes a second that a core adds to an array."""
    halving: float
    """Bytes of float32 a second that a core takes through both conversions of an fp16 sum."""

    def transfer(self, size: float) -> float:
        return math.ceil(size / (4 * PIECE)) * self.latency + size / self.bandwidth

    def exchange(self, variant: str, size: int, hosts: int, local: int) -> float:
        """The seconds that a step spends on exchanging `size` bytes, with `local` ranks on each host."""
        ranks, pieces, add = hosts * local, math.ceil(size / (4 * PIECE)), size / self.adding
        on_the_link = 2 * size * (hosts - 1) / hosts / self.bandwidth
        buckets = math.ceil(pieces / local)
        match variant:
            case "allreduce":
                return add + buckets * 2 * math.log2(hosts) * self.latency + on_the_link
            case "allreduce, fp16":
                return add + buckets * 2 * (hosts - 1) * self.latency + on_the_link / 2 + size / local / self.halving
            case "parameter-server":
                return math.log2(hosts) * (2 * self.transfer(size) + add) + 2 * math.log2(local) * add
            case "neighbors":
                return min(2, ranks - 1) * (self.transfer(size) + add) + 2 * add
            case "local-sgd":
                return add + (pieces * 2 * math.log2(ranks) * self.latency + on_the_link + 2 * add) / LocalSgd.k
            case _:
                return (ranks - local) * 2 * self.transfer(size) + 3 * ranks * add

    def efficiency(self, variant: str, size: int, hosts: int, local: int, step: float) -> float:
        exchange = self.exchange(variant, size, hosts, local)
        if variant == "batched-server":
            # Ranks compute while the server attends to others, so only its capacity and their own turn count.
            return step / max(exchange, step + exchange / (hosts * local))
        return step / (step + exchange)


def measure(repeats: int) -> None:
    """On each of two ranks. Rank 0 prints the timings as JSON."""
    world = connect()
    assert world.hosts == (1, 1), f"MPI sees the hosts {world.hosts}, not two of one rank"

    def timed(work: Callable[[], object], calls: int) -> float:
        times = []
        for _ in range(1 + repeats):
            world.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            times.append((time.perf_counter() - start) / calls)
        return statistics.median(times[1:])

    messages = []
    for size in MESSAGE_BYTES:
        outgoing, incoming = np.ones((2, size // 4), np.float32)
        messages.append(timed(partial(world.shift, outgoing, incoming, 1), max(2, min(100, 2**23 // size))))
    values, more = np.random.default_rng(0).standard_normal((2, CHECKED_PARAMETERS), np.float32)
    adding = values.nbytes / timed(partial(np.add, values, more, values), 4)
    halving = 4 * PIECE / timed(partial(allreduce_in_half, Communicator(), more[:PIECE]), 4)
    steps = {}
    for variant, (name, options) in VARIANTS.items():
        strategy = create_strategy(name, options)
        strategy.start(world, UpdateRule(CHECKED_PARAMETERS, (), lambda *_: None))
        strategy.restore({"parameters": values})
        filling = timed(partial(np.copyto, strategy.gradient, more), 4)
        steps[variant] = timed(partial(_take_steps, strategy, more), 1) / CHECKED_STEPS - filling
    if world.rank == 0:
        print(json.dumps({"messages": messages, "adding": adding, "halving": halving, "steps": steps}))


def _take_steps(strategy: Strategy, gradient: np.ndarray) -> None:
    for _ in range(CHECKED_STEPS):
        strategy.gradient[:] = gradient
        strategy.step(1.0)
    if isinstance(strategy, BatchedServer):
        # Its ranks must meet before the next barrier.
        strategy.state()


def fit(sizes: Sequence[int], seconds: Sequence[float]) -> tuple[float, float]:
    """The latency and bandwidth with the least relative error."""
    terms = np.array([[math.ceil(size / (4 * PIECE)), size] for size in sizes]) / np.array(seconds)[:, None]
    (latency, per_byte), *_ = np.linalg.lstsq(terms, np.ones(len(sizes)))
    return float(latency), float(1 / per_byte)


def print_table(title: str, header: Sequence[object], lines: Iterable[Sequence[object]]) -> None:
    print(f"{title}\n")
    for cells in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(map(str, cells))} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one repeat, to see that it works")
    parser.add_argument("--parameters", type=int, default=25_600_000, help="the default is ResNet-50's")
    parser.add_argument("--step-ms", type=float, default=200, help="the assumed computation in a step")
    parser.add_argument("--ranks-per-host", type=int, default=8, choices=(1, 2, 4, 8))
    options = parser.parse_args()
    with cluster(2) as hosts:
        program = f"from benchmarks.scale import measure; measure({1 if options.quick else 9})"
        finished = run_process([*hosts.launcher(), sys.executable, "-c", program], {"OPENBLAS_NUM_THREADS": "1"})
        assert hosts.bytes_sent(1) > sum(MESSAGE_BYTES), "the messages did not cross the link"
    measured = json.loads(finished.output)
    machine = Machine(*fit(MESSAGE_BYTES, measured["messages"]), measured["adding"], measured["halving"])

    print_table(
        "Measured: two ranks swap a message. "
        f"Fit: a latency of {machine.latency * 1e6:.1f} µs and a bandwidth of {machine.bandwidth / 1e9:.2f} GB/s. "
        f"A core adds {machine.adding / 1e9:.1f} GB/s, and converts {machine.halving / 1e9:.2f} GB/s to fp16 and back.",
        ("Bytes", "Measured, µs", "Fitted, µs"),
        (
            (f"{size:,}", f"{seconds * 1e6:,.1f}", f"{machine.transfer(size) * 1e6:,.1f}")
            for size, seconds in zip(MESSAGE_BYTES, measured["messages"], strict=True)
        ),
    )
    print_table(
        f"Measured: one step's exchange of {CHECKED_PARAMETERS:,} parameters between two ranks, beside the model.",
        ("Strategy", "Measured, ms", "Model, ms"),
        (
            (variant, f"{seconds * 1e3:.1f}", f"{machine.exchange(variant, 4 * CHECKED_PARAMETERS, 2, 1) * 1e3:.1f}")
            for variant, seconds in measured["steps"].items()
        ),
    )
    local, size, step = options.ranks_per_host, 4 * options.parameters, options.step_ms / 1000
    networks = {
        "the measured link": machine,
        "an assumed link of 100 Gbit/s and 5 µs": replace(machine, latency=5e-6, bandwidth=12.5e9),
    }
    for network, model in networks.items():
        print_table(
            f"**Projection**: efficiency on {network}, for {options.parameters:,} parameters, "
            f"{options.step_ms:g} ms of computation a step and {local} ranks a host.",
            ("Ranks", *RANKS),
            (
                (variant, *(f"{model.efficiency(variant, size, n // local, local, step):.0%}" for n in RANKS))
                for variant in VARIANTS
            ),
        )


if __name__ == "__main__":
    main()
