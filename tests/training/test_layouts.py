"""Recurrent, branching and ragged nets, against the runs of tools/caffe2_side/record_sequence_runs.py."""

import json

import numpy as np
import pytest

from devplace.net.schema import TensorProtos
from devplace.training import Trainer, TrainStep
from tests.support.formats import minidb_bytes, written
from tests.support.mpi import ROOT
from tests.support.training_runs import assert_close, losses_in, train_on_ranks, weights_in

pytestmark = pytest.mark.filterwarnings("ignore:.*optimizer")

RUNS = ROOT / "tests" / "training" / "sequence_runs"
NAMES = sorted(folder.name for folder in RUNS.iterdir())
SAMPLES = 14


class Run:
    def __init__(self, name):
        self.folder = RUNS / name
        vars(self).update(json.loads((self.folder / "run.json").read_text()))
        self.net, self.data = self.folder / "train_net.pb", dict(np.load(self.folder / "data.npz"))
        self.options = {"init": self.folder / "init_net.pb", "lr": self.lr}

    def trainer(self, data=None, **options):
        usual = {"batch_size": self.batch_size, "steps": len(self.losses), "shuffle": False}
        return Trainer(self.net, self.data if data is None else data, **self.options | usual | options)

    def arguments(self):
        files = [self.net, "--init", self.options["init"], "--data", self.folder / "data.npz"]
        return [*files, "--lr", self.lr, "--batch-size", self.batch_size, "--steps", len(self.losses), "--no-shuffle"]

    def sample(self, index):
        def of(array, place):
            return (
                np.split(array, self.data[place].cumsum())[index]
                if isinstance(place, str)
                else array.take(index, place)
            )

        return {name: of(self.data[name], place) for name, place in self.layouts.items()}

    def batch(self, rows):
        samples = [self.sample(index) for index in rows]

        def joined(parts, place):
            return np.concatenate(parts) if isinstance(place, str) else np.stack(parts, place)

        return {name: joined([each[name] for each in samples], place) for name, place in self.layouts.items()}

    def batches(self):
        return [self.batch(range(SAMPLES)[at : at + self.batch_size]) for at in range(0, SAMPLES, self.batch_size)]

    def database(self, path):
        def tensor(name, array):
            kind, field = {"f4": (1, "float_data"), "i4": (2, "int32_data"), "i8": (10, "int64_data")}[
                array.dtype.str[1:]
            ]
            # Writers often leave out the shape of a list.
            dims = array.shape if array.ndim > 1 else ()
            return {"name": name, "data_type": kind, "dims": dims, field: array.ravel().tolist()}

        records = ([tensor(*item) for item in self.sample(index).items()] for index in range(SAMPLES))
        values = (TensorProtos(protos=record).SerializeToString() for record in records)
        return written(path, minidb_bytes({b"%02d" % index: value for index, value in enumerate(values)}))

    def assert_reached(self, losses, weights):
        np.testing.assert_allclose(losses, self.losses, atol=2e-5)
        assert_close(weights, np.load(self.folder / "trained.npz"), 5e-5)

    def assert_reached_in(self, folder):
        self.assert_reached(losses_in(folder), weights_in(folder))


@pytest.mark.parametrize("name", NAMES)
def test_a_loop_of_ones_own_takes_the_batches_that_caffe2_was_fed(name):
    run = Run(name)
    with TrainStep(run.net, **run.options, accumulate=2) as step:
        run.assert_reached([step(batch) for batch in run.batches() * 2], step.state.weights)
        found = {key: layout["lengths"] or layout["axis"] for key, layout in step.plan()["layouts"].items()}
    assert {key: place for key, place in found.items() if place} == {k: x for k, x in run.layouts.items() if x}


def test_ranks_share_a_file_by_sample(tmp_path):
    train_on_ranks(3, {tmp_path / name: Run(name).arguments() for name in NAMES})
    for name in NAMES:
        Run(name).assert_reached_in(tmp_path / name)


@pytest.mark.parametrize("name", ["stacked_lstm", "bags"])
@pytest.mark.parametrize("form", ["database", "samples", "batches"])
def test_other_forms_of_data_give_the_same_run_also_when_it_is_resumed(tmp_path, name, form):
    run = Run(name)
    samples = [run.sample(index) for index in range(SAMPLES)]
    data = {"database": run.database(tmp_path / "db"), "samples": samples, "batches": run.batches()}[form]
    for steps in (4, 6):
        run.trainer(data, steps=steps, **{"batch_size": 64} if form == "batches" else {}).fit(tmp_path, resume=True)
    run.assert_reached_in(tmp_path)
