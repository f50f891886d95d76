import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from devplace import load
from devplace.devices.option import DeviceOption
from devplace.errors import FileError, NetError
from devplace.net import Argument, Model, Net, Op, limits
from devplace.net.binary import parse_binary_net, write_binary_net
from devplace.net.schema import NetDef
from tests.support.formats import NET_FIXTURES, assert_same, field, small_model, written


def serialised(net):
    file = io.BytesIO()
    write_binary_net(net, file)
    return file.getvalue()


def test_a_net_from_caffe2_is_written_back_byte_for_byte():
    content = (NET_FIXTURES / "fills.pb").read_bytes()
    assert serialised(parse_binary_net(content, "fills")) == content


def test_fields_that_are_unknown_unmodelled_or_empty_survive():
    unknown = b"\xa8\x06\x07"  # The number 7 in field 101.
    message = NetDef(name="", type="dag", num_workers=4, device_option={}, partition_info=[{"name": "p"}])
    op = message.op.add(type="X", name="", engine="", is_gradient_op=False, debug_info="here", input=["", "a"])
    op.device_option.device_id = 0
    op.arg.add(name="t", t={"dims": [1], "data_type": 13, "double_data": [0.1]})
    op.arg.add(name="zero", f=0.0, i=0, s=b"", n={})
    op.arg.add(name="long", floats=range(500), ints=range(-200, 200), strings=[b"\xff"], nets=[{"op": [{"type": "Y"}]}])
    for part in (message, op, op.device_option, op.arg[2], op.arg[2].nets[0]):
        part.MergeFromString(unknown)
    content = message.SerializeToString()
    assert serialised(parse_binary_net(content, "net")) == content


def test_values_are_read_into_their_attributes():
    message = NetDef(name="n", external_input=["a"], external_output=["b"], arg=[{"name": "k", "i": -1}])
    option = {"device_type": 1, "device_id": 2, "random_seed": 3, "node_name": "m", "extra_info": ["e"]}
    message.op.add(type="T", input=["a"], output=["b"], control_input=["c"], engine="E", device_option=option)
    op = Op("T", ("a",), ("b",), (), "", "E", DeviceOption(1, 2, 3, "m", extra_info=("e",)), ("c",))
    expected = Net((op,), "n", ("a",), ("b",), arguments=(Argument("k", i=-1),))
    assert parse_binary_net(message.SerializeToString(), "net") == expected


VALUES = np.arange(600, dtype="<f4")
TAGGED = b"".join(b"\x2d" + value.tobytes() for value in VALUES)


@pytest.mark.parametrize(
    ("payload", "is_view"),
    [
        (TAGGED, True),
        (field(5, VALUES.tobytes()), True),
        (TAGGED + field(7, b"\x2d" * 40), True),
        (TAGGED[:1000] + b"\x18\x01" + TAGGED[1000:], False),
        (TAGGED[:1000] + field(5, VALUES[200:].tobytes()), False),
    ],
    ids=["tagged", "packed", "followed by tag bytes", "interrupted", "mixed"],
)
def test_long_float_lists(payload, is_view):
    content = field(2, field(4, b"GivenTensorFill") + field(5, field(1, b"values") + payload))
    floats = parse_binary_net(content, "net").ops[0].argument("values").floats
    assert_same(floats, VALUES)
    assert np.shares_memory(floats, np.frombuffer(content, np.uint8)) == is_view
    assert not floats.flags.writeable


def test_the_bits_of_a_signalling_nan_are_kept():
    nan = np.array([0x7F800001], np.uint32).view(np.float32)
    assert nan.tobytes() in serialised(Net((Op("X", arguments=(Argument("v", floats=nan),)),)))


def test_large_weights_are_streamed_in_and_out(tmp_path):
    weights = np.arange(8_000_000, dtype=np.float32)
    model = small_model().with_weights({"large": weights})
    tracemalloc.start()
    try:
        model.save(tmp_path)
        load(tmp_path).save(tmp_path)  # Over the very file that is mapped.
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 3
    assert_same(load(tmp_path).weights["large"], weights)


def nested(depth):
    net = Net((Op.make("Relu", "x", "y"),))
    for _ in range(depth):
        net = Net((Op.make("If", "c", "y", then_net=net),))
    return net


@pytest.mark.parametrize("text", [False, True])
def test_the_nesting_limit(tmp_path, text):
    Model(nested(limits.MAX_NESTING)).save(tmp_path, text)
    assert load(tmp_path).net == nested(limits.MAX_NESTING)
    Model(nested(limits.MAX_NESTING + 1)).save(tmp_path, text)
    with pytest.raises(FileError, match="more than 24 deep"):
        load(tmp_path)


def test_nesting_beyond_any_stack(tmp_path):
    content = b""
    for _ in range(2000):
        content = field(2, field(4, b"If") + field(5, field(8, content)))
    for file in (content, 'op { type: "If" arg { n {' * 2000 + "}}}" * 2000):
        with pytest.raises(FileError, match="more than 24 deep"):
            load(written(tmp_path / "deep", file))


@pytest.mark.parametrize(
    "content",
    [field(2, field(4, b"X")) * 101, field(2, field(4, b"X") + field(5, b"") * 600), b"op {}" * 101, b"op {}" * 201],
    ids=["ops", "arguments", "text", "text, unparsed"],
)
def test_the_limit_on_parts(tmp_path, monkeypatch, content):
    monkeypatch.setattr(limits, "MAX_PARTS", 100)
    with pytest.raises(FileError, match="more than 100 operators and arguments"):
        load(written(tmp_path / "many", content))


def test_a_value_that_no_file_can_hold(tmp_path):
    model = small_model()
    with pytest.raises(NetError, match="cannot hold i="):
        replace(model, init=Net((Op("X", arguments=(Argument("big", i=2**70),)),))).save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_flood_of_messages_deep_inside_is_refused_unparsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PARTS", 100)
    lists = b"\x30\x81\x01" * 5000 + field(7, b"\x5a\x00") * 5000 + TAGGED + field(7, bytes(200))

    def net(tensors):
        inner = field(2, field(4, b"X") + field(5, lists + field(11, b"") * tensors))
        return written(tmp_path / "net", field(2, field(4, b"If") + field(5, field(8, inner))))

    assert len(load(net(150)).net.ops[0].nested_nets[0].ops[0].arguments[0].strings) == 5001
    with pytest.raises(FileError, match="which is the limit"):
        load(net(250))
