"""Datasets and iterables of other libraries, as far as their protocols go."""

import numpy as np
import pytest

from devplace import DevplaceWarning, Trainer
from devplace.errors import DataError, RunError, UsageError
from devplace.training.checkpoints import Checkpoint
from tests.support.onnx_models import normal, parse
from tests.support.own_loops import tagged, tagger
from tests.support.training_runs import assert_same_run, losses_in, metrics_in, small_data, small_net

DATA = small_data()
BATCHES = [{name: array[start : start + 8] for name, array in DATA.items()} for start in (0, 8, 16)]
SAMPLES = [{"data": x, "label": int(y), "file": "a.png"} for x, y in zip(*DATA.values(), strict=True)]


class Pairs:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return DATA["data"][index].tolist(), DATA["label"][index]


class Stream:
    """It has no length, and may fill one buffer again and again."""

    def __init__(self, items):
        self.items, self.epochs = items, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        buffer = np.empty((8, 6), np.float32)
        for item in self.items:
            if isinstance(item, Exception):
                raise item
            if np.ndim(item["data"]) == 2:
                buffer[: len(item["data"])] = item["data"]
                item = [buffer[: len(item["data"])], item["label"]]
            yield item


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (SAMPLES, {"batch_size": 8}),
        (Pairs(), {"batch_size": 8}),
        (Stream(SAMPLES), {"batch_size": 8}),
        (BATCHES, {}),
        (Stream(BATCHES), {}),
    ],
    ids=["dicts", "tuples", "stream of samples", "list of batches", "stream of batches"],
)
def test_every_kind_trains_evaluates_and_resumes_as_arrays_do(data, options, tmp_path):
    common = {"shuffle": False, "momentum": 0.9, "threads": 1}
    model = small_net(batch_norm=True, dropout=True)
    expected = Trainer(model, DATA, eval_data=DATA, epochs=3, batch_size=8, **common).fit(tmp_path / "arrays")
    Trainer(model, data, steps=4, **common, **options).fit(tmp_path / "own")
    result = Trainer(model, data, eval_data=data, epochs=3, **common, **options).fit(tmp_path / "own", resume=True)
    assert_same_run(tmp_path / "own", tmp_path / "arrays")
    assert [line["epoch"] for line in metrics_in(tmp_path / "own")] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert (result.resumed_from, result.evaluation.scores) == (4, pytest.approx(expected.evaluation.scores, abs=1e-5))


def test_an_iterable_is_told_each_epoch_and_may_be_accumulated(tmp_path):
    Trainer(small_net(), stream := Stream(BATCHES), epochs=2, accumulate=2).fit(tmp_path / "own")
    Trainer(small_net(), DATA, epochs=2, batch_size=16, shuffle=False).fit(tmp_path / "arrays")
    assert_same_run(tmp_path / "own", tmp_path / "arrays")
    assert stream.epochs == [0, 1]


def test_a_generator_lasts_one_epoch(tmp_path):
    assert Trainer(small_net(), iter(BATCHES)).fit(tmp_path / "once").steps == 3
    with pytest.raises(UsageError, match="lasts one epoch"):
        Trainer(small_net(), iter(BATCHES), epochs=2).fit(tmp_path / "twice")
    with pytest.raises(DataError, match="gives no batch for step 1 of epoch 2"):
        Trainer(small_net(), iter(BATCHES), steps=4).fit(tmp_path / "too long")
    assert Checkpoint.read(tmp_path / "too long" / "checkpoint.npz").step == 3
    with pytest.raises(UsageError, match="Give `steps=`"):
        Trainer(small_net(), iter(BATCHES), schedule="linear").fit(tmp_path / "linear")


def ragged():
    random = np.random.default_rng(0)
    return [{name: x[0] for name, x in tagged(random, 1, length).items()} for length in (3, 1, 5, 2)]


@pytest.mark.parametrize("as_columns", [False, True])
def test_padded_labels_do_not_count(as_columns, tmp_path):
    samples = [{"x": each["x"], "label": np.maximum(each["label"], 0).astype(np.uint8)} for each in ragged()]
    data = {name: [each[name].tolist() for each in samples] for name in ("x", "label")} if as_columns else samples
    with pytest.warns(DevplaceWarning, match="'x' are padded with 0, and the model has no mask"):
        Trainer(tagger(), data).fit(tmp_path)
    rows = np.tanh(np.concatenate([each["x"] for each in samples]) @ normal(3, 5)) @ normal(5, 4, seed=1)
    labels = np.concatenate([each["label"] for each in samples])
    assert losses_in(tmp_path) == [
        pytest.approx((np.logaddexp.reduce(rows, 1) - rows[range(11), labels]).mean(), rel=1e-5)
    ]


def test_the_padding_can_be_chosen_and_one_that_the_loss_would_count_is_pointed_out(tmp_path):
    model = parse("(float[N, L] x) => (float[N, L] y) { y = Mul(x, weight) }", weight=np.ones((1, 1), np.float32))
    samples = [{"x": [1.0, 2.0], "label": [1.0, 2.0]}, {"x": [3.0], "label": [3.0]}]
    with pytest.warns(DevplaceWarning, match="'label' are padded with 0, and the loss counts"):
        result = Trainer(model, samples, pad={"x": 6}, train="weight", loss="mse").fit(tmp_path)
    assert result.loss == pytest.approx(36 / 4)


class Damaged(Pairs):
    def __getitem__(self, index):
        if index == 20:
            raise OSError("unreadable")
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "data", [Damaged(), Stream([*SAMPLES[:20], OSError("unreadable")])], ids=["indexed", "iterable"]
)
def test_a_bad_sample_does_not_lose_the_steps_before_it(data, tmp_path):
    with pytest.raises(OSError, match="unreadable"):
        Trainer(small_net(), data, batch_size=4, shuffle=False).fit(tmp_path)
    assert Checkpoint.read(tmp_path / "checkpoint.npz").step == len(losses_in(tmp_path)) == 5


def test_a_bad_validation_sample_does_not_lose_the_steps_before_it(tmp_path):
    with pytest.raises(OSError, match="unreadable"):
        Trainer(small_net(), DATA, eval_data=Damaged(), batch_size=4, epochs=2).fit(tmp_path / "broken")
    assert Trainer(small_net(), DATA, batch_size=4, epochs=2).fit(tmp_path / "broken", resume=True).resumed_from == 6
    Trainer(small_net(), DATA, eval_data=Pairs(), batch_size=4, epochs=2).fit(tmp_path / "whole")
    assert_same_run(tmp_path / "broken", tmp_path / "whole", 0)


def test_a_batch_that_the_graph_cannot_take_does_not_lose_the_steps_before_it(tmp_path):
    model = parse("(int64[N] id) => (float[N, 3] y) { i = Abs(id)  y = Gather(table, i) }", table=normal(5, 3))
    with pytest.raises(RunError, match="out of data bounds"):
        Trainer(model, {"id": np.arange(9), "label": np.zeros(9, int)}, batch_size=2, shuffle=False).fit(tmp_path)
    assert Checkpoint.read(tmp_path / "checkpoint.npz").step == 2
