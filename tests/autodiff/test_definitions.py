"""Operators that are differentiated through a definition, against ONNX Runtime's own kernels."""

import zlib

import numpy as np
import pytest
from onnx import helper

from devplace.graph.definitions import DEFINITIONS
from tests.support.gradients import assert_slopes, model_of, typed

MS = "com.microsoft."
LENGTHS = np.int32([4, 0, 2])
BOXES = np.float32([[1, 1, 1, 9, 7], [0, -5, -3, 4, 3], [1, 7, 5, 19, 13], [0, 2, 2, 2.4, 2.3], [0, 30, 30, 40, 40]])
PADDING = np.int32([[1, 1, 1], [1, 1, 0]])
ANGLES = np.linspace(0, 5, 8 * 2, dtype=np.float32).reshape(8, 2)
TABLES = (np.cos(ANGLES), np.sin(ANGLES))


def case(op, *inputs, outputs="y", **attributes):
    """A tuple is the shape of an input to differentiate by."""
    return pytest.param(op, inputs, outputs.split(" "), attributes, id=op.removeprefix(MS))


def recurrent(op, gates, ways=1, lengths=None, states=1, extra=(), **attributes):
    weights = [(ways, gates * 2, 3), (ways, gates * 2, 2), (ways, gates * 4)]
    inputs = [(4, 3, 3), *weights, lengths, *[(ways, 3, 2)] * states, *extra]
    return case(op, *inputs, outputs="y h c" if op == "LSTM" else "y h", hidden_size=2, **attributes)


def grouped(*inputs, **attributes):
    return case(f"{MS}GroupQueryAttention", *inputs, outputs="y k v", num_heads=2, kv_num_heads=1, **attributes)


WIDE_ANGLES = np.linspace(0, 5, 8 * 8, dtype=np.float32).reshape(8, 8)
CASES = [
    recurrent("RNN", 1),
    recurrent("RNN", 1, 2, LENGTHS, direction="bidirectional", activations=["Softsign", "Sigmoid"]),
    recurrent("GRU", 3, states=0, direction="reverse"),
    recurrent("GRU", 3, 2, LENGTHS, direction="bidirectional", linear_before_reset=1),
    recurrent("GRU", 3, 1, LENGTHS, clip=0.9),
    recurrent("LSTM", 4, states=0),
    recurrent("LSTM", 4, 1, LENGTHS, 2),
    recurrent("LSTM", 4, 1, None, 2, direction="reverse"),
    recurrent("LSTM", 4, 2, LENGTHS, 2, direction="bidirectional"),
    recurrent("LSTM", 4, 2, LENGTHS, 2, [(2, 6)], direction="bidirectional"),
    recurrent("LSTM", 4, 1, None, 2, input_forget=1, clip=0.9),
    recurrent(
        "LSTM",
        4,
        activations=["HardSigmoid", "ScaledTanh", "Tanh"],
        activation_alpha=[0.1, 1.5],
        activation_beta=[0.4, 0.7],
    ),
    *(
        case("GridSample", (2, 2, 3, 4), (2, 2, 2, 2), mode=mode, padding_mode=padding, align_corners=corners)
        for mode in ("linear", "nearest", "cubic")
        for padding, corners in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    ),
    case("GridSample", (1, 2, 2, 3, 2), (1, 1, 2, 2, 3)),
    case(
        "DeformConv",
        (2, 4, 3, 3),
        (2, 2, 2, 2),
        (2, 16, 2, 1),
        (2,),
        (2, 8, 2, 1),
        group=2,
        offset_group=2,
        strides=[1, 2],
    ),
    case("STFT", (2, 11, 1), np.int64(3), (4,)),
    case("Celu", (2, 3), alpha=2.0),  # It has a rule, but takes no float64.
    case("MaxRoiPool", (2, 2, 5, 6), BOXES, pooled_shape=[2, 3], spatial_scale=0.5),  # The same.
    case("Shrink", (2, 3), bias=0.25),
    case("MeanVarianceNormalization", (3, 2, 2, 2)),
    case("SimplifiedLayerNormalization", (2, 3, 4), (4,), epsilon=0.125),
    case(f"{MS}SkipLayerNormalization", (2, 3, 4), (2, 3, 4), (4,), (4,), (4,), outputs="y   sum"),
    case(f"{MS}SkipSimplifiedLayerNormalization", (2, 3, 4), (2, 3, 4), (4,), outputs="y   sum"),
    case(
        f"{MS}EmbedLayerNormalization", PADDING * 2, PADDING, (3, 4), (5, 4), (2, 4), (4,), (4,), PADDING, outputs="y n"
    ),
    case(f"{MS}Gelu", (2, 3)),
    case(f"{MS}BiasGelu", (2, 3), (3,)),
    case(f"{MS}FastGelu", (2, 3), (3,)),
    case(f"{MS}QuickGelu", (2, 3)),
    case(f"{MS}FusedMatMul", (2, 3, 4), (3, 5, 4), alpha=0.5, transB=1, transBatchA=1),
    case(f"{MS}FusedGemm", (2, 3), (4, 3), (4,), transB=1, activation="LeakyRelu", activation_alpha=0.25),
    case(f"{MS}FusedConv", (2, 2, 3, 3), (3, 2, 2, 2), (3,), activation="HardSigmoid", activation_params=[0.1, 0.5]),
    case(f"{MS}Attention", (2, 3, 4), (4, 12), (12,), np.int32([3, 2]), num_heads=2),
    case(f"{MS}Attention", (2, 3, 4), (4, 12), (12,), np.int32([3, 3, 0, 1]), None, (2, 2, 3, 3), num_heads=2),
    case(f"{MS}Attention", (2, 3, 4), (4, 14), (14,), PADDING, num_heads=2, qkv_hidden_sizes=[4, 4, 6], scale=0.5),
    case(
        f"{MS}Attention",
        (2, 2, 4),
        (4, 12),
        (12,),
        PADDING,
        (2, 2, 2, 1, 2),
        outputs="y kv",
        num_heads=2,
        unidirectional=1,
    ),
    case(f"{MS}MultiHeadAttention", (2, 2, 4), (2, 3, 4), (2, 3, 6), (14,), PADDING, (1, 2, 2, 3), num_heads=2),
    case(f"{MS}MultiHeadAttention", (2, 2, 4), (2, 2, 3, 2), (2, 2, 3, 2), num_heads=2),
    case(
        f"{MS}MultiHeadAttention",
        *[(2, 2, 4)] * 3,
        *[None] * 3,
        *[(2, 2, 1, 2)] * 2,
        outputs="y k v",
        num_heads=2,
        unidirectional=1,
    ),
    grouped((2, 3, 16), (2, 3, 8), (2, 3, 8), None, None, np.int32([2, 2]), np.int32(3), softcap=2.0),
    grouped((2, 3, 32), None, None, None, None, np.int32([2, 2]), np.int32(3), local_window_size=2),
    grouped(
        (2, 1, 16), (2, 1, 8), (2, 1, 8), *[(2, 1, 3, 8)] * 2, np.int32([3, 1]), np.int32(4), *[None] * 3, (2, 2, 1, 4)
    ),
    grouped(
        *[(1, 2, 32), (1, 2, 16), (1, 2, 16), (1, 1, 2, 16), (1, 1, 2, 16), np.int32([3]), np.int32(4)],
        *[np.cos(WIDE_ANGLES), np.sin(WIDE_ANGLES)],
        do_rotary=1,
    ),
    case(f"{MS}RotaryEmbedding", (2, 3, 8), np.int64(PADDING * 5), *TABLES),
    case(f"{MS}RotaryEmbedding", (2, 2, 3, 4), np.int64([2]), *TABLES, interleaved=1),
    case(f"{MS}RotaryEmbedding", (2, 3, 12), np.int64([0]), *TABLES, num_heads=2, rotary_embedding_dim=4),
]

# Aliases, and those that ONNX's node tests and the other files of this folder cover.
TESTED_ELSEWHERE = """Cast ConcatFromSequence CumProd DequantizeLinear Expm1 GatherND Gemm If Log1p Mod QuantizeLinear
    Range Scan ScatterElements ScatterND SequenceAt SpaceToDepth TensorScatter TransposeMatMul MatMulNBits
    AveragePool Conv MaxPool GatherBlockQuantized DynamicQuantizeMatMul MatMulIntegerToFloat""".split()


def test_every_definition_has_a_case():
    tested = {*(each.id for each in CASES), *TESTED_ELSEWHERE}
    assert [op for op in DEFINITIONS if op.removeprefix(MS) not in tested and "QLinear" not in op] == []


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
def test_definition(op, inputs, outputs, attributes, is_dynamic):
    random = np.random.default_rng(zlib.crc32(repr((op, attributes)).encode()))
    names = ["" if given is None else f"x{position}" for position, given in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    feeds = {name: random.standard_normal(s, np.float32) * 0.7 for name, s in given.items() if isinstance(s, tuple)}
    specs = {name: (array.dtype, list(array.shape)) for name, array in feeds.items()}
    if is_dynamic and "x0" in specs:
        specs["x0"][1][: 2 if len(inputs[0]) == 3 else 1] = ["first", "second"][: 2 if len(inputs[0]) == 3 else 1]
    domain, _, op_type = op.rpartition(".")
    node = helper.make_node(op_type, names, outputs, domain=domain, **attributes)
    constants = {name: array for name, array in given.items() if name and name not in feeds}
    proto = model_of([node], specs, list(filter(None, outputs)), constants)
    # A nearest pixel, or a floor, changes at places that a short step is unlikely to cross.
    assert_slopes(typed(proto, feeds), feeds, list(feeds), step=1e-3, tolerance=5e-3)
