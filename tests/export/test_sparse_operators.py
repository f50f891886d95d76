"""What the recorded cases cannot show: the bytes of every kind of float, unset memory, and bad input."""

import numpy as np
import onnx_ir as ir
import pytest

from devplace import Model, Net, Op, to_onnx
from devplace.errors import ConversionError
from devplace.export.operators.rowwise.float_bytes import from_bytes, to_bytes
from devplace.graph import Builder
from tests.support.stock_onnxruntime import run_stock

ROWS = np.float32([[1, 2], [3, 4], [5, 6]])


def convert(op_type, arrays, outputs=1, **args):
    feeds = {f"in{index}": array for index, array in enumerate(arrays)}
    op = Op.make(op_type, list(feeds), [f"out{index}" for index in range(outputs)], **args)
    inputs = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    return to_onnx(Model(Net(ops=(op,))), inputs, op.outputs), feeds


def apply(function, array, dtype):
    g = Builder()
    g.output("y", function(g.input("x", array.dtype, array.shape), dtype))
    return run_stock(ir.to_proto(g.finish()), {"x": array})["y"]


def every_half():
    return np.arange(2**16).astype(np.uint16).view(np.float16)


def singles_of_every_exponent():
    fractions = [0, 1, 2**23 - 1, *np.random.default_rng(0).integers(0, 2**23, 20)]
    return ((np.arange(512)[:, None] << 23) + fractions).astype(np.uint32).ravel().view(np.float32)


@pytest.mark.parametrize("make", [every_half, singles_of_every_exponent])
def test_floats_have_the_bytes_that_numpy_gives_them(make):
    numbers = make()
    octets, is_number = numbers.view(np.uint8).reshape(len(numbers), -1), ~np.isnan(numbers)
    np.testing.assert_array_equal(apply(from_bytes, octets, numbers.dtype), numbers)
    written = apply(to_bytes, numbers[is_number].astype(np.float32), numbers.dtype)
    np.testing.assert_array_equal(written, octets[is_number])


def test_empty_samples_are_padded_with_zeros():
    lengths, rows = run_stock(*convert("PadEmptySamples", [np.int32([0, 2, 0, 1]), ROWS], 2)).values()
    assert lengths.tolist() == [1, 2, 1, 1]
    assert rows.tolist() == [[0, 0], [1, 2], [3, 4], [0, 0], [5, 6]]


@pytest.mark.parametrize(
    ("op_type", "arrays", "args"),
    [
        ("LengthsPad", [ROWS, np.int32([3])], {"target_length": 2}),
        ("LengthsPad", [ROWS, np.int32([1, 1])], {"target_length": 2}),
        ("LengthsToShape", [np.int32([2, 2, 3])], {}),
        ("PackSegments", [np.int32([2, 2]), ROWS], {}),
        ("PackSegments", [np.int32([1, 1]), ROWS], {}),
        ("UnpackSegments", [np.int32([3, 0, 0]), ROWS], {}),
        ("BatchDenseToSparse", [np.int32([1, 0, 0]), np.int64([2]), ROWS], {}),
        ("BooleanUnmask", [np.array([True, False]), np.float32([1])], {}),
    ],
)
def test_a_run_fails_on_contents_that_do_not_fit_together(op_type, arrays, args):
    proto, feeds = convert(op_type, arrays, **args)
    with pytest.raises(Exception, match="checks that"):
        run_stock(proto, feeds)


@pytest.mark.parametrize(
    ("op_type", "arrays", "args", "message"),
    [
        ("FloatToFused2BitRowwiseQuantized", [ROWS], {}, "not a multiple of 4"),
        ("LengthsSplit", [np.int32([3])], {}, "positive 'n_split'"),
        ("SequenceMask", [ROWS], {"mode": "middle"}, "none of sequence, window"),
        ("SequenceMask", [ROWS], {"mode": "window"}, "needs a second input"),
        ("SparseToDenseMask", [np.int32([1, 2, 3]), ROWS, ROWS[0]], {"mask": [1, 1]}, "negative or repeated"),
        ("MergeIdLists", [np.int32([1])] * 3, {}, "groups of 2"),
        ("MergeDenseFeatureTensors", [ROWS, ROWS > 2], {"feature_ids": [7]}, "2 features, but 1"),
    ],
)
def test_a_malformed_operator_is_refused(op_type, arrays, args, message):
    with pytest.raises(ConversionError, match=message):
        convert(op_type, arrays, **args)
