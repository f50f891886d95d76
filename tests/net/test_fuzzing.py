import pytest

from tools.fuzz import run_case

CASES = {"wire": 2000, "text": 300, "minidb": 300, "pickle": 1500, "arrays": 200, "input": 3000}
CASES |= {"plan": 60, "weights": 150, "onnx": 100, "mapped": 1000, "recipe": 40, "checkpoint": 40, "adapters": 60}
CASES |= {"report": 60, "metadata": 500, "augment": 500}


@pytest.mark.parametrize("target", CASES)
def test_damaged_input_is_read_rightly_or_refused(target):
    accepted = sum(run_case(target, number) for number in range(CASES[target]))
    assert 0.1 < accepted / CASES[target] < 0.9
