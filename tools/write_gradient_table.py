"""Rewrite the table of operators in docs/gradients.md: `python -m tools.write_gradient_table`."""

import re
from pathlib import Path

import onnx

from devplace.autodiff import GRADIENT_RULES, no_gradient
from devplace.graph.definitions import DEFINITIONS, has_function

PAGE = Path(__file__).parents[1] / "docs" / "gradients.md"
TABLE = re.compile(r"^\| How \| Operators \|\n(?:\|.*\n)+", re.MULTILINE)
MICROSOFT = "com.microsoft."


def takes_floats(schema, parameters):
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    return any("tensor(float)" in " ".join(allowed.get(each.type_str, [each.type_str])) for each in parameters)


def table():
    standard = {
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if not schema.domain and not schema.deprecated
        if takes_floats(schema, schema.inputs) and takes_floats(schema, schema.outputs)
    }
    constant = {op for op in GRADIENT_RULES if GRADIENT_RULES[op] is no_gradient}
    ruled = set(GRADIENT_RULES) - constant
    functions = {op for op in standard if has_function(op, onnx.defs.onnx_opset_version())}
    defined = {*DEFINITIONS, *functions} - set(GRADIENT_RULES)
    foreign = {op for op in ruled | defined if op.startswith(MICROSOFT)}
    rows = {
        "By a rule": ruled - foreign,
        "Through simpler operators": defined - foreign,
        "ONNX Runtime's own, in `com.microsoft`": {op.removeprefix(MICROSOFT) for op in foreign},
        "Their outputs count as constants": constant,
        "Refused": standard - ruled - defined - constant,
    }
    return "| How | Operators |\n| --- | --- |\n" + "".join(
        f"| {how} | {', '.join(sorted(operators))} |\n" for how, operators in rows.items()
    )


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
