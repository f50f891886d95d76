from dataclasses import replace

import numpy as np
import pytest

from devplace.errors import NetError
from devplace.net import Argument, Net, Op

INNER = Net((Op.make("Relu", "x", "y"),))


@pytest.mark.parametrize(
    ("value", "field", "read"),
    [
        (True, "i", 1),
        (np.int8(0), "i", 0),
        (0.1, "f", float(np.float32(0.1))),
        ("é", "s", "é"),
        (b"\xff", "s", b"\xff"),
        (INNER, "n", INNER),
        ([1, 2.5], "floats", [1.0, 2.5]),
        (np.eye(2, dtype=bool), "ints", [1, 0, 0, 1]),
        (("a", b"b"), "strings", ["a", "b"]),
        ([INNER], "nets", [INNER]),
        ([], "strings", []),
    ],
)
def test_a_value_goes_into_the_field_that_fits(value, field, read):
    argument = Argument.of("a", value)
    assert argument == Argument("a", **{field: getattr(argument, field)})
    assert argument.value == read


@pytest.mark.parametrize(
    "value", [None, {}, [1, "a"], 1j, [[1], [1, 2]], np.array([2**63], "u8"), 2**70, 1e39, [1e39]], ids=repr
)
def test_values_that_no_field_holds(value):
    with pytest.raises(NetError, match="the argument 'a' cannot hold"):
        Argument.of("a", value)


def test_an_argument_does_not_follow_the_callers_array():
    array = np.ones(2, "f")
    arguments = [Argument.of("a", array), Argument.of("a", np.broadcast_to(array, (2,)))]
    array[:] = 5
    assert [argument.value for argument in arguments] == [[1, 1], [1, 1]]


def test_equality_is_by_bits():
    def op(value):
        return Op.make("X", (), "y", one=value, many=[value])

    assert len({op(float("nan")), op(float("nan")), op(0.0), op(-0.0), op(0)}) == 4


def test_with_args_sets_drops_and_keeps_the_order():
    op = Op.make("Conv", ["x", "w"], "y", kernel=3, pad=1, stride=1)
    assert list(op.with_args(group=2, pad=None, kernel=5).args.items()) == [("kernel", 5), ("stride", 1), ("group", 2)]
    assert op.args["kernel"] == 3


def test_nested_nets_are_walked_and_mapped():
    op = Op.make("If", "c", "y", then_net=INNER, others=[INNER])
    assert [inner.type for inner in Net((op,)).walk()] == ["If", "Relu", "Relu"]
    assert [net.name for net in op.map_nets(lambda net: replace(net, name="n")).nested_nets] == ["n", "n"]


def test_how_messages_name_an_operator():
    assert str(replace(Op.make("Split", "x", list("abcd")), name="s")) == "Split 's' (writes 'a', 'b', 'c', ...)"
