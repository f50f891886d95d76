"""ONNX Runtime's real CUDA provider, over stand-in libraries that copy but do not compute."""

import json
import os
import subprocess

import onnx
import pytest

from devplace.devices import DEFAULT_FALLBACK
from tests.support.command_line import DEVPLACE
from tests.support.cuda_stub import cuda_calls, cuda_environment, run_over_cuda_stub
from tests.support.onnx_models import conv_net, parse

SCRIPT = """
import json, sys
import numpy as np
import devplace, devplace.tracing

folder, report = sys.argv[1], {}
def where(executor):
    return {node.name: [node.planned, node.actual] for node in executor.assignment.nodes}

for attempt in ("cold", "warm"):
    with devplace.tracing.record() as trace:
        executor = devplace.Executor(f"{folder}/conv.onnx", "cuda:1", fallback=["norm", "MaxPool"], cache=False)
    report[attempt] = where(executor)
    report[attempt + " hit"] = "disk cache hit" in [event["name"] for event in trace.events]

placed = devplace.Executor(devplace.place(devplace.load(sys.argv[2]), "cuda:0", fallback=["Softmax"]), "cuda:1")
report["placed"] = [(node.source.split()[0], node.planned, node.actual) for node in placed.assignment.nodes]

executor = devplace.Executor(f"{folder}/copy.onnx", "cuda:1")
report["tangent"] = where(executor)["tangent"]
x = np.float32([[0, 1], [2, 3]])
kept = executor.run({"x": executor.to_device(x)}, keep_on_device=True)["flat"]
report["kept"] = [str(kept.device), kept.ort_value.device_name(), kept.numpy().tolist()]
part = kept.view(1, [2])
part.copy_from(np.float32([8, 9]))
report["view"] = [part.ort_value.device_name(), part.__dlpack_device__(), part.numpy().tolist(), kept.numpy().tolist()]
with devplace.stream(devplace.Stream("cuda:1", cuda_stream=4242)):
    report["on stream"] = executor.submit({"x": x}).result()["flat"].tolist()
try:
    devplace.Executor(f"{folder}/copy.onnx", "cuda:2")
except devplace.DevplaceError as error:
    report["missing"] = str(error)
from devplace.runtime.ort.providers import identity
report["identities"] = [identity(devplace.Device("cuda", index)) for index in (0, 1, 1)]
print(json.dumps(report))
"""
# A reshape is a copy, which the stand-ins do for real.
COPY = """(float[2, 2] x) => (float[4] flat, float[2, 2] t) <int64[1] shape = {4}> {
    flat = Reshape(x, shape)
    [tangent] t = Tan(x)
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    onnx.save(conv_net(), folder / "conv.onnx")
    onnx.save(parse(COPY), folder / "copy.onnx")
    return folder


@pytest.fixture(scope="module")
def report(folder, pytestconfig):
    return run_over_cuda_stub(SCRIPT, folder, pytestconfig.rootpath / "sample_nets/detector", log=folder / "log")


def test_the_provider_partitions_as_planned_also_from_the_disk_cache(report):
    on_cpu = ("norm", "pool")
    names = ("conv1", "norm", "relu", "pool", "conv2", "flat")
    assert report["cold"] == {name: ["cpu" if name in on_cpu else "cuda:1"] * 2 for name in names}
    assert (report["cold hit"], report["warm hit"], report["warm"]) == (False, True, report["cold"])
    assert report["tangent"] == ["cpu", "cpu"]


def test_a_placed_net_keeps_its_placement(report):
    places = {}
    for source, planned, actual in report["placed"]:
        places.setdefault(source, set()).update({planned, actual} - {None})
    assert [places[source] for source in (*DEFAULT_FALLBACK, "Softmax")] == [{"cpu"}] * 4
    assert [places[source] for source in ("Conv", "FC")] == [{"cuda:1"}] * 2


def test_tensors_stay_on_the_chosen_gpu(report, folder):
    assert report["kept"] == ["cuda:1", "cuda", [0, 1, 2, 3]]
    assert report["view"] == ["cuda", [2, 1], [8, 9], [0, 8, 9, 3]]
    assert {call.gpu for call in cuda_calls(folder / "log") if call.kind == "allocate"} == {1}


def test_gpus_are_told_apart(report):
    first, second, second_again = report["identities"]
    assert first != second == second_again


def test_a_wrapped_cuda_stream_carries_the_work(report, folder):
    assert report["on stream"] == [0, 1, 2, 3]
    assert 4242 in {call.stream for call in cuda_calls(folder / "log")}


def test_a_gpu_that_is_not_there_is_an_error_that_counts_them(report):
    assert "there are 2 cuda devices. Choose cuda:0 to cuda:1" in report["missing"]


def test_with_no_gpu_nothing_runs_on_the_cpu_instead(folder):
    command = [*DEVPLACE, "run", folder / "conv.onnx", "--device", "cuda", "-o", folder / "out.npz"]
    done = subprocess.run(command, env={**os.environ, **cuda_environment(gpus=0)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout, (folder / "out.npz").exists()) == (1, "", False)
    assert "there are 0 usable cuda devices, because CUDA reports: no GPU is present" in done.stderr


def test_devices_lists_each_gpu():
    environment = {**os.environ, **cuda_environment(gpus=2)}
    done = subprocess.run([*DEVPLACE, "devices", "--json"], env=environment, capture_output=True, check=True)
    assert {"cpu", "cuda:0", "cuda:1"} <= {row["device"] for row in json.loads(done.stdout) if row["usable"]}


def test_a_closed_executor_gives_its_device_memory_back(folder, tmp_path):
    script = """
import json, os, sys, numpy, devplace
executor = devplace.Executor(sys.argv[1], "cuda")
executor.run({"x": numpy.zeros((2, 2), numpy.float32)})
executor.close()
print(json.dumps(None), flush=True)
os._exit(0)
"""
    run_over_cuda_stub(script, folder / "copy.onnx", log=tmp_path / "log")
    calls = cuda_calls(tmp_path / "log")
    allocated, freed = (sum(call.bytes for call in calls if call.kind == kind) for kind in ("allocate", "free"))
    assert allocated == freed > 0
