"""Record tests/training/pytorch_exports: models whose exports hide what trains, with PyTorch's losses and result.

Run it in the Python that `make torch` builds, with the names of the cases to record, or with none for all.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "training" / "pytorch_exports"
STEPS, BATCH, LR, WORDS, LENGTH, WIDTH = 4, 4, 0.2, 9, 5, 8


class Encoder(nn.Module):
    """A class token, a table of positions, a causal mask and types that are all zero, before attention."""

    def __init__(self, layers=1):
        super().__init__()
        angles = torch.arange(16)[:, None] * 0.3 ** torch.arange(WIDTH // 2)
        self.positions = nn.Buffer(torch.cat([angles.sin(), angles.cos()], 1)[None])
        self.causal = nn.Buffer(torch.full((LENGTH + 1, LENGTH + 1), -1e9).triu(1))
        self.types = nn.Buffer(torch.zeros(1, LENGTH, dtype=torch.int64))
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.words, self.kinds = nn.Embedding(WORDS, WIDTH), nn.Embedding(2, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, x):
        states = self.words(x) + self.kinds(self.types.expand(x.shape[0], -1)) + self.positions[:, :LENGTH]
        states = torch.cat([self.token.expand(x.shape[0], -1, -1), states], 1)
        return self.head(self.encoder(states, mask=self.causal, is_causal=False)[:, -1])


class Tied(nn.Module):
    """The embedding is also the head, and one layer is called twice."""

    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        return self.head(self.layer(self.layer(self.words(x)).tanh()).tanh()).mean(1)


class Scaled(nn.Module):
    """Parameters behind functions, a table that is looked up by distance, a padding row and a detach."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH, padding_idx=0), nn.Linear(WIDTH, WORDS)
        self.log_rate, self.gate = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.log_scale, self.table = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.randn(3, WIDTH))
        self.distance = nn.Buffer((torch.arange(LENGTH) - 2).abs())

    def forward(self, x):
        states = (self.words(x) + self.table[self.distance]) * -self.log_rate.exp() * self.gate.sigmoid()
        states = states + (states.tanh() - states).detach()
        return self.head(states.square().mean(1)) * self.log_scale.exp()


class Grouped(nn.Module):
    """Normalised images, a group norm, an upsampling and a learned temperature."""

    def __init__(self):
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.rand(1, 3, 1, 1)), nn.Buffer(1 + torch.rand(1, 3, 1, 1))
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Linear(64, WORDS)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        features = self.norm(self.conv((x - self.mean) / self.std)).tanh()
        return self.head(functional.interpolate(features, size=(4, 4)).flatten(1)) / self.temperature


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.words(x))[0][:, -1])


def normalised():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(48, WORDS))
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Flatten(), layer)


def new():
    """Nothing has moved from its first value, so the exporter merges the norms and drops the last bias."""
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh(), nn.LayerNorm(WIDTH))
    model.extend([nn.Tanh(), nn.LayerNorm(WIDTH, elementwise_affine=False), nn.Flatten(), nn.Linear(40, WORDS)])
    nn.init.zeros_(model[-1].bias)
    return model


LEGACY = {"dynamo": False}
# The model, the batch size of its export (None for a dynamic one) and further options of the exporter.
CASES = {
    "encoder": (Encoder, None, {}),
    "encoder_fixed": (Encoder, BATCH, {}),
    "encoder_one": (Encoder, 1, {}),
    "encoder_legacy_one": (Encoder, 1, LEGACY),
    "tied": (Tied, None, {}),
    "tied_legacy": (Tied, None, LEGACY),
    "scaled": (Scaled, None, {}),
    "scaled_unoptimized": (Scaled, None, {"optimize": False}),
    "grouped_fixed": (Grouped, 2, {}),
    "grouped_legacy_fixed": (Grouped, 2, LEGACY),
    "recurrent_fixed": (Recurrent, 2, {}),
    "new": (new, None, {}),
    "normalised": (normalised, None, {}),
}


def export(model, example, path, batch, options):
    if batch is None and options.get("dynamo", True):
        options = {**options, "dynamic_shapes": ({0: "batch"},)}
    elif batch is None:
        options = {**options, "dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}}}
    names = {"input_names": ["x"], "output_names": ["y"], "external_data": False, "verbose": False}
    torch.onnx.export(model, (example[: batch or BATCH],), path, **names, **options)
    proto = onnx.load(path)
    for node in proto.graph.node:  # Stack traces hold this machine's paths, and the other records repeat the scopes.
        kept = [entry for entry in node.metadata_props if entry.key.endswith(("scopes", "fx_node", "rule_name"))]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
        node.ClearField("doc_string")
    onnx.save(proto, path)


def record(name, make, batch, options):
    torch.manual_seed(0)
    model = make().eval()
    for parameter in model.parameters() if make is not new else ():
        parameter.data += 0.1 * torch.randn_like(parameter)
    has_images = any(isinstance(module, nn.Conv2d) for module in model.modules())
    x = torch.randn(2 * BATCH, 3, 4, 4) if has_images else torch.randint(WORDS, (2 * BATCH, LENGTH))
    label = torch.randint(WORDS, (2 * BATCH,))
    export(copy.deepcopy(model), x, FOLDER / f"{name}.onnx", batch, options)

    optimizer, losses = torch.optim.SGD(model.parameters(), LR), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x.split(BATCH)[step % 2]), label.split(BATCH)[step % 2])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    trained = model(x).detach().numpy()
    np.savez_compressed(FOLDER / f"{name}.npz", x=x.numpy(), label=label.numpy(), losses=losses, trained=trained)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case in sys.argv[1:] or CASES:
        record(case, *CASES[case])
