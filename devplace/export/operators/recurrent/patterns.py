"""Recognising Caffe2's standard LSTM and GRU cells in a step net, by its dataflow and whatever its blobs are called."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from devplace.net import Net, Op
from devplace.net.versions import Dataflow, Version

_WITHOUT_EFFECT = frozenset({"order", "use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit"})
_OF_UNITS = frozenset({"forget_bias", "drop_states", "sequence_lengths"})
_ALONG_FEATURES = ("FC", "Split", "Concat")
_SUMS = ("Sum", "Add")


class NotStandardError(Exception):
    """The step net is something else, and runs as a Loop."""


class Linear(NamedTuple):
    weight: str
    bias: str


class Cell(NamedTuple):
    unit: Op
    gates: Version
    """What the input adds to the gates."""
    states: Sequence[str]
    """The recurrent states: the hidden one, and an LSTM's memory."""
    recurrence: Sequence[Linear]
    """From the hidden state to the gates, in Caffe2's order."""
    lengths: str | None
    linear_before_reset: bool = False


class StepNet:
    """A step net. `previous` and `following` give the state that each linked blob reads or writes."""

    def __init__(self, net: Net, previous: Mapping[str, str], following: Mapping[str, str], private: set[str]) -> None:
        self.ops, self.flow = net.ops, Dataflow(net.ops)
        self._previous = {Version(blob, 0): state for blob, state in previous.items()}
        self.results = {state: self.flow.final(blob) for blob, state in following.items()}
        self._private = private

    def cell(self, position: int, timestep: str) -> Cell:
        """The cell that ends in the LSTMUnit or GRUUnit at this position."""
        unit, reads, writes = self.ops[position], self.flow.reads[position], self.flow.writes[position]
        count, has_lengths = 2 if unit.type == "LSTMUnit" else 1, bool(unit.args.get("sequence_lengths", 1))
        _require(set(unit.args) <= _OF_UNITS | _WITHOUT_EFFECT and len(reads) == count + 2 + has_lengths)
        _require(reads[-1] == Version(timestep, 0))
        states = [self._previous.get(version, "") for version in reads[:count]]
        _require(tuple(map(self.results.get, states)) == writes)
        lengths = self.outer(reads[-2]) if has_lengths else None
        if unit.type == "GRUUnit":
            return self._gru(unit, reads[0], reads[1], states, lengths)
        recurrent, given = self._operands(reads[2], _SUMS, lambda version: self._is_layer_of(version, reads[0]))
        return Cell(unit, given, states, [self._layer(recurrent, reads[0])], lengths)

    def outer(self, version: Version) -> str:
        """The name of a blob that is the same in every step."""
        _require(version.number == 0 and version.blob not in self._private)
        return version.blob

    def inputs_of(self, version: Version, types: Sequence[str]) -> tuple[Version, ...]:
        """What the operator that makes `version` reads, which must be a plain one of these types."""
        position = self.flow.producer.get(version)
        if position is None or (op := self.ops[position]).type not in types:
            raise NotStandardError
        settings = {name: value for name, value in op.args.items() if name not in _WITHOUT_EFFECT}
        _require(settings == ({"axis": 2} if op.type in _ALONG_FEATURES else {}) and op.engine in ("", "CUDNN"))
        return self.flow.reads[position]

    def _gru(self, unit: Op, hidden: Version, gates: Version, states: Sequence[str], lengths: str | None) -> Cell:
        joined = self.inputs_of(gates, ["Concat"])
        _require(len(joined) == 3)
        parts, terms = zip(*(self._operands(gate, _SUMS, self._is_split) for gate in joined), strict=True)
        _require(parts == self.flow.writes[self.flow.producer[parts[0]]])
        given, *sizes = self.inputs_of(parts[0], ["Split"])
        _require(not sizes)

        def gated(product: Version) -> Version:
            gate, factor = self._operands(product, ["Mul"], lambda version: self._type_of(version) == "Sigmoid")
            _require(self.inputs_of(gate, ["Sigmoid"]) == joined[:1])
            return factor

        if is_linear_first := self._type_of(terms[2]) == "Mul":
            candidate = self._layer(gated(terms[2]), hidden)
        else:
            reset_hidden = self.inputs_of(terms[2], ["FC"])[0]
            _require(gated(reset_hidden) == hidden)
            candidate = self._layer(terms[2], reset_hidden)
        layers = [*(self._layer(term, hidden) for term in terms[:2]), candidate]
        return Cell(unit, given, states, layers, lengths, is_linear_first)

    def _operands(
        self, version: Version, types: Sequence[str], is_first: Callable[[Version], bool]
    ) -> tuple[Version, Version]:
        """The two inputs of a sum or a product, in the order that `is_first` sets."""
        reads = self.inputs_of(version, types)
        _require(len(reads) == 2 and any(map(is_first, reads)))
        return (reads[0], reads[1]) if is_first(reads[0]) else (reads[1], reads[0])

    def _layer(self, version: Version, source: Version) -> Linear:
        reads = self.inputs_of(version, ["FC"])
        _require(len(reads) == 3 and reads[0] == source)
        return Linear(self.outer(reads[1]), self.outer(reads[2]))

    def _is_layer_of(self, version: Version, source: Version) -> bool:
        return self._type_of(version) == "FC" and self.flow.reads[self.flow.producer[version]][:1] == (source,)

    def _is_split(self, version: Version) -> bool:
        return self._type_of(version) == "Split"

    def _type_of(self, version: Version) -> str:
        return self.ops[self.flow.producer[version]].type if version in self.flow.producer else ""


def _require(holds: bool) -> None:
    if not holds:
        raise NotStandardError
