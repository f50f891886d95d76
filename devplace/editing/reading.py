"""The half of an editor that only looks: operators, producers and consumers, weights and shapes."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from devplace.arguments import as_input_specs
from devplace.editing.draft import Draft
from devplace.editing.sequence import Node, Value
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
        """The net as it stands, with the init net and the declarations that it needs. Editing can go on."""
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
        """The operators that match every glob given, in order."""
        return [
            node
            for node in self._draft.ops
            if _matches([node.type], type)
            and _matches([node.op.name], name)
            and _matches(node.inputs, reads)
            and _matches(node.outputs, writes)
        ]

    def chains(self, first: str, *more: str) -> list[list[Node]]:
        """The runs of operators of these types (globs) in which each feeds only the next. They do not overlap."""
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
        """The operator that wrote what `blob` holds just before `at`, or at the end. None for an input or a weight."""
        self._require(blob, at)
        return self._draft.ops.value(blob, at).writer

    def consumers(self, blob: str, at: Node | None = None) -> list[Node]:
        """The operators that read what `blob` holds just before `at`, or at the end."""
        self._require(blob, at)
        return self._draft.ops.readers(self._draft.ops.value(blob, at))

    def only_consumer(self, node: Node) -> Node | None:
        """The one operator that reads the first output of `node`, if none of its results goes anywhere else."""
        draft = self._draft
        results = draft.ops.written_by(self._own(node))
        if not results or draft.ops.reader_count(results[0]) != 1 or draft.is_output(results[0]):
            return None
        return None if any(map(draft.is_used, results[1:])) else draft.ops.readers(results[0])[0]

    def ancestors(self, blob: str) -> list[Node]:
        """The operators on which the last value of `blob` depends, in order."""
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
        """Whether `blob` is a weight that no operator overwrites, and that is not declared as an input."""
        return blob in self._weights and not self._draft.ops.is_written(blob) and not self._is_fed(blob)

    def spec(self, blob: str, at: Node | None = None) -> TensorSpec | None:
        """The type and shape of what `blob` holds just before `at`, or at the end; None if they cannot be inferred.

        But for a weight, the first call after an edit infers the shapes of the whole net.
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
        """`stem`, with a number added if a blob has that name."""
        return self._draft.fresh_name(stem)

    def _is_fed(self, blob: str) -> bool:
        return self._draft.is_fed(blob) or blob in self._given_inputs

    def _may_be_stub(self, blob: str) -> bool:
        """Init nets often fill the data input with a dummy. Data comes first among an operator's inputs."""
        readers = self._draft.ops.readers(Value(blob, None))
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
