import os
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest

from devplace import tracing
from devplace.devices import BACKENDS, Backend, Device
from devplace.errors import DataError, DeviceError, DevplaceWarning, RunError
from devplace.graph import files, metadata
from devplace.runtime import preparation
from devplace.runtime.device_tensors import DeviceTensor
from devplace.runtime.sessions import open_session
from tests.support.onnx_models import conv_net, dense, normal, parse
from tests.support.webgpu import use_webgpu

ADD = "(float[N] a, float[N] b) => (float[N] sum, float[N] a) { sum = Add(a, b) }"


@pytest.fixture(params=["cpu", "webgpu"])
def device(request):
    return use_webgpu() if request.param == "webgpu" else "cpu"


def test_a_binding_reads_and_writes_slices_of_flat_arrays_on_every_run(device):
    source, target = np.arange(8, dtype=np.float32), np.zeros(10, np.float32)
    session = open_session(parse(ADD), device)
    binding = session.bind({"a": source[:4], "b": source[4:]}, {"sum": target[1:5], "a": target[5:9]})
    binding.run()
    assert target.tolist() == [0, 4, 6, 8, 10, 0, 1, 2, 3, 0]
    source *= 2
    binding.run()
    assert target.tolist() == [0, 8, 12, 16, 20, 0, 2, 4, 6, 0]


def test_device_tensors_pass_between_runs_and_earlier_results_stay(device):
    session = open_session(parse(ADD), device)
    ones = np.ones(3, np.float32)
    step = DeviceTensor.from_array(ones, device)
    ones[:] = 100
    binding = session.bind({"a": step, "b": step}, {"sum": session.device})
    first = binding.run()["sum"]
    step.copy_from(np.float32([1, 2, 3]))
    second = binding.bind({"a": first}).run()["sum"]
    assert (np.asarray(first).tolist(), np.asarray(second).tolist()) == ([2, 2, 2], [3, 4, 5])
    if device != "cpu":
        assert (second.device, second.ort_value.device_name()) == (Device(device), device)


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (np.zeros(8, np.float32)[::2], "not contiguous"),
        (np.zeros(4), "float64"),
        (np.broadcast_to(np.float32(0), 4), "read-only"),
    ],
)
def test_a_buffer_that_could_not_be_written_in_place_is_refused(buffer, message):
    with pytest.raises(DataError, match=message):
        open_session(parse(ADD)).bind(outputs={"sum": buffer})


@pytest.mark.parametrize("fallback", [[], ["pool"], ["BatchNormalization"], ["conv1", "Relu"]])
def test_a_net_split_between_webgpu_and_the_cpu_runs_as_planned(fallback):
    model, x = conv_net(), normal(2, 2, 8, 8)
    session = open_session(model, use_webgpu(), fallback=fallback)
    np.testing.assert_allclose(session.run({"x": x})["y"], open_session(model).run({"x": x})["y"], 1e-4, 1e-4)
    nodes = session.assignment.nodes
    assert [node.name for node in nodes if node.actual == "cpu"] == [
        node.name for node in nodes if {node.name, node.op_type} & set(fallback)
    ]
    assert session.assignment.counts["webgpu"] >= 4
    assert not session.assignment.differences


def test_a_node_that_the_provider_declines_is_reported():
    model = parse("(float[1,2,2,2] x) => (float[1,2,2,2] y) { r = Relu(x) [norm] y = LRN<size=1>(r) }")
    (node,) = open_session(model, use_webgpu()).assignment.differences
    assert (node.name, node.planned, node.actual) == ("norm", "webgpu", "cpu")


def test_an_idle_device_and_a_misspelt_entry_are_warned_of():
    with pytest.warns(DevplaceWarning) as caught:
        open_session(parse(ADD), use_webgpu(), fallback=["Add", "Addd"])
    assert ["'Addd' matches no operator" in str(caught[0].message), "no node runs" in str(caught[1].message)] == [1, 1]


def test_the_caller_s_model_is_left_as_it_was():
    model = ir.from_proto(parse(ADD))
    before = ir.to_proto(model)
    open_session(model, use_webgpu())
    assert ir.to_proto(model) == before


def test_a_provider_that_is_missing_is_an_error(monkeypatch):
    monkeypatch.setitem(BACKENDS._entries, "npu", Backend("npu", "NoSuchExecutionProvider", remedy="Buy one."))
    with pytest.raises(DeviceError, match=r"0 usable npu devices.*NoSuchExecutionProvider.*Buy one"):
        open_session(parse(ADD), "npu")
    with pytest.raises(DeviceError, match="provider for hip"):
        open_session(parse(ADD), "hip:0")
    with pytest.raises(DeviceError, match="there is 1 webgpu device"):
        open_session(parse(ADD), f"{use_webgpu()}:1")


@pytest.mark.parametrize(("size", "blob"), [(2, "features"), (5, "scores")])
def test_a_failure_names_the_source_operator_though_it_was_fused(size, blob):
    model = conv_net()
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "side"
    for position, output in ((0, "features"), (4, "scores")):
        model.graph.node[position].metadata_props.add(key=metadata.SOURCE_TYPE, value="Conv2D")
        model.graph.node[position].metadata_props.add(key=metadata.SOURCE_OUTPUT, value=output)
    with pytest.raises(RunError, match=f"^the operator Conv2D '{blob}' failed: Invalid input shape"):
        open_session(model).run({"x": normal(1, 2, size, size)})


def test_running_out_of_memory_says_so():
    session = open_session(parse("(int64[1] n) => (float[?] y) { [fill] y = ConstantOfShape(n) }"))
    with pytest.raises(RunError, match=r"'fill' failed.*smaller input"):
        session.run({"n": np.int64([2**58])})


def test_a_model_that_cannot_load_gives_a_message_without_source_paths():
    with pytest.raises(RunError, match="cannot load the operator Relu 'odd'") as caught:
        open_session(parse("(int64[2] x) => (int64[2] y) { [odd] y = Relu(x) }"))
    assert ".cc:" not in str(caught.value)


def test_weights_too_large_for_one_message_go_through_external_data(monkeypatch):
    monkeypatch.setattr(preparation, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(files, "LARGEST_SINGLE_FILE", 0)
    weight, x = normal(64, 64), normal(2, 64)
    np.testing.assert_allclose(open_session(dense(weight)).run({"x": x})["y"], (x @ weight).clip(0), 1e-4, 1e-5)


def test_the_timeline_has_operators_and_copies_inside_the_caller_s_span():
    with tracing.record() as trace:
        session = open_session(conv_net(), use_webgpu(), fallback=["pool"])
        with tracing.span("step"):
            session.run({"x": normal(1, 2, 8, 8)})
    events = {event["name"]: event for event in trace.events}
    pool, step = events["MaxPool pool"], events["step"]
    assert pool["args"]["provider"] == "CPUExecutionProvider"
    assert events["Conv conv2"]["args"]["provider"] == "WebGpuExecutionProvider"
    assert events["to device"]["args"]["bytes"] == 3 * 3 * 3 * 4
    assert pool["tid"] == step["tid"]
    assert step["ts"] <= pool["ts"] <= step["ts"] + step["dur"]


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_has_set_it(given, expected):
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    # The import is stopped just before ONNX Runtime would start.
    script = """if True:
        import os, sys
        class Spy:
            def find_spec(self, name, *_):
                if name == "onnxruntime":
                    sys.exit(os.environ["ORT_DISABLE_TELEMETRY"])
        sys.meta_path.insert(0, Spy())
        import devplace.runtime"""
    environment |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stderr.strip() == expected
