import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest

import devplace
from devplace import Executor, Model, Net, Op, Stream, tracing
from devplace.errors import ConversionError, DataError, DevplaceError, GraphError, RunError, UsageError
from devplace.runtime import DeviceTensor, ExecutorCache, loaded
from tests.support.onnx_models import dense, normal, parse
from tests.support.webgpu import use_webgpu

DIGITS = Path(__file__).parents[2] / "sample_nets" / "digits"
WEIGHT = normal(6, 3)
FOREVER = 3600
LOOKUP = """(int64[N, K] index) => (float[N, K] y) <float[5] table = {0, 10, 20, 30, 40}> {
    [lookup] y = Gather(table, index)
}"""
DOUBLE = "(float[N] x) => (float[N] y) { y = Add(x, x) }"


def expected(x):
    return pytest.approx((x @ WEIGHT).clip(0), abs=1e-5)


def batch_sizes(trace):
    return [event["args"]["calls"] for event in trace.events if event["name"] == "batch"]


def linear_net():
    net = Net((Op.make("FC", ["x", "w", "b"], "h"), Op.make("Relu", "h", "y")))
    return Model(net).with_weights({"w": WEIGHT.T, "b": np.zeros(3, np.float32)})


@pytest.fixture(params=["cpu", "webgpu"])
def device(request):
    return use_webgpu() if request.param == "webgpu" else "cpu"


@pytest.mark.parametrize("form", ["folder", "files", "model", "placed", "proto", "onnx", "onnx by another name"])
def test_every_form_of_a_model_gives_caffe2_s_answer(form, tmp_path):
    model, options = devplace.load(DIGITS), {}
    if form.startswith("onnx"):
        source = tmp_path / ("mod\u00e8le 1.ONNX" if form == "onnx" else "model.bin")
        source.write_bytes(devplace.to_onnx(model).SerializeToString())
    elif form == "files":
        source, options = str(DIGITS / "predict_net.pbtxt"), {"init": DIGITS / "init_net.pb"}
    else:
        forms = {"folder": lambda _: DIGITS, "model": lambda model: model, "proto": devplace.to_onnx}
        source = forms.get(form, lambda model: devplace.place(model, "cuda:0"))(model)
    with Executor(source, device="cpu", **options) as executor:
        results = executor.run(np.load(DIGITS / "inputs.npz"))
        assert executor.row_dependence == ""
    np.testing.assert_allclose(results["prob"], np.load(DIGITS / "expected.npz")["prob"], 1e-4, 1e-6)


def test_a_placed_net_is_split_between_webgpu_and_the_cpu_as_placed():
    placed = devplace.place(devplace.load(DIGITS), "cuda:0", fallback=["MaxPool"])
    with Executor(placed, use_webgpu(), fallback=["Softmax"]) as executor:
        results, assignment = executor.run(np.load(DIGITS / "inputs.npz")), executor.assignment
    np.testing.assert_allclose(results["prob"], np.load(DIGITS / "expected.npz")["prob"], 1e-3, 1e-5)
    assert {node.op_type for node in assignment.nodes if node.actual == "cpu"} == {"MaxPool", "Softmax"}
    assert not assignment.differences


def test_a_detector_is_not_batched_and_gives_caffe2_s_answer_from_the_disk_cache_too(cache_folder):
    folder = DIGITS.with_name("detector")
    for _ in range(2):
        with Executor(folder, cache=False) as executor:
            results = executor.submit(np.load(folder / "inputs.npz")).result()
            assert executor.row_dependence
        for name, answer in np.load(folder / "expected.npz").items():
            np.testing.assert_allclose(results[name], answer, 1e-3, 1e-3)


@pytest.mark.parametrize(
    "spell",
    [np.float64, np.asfortranarray, np.ndarray.tolist, lambda x: x.astype(">f4"), lambda x: np.tile(x, 2)[:, :6]],
)
def test_arrays_in_any_form_give_the_same_result_each_time(spell):
    executor = Executor(dense(WEIGHT))
    for seed in range(2):
        x = normal(4, 6, seed=seed)
        assert executor.run({"x": spell(x)})["y"] == expected(x)
        assert executor.run({"x": spell(x)}, out={"y": np.empty((4, 3), np.float32)})["y"] == expected(x)


def test_values_are_checked_on_every_call_that_converts_them():
    executor = Executor(parse(LOOKUP))
    assert executor.run({"index": np.float64([[1]])})["y"] == 10
    with pytest.raises(DataError, match=r"'index' holds the value 1\.5"):
        executor.run({"index": np.float64([[1.5]])})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"'x' is missing. The model takes 'x' as float32\[N, 6\]"),
        ({"xx": normal(1, 6)}, "no input 'xx'. Did you mean 'x'"),
        ({"x": normal(1, 5)}, r"'x' has the shape \[1, 5\]"),
        ({"x": normal(6)}, "'x' .* lacks an axis"),
        ({"x": np.full((1, 6), "a")}, "'x' holds text"),
        ({"x": None}, "'x'"),
        (normal(1, 6), "by name"),
    ],
)
@pytest.mark.parametrize("make", [linear_net, lambda: dense(WEIGHT)])
def test_bad_inputs_are_named(make, inputs, message):
    with Executor(make()) as executor:
        with pytest.raises(DataError, match=message):
            executor.run(inputs)
        assert isinstance(executor.submit(inputs).exception(), DataError)


def test_a_caffe2_net_takes_other_ranks_and_fed_weights_as_caffe2_does():
    executor, x = Executor(linear_net()), normal(4, 6)
    assert executor.run({"x": x.reshape(4, 2, 3)})["y"] == expected(x)
    assert executor.run({"x": x, "w": -WEIGHT.T})["y"] == expected(-x)
    assert executor.run({"x": x})["y"] == expected(x)
    with pytest.raises(DataError):
        Executor(linear_net(), inputs={"x": ("float32", ("N", 6))}).run({"x": x.reshape(4, 2, 3)})


def test_a_net_that_does_not_tell_its_inputs_learns_them_from_each_call():
    executor = Executor(Model(Net((Op.make("Div", ["a", "b"], "c"),))))
    with pytest.raises(ConversionError, match="`inputs=`"):
        _ = executor.inputs
    assert executor.run({"a": np.int32([7]), "b": np.int32([2])})["c"].tolist() == [3]
    assert executor.run({"a": np.float32([[7]]), "b": np.float32([[2]])})["c"].tolist() == [[3.5]]


def test_any_value_of_an_onnx_model_can_be_the_output_and_defaults_can_be_fed():
    model = parse("(float[N] x, float[N] label, float k) => (float[N] e) { y = Mul(x, k) e = Sub(y, label) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2, np.float32), "k"))
    executor, x = Executor(model, outputs=["y"]), np.float32([1, 2])
    assert list(executor.inputs) == ["x"]
    assert executor.run({"x": x, "label": x})["y"].tolist() == [2, 4]
    assert executor.run({"x": x, "k": 5.0})["y"].tolist() == [5, 10]
    with pytest.raises(GraphError, match="'yy' is not a value"):
        Executor(model, outputs="yy")


def test_results_go_into_the_caller_s_buffers_and_are_otherwise_never_overwritten(device):
    executor, x, buffer = Executor(dense(WEIGHT), device), normal(2, 6), np.zeros((2, 3), np.float32)
    plain, kept = executor.run({"x": x})["y"], executor.run({"x": x}, keep_on_device=True)["y"]
    assert executor.run({"x": x}, out={"y": buffer})["y"] is buffer
    for options in ({}, {"keep_on_device": True}, {"out": {"y": buffer.copy()}}):
        executor.run({"x": -x}, **options)
    executor.close()
    assert [plain, kept.numpy(), buffer] == [expected(x)] * 3


def test_outputs_without_a_buffer_are_new_each_time(device):
    executor = Executor(parse("(float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Abs(x) }"), device)
    buffer = np.empty(2, np.float32)
    results = [executor.run({"x": np.float32([n, n])}, out={"z": buffer})["y"] for n in range(3)]
    assert [result.tolist() for result in results] == [[0, 0], [-1, -1], [-2, -2]]


def test_a_buffer_that_does_not_fit_or_overlaps_an_input_is_refused():
    executor, x = Executor(parse(DOUBLE)), np.ones(4, np.float32)
    for out in ({"y": x}, {"y": np.ones(3, np.float32)}, {"y": np.ones(4)}, {"z": x.copy()}, {"y": [0] * 4}):
        with pytest.raises((DataError, RunError)):
            executor.run({"x": x}, out=out)
    assert executor.run({"x": x}, out={"y": x.copy()})["y"].tolist() == [2] * 4


def test_tensors_stay_on_the_device_between_calls(device):
    executor = Executor(parse(DOUBLE), device)
    value = executor.to_device(np.float32([1, 2]))
    with tracing.record() as trace:
        for _ in range(3):
            value = executor.run({"x": value}, keep_on_device=True)["y"]
    assert isinstance(value, DeviceTensor)
    assert not [event for event in trace.events if event.get("cat") == "copy"]
    assert executor.submit({"x": value}).result()["y"].tolist() == [16, 32]


def test_waiting_calls_are_joined_by_shape_and_copied_at_once():
    reused = np.zeros((1, 2), np.int64)
    with tracing.record() as trace, Executor(parse(LOOKUP), max_delay=FOREVER) as executor:
        narrow = []
        for index in range(5):
            reused[:] = index
            narrow.append(executor.submit({"index": reused}))
        wide = [executor.submit({"index": np.full((rows, 3), rows)}) for rows in (1, 4)]
    assert batch_sizes(trace) == [5, 2]
    assert [future.result(0)["y"].tolist() for future in narrow] == [[[10 * index] * 2] for index in range(5)]
    assert [future.result(0)["y"].tolist() for future in wide] == [[[10] * 3], [[40] * 3] * 4]
    with pytest.raises(UsageError, match="closed"):
        executor.submit({"index": reused})


def test_a_request_that_fails_inside_the_model_fails_alone():
    with Executor(parse(LOOKUP), max_delay=FOREVER) as executor:
        futures = [executor.submit({"index": np.int64([[index]])}) for index in (1, 99, 3, 4)]
        assert futures[3].cancel()
    assert (futures[0].result()["y"], futures[2].result()["y"]) == (10, 30)
    with pytest.raises(RunError, match="Gather 'lookup' failed"):
        futures[1].result()


def test_rows_that_depend_on_each_other_are_run_call_by_call():
    model = parse("(float[N] x) => (float[N] y) { [mean] m = ReduceMean(x) y = Sub(x, m) }")
    with tracing.record() as trace, Executor(model, max_delay=FOREVER) as executor:
        futures = [executor.submit({"x": np.float32([start, start + 2])}) for start in (0, 100, 7)]
        assert [future.result(60)["y"].tolist() for future in futures] == [[-1, 1]] * 3
        assert "ReduceMean 'mean'" in executor.row_dependence
    assert batch_sizes(trace) == [1, 1, 1]


def test_a_call_whose_inputs_differ_in_rows_is_not_joined():
    model = parse("(float[N] a, float[M] b) => (float[?] y) { y = Add(a, b) }")
    with Executor(model, max_delay=FOREVER) as executor:
        first = executor.submit({"a": np.float32([1, 2]), "b": np.float32([10])})
        second = executor.submit({"a": np.float32([3]), "b": np.float32([20, 30])})
    assert (first.result()["y"].tolist(), second.result()["y"].tolist()) == ([11, 12], [23, 33])


def test_futures_serve_asyncio():
    async def main(executor):
        futures = [executor.submit({"x": np.float32([number])}) for number in range(3)]
        return await asyncio.gather(futures[0], futures[1], asyncio.wrap_future(futures[2]))

    assert [result["y"][0] for result in asyncio.run(main(Executor(parse(DOUBLE))))] == [0, 2, 4]


def test_sixteen_threads_with_bad_requests_and_evictions_each_get_their_own_answer(monkeypatch):
    monkeypatch.setattr(loaded, "_MAX_WORKSPACES", 4)
    models = [parse(LOOKUP.replace("{0,", f"{{{first},")) for first in range(3)]
    cache = ExecutorCache()
    shared = Executor(models[0], cache=cache, threads=1, max_pending=32)
    cache.max_bytes = cache.statistics.bytes

    def client(seed):
        rng, checks = random.Random(seed), []
        for turn in range(150):
            index = np.random.default_rng([seed, turn]).integers(5, size=(rng.randint(1, 3), rng.randint(1, 4)))
            if turn % 50 == 0:
                first = rng.randrange(3)
                with Executor(models[first], cache=cache, threads=1, disk_cache=False) as own:
                    checks.append((own.submit({"index": index}), np.where(index, index * 10, first)))
            bad = rng.choice([None] * 8 + [index + 5, index.ravel()[:1, None, None]])
            checks.append(
                (shared.submit({"index": index if bad is None else bad}), index * 10 if bad is None else None)
            )
        for future, answer in checks:
            if answer is None:
                assert isinstance(future.exception(), DevplaceError)
            else:
                np.testing.assert_array_equal(future.result()["y"], answer)

    with shared, ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))
    assert cache.statistics.evictions >= 2
    assert cache.statistics.entries == 1


def test_work_on_a_stream_runs_in_order_and_an_event_orders_two_streams(device):
    executor, first, second = Executor(parse(DOUBLE), device), Stream(device), Stream(device)
    gate = threading.Event()
    buffers = [executor.to_device(np.float32([1])), *(DeviceTensor.zeros([1], "float32", device) for _ in range(2))]
    first.submit(gate.wait, 60)
    with devplace.stream(first):
        for source, target in pairwise(buffers):
            executor.submit({"x": source}, out={"y": target})
        ready = first.record_event()
    with devplace.stream(second):
        assert executor.run({"x": buffers[2]})["y"] == 0
        second.wait_event(ready)
        last = executor.submit({"x": buffers[2]})
    assert (ready.query(), last.done()) == (False, False)
    gate.set()
    executor.close()
    assert last.result(0)["y"] == 8


def test_an_error_on_a_stream_surfaces_on_the_future_and_at_synchronisation(device):
    executor = Executor(parse(DOUBLE), device)
    with devplace.stream(Stream(device)) as queue:
        failed, fine = executor.submit({"z": 1}), executor.submit({"x": np.float32([2])})
    with pytest.raises(DataError, match="'z'"):
        queue.synchronize()
    assert isinstance(failed.exception(), DataError)
    assert fine.result()["y"] == 4


def test_threads_can_share_webgpu():
    executors = [Executor(dense(WEIGHT), use_webgpu(), cache=False) for _ in range(2)]

    def client(seed):
        x, executor = normal(2, 6, seed=seed), executors[seed % 2]
        assert executor.run({"x": executor.to_device(x)}, keep_on_device=True)["y"].numpy() == expected(x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(60)))


def test_the_scope_gives_the_default_device():
    with devplace.device_scope(use_webgpu()):
        assert Executor(parse(DOUBLE)).assignment.counts == {"webgpu": 1}


@pytest.mark.parametrize("device", [0, ""])
def test_only_none_stands_for_the_default_device(device):
    for make in (
        lambda: Executor(linear_net(), device),
        lambda: Stream(device),
        lambda: devplace.Trainer(linear_net(), {}, device=device),
    ):
        with pytest.raises(DevplaceError, match="cannot read the device"):
            make()


def test_a_fed_weight_that_does_not_fit_says_why():
    with pytest.raises(DataError, match=r"cannot feed the weight 'w'.*float32\[3, 5\]"):
        Executor(linear_net()).run({"x": normal(2, 6), "w": normal(3, 5)})
