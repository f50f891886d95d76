import gzip
import io
import tarfile

import numpy as np
import pytest

from devplace import load
from devplace.errors import DevplaceWarning, FileError
from devplace.net import Model, Net, Op
from devplace.net.schema import TensorProtos
from tests.support.formats import DATA_FIXTURES, NEAR_MISSES, NET_FIXTURES, field, small_model, written


@pytest.fixture
def files(tmp_path_factory):
    # The test's own folder has the test's name in it, and so the very words that are looked for.
    folder = tmp_path_factory.mktemp("model")
    small_model().save(folder)
    return folder / "predict_net.pb", folder / "init_net.pb"


def saved(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("predict_net.pb"))


A_NET = (NET_FIXTURES / "fills.pb").read_bytes()
OTHER_FILES = [
    *NEAR_MISSES.items(),
    ("empty", b" \r\n"),
    ("empty", b"# nothing yet\n"),
    ("Caffe 1", b'name: "LeNet"\nlayer {\n name: "conv1"\n type: "Convolution"\n}\n'),
    ("Caffe 1", b'name: "AlexNet"\ninput: "data"\ninput_dim: 10\n'),
    ("Caffe 1", field(1, b"LeNet") + b"\xa2\x06\x07" + field(1, b"conv1")),
    ("Caffe 1", field(1, b"VGG") + field(2, field(2, b"data") + field(4, b"conv1") + b"\x28\x04")),
    ("ONNX model", b"\x08\x0a" + field(2, b"pytorch") + field(7, field(2, b"graph"))),
    ("TensorProtos", TensorProtos(protos=[{"dims": [2], "float_data": [1, 2]}]).SerializeToString()),
    ("dataset", (DATA_FIXTURES / "train.minidb").read_bytes()),
    ("dataset", saved(np.save, np.ones(3))),
    ("gzip archive", gzip.compress(A_NET, mtime=0)),
    ("tar archive", saved(tar)),
    ("image", b"\x89PNG\r\n\x1a\n" + bytes(20)),
    ("not a Caffe2 net", bytes(100)),
    ("not a Caffe2 net", b"404: Not Found"),
    ("not a Caffe2 net", b'{"error": "denied"}'),
    ("has no type", b'op { input: "x" }'),
    ("not UTF-8", field(2, field(2, b"\xff") + field(4, b"Relu"))),
]


@pytest.mark.parametrize(("words", "content"), OTHER_FILES, ids=[words for words, _ in OTHER_FILES])
@pytest.mark.parametrize("position", [0, 1], ids=["net", "init"])
def test_other_files_are_named(files, words, content, position):
    written(files[position], content)
    with pytest.raises(FileError, match=f"{files[position].name} .*{words}") as caught:
        load(*files)
    assert len(str(caught.value).replace(str(files[position]), "")) < 200


@pytest.mark.parametrize(
    "content",
    [
        field(1, b"a name of some length, like real ones") + field(2, field(4, b"Relu") + field(10, b"x" * 2000)),
        (NET_FIXTURES / "predictor.minidb").read_bytes(),
        (NET_FIXTURES / "detectron_2.pkl").read_bytes(),
        saved(np.savez, fc_w=np.ones(20, "f")),
    ],
    ids=["net", "minidb", "pickle", "npz"],
)
def test_a_file_cut_anywhere_is_called_truncated(files, content):
    for end in (3, 6, 10, 25, *range(50, len(content), 53), len(content) - 1):
        with pytest.raises(FileError, match="truncated"):
            load(files[0], written(files[1], content[:end]))


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (NET_FIXTURES / "checkpoint.minidb", "checkpoint.*`init=`"),
        (NET_FIXTURES / "detectron_2.pkl", "pickle.*`init=`.*convert_pkl_to_pb"),
        (DATA_FIXTURES / "train_as_read.npz", "dataset"),
        (DATA_FIXTURES, "no predict_net"),
        (DATA_FIXTURES / "absent", "cannot read"),
    ],
)
def test_what_holds_no_net(file, words):
    with pytest.raises(FileError, match=words):
        load(file)


@pytest.mark.parametrize("name", ["e2e_mask_rcnn.yaml", "config"])
def test_a_detectron_configuration_says_how_to_get_the_net(tmp_path, name):
    written(tmp_path / "model_final.pkl", (NET_FIXTURES / "detectron_2.pkl").read_bytes())
    for path in (written(tmp_path / name, "MODEL:\n  TYPE: generalized_rcnn\n"), tmp_path):
        with pytest.raises(FileError, match=r"convert_pkl_to_pb.*export_model"):
            load(path)


def test_swapped_nets(files):
    with pytest.raises(FileError, match="swapped"):
        load(*reversed(files))


def test_the_predict_net_twice(files):
    with pytest.raises(FileError, match="is a predict net, not an init net"):
        load(files[0], files[0])


def test_the_init_net_alone(files):
    with pytest.warns(DevplaceWarning, match="like an init net"):
        load(files[1])


def test_weights_of_another_net(files, tmp_path):
    small_model("other_").with_weights({"data": np.zeros(1, "f")}).save(tmp_path)
    with pytest.raises(FileError, match=r"weights of another net: .* needs 'fc_w', 'fc_b', but it has 'other_fc_w'"):
        load(files[0], tmp_path / "init_net.pb")


def test_weights_that_fit_in_part_load_with_a_warning(files, tmp_path):
    small_model("other_").with_weights({"fc_b": np.zeros(20, "f")}).save(tmp_path)
    with pytest.warns(DevplaceWarning, match="lacks 'fc_w'"):
        assert "fc_b" in load(files[0], tmp_path / "init_net.pb").weights


def test_load_and_save_operators_touch_no_file(tmp_path):
    options = {"db_type": "minidb", "absolute_path": 1}
    ops = (
        Op.make("Load", (), "float32", db=str(NET_FIXTURES / "checkpoint.minidb"), **options),
        Op.make("Save", "float32", (), db=str(tmp_path / "made"), **options),
    )
    Model(Net(), Net(ops)).save(tmp_path)
    assert not load(tmp_path).weights
    assert not (tmp_path / "made").exists()
