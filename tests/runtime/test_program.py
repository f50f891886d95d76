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
from devplace.runtime.ort import DeviceTensor, Program, as_tensor, preparation, warn_of_surprises
from tests.support.onnx_models import conv_net, dense, normal, parse
from tests.support.webgpu import use_webgpu

ADD = "(float[N] a, float[N] b) => (float[N] sum, float[N] a) { sum = Add(a, b) }"


@pytest.fixture(params=["cpu", "webgpu"])
def device(request):
    return use_webgpu() if request.param == "webgpu" else "cpu"


def test_a_binding_reads_and_writes_slices_of_flat_arrays_on_every_run(device):
    source, target = np.arange(8, dtype=np.float32), np.zeros(10, np.float32)
    program = Program.of(parse(ADD), device)
    binding = program.bind({"a": source[:4], "b": source[4:]}, {"sum": target[1:5], "a": target[5:9]})
    binding.run()
    assert target.tolist() == [0, 4, 6, 8, 10, 0, 1, 2, 3, 0]
    source *= 2
    binding.run()
    assert target.tolist() == [0, 8, 12, 16, 20, 0, 2, 4, 6, 0]


def test_device_tensors_pass_between_runs_and_earlier_results_stay(device):
    program = Program.of(parse(ADD), device)
    ones = np.ones(3, np.float32)
    step = DeviceTensor.from_array(ones, device)
    ones[:] = 100
    binding = program.bind({"a": step, "b": step}, {"sum": program.device})
    first = binding.run()["sum"]
    step.copy_from(np.float32([1, 2, 3]))
    second = binding.bind({"a": first}).run()["sum"]
    assert (np.asarray(first).tolist(), np.asarray(second).tolist()) == ([2, 2, 2], [3, 4, 5])
    if device != "cpu":
        assert (second.device, second.ort_value.device_name()) == (Device(device), device)


def test_a_binding_takes_further_inputs_of_any_shape_and_gives_the_outputs_that_have_no_buffer(device):
    model = parse("""(float[N, 2] x, float[2] w) => (float[N, 2] y, float[2] total) <int64[1] axes = {0}> {
        y = Mul(x, w)
        total = ReduceSum<keepdims=0>(y, axes)
    }""")
    w, total = np.float32([1, 2]), np.zeros(2, np.float32)
    binding = Program.of(model, device).bind({"w": w}, {"total": total})
    inputs = [normal(3, 2), normal(2, 5).T, normal(3, 2) + 1]
    results = [binding.run({"x": x}) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        assert list(result) == ["y"]
        np.testing.assert_allclose(result["y"], x * w)
    np.testing.assert_allclose(total, (inputs[-1] * w).sum(0), 1e-5)
    with pytest.raises(DataError, match=r"'x' is float32.*not float64"):
        binding.run({"x": np.zeros((1, 2))})


def test_views_and_dlpack_share_memory_and_keep_it_alive():
    flat = DeviceTensor.from_array(np.arange(10, dtype=np.float32), "cpu")
    a, b, total = flat.view(0, [3]), flat.view(2, [6]).view(1, [3]), flat.view(7, [3])
    Program.of(parse(ADD)).bind({"a": a, "b": b}, {"sum": total}).run()
    assert np.from_dlpack(flat).tolist() == [0, 1, 2, 3, 4, 5, 6, 3, 5, 7]
    assert flat.view(4, [2, 1]).numpy().tolist() == [[4], [5]]
    assert flat.view(9, []).numpy().tolist() == 7
    with pytest.raises(DataError, match="no part"):
        flat.view(8, [3])
    shared = as_tensor(DeviceTensor.from_dlpack(total).ort_value)
    del flat, a, b
    total.copy_from(np.float32([9, 8, 7]))
    assert shared.tolist() == [9, 8, 7]
    with pytest.raises(DataError, match="contiguous"):
        DeviceTensor.from_dlpack(np.zeros((4, 4))[:, ::2])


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
        Program.of(parse(ADD)).bind(outputs={"sum": buffer})


@pytest.mark.parametrize("fallback", [[], ["pool"], ["BatchNormalization"], ["conv1", "Relu"]])
def test_a_net_split_between_webgpu_and_the_cpu_runs_as_planned(fallback):
    model, x = conv_net(), normal(2, 2, 8, 8)
    program = Program.of(model, use_webgpu(), fallback=fallback)
    np.testing.assert_allclose(program.run({"x": x})["y"], Program.of(model).run({"x": x})["y"], 1e-4, 1e-4)
    nodes = program.assignment.nodes
    assert [node.name for node in nodes if node.actual == "cpu"] == [
        node.name for node in nodes if {node.name, node.op_type} & set(fallback)
    ]
    assert program.assignment.counts["webgpu"] >= 4
    assert not program.assignment.differences


def test_a_node_that_the_provider_declines_is_reported():
    model = parse("(float[1,2,2,2] x) => (float[1,2,2,2] y) { r = Relu(x) [norm] y = LRN<size=1>(r) }")
    (node,) = Program.of(model, use_webgpu()).assignment.differences
    assert (node.name, node.planned, node.actual) == ("norm", "webgpu", "cpu")


def test_an_idle_device_and_a_misspelt_entry_are_warned_of():
    with pytest.warns(DevplaceWarning) as caught:
        warn_of_surprises(Program.of(parse(ADD), use_webgpu(), fallback=["Add", "Addd"]))
    assert ["'Addd' matches no operator" in str(caught[0].message), "no node runs" in str(caught[1].message)] == [1, 1]


def test_the_caller_s_model_is_left_as_it_was():
    model = ir.from_proto(parse(ADD))
    before = ir.to_proto(model)
    Program.of(model, use_webgpu())
    assert ir.to_proto(model) == before


def test_a_provider_that_is_missing_is_an_error(monkeypatch):
    monkeypatch.setitem(BACKENDS._entries, "npu", Backend("npu", "NoSuchExecutionProvider", remedy="Buy one."))
    with pytest.raises(DeviceError, match=r"0 usable npu devices.*NoSuchExecutionProvider.*Buy one"):
        Program.of(parse(ADD), "npu")
    with pytest.raises(DeviceError, match="provider for hip"):
        Program.of(parse(ADD), "hip:0")
    with pytest.raises(DeviceError, match="there is 1 webgpu device"):
        Program.of(parse(ADD), f"{use_webgpu()}:1")


@pytest.mark.parametrize(("size", "blob"), [(2, "features"), (5, "scores")])
def test_a_failure_names_the_source_operator_though_it_was_fused(size, blob):
    model = conv_net()
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "side"
    for position, output in ((0, "features"), (4, "scores")):
        model.graph.node[position].metadata_props.add(key=metadata.SOURCE_TYPE, value="Conv2D")
        model.graph.node[position].metadata_props.add(key=metadata.SOURCE_OUTPUT, value=output)
    with pytest.raises(RunError, match=f"^the operator Conv2D '{blob}' failed: Invalid input shape"):
        Program.of(model).run({"x": normal(1, 2, size, size)})


def test_running_out_of_memory_says_so():
    program = Program.of(parse("(int64[1] n) => (float[?] y) { [fill] y = ConstantOfShape(n) }"))
    with pytest.raises(RunError, match=r"'fill' failed.*smaller input"):
        program.run({"n": np.int64([2**58])})


def test_a_model_that_cannot_load_gives_a_message_without_source_paths():
    with pytest.raises(RunError, match="cannot load the operator Relu 'odd'") as caught:
        Program.of(parse("(int64[2] x) => (int64[2] y) { [odd] y = Relu(x) }"))
    assert ".cc:" not in str(caught.value)


def test_weights_too_large_for_one_message_go_through_external_data(monkeypatch):
    monkeypatch.setattr(preparation, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(files, "LARGEST_SINGLE_FILE", 0)
    weight, x = normal(64, 64), normal(2, 64)
    np.testing.assert_allclose(Program.of(dense(weight)).run({"x": x})["y"], (x @ weight).clip(0), 1e-4, 1e-5)


def test_the_timeline_has_operators_and_copies_inside_the_caller_s_span():
    with tracing.record() as trace:
        program = Program.of(conv_net(), use_webgpu(), fallback=["pool"])
        with tracing.span("step"):
            program.run({"x": normal(1, 2, 8, 8)})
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
        import devplace.runtime.ort"""
    environment |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stderr.strip() == expected
