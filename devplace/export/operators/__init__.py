"""The built-in conversion rules: one module to a family of operators, and the tables in schemas/rules."""

import pkgutil
from importlib import import_module, resources

from devplace.export.rules import RULES
from devplace.export.table import parse_table


def load_builtin_rules() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)
    for table in sorted(resources.files("devplace.schemas").joinpath("rules").iterdir(), key=str):
        for op_type, rule in parse_table(table.read_text("utf-8"), table.name, is_builtin=True).items():
            RULES.add(op_type, rule)
