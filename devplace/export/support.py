"""The support table, made from the registry of rules."""

from collections.abc import Iterable
from typing import NamedTuple

from devplace.export.rules import RULES, find_rule
from devplace.export.table import read_tables
from devplace.files import PathLike


class Support(NamedTuple):
    op_type: str
    family: str
    converts: bool
    note: str
    """A limit of the conversion, or the reason for refusing it."""


def support_table(rules: Iterable[PathLike] = ()) -> list[Support]:
    found = {op_type: find_rule(op_type) for op_type in RULES} | read_tables(rules)
    return [
        Support(op_type, rule.family.replace("_", " "), rule.convert is not None, rule.note)
        for op_type, rule in sorted(found.items())
        if rule is not None
    ]
