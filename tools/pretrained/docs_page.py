"""Run the commands of docs/pretrained.md, and hold each run to the same steps in PyTorch.

    .venv-torch/bin/python tools/pretrained/docs_page.py [classifier] [encoder] [gpt2]

`make pretrained` does that. It downloads the models, and exits with 1 if a loss or LoRA's peak memory is off.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
DEVPLACE = ROOT / ".venv" / "bin" / "devplace"
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
BATCH, EPOCHS, TOLERANCE = 16, 2, 2e-5


def classifier(torch, transformers):
    model = transformers.AutoModelForSequenceClassification.from_pretrained("classifier")
    for module in (model.bert.embeddings, model.bert.encoder.layer[:4]):
        module.requires_grad_(False)

    def loss(label, **inputs):
        return torch.nn.functional.cross_entropy(model(**inputs).logits, label)

    return model, loss, "topics.npz", 2e-4


def encoder(torch, transformers):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def loss(topic, number, **inputs):
        mask = inputs["attention_mask"][:, :, None]
        vectors = torch.nn.functional.normalize((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))
        is_self = torch.eye(len(number), dtype=torch.bool)
        log_chances = (20 * vectors @ vectors.T).masked_fill(is_self, -1e4).log_softmax(1)
        return -log_chances[(topic[:, None] == topic) & ~is_self].mean()

    return model, loss, "groups.npz", 5e-5


def gpt2(torch, transformers):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    model.requires_grad_(False)
    start = np.load("start/adapters.npz")
    for name, layer in model.named_modules():
        if name.endswith(".c_attn"):
            layer.down, layer.up = (torch.nn.Parameter(torch.tensor(start[f"lora_{x}/{name}.weight"])) for x in "AB")
            layer.register_forward_hook(lambda self, inputs, y: y + 2 * (inputs[0] @ self.down.T) @ self.up.T)

    def loss(label, **inputs):
        return torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), label.flatten())

    return model, loss, "text.npz", 1e-3


PEERS = {"classifier": classifier, "encoder": encoder, "gpt2": gpt2}


def train_in_pytorch(name):
    """In a process of its own, so that its peak memory is known."""
    import torch
    import transformers

    model, loss_of, data, lr = PEERS[name](torch, transformers)
    optimizer = torch.optim.AdamW(
        [each for each in model.eval().parameters() if each.requires_grad], lr, weight_decay=0
    )
    batches = {key: torch.tensor(array).split(BATCH) for key, array in np.load(data).items()}
    losses = []
    for values in [*zip(*batches.values(), strict=True)] * EPOCHS:
        optimizer.zero_grad()
        loss = loss_of(**dict(zip(batches, values, strict=True)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    Path(f"{name}.json").write_text(json.dumps(losses))


def peak_megabytes(arguments):
    program = {"python": sys.executable, "devplace": DEVPLACE}[arguments[0]]
    process = subprocess.Popen([program, *arguments[1:]], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {shlex.join(map(str, arguments))}")
    return usage.ru_maxrss / 1024


def check(name, script):
    commands = [shlex.split(line) for line in script.replace("\\\n", "").splitlines()]
    peaks = [peak_megabytes(command) for command in commands]
    training = commands[1]
    if name == "gpt2":  # A rate of 0 leaves the adapters as they were drawn.
        changes = {"gpt2_run": "start", "1e-3": "0", "--epochs": "--steps"}
        peak_megabytes([changes.get(word, word) for word in training])
    peer_peak = peak_megabytes(["python", __file__, "--peer", name])
    ours = [json.loads(line)["loss"] for line in Path(f"{name}_run/metrics.jsonl").read_text().splitlines()]
    theirs = json.loads(Path(f"{name}.json").read_text())
    error = np.abs(np.divide(ours, theirs) - 1).max()
    memory = f", peak memory {peaks[1]:.0f} MiB against {peer_peak:.0f} MiB" if name == "gpt2" else ""
    print(f"{name}: loss {ours[0]:.4f} to {ours[-1]:.4f}, at most {error:.1e} from PyTorch's{memory}", flush=True)
    return error < TOLERANCE and (name != "gpt2" or peaks[1] <= peer_peak)


def main(names):
    blocks = BLOCK.findall((ROOT / "docs" / "pretrained.md").read_text())
    scripts = dict(zip(PEERS, (code for language, _, code in blocks if language == "bash"), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for _, title, code in blocks:
            if title:
                Path(title).write_text(code)
        verdicts = [check(name, scripts[name]) for name in names]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        train_in_pytorch(sys.argv[2])
    else:
        main(sys.argv[1:] or PEERS)
