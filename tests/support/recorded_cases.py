"""Checking exports against the cases that tools/caffe2_side/record_cases.py recorded from real Caffe2."""

import base64
import gzip
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import devplace
from devplace.errors import ConversionError
from tests.support.stock_onnxruntime import run_stock

RECORDED = Path(__file__).parents[1] / "export" / "recorded"

# The only rules that may refuse dynamic sizes, with their reason. ONNX's LSTM takes its width as an attribute.
NEED_FIXED_SIZES = {"InferenceLSTM": "the width of its hidden state must be known"}


def read_cases(folder=RECORDED):
    lines = (
        line for path in sorted(folder.glob("*.jsonl.gz")) for line in gzip.decompress(path.read_bytes()).splitlines()
    )
    return list(map(json.loads, lines))


def arrays_of(encoded):
    return {
        name: np.frombuffer(base64.b64decode(array["data"]), array["dtype"]).reshape(array["shape"])
        for name, array in encoded.items()
    }


def model_of(case):
    with tempfile.TemporaryDirectory() as folder:
        net, init = Path(folder, "predict_net.pb"), Path(folder, "init_net.pb")
        net.write_bytes(base64.b64decode(case["net"]))
        init.write_bytes(base64.b64decode(case["init"]))
        return devplace.load(net, init=init)


def check_case(case, **options):
    """Export with fixed sizes, and with every size dynamic."""
    model, feeds = model_of(case), arrays_of(case["inputs"])
    fixed = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    free = {name: (array.dtype, [None] * array.ndim) for name, array in feeds.items()}

    def convert(inputs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", devplace.DevplaceWarning)
            return devplace.to_onnx(model, inputs, list(case["outputs"]), **options)

    _compare(case, convert(fixed), feeds, "fixed sizes")
    if case["op"] in NEED_FIXED_SIZES:
        with pytest.raises(ConversionError, match=NEED_FIXED_SIZES[case["op"]]):
            convert(free)
    else:
        _compare(case, convert(free), feeds, "dynamic sizes")


def _compare(case, proto, feeds, how):
    onnx.checker.check_model(proto, full_check=True)
    results = run_stock(proto, feeds).values()
    for (name, want), got, declared in zip(
        arrays_of(case["outputs"]).items(), results, proto.graph.output, strict=True
    ):
        what = f"{name} with {how}"
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{what} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        )
        exact = want.dtype.kind != "f"
        np.testing.assert_allclose(got, want, rtol=0 if exact else case["rtol"], atol=case["atol"], err_msg=what)
        for dim, size in zip(declared.type.tensor_type.shape.dim, got.shape, strict=False):
            assert not dim.HasField("dim_value") or dim.dim_value == size, f"{what} is declared with another shape"
