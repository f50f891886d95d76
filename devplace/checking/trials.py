"""Work that is done on a device and on the CPU, and compared."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from devplace.checking.findings import Finding
from devplace.checking.nets import Specimen, attention_net, residual_net
from devplace.devices import CPU, Device, backend_of
from devplace.distributed import connect, spawn
from devplace.distributed.transports import open_transport
from devplace.runtime import Executor
from devplace.runtime.ort import providers
from devplace.tensors import Array
from devplace.training import TrainStep

# From the fourth step on, a GPU replays a CUDA graph.
_STEPS, _WARMING_STEPS = 6, 5
_SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}
# With a smaller epsilon, Adam would blow up the rounding errors of a gradient that should be zero.
_ADAM = {"optimizer": "adam", "lr": 0.001, "epsilon": 1e-3, "clip_norm": 1.0}
_EXCHANGED_VALUES, _EXCHANGES, _STALL_SECONDS = 1 << 23, 5, 90.0
_DO_NOT_TRUST = "Do not trust this device's results. Update its driver, and report this output if that does not help."


def trials(device: Device, seconds: float) -> Iterator[tuple[str, Callable[[str], Finding]]]:
    """Each with its subject, which it is called with."""
    residual, attention = residual_net(8, (1, 1), 32, 8), attention_net()
    # Products that are rounded to TF32 miss the second tolerance. cuDNN's algorithms need the wider one.
    yield "run convolutions", partial(_run, residual, device, 1e-3)
    yield "run attention", partial(_run, attention, device, 1e-4)
    # A ReLU or a maximum that tips the other way changes a gradient by much more than a rounding error.
    yield "train convolutions", partial(_train, residual, device, _SGD, "float32", 0.02)
    yield "train attention", partial(_train, attention, device, _ADAM, "float32", 0.002)
    if device.kind == "cuda":
        yield "train in float16", partial(_train, attention, device, _ADAM, "float16", 0.1)
    yield "rate", partial(_rate, device, seconds)
    if device.kind == "cuda" and (gpus := providers.availability(backend_of(device)).devices) > 1:
        yield "exchange", partial(_exchange, gpus)


def _run(specimen: Specimen, device: Device, tolerance: float, subject: str) -> Finding:
    def logits(where: Device) -> tuple[Array, Mapping[str, int]]:
        with Executor(specimen.model, where, cache=False, disk_cache=False) as executor:
            return executor.run({"data": specimen.batch["data"]})["logits"], executor.assignment.counts

    (got, counts), (wanted, _) = logits(device), logits(CPU)
    if set(counts) == {str(CPU)} and device != CPU:
        return Finding(subject, "failed", f"no node ran on {device}", "Check that its provider fits its driver.")
    nodes = ", ".join(f"{number} nodes on {place}" for place, number in counts.items())
    return _judged(subject, f"{nodes}; the outputs", np.abs(got - wanted).max() / np.abs(wanted).max(), tolerance)


def _train(
    specimen: Specimen, device: Device, settings: Mapping[str, Any], precision: str, tolerance: float, subject: str
) -> Finding:
    def changes(where: Device, precision: str) -> dict[str, Array]:
        with TrainStep(
            specimen.model, device=str(where), precision=precision, seed=0, tuning=False, **settings
        ) as step:
            for _ in range(_STEPS):
                step(specimen.batch)
            return {name: np.asarray(step.state.weights[name]) - was for name, was in specimen.model.weights.items()}

    got, wanted = changes(device, precision), changes(CPU, "float32")
    sizes = {name: np.linalg.norm(change) for name, change in wanted.items()}
    errors = [np.linalg.norm(got[name] - wanted[name]) / max(sizes[name], 0.01 * max(sizes.values())) for name in got]
    return _judged(subject, f"over {_STEPS} steps, the changes of the weights", np.max(errors), tolerance)


def _judged(subject: str, what: str, error: float, tolerance: float) -> Finding:
    detail = f"{what} differ from the CPU's by {error:.1e}"
    if error <= tolerance:
        return Finding(subject, "ok", detail)
    return Finding(subject, "failed", f"{detail}, and {tolerance:.0e} is allowed", _DO_NOT_TRUST)


def _rate(device: Device, seconds: float, subject: str) -> Finding:
    # Other devices may be emulated, or a hundred times slower.
    if device.kind == "cuda":
        net, (model, batch) = "ResNet-18", residual_net(64, (2, 2, 2, 2), 224, 32)
    else:
        net, (model, batch) = "a tiny ResNet", residual_net(8, (1, 1), 32, 8)
    with TrainStep(model, device=str(device), **_SGD) as step:  # type: ignore[arg-type]
        first, *_ = (step(batch) for _ in range(_WARMING_STEPS))
        start = time.perf_counter()
        losses = [step(batch)]
        while (spent := time.perf_counter() - start) < seconds:
            losses.append(step(batch))
    last, (samples, _, side, _) = losses[-1], batch["data"].shape
    work = f"{net} in float32, {samples} images of {side}x{side} at a time"
    if not last < first:
        return Finding(subject, "failed", f"on one batch, the loss went from {first:.3g} to {last:.3g}", _DO_NOT_TRUST)
    return Finding(subject, "ok", f"{len(losses) * samples / spent:,.0f} images a second, training {work}")


def _exchange(gpus: int, subject: str) -> Finding:
    summary, rate, complaints = spawn(gpus, _exchange_on_a_rank)
    detail = f"{gpus} GPUs sum {rate / 1e9:.2g} GB a second through {summary}"
    return Finding(subject, "warning" if complaints else "ok", detail, " ".join(complaints))


def _exchange_on_a_rank() -> tuple[str, float, list[str]]:
    ranks, nbytes = connect(_STALL_SECONDS), 4 * _EXCHANGED_VALUES
    gpu = providers.cuda_gpu(providers.require(Device("cuda", ranks.rank)))
    stream, address = gpu.new_stream(), gpu.allocate(nbytes)
    gpu.call("cudaMemsetAsync", address, 0, nbytes, stream)
    with warnings.catch_warnings(record=True, action="always") as said:
        transport = open_transport(ranks, gpu, stream)
    times = []
    for _ in range(_EXCHANGES):
        start = time.perf_counter()
        transport.allreduce(address, _EXCHANGED_VALUES)
        transport.finish()
        times.append(time.perf_counter() - start)
    transport.close()
    complaints = [text[0].upper() + text[1:] for each in said or () if (text := str(each.message))]
    return transport.summary, nbytes / float(np.median(times)), complaints
