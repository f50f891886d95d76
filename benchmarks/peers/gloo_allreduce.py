"""Prints the median milliseconds of gloo's in-place sum of float32 values: gloo_allreduce.py RANKS COUNT CALLS."""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist


def measure(rank, ranks, count, calls, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    values = torch.empty(count)
    times = []
    for call in range(calls):
        values.fill_(call + rank)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(values)
        times.append(time.perf_counter() - start)
        assert (values == sum(call + other for other in range(ranks))).all()
    if rank == 0:
        print(statistics.median(times) * 1000)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    ranks, count, calls = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(measure, (ranks, count, calls, folder), ranks, start_method="fork")
