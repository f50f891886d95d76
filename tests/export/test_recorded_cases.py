from collections import defaultdict

import pytest

from devplace import to_onnx
from devplace.export.operators.aten.calls import FUNCTIONS
from devplace.export.rules import RULES, find_rule
from tests.support.recorded_cases import arrays_of, check_case, model_of, read_cases

CASES = defaultdict(list)
for recorded in read_cases():
    CASES[recorded["op"]].append(recorded)

# The notes of the rules that real Caffe2 cannot judge on a CPU. Their families' tests check them by a formula.
UNRECORDABLE = ("only a CUDA kernel", "draws anew", "between devices")


@pytest.mark.parametrize("op_type", CASES)
def test_export_computes_what_caffe2_did(op_type):
    for case in CASES[op_type]:
        try:
            check_case(case)
        except Exception as error:
            error.add_note(f"in the case {case['name']}")
            raise


def test_every_pytorch_function_has_a_recorded_case():
    called = {model_of(case).net.ops[0].args["operator"] for case in CASES["ATen"]}
    # Caffe2 1.10 no longer has these two names, under which PyTorch 0.4 and 1.0 wrote argmax and argmin.
    assert FUNCTIONS.keys() - called == {"_argmax", "_argmin"}


def test_standard_cells_need_no_loop():
    standard = [case for case in CASES["RecurrentNetwork"] if "standard_" in case["name"]]
    assert len(standard) == 16
    for case in standard:
        inputs = {name: (array.dtype, [None] * array.ndim) for name, array in arrays_of(case["inputs"]).items()}
        nodes = [node.op_type for node in to_onnx(model_of(case), inputs, list(case["outputs"])).graph.node]
        _, kind, layers = case["name"].split("-")[1].split("_")
        assert (nodes.count("Loop"), nodes.count(kind.upper())) == (0, int(layers))


def test_every_rule_has_a_recorded_case():
    # Scopes and Int8 fills occur only within the cases of other operators.
    models = [model_of(case) for op_type in ("If", "Int8Conv") for case in CASES[op_type]]
    covered = {*CASES, *(op.type for model in models for net in (model.net, model.init) for op in net.walk())}
    rules = {op_type: find_rule(op_type) for op_type in RULES}
    lacking = [
        op_type
        for op_type, rule in rules.items()
        if rule.convert and rule.family != "user" and not any(note in rule.note for note in UNRECORDABLE)
        if op_type not in covered
    ]
    assert lacking == []
