"""The editor's verbs."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from devplace.arguments import as_names, require
from devplace.devices import DeviceOption, current_device
from devplace.editing import splicing
from devplace.editing.reading import NetView
from devplace.editing.renaming import rename_blobs, swap
from devplace.editing.sequence import BlobValue, Node, order_of
from devplace.editing.spelling import misspellings
from devplace.errors import DevplaceWarning, NetError
from devplace.net import Net, Op
from devplace.tensors import Dim, TensorSpec


class Editor(NetView):
    """Looks at and changes a private copy of a model; `model()` gives the result.

    After every verb the net is valid: each read has a write, an input or a weight behind it, each output exists, and
    each new operator has a form that Caffe2 accepts. A verb that cannot keep it so raises NetError and changes nothing.
    A new operator whose type or argument is misspelt gets a `DevplaceWarning`.

    A new operator or weight with no device option goes on the device of the `device_scope` around the call, or else
    on that of the operator that it is put beside or in place of.

    Args:
        model: The Caffe2 model to start from. It is not changed.
        inputs: Shapes, or dtypes and shapes, by name. They are needed only for shapes that the net leaves open.

    Raises:
        NetError: The weights come from a Load of a whole database, so they are not known.
        UsageError: `model` is not a `Model`.
    """

    def atomic(self) -> AbstractContextManager[None]:
        """A block whose edits are all taken back if it raises.

        Returns:
            The context manager. Such blocks can be nested.
        """
        return self._draft.journal.atomic()

    def append(self, *ops: Op) -> list[Node]:
        """Add operators at the end. One that works in place on an output changes that output.

        Args:
            *ops: The operators, in order.

        Returns:
            The handles of the new operators.

        Raises:
            NetError: The net would not stay valid. Nothing is changed then.
        """
        draft = self._draft
        with self.atomic():
            nodes = draft.add(self._placed(ops, None), draft.ops.last)
            for node in nodes:
                for value in draft.ops.written_by(node):
                    if value.blob in draft.outputs and draft.ops.value(value.blob, node) not in draft.ops.read_by(node):
                        raise NetError(f"{node} would overwrite the output {value.blob!r}. Write another blob.")
            return nodes

    def insert_after(self, place: Node | str, *ops: Op, rewire: bool = True) -> list[Node]:
        """Add operators after one, or after the last write of a blob.

        Args:
            place: The operator, or the blob's name.
            *ops: The operators, in order.
            rewire: Whatever later read the first input of `ops`, the net's outputs included, then reads their last
                one's first output. If false, they are a side branch.

        Returns:
            The handles of the new operators.

        Raises:
            NetError: The net would not stay valid. Nothing is changed then.
        """
        node = self.producer(place) if isinstance(place, str) else self._own(place)
        beside = node or next(iter(self.consumers(str(place))), None)
        with self.atomic():
            add = splicing.splice if rewire else splicing.insert
            return add(self._draft, self._placed(ops, beside), node)

    def insert_before(self, node: Node, *ops: Op, rewire: bool = True) -> list[Node]:
        """Add operators before one.

        Args:
            node: The operator that they go before.
            *ops: The operators, in order.
            rewire: `node` alone then reads their last one's first output in place of their first input. If false, they
                are a side branch.

        Returns:
            The handles of the new operators.

        Raises:
            NetError: The net would not stay valid. Nothing is changed then.
        """
        previous, placed = self._draft.ops.before(self._own(node)), self._placed(ops, node)
        with self.atomic():
            if rewire:
                return splicing.splice(self._draft, placed, previous, only=node)
            return splicing.insert(self._draft, placed, previous)

    def remove(self, *nodes: Node) -> None:
        """Take operators out. What read the first output of each, the net's outputs included, gets its first input.

        Where a reused name or an in-place reader keeps the two blobs from being merged, a Copy stays behind.

        Args:
            *nodes: The operators, in any order.

        Raises:
            NetError: The net would not stay valid. Nothing is changed then.
        """
        with self.atomic():
            for node in sorted(set(map(self._own, nodes)), key=order_of, reverse=True):
                splicing.remove(self._draft, node)

    def replace(self, old: Node | Iterable[Node], *ops: Op) -> list[Node]:
        """Put new operators in place of one or several.

        Args:
            old: The operator or operators that go.
            *ops: The new ones. They must write each blob that the rest of the net needs.

        Returns:
            The handles of the new operators.

        Raises:
            NetError: The net would not stay valid. Nothing is changed then.
        """
        nodes = [self._own(node) for node in ([old] if isinstance(old, Node) else old)]
        if not nodes:
            raise NetError("there is no operator to replace. Give at least one.")
        with self.atomic():
            return splicing.substitute(self._draft, nodes, self._placed(ops, nodes[0]))

    def set_args(self, node: Node, /, **args: object) -> None:
        """Set or drop an operator's arguments. To change a nested net, `replace` the operator.

        Args:
            node: The operator.
            **args: The new values by name. None drops an argument.

        Raises:
            NetError: The net would not stay valid. Nothing is changed then.
        """
        op = self._own(node).op.with_args(**args)
        if op.nested_nets != node.op.nested_nets:
            raise NetError(f"the nets in {node} decide what it reads and writes. Use `replace` to change them.")
        with self.atomic():
            self._draft.update(node, op)
        self._check_spelling(op)

    def rename(self, old: str, new: str) -> None:
        """Rename a blob everywhere: in the net, its nested nets, the init net and the declarations.

        A random fill draws its values from its blob's name, so it then draws others.

        Args:
            old: The blob's present name.
            new: A name that the model does not use.

        Raises:
            NetError: There is no blob `old`, or `new` is taken.
        """
        self._draft.require_blob(old)
        if new != old:
            self._draft.require_new(new)
            with self.atomic():
                self._weights.rename(old, new)
            if old in self._given_inputs:
                self._given_inputs[new] = self._given_inputs[old]

    def add_input(self, name: str, dtype: DTypeLike = "float32", shape: Sequence[Dim] | None = None) -> None:
        """Add a blob that the caller will feed.

        Args:
            name: A name that the model does not use.
            dtype: Its element type. It is recorded only together with a shape.
            shape: Its sizes, of which strings name dynamic ones.

        Raises:
            NetError: The name is taken.
        """
        self._draft.require_new(name)
        with self.atomic():
            self._draft.make_input(name, None if shape is None else TensorSpec(np.dtype(dtype), tuple(shape)))

    def add_weight(self, name: str, value: ArrayLike | Op, *, beside: Node | None = None) -> None:
        """Add a weight. It is left out of the model while nothing reads it.

        Args:
            name: A name that the model does not use.
            value: An array, or a fill from `initializers`. Python's floats become float32.
            beside: The operator on whose device it is filled.

        Raises:
            NetError: The name is taken, or Caffe2 cannot store the value.
        """
        with self.atomic():
            self._weights.add(name, value, self._device(beside and self._own(beside), for_init=True))

    def set_weight(self, name: str, value: ArrayLike | Op, *, resize: bool = False) -> None:
        """Give a weight new values, together with its copies on other devices; or turn an input into a weight.

        Args:
            name: The weight or the input.
            value: An array, which is converted to the weight's type, or a fill from `initializers`.
            resize: Allow another shape.

        Raises:
            NetError: There is no such blob, or the value does not fit it.
        """
        with self.atomic():
            self._weights.set(name, value, resize=resize)

    def unshare(self, weight: str, node: Node) -> str:
        """Give an operator its own copy of a weight, if anything else uses that.

        Args:
            weight: One of the operator's inputs.
            node: The operator.

        Returns:
            The name that `node` reads from now on.

        Raises:
            NetError: `weight` is not a constant weight that `node` reads.
        """
        draft, value = self._draft, BlobValue(weight, None)
        if not self.is_constant(weight) or weight not in self._own(node).inputs:
            raise NetError(f"{weight!r} is not a constant weight of {node}. Name one of its inputs that is.")
        if draft.ops.reader_count(value) == 1 and not draft.is_output(value) and not self._weights.twins(weight):
            return weight
        name = self.fresh_name(weight)
        with self.atomic():
            self._weights.copy(weight, name)
            draft.update(node, rename_blobs(node.op, swap(weight, name)))
        return name

    def set_outputs(self, *blobs: str) -> None:
        """Declare the outputs.

        Args:
            *blobs: Their names. Each stands for its blob's last value.

        Raises:
            NetError: There is no such blob.
        """
        with self.atomic():
            self._draft.set_outputs(as_names("the outputs", blobs))

    def prune(self) -> None:
        """Drop every operator, weight and input that the outputs do not need."""
        self.cut()

    def cut(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
        """Keep only what lies between these blobs. Inputs of the old net stay if they are still needed.

        Args:
            inputs: The blobs that the caller feeds from now on. One that is written several times stands for the last
                value on which the outputs depend.
            outputs: The new outputs. By default, the net's own.

        Raises:
            NetError: There is no such blob, or the outputs do not depend on an input, or also on an earlier value of
                it.
        """
        draft = self._draft
        with self.atomic():
            draft.set_outputs(as_names("outputs", outputs) or self.outputs)
            roots = [draft.ops.value(blob).writer for blob in draft.outputs]
            fed = self._cut_points(as_names("inputs", inputs), draft.ops.ancestors(roots))
            specs = {value.blob: self._spec_of(value) for value in fed}
            final = frozenset(fed)
            roots = [value.writer for value in map(draft.ops.value, draft.outputs) if value not in final]
            kept = draft.ops.ancestors(roots, stop=final)
            self._refuse_mixed_values(fed, kept)
            for node in self:
                if node not in kept:
                    draft.ops.delete(node)
            for blob, spec in specs.items():
                draft.make_input(blob, spec)
            draft.drop_unused()

    def _cut_points(self, blobs: Sequence[str], needed: set[Node]) -> list[BlobValue]:
        draft = self._draft
        for blob in blobs:
            draft.require_blob(blob)
        reads = [value for node in draft.ops if node in needed for value in draft.ops.read_by(node)]
        last = {value.blob: value for value in (*map(draft.ops.value, draft.outputs), *reads)}
        for blob in blobs:
            if blob not in last:
                raise NetError(f"the outputs do not depend on {blob!r}, so it cannot be their input. Check the order.")
        return [last[blob] for blob in dict.fromkeys(blobs)]

    def _spec_of(self, value: BlobValue) -> TensorSpec | None:
        dtype, shape = self._given_inputs.get(value.blob, (None, None))
        shape = None if shape is None else tuple(shape)
        if dtype is not None:
            return TensorSpec(np.dtype(dtype), shape)
        if shape is None and value.writer is None and self._is_fed(value.blob):
            return None
        spec = self.spec(value.blob, next(iter(self._draft.ops.readers(value)), None))
        if shape is not None:
            return TensorSpec(spec.dtype if spec else np.dtype(np.float32), shape)
        return spec if spec is not None and spec.shape is not None else None

    def _refuse_mixed_values(self, fed: Sequence[BlobValue], kept: set[Node]) -> None:
        """A fed blob has one value when the net starts, so nothing that stays may use or make an earlier one."""
        ops = self._draft.ops
        for blob, writer in fed:
            for node in ops.mentions(blob) if writer is not None else ():
                touched = any(value.blob == blob for value in (*ops.read_by(node), *ops.written_by(node)))
                if writer is not None and node in kept and touched and order_of(node) <= order_of(writer):
                    raise NetError(
                        f"cannot cut at {blob!r}: the outputs also need {node}, which uses that name before the cut. "
                        "Cut at its other outputs too, or at a later blob."
                    )

    def _placed(self, ops: Sequence[Op], beside: Node | None) -> list[Op]:
        for op in ops:
            require("an operator", op, Op, "an Op, such as Op.make('Relu', 'x', 'y'); unpack a list with *")
            self._check_spelling(op)
        option = self._device(beside)
        return [op if op.device_option or option is None else replace(op, device_option=option) for op in ops]

    def _check_spelling(self, op: Op) -> None:
        for each in Net((op,)).walk():
            for name, message in misspellings(each):
                if (each.type, name) not in self._spellings:
                    self._spellings.add((each.type, name))
                    warnings.warn(message, DevplaceWarning, stacklevel=4)

    @cached_property
    def _spellings(self) -> set[tuple[str, str]]:
        """The types and arguments that need no warning: those that the net came with, or that had one."""
        return {(op.type, name) for op in self._draft.original.net.walk() for name in ("", *op.args)}

    def _device(self, beside: Node | None, *, for_init: bool = False) -> DeviceOption | None:
        if device := current_device():
            return device.to_option()
        option = beside.op.device_option if beside else None
        return option or (self._draft.original.net.device_option if for_init else None)
