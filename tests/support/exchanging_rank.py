"""A rank that sums buckets in a stand-in GPU's memory, once for each choice of transport in its arguments."""

import json
import sys
import warnings

import numpy as np

from devplace.devices.cuda import CudaGpu
from devplace.distributed import connect
from devplace.distributed.transports import open_transport
from devplace.errors import TrainingError

BUCKETS, STEPS = (7, 0, 3_200_000, 1000), 2


def gradient(rank, step):
    return np.random.default_rng((rank, step)).integers(-9, 9, sum(BUCKETS)).astype(np.float32)


def exchange(ranks, gpu, choice):
    stream, values = gpu.new_stream(), gpu.pinned(sum(BUCKETS))
    try:
        transport = open_transport(ranks, gpu, stream, choice)
    except TrainingError as error:
        return str(error)
    address = gpu.allocate(values.nbytes)
    for step in range(STEPS):
        values[:] = gradient(ranks.rank, step)
        # The stand-in copies as late as it may, so a transport that does not follow the stream sums old values.
        for start, count in zip(np.cumsum((0, *BUCKETS)).tolist(), BUCKETS, strict=False):
            gpu.copy(address + 4 * start, values.ctypes.data + 4 * start, 4 * count, stream)
            transport.allreduce(address + 4 * start, count)
        transport.finish()
        gpu.copy(values.ctypes.data, address, values.nbytes, stream)
        gpu.wait(stream)
        assert np.array_equal(values, sum(gradient(rank, step) for rank in range(ranks.size)))
    transport.close()
    return transport.name


if __name__ == "__main__":
    gpus, stall_seconds, *choices = sys.argv[1:]
    # The short limit begins once all ranks have started, which may take long on a busy machine.
    connect().barrier()
    ranks = connect(float(stall_seconds))
    gpu = CudaGpu("libcudart.so.13", ranks.rank % int(gpus))
    with ranks.guard(), warnings.catch_warnings(record=True, action="always") as said:
        outcomes = [exchange(ranks, gpu, choice) for choice in choices]
        everyone = ranks.allgather({"outcomes": outcomes, "warnings": [str(each.message) for each in said]})
    if ranks.rank == 0:
        print(json.dumps(everyone))
