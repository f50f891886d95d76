import numpy as np
import pytest

from devplace.data.conforming import conform
from devplace.errors import DataError
from devplace.tensors import TensorSpec
from tests.support.formats import assert_same

VALUES = np.arange(6).reshape(2, 3)


def spec(dtype, shape=None):
    return TensorSpec(np.dtype(dtype), shape)


@pytest.mark.parametrize("have", ["f8", "f2", "i8", "u1", ">f4", ">i4"])
@pytest.mark.parametrize("wanted", ["f4", "i4", "u1"])
@pytest.mark.parametrize("order", "CF")
def test_types_and_orders(have, wanted, order):
    array = conform("x", VALUES.astype(have, order), spec(wanted, ("N", 3)))
    assert_same(array, VALUES.astype(wanted))
    assert array.flags.c_contiguous


def test_an_array_that_fits_is_not_copied():
    assert conform("x", VALUES, spec(VALUES.dtype, (2, None))) is VALUES


def test_scalars_lists_and_non_finite_values_pass():
    assert_same(conform("x", 2, spec("f4", ())), np.array(2, "f4"))
    assert_same(conform("x", [np.inf, np.nan, 0.1], spec("f4")), np.array([np.inf, np.nan, 0.1], "f4"))


@pytest.mark.parametrize(("have", "wanted", "shape"), [((3, 1), ("N",), (3,)), ((3,), ("N", 1), (3, 1))])
def test_labels_as_a_column_or_a_row(have, wanted, shape):
    assert_same(
        conform("label", np.arange(3).reshape(have), spec("i4", wanted)), np.arange(3, dtype="i4").reshape(shape)
    )


@pytest.mark.parametrize(
    ("value", "wanted"),
    [(0.5, "i4"), (np.nan, "i8"), (2**31, "i4"), (-1, "u1"), (1e300, "f4"), (70000, "f2"), (2, "bool")],
)
def test_a_value_that_would_change_is_named(value, wanted):
    with pytest.raises(DataError, match=f"'x' holds the value .* {np.dtype(wanted).name}"):
        conform("x", np.array([1, value]), spec(wanted))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((2, 8, 8, 3)), r"transpose\(0, 3, 1, 2\)"),
        (np.ones((3, 8, 8)), r"array\[None\]"),
        (np.ones((2, 3, 8, 9)), r"\[2, 3, 8, 9\], but the net takes \[N, 3, 8, 8\]"),
        (np.full((2, 3, 8, 8), "1"), "holds text"),
        ([[1], [1, 2]], "differ in length"),
    ],
)
def test_what_does_not_fit(array, message):
    with pytest.raises(DataError, match=message):
        conform("x", array, spec("f4", ("N", 3, 8, 8)))
