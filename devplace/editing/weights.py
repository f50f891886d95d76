"""Reading and changing the weights of a draft. They stay operators of its init net, and so views of their file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from devplace.devices import DeviceOption
from devplace.editing.draft import Draft
from devplace.editing.sequence import Node
from devplace.errors import NetError
from devplace.net import Model, Net, Op
from devplace.net.copies import is_device_copy
from devplace.net.fills import fill_ops, fill_spec, is_fill, is_given, is_random, joins_parts
from devplace.tensors import Array, TensorSpec


class Weights(Mapping[str, Array]):
    """Each blob whose last write in the init net is a fill, as `Model.weights` has them, or a copy of one."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def __getitem__(self, name: str) -> Array:
        return self._alone(name).weights[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self.makers(name))

    def __iter__(self) -> Iterator[str]:
        ops = [node.op for node in self._draft.init]
        parts = {part for op in ops if joins_parts(op) for part in op.inputs}
        written = dict.fromkeys(blob for op in ops for blob in op.outputs)
        return (blob for blob in written if blob in self and blob not in parts)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def makers(self, name: str) -> list[Op]:
        """The fill that makes a weight, or the several operators that `fill_ops` can give. Empty for other blobs."""
        init = self._draft.init
        last = init.value(name).writer
        if last is not None and last.type == "Copy" and (source := last.producer()) and is_given(source.op):
            # The replicas of a data-parallel net get their weights so.
            return [replace(source.op, outputs=(name,), device_option=last.op.device_option)]
        if last is None or not (is_fill(last.op) or joins_parts(last.op)):
            return []
        parts = [value.writer.op for value in init.read_by(last) if value.writer and is_fill(value.writer.op)]
        return [*parts, last.op] if len(parts) == len(last.inputs) else []

    def twins(self, name: str) -> list[Node]:
        """The init operators that copy a weight to other devices, in order."""
        init, found = self._draft.init, []
        pending = [init.value(name)]
        while pending:
            for node in init.readers(pending.pop()):
                if is_device_copy(node.op) and init.is_final(copy := init.written_by(node)[0]):
                    found.append(node)
                    pending.append(copy)
        return found

    def spec(self, name: str) -> TensorSpec:
        makers = self.makers(name)
        return fill_spec(makers[0]) if len(makers) == 1 else TensorSpec.of(self[name])

    def rename(self, old: str, new: str) -> None:
        """Rename a blob, and the parts from which it is joined if it is such a weight."""
        for part in self.makers(old)[:-1]:
            renamed = new + part.outputs[0].removeprefix(old)
            self._draft.rename(part.outputs[0], self._draft.fresh_name(renamed))
        self._draft.rename(old, new)

    def add(self, name: str, value: ArrayLike | Op, device_option: DeviceOption | None) -> None:
        self._draft.require_new(name)
        self._append(_fills(name, value), device_option)

    def copy(self, name: str, new: str) -> None:
        last = self.makers(name)[-1]
        # A random fill would draw other values under another name.
        self.add(new, last if is_fill(last) and not is_random(last) else self[name], last.device_option)

    def set(self, name: str, value: ArrayLike | Op, *, resize: bool) -> None:
        draft = self._draft
        while (writer := draft.init.value(name).writer) is not None and is_device_copy(writer.op):
            if not draft.init.is_final(source := draft.init.read_by(writer)[0]) or source.blob == name:
                break
            name = source.blob
        copies = self.twins(name)
        if writer is None and name not in draft.inputs:
            raise NetError(f"the net has no weight {name!r}.{draft.hint(name)} `add_weight` makes a new one.")
        if name not in self:
            ops = _fills(name, value)
        else:
            old = self.spec(name)
            new = fill_spec(_named(name, value)) if isinstance(value, Op) else TensorSpec.of(np.asarray(value))
            if not _fits(new, old, resize):
                remedy = "Give values of its kind." if resize else "Give values that fit, or pass `resize=True`."
                raise NetError(f"the weight {name!r} is {old}, and cannot become {new}. {remedy}")
            ops = self._refill(name, value, old)
        self._append(ops, writer.op.device_option if writer else None)
        draft.init.insert([node.op for node in copies], draft.init.last)
        draft.journal.drop(draft.inputs, name)
        draft.journal.drop(draft.specs, name)

    def _refill(self, name: str, value: ArrayLike | Op, old: TensorSpec) -> Sequence[Op]:
        if isinstance(value, Op):
            return _fills(name, value)
        given = np.asarray(value)
        array = given.astype(old.dtype, copy=False)
        if old.dtype.kind in "iu" and not np.array_equal(array, given):
            raise NetError(f"the weight {name!r} is {old}, which cannot hold these values. Clip or rescale them.")
        # Starting from the old fill keeps what else it says, such as an Int8 tensor's scale.
        return self._alone(name).with_weights({name: array}).init.ops

    def _alone(self, name: str) -> Model:
        original = self._draft.original
        init = Net(tuple(self.makers(name)), device_option=original.init.device_option)
        return Model(Net(), init, source=original.source, seed=original.seed)

    def _append(self, ops: Sequence[Op], device_option: DeviceOption | None) -> None:
        init = self._draft.init
        init.insert([replace(op, device_option=op.device_option or device_option) for op in ops], init.last)


def _fits(new: TensorSpec, old: TensorSpec, resize: bool) -> bool:
    kinds = {"f": "fiu", "i": "iu", "u": "iu"}.get(old.dtype.kind, old.dtype.kind + "SU" * (old.dtype.kind == "O"))
    return new.dtype.kind in kinds and (resize or new.shape == old.shape)


def _fills(name: str, value: ArrayLike | Op) -> Sequence[Op]:
    if isinstance(value, Op):
        return [_named(name, value)]
    array = np.asarray(value)
    # Python's floats carry no width, and Caffe2's operators work in float32.
    is_plain = array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic)
    return fill_ops(name, array.astype(np.float32) if is_plain else array)


def _named(name: str, fill: Op) -> Op:
    named = replace(fill, outputs=(name,))
    if not is_fill(named):
        raise NetError(f"{fill.type} cannot initialise {name!r}. Give an array, or a fill with no inputs.")
    return named
