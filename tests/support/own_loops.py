"""Runs that must come out the same on any number of ranks. As a program, it does all of them in one job."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

from devplace import Trainer, TrainStep
from devplace.distributed import connect
from devplace.training import Callback, Metric, losses
from tests.support.onnx_models import normal, parse

SEEDS = range(8)
OWN_LOSS = (
    """flat = Reshape(y, rows) all = Reshape(label, one) loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(flat, all)"""
)


def tagger(own_loss=False, dropout=0.0):
    """`x` has a length, and each position gets one of 4 classes."""
    inputs, outputs = ("int64[N, L] label, ", "float loss, ") if own_loss else ("", "")
    layers = f"a = MatMul(x, v) h = Tanh(a) d = Dropout(h, ratio) y = MatMul(d, w) {OWN_LOSS * own_loss}"
    constants = {"ratio": np.float32(dropout), "rows": np.int64([-1, 4]), "one": np.int64([-1])}
    graph = f"({inputs}float[N, L, 3] x) => ({outputs}float[N, L, 4] y) {{ {layers} }}"
    return parse(graph, v=normal(3, 5), w=normal(5, 4, seed=1), **constants)


def tagged(random, samples, length):
    labels = np.where(random.random((samples, length)) < 0.4, -100, random.integers(4, size=(samples, length)))
    return {
        "x": random.normal(size=(samples, length, 3)),
        "label": labels,
        "t": random.normal(size=(samples, length, 4)),
    }


def quartic(outputs, batch):
    return ((outputs["y"] - batch["t"]) ** 4).mean() / 10


def masked(outputs, batch):
    counts = batch["label"] >= 0
    return (abs(outputs["y"] - batch["t"]).sum(-1) * counts).sum() / counts.sum() + (outputs["y"] ** 2).mean()


def contrastive(outputs, batch):
    left, right = (losses.all_gather(losses.normalize(x.mean(1))) for x in (outputs["y"], batch["t"]))
    groups = losses.all_gather(batch["label"][:, 0] >= 0)
    return losses.cross_entropy(5 * left @ right.T + groups, np.arange(left.shape[0], like=left))


def positives(outputs, batch):
    return [(outputs["y"] > 0).sum(), outputs["y"].size]


LOSSES = [
    {"loss": "cross-entropy"},
    {"loss": "cross-entropy", "class_weights": [1, 2, 3, 0.5], "label_smoothing": 0.1},
    {"loss": "cross-entropy + 0.3*mse(y, t)"},
    {"loss": "loss"},
    {"loss": quartic},
    {"loss": masked},
    {"loss": contrastive},
    {"loss": {contrastive: 1, "cross-entropy": 0.5}},
]


def own_loop(seed, rank, ranks):
    """Batches of random size and length, of which each rank takes a random part, which may be empty."""
    random, options = np.random.default_rng(seed), LOSSES[seed % len(LOSSES)]
    pieces = 2 if ranks > 1 and seed in (1, 3, 5) else 1

    def share():
        batch = tagged(random, int(random.integers(2, 7)), int(random.integers(1, 6)))
        cuts = [0, *sorted(random.integers(len(batch["x"]) + 1, size=2)), None]
        return {name: array[cuts[rank] : cuts[rank + 1]] for name, array in batch.items()} if ranks > 1 else batch

    model = tagger(options["loss"] == "loss", dropout=0.25 * (seed % 2 == 0))
    metrics = {"positive": Metric(positives, lambda sums: sums[0] / sums[1])}
    with TrainStep(model, **options, accumulate=pieces, momentum=0.9, lr=0.1, metrics=metrics, threads=1) as step:
        found = [step(share()) for _ in range(5)]
        return [*found, *step.evaluate(share()).scores.values(), *step.state.weights["v"].ravel().tolist()]


class Batches:
    """Rank 0 has all four, rank 1 the first two, and rank 2 none. One process takes them joined."""

    def __iter__(self):
        ranks, random = connect(), np.random.default_rng(0)
        for step in range(4):
            batch = tagged(random, 5 if step < 2 else 2, step + 1)
            rows = [slice(2), slice(2, None), slice(0)][ranks.rank] if ranks.size > 1 else slice(None)
            if len(batch["x"][rows]):
                yield {name: array[rows] for name, array in batch.items()}


class StopAtTheSecondEvaluation(Callback):
    def on_evaluation(self, run):
        if run.epoch == 2:
            run.stop()


def trainer_runs(folder):
    random = np.random.default_rng(0)
    arrays = tagged(random, 11, 3)
    ragged = [
        {name: x[0] for name, x in tagged(random, 1, int(length)).items()} for length in random.integers(1, 6, 11)
    ]
    common = {"epochs": 2, "lr": 0.1, "threads": 1}
    trainers = {
        "arrays": Trainer(tagger(dropout=0.25), arrays, batch_size=2, accumulate=2, validation_split=0.3, **common),
        "ragged": Trainer(tagger(dropout=0.25), ragged, eval_data=ragged[:4], batch_size=4, pad={"x": 0}, **common),
        "iterable": Trainer(tagger(), Batches(), eval_data=Batches(), **common),
        "stopped": Trainer(tagger(), arrays, eval_data=arrays, epochs=5, callbacks=[StopAtTheSecondEvaluation()]),
    }
    for name, trainer in trainers.items():
        result = trainer.fit(folder / name)
        yield name, [result.steps, result.loss, result.evaluation.samples, *result.evaluation.scores.values()]
    # These ranks run apart, and must still agree on when the data ends.
    for strategy in ("batched-server", "local-sgd"):
        yield strategy, [Trainer(tagger(), Batches(), strategy=strategy, **common).fit(folder / strategy).steps]


def everything(folder):
    ranks = connect()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return {str(seed): own_loop(seed, ranks.rank, ranks.size) for seed in SEEDS} | dict(trainer_runs(folder))


if __name__ == "__main__":
    results = everything(Path(sys.argv[1]))
    if connect().rank == 0:
        print(json.dumps(results))
