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


@rule("InferenceLSTM")
def stacked_lstm(
    op: OpContext,
    x: Value,
    hidden: Value,
    cell: Value,
    *weights: Value,
    num_layers: int = 1,
    bidirectional: bool = False,
    has_biases: bool = True,
    batch_first: bool = False,
) -> Sequence[Value]:
    g, ways, kinds = op.g, 1 + bidirectional, 4 if has_biases else 2
    if not weights or len(weights) != num_layers * ways * kinds:
        raise op.error(
            f"it has {len(weights)} weights, but its arguments need {num_layers * ways * kinds}. Correct it."
        )
    width = op.known(weights[1].dim(1), "the width of its hidden state")
    # The weights hold the gates as i, f, g, o, and ONNX takes i, o, f, g.
    gate_order = [gate * width + unit for gate in (0, 3, 1, 2) for unit in range(width)]
    x = x.transpose(1, 0, 2) if batch_first else x
    finals = []
    for first in range(0, num_layers * ways, ways):
        own = [weight.gather(gate_order).unsqueeze(0) for weight in weights[first * kinds : (first + ways) * kinds]]
        w, r, *biases = (g.concat(own[kind::kinds]) for kind in range(kinds))
        states = [state.slice(0, first, first + ways) for state in (hidden, cell)]
        inputs = [x, w, r, g.concat(biases, 1) if biases else None, None, *states]
        direction = "bidirectional" if bidirectional else "forward"
        y, *final = g.ops("LSTM", *inputs, outputs=3, hidden_size=width, direction=direction)
        x = y.transpose(0, 2, 1, 3).reshape([y.dim(0), y.dim(2), ways * width])
        finals.append(final)
    return [x.transpose(1, 0, 2) if batch_first else x, *map(g.concat, zip(*finals, strict=True))]
