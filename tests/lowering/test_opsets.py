"""Other opsets give the values that real Caffe2 recorded, or are refused with the opset that would do."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import devplace
from devplace import Op, to_onnx
from devplace.errors import ConversionError, UsageError
from devplace.export import export
from devplace.graph.files import to_proto
from devplace.lowering import lower
from devplace.lowering.opsets import NEWEST_OPSET
from tests.support.other_runtimes import run_on
from tests.support.recorded_cases import check_case, read_cases
from tests.support.small_models import SAMPLE_NETS, model_of
from tests.support.stock_onnxruntime import run_stock

pytestmark = pytest.mark.filterwarnings("ignore::devplace.DevplaceWarning")

# Between them, these need every form of an older opset that a Caffe2 net can.
OPERATORS = """BitwiseAnd BitwiseXor Gelu LayerNorm LengthsMax LpPool Mish PrependDim RecurrentNetwork ReduceMax
    ScatterWeightedSum SparseLengthsSum Split While""".split()
RECORDED = read_cases()
CASES = {op_type: [case for case in RECORDED if case["op"] == op_type][:3] for op_type in OPERATORS}
DIGITS = SAMPLE_NETS / "digits"


@pytest.mark.parametrize("op_type", OPERATORS)
def test_the_oldest_opset_computes_what_caffe2_did(op_type):
    assert CASES[op_type]
    for case in CASES[op_type]:
        check_case(case, opset=13)


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (15, 8), (17, 8), (19, 9), (21, 10), (NEWEST_OPSET, 14)])
def test_each_opset_has_the_oldest_ir_version_that_allows_it(opset, ir_version):
    proto = to_onnx(devplace.load(DIGITS), opset=opset)
    assert ([entry.version for entry in proto.opset_import], proto.ir_version) == ([opset], ir_version)
    got = run_stock(proto, np.load(DIGITS / "inputs.npz"))["prob"]
    np.testing.assert_allclose(got, np.load(DIGITS / "expected.npz")["prob"], atol=1e-5)


@pytest.mark.parametrize("name", ["detector", "int8", "lstm"])
def test_opset_17_runs_on_onnx_runtime_1_16(name):
    exported, expected = (
        export(devplace.load(SAMPLE_NETS / name), opset=17),
        np.load(SAMPLE_NETS / name / "expected.npz"),
    )
    results = run_on("old", exported, np.load(SAMPLE_NETS / name / "inputs.npz"))
    for blob, got in zip(exported.output_blobs, results, strict=True):
        np.testing.assert_allclose(got, expected[blob], rtol=1e-3, atol=1e-4)


def test_what_an_opset_cannot_say_is_refused_with_one_that_can():
    model = model_of(Op.make("RoIAlign", ["x", "rois"], "y", aligned=1))
    with pytest.raises(ConversionError, match=r"RoIAlign operator 'y'.* opset 13. Use `opset=16`") as refusal:
        to_onnx(model, {"x": (1, 2, 8, 8), "rois": (3, 5)}, opset=13)
    assert refusal.value.operators == ("RoIAlign",)


@pytest.mark.parametrize("opset", [12, NEWEST_OPSET + 1, "17", True])
def test_an_opset_that_cannot_be_written_is_a_wrong_call(opset):
    with pytest.raises(UsageError, match="Choose one from 13 to"):
        to_onnx(devplace.load(DIGITS), opset=opset)


@pytest.mark.parametrize(
    "body",
    [
        "y = HardSwish(x)",
        "t = Constant<value_ints = [-1, 4, 3]>() y = Reshape<allowzero = 1>(x, t)",
        "y = Trilu<upper = 0>(x)",
        "y = GroupNormalization<num_groups = 2>(x, w, w)",
        "i = Cast<to = 6>(x) n = BitwiseNot(i) r = Relu(n) y = CastLike(r, x)",
        "s = SplitToSequence<axis = 1>(x) y = ConcatFromSequence<axis = 1>(s)",
        'h = Gelu<approximate = "tanh">(x) y = com.microsoft.Gelu(h)',
    ],
)
def test_an_onnx_model_from_elsewhere_keeps_its_values_and_names(body):
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1], producer_name: "theirs">'
    proto = onnx.parser.parse_model(
        f"{header} g (float[N, 4, 3] x) => (float[N, 4, 3] y) <float[4] w = {{1, 2, 3, 4}}> {{{body}}}"
    )
    model = ir.from_proto(proto)
    lowered = to_proto(lower(model, 13))
    feeds = {"x": np.random.default_rng(0).normal(0, 3, (2, 4, 3)).astype(np.float32)}
    np.testing.assert_allclose(run_stock(lowered, feeds)["y"], run_stock(proto, feeds)["y"], atol=1e-5)
    assert (lowered.producer_name, lowered.graph.output[0]) == ("theirs", proto.graph.output[0])
    assert model.opset_imports[""] == 21
