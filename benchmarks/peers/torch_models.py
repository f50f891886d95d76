"""Full-size models with random weights: exported for devplace, and trained by PyTorch as its peer.

    torch_models.py export NAME FOLDER BATCH        writes model.onnx and data.npz
    torch_models.py time NAME BATCH STEPS DEVICE    prints samples a second

Batch norm is in training mode and there is no dropout. PyTorch has channels-last images and its fused SGD.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

CLASSES, WARM_UP_STEPS = 100, 2
RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64 << stage for stage in range(4)]}
MINILM = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
ARCHITECTURES = {
    "resnet18": ("resnet", RESNET18),
    "resnet50": ("resnet", {}),
    "mobilenet": ("mobilenet_v2", {"tf_padding": False, "classifier_dropout_prob": 0.0}),
    "convnext": ("convnext", {}),
    "minilm": ("bert", MINILM | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
}


class Classifier(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        kind, settings = ARCHITECTURES[name]
        self.reads_text = kind == "bert"
        task = "AutoModelForSequenceClassification" if self.reads_text else "AutoModelForImageClassification"
        config = transformers.AutoConfig.for_model(kind, num_labels=CLASSES, **settings)
        self.body = getattr(transformers, task).from_config(config)

    def forward(self, data: torch.Tensor) -> torch.Tensor:
        return self.body(data).logits

    def batch(self, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        data = torch.randint(20000, (size, 128)) if self.reads_text else torch.randn(size, 3, 224, 224)
        return data, torch.randint(CLASSES, (size,))


def export(name: str, folder: str, batch: str) -> None:
    model = Classifier(name).train()
    for weight in model.parameters():  # Or the exporter would merge those that start equal.
        weight.data.add_(torch.randn_like(weight), alpha=1e-3)
    data, label = model.batch(int(batch))
    Path(folder).mkdir(parents=True, exist_ok=True)
    np.savez(Path(folder, "data.npz"), data=data.numpy(), label=label.numpy())
    torch.onnx.export(
        model,
        (data[:2],),
        Path(folder, "model.onnx"),
        input_names=["data"],
        output_names=["logits"],
        dynamic_axes={"data": {0: "batch"}, "logits": {0: "batch"}},
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        opset_version=18,
        dynamo=False,
    )


def measure(name: str, batch: str, steps: str, device: str) -> None:
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    model = Classifier(name).train().to(device, memory_format=torch.channels_last)
    data, label = model.batch(int(batch))
    data = data if model.reads_text else data.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)
    durations = []
    for _ in range(WARM_UP_STEPS + int(steps)):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(data.to(device)), label.to(device))
        loss.backward()
        optimizer.step()
        loss.item()  # Waits for a GPU.
        durations.append(time.perf_counter() - start)
    print(int(batch) / statistics.median(durations[WARM_UP_STEPS:]))


if __name__ == "__main__":
    torch.manual_seed(0)
    {"export": export, "time": measure}[sys.argv[1]](*sys.argv[2:])
