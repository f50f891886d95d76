from collections import defaultdict

import pytest

from devplace.export.rules import RULES, find_rule
from tests.support.recorded_cases import check_case, model_of, read_cases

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
