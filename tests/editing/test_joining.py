from dataclasses import replace

import numpy as np
import pytest

import devplace
from devplace import Device, Editor
from devplace.editing import join
from devplace.errors import NetError
from tests.support.edited_nets import SAMPLE_NETS, assert_valid, lines, model_of
from tests.support.real_caffe2 import run_all_in_caffe2


def sample(name):
    folder = SAMPLE_NETS / name
    return devplace.load(folder), dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "expected.npz"))


def test_caffe2_runs_joined_halves_and_twins():
    digits, images, expected = sample("digits")
    trunk, head = Editor(digits), Editor(digits)
    trunk.cut(outputs=["pool2"])
    head.cut(inputs=["pool2"])
    whole = join({"a": trunk.model(), "b": head.model()}, {"b/pool2": "a/pool2"})
    assert (len(whole.net.ops), whole.net.external_outputs) == (len(digits.net.ops), ("b/prob",))
    assert list(whole.value_info) == ["a/data"]

    lstm, sequences, lstm_expected = sample("lstm")
    negated = lstm.with_weights({"gates_t_w": -lstm.weights["gates_t_w"]})
    twins = join({"": lstm, "twin": negated}, {"twin/data": "data", "twin/lengths": "lengths"})
    assert_valid(twins, sequences)
    runs = [(whole, {"a/data": images["data"]}, ["b/prob"]), (twins, sequences, ["hidden_all", "twin/prob"])]
    halves, both, alone = run_all_in_caffe2([*runs, (negated, sequences, ["prob"])])
    np.testing.assert_allclose(halves["b/prob"], expected["prob"], atol=1e-5)
    np.testing.assert_allclose(both["hidden_all"], lstm_expected["hidden_all"], atol=1e-5)
    np.testing.assert_array_equal(both["twin/prob"], alone["prob"])


def test_a_shared_input_is_saved_before_a_part_overwrites_it():
    parts = {"a": model_of("Relu x > x", "Log x > y"), "b": model_of("Exp x > y", outputs="y")}
    joined = join(parts, {"b/x": "a/x"})
    assert lines(joined) == ["Copy a/x > b/x", "Relu a/x > a/x", "Log a/x > a/y", "Exp b/x > b/y"]
    assert joined.net.external_outputs == ("a/y", "b/y")


def test_an_output_that_overwrites_its_input_feeds_its_last_value():
    joined = join({"a": model_of("Relu x > x"), "b": model_of("Exp x > y")}, {"b/x": "a/x"})
    assert lines(joined) == ["Relu a/x > a/x", "Exp a/x > b/y"]


def test_each_part_keeps_its_device():
    first, gpu = model_of("Relu x > y"), Device.parse("cuda:0").to_option()
    joined = join({"a": first, "b": replace(first, net=replace(first.net, device_option=gpu))})
    assert [each.device_option for each in joined.net.ops] == [None, gpu]


@pytest.mark.parametrize(
    ("scopes", "connect", "message"),
    [
        ("a b", {"x": "a/y"}, "no part has a blob 'x'"),
        ("a b", {"a/x": "b/y"}, "computed later"),
        ("a b", {"b/y": "a/y"}, "its own net computes it"),
        ("a a/", {}, "would both have"),
    ],
)
def test_wrong_connections_are_refused(scopes, connect, message):
    with pytest.raises(NetError, match=message):
        join(dict.fromkeys(scopes.split(), model_of("Relu x > y")), connect)
