"""Comparing two models' structure and weights."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from devplace.devices import Device
from devplace.editing.alignment import matches
from devplace.editing.models import own_model
from devplace.editing.outlines import Outline, outline
from devplace.errors import UsageError
from devplace.files import array_chunks
from devplace.net import Argument, Model, Net, Op
from devplace.net.fills import is_fill, is_quantized, joins_parts
from devplace.net.kinds import AnyModel
from devplace.net.versions import Dataflow
from devplace.tensors import Array, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

_PAIRING_KEYS = (attrgetter("type", "outputs"), attrgetter("type"))


class Difference(NamedTuple):
    """One way in which the second model differs from the first. `str` gives it as a line of text.

    Attributes:
        part: `inputs`, `outputs`, `operator`, `weight` or `init operator`; in ONNX also `function` or `metadata`.
        change: `added`, `removed` or `changed`.
        subject: The operator, the weight or the key.
        detail: What about it differs.
    """

    part: str
    change: str
    subject: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.change} {self.part}{self.subject and ' '}{self.subject}{self.detail and ': '}{self.detail}"


def diff(first: AnyModel, second: AnyModel, *, tolerance: float = 0.0) -> list[Difference]:
    """Compare two models' inputs, outputs, operators, devices and weights.

    Args:
        first: A Caffe2 `Model`, or an ONNX model as a `ModelProto`, an `onnx_ir.Model` or a path.
        second: Another model of the same kind.
        tolerance: Weights count as equal where no element is further off than this.

    Returns:
        How `second` differs from `first`. The list is empty if it does not.

    Raises:
        UsageError: One is a Caffe2 net and the other an ONNX model, or the tolerance is negative.
        FileError: A path does not hold a model.
    """
    if not tolerance >= 0:
        raise UsageError(f"the tolerance cannot be {tolerance}. Give zero or more.")
    old, new = own_model(first, name="first"), own_model(second, name="second")
    if isinstance(old, Model) and isinstance(new, Model):
        init = _operators("init operator", _computing(old), _computing(new))
        return [*_shared_parts(outline(old), outline(new), tolerance, _fill_changes(old, new)), *init]
    if isinstance(old, Model) or isinstance(new, Model):
        raise UsageError("a Caffe2 net cannot be compared with an ONNX model. Convert the net first, and compare that.")
    return [*_shared_parts(outline(old), outline(new), tolerance, {}), *_onnx_parts(old, new)]


def _shared_parts(first: Outline, second: Outline, tolerance: float, notes: Mapping[str, str]) -> Iterator[Difference]:
    for part, old, new in (("inputs", first.inputs, second.inputs), ("outputs", first.outputs, second.outputs)):
        if old != new:
            yield Difference(part, "changed", "", f"{', '.join(old) or 'none'} -> {', '.join(new) or 'none'}")
    yield from _operators("operator", first.net, second.net)
    for name in dict.fromkeys([*first.weights, *second.weights]):
        if name not in first.weights or name not in second.weights:
            change, holder = ("removed", first) if name in first.weights else ("added", second)
            yield Difference("weight", change, repr(name), str(TensorSpec.of(holder.weights[name])))
        elif any(details := [_array_change(first.weights[name], second.weights[name], tolerance), notes.get(name)]):
            yield Difference("weight", "changed", repr(name), "; ".join(filter(None, details)))


def _onnx_parts(first: "ir.Model", second: "ir.Model") -> Iterator[Difference]:
    from devplace.editing.onnx.outlines import facts_of, net_of

    old_bodies, new_bodies = (
        {".".join(filter(None, key)): net_of(function.graph) for key, function in model.functions.items()}
        for model in (first, second)
    )
    for name in dict.fromkeys([*old_bodies, *new_bodies]):
        if name not in old_bodies or name not in new_bodies:
            yield Difference("function", "removed" if name in old_bodies else "added", repr(name))
        elif changes := list(_nested_changes(old_bodies[name], new_bodies[name])):
            yield Difference("function", "changed", repr(name), "; ".join(changes))
    old, new = ({**model.metadata_props, **facts_of(model)} for model in (first, second))
    for key in dict.fromkeys([*old, *new]):
        if old.get(key) != new.get(key):
            change = "added" if key not in old else "removed" if key not in new else "changed"
            detail = " -> ".join(_shortened(repr(facts[key])) for facts in (old, new) if key in facts)
            yield Difference("metadata", change, repr(key), detail)


def _nested_changes(first: Net, second: Net) -> Iterator[str]:
    yield from map(str, _operators("operator", first, second))
    for part, old, new in (
        ("inputs", first.external_inputs, second.external_inputs),
        ("outputs", first.external_outputs, second.external_outputs),
    ):
        if old != new:
            yield f"{part} {list(old)} -> {list(new)}"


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
            yield from (f"in {name}, {found}" for found in _nested_changes(before.n, after.n))
        elif before != after:
            yield f"{name} {_shown(before)} -> {_shown(after)}"


def _device(op: Op, net: Net) -> str:
    return str(Device.from_option(op.device_option or net.device_option))


def _shown(argument: Argument | None) -> str:
    if argument is None:
        return "unset"
    text = "a net" if argument.n else f"{len(argument.nets)} nets" if argument.nets else repr(argument.value)
    return _shortened(text)


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


def _fill_changes(first: Model, second: Model) -> dict[str, str]:
    """What the fills of each weight say beside its values."""
    old_makers, new_makers = _last_writers(first), _last_writers(second)
    changes = {}
    for name in filter(second.weights.__contains__, first.weights):
        old, new, details = old_makers[name], new_makers[name], []
        if _quantization(old) != _quantization(new):
            details.append(f"scale and zero point {_quantization(old)} -> {_quantization(new)}")
        if (was := _device(old, first.init)) != (now := _device(new, second.init)):
            details.append(f"device {was} -> {now}")
        changes[name] = "; ".join(details)
    return changes


def _array_change(old: Array, new: Array, tolerance: float) -> str:
    if TensorSpec.of(old) != TensorSpec.of(new):
        return f"{TensorSpec.of(old)} -> {TensorSpec.of(new)}"
    count, largest = 0, 0.0
    for was, now in zip(array_chunks(old), array_chunks(new), strict=True):
        differs = (was != now) & ((was == was) | (now == now))  # NaN equals NaN here.
        if old.dtype.kind in "OSU":
            count += int(differs.sum())
        elif differs.any():
            wide = np.complex128 if old.dtype.kind == "c" else np.float64
            gaps = np.abs(was[differs].astype(wide) - now[differs].astype(wide))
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
