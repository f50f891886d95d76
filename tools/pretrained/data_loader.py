"""Fine-tune DistilBERT from a PyTorch DataLoader and from a Hugging Face dataset, beside the same steps in PyTorch.

    .venv-torch/bin/python tools/pretrained/data_loader.py

`make pretrained` does that. It downloads the model, and exits with 1 if a loss is off.
"""

import itertools
import json
import random
import site
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
NAME = "distilbert/distilbert-base-uncased"
BATCH, EPOCHS, WARMUP, LR, DECAY, TOLERANCE = 6, 2, 2, 1e-4, 0.5, 1e-3
MOODS = [("dull", "tedious", "clumsy", "forgettable"), ("warm", "gripping", "witty", "memorable")]
FORMS = ["{}.", "A {} film.", "It is a long time since I last sat through anything so {}, and I told everyone."]


def reviews(tokenizer):
    rows = [
        (form.format(word), mood) for mood, words in enumerate(MOODS) for word, form in itertools.product(words, FORMS)
    ]
    random.Random(0).shuffle(rows)
    table = datasets.Dataset.from_list([{"text": text, "label": mood} for text, mood in rows[:22]])
    return table.map(lambda row: tokenizer(row["text"], return_token_type_ids=False))


def in_pytorch(model, loader):
    def is_spared(name):
        return name.endswith(".bias") or "norm" in name.lower()

    groups = [
        {"params": [x for name, x in model.named_parameters() if is_spared(name) == spared], "weight_decay": decay}
        for spared, decay in ((False, DECAY), (True, 0))
    ]
    optimizer, steps = torch.optim.AdamW(groups, LR), EPOCHS * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: (done + 1) / WARMUP if done < WARMUP else (steps - done) / (steps - WARMUP)
    )
    for batch in [*loader] * EPOCHS:
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        schedule.step()
        yield loss.item()


def in_devplace(path, data, **options):
    import devplace

    spared = {glob: {"weight_decay": 0} for glob in ("*.bias", "*LayerNorm*", "*layer_norm*")}
    options |= {"optimizer": "adamw", "lr": LR, "weight_decay": DECAY, "groups": spared}
    trainer = devplace.Trainer(path, data, epochs=EPOCHS, schedule="linear", warmup_steps=WARMUP, **options)
    lines = (trainer.fit(path.with_name("run"), overwrite=True).folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def main():
    # devplace needs no PyTorch, and lives in an environment of its own.
    site.addsitedir(next((ROOT / ".venv" / "lib").glob("python*/site-packages")))
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).eval()
    for layer in (model.pre_classifier, model.classifier):
        torch.nn.init.normal_(layer.bias, std=0.02)  # The exporter would drop a bias of zeros.
    table, padder = reviews(tokenizer), transformers.DataCollatorWithPadding(tokenizer)
    loader = torch.utils.data.DataLoader(table.remove_columns("text"), BATCH, collate_fn=padder)
    with tempfile.TemporaryDirectory() as folder:
        path, example = (
            Path(folder, "model.onnx"),
            {name: x for name, x in next(iter(loader)).items() if name != "labels"},
        )
        shapes = {name: {0: "batch", 1: "length"} for name in example}
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=shapes, output_names=["logits"])
        runs = {
            "DataLoader": in_devplace(path, loader),
            "dataset": in_devplace(path, table, batch_size=BATCH, shuffle=False),
        }
    expected = list(in_pytorch(model, loader))
    errors = {name: np.abs(np.divide(losses, expected) - 1).max() for name, losses in runs.items()}
    print("lengths:", *(batch["input_ids"].shape[1] for batch in loader))
    for name, losses in runs.items():
        print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}, at most {errors[name]:.1e} from PyTorch's")
    sys.exit(int(max(errors.values()) > TOLERANCE))


if __name__ == "__main__":
    main()
