import numpy as np
import pytest

from devplace import Device, NetBuilder, device_scope
from devplace.editing import initializers
from devplace.errors import NetError
from tests.support.edited_nets import lines
from tests.support.real_caffe2 import run_in_caffe2


def test_scopes_name_and_place_what_is_made_in_them():
    b = NetBuilder("net")
    x = b.input("data", "float32", ("N", 4))
    with b.name_scope("tower"), device_scope("cuda:1"), b.name_scope("one"):
        x = b.fc(x, "fc", (4, 2))
        b.op("Relu", x, x)
    b.op("Tanh", b.op("Tanh", x))
    model = b.finish()
    assert lines(model) == [
        "FC data tower/one/fc_w tower/one/fc_b > tower/one/fc",
        "Relu tower/one/fc > tower/one/fc",
        "Tanh tower/one/fc > tanh",
        "Tanh tanh > tanh_2",
    ]
    gpu = Device.parse("cuda:1").to_option()
    assert [each.device_option for each in (*model.init.ops, *model.net.ops)] == [gpu] * 4 + [None] * 2
    assert model.net.external_inputs == ("data", "tower/one/fc_w", "tower/one/fc_b")
    assert (model.net.external_outputs, model.value_info["data"].shape) == (("tanh_2",), ("N", 4))


def test_caffe2_runs_every_layer_and_initialiser():
    b = NetBuilder()
    x = b.conv(b.input("data"), "conv", (4, 6), 3, group=2, order="NHWC")
    y = b.fc(b.batch_norm(x, "norm", 6, order="NHWC"), "fc", (24, 5))
    fills = {
        "constant": (initializers.constant([200, 50], 3), 3, 0),
        "gaussian": (initializers.gaussian([200, 50], 1, 2), 1, 2),
        "uniform": (initializers.uniform([200, 50], -3, 3), 0, 3**0.5),
        "xavier": (initializers.xavier([200, 50]), 0, 50**-0.5),
        "msra": (initializers.msra([200, 50]), 0, 0.1),
    }
    model = b.finish(y, *(b.weight(name, fill) for name, (fill, _, _) in fills.items()))
    results = run_in_caffe2(model, {"data": np.ones((3, 4, 4, 4), "f")}, model.net.external_outputs)
    assert results["fc"].shape == (3, 5)
    for name, (_, mean, std) in fills.items():
        for array in (results[name], model.weights[name]):
            np.testing.assert_allclose([array.mean(), array.std()], [mean, std], atol=0.1 * std)


def test_a_refused_layer_leaves_no_weights_behind():
    b = NetBuilder()
    x = b.input("data")
    with pytest.raises(NetError, match=r"reads 'dta'.*Did you mean 'data'"):
        b.fc("dta", "fc", (4, 2))
    assert list(b.finish(b.fc(x, "fc", (4, 2))).weights) == ["fc_w", "fc_b"]
