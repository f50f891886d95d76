"""Record what real Caffe2 computes for random cases, as one FAMILY.jsonl.gz for each module in `cases`.

With no options it regenerates the cases that the tests hold.
"""

import argparse
import base64
import contextlib
import gzip
import importlib
import io
import json
import multiprocessing
import pkgutil
import sys
import zlib
from pathlib import Path

import cases
import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import core, dyndep, workspace

RECORDED = Path(__file__).resolve().parents[2] / "tests" / "export" / "recorded"
ATTEMPTS_PER_CASE = 8


def load_caffe2():
    workspace.GlobalInit(["caffe2", "--caffe2_log_level=3"])
    for detectron in (Path(core.__file__).parents[2] / "torch" / "lib").glob("libcaffe2_detectron_ops*.so"):
        dyndep.InitOpsLibrary(str(detectron))


def load_generators(families=()):
    for family in families or [module.name for module in pkgutil.iter_modules(cases.__path__)]:
        importlib.import_module(f"cases.{family}")
    return {family: found for family, found in cases.GENERATORS.items() if not families or family in families}


def net_of(ops):
    return caffe2_pb2.NetDef(name="case", op=ops)


def run(case):
    workspace.ResetWorkspace()
    workspace.RunNetOnce(net_of(case.init_ops))
    for name, array in case.inputs.items():
        workspace.FeedBlob(name, array)
    workspace.RunNetOnce(net_of(case.ops))
    return {name: workspace.FetchBlob(name) for name in case.outputs}


def encode(content):
    return base64.b64encode(content).decode()


def encode_arrays(arrays):
    return {
        name: {"dtype": array.dtype.name, "shape": array.shape, "data": encode(array.tobytes())}
        for name, array in ((name, np.asarray(array)) for name, array in arrays.items())
    }


def record(op_type, generate, count, seed):
    """Caffe2 refuses some random cases, and others are drawn in their place."""
    lines, refusal = [], ""
    for attempt in range(count * ATTEMPTS_PER_CASE):
        case = generate(cases.Draw([seed, attempt, zlib.crc32(f"{op_type} {generate.__name__}".encode())]), op_type)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                outputs = run(case)
        except RuntimeError as error:
            refusal = str(error)[:300]
            continue
        line = {
            "op": op_type,
            "name": f"{op_type}-{generate.__name__}-{seed}-{attempt}",
            "net": encode(net_of(case.ops).SerializeToString()),
            "init": encode(net_of(case.init_ops).SerializeToString()),
            "inputs": encode_arrays(case.inputs),
            "outputs": encode_arrays(outputs),
            "rtol": case.rtol,
            "atol": case.atol,
        }
        lines.append(json.dumps(line) + "\n")
        if len(lines) == count:
            return lines
    raise RuntimeError(f"Caffe2 refuses most cases of {op_type}: {refusal}")


def record_family(generators, options, path):
    chosen = [entry for entry in generators if not options.op or entry[0] in options.op]
    lines = [line for op_type, generate in chosen for line in record(op_type, generate, options.count, options.seed)]
    if lines:
        with path.open("wb") as file, gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed:
            packed.write("".join(lines).encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--op", action="append", help="only this operator type; needs --out")
    parser.add_argument("--count", type=int, default=4, help="cases from each generator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=RECORDED)
    options = parser.parse_args()
    if options.op and options.out == RECORDED:
        parser.error("--op would drop the family's other cases from the tests: pass --out")
    load_caffe2()
    failed = []
    for family, generators in load_generators(options.families).items():
        # In a child, as Caffe2 ends the process on some inputs.
        child = multiprocessing.get_context("fork").Process(
            target=record_family, args=(generators, options, options.out / f"{family}.jsonl.gz")
        )
        child.start()
        child.join()
        failed += [family] if child.exitcode else []
    sys.exit(f"could not record: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
