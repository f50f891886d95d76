"""Caffe2's own check of an operator: its counts of inputs and outputs, in-place writes and required arguments."""

import json
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any

from devplace.net.ops import Op


def form_fault(op: Op) -> str | None:
    """Why Caffe2 would refuse to create `op`, or None. Types that Caffe2 does not have are the user's own, and pass."""
    form = _table()["operators"].get(op.type)
    if form is None:
        return None
    for side, count in (("inputs", len(op.inputs)), ("outputs", len(op.outputs))):
        fewest, most = form[side]
        if count < fewest or (most is not None and count > most):
            wanted = f"{fewest} or more" if most is None else fewest if fewest == most else f"{fewest} to {most}"
            return f"{op.type} takes {wanted} {side}, not {count}"
    if missing := [name for name in form.get("arguments", []) if name not in op.args]:
        return f"{op.type} needs the argument {missing[0]!r}"
    required = form.get("must_share", [])
    for read, written in required:
        if read < len(op.inputs) and written < len(op.outputs) and op.inputs[read] != op.outputs[written]:
            return f"{op.type} must write its output {written} over its input {op.inputs[read]!r}"
    allowed = form.get("may_share", [])
    for read, written in shared_pairs(op) if allowed != "any" else ():
        if max(read, written) < _table()["probed"] and [read, written] not in required + allowed:
            return f"{op.type} cannot write its output {written} over its input {op.inputs[read]!r}"
    return None


def known_types() -> Collection[str]:
    operators: Collection[str] = _table()["operators"]
    return operators


def has_known_form(op: Op) -> bool:
    return op.type in known_types()


def shared_pairs(op: Op) -> list[tuple[int, int]]:
    """The positions of each input and output that are one blob."""
    written = {blob: position for position, blob in enumerate(op.outputs)}
    return [(position, written[blob]) for position, blob in enumerate(op.inputs) if blob in written]


@cache
def _table() -> Any:
    return json.loads(files("devplace.schemas").joinpath("caffe2_operator_forms.json").read_bytes())
