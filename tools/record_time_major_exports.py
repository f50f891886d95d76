"""Export small PyTorch models that take their batch on the second axis, with their data and PyTorch's losses.

Usage, with PyTorch's Python: record_time_major_exports.py tests/training/time_major_exports
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

# As many time steps as a batch has samples, so that no shape gives the batch axis away. The last batch is short.
SAMPLES, BATCH, TIME, WIDTH, WORDS = 13, 5, 5, 4, 7


class Tagger(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.words, self.body, self.head = nn.Embedding(WORDS, WIDTH), body, nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, *states):
        x = self.words(tokens)
        if isinstance(self.body, nn.RNNBase):
            return self.head(self.body(x, states if len(states) > 1 else next(iter(states), None))[0])
        return self.head(self.body(x))


def record(path, body, states=(), batch_name=None, dynamo=False):
    model = Tagger(body)
    inputs = {"tokens": torch.randint(WORDS, (TIME, SAMPLES))}
    inputs |= {name: torch.randn(body.num_layers, SAMPLES, WIDTH) for name in states}
    labels = torch.randint(WORDS, (TIME, SAMPLES))
    example = tuple(x[:, :BATCH].contiguous() for x in inputs.values())
    dynamic = batch_name and {name: {1: batch_name} for name in inputs}
    options = {"optimize": False, "external_data": False} if dynamo else {"do_constant_folding": False}
    torch.onnx.export(model, example, path, input_names=list(inputs), dynamic_axes=dynamic, dynamo=dynamo, **options)
    proto = onnx.load(path)
    for node in proto.graph.node:
        kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(proto, path)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for start in [*range(0, SAMPLES, BATCH)] * 2:
        *given, wanted = (x[:, start : start + BATCH].contiguous() for x in (*inputs.values(), labels))
        loss = nn.functional.cross_entropy(model(*given).flatten(0, 1), wanted.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.savez(path.with_suffix(".npz"), **inputs, label=labels, losses=losses)


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    record(folder / "lstm.onnx", nn.LSTM(WIDTH, WIDTH, 2), ("h", "c"), "b")
    record(folder / "gru_fixed.onnx", nn.GRU(WIDTH, WIDTH), ("h",))
    record(folder / "lstm_fixed_new_exporter.onnx", nn.LSTM(WIDTH, WIDTH), dynamo=True)
    record(folder / "encoder.onnx", nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0), batch_name="batch_size")
