"""The runs that tools/caffe2_side/record_recipes.py recorded."""

import zipfile

import numpy as np

import devplace
from tests.support.mpi import ROOT
from tests.support.training_runs import assert_close, losses_in

ARCHIVE = ROOT / "tests" / "training" / "caffe2_recipes.zip"
CASES = sorted({name.partition("/")[0] for name in zipfile.ZipFile(ARCHIVE).namelist() if "/" in name})
STEPS_IN_AN_EPOCH = 4
TOLERANCE = 2e-5


def unpacked(folder):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


def arguments(case, start="checkpoint.minidb", epochs=2):
    files = [case / "train_net.pb", "--init", case / start, "--data", case.parent / "data.npz"]
    size = 12 if case.name == "detectron_on_four" else 6
    return [*files, "--optimizer", "net", "--no-shuffle", "--batch-size", size, "--steps", epochs * STEPS_IN_AN_EPOCH]


def net_of(case, start="checkpoint.minidb"):
    return devplace.load(case / "train_net.pb", case / start)


def assert_like_caffe2(case, folder):
    """Each loss, and at the end each blob of the checkpoint: the weights, the state and the iteration."""
    expected, losses = dict(np.load(case / "expected.npz")), losses_in(folder)
    np.testing.assert_allclose(losses, expected.pop("losses")[-len(losses) :], 0, TOLERANCE, err_msg=case.name)
    # RMSProp's init net also makes a blob that each step overwrites before it reads it.
    # Caffe2 keeps the running statistics of its first replica's samples alone, and we those of all.
    skipped = ("_grad_o", "_0/bn_rm", "_0/bn_riv", "_1/bn_rm", "_1/bn_riv")
    expected = {name: array for name, array in expected.items() if not name.endswith(skipped)}
    assert_close(devplace.load(case / "train_net.pb", folder / "for_caffe2.minidb").weights, expected, TOLERANCE)
