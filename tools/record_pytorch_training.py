"""Record tests/training/pytorch_runs: models as PyTorch exports them, their data, and PyTorch's loss at each step.

Run it in the Python that `make torch` builds.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "training" / "pytorch_runs"
STEPS, BATCH, SAMPLES = 20, 16, 80


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            *normalised_conv(inputs, outputs, 3, stride), nn.ReLU(), *normalised_conv(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*normalised_conv(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


def normalised_conv(inputs, outputs, kernel, stride):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet():
    stem = [*normalised_conv(3, 4, 3, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)]
    data = torch.randn(SAMPLES, 3, 8, 8).half().float()
    labels = data[:, :2].mean((2, 3)).gt(0).long() @ torch.tensor([1, 2])
    return nn.Sequential(*stem, Block(4, 4, 1), Block(4, 8, 2), *head), data, labels


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.register_buffer("positions", torch.randn(6, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 4)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens) + self.positions).mean(1))


def transformer():
    tokens = torch.randint(12, (SAMPLES, 6))
    return Encoder(), tokens, tokens[:, 0] % 4


def export(model, example, path, **options):
    torch.onnx.export(model.eval(), (example,), path, input_names=["data"], output_names=["logits"], **options)
    proto = onnx.load(path)
    for node in proto.graph.node:  # Their stack traces are large, and hold this machine's paths.
        kept = [entry for entry in node.metadata_props if entry.key.endswith("name_scopes")]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
        node.ClearField("doc_string")
    proto.graph.ClearField("metadata_props")
    onnx.save(proto, path)


def record(name, make, optimizer_of, arguments, perturbed="", **export_options):
    torch.manual_seed(0)
    model, data, labels = make()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith(perturbed):  # The exporter merges parameters that are equal, and drops a bias of zeros.
                parameter += 0.05 * torch.randn_like(parameter)
        model(data)  # It would merge the running statistics too.
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    export(model, data[:BATCH], folder / "model.onnx", **export_options)
    np.savez_compressed(folder / "data.npz", data=data.numpy(), label=labels.numpy())

    model.train()
    optimizer, losses = optimizer_of(model.parameters()), []
    for step in range(STEPS):
        rows = slice(step * BATCH % SAMPLES, step * BATCH % SAMPLES + BATCH)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(data[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        losses.append(round(loss.item(), 6))
    with torch.no_grad():
        np.save(folder / "trained_logits.npy", model.eval()(data[:BATCH]).numpy())
    arguments = [*arguments.split(), "--steps", str(STEPS), "--batch-size", str(BATCH), "--no-shuffle"]
    run = {"args": arguments, "losses": losses, "source": f"trained by PyTorch {torch.__version__}"}
    (folder / "run.json").write_text(json.dumps(run) + "\n")


def main():
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.001)

    def adamw(parameters):
        return torch.optim.AdamW(parameters, lr=0.005, weight_decay=0.1, eps=1e-5)

    sgd_arguments = "--lr 0.05 --momentum 0.9 --nesterov --weight-decay 0.001"
    adamw_arguments = "--optimizer adamw --lr 0.005 --weight-decay 0.1 --epsilon 1e-5"
    dynamo = {"dynamic_shapes": ({0: torch.export.Dim("N")},), "external_data": False, "verbose": False}
    torchscript = {"dynamo": False, "dynamic_axes": {"data": {0: "N"}, "logits": {0: "N"}}}
    # Both exporters fold batch norm into the convolutions unless they are told not to.
    record("resnet", resnet, sgd, sgd_arguments, optimize=False, **dynamo)
    record("resnet_torchscript", resnet, sgd, sgd_arguments, training=torch.onnx.TrainingMode.TRAINING, **torchscript)
    record("transformer", transformer, adamw, adamw_arguments, **dynamo)
    record("transformer_merged", transformer, adamw, adamw_arguments, perturbed="out_proj.bias", **dynamo)


if __name__ == "__main__":
    main()
