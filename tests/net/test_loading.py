"""The forms in which a model comes: folders under any names, databases, plans, bytes and messages."""

import pickle
import shutil
import warnings

import lmdb
import numpy as np
import onnx
import pytest
from google.protobuf import empty_pb2

from devplace import DevplaceWarning, Executor, Model, Net, Op, load
from devplace.errors import FileError, UsageError
from devplace.net import minidb
from devplace.net.schema import BlobProto, NetDef, PlanDef
from tests.support.formats import DATA_FIXTURES, NET_FIXTURES, minidb_bytes, small_model, written

NET, INIT = (message.SerializeToString() for message in small_model().to_netdefs())
RELU = Net((Op.make("Relu", "x", "y"),))


def folder_of(folder, files):
    for name, content in files.items():
        written(folder / name, content)
    return folder


def as_lmdb(source, folder):
    content = source.read_bytes()
    with lmdb.open(str(folder), map_size=1 << 22) as database, database.begin(write=True) as change:
        for key_start, start, end in minidb.records(content, ""):
            change.put(content[key_start:start], content[start:end])
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"mnist_predict_net.pb": NET, "mnist_init_net.pb": INIT},
        {"onnx-predict.pb": NET, "onnx-init.pb": INIT, "synset.txt": "cat\ndog\n"},
        {"predict_net.pb": NET, "exec_net.pb": INIT},
        {"resnet.pb": NET, "resnet.pbtxt": str(NetDef.FromString(NET)), "resnet_init.pb": INIT},
        {"squeezenet.pb": NET, "init_net.pb": INIT, "train.minidb": (DATA_FIXTURES / "train.minidb").read_bytes()},
        {"model.netdef": NET, "init_model.netdef": INIT},
        {"config.pbtxt": 'platform: "caffe2_netdef"', "1/model.netdef": NET, "1/init_model.netdef": INIT},
    ],
    ids=lambda files: next(iter(files)),
)
def test_folders_as_people_name_them(tmp_path, files):
    with warnings.catch_warnings(action="error"):
        assert load(folder_of(tmp_path, files)) == small_model()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.pb": INIT, "b.pb": NET}, "a.pb is taken for the weights of b.pb"),
        ({"predict_net.pb": NET, "train_init_net.pb": INIT}, "train_init_net.pb is taken"),
        ({"9/model.netdef": b"", "10/model.netdef": NET, "10/init_model.netdef": INIT}, "2 versions, and 10 is taken"),
    ],
)
def test_a_choice_that_names_do_not_settle_is_shown(tmp_path, files, words):
    with pytest.warns(DevplaceWarning, match=words):
        assert load(folder_of(tmp_path, files)) == small_model()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"train_net.pb": NET, "deploy_net.pb": NET, "init.pb": INIT}, "several nets: deploy_net.pb, train_net.pb"),
        ({"net.pb": NET, "param_init_net.pb": INIT, "final.pkl": pickle.dumps({})}, "final.pkl, param_init_net.pb"),
        ({"net.pb": NET, "init.pb": b"<html>"}, "init.pb is an HTML page"),
        ({"CURRENT": b""}, "LevelDB"),
    ],
)
def test_folders_that_need_the_users_word(tmp_path, files, words):
    with pytest.raises(FileError, match=words):
        load(folder_of(tmp_path, files))


def test_given_weights_settle_a_folder_with_several(tmp_path):
    folder_of(tmp_path, {"net.pb": NET, "a_init.pb": b"", "b_init.pb": INIT})
    assert load(tmp_path, tmp_path / "b_init.pb") == load(tmp_path, INIT) == small_model()


@pytest.mark.parametrize("content", [b"", b"\r\n", b"# no weights\n"])
def test_an_empty_init_net_serves_only_a_net_without_weights(tmp_path, content):
    init = written(tmp_path / "init.pb", content)
    assert load(Model(RELU).to_netdefs()[0], init) == Model(RELU)
    with pytest.raises(FileError, match=r"init\.pb is empty, but the net needs the weights 'fc_w'"):
        load(NET, init)


def test_an_lmdb_holds_what_a_minidb_does(tmp_path):
    net = Model(RELU).to_netdefs()[0]
    expected = load(net, NET_FIXTURES / "checkpoint.minidb").init.ops
    folder = as_lmdb(NET_FIXTURES / "checkpoint.minidb", tmp_path / "epoch_3")
    assert set(load(net, folder).init.ops) == set(load(net, folder / "data.mdb").init.ops) == set(expected)
    predictor = load(as_lmdb(NET_FIXTURES / "predictor.minidb", tmp_path / "predictor"))
    assert predictor.net == load(NET_FIXTURES / "predictor.minidb").net
    with pytest.raises(FileError, match="is a dataset"):
        load(as_lmdb(DATA_FIXTURES / "train.minidb", tmp_path / "data"))


@pytest.mark.parametrize(
    ("weights", "kind"),
    [
        (minidb_bytes({b"x": BlobProto(type="QTensor", content=b"1").SerializeToString()}), "a QTensor"),
        (pickle.dumps({"x": [1.0], "other": np.ones(1, "f")}), "a Python list"),
    ],
    ids=["checkpoint", "pickle"],
)
def test_a_blob_that_is_left_out_is_named_if_the_net_reads_it(weights, kind):
    with pytest.warns(DevplaceWarning, match=f"reads 'x', which is left out, as it is {kind}"):
        load(Model(RELU).to_netdefs()[0], weights)
    with warnings.catch_warnings(action="error"):
        load(Model(Net((Op.make("Relu", "v", "y"),))).to_netdefs()[0], weights)


def test_two_values_for_one_argument_are_pointed_out():
    with pytest.warns(DevplaceWarning, match="two values for 'scale'"):
        load(b'op { type: "Scale" input: "x" output: "y" arg { name: "scale" f: 1 } arg { name: "scale" f: 2 } }')


def test_bytes_and_messages_of_any_class_go_in_and_come_out(tmp_path):
    # This class knows none of the fields, and so stands for any other copy of the schema.
    foreign = small_model().to_netdefs(empty_pb2.Empty)
    assert [message.SerializeToString() for message in foreign] == [NET, INIT]
    text = str(NetDef.FromString(NET)).encode()
    for net, init in (foreign, (NET, bytearray(INIT)), (text, written(tmp_path / "weights", INIT))):
        assert load(net, init=init) == small_model()
    assert load(*Model(RELU).to_netdefs()) == Model(RELU)


def test_what_is_no_net_def_is_named():
    with pytest.raises(UsageError, match=r"NetDef, call devplace\.load"):
        Model(NetDef.FromString(NET))
    with pytest.raises(FileError, match="is an ONNX model"):
        load(onnx.ModelProto(ir_version=8, producer_name="pytorch"))
    with pytest.raises(FileError, match="swapped"):
        load(INIT, NET)


@pytest.mark.parametrize("name", ["plan.pb", "plan.pbtxt"])
def test_a_plan_gives_the_named_net_after_its_set_up(name):
    with pytest.raises(FileError, match=r"several nets: 'train', 'test'\. Choose"):
        load(NET_FIXTURES / name)
    with pytest.raises(FileError, match="Did you mean 'test'"):
        load(NET_FIXTURES / name, net="tests")
    assert "FCGradient" in [op.type for op in load(NET_FIXTURES / name, net="train").net.ops]
    with pytest.warns(DevplaceWarning, match="runs 'train' before 'test', and that writes 'y_w'"):
        model = load(NET_FIXTURES / name, net="test")
    recorded = np.load(NET_FIXTURES / "plan.npz")
    with Executor(model, disk_cache=False) as executor:
        np.testing.assert_allclose(executor.run({"x": recorded["x"]})["z"], recorded["z"], rtol=1e-5)


def test_a_plan_with_one_net_needs_no_choice(tmp_path):
    net, init = small_model().to_netdefs()
    init.name = "init"
    plan = PlanDef(network=[net, init], execution_step=[{"network": ["init"]}, {"network": ["small"], "num_iter": 5}])
    for model in (load(plan), load(written(tmp_path / "plan.pb", plan.SerializeToString()).parent)):
        assert (model.net, model.init.ops) == (small_model().net, small_model().init.ops)
    with pytest.raises(UsageError, match="no PlanDef"):
        load(NET, net="other")
    with pytest.raises(FileError, match="PlanDef, not an init net"):
        load(NET, shutil.copy(NET_FIXTURES / "plan.pb", tmp_path))
