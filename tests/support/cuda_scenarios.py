"""Runs over the stand-in CUDA libraries. As a program, it does those that it is given, and prints their results."""

import contextlib
import functools
import gc
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import devplace
from devplace.devices import Device
from devplace.distributed import connect
from devplace.graph.files import from_proto
from devplace.runtime.ort import DeviceTensor
from devplace.runtime.ort.queues import queue_of
from devplace.training import Callback, TrainStep
from devplace.training.device.backward import DevicePasses
from devplace.training.device.memory import GRADIENT
from devplace.training.device.pipeline import DevicePipeline
from devplace.training.passes.stages import Stage
from tests.support.onnx_models import dense, normal, parse
from tests.support.training_runs import small_data, small_net

GPU = "cuda:1"


@functools.cache
def own_calls():
    """The log, and the kinds of this process's calls in as much of it as has been read."""
    return Path(os.environ["CUDA_STUB_LOG"]).open("a+"), []


def position():
    """How many calls this process has logged."""
    (log, kinds), process = own_calls(), str(os.getpid())
    if not kinds:
        log.seek(0)
    kinds += [words[0] for line in log.readlines() if (words := line.split(" ", 2))[1:2] == [process]]
    return len(kinds)


def resnet50():
    net = devplace.NetBuilder("resnet50", seed=0)

    def layer(x, name, channels, kernel, stride=1):
        x = net.conv(x, name, channels, kernel, bias=False, stride=stride, pad=kernel // 2)
        return net.batch_norm(x, f"{name}_bn", channels[1])

    x = net.op("Relu", layer(net.input("data", shape=["N", 3, 224, 224]), "stem", (3, 64), 7, 2))
    x, channels = net.op("MaxPool", x, kernel=3, stride=2, pad=1), 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, width, stride = f"res{stage}_{block}", 64 << stage, 2 if stage and not block else 1
            y = net.op("Relu", layer(x, f"{name}a", (channels, width), 1))
            y = net.op("Relu", layer(y, f"{name}b", (width, width), 3, stride))
            y = layer(y, f"{name}c", (width, 4 * width), 1)
            x = x if block else layer(x, f"{name}p", (channels, 4 * width), 1, stride)
            x, channels = net.op("Relu", net.op("Sum", [x, y])), 4 * width
    return net.finish(net.op("Softmax", net.fc(net.op("AveragePool", x, kernel=7), "logits", (2048, 1000))))


def budget():
    """Where each step begins and ends in the log. The first few are launched kernel by kernel."""
    batch, edges = {"data": np.zeros((32, 3, 224, 224), np.float32), "label": np.zeros(32, np.int32)}, [position()]
    with TrainStep(resnet50(), device=GPU, momentum=0.9) as step:
        for _ in range(7):
            step(batch)
            edges.append(position())
        return {"edges": edges, "plan": {name: step.plan()[name] for name in ("on_cpu", "copied_bytes", "cuda_graph")}}


def lifetime():
    """Trains, evaluates and closes, with the places in the log in between."""
    data, edges = small_data(4096), {"start": position()}
    step = TrainStep(dense(normal(6, 4096)), device=GPU, loss="mse", optimizer="adam")
    batch = {"x": data["data"], "label": np.zeros((4096, 4096), np.float32)}
    for name, work in {
        "trained": lambda: [step(batch) for _ in range(2)],
        "short": lambda: step({name: array[:4000] for name, array in batch.items()}),
        "evaluated": lambda: step.evaluate(batch),
        "closed": step.close,
    }.items():
        work()
        edges[name] = position()
    return edges | {"shape": step.state.weights["w"].shape}


def fitted(**settings):
    """The plan of a run, and where each step ends in the log."""
    edges, found = [], {}

    class Marks(Callback):
        def on_step(self, run):
            edges.append(position())
            found.update(run.train_step.placement)

    net, data = small_net(batch_norm=True, dropout=True), small_data(16 * 12)
    trainer = devplace.Trainer(net, data, device=GPU, batch_size=16, callbacks=[Marks()], **settings)
    with tempfile.TemporaryDirectory() as folder:
        trainer.fit(folder)
    dry = trainer.plan()
    return {"edges": edges, "placement": found, "dry run": {name: dry[name] for name in found}}


def loops():
    groups = {"*_b": {"weight_decay": 0}}
    return {
        "replayed": fitted(optimizer="adamw", weight_decay=0.1, clip_norm=1, groups=groups, accumulate=2),
        "launched": fitted(cuda_graphs=False),
        "pinned": fitted(fallback=["Tanh"]),
        "host": fitted(strategy="local-sgd"),
    }


def surprises():
    """The plans and the warnings of models that the GPU cannot, or is not to, run alone."""
    tangent = parse("(float[N, 4] x) => (float[N, 4] y) { h = Mul(x, w) [bend] y = Tan(h) }", w=normal(4))
    lookup = parse("(int64[N] x) => (float[N, 4] y) { [find] y = Gather(w, x) }", w=normal(9, 4))
    found = {}
    for name, model, x, settings in (
        ("tangent", tangent, normal(2, 4), {}),
        ("lookup", lookup, np.array([1, 1]), {}),
        ("deterministic", lookup, np.array([1, 1]), {"deterministic": True}),
    ):
        with (
            warnings.catch_warnings(record=True) as caught,
            TrainStep(model, device=GPU, loss="mse", **settings) as step,
        ):
            step.prepare({"x": x, "label": normal(2, 4)})
            found[name] = step.plan()["on_cpu"], [str(warning.message) for warning in caught]
    return found


def precisions():
    """Where a step of a convolution and a product begins and ends in the log."""
    graph = "(float[N, 8, 4, 4] x) => (float[N, 8] y) { c = Conv(x, k) f = Flatten(c) y = MatMul(f, w) }"
    model, found = parse(graph, k=normal(8, 8, 3, 3), w=normal(32, 8)), {}
    for precision in ("float32", "tf32", "float16"):
        with TrainStep(model, device=GPU, loss="mse", precision=precision) as step:
            start = position()
            step({"x": normal(2, 8, 4, 4), "label": normal(2, 8)})
            found[precision] = start, position()
    return found


def plans():
    """How many plans cuDNN builds in each of two rounds over many batch sizes."""
    model, built = parse("(float[N, 2, 4, 4] x) => (float[N, 2, 2, 2] y) { y = Conv(x, k) }", k=normal(2, 2, 3, 3)), []
    with TrainStep(model, device=GPU, loss="mse") as step:
        for _ in range(2):
            start = position()
            for size in range(1, 21):
                step({"x": normal(size, 2, 4, 4), "label": normal(size, 2, 2, 2)})
            built.append(own_calls()[1][start : position()].count("plan"))
    return built


def copying_pipeline(queue, shape="4"):
    """Its one node is a copy, which the stand-ins really make."""
    model = from_proto(parse(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}"))
    pipeline = DevicePipeline(queue, [Stage(model)], [queue.load(model)], ["y"], replays=True)
    return pipeline.bind({"y": (y := queue.zeros([4]))}), y


def ordering():
    """What arrives, where the host runs far ahead of a GPU that does all as late as it may."""
    queue, found = queue_of(Device.parse(GPU)), []
    for shape in ("4", "N"):
        (pipeline, y), source = copying_pipeline(queue, shape), np.zeros(4, np.float32)
        kept = [queue.zeros([4]) for _ in range(12)]
        for number, target in enumerate(kept):
            source[:] = number
            pipeline.run({"x": queue.upload(source) if number % 2 else source})
            queue.copy(target, y)
            if number % 5 == 4:
                queue.wait()
        found.append([int(target.numpy()[0]) for target in kept])
    return found


def replays():
    """Whether each run was replayed, while another pipeline is loaded and runs in between."""
    queue, x, found = queue_of(Device.parse(GPU)), {"x": np.zeros(4, np.float32)}, []
    pipeline, _ = copying_pipeline(queue)
    for turn in range(12):
        if turn == 4:
            other, _ = copying_pipeline(queue, "N")
        if turn == 8:
            other.run(dict(x))
        start = position()
        pipeline.run(dict(x))
        found.append("replay" in own_calls()[1][start : position()])
    return found


def refusals():
    """Whether each kind of work is captured, and what its target holds afterwards."""
    queue, ones, found = queue_of(Device.parse(GPU)), np.ones(1, np.float32), {}
    source, target = queue.zeros([1]), queue.zeros([1])
    source.copy_from(ones)
    for name, work in {
        "copy": lambda: None,
        "wait": queue.wait,
        "allocation": lambda: queue.zeros([1]),
        "default stream": source.numpy,
        "pageable source": lambda: queue.gpu.copy(target.address, ones.ctypes.data, 4, queue.stream),
        "host function": lambda: queue.gpu.call("cudaLaunchHostFunc", queue.stream, 1, 0),
    }.items():

        def both(work=work):
            queue.copy(target, source)
            with contextlib.suppress(RuntimeError):  # As from a kernel that does not look at its status.
                work()

        found[name] = [callable(queue.capture(both)), float(queue.read(target)[0])]
    return found


def exchanged():
    """On ranks. Each stage leaves known values in its bucket, as its kernels would. Gives what became of them."""
    rank, layers = connect().rank, " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(8))
    model = parse(
        f"(float[N, 512] h0) => (float[N, 512] h8) {{ {layers} }}",
        **{f"w{n}": normal(512, 512, seed=n) / 23 for n in range(8)},
    )
    pattern, after_stage = np.arange(8 * 512 * 512, dtype=np.float32) % 1000, DevicePasses._after_stage

    def fill(self, pipeline, index, values):
        start, end = self.programs.ready_from[index], (len(pattern), *self.programs.ready_from)[index]
        self._queue.copy(self._memory[GRADIENT].view(start, [end - start]), known.view(start, [end - start]))
        after_stage(self, pipeline, index, values)

    DevicePasses._after_stage, found = fill, []
    with TrainStep(model, device="cuda", loss="mse") as step:
        step.prepare(batch := {"h0": normal(2, 512), "label": normal(2, 512)})
        memory = step._passes.programs.memory
        for number in range(1, 8):
            known = DeviceTensor.from_array(pattern * (rank + number), memory.device)
            start, sits_out = position(), number == 7 and rank == 0
            step(None if sits_out else batch)
            end, total = position(), memory[GRADIENT].numpy()
            found.append([start, end, np.unique(total[pattern > 0] / pattern[pattern > 0]).tolist()])
        return connect().allgather({"process": os.getpid(), "steps": found, "plan": step.placement})


if __name__ == "__main__":
    gc.disable()  # Memory must be freed without it.
    results = {name: globals()[name]() for name in sys.argv[1:]}
    if connect().rank == 0:
        print(json.dumps(results))
