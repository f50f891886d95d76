"""One-node cases for the gradient rules. Every rule needs at least one."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Real:
    """An input to differentiate by, of distinct values that keep clear of zero."""

    shape: tuple
    low: float = -2.0
    high: float = 2.0


@dataclass(frozen=True)
class Fed:
    """An operand that is only known at run time. Plain lists and arrays are constants."""

    content: object


@dataclass(frozen=True)
class Case:
    op: str
    inputs: tuple
    attributes: dict
    outputs: int
    differentiated: int
    fixed: tuple


def case(op, *inputs, outputs=1, differentiated=0, fixed=(), **attributes):
    """`fixed` lists the inputs whose sizes the rule needs to know."""
    return Case(op, inputs, attributes, outputs, differentiated, fixed)


def x(*shape):
    return Real(shape)


def positive(*shape):
    return Real(shape, 0.3, 2.0)


def small(*shape):
    return Real(shape, -0.9, 0.9)


PLAIN_FUNCTIONS = """Abs Asinh Atan Cos Cosh Elu Erf Exp Gelu HardSigmoid Identity LeakyRelu Mish Neg Relu Selu Sigmoid
    Sin Sinh Softplus Softsign Tanh ThresholdedRelu Dropout"""
BROADCASTS = [((2, 3), (2, 3)), ((2, 1, 4), (3, 1)), ((), (2, 3)), ((1, 3), (2, 3)), ((2, 3), (1, 1))]
LABELS = Fed([[0, 2], [3, 1], [2, 2]])
CLASS_WEIGHTS = [0.5, 1.0, 2.0, 0.25]
BOXES = Fed([[0.6, 1.0, 7.3, 6.1], [-3.1, -4.5, 4.2, 3.1], [5.0, 4.0, 15.0, 13.0], [2.0, 2.0, 2.4, 2.3]])

ELEMENTWISE = [
    *(case(op, x(2, 3)) for op in PLAIN_FUNCTIONS.split()),
    *(case(op, positive(2, 3)) for op in ("Log", "Sqrt", "Reciprocal")),
    *(case(op, small(2, 3)) for op in ("Acos", "Asin", "Atanh", "Tan")),
    case("Acosh", Real((2, 3), 1.2, 3)),
    *(case(op, x(*a), x(*b)) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min") for a, b in BROADCASTS),
    *(case(op, x(2, 3), x(3), x(2, 1)) for op in ("Sum", "Max")),
    case("Mean", x(2, 3), x(2, 3), x(2, 3)),
    case("Pow", positive(2, 3), x(3)),
    *(case("Pow", x(2, 3), exponent) for exponent in (2, 3, 4)),
    case("Mod", x(2, 3), Real((3,), 0.31, 0.77), fmod=1),
    case("Where", Fed([[True], [False]]), x(2, 3), x(3)),
    case("Clip", x(3, 4), Real((), -0.7, -0.6), Real((), 0.8, 0.9)),
    case("Clip", x(3, 4), None, 0.5),
    case("Clip", x(3, 4), 0.0),
    case("Cast", x(2, 3), to=11),
    case("CastLike", x(2, 3), x(1)),
    case("PRelu", x(2, 3, 4), x(3, 1)),
    case("LeakyRelu", x(2, 3), alpha=-0.5),
    case("Elu", x(2, 3), alpha=0.25),
    case("Selu", x(2, 3), alpha=0.5, gamma=2.0),
    case("Gelu", x(2, 3), approximate="tanh"),
    case("HardSigmoid", x(3, 4), alpha=0.75, beta=0.25),
    case("HardSwish", Real((3, 4), -5, 5)),
    case("Dropout", x(2, 3), 0.25, False),
    *(case(op, x(2, 3, 4), **axis) for op in ("Softmax", "LogSoftmax") for axis in ({}, {"axis": 1})),
]

PRODUCTS = [
    case("Gemm", x(2, 3), x(3, 4)),
    case("Gemm", x(2, 3), x(4, 3), x(4), transB=1),
    case("Gemm", x(3, 2), x(3, 4), x(2, 1), transA=1, alpha=0.5, beta=2.0),
    case("Gemm", x(3, 2), x(4, 3), x(2, 4), transA=1, transB=1),
    *(
        case("MatMul", x(*a), x(*b))
        for a, b in [
            ((2, 3), (3, 4)),
            ((2, 5, 3), (3, 4)),
            ((5, 3), (2, 3, 4)),
            ((2, 1, 5, 3), (4, 3, 2)),
            ((3,), (2, 3, 4)),
            ((2, 5, 3), (3,)),
            ((3,), (3,)),
        ]
    ),
    case("Einsum", x(2, 3, 4), x(2, 4, 5), equation="bij,bjk->bki"),
    case("Einsum", x(2, 3, 4), x(4, 5), equation="...j,jk"),
    case("Einsum", x(2, 3), x(4), equation="ij,k->ik"),
    case("Einsum", x(3, 2, 3), x(2), equation="iji,j->i", fixed=[0]),
    case("Det", x(2, 3, 3)),
    case("Det", x(1, 1)),
]

REDUCTIONS = [
    *(
        case(f"Reduce{how}", positive(2, 3, 4) if how == "LogSum" else x(2, 3, 4), axes, keepdims=keep)
        for how in ("Sum", "Mean", "Max", "Min", "SumSquare", "L1", "L2", "LogSum", "LogSumExp", "Prod")
        for axes, keep in ((None, 0), ([-1, 0], 0), ([1], 1), ([0], 0))
    ),
    *(case(f"Reduce{how}", x(2, 3, 4), Fed([-1, 1]), keepdims=0, fixed=[1]) for how in ("Mean", "Max", "Prod")),
    case("ReduceSum", x(2, 3), noop_with_empty_axes=1),
    case("CumSum", x(2, 4), 1),
    case("CumSum", x(3, 2), 0, exclusive=1, reverse=1),
    case("LpNormalization", x(2, 3)),
    case("LpNormalization", x(2, 3), axis=0, p=1),
]

SHAPES = [
    case("Reshape", x(2, 3, 4), [0, -1]),
    case("Flatten", x(2, 3, 4), axis=2),
    case("Squeeze", x(2, 1, 3), [1]),
    case("Unsqueeze", x(2, 3), [0, -1]),
    case("Transpose", x(2, 3, 4)),
    case("Transpose", x(2, 3, 4), perm=[1, 2, 0]),
    case("Expand", x(1, 3, 1), [2, 2, 1, 4]),
    case("Expand", x(2, 1), Fed([3, 2, 4]), fixed=[1]),
    case("Tile", x(2, 3), [2, 3]),
    case("Tile", x(2, 3), Fed([1, 2]), fixed=[1]),
    case("Tile", x(2), Fed([3]), fixed=[1]),
    case("Range", Real((), 0.1, 0.2), 2.0, Real((), 0.5, 0.55)),
    case("Concat", x(2, 1), x(2, 3), x(2, 2), axis=-1),
    case("Split", x(2, 6), [1, 3, 2], axis=1, outputs=3, differentiated=1),
    case("Split", x(5, 2), num_outputs=2, outputs=2),
    case("Slice", x(4, 5), [1, -3], [3, 99]),
    case("Slice", x(4, 5), [-9], [-1], [-1]),
    case("Slice", x(4, 5), [3, 0], [-9, 5], [0, 1], [-1, 2]),
    case("Slice", x(4, 5), Fed([-3]), Fed([4]), [1], fixed=[1, 2]),
    case("Slice", x(4, 5), [1], [4], Fed([1]), fixed=[3]),
    case("Slice", x(4, 5), [-1], [-(2**40)], [1], [-1]),
    case("Slice", x(4, 5), Fed([1]), Fed([3])),
    case("ReverseSequence", x(4, 3, 2), Fed([4, 1, 2])),
    case("Pad", x(2, 3), [0, 1, 2, 0], x()),
    case("Pad", x(2, 4), [-1, 2], None, [1]),
    *(case("Pad", x(2, 3, 4), [0, 2, 1, 0, 1, 3], mode=mode) for mode in ("edge", "reflect", "wrap")),
    case("Trilu", x(2, 3, 3), 1, upper=0),
    case("SpaceToDepth", x(2, 2, 4, 2), blocksize=2),
    *(case("DepthToSpace", x(2, 8, 1, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
]

INDEXING = [
    case("Gather", x(4, 3), Fed([[0, 3], [-1, 0]])),
    case("Gather", x(2, 4, 3), Fed(np.array([1, 1, 2], np.int32)), axis=-2),
    case("Gather", x(2, 4), 1, axis=1),
    case("Gather", x(4, 2), [2, 0, 3, 1]),
    case("Gather", x(2, 4, 3), [[0, 1], [1, -1]], axis=1),
    case("Gather", x(30, 2), [7, 7]),
    case("GatherElements", x(3, 3), Fed([[0, 0], [2, -1]]), axis=1),
    case("GatherND", x(3, 4, 2), Fed([[0, 1], [2, -1], [0, 1]]), fixed=[1]),
    case("GatherND", x(2, 4, 3), Fed([[[1], [1]], [[3], [0]]]), batch_dims=1, fixed=[1]),
    case("Compress", x(2, 3), Fed([True, False, True]), axis=1),
    case("Compress", x(2, 3), Fed([False, True, True, False, True])),
    case("TopK", x(2, 5), [2], outputs=2),
    case("ScatterElements", x(2, 4), Fed([[0, 3], [2, 1]]), x(2, 2), axis=1),
    case("ScatterElements", x(3, 2), Fed([[0, 1], [0, 1]]), x(2, 2), reduction="add"),
    case("ScatterND", x(4, 2), Fed([[3], [1]]), x(2, 2), fixed=[1]),
    case("ScatterND", x(4, 2), Fed([[1], [1], [0]]), x(3, 2), reduction="add", fixed=[1]),
    *(case("ScatterElements", x(3, 2), Fed([[0, 1], [0, 2]]), x(2, 2), reduction=how) for how in ("mul", "max", "min")),
    *(case("ScatterND", x(4, 2), Fed([[1], [1], [0]]), x(3, 2), reduction=how, fixed=[1]) for how in ("mul", "max")),
    case("Unique", x(2, 3)),
    case("Unique", x(3, 2), axis=0),
    case("OneHot", Fed([0, 2, -1]), 3, x(2), fixed=[2]),
    *(
        case(op, x(3, 4, 2), LABELS, weights, **settings)
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for weights, settings in (
            (None, {}),
            (CLASS_WEIGHTS, {"ignore_index": 2}),
            (CLASS_WEIGHTS, {"reduction": "sum"}),
            (None, {"reduction": "none", "ignore_index": 3}),
            (positive(4), {"ignore_index": 0}),
        )
    ),
    case("SoftmaxCrossEntropyLoss", x(3, 4), Fed([0, 2, 1]), outputs=2, differentiated=1),
]

NORMALIZATIONS = [
    case("BatchNormalization", x(2, 3, 4), x(3), x(3), x(3), positive(3), epsilon=0.125),
    case("BatchNormalization", x(4, 3), x(3), x(3), x(3), positive(3)),
    case("BatchNormalization", x(2, 3, 2, 2), x(3), x(3), [0.0] * 3, [1.0] * 3, training_mode=1, outputs=3),
    case("InstanceNormalization", x(2, 3, 2, 3), x(3), x(3), epsilon=0.125),
    case("GroupNormalization", x(2, 4, 3), x(4), x(4), num_groups=2, stash_type=11),
    case("LayerNormalization", x(2, 3, 4), x(4), x(4)),
    case("LayerNormalization", x(2, 3, 4), x(3, 4), axis=1, epsilon=0.125),
    case("LRN", x(5, 5, 1, 2), size=3, alpha=0.5, beta=0.75, bias=2.0),
]

WINDOWS = [
    case("Conv", x(2, 2, 5, 4), x(3, 2, 3, 2), x(3), fixed=[1]),
    case("Conv", x(2, 4, 7, 6), x(6, 2, 2, 3), group=2, strides=[3, 2], pads=[1, 0, 0, 2], fixed=[1]),
    case("Conv", x(3, 2, 9), x(2, 1, 3), group=2, dilations=[2], strides=[2], pads=[2, 1], fixed=[1]),
    case("Conv", x(1, 2, 3, 4, 3), x(2, 2, 2, 2, 1), strides=[1, 2, 2], fixed=[1]),
    case("Conv", x(2, 2, 4, 4), x(2, 2, 1, 1), strides=[3, 3], pads=[2, 2, 2, 2], fixed=[1]),
    case("Conv", x(2, 1, 5, 6), x(2, 1, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2], fixed=[0, 1]),
    case("Conv", x(2, 1, 4, 4), x(2, 1, 2, 3), auto_pad="SAME_UPPER", fixed=[1]),
    case("Conv", x(2, 2, 6, 5), x(2, 1, 3, 3), group=2, strides=[2, 1], pads=[1, 1, 1, 1], fixed=[1]),
    case("Conv", x(2, 2, 3), x(3, 2, 1), fixed=[1]),
    case("Conv", x(1, 1, 7), x(1, 1, 5), strides=[2], pads=[4, 0], fixed=[1]),
    case("ConvTranspose", x(2, 2, 3, 2), x(2, 3, 2, 3), x(3), fixed=[1]),
    case("ConvTranspose", x(2, 4, 3), x(4, 3, 3), group=2, strides=[2], pads=[1, 2], output_padding=[1], fixed=[1]),
    case("ConvTranspose", x(1, 2, 3, 3), x(2, 1, 2, 2), strides=[3, 1], dilations=[1, 2], fixed=[1]),
    case("ConvTranspose", x(1, 2, 3, 3), x(2, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER", fixed=[0, 1]),
    *(
        case(op, x(2, 2, *size), **settings)
        for op in ("MaxPool", "AveragePool")
        for size, settings in (
            ((4, 5), {"kernel_shape": [2, 2], "strides": [2, 2]}),
            ((5, 4), {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}),
            ((6, 6), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
            ((7,), {"kernel_shape": [2], "dilations": [3]}),
            ((3, 2, 3), {"kernel_shape": [2, 2, 2], "auto_pad": "SAME_UPPER"}),
        )
    ),
    case("AveragePool", x(1, 2, 4, 4), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], count_include_pad=1),
    case("LpPool", x(2, 2, 5, 4), kernel_shape=[3, 2], strides=[2, 1], p=3),
    case("GlobalLpPool", x(2, 3, 2, 2)),
    case("MaxUnpool", x(1, 1, 2, 2), Fed([[[[5, 7], [13, 15]]]]), kernel_shape=[2, 2], strides=[2, 2]),
    case("Col2Im", x(2, 8, 9), [4, 5], [2, 2], strides=[1, 2], pads=[0, 1, 0, 0]),
    case("GlobalAveragePool", x(2, 3, 2, 2)),
    case("GlobalMaxPool", x(2, 3, 2, 2)),
]

RESAMPLING = [
    case("AffineGrid", x(2, 2, 3), [2, 1, 3, 4], fixed=[0]),
    case("AffineGrid", x(1, 3, 4), [1, 1, 2, 3, 2], align_corners=1, fixed=[0]),
    case("DFT", x(2, 5, 2)),
    case("DFT", x(2, 5, 3, 1), 6, 1, onesided=1),
    case("DFT", x(2, 4, 2), 3, inverse=1),
    case(
        "Resize", x(1, 1, 4, 3), None, None, [7, 4], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"
    ),
    case(
        "Resize",
        *(x(1, 1, 4, 3), np.float32([0, 0, 0.2, 0.4, 1, 1, 0.9, 1.3]), None, [1, 1, 3, 4]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
    case("Resize", x(2, 2, 3, 2), None, np.float32([1, 1, 2, 1.5]), coordinate_transformation_mode="asymmetric"),
    case("Resize", x(1, 2, 4, 3), None, Fed(np.float32([1, 1, 1.2, 2])), nearest_mode="floor", fixed=[2]),
    case("Resize", x(2, 1, 3, 4), None, None, [2, 1, 5, 3], mode="linear"),
    case("Resize", x(2, 2, 3, 2), None, None, [4, 5], axes=[2, 3], mode="cubic"),
    case(
        "Resize",
        *(x(1, 2, 3, 2), None, np.float32([1, 1, 2, 3])),
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    *(
        case("RoiAlign", x(2, 2, 5, 6), BOXES, Fed([1, 0, 1, 1]), output_height=2, output_width=3, **settings)
        for settings in (
            {"spatial_scale": 0.5},
            {"sampling_ratio": 2, "spatial_scale": 0.5, "coordinate_transformation_mode": "output_half_pixel"},
            {"coordinate_transformation_mode": "output_half_pixel"},
        )
    ),
]

CASES = [*ELEMENTWISE, *PRODUCTS, *REDUCTIONS, *SHAPES, *INDEXING, *NORMALIZATIONS, *WINDOWS, *RESAMPLING]
