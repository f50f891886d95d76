import json

import numpy as np
import pytest

from devplace import load
from devplace.devices.generators import Generator
from devplace.errors import FileError, NetError
from devplace.net import Model, Net, Op
from devplace.net.fills import evaluate_fill, fill_ops, fill_spec, is_fill, is_random
from devplace.tensors import TensorSpec
from tests.support.formats import NET_FIXTURES, assert_same
from tests.support.real_caffe2 import run_in_caffe2

EXPECTED = dict(np.load(NET_FIXTURES / "fills.npz"))
DISTRIBUTIONS = json.loads((NET_FIXTURES / "random_fills.json").read_text())


def as_init(name):
    return Model(Net(), load(NET_FIXTURES / name).net)


@pytest.mark.parametrize("name", EXPECTED)
def test_fills_make_what_caffe2_made(name):
    array = as_init("fills.pb").weights[name]
    assert_same(array, EXPECTED[name])
    assert not array.flags.writeable


@pytest.mark.parametrize("file", ["fills.pb", "random_fills.pb"])
def test_the_spec_is_that_of_the_array(file):
    for op in as_init(file).init.ops:
        assert fill_spec(op) == TensorSpec.of(evaluate_fill(op, Generator()))
        assert is_random(op) == (file == "random_fills.pb")


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_random_fills_have_caffe2s_distributions(name):
    values, expected = as_init("random_fills.pb").weights[name], DISTRIBUTIONS[name]
    assert values.dtype == expected["dtype"]
    quantiles = np.quantile(values.astype(float), [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    np.testing.assert_allclose(quantiles, expected["quantiles"], atol=0.015 * np.ptp(expected["quantiles"]))


@pytest.mark.parametrize("type", ["UniformFill", "GaussianFill", "UniformIntFill"])
@pytest.mark.parametrize("shape", [(), (0, 2)])
def test_random_scalars_and_empty_arrays(type, shape):
    assert evaluate_fill(Op.make(type, (), "x", shape=shape), Generator()).shape == shape


def test_a_constant_takes_no_memory():
    assert evaluate_fill(Op.make("ConstantFill", (), "x", shape=[1000, 1000])).strides == (0, 0)


def test_a_fill_with_inputs_is_an_ordinary_operator():
    assert not is_fill(Op.make("ConstantFill", "like", "x"))


@pytest.mark.parametrize(
    ("type", "args", "message"),
    [
        ("GivenTensorFill", {"shape": [3], "values": [1.0]}, "has 1 values"),
        ("GivenTensorFill", {"shape": [2**40], "values": [1.0]}, "has 1 values"),
        ("GivenTensorFill", {"shape": [0, 2**62, 2**62]}, "limit"),
        ("GivenTensorIntFill", {"shape": [1], "values": [2**31]}, "do not fit int32"),
        ("ConstantFill", {"shape": [10**6, 10**6]}, "limit of 8 GiB"),
        ("XavierFill", {"shape": [2**32, 2**32]}, "limit of 8 GiB"),
        ("ConstantFill", {"shape": [1] * 33}, "32 dimensions"),
        ("ConstantFill", {"shape": [-1]}, "negative"),
        ("ConstantFill", {"shape": 3}, "list of whole numbers"),
        ("ConstantFill", {"value": 300, "dtype": 6}, "makes uint8"),
        ("ConstantFill", {"value": "x"}, "makes float32"),
        ("ConstantFill", {"dtype": 99}, "wrong 'dtype'"),
        ("ConstantFill", {"extra_shape": [2]}, "no input"),
        ("DiagonalFill", {"shape": [2, 2, 3]}, "all equal"),
        ("UniformFill", {"min": 2.0}, "larger"),
        ("UniqueUniformFill", {"shape": [5], "max": 2}, "different values"),
        ("MSRAFill", {"shape": [4]}, "at least 2 dimensions"),
    ],
)
def test_malformed_fills_are_named(type, args, message):
    with pytest.raises(NetError, match=f"writes 'w'.*{message}"):
        evaluate_fill(Op.make(type, (), "w", **args))


def test_the_limit_on_all_fills(tmp_path):
    ops = tuple(Op.make("UniformFill", (), f"w{index}", shape=[2**30]) for index in range(9))
    Model(Net(), Net(ops)).save(tmp_path)
    with pytest.raises(FileError, match="36 GiB, over the limit"):
        load(tmp_path)


def arrays_of_every_type():
    rng = np.random.default_rng(0)
    arrays = {name: (rng.standard_normal((2, 3)) * 50).astype(name) for name in ("f2", "f4", "f8", "bool")}
    for name in ("i1", "u1", "i2", "u2", "i4", "i8"):
        arrays[name] = np.array([np.iinfo(name).min, 1, np.iinfo(name).max], name)
    return arrays | {
        "odd_doubles": np.array([np.inf, np.nan, 1 / 3, 0, 1e-20, 1e38]),
        "short_doubles": np.array([0.5, 3]),
        "scalar": np.array(2, "f"),
        "scalar_double": np.array(0.1),
        "empty": np.zeros((0, 3), "f"),
        "transposed": np.arange(6, dtype="u1").reshape(2, 3).T,
    }


def test_arrays_of_every_type_come_back_exactly(tmp_path):
    arrays = arrays_of_every_type() | {"strings": np.array([[b"a"], [b"\xff"]], object)}
    Model(Net()).with_weights(arrays).save(tmp_path)
    weights = load(tmp_path).weights
    assert list(weights) == list(arrays)
    for name, array in arrays.items():
        assert_same(weights[name], array)


def test_caffe2_makes_the_same_arrays():
    arrays = arrays_of_every_type()
    for name, made in run_in_caffe2(Model(Net()).with_weights(arrays), {}, arrays).items():
        assert_same(made, arrays[name])


@pytest.mark.parametrize("array", [np.ones(1, "u4"), np.ones(1, "c8"), np.array([None]), np.array([1e300])])
def test_what_caffe2_cannot_store_is_refused(array):
    with pytest.raises(NetError, match="cannot store 'w'"):
        fill_ops("w", array)
