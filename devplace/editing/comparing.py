"""Comparing two models' structure and weights."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from devplace.devices import Device
from devplace.editing.alignment import matches
from devplace.errors import UsageError
from devplace.files import array_chunks
from devplace.net import Argument, Model, Net, Op
from devplace.net.fills import is_fill, is_quantized, joins_parts
from devplace.net.model import require_model
from devplace.net.versions import Dataflow
from devplace.tensors import Array, TensorSpec

_PAIRING_KEYS = (attrgetter("type", "outputs"), attrgetter("type"))


class Difference(NamedTuple):
    """One way in which the second model differs from the first."""

    part: str
    """inputs, outputs, operator, weight or init operator."""
    change: str
    """added, removed or changed."""
    subject: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.change} {self.part}{self.subject and ' '}{self.subject}{self.detail and ': '}{self.detail}"


def diff(first: Model, second: Model, *, tolerance: float = 0.0) -> list[Difference]:
    """How `second` differs from `first`. Weights count as equal where no element is further off than `tolerance`."""
    require_model(first, "first")
    require_model(second, "second")
    if not tolerance >= 0:
        raise UsageError(f"the tolerance cannot be {tolerance}. Give zero or more.")
    return [
        *_declarations(first, second),
        *_operators("operator", first.net, second.net),
        *_weights(first, second, tolerance),
        *_operators("init operator", _computing(first), _computing(second)),
    ]


def _declarations(first: Model, second: Model) -> Iterator[Difference]:
    rows = {
        "inputs": (_inputs(first), _inputs(second)),
        "outputs": (list(first.net.external_outputs), list(second.net.external_outputs)),
    }
    for part, (old, new) in rows.items():
        if old != new:
            yield Difference(part, "changed", "", f"{', '.join(old) or 'none'} -> {', '.join(new) or 'none'}")


def _inputs(model: Model) -> list[str]:
    made, specs = set(Dataflow(model.init.ops).written), model.value_info
    free = Dataflow(model.net.ops).free()
    return [f"{blob} {specs[blob]}" if blob in specs else blob for blob in free if blob in specs or blob not in made]


def _operators(part: str, first: Net, second: Net) -> Iterator[Difference]:
    for old, new in _paired(first.ops, second.ops):
        if old and new:
            if changes := list(_changes(old, new, first, second)):
                yield Difference(part, "changed", str(old), "; ".join(changes))
        else:
            yield Difference(part, "added" if new else "removed", str(new or old))


def _paired(
    first: Sequence[Op], second: Sequence[Op], keys: Sequence[Callable[[Op], Hashable]] = _PAIRING_KEYS
) -> Iterator[tuple[Op | None, Op | None]]:
    """Operators are paired by the first key, and those left between such pairs by the next."""
    if not (keys and first and second):
        yield from ((op, None) for op in first)
        yield from ((None, op) for op in second)
        return
    old = new = 0
    for i, j in matches(list(map(keys[0], first)), list(map(keys[0], second))):
        yield from _paired(first[old:i], second[new:j], keys[1:])
        yield first[i], second[j]
        old, new = i + 1, j + 1
    yield from _paired(first[old:], second[new:], keys[1:])


def _changes(old: Op, new: Op, first: Net, second: Net) -> Iterator[str]:
    fields = {
        "inputs": (list(old.inputs), list(new.inputs)),
        "outputs": (list(old.outputs), list(new.outputs)),
        "control inputs": (list(old.control_inputs), list(new.control_inputs)),
        "name": (old.name, new.name),
        "engine": (old.engine, new.engine),
        "device": (_device(old, first), _device(new, second)),
    }
    yield from (f"{field} {was!r} -> {now!r}" for field, (was, now) in fields.items() if was != now)
    for name in dict.fromkeys([*old.args, *new.args]):
        before, after = old.argument(name), new.argument(name)
        if before and after and before.n and after.n:
            yield from (f"in {name}, {found}" for found in _operators("operator", before.n, after.n))
        elif before != after:
            yield f"{name} {_shown(before)} -> {_shown(after)}"


def _device(op: Op, net: Net) -> str:
    return str(Device.from_option(op.device_option or net.device_option))


def _shown(argument: Argument | None) -> str:
    if argument is None:
        return "unset"
    text = "a net" if argument.n else f"{len(argument.nets)} nets" if argument.nets else repr(argument.value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _weights(first: Model, second: Model, tolerance: float) -> Iterator[Difference]:
    old_makers, new_makers = _last_writers(first), _last_writers(second)
    for name in dict.fromkeys([*first.weights, *second.weights]):
        if name not in first.weights or name not in second.weights:
            change, model = ("removed", first) if name in first.weights else ("added", second)
            yield Difference("weight", change, repr(name), str(TensorSpec.of(model.weights[name])))
            continue
        old, new = old_makers[name], new_makers[name]
        details = [_array_change(first.weights[name], second.weights[name], tolerance)]
        if _quantization(old) != _quantization(new):
            details.append(f"scale and zero point {_quantization(old)} -> {_quantization(new)}")
        if (was := _device(old, first.init)) != (now := _device(new, second.init)):
            details.append(f"device {was} -> {now}")
        if any(details):
            yield Difference("weight", "changed", repr(name), "; ".join(filter(None, details)))


def _array_change(old: Array, new: Array, tolerance: float) -> str:
    if TensorSpec.of(old) != TensorSpec.of(new):
        return f"{TensorSpec.of(old)} -> {TensorSpec.of(new)}"
    count, largest = 0, 0.0
    for was, now in zip(array_chunks(old), array_chunks(new), strict=True):
        differs = (was != now) & ((was == was) | (now == now))  # NaN equals NaN here.
        if old.dtype.kind == "O":
            count += int(differs.sum())
        elif differs.any():
            gaps = np.abs(was[differs].astype(np.float64) - now[differs])
            gaps = np.where(np.isnan(gaps), np.inf, gaps)
            count += int(differs.sum() if tolerance == 0 else (gaps > tolerance).sum())
            largest = max(largest, float(gaps.max()))
    by = f", by up to {largest:.3g}" if largest else ""
    return f"{count:,} of {old.size:,} values differ{by}" if count else ""


def _quantization(op: Op) -> tuple[float, int] | None:
    return (op.args.get("Y_scale", 1.0), op.args.get("Y_zero_point", 0)) if is_quantized(op) else None


def _last_writers(model: Model) -> dict[str, Op]:
    return {blob: op for op in model.init.ops for blob in op.outputs}


def _computing(model: Model) -> Net:
    """The init operators that `weights` does not account for, and the fills that these overwrite."""
    ops = model.init.ops
    flow = Dataflow(ops)
    others = [position for position, op in enumerate(ops) if not (is_fill(op) or joins_parts(op))]
    read = {
        flow.producer.get(version) for at in others for version in flow.reads[at] if version != flow.final(version.blob)
    }
    return Net(
        tuple(ops[at] for at in sorted({*others, *(at for at in read if at is not None)})),
        device_option=model.init.device_option,
    )
