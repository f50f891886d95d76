import collections
import os
import pickle
import zipfile

import numpy as np
import pytest

from devplace import load
from devplace.errors import DevplaceWarning, FileError
from devplace.net import Model, Net, Op, limits, minidb
from devplace.net.pickles import read_pickled_arrays
from tests.support.formats import NET_FIXTURES, assert_same, minidb_bytes, small_model, written
from tests.support.real_caffe2 import run_in_caffe2

CHECKPOINT = NET_FIXTURES / "checkpoint.minidb"


@pytest.fixture
def any_net(tmp_path):
    return written(tmp_path / "net.pbtxt", 'op { type: "Relu" input: "x" output: "y" }')


def records_of(path):
    content = path.read_bytes()
    return {content[r.key_start : r.start]: content[r.start : r.end] for r in minidb.records(content, "")}


def test_a_checkpoint_holds_what_caffe2_loads(any_net):
    model = load(any_net, CHECKPOINT)
    expected = dict(np.load(NET_FIXTURES / "checkpoint.npz"))
    assert set(model.weights) == set(expected)
    for name, array in expected.items():
        assert_same(model.weights[name], array)
    makers = {op.outputs[0]: op for op in model.init.ops}
    assert (makers["quantized"].args["Y_scale"], makers["quantized"].args["Y_zero_point"]) == (0.5, 9)
    assert makers["mutex"].type == "CreateMutex"


def test_a_training_net_gets_the_mutex_that_its_weights_lack(tmp_path):
    Model(Net((Op.make("AtomicIter", ["lock", "step"], "step"),))).save(tmp_path)
    np.savez(tmp_path / "w.npz", step=np.array([41]))
    assert run_in_caffe2(load(tmp_path, tmp_path / "w.npz"), {}, ["step"])["step"] == [42]


def test_segments_may_come_in_any_order_but_must_all_come(any_net, tmp_path):
    records = dict(reversed(records_of(CHECKPOINT).items()))
    weights = load(any_net, written(tmp_path / "db", minidb_bytes(records))).weights
    assert_same(weights["segmented"], np.load(NET_FIXTURES / "checkpoint.npz")["segmented"])
    for lost in (b"segmented#%3", b"segmented#%12"):
        rest = {key: value for key, value in records.items() if key != lost}
        with pytest.raises(FileError, match=r"truncated.*'segmented'"):
            load(any_net, written(tmp_path / "db", minidb_bytes(rest)))


def test_a_predictor_export_is_a_whole_model():
    model = load(NET_FIXTURES / "predictor.minidb")
    recorded = np.load(NET_FIXTURES / "predictor.npz")
    assert [op.type for op in model.net.ops] == ["FC", "Softmax"]
    assert model.net.external_outputs == ("prob",)
    assert [op.outputs for op in model.init.ops] == [("fc_w",), ("fc_b",)]
    for name in ("fc_w", "fc_b"):
        assert_same(model.weights[name], recorded[name])


def test_a_predictor_export_that_lost_its_last_record(tmp_path):
    records = records_of(NET_FIXTURES / "predictor.minidb")
    records.popitem()
    with pytest.raises(FileError, match="truncated: it lacks the weight 'fc_b'"):
        load(written(tmp_path / "db", minidb_bytes(records)))


@pytest.mark.parametrize("protocol", range(3))
def test_pickles_from_python_2(any_net, protocol):
    weights = load(any_net, NET_FIXTURES / f"detectron_{protocol}.pkl").weights
    expected = {
        "big_endian": np.array([1, 2], "f"),
        "conv1_b": np.array([1.5, -2], "f"),
        "conv1_w": np.arange(24, dtype="f").reshape(2, 3, 2, 2) - 200.5,
        "fortran": np.arange(6, dtype="i4").reshape(2, 3),
        "lr": np.array(0.25, "f"),
    }
    assert list(weights) == list(expected)
    for name, array in expected.items():
        assert_same(weights[name], array)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("container", [dict, collections.OrderedDict])
def test_pickles_from_python_3(any_net, tmp_path, protocol, container):
    arrays = {"é": np.arange(-3, 3, dtype="f").reshape(2, 3), "t": np.arange(6).reshape(2, 3).T, "e": np.ones(0, "f")}
    content = pickle.dumps(container(arrays, other=[{1}, frozenset("a"), None, 1.5, {2: ()}]), protocol)
    weights = load(any_net, written(tmp_path / "weights", content)).weights
    assert list(weights) == list(arrays)
    for name, array in arrays.items():
        assert_same(weights[name], array)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_runs_nothing(any_net, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(FileError, match=r"refused: .*mkdir"):
        load(any_net, written(tmp_path / "w.pkl", pickle.dumps({"blobs": MakesAFolder()}, protocol)))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"}r\xff\xff\xff\x7f.", "not of a dict of NumPy arrays"),
        (b"\x96" + (2**40).to_bytes(8, "little") + b"x.", "damaged"),
        (b"})" + b"2\x86" * 80 + b"Ns.", "keys are not names"),
        (b"cnumpy\ndtype\n}b.", "sets the state"),
        (b"cnumpy\ndtype\n)\x81.", "objects other than arrays"),
        (b"N0" * 300 + b"N.", "steps, which is the limit"),
    ],
    ids=["huge memo", "huge bytearray", "endless hash", "changes a class", "makes an instance", "too long"],
)
def test_pickles_that_would_cost_too_much(monkeypatch, content, message):
    monkeypatch.setattr(limits, "MAX_PARTS", 200)
    with pytest.raises(FileError, match=message):
        read_pickled_arrays(b"\x80\x05" + content, "w.pkl")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("in_net", "in_file"), [("", ""), ("gpu_0/", ""), ("", "gpu_0/")])
def test_npz_weights_with_or_without_the_first_replicas_scope(tmp_path, save, in_net, in_file):
    Model(small_model(in_net).net).save(tmp_path)
    save(
        tmp_path / "w.npz", **{name: np.array(array, order="F") for name, array in small_model(in_file).weights.items()}
    )
    assert load(tmp_path, tmp_path / "w.npz") == small_model(in_net)


def test_the_parts_of_a_weight_follow_its_name(tmp_path):
    Model(Net((Op.make("Relu", "gpu_0/w", "y"),))).save(tmp_path)
    np.savez(tmp_path / "w.npz", w=np.ones(2, "f2"))
    assert list(load(tmp_path, tmp_path / "w.npz").weights) == ["gpu_0/w"]


def test_float64_weights_become_float32(any_net, tmp_path):
    np.savez(tmp_path / "w.npz", w=np.array([0.1]))
    with pytest.warns(DevplaceWarning, match="'w'.*float32"):
        assert_same(load(any_net, tmp_path / "w.npz").weights["w"], np.array([0.1], "f"))


def test_an_npz_is_never_unpickled(any_net, tmp_path):
    np.savez(tmp_path / "w.npz", w=np.array([{}], object))
    with pytest.raises(FileError, match=r"'w'.*pickled"):
        load(any_net, tmp_path / "w.npz")


def test_the_limit_on_unpacking(any_net, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_INFLATED_BYTES", 1000)
    np.savez_compressed(tmp_path / "w.npz", w=np.zeros(1000, "f"))
    with pytest.raises(FileError, match="which is the limit"):
        load(any_net, tmp_path / "w.npz")


def test_a_header_cannot_ask_for_more_than_the_file_has(any_net, tmp_path):
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive, archive.open("w.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)})
    with pytest.raises(FileError, match="truncated"):
        load(any_net, tmp_path / "w.npz")
