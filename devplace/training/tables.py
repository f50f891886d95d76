"""Weights that a model only looks up rows in. Their gradients are lists of ids and rows, which are never made dense.

Each rank has a whole table, and makes the same update from the lists of all ranks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.distributed import Communicator
from devplace.distributed.communicator import aligned_zeros
from devplace.graph import Builder, metadata
from devplace.graph.pins import pin
from devplace.tensors import Array
from devplace.training.passes.batch import BATCH

Key = tuple[str, str]
"""A table, and the output of the operator that reads it. That is empty where one list serves all its readers."""


class Slices(NamedTuple):
    ids: Array
    """A matrix, with the samples along its second axis."""
    values: Array
    """A row for each id."""


def lookups(graph: ir.Graph, name: str) -> list[ir.Node]:
    """The nodes that take rows of a weight. None, if anything else reads its values."""
    table = graph.initializers.get(name) or next(value for value in graph.inputs if value.name == name)
    uses = [(node, place) for node, place in table.uses() if node.op_type not in ("Shape", "Size")]
    is_table = not table.is_graph_output() and all(
        (node.op_type, place, node.attributes.get_int("axis", 0)) == ("Gather", 0, 0) and node.graph is graph
        for node, place in uses
    )
    return [node for node, _ in uses] if is_table else []


def aligned_copy(array: Array) -> Array:
    """In C order, from the start of a cache line, so that a row lies in as few of those as it can."""
    words = aligned_zeros(math.ceil(array.nbytes / 4))
    copy = words.view(np.uint8)[: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def source_of(node: ir.Node) -> str:
    return node.metadata_props.get(metadata.SOURCE_OUTPUT, "")


class Tables:
    def __init__(
        self, graph: ir.Graph, arrays: Mapping[str, Array], keys: Sequence[Key], communicator: Communicator
    ) -> None:
        self.arrays = {name: aligned_copy(array) for name, array in arrays.items()}
        self.by_rows: dict[str, list[Array]] = {}
        """From the updater: for each table, the arrays that a step changes only in the rows that it has looked up."""
        self.before_update: Callable[[str, Array], None] | None = None
        """Is told of a table and those rows, while a checkpoint is being written."""
        self._communicator, self._pieces = communicator, {key: list[Slices]() for key in keys}
        self._batch_axes = dict.fromkeys(keys, 0)
        self._constant: set[Key] = set()
        """Lookups with the same ids whatever the batch, whose rows add up over its parts."""
        is_dynamic = any(BATCH in map(str, value.shape or ()) for value in graph.inputs)
        for key in (key for key in keys if key[1]):
            ids = self._readers(graph, key)[0].inputs[1]
            if ids is not None and ids.shape is not None:
                self._batch_axes[key] = next((axis for axis, size in enumerate(ids.shape) if str(size) == BATCH), 0)
                self._constant.update([key] if is_dynamic and ids.shape.is_static() else ())

    def expose(self, model: ir.Model) -> tuple[ir.Model, dict[str, str]]:
        """Make outputs of the ids. Gives the values to differentiate by, with the names for their gradients."""
        g, wanted = Builder.from_model(model), {}
        for number, key in enumerate(self._pieces):
            for turn, node in enumerate(self._readers(model.graph, key)):
                assert node.inputs[1] is not None
                pin(node, "its table stays on the host")
                g.output(_output("ids", number, turn), g.wrap(node.inputs[1]))
                wanted[node.outputs[0].name or ""] = _output("rows", number, turn)
        return g.finish(), wanted

    def collect(self, outputs: Mapping[str, Any]) -> None:
        """Collective. Keep the gradients of one backward pass, from all ranks. A rank without samples has none."""
        own = []
        for number, key in enumerate(self._pieces):
            table, found = self.arrays[key[0]], list[Slices]()
            while (ids := outputs.get(_output("ids", number, len(found)))) is not None:
                ids = ids.reshape(max(math.prod(ids.shape[: self._batch_axes[key]]), 1), -1)
                values = outputs[_output("rows", number, len(found))].reshape(*ids.shape, *table.shape[1:])
                ids = np.where(ids < 0, ids + len(table), ids) if ids.min(initial=0) < 0 else ids
                found.append(Slices(ids.astype(np.int64, copy=False), values))
            own.append(_joined(found, table))
        for rows in self._of_all_ranks(own) if self._communicator.size > 1 else [own]:
            for pieces, piece in zip(self._pieces.values(), rows, strict=True):
                pieces += [piece] if piece.ids.size else []

    def rows(self) -> list[Array]:
        """The values that were collected, which may be changed in place."""
        return [piece.values for pieces in self._pieces.values() for piece in pieces]

    def take_gradients(self) -> dict[Key, Slices]:
        """The step's, in the order of its samples, with the ids as a vector."""
        gradients = {}
        for key, pieces in self._pieces.items():
            table = self.arrays[key[0]]
            is_summed = key in self._constant and len(pieces) > 1
            ids, values = (
                (pieces[0].ids, np.sum([x.values for x in pieces], 0)) if is_summed else _joined(pieces, table)
            )
            gradients[key] = Slices(ids.reshape(-1), values.reshape(ids.size, *table.shape[1:]))
            pieces.clear()
            if tell := self.before_update:
                tell(key[0], gradients[key].ids)
        return gradients

    @staticmethod
    def _readers(graph: ir.Graph, key: Key) -> list[ir.Node]:
        return [node for node in lookups(graph, key[0]) if key[1] in ("", source_of(node))]

    def _of_all_ranks(self, own: Sequence[Slices]) -> list[Sequence[Slices]]:
        """One message tells the shapes, and one to each other rank carries all the lists."""
        ranks = self._communicator
        shapes = np.zeros((ranks.size, len(own), 2), np.int64)
        shapes[ranks.rank] = [rows.ids.shape for rows in own]
        ranks.allreduce(shapes)
        row_shapes = [rows.values.shape[2:] for rows in own]
        # Ids come first, so that they are aligned, and each takes the room of two floats.
        counts = shapes.prod(2)
        sizes = np.hstack([2 * counts, counts * [math.prod(shape) for shape in row_shapes]])
        outgoing = np.zeros(sizes.sum(1).max(), np.float32)
        parts = [rows.ids.reshape(-1).view(np.float32) for rows in own] + [rows.values.reshape(-1) for rows in own]
        np.concatenate(parts, out=outgoing[: sizes[ranks.rank].sum()])
        everyone = [own] * ranks.size
        for by in range(1, ranks.size):
            ranks.shift(outgoing, incoming := np.empty_like(outgoing), by)
            sender = (ranks.rank - by) % ranks.size
            parts = np.split(incoming, sizes[sender].cumsum())
            everyone[sender] = [
                Slices(ids.view(np.int64).reshape(shape), values.reshape(*shape, *row))
                for ids, values, shape, row in zip(parts, parts[len(own) :], shapes[sender], row_shapes, strict=False)
            ]
        return everyone


def _output(kind: str, number: int, turn: int) -> str:
    return f"training/{kind} of lookup {number}.{turn}"


def _joined(pieces: Sequence[Slices], table: Array) -> Slices:
    if len(pieces) == 1:
        return pieces[0]
    row = table.shape[1:]
    if len({len(piece.ids) for piece in pieces}) != 1:
        flat = [Slices(ids.reshape(1, -1), values.reshape(1, ids.size, *row)) for ids, values in pieces]
        pieces = flat or [Slices(np.zeros((1, 0), np.int64), np.zeros((1, 0, *row), np.float32))]
    return Slices(*(np.concatenate(parts, 1) for parts in zip(*pieces, strict=True)))
