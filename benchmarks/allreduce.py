"""Allreduce between two ranks of one host, with the gradients already in the shared window, beside gloo."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import PEERS, Row, Settings, interleave, peer_python, run_process
from devplace.distributed import connect, spawn
from devplace.distributed.reduction import Reduction

RANKS, CALLS = 2, 20


def rows(settings: Settings) -> Iterator[Row]:
    for megabytes in (16, 100):
        count = megabytes * 1_000_000 // 4
        contenders = {"ours": partial(spawn, RANKS, _milliseconds, count), "gloo": partial(_gloo_milliseconds, count)}
        samples = interleave(contenders, settings.repeats)
        yield Row(f"Allreduce {megabytes} MB on {RANKS} ranks", "gloo", "ms", samples["ours"], samples["gloo"])


def _milliseconds(count: int) -> float:
    """The median time until every rank can read the whole sum. The addends are written anew before each call."""
    world = connect()
    reduction = Reduction(world, count, everywhere=True)
    times = []
    for call in range(CALLS):
        reduction.addend[:] = call + world.rank
        world.barrier()
        start = time.perf_counter()
        for _ in reduction.pieces():
            pass
        reduction.finish()
        times.append(time.perf_counter() - start)
        assert (reduction.total == sum(call + rank for rank in range(world.size))).all()
    return statistics.median(times) * 1000


def _gloo_milliseconds(count: int) -> float:
    return float(run_process([peer_python("torch"), PEERS / "gloo_allreduce.py", RANKS, count, CALLS]).output)
