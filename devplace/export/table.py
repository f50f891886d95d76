"""Rule files: conversions that are plain renames, as rows of JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from devplace.arguments import as_paths
from devplace.errors import FileError, GraphError, suggestion
from devplace.export.context import OpContext
from devplace.export.rules import RULES, Rule, find_rule
from devplace.files import PathLike, read_text
from devplace.graph import Value
from devplace.graph.builder import OPSET
from devplace.graph.inference import attribute_types
from devplace.near_misses import explain

TABLE_VERSION = 1

_KINDS = ("target", "matcher", "unsupported")
_FIELDS = {
    "target": str,
    "matcher": str,
    "unsupported": str,
    "arguments": dict,
    "defaults": dict,
    "ignored": list,
    "refused": dict,
    "note": str,
}
_ATTRIBUTE_KINDS: dict[str, Any] = {"INT": int, "FLOAT": float, "STRING": str}


class _FaultyRowError(Exception):
    pass


def read_tables(paths: Iterable[PathLike]) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for path in as_paths("rules", paths):
        table = parse_table(read_text(path), str(path))
        if repeated := rules.keys() & table.keys():
            raise FileError(f"{path} has a row for {min(repeated)!r}, as an earlier rule file does. Keep one.")
        rules.update(table)
    return rules


def parse_table(text: str, name: str, *, is_builtin: bool = False) -> dict[str, Rule]:
    try:
        table = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = explain(text.encode(errors="replace")) or f"is not valid JSON, or is truncated: {error}. Correct it."
        raise FileError(f"{name} {cause}") from None
    if not isinstance(table, dict) or not isinstance(table.get("rules"), dict) or "version" not in table:
        raise FileError(f'{name} is not a rule file. Write {{"version": {TABLE_VERSION}, "rules": {{"Type": ROW}}}}.')
    if not isinstance(table["version"], int | float):
        raise FileError(f"{name}: its version is {table['version']!r}, not a number. Write {TABLE_VERSION}.")
    if table["version"] != TABLE_VERSION:
        raise FileError(f"{name} has version {table['version']!r}, but this reads {TABLE_VERSION}. Upgrade devplace.")
    family = name.removesuffix(".json") if is_builtin else "user"
    rules: dict[str, Rule] = {}
    for op_type, row in table["rules"].items():
        try:
            if not is_builtin and (taken := find_rule(op_type)) is not None and taken.convert is not None:
                raise _FaultyRowError("that operator already has a rule. Remove the row.")
            rules[op_type] = replace(_rule(row, rules), family=family)
        except (_FaultyRowError, GraphError) as error:
            raise FileError(f"{name}, row {op_type!r}: {error}") from None
    return rules


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"the key {key!r} occurs twice")
        merged[key] = value
    return merged


def _rule(row: Any, earlier: Mapping[str, Rule]) -> Rule:
    if not isinstance(row, dict) or sum(kind in row for kind in _KINDS) != 1:
        raise _FaultyRowError(f"a row is an object with exactly one of: {', '.join(_KINDS)}.")
    for key, content in row.items():
        if key not in _FIELDS:
            raise _FaultyRowError(f"there is no field {key!r}.{suggestion(key, _FIELDS) or ' Remove it.'}")
        if not isinstance(content, _FIELDS[key]):
            raise _FaultyRowError(
                f"{key!r} must be a JSON {({str: 'string', dict: 'object', list: 'array'})[_FIELDS[key]]}."
            )
    ignored = row.get("ignored", [])
    if not all(isinstance(name, str) for name in (*ignored, *row.get("arguments", {}).values())):
        raise _FaultyRowError("'ignored' and 'arguments' must hold names.")
    if "target" in row:
        return Rule(_renaming(row), ignores=ignored, note=row.get("note", ""))
    if extra := row.keys() & {"arguments", "defaults", "refused"}:
        raise _FaultyRowError(f"{min(extra)!r} goes with 'target' only. Remove it.")
    if "unsupported" in row:
        return Rule(None, note=row["unsupported"])
    matched = earlier.get(row["matcher"]) or find_rule(row["matcher"])
    if matched is None:
        raise _FaultyRowError(f"no operator {row['matcher']!r} has a rule.{suggestion(row['matcher'], RULES)}")
    ignores = [*matched.ignores, *ignored]
    return replace(
        matched, ignores=ignores, note=row.get("note", matched.note), alias_of=matched.alias_of or row["matcher"]
    )


def _renaming(row: Mapping[str, Any]) -> Any:
    target, renames, defaults = row["target"], row.get("arguments", {}), row.get("defaults", {})
    declared = attribute_types(target, OPSET)
    for attribute in (*renames.values(), *defaults):
        if attribute not in declared or declared[attribute].name.rstrip("S") not in _ATTRIBUTE_KINDS:
            raise _FaultyRowError(
                f"ONNX's {target} has no plain attribute {attribute!r}.{suggestion(attribute, declared)}"
            )
    for attribute, default in defaults.items():
        try:
            kind = onnx.AttributeProto.AttributeType.Value(declared[attribute].name)
            whole = isinstance(default, int) and kind == onnx.AttributeProto.FLOAT
            onnx.helper.make_attribute(attribute, float(default) if whole else default, attr_type=kind)
        except (TypeError, ValueError):
            raise _FaultyRowError(f"the default of {attribute!r} must be of type {declared[attribute].name}.") from None

    def convert(op: OpContext, *inputs: Value) -> Sequence[Value]:
        for argument, reason in row.get("refused", {}).items():
            if op.has(argument):
                raise op.error(f"its argument {argument!r} is not supported: {reason}")
        attributes = dict(defaults)
        for argument, attribute in renames.items():
            if op.has(argument):
                kind = declared[attribute].name
                read = op.args if kind.endswith("S") else op.arg
                attributes[attribute] = read(argument, _ATTRIBUTE_KINDS[kind.rstrip("S")])
        return op.g.ops(target, *inputs, outputs=op.output_count, **attributes)

    return convert
