"""The half of an editor that only looks: operators, producers and consumers, weights and shapes."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from devplace.arguments import as_input_specs
from devplace.editing.draft import Draft
from devplace.editing.sequence import BlobValue, Node
from devplace.editing.weights import Weights
from devplace.errors import NetError
from devplace.net import Model
from devplace.net.model import require_model
from devplace.net.roles.outputs import bookkeeping_outputs
from devplace.net.versions import Version
from devplace.tensors import Array, InputSpecs, TensorSpec


class NetView:
    def __init__(self, model: Model, inputs: InputSpecs | None = None) -> None:
        require_model(model)
        self._draft = Draft(model)
        self._weights = Weights(self._draft)
        self._given_inputs = dict(as_input_specs(inputs))
        self._shapes: tuple[int, Mapping[Version, TensorSpec]] = (-1, {})

    def model(self) -> Model:
        """The net as it stands, with the init net and the declarations that it needs. Editing can go on.

        Returns:
            A new model, or the one that the editor started from if nothing was changed.
        """
        return self._draft.model()

    def __iter__(self) -> Iterator[Node]:
        """The operators in order. It is safe to edit meanwhile: removed ones are skipped, and new ones not visited."""
        return (node for node in list(self._draft.ops) if node in self)

    def __len__(self) -> int:
        return len(self._draft.ops)

    def __contains__(self, node: Node) -> bool:
        return node in self._draft.ops

    def __getitem__(self, blob: str) -> Node:
        """The operator that gives `blob` its last value."""
        node = self.producer(blob)
        if node is None:
            raise NetError(f"no operator writes {blob!r}: it is an input or a weight. `consumers` lists its readers.")
        return node

    def find(self, type: str = "*", *, name: str = "*", reads: str = "*", writes: str = "*") -> list[Node]:
        """Find the operators that match every glob given.

        Args:
            type: A glob for the operator's type.
            name: A glob for its own name, which most operators lack.
            reads: A glob for any of its inputs.
            writes: A glob for any of its outputs.

        Returns:
            The matches, in order.
        """
        return [
            node
            for node in self._draft.ops
            if _matches([node.type], type)
            and _matches([node.op.name], name)
            and _matches(node.inputs, reads)
            and _matches(node.outputs, writes)
        ]

    def chains(self, first: str, *more: str) -> list[list[Node]]:
        """Find the runs of operators in which each feeds only the next.

        Args:
            first: A glob for the type of a run's first operator.
            *more: Globs for the types of those that follow.

        Returns:
            The runs, in order. They do not overlap.
        """
        found: list[list[Node]] = []
        claimed: set[Node] = set()
        for start in self.find(first):
            chain = [start]
            for type in more:
                following = self.only_consumer(chain[-1])
                if following is not None and _matches([following.type], type):
                    chain.append(following)
                else:
                    break
            if len(chain) == 1 + len(more) and claimed.isdisjoint(chain):
                found.append(chain)
                claimed.update(chain)
        return found

    def producer(self, blob: str, at: Node | None = None) -> Node | None:
        """Find the operator that wrote what a blob holds.

        Args:
            blob: The blob's name.
            at: The operator just before which the blob is looked at. By default, the end of the net.

        Returns:
            The operator, or None for an input or a weight.

        Raises:
            NetError: There is no such blob, or `at` is not in this net.
        """
        self._require(blob, at)
        return self._draft.ops.value(blob, at).writer

    def consumers(self, blob: str, at: Node | None = None) -> list[Node]:
        """Find the operators that read what a blob holds.

        Args:
            blob: The blob's name.
            at: The operator just before which the blob is looked at. By default, the end of the net.

        Returns:
            Those that read this value before anything overwrites it, in order.

        Raises:
            NetError: There is no such blob, or `at` is not in this net.
        """
        self._require(blob, at)
        return self._draft.ops.readers(self._draft.ops.value(blob, at))

    def only_consumer(self, node: Node) -> Node | None:
        """Find the one operator that an operator feeds.

        Args:
            node: The operator.

        Returns:
            The only reader of its first output. None if there is none, or if any result goes anywhere else.

        Raises:
            NetError: `node` is not in this net.
        """
        draft = self._draft
        results = draft.ops.written_by(self._own(node))
        if not results or draft.ops.reader_count(results[0]) != 1 or draft.is_output(results[0]):
            return None
        return None if any(map(draft.is_used, results[1:])) else draft.ops.readers(results[0])[0]

    def ancestors(self, blob: str) -> list[Node]:
        """Find the operators on which a blob's last value depends.

        Args:
            blob: The blob's name.

        Returns:
            Those operators in order, its own writer included.

        Raises:
            NetError: There is no such blob.
        """
        found = self._draft.ops.ancestors([self.producer(blob)])
        return [node for node in self._draft.ops if node in found]

    @property
    def inputs(self) -> tuple[str, ...]:
        """The blobs that the caller feeds, even where the init net fills them with a dummy."""
        free = self._draft.free_blobs()
        fed = set(filter(self._is_fed, free))
        if any(self._may_be_stub(blob) for blob in free if blob not in fed):
            from devplace.export import input_names  # Importing onnx takes a second.

            fed.update(input_names(self.model()))
        return tuple(blob for blob in free if blob in fed)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The declared outputs or, if there are none, the results that nothing reads."""
        return tuple(self._draft.outputs or (blob for node in self._draft.ops for blob in self._loose_ends(node)))

    @property
    def weights(self) -> Mapping[str, Array]:
        """Read-only arrays, which stay views of their file where they can."""
        return self._weights

    def is_constant(self, blob: str) -> bool:
        """Tell whether a blob keeps the value that the init net gives it.

        Args:
            blob: The blob's name.

        Returns:
            True for a weight that no operator overwrites, and that is not declared as an input.
        """
        return blob in self._weights and not self._draft.ops.is_written(blob) and not self._is_fed(blob)

    def spec(self, blob: str, at: Node | None = None) -> TensorSpec | None:
        """Infer the type and shape of what a blob holds.

        But for a weight, the first call after an edit infers the shapes of the whole net.

        Args:
            blob: The blob's name.
            at: The operator just before which the blob is looked at. By default, the end of the net.

        Returns:
            The type and shape, or None if they cannot be inferred.

        Raises:
            NetError: There is no such blob, or `at` is not in this net.
        """
        self._require(blob, at)
        version = Version(blob, self._draft.ops.writes_before(blob, at))
        if version.number == 0 and blob in self._weights and not self._may_be_stub(blob):
            return self._weights.spec(blob)
        if self._shapes[0] != self._draft.journal.revision:
            from devplace.export import blob_specs  # Importing onnx takes a second.

            model = self.model()
            free = set(self._draft.free_blobs())
            inputs = {name: spec for name, spec in (self._draft.specs | self._given_inputs).items() if name in free}
            self._shapes = self._draft.journal.revision, blob_specs(model, inputs or None)
        return self._shapes[1].get(version)

    def fresh_name(self, stem: str) -> str:
        """Find a name that no blob has.

        Args:
            stem: The name that is wanted.

        Returns:
            `stem`, with a number added if it is taken.
        """
        return self._draft.fresh_name(stem)

    def _is_fed(self, blob: str) -> bool:
        return self._draft.is_fed(blob) or blob in self._given_inputs

    def _may_be_stub(self, blob: str) -> bool:
        """Init nets often fill the data input with a dummy. Data comes first among an operator's inputs."""
        readers = self._draft.ops.readers(BlobValue(blob, None))
        return self._is_fed(blob) or any(reader.inputs[:1] == (blob,) for reader in readers)

    def _loose_ends(self, node: Node) -> list[str]:
        ops = self._draft.ops
        values = [value for value in ops.written_by(node) if value.blob not in bookkeeping_outputs(node.op)]
        if node.type != "Split" and any(map(ops.reader_count, values)):
            return []
        return [value.blob for value in values if ops.is_final(value) and not ops.reader_count(value)]

    def _own(self, node: Node) -> Node:
        self._draft.require_node(node)
        return node

    def _require(self, blob: str, at: Node | None) -> None:
        self._draft.require_blob(blob)
        if at is not None:
            self._draft.require_node(at)


def _matches(names: Iterable[str], pattern: str) -> bool:
    return pattern == "*" or any(name == pattern or fnmatchcase(name, pattern) for name in names)
