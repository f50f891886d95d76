"""Write the table in docs/deploying.md: what becomes of whole nets, with fixed shapes, on each runtime.

Run `python -m tools.check_runtimes NETS` after `make runtimes`, with DEVPLACE_OLD_ORT_PYTHON set. NETS has a folder for
each net, as for `make bench`: the net, inputs.npz, the expected.npz that real Caffe2 recorded, and case.json.
"""

import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from importlib import metadata
from pathlib import Path

import numpy as np

import devplace
from benchmarks.public_nets import net_folder
from devplace.errors import ConversionError
from devplace.export import export
from tests.support.other_runtimes import run_on

PAGE = Path(__file__).parents[1] / "docs" / "deploying.md"
TARGETS = {
    "ONNX Runtime 1.16.3, `--opset 17`": ("old", {"opset": 17}),
    f"OpenVINO {metadata.version('openvino')}": ("openvino", {"runtime": "openvino"}),
    f"OpenCV {metadata.version('opencv-python-headless')}": ("opencv", {"runtime": "opencv"}),
}


def judge(case: Path, model: devplace.Model, runtime: str, options: dict) -> str:
    spec = json.loads((case / "case.json").read_text())
    feeds, expected = (dict(np.load(case / name)) for name in ("inputs.npz", "expected.npz"))
    try:
        exported = export(model, {name: (x.dtype, x.shape) for name, x in feeds.items()}, spec["outputs"], **options)
    except ConversionError as error:
        return f"refused: {', '.join(error.operators)}"
    try:
        results = run_on(runtime, exported, feeds)
    except Exception:
        return "FAILS"
    verdict = "right"
    for got, want in zip(results, map(expected.get, spec["outputs"]), strict=True):
        if got.dtype != want.dtype or got.shape != (1,) * (got.ndim - want.ndim) + want.shape:
            return "WRONG"
        if not np.allclose(got.astype(float), want, spec["rtol"] * (want.dtype.kind == "f"), spec["atol"]):
            return "WRONG"
        verdict = verdict if got.shape == want.shape else "right, with a higher rank"
    return verdict


def main() -> int:
    warnings.simplefilter("ignore", devplace.DevplaceWarning)
    rows = {}
    for case in sorted(path.parent for path in Path(sys.argv[1]).glob("*/case.json")):
        with tempfile.TemporaryDirectory() as scratch:
            model = devplace.load(net_folder(case, Path(scratch)))
            rows[case.name] = [judge(case, model, *target) for target in TARGETS.values()]
        print(case.name, *rows[case.name], sep="; ", flush=True)
    totals = [Counter(verdict.startswith("right") for verdict in column) for column in zip(*rows.values(), strict=True)]
    lines = [["Net", *TARGETS], ["---"] * (1 + len(TARGETS)), *([name, *row] for name, row in rows.items())]
    lines.append(["**Right**", *(f"**{total[True]} of {len(rows)}**" for total in totals)])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    PAGE.write_text(re.sub(r"^\| Net \|.*?\n(?!\|)", lambda _: table, PAGE.read_text(), flags=re.M | re.S))
    return int(any(verdict.isupper() for row in rows.values() for verdict in row))


if __name__ == "__main__":
    sys.exit(main())
