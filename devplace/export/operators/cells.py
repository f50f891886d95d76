"""One step of an LSTM or a GRU, after the matrix products."""

from collections.abc import Sequence

from devplace.export.context import OpContext
from devplace.export.rules import rule
from devplace.graph import Value


@rule("LSTMUnit")
def lstm_unit(
    op: OpContext, hidden: Value, cell: Value, gates: Value, *timing: Value, forget_bias: float = 0.0
) -> Sequence[Value]:
    g = op.g
    write, keep, read, candidate = g.ops("Split", gates, outputs=4, axis=-1, num_outputs=4)
    new_cell = g.op("Sigmoid", keep + forget_bias) * cell + g.op("Sigmoid", write) * g.op("Tanh", candidate)
    new_hidden = g.op("Sigmoid", read) * g.op("Tanh", new_cell)
    return _while_running(op, timing, new_hidden, hidden), _while_running(op, timing, new_cell, cell)


@rule("GRUUnit", ignores=["forget_bias"])
def gru_unit(op: OpContext, hidden: Value, gates: Value, *timing: Value) -> Value:
    _, update, candidate = op.g.ops("Split", gates, outputs=3, axis=-1, num_outputs=3)
    kept = op.g.op("Sigmoid", update)
    return _while_running(op, timing, hidden * kept + op.g.op("Tanh", candidate) * (1 - kept), hidden)


def _while_running(op: OpContext, timing: Sequence[Value], new: Value, old: Value) -> Value:
    """`new` for the sequences that have not ended."""
    drops = op.arg("drop_states", bool, False)
    if op.arg("sequence_lengths", bool, True):
        lengths, step = timing
        new = op.g.where(step.reshape([]) < lengths.ravel().unsqueeze(1), new, 0 if drops else old)
    return op.g.refine(new, old.shape)
