import numpy as np

import devplace
from tests.support.edited_nets import SAMPLE_NETS
from tests.support.real_caffe2 import run_all_in_caffe2

NAMES = ("digits", "int8", "detector", "lstm")


def arrays(name, file):
    return dict(np.load(SAMPLE_NETS / name / f"{file}.npz"))


def assert_recorded(name, results):
    expected = arrays(name, "expected")
    assert list(results) == list(expected)
    for blob, array in expected.items():
        assert array.size
        np.testing.assert_allclose(results[blob], array, rtol=1e-4, atol=1e-4)


def test_the_recorded_outputs_are_caffe2s():
    models = [devplace.load(SAMPLE_NETS / name) for name in NAMES]
    runs = [
        (model, arrays(name, "inputs"), model.net.external_outputs) for name, model in zip(NAMES, models, strict=True)
    ]
    for name, results in zip(NAMES, run_all_in_caffe2(runs), strict=True):
        assert_recorded(name, results)


def test_the_classifier_is_trained():
    held_out = arrays("digits", "test")
    with devplace.Executor(devplace.load(SAMPLE_NETS / "digits")) as executor:
        prob = executor.run({"data": held_out["data"]})["prob"]
    assert (prob.argmax(1) == held_out["label"]).mean() > 0.98


def test_the_untrained_init_net_fills_the_same_weights():
    trained = devplace.load(SAMPLE_NETS / "digits")
    untrained = devplace.load(SAMPLE_NETS / "digits", SAMPLE_NETS / "digits/untrained_init_net.pbtxt")
    assert untrained.has_unseeded_fills
    shapes = [{name: array.shape for name, array in model.weights.items()} for model in (trained, untrained)]
    assert shapes[0] == shapes[1]
