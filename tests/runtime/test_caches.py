import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import devplace
from devplace import Executor, Model, Net, Op, tracing
from devplace.errors import DevplaceWarning, FileError, UsageError
from devplace.export.rules import RULES
from devplace.runtime import DiskCache, ExecutorCache, loading
from devplace.runtime.cache import keys
from tests.support.onnx_models import conv_net, dense, normal, parse
from tests.support.webgpu import use_webgpu

pytestmark = pytest.mark.usefixtures("cache_folder")

DIGITS = Path(__file__).parents[2] / "sample_nets" / "digits"
X = normal(2, 64)
WEIGHT = normal(64, 64, seed=1)


def scaler(weight=2.0, then="Relu", **arguments):
    net = Net((Op.make("Mul", ["x", "w"], "h", broadcast=1), Op.make(then, "h", "y", **arguments)))
    return Model(net).with_weights({"w": np.float32([weight])})


def from_disk(model, **options):
    """An executor that shares no memory with earlier ones, and whether the disk cache had its model."""
    with tracing.record() as trace:
        executor = Executor(model, cache=False, **options)
    return executor, any(event["name"] == "disk cache hit" for event in trace.events)


def assert_dense(executor, weight):
    np.testing.assert_allclose(executor.run({"x": X})["y"], (X @ weight).clip(0), 1e-4, 1e-4)


def test_a_plugin_that_a_rule_file_reaches_keeps_its_net_out_of_the_disk_cache(tmp_path, monkeypatch):
    rules = {"OldGain": {"matcher": "Gain"}, "OlderGain": {"matcher": "OldGain"}, "Rectify": {"matcher": "Relu"}}
    (tmp_path / "rules.json").write_text(json.dumps({"version": 1, "rules": rules}))
    options = {**BASE, "rules": [tmp_path / "rules.json"]}
    for factor in (2, 3):
        monkeypatch.setitem(RULES._entries, "Gain", lambda op, x, factor=factor: x * factor)
        executor, _ = from_disk(scaler(then="OlderGain"), **options)
        assert executor.run({"x": np.float32([1])})["y"] == 2 * factor
    assert [from_disk(scaler(then="Rectify"), **options)[1] for _ in range(2)] == [False, True]


BASE = {"inputs": {"x": ("float32", ("N",))}}
CHANGES = {
    "graph": (scaler(then="Negative"), BASE, [2, -4]),
    "argument": (scaler(then="LeakyRelu", alpha=0.5), BASE, [-1, 4]),
    "weights": (scaler(3.0), BASE, [0, 6]),
    "rank": (scaler(), {"inputs": {"x": ("float32", ("N", 1))}}, [[0], [4]]),
    "outputs": (scaler(), {**BASE, "outputs": ["h"]}, [-2, 4]),
    "int8": (scaler(), {**BASE, "int8": "qdq"}, [0, 4]),
    "device": (scaler(), {**BASE, "device": "webgpu"}, [0, 4]),
    "fallback": (scaler(), {**BASE, "fallback": ["Relu"]}, [0, 4]),
    "device options": (devplace.place(scaler(), "cuda:0"), BASE, [0, 4]),
}


@pytest.mark.parametrize("part", [*CHANGES, "library_versions", "hardware"])
def test_a_change_to_any_part_of_the_key_misses_both_caches(part, monkeypatch):
    model, options, answer = CHANGES.get(part, (scaler(), BASE, [0, 4]))
    if part == "device":
        use_webgpu()
    memory = ExecutorCache()
    for _ in range(2):
        Executor(scaler(), cache=memory, **BASE)
    assert (memory.statistics[:2], len(DiskCache().entries())) == ((1, 1), 1)
    if part not in CHANGES:
        monkeypatch.setattr(keys, part, lambda: ("another",))
    (result,) = Executor(model, cache=memory, **options).run({"x": np.float32([-1, 2])}).values()
    assert result.tolist() == answer
    assert (memory.statistics[:2], len(DiskCache().entries())) == ((1, 2), 2)


def test_input_dtypes_and_rule_files_are_in_the_key(tmp_path):
    model = Model(Net((Op.make("Twist", "x", "y"),)))
    rules = tmp_path / "rules.json"
    for dtype, target, answer in (("float32", "Neg", 2), ("int32", "Neg", 2), ("int32", "Sign", -1)):
        rules.write_text(json.dumps({"version": 1, "rules": {"Twist": {"target": target}}}))
        result = Executor(model, inputs={"x": (dtype, (1,))}, rules=[rules]).run({"x": [-2]})["y"]
        assert (result.dtype, result.tolist()) == (dtype, [answer])


def test_the_number_of_threads_needs_a_new_session_but_no_new_conversion():
    memory = ExecutorCache()
    for threads in (1, 2):
        Executor(dense(WEIGHT), cache=memory, threads=threads)
    assert (memory.statistics.entries, len(DiskCache().entries())) == (2, 1)


def test_a_proto_that_is_changed_in_place_is_another_model():
    proto = dense(WEIGHT)
    earlier = Executor(proto)
    proto.graph.initializer[0].raw_data = (-WEIGHT).tobytes()
    assert_dense(Executor(proto), -WEIGHT)
    assert_dense(earlier, WEIGHT)


@pytest.mark.parametrize("form", ["net", "onnx", "external data"])
def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_another_model(form, tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(keys, "_SETTLED_SECONDS", 0.02)
    folder = tmp_path / "model"
    path = folder if form == "net" else folder / "model.onnx"

    def write(weight, target):
        target.mkdir()
        if form == "net":
            net = Net((Op.make("FC", ["x", "w", "b"], "h"), Op.make("Relu", "h", "y")))
            Model(net).with_weights({"w": weight.T, "b": np.zeros(64, np.float32)}).save(target)
        else:
            onnx.save(dense(weight), target / path.name, save_as_external_data=form != "onnx", location="weights")

    write(WEIGHT, folder)
    write(-WEIGHT, tmp_path / "next")
    threading.Event().wait(0.05)
    assert_dense(Executor(path), WEIGHT)
    assert from_disk(path)[1]
    for file in folder.iterdir():
        status, content = file.stat(), (tmp_path / "next" / file.name).read_bytes()
        if content != file.read_bytes():
            file.write_bytes(content)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    threading.Event().wait(0.05)
    assert_dense(Executor(path), -WEIGHT)


def test_a_large_settled_file_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_SETTLED_SECONDS", -1)
    (path := tmp_path / "weights").write_bytes(bytes(2 << 20))
    first = keys.file_digest(path, DiskCache())
    monkeypatch.delattr(keys.hashlib, "file_digest")
    assert keys.file_digest(path, DiskCache()) == first


def test_a_file_that_changes_while_it_is_converted_is_not_cached(tmp_path, monkeypatch):
    onnx.save(dense(WEIGHT), path := tmp_path / "model.onnx")
    convert = loading.ModelLoader._convert
    monkeypatch.setattr(loading.ModelLoader, "_convert", lambda *a: onnx.save(dense(-WEIGHT), path) or convert(*a))
    with pytest.raises(FileError, match="has changed"):
        Executor(path, cache=False)
    assert not DiskCache().entries()


def test_the_least_recently_used_model_is_evicted_and_goes_on_working():
    memory = ExecutorCache()
    first, second, third = (dense(WEIGHT * factor) for factor in (1, 2, 3))
    Executor(first, cache=memory)
    memory.max_bytes = 2 * memory.statistics.bytes
    evicted = Executor(second, cache=memory)
    for model in (first, third, first):
        Executor(model, cache=memory)
    assert memory.statistics == (2, 3, 1, 2, memory.max_bytes)
    assert_dense(evicted, WEIGHT * 2)


def test_invalidation_empties_both_caches():
    memory = ExecutorCache()
    executor = Executor(dense(WEIGHT), cache=memory)
    executor.invalidate()
    assert (memory.statistics.entries, memory.statistics.bytes, DiskCache().entries()) == (0, 0, [])
    assert_dense(executor, WEIGHT)


def test_threads_that_miss_together_load_once():
    memory, model = ExecutorCache(), dense(WEIGHT)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: Executor(model, cache=memory), range(8)))
    assert memory.statistics[:2] == (7, 1)


def test_a_model_that_draws_random_numbers_starts_afresh_in_each_executor():
    model = parse("(float[4] x) => (float[4] y) { y = RandomUniformLike<seed=1.0>(x) }")
    first, second = (Executor(model).run({"x": np.zeros(4)})["y"].tolist() for _ in range(2))
    assert first == second


def test_only_seeded_random_fills_are_stored(tmp_path):
    init = Net((Op.make("GaussianFill", (), "w", shape=[4]),))
    Model(Net((Op.make("Relu", "w", "y"),)), init).save(tmp_path / "net")
    model = devplace.load(tmp_path / "net")
    for source in (tmp_path / "net", model):
        Executor(source, cache=False, outputs=["y"])
    assert not DiskCache().entries()
    for seed in (1, 2):
        seeded = devplace.load(tmp_path / "net", seed=seed)
        np.testing.assert_array_equal(Executor(seeded).run({})["y"], seeded.weights["w"].clip(0))
    assert len(DiskCache().entries()) == 2


def test_a_conversion_s_warning_is_repeated_on_a_hit():
    model = devplace.load(DIGITS)
    *rest, last = model.net.ops
    odd = replace(model, net=replace(model.net, ops=(*rest, last.with_args(axes=1))))
    for is_warm in (False, True):
        with pytest.warns(DevplaceWarning, match="axes"):
            assert from_disk(odd)[1] == is_warm


def test_a_net_that_does_not_tell_its_inputs_is_not_read_again(monkeypatch):
    model, feeds = Model(Net((Op.make("Div", ["a", "b"], "c"),))), {"a": np.int32([7]), "b": np.int32([2])}
    Executor(model, cache=False).run(feeds)
    monkeypatch.delattr(loading.ModelLoader, "_convert")
    assert Executor(model, cache=False).run(feeds)["c"].tolist() == [3]


def test_placement_holds_on_a_hit():
    x, options = normal(1, 2, 8, 8), {"device": use_webgpu(), "fallback": ["norm"]}
    (cold, _), (warm, is_hit) = from_disk(conv_net(), **options), from_disk(conv_net(), **options)
    assert is_hit
    assert [node.name for node in warm.assignment.nodes if node.actual == "cpu"] == ["norm"]
    np.testing.assert_array_equal(warm.run({"x": x})["y"], cold.run({"x": x})["y"])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["entry.json", "model.onnx", "model.onnx.data"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 10)])
def test_a_damaged_entry_is_rebuilt(name, damage, cache_folder):
    from_disk(dense(WEIGHT))
    (path,) = cache_folder.glob(f"*/{name}")
    damage(path)
    for is_whole in (False, True):
        executor, is_hit = from_disk(dense(WEIGHT))
        assert is_hit == is_whole
        assert_dense(executor, WEIGHT)


def test_the_disk_cache_keeps_to_its_size_by_dropping_the_least_recently_used(cache_folder):
    first, second, third = (dense(WEIGHT * factor) for factor in (1, 2, 3))
    from_disk(first)
    disk = DiskCache(max_bytes=int(2.5 * DiskCache().entries()[0].bytes))
    from_disk(second, disk_cache=disk)
    for entry in cache_folder.iterdir():
        os.utime(entry, (0, 0))
    assert [from_disk(model, disk_cache=disk)[1] for model in (first, third, first, second)] == [1, 0, 1, 0]
    assert len(disk.entries()) == 2
    from_disk(dense(normal(64, 1024)), disk_cache=disk)
    assert len(disk.entries()) == 2


def test_a_cache_that_is_off_or_cannot_be_written_does_not_stop_a_run(cache_folder, monkeypatch):
    assert_dense(Executor(dense(WEIGHT), cache=False, disk_cache=False), WEIGHT)
    with monkeypatch.context() as patch:
        patch.setenv("DEVPLACE_NO_CACHE", "1")
        assert_dense(Executor(dense(WEIGHT), cache=False), WEIGHT)
    assert not cache_folder.exists()
    cache_folder.write_text("a file is in the way")
    assert_dense(Executor(dense(WEIGHT), cache=False), WEIGHT)


def test_a_full_disk_leaves_no_entry(cache_folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (WEIGHT.nbytes // 2, limits[1]))
    try:
        executor = Executor(dense(WEIGHT), cache=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_dense(executor, WEIGHT)
    assert not list(cache_folder.iterdir())


def test_the_size_is_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("DEVPLACE_CACHE_SIZE", "1.5 GB")
    assert DiskCache().max_bytes == 1_500_000_000
    monkeypatch.setenv("DEVPLACE_CACHE_SIZE", "lots")
    with pytest.raises(UsageError, match="DEVPLACE_CACHE_SIZE"):
        DiskCache()


def test_processes_share_the_cache_and_a_hit_does_not_import_onnx(cache_folder, tmp_path):
    script = """if True:
        import sys, numpy, devplace
        folder = sys.argv[1]
        prob = devplace.Executor(folder).run(numpy.load(f"{folder}/inputs.npz"))["prob"]
        numpy.testing.assert_allclose(prob, numpy.load(f"{folder}/expected.npz")["prob"], 1e-4, 1e-6)
        print("onnx" in sys.modules, end="")"""

    def run(folder):
        return subprocess.run([sys.executable, "-c", script, folder], stdout=subprocess.PIPE, check=True).stdout

    with ThreadPoolExecutor(2) as pool:
        assert b"True" in list(pool.map(run, [DIGITS] * 2))
    assert len(list(cache_folder.iterdir())) == 1
    assert run(shutil.copytree(DIGITS, tmp_path / "a copy")) == b"False"


def test_each_precision_has_its_own_entry():
    model, results = dense(WEIGHT), {}
    for precision in ("float32", "float16", "float32", "float16"):
        executor, was_cached = from_disk(model, precision=precision)
        assert was_cached == (precision in results)
        y = executor.run({"x": X})["y"]
        np.testing.assert_array_equal(results.setdefault(precision, y), y, strict=True)
    assert 0 < np.abs(results["float16"] - results["float32"]).max() < 0.05
    with pytest.raises(UsageError, match="one of float32, tf32, float16"):
        Executor(model, precision="half")
