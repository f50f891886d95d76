"""A model under change: its operators, its init net and its declarations, and the rules that keep it valid."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count

from devplace.arguments import require
from devplace.editing.forms import form_fault, has_known_form, shared_pairs
from devplace.editing.journal import UndoLog
from devplace.editing.renaming import rename_blobs, swap
from devplace.editing.sequence import BlobValue, Node, OpSequence
from devplace.errors import NetError, suggestion
from devplace.net import Model, Net, Op
from devplace.net.loads import hidden_weights
from devplace.tensors import TensorSpec


class Draft:
    """Every change goes through `journal`, so that the caller's `journal.atomic()` can take it back."""

    def __init__(self, model: Model) -> None:
        if reason := hidden_weights(model.net, model.init):
            raise NetError(f"cannot edit {model.source or 'the net'}: {reason}")
        self.original = model
        self.journal = UndoLog()
        self.ops = OpSequence(model.net.ops, self.journal)
        self.init = OpSequence(model.init.ops, self.journal)
        self.outputs = dict.fromkeys(model.net.external_outputs)
        """Empty while the net declares none."""
        self.specs = dict(model.value_info)
        declared = model.net.external_inputs
        read = (blob for node in self.ops for blob in self.ops.free_reads(node))
        self.inputs = {blob: None for blob in (*declared, *read) if not self.init.is_written(blob)}
        used = self.free_blobs()
        self._first_names: dict[str, str] = {}
        self._suffixes: dict[str, count[int]] = {}
        # What was idle from the start is not ours to drop, until the user prunes.
        self._idle_inputs = set(declared) - set(used)
        self._idle_init = set(self.init) - self.init.ancestors(self.init.value(blob).writer for blob in used)

    def free_blobs(self) -> list[str]:
        """The blobs that must exist before the net runs."""
        values = [value for node in self.ops for value in self.ops.read_by(node)]
        values += map(self.ops.value, self.outputs)
        return list(dict.fromkeys(blob for blob, writer in values if writer is None and self.is_given(blob)))

    def is_output(self, value: BlobValue) -> bool:
        return value.blob in self.outputs and self.ops.is_final(value)

    def is_used(self, value: BlobValue) -> bool:
        return self.is_output(value) or self.ops.reader_count(value) > 0

    def is_given(self, blob: str) -> bool:
        return blob in self.inputs or self.init.is_written(blob)

    def is_taken(self, blob: str) -> bool:
        return blob in self.inputs or self.ops.is_mentioned(blob) or self.init.is_mentioned(blob)

    def fresh_name(self, stem: str) -> str:
        name = stem
        while self.is_taken(name):
            name = f"{stem}_{next(self._suffixes.setdefault(stem, count(2)))}"
        return name

    def require_blob(self, blob: str) -> None:
        require("a blob", blob, str, "its name")
        if not (self.is_given(blob) or self.ops.is_written(blob)):
            raise NetError(f"the net has no blob {blob!r}.{self.hint(blob)}")

    def require_new(self, blob: str) -> None:
        require("a blob", blob, str, "its name")
        if not blob or self.is_taken(blob):
            problem = f"the name {blob!r} is taken" if blob else "a blob needs a name"
            raise NetError(f"{problem}. Choose another, such as {self.fresh_name(blob or 'blob')!r}.")

    def require_node(self, node: Node) -> None:
        require("a node", node, Node, "one that the editor found, such as editor[blob]; unpack a list with *")
        if node not in self.ops:
            raise NetError(f"{node} is not in this editor's net: it was removed, or belongs to another editor.")

    def hint(self, blob: str) -> str:
        written = (name for node in (*self.ops, *self.init) for name in node.outputs)
        return suggestion(blob, {*self.inputs, *written}) or " `devplace inspect --ops` lists the blobs."

    def add(self, ops: Sequence[Op], after: Node | None, written: Collection[str] = ()) -> list[Node]:
        """Insert operators that Caffe2 would accept, and whose inputs exist. Those they replace wrote `written`."""
        nodes = self.ops.insert(ops, after)
        for node in nodes:
            if fault := form_fault(node.op):
                raise NetError(f"cannot add {node}: {fault}.")
            self._check_reads(node)
            for blob in set(node.outputs).difference(node.inputs, written):
                if self.init.is_written(blob) and self.ops.reader_count(BlobValue(blob, None)):
                    raise NetError(f"{node} would overwrite {blob!r}, which the next run needs. Write another blob.")
        return nodes

    def update(self, node: Node, op: Op) -> None:
        """Change an operator in place. A fault that it had before is not this edit's doing."""
        old = node.op
        if not has_known_form(op) and shared_pairs(op) != shared_pairs(old):
            raise NetError(f"cannot change which blobs {old} overwrites: its type is not one of Caffe2's own.")
        if (fault := form_fault(op)) and not form_fault(old):
            raise NetError(f"cannot change {old}: {fault}.")
        self.ops.update(node, op)
        self._check_reads(node)

    def set_outputs(self, blobs: Iterable[str]) -> None:
        outputs = dict.fromkeys(blobs)
        for blob in outputs:
            self.require_blob(blob)
            writer = self.ops.value(blob).writer
            if writer is not None and blob not in writer.outputs:
                # Caffe2 looks for a net's outputs among those that its operators declare, not in their branches.
                self.ops.update(writer, replace(writer.op, outputs=(*writer.outputs, blob)))
        self.journal.assign(self, "outputs", outputs)

    def rename(self, old: str, new: str) -> None:
        rename = swap(old, new)
        for sequence in (self.ops, self.init):
            for node in sequence.mentions(old):
                sequence.update(node, rename_blobs(node.op, rename))
        if old in self.outputs:
            self.journal.assign(self, "outputs", dict.fromkeys(map(rename, self.outputs)))
        if old in self.inputs:
            self.journal.put(self.inputs, new, None)
        if old in self.specs:
            self.journal.put(self.specs, new, self.specs[old])
        self.journal.put(self._first_names, new, self._first_names.get(old, old))
        self.journal.drop(self.inputs, old)
        self.journal.drop(self.specs, old)
        self.journal.drop(self._first_names, old)

    def make_input(self, blob: str, spec: TensorSpec | None) -> None:
        """From now on the caller feeds `blob`, whatever filled it before."""
        if self.init.is_mentioned(blob):
            aside = swap(blob, self.fresh_name(f"{blob}_unused"))  # Other init operators may still read it.
            for node in self.init.mentions(blob):
                self.init.update(node, rename_blobs(node.op, aside))
        self.journal.put(self.inputs, blob, None)
        if spec is not None:
            self.journal.put(self.specs, blob, spec)

    def drop_unused(self) -> None:
        """Forget the inputs and the init operators that the net does not need, which also frees their names."""
        used = set(self.free_blobs())
        needed = self.init.ancestors(self.init.value(blob).writer for blob in used)
        for node in [node for node in self.init if node not in needed]:
            self.init.delete(node)
        for blob in {*self.inputs, *self.specs} - used:
            self.journal.drop(self.inputs, blob)
            self.journal.drop(self.specs, blob)
        self.journal.assign(self, "_idle_inputs", set())
        self.journal.assign(self, "_idle_init", set())

    def model(self) -> Model:
        if not self.journal.changes:
            return self.original
        current = {first: name for name, first in self._first_names.items()}

        def follow(blob: str) -> str:
            return current.get(blob, blob)

        used = self.free_blobs()
        inputs = self._declared_inputs(used, follow)
        net = replace(
            self.original.net,
            ops=tuple(node.op for node in self.ops),
            external_inputs=inputs,
            external_outputs=tuple(self.outputs),
        )
        specs = {blob: self.specs[blob] for blob in inputs if blob in self.specs}
        return replace(self.original, net=net, init=self._init_net(inputs, follow), value_info=specs)

    def _declared_inputs(self, used: list[str], follow: Callable[[str], str]) -> tuple[str, ...]:
        """Caffe2's Predictor feeds by position, so old inputs keep their order and new ones go before the weights."""
        idle = filter(self.is_given, map(follow, self._idle_inputs))
        wanted = {*used, *idle}
        old = [blob for blob in dict.fromkeys(map(follow, self.original.net.external_inputs)) if blob in wanted]
        first_weight = next((index for index, blob in enumerate(old) if not self.is_fed(blob)), len(old))
        known = set(old)
        new = [blob for blob in dict.fromkeys([*self.inputs, *used]) if blob in wanted and blob not in known]
        fed, weights = filter(self.is_fed, new), (blob for blob in new if not self.is_fed(blob))
        return (*old[:first_weight], *fed, *old[first_weight:], *weights)

    def is_fed(self, blob: str) -> bool:
        return blob in self.inputs or blob in self.specs

    def _init_net(self, wanted: Iterable[str], follow: Callable[[str], str]) -> Net:
        idle = [node for node in self._idle_init if node in self.init]
        needed = self.init.ancestors([*idle, *(self.init.value(blob).writer for blob in wanted)])
        nodes = [node for node in self.init if node in needed]
        written = {value.blob for node in nodes for value in self.init.written_by(node)}
        read = {blob for node in nodes for blob in self.init.free_reads(node)}
        old = self.original.init
        return replace(
            old,
            ops=tuple(node.op for node in nodes),
            external_inputs=tuple(blob for blob in map(follow, old.external_inputs) if blob in read),
            external_outputs=tuple(blob for blob in map(follow, old.external_outputs) if blob in written),
        )

    def _check_reads(self, node: Node) -> None:
        for blob in self.ops.free_reads(node):
            if not self.is_given(blob):
                remedy = "Put it after the operator that does." if self.ops.is_written(blob) else ""
                remedy = remedy or f"Add it as a weight or an input first.{suggestion(blob, self.inputs)}"
                raise NetError(f"{node} reads {blob!r}, which nothing before it writes. {remedy}")
