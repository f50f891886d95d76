"""A run of the first release goes on as that release did, though it trained what is now a constant, or the reverse."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from devplace import DevplaceWarning, Trainer
from tests.support.training_runs import losses_in

TESTS = Path(__file__).parent
DIFFERENCES = {
    "encoder_fixed": r"would not train .*'expand_1', 'slice_1'.* would train 'kinds.weight', 'token'",
    "tied_legacy": "would not train 'onnx::MatMul_",
    "grouped_legacy_fixed": "would not train 'mean', 'std'.* would train 'temperature'",
    "scaled": "would train 'gate', 'log_rate', 'log_scale', 'table'",
    "new": "would train '3.bias', '3.weight'",
    "placed": "would not train 'fc_b_cpu', 'fc_w_cpu'",
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_it_resumes_with_the_weights_that_it_began_with(name, tmp_path):
    record = json.loads((TESTS / "first_checkpoints" / name / "run.json").read_text())
    shutil.copy(TESTS / "first_checkpoints" / name / "checkpoint.npz", tmp_path)
    for steps in (4, 6):  # The checkpoint that is written in between keeps the old rules.
        trainer = Trainer(TESTS / record["model"], TESTS / record["data"], steps=steps, threads=1, **record["settings"])
        with pytest.warns(DevplaceWarning, match=DIFFERENCES[name]):
            trainer.fit(tmp_path, resume=True)
    np.testing.assert_allclose(losses_in(tmp_path), record["losses"], rtol=1e-5)
