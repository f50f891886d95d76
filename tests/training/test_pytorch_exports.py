"""What PyTorch's exporters fold, merge and rename trains as it does in PyTorch, which recorded these runs."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from devplace import DevplaceWarning, Trainer
from devplace.errors import UsageError
from tests.support.stock_onnxruntime import run_stock
from tests.support.trained_models import initializers, roles_of
from tests.support.training_runs import losses_in

EXPORTS = Path(__file__).with_name("pytorch_exports")
AS_RECORDED = {"steps": 4, "batch_size": 4, "lr": 0.2, "shuffle": False, "threads": 1}


def fit(name, folder, **settings):
    record = dict(np.load(EXPORTS / f"{name}.npz"))
    data = {key: record[key] for key in ("x", "label")}
    Trainer(EXPORTS / f"{name}.onnx", data, **AS_RECORDED | settings).fit(folder)
    return record


def assert_like_pytorch(folder, record):
    np.testing.assert_allclose(losses_in(folder), record["losses"], rtol=2e-5)
    size = onnx.load(folder / "model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value or 8
    found = run_stock(folder / "model.onnx", {"x": record["x"][:size]})["y"]
    np.testing.assert_allclose(found, record["trained"][:size], atol=2e-5)


@pytest.mark.parametrize("name", sorted({path.stem for path in EXPORTS.iterdir()} - {"new", "normalised"}))
def test_it_trains_as_in_pytorch_with_no_warning(name, tmp_path):
    with warnings.catch_warnings(action="error", category=DevplaceWarning):
        assert_like_pytorch(tmp_path, fit(name, tmp_path))


def test_a_new_model_gets_its_merged_weights_back_and_its_bias_of_zeros(tmp_path):
    with pytest.warns(DevplaceWarning, match="merged weights"):
        assert_like_pytorch(tmp_path, fit("new", tmp_path))
    assert {"1.weight", "1.bias", "3.weight", "3.bias", "7.bias"} < initializers(tmp_path).keys()


def test_a_parameter_that_the_file_lacks_is_named():
    model = onnx.load(EXPORTS / "scaled.onnx")
    signature = next(entry for entry in model.graph.metadata_props if entry.key.endswith("graph_signature"))
    signature.value += "\np_head_gain: PARAMETER target='head.gain'"
    with pytest.warns(DevplaceWarning, match="lacks the parameters 'head.gain'"):
        roles_of(model)


def test_what_cannot_be_undone_is_named(tmp_path):
    with pytest.warns(DevplaceWarning, match="folded batch norm"), pytest.warns(DevplaceWarning, match="computed 'mul"):
        fit("normalised", tmp_path)


@pytest.mark.parametrize("name", ["encoder", "encoder_legacy_one"])
@pytest.mark.parametrize("glob", ["encoder.*", "encoder", "*.layers.0"])
def test_a_module_is_frozen_by_its_name_in_pytorch(name, glob):
    roles = roles_of(EXPORTS / f"{name}.onnx", freeze=[glob])
    trained = {role.names[-1].partition(".")[0] for role in roles.values() if role.status == "trained"}
    assert trained == {"words", "kinds", "token", "head"}
    assert sum(role.status == "frozen" for role in roles.values()) == 12


@pytest.mark.parametrize("name", ["tied", "tied_legacy"])
@pytest.mark.parametrize("glob", ["words.weight", "head.weight"])
def test_either_name_freezes_a_tied_weight_and_its_copy(name, glob, tmp_path):
    fit(name, tmp_path, freeze=[glob])
    before, after = initializers(EXPORTS / f"{name}.onnx"), initializers(tmp_path)
    assert sorted(after[key].shape for key in before if not np.array_equal(before[key], after[key])) == [(8,), (8, 8)]


def test_the_user_overrules_a_constant(tmp_path):
    model = EXPORTS / "grouped_fixed.onnx"
    assert roles_of(model)["mean"][:2] == ("constant", "a buffer in PyTorch")
    assert roles_of(model, train=["mean"])["mean"].status == "trained"
    fit("grouped_fixed", tmp_path, train=["mean"])
    assert not np.array_equal(initializers(tmp_path)["mean"], initializers(model)["mean"])
    with pytest.raises(UsageError, match=r"`train=` 'means' matches no weight. Did you mean 'mean'"):
        roles_of(model, train=["means"])
