import pickle
from dataclasses import replace

import numpy as np
import pytest

from devplace import load
from devplace.devices.generators import Generator, manual_seed
from devplace.devices.option import DeviceOption
from devplace.errors import FileError, NetError, UsageError
from devplace.net import Model, Net, Op
from devplace.net.readers import reader_outputs
from devplace.tensors import TensorSpec
from tests.support.formats import NET_FIXTURES, TEXT_FORMS, assert_same, small_model, written


def gaussian(blob, **attributes):
    return replace(Op.make("GaussianFill", (), blob, shape=[8]), **attributes)


def of_init(*ops, **attributes):
    return Model(Net(), Net(ops), **attributes)


def test_weights_are_the_blobs_whose_last_write_is_a_fill():
    branch = Net((Op.make("Copy", "b", "d"),))
    model = of_init(*map(gaussian, "abcd"), Op.make("Relu", "a", "a"), Op.make("If", "c", (), then_net=branch))
    assert list(model.weights) == ["b", "c"]
    assert_same(model.weights["b"], model.filled(1))


def test_random_values_depend_on_the_seed_and_the_blob_alone():
    both = of_init(gaussian("b"), gaussian("a"), gaussian("b"))
    assert_same(both.weights["b"], of_init(gaussian("b")).weights["b"])
    others = (both.filled(0), both.weights["a"], replace(both, seed=1).weights["b"])
    assert not any(np.array_equal(both.weights["b"], other) for other in others)


def test_a_seed_in_the_file_comes_first():
    expected = of_init(gaussian("a"), seed=7).weights["a"]
    seven, eight = DeviceOption(random_seed=7), DeviceOption(random_seed=8)
    on_the_op = Model(Net(), Net((gaussian("a", device_option=seven),), device_option=eight), seed=1)
    on_the_net = Model(Net(), Net((gaussian("a", device_option=DeviceOption(1)),), device_option=seven), seed=1)
    for model in (on_the_op, on_the_net):
        assert_same(model.weights["a"], expected)
        assert not model.has_unseeded_fills


def test_load_takes_a_seed_a_generator_or_the_default_generators_seed(tmp_path):
    of_init(gaussian("a")).save(tmp_path)
    try:
        manual_seed(5)
        by_default = load(tmp_path)
    finally:
        manual_seed(0)
    assert by_default.has_unseeded_fills
    for seed in (5, Generator(5)):
        assert_same(load(tmp_path, seed=seed).weights["a"], by_default.weights["a"])
        assert not load(tmp_path, seed=seed).has_unseeded_fills
    assert not small_model().has_unseeded_fills
    with pytest.raises(UsageError, match="cannot be a seed"):
        load(tmp_path, seed=-1)


def test_a_new_weight_keeps_the_place_and_the_device_of_the_old():
    on_gpu = DeviceOption(1, 0)
    model = of_init(gaussian("a", device_option=on_gpu), Op.make("Relu", "a", "b"))
    values = np.ones(3, "f")
    changed = model.with_weights({"a": values, "b": values})
    values[:] = 2
    assert [(op.outputs[0], op.device_option) for op in changed.init.ops] == [("a", on_gpu), ("b", None), ("b", None)]
    assert_same(changed.weights["a"], np.ones(3, "f"))
    assert model.init.ops[0].type == "GaussianFill"


def test_replacing_a_weight_of_several_parts_leaves_none_behind():
    model = of_init().with_weights({"w": np.array([0.1])}).with_weights({"w": np.ones(1, "f")})
    assert model == of_init().with_weights({"w": np.ones(1, "f")})


def test_a_quantised_weight_keeps_its_scale():
    model = Model(Net(), load(NET_FIXTURES / "fills.pb").net)
    changed = model.with_weights({"int8": np.array([7], "u1")})
    op = next(op for op in changed.init.ops if op.outputs == ("int8",))
    assert (op.type, op.args["Y_scale"], op.args["Y_zero_point"]) == ("Int8GivenTensorFill", 0.5, 128)
    assert_same(changed.weights["int8"], np.array([7], "u1"))
    with pytest.raises(NetError, match="quantised"):
        model.with_weights({"int8": np.ones(1, "f")})


def test_a_model_can_go_to_another_process():
    model = small_model()
    assert_same(model.weights["fc_b"], pickle.loads(pickle.dumps(model)).weights["fc_b"])


def test_reader_outputs():
    reader = Op.make("TensorProtosDBInput", "db", ["raw", "label"])
    assert reader_outputs(Net((reader, Op.make("Cast", "raw", "data")))) == ["raw", "label"]


@pytest.mark.parametrize(
    "names", [("PREDICT_NET.PB", "Init_Net.Pb"), ("model.pb", "model_init.pb"), ("predict_net.bin", "init_net")]
)
def test_names_in_a_folder(tmp_path, names):
    small_model().save(tmp_path)
    for old, new in zip(("predict_net.pb", "init_net.pb"), names, strict=True):
        (tmp_path / old).rename(tmp_path / new)
    for other in ("model.onnx", "predict_net.png", "init_net.pb.bak", "inputs.npz", f"{names[0][:-4]}.old.pb"):
        written(tmp_path / other, "something else")
    model = load(tmp_path)
    assert model == small_model()
    assert model.files == tuple(tmp_path / name for name in names)


def test_init_replaces_the_folders_weights(tmp_path):
    other = small_model().with_weights({"fc_b": np.ones(20, "f")})
    small_model().save(tmp_path / "a")
    other.save(tmp_path / "b")
    assert load(tmp_path / "a", tmp_path / "b" / "init_net.pb") == load(tmp_path / "a", tmp_path / "b") == other


def test_binary_wins_over_text_so_text_is_not_saved_behind_it(tmp_path):
    of_init().save(tmp_path, text=True)
    small_model().save(tmp_path)
    assert load(tmp_path) == small_model()
    with pytest.raises(FileError, match="would be loaded in place of"):
        of_init().save(tmp_path, text=True)


def test_two_candidates_are_not_guessed_between(tmp_path):
    for name in ("model.one", "model.two"):
        written(tmp_path / name, 'name: "x"')
    with pytest.raises(FileError, match=r"both model\.one and model\.two"):
        load(tmp_path)


@pytest.mark.parametrize("text", [False, True])
def test_a_model_with_no_weights(tmp_path, text):
    Model(small_model().net).save(tmp_path, text)
    assert load(tmp_path) == Model(small_model().net)


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_value_info_has_onnxs_type_numbers(tmp_path, form):
    small_model().save(tmp_path)
    written(tmp_path / "Value_Info.JSON", TEXT_FORMS[form]('{\n"données": [1, [1, 30.0]],\n"ids": [7, ["N", -1]]}'))
    expected = {"données": TensorSpec(np.dtype("f4"), (1, 30)), "ids": TensorSpec(np.dtype("i8"), ("N", None))}
    assert load(tmp_path / "predict_net.pb").value_info == expected
    load(tmp_path).save(tmp_path / "copy")
    assert load(tmp_path / "copy").value_info == expected


def test_value_info_of_an_earlier_model_does_not_linger(tmp_path):
    replace(small_model(), value_info={"data": TensorSpec(np.dtype("u1"), (3,))}).save(tmp_path)
    small_model().save(tmp_path)
    assert load(tmp_path).value_info == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"data": [1, [1,', "truncated"),
        ("{'data': 1}", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "does not map"),
        ('{"data": [99, [1]]}', "'data' is not"),
        ('{"data": [1, [1.5]]}', "'data' is not"),
        ('{"data": [1, ["3"]]}', "'data' is not"),
        ("", "empty"),
    ],
    ids=range(8),
)
def test_faulty_value_info(tmp_path, content, message):
    small_model().save(tmp_path)
    written(tmp_path / "value_info.json", content)
    with pytest.raises(FileError, match=rf"value_info\.json.*{message}"):
        load(tmp_path)
