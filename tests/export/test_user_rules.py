import json
from pathlib import Path

import numpy as np
import pytest

from devplace import DevplaceError, Op, to_onnx
from devplace.export import rule
from tests.support.small_models import model_of
from tests.support.stock_onnxruntime import run_stock

X = np.array([[-2, 0.5, 3]], np.float32)
VERSION_1 = Path(__file__).parent / "rules_version_1.json"


def converted(op, **options):
    return run_stock(to_onnx(model_of(op), {"x": (X.dtype, X.shape)}, **options), {"x": X})["y"]


@rule("TestAffine")
def affine(op, x, *, slope: float, offsets: list[float] | None = None):
    return x * slope + (offsets or 0)


def test_a_python_rule_gets_its_arguments_as_keywords():
    y = converted(Op.make("TestAffine", "x", "y", slope=2, offsets=[1.0, 2.0, 3.0]))
    np.testing.assert_array_equal(y, [[-3, 3, 9]])
    with pytest.raises(DevplaceError, match="lacks the argument 'slope'"):
        converted(Op.make("TestAffine", "x", "y"))
    with pytest.raises(DevplaceError, match="does not read the argument 'mode'"):
        converted(Op.make("TestAffine", "x", "y", slope=2, mode=1))


def test_a_built_in_rule_cannot_be_replaced():
    with pytest.raises(DevplaceError, match="'Relu' is already registered"):
        rule("Relu")(affine)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_rule_file_of_version_1_opens(encoding, tmp_path):
    (path := tmp_path / "mes règles.JSON").write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    for op, expected in [
        (Op.make("MyLeaky", "x", "y", slope=0.5, tuning=3), [-1, 0.5, 3]),
        (Op.make("MyLeaky", "x", "y"), [-0.5, 0.5, 3]),
        (Op.make("MyScale", "x", "y", scale=2.0), [-4, 1, 6]),
    ]:
        np.testing.assert_array_equal(converted(op, rules=[path]), [expected])
    with pytest.raises(DevplaceError, match="'per_channel' is not supported: use PRelu"):
        converted(Op.make("MyLeaky", "x", "y", per_channel=1), rules=[path])
    with pytest.raises(DevplaceError, match="cannot express it: it calls the café"):
        converted(Op.make("MyRemote", "x", "y"), rules=[path])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"target": "Rleu"}, "no operator 'Rleu'"),
        ({"target": "Elu", "arguments": {"a": "alpah"}}, "Did you mean 'alpha'"),
        ({"target": "Elu", "defaults": {"alpha": "one"}}, "must be of type FLOAT"),
        ({"target": "Elu", "ignore": []}, "Did you mean 'ignored'"),
        ({"target": "Elu", "ignored": "x"}, "must be a JSON array"),
        ({"target": "Elu", "matcher": "Relu"}, "exactly one of"),
        ({"matcher": "Nothing"}, "no operator 'Nothing' has a rule"),
        ("Relu", "a row is an object"),
    ],
)
def test_a_faulty_row_is_named(row, words, tmp_path):
    (path := tmp_path / "rules.json").write_text(json.dumps({"version": 1, "rules": {"Mine": row}}))
    with pytest.raises(DevplaceError, match=f"rules.json, row 'Mine': .*{words}"):
        converted(Op.make("Relu", "x", "y"), rules=[path])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ('{"version": 1, "rules": {"A"', "truncated"),
        ('{"version": 2, "rules": {}}', "Upgrade devplace"),
        ('{"version": 1, "rules": {"A": {"target": "Abs"}, "A": {"target": "Neg"}}}', "'A' occurs twice"),
        ('{"version": 1, "rules": {"Relu": {"target": "Abs"}}}', "already has a rule"),
        ("[]", "not a rule file"),
    ],
)
def test_a_faulty_file_is_named(text, words, tmp_path):
    (path := tmp_path / "rules.json").write_text(text)
    with pytest.raises(DevplaceError, match=f"rules.json.*{words}"):
        converted(Op.make("Relu", "x", "y"), rules=[path])
