"""The Executor: batching, the cost of a warm call, the disk cache, and memory over many calls."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, Settings, interleave, run_process, seconds
from benchmarks.public_nets import net_folder
from devplace.export import to_onnx
from devplace.net import Model, Net, Op
from devplace.runtime import Executor, ExecutorCache
from devplace.runtime.ort.engine import ort
from devplace.runtime.ort.providers import default_threads
from devplace.tensors import Array

Samples = list[dict[str, Array]]

FIRST_RESULT = """
import sys, numpy, devplace
executor = devplace.Executor(sys.argv[1])
(name,) = executor.inputs
executor.run({name: numpy.zeros((1, 3, 224, 224), numpy.float32)})
"""


def layered(*layers: tuple[str, tuple[int, ...], dict[str, int]]) -> Model:
    """A chain of operators from `data` to `softmax`, each with the shape of its weight, if any, and its arguments."""
    rng, ops, weights, blob = np.random.default_rng(0), [], {}, "data"
    for index, (op_type, shape, arguments) in enumerate(layers):
        own = {f"w{index}": rng.normal(0, 0.05, shape), f"b{index}": np.zeros(shape[:1])} if shape else {}
        ops.append(Op.make(op_type, (blob, *own), blob := f"layer{index}", **arguments))
        weights |= {name: array.astype(np.float32) for name, array in own.items()}
    return Model(Net((*ops, Op.make("Softmax", blob, "softmax")))).with_weights(weights)


def mlp(*widths: int) -> Model:
    layers = [[("FC", (widths[n + 1], widths[n]), {}), ("Relu", (), {})] for n in range(len(widths) - 1)]
    return layered(*[layer for pair in layers for layer in pair][:-1])


def lenet() -> Model:
    pool = ("MaxPool", (), {"kernel": 2, "stride": 2})
    first, second = (("Conv", shape, {"kernel": 5}) for shape in ((20, 1, 5, 5), (50, 20, 5, 5)))
    return layered(first, pool, second, pool, ("FC", (500, 800), {}), ("Relu", (), {}), ("FC", (10, 500), {}))


def rows(settings: Settings, calls: int = 1_000_000) -> Iterator[Row]:
    yield batching(settings, calls // 200)
    yield threaded(settings, calls // 250, 4, each_waits=False)
    yield threaded(settings, calls // 250, 32, each_waits=True)
    yield warm_call(settings, calls // 500)
    if settings.nets is not None:
        yield first_result(settings, net_folder(settings.nets / "resnet50", settings.scratch))
    if sys.platform == "linux":
        yield memory(calls)


def batching(settings: Settings, calls: int) -> Row:
    samples = [{"data": row[None]} for row in np.random.default_rng(0).random((calls, 784), np.float32)]
    with Executor(mlp(784, 1024, 1024, 10), disk_cache=False) as executor:

        def submit_all() -> object:
            return [future.result() for future in [executor.submit(sample) for sample in samples]]

        contenders = {"submit": submit_all, "run": lambda: [executor.run(sample) for sample in samples]}
        for work in contenders.values():
            work()
        timed = {name: lambda work=work: calls / seconds(work) for name, work in contenders.items()}
        rates = interleave(timed, settings.repeats)
    work, peer = "`submit` of single samples, MLP 784-1024-1024-10", "one `run` a sample"
    return Row(work, peer, "samples/s", rates["submit"], rates["run"], higher_is_better=True)


def threaded(settings: Settings, calls: int, threads: int, *, each_waits: bool) -> Row:
    """Each measurement starts cold, with a new session that has run nothing."""
    samples = [{"data": row[None]} for row in np.random.default_rng(0).random((calls, 784), np.float32)]
    model = mlp(784, 1024, 1024, 10)

    def submitted(executor: Executor, share: Samples) -> object:
        futures = map(executor.submit, share)
        return [future.result() for future in (futures if each_waits else list(futures))]

    def rate(work: Callable[[Executor, Samples], object]) -> float:
        with Executor(model, cache=False, disk_cache=False) as executor, ThreadPoolExecutor(threads) as pool:
            shares = [samples[first::threads] for first in range(threads)]
            return calls / seconds(lambda: list(pool.map(partial(work, executor), shares)))

    contenders = {
        "submit": lambda: rate(submitted),
        "run": lambda: rate(lambda executor, share: list(map(executor.run, share))),
    }
    rates = interleave(contenders, settings.repeats)
    work = f"The same from {threads} threads that {'each wait' if each_waits else 'send at once'}, from a cold start"
    return Row(work, "their calling `run`", "samples/s", rates["submit"], rates["run"], higher_is_better=True)


def warm_call(settings: Settings, calls: int) -> Row:
    model, feed = lenet(), {"data": np.random.default_rng(0).random((1, 1, 28, 28), np.float32)}
    options = ort.SessionOptions()
    options.intra_op_num_threads = default_threads()
    bare = ort.InferenceSession(to_onnx(model).SerializeToString(), options, ["CPUExecutionProvider"])
    with Executor(model, disk_cache=False) as executor:

        def microseconds(work: Callable[[], object]) -> float:
            seconds(work, calls // 4)  # Until the other session's threads have stopped spinning.
            return 1e6 * seconds(work, calls)

        contenders = {
            "ours": lambda: microseconds(lambda: executor.run(feed)),
            "bare": lambda: microseconds(lambda: bare.run(None, feed)),
        }
        times = interleave(contenders, 5 * settings.repeats)  # Short turns, as the difference is smaller than a drift.
    return Row("A warm `run`, LeNet, batch 1", "bare ONNX Runtime", "us", times["ours"], times["bare"])


def first_result(settings: Settings, net: Path) -> Row:
    """From the start of a process."""
    cache = settings.scratch / "model-cache"

    def start(is_cold: bool) -> float:
        if is_cold:
            shutil.rmtree(cache, ignore_errors=True)
        environment = {"DEVPLACE_CACHE_DIR": str(cache), "DEVPLACE_NO_CACHE": ""}
        return run_process([sys.executable, "-P", "-c", FIRST_RESULT, net], environment).seconds

    times = interleave({"cold": lambda: start(True), "warm": lambda: start(False)}, settings.repeats)
    return Row("ResNet-50's first result, warm disk cache", "a cold one", "s", times["warm"], times["cold"])


def memory(calls: int) -> Row:
    """Calls of mixed shapes, with bad ones, and with other models that evict each other from the cache."""
    cache = ExecutorCache(max_bytes=100_000)
    samples = [{"data": np.ones((rows, 64), np.float32)} for rows in range(1, 10)] + [{"data": np.ones((1, 63))}]
    resident = []
    with Executor(mlp(64, 128, 10), cache=cache, disk_cache=False) as executor:
        for call in range(1, calls + 1):
            executor.submit(samples[call % len(samples)])
            if call % 10_000 == 1:
                Executor(mlp(64, 100 + call // 10_000 % 5, 10), cache=cache, disk_cache=False).close()
            if call in (calls // 10, calls):
                resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
    return Row(f"Memory after {calls:,} calls", f"after {calls // 10:,}", "MB", resident[1:], resident[:1])
