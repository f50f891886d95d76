"""Many models through ONNX Runtime's real CUDA provider over the stand-ins, in a child process that they may crash."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from devplace.errors import DevplaceError
from devplace.runtime.ort import Program
from tests.support.cuda_stub import cuda_environment


def sweep(models):
    """For each `(proto, feeds)`, a verdict and its cause. A verdict is one of these.

    `ran`; `crashed`; `illegal`, for a call that CUDA would refuse; and `failed`, for an error. The stand-ins compute
    nothing, so a run that has read a result on the host, such as a size, is `unjudged` where it fails afterwards.
    """
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        work, log = Path(folder, "models"), Path(folder, "log")
        work.write_bytes(pickle.dumps([(proto.SerializeToString(), feeds) for proto, feeds in models]))
        # A size that was never computed can be any number, and the stand-ins would really copy so much.
        environment = {**os.environ, **cuda_environment(log=log), "CUDA_STUB_GIGABYTES": "1"}
        while len(verdicts) < len(models):
            command = [sys.executable, "-m", __name__, work, str(len(verdicts))]
            done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True)
            verdicts += [tuple(json.loads(line)) for line in done.stdout.splitlines()]
            if done.returncode:
                verdicts.append(("crashed", f"status {done.returncode}: {done.stderr.decode()[-300:]}"))
    return verdicts


def _judge(content, feeds, log):
    failure = None
    try:
        program = Program.of(onnx.load_from_string(content), "cuda", threads=1)
        program.run({name: feeds[name] for name in program.inputs})
    except DevplaceError as error:
        failure = str(error)
    calls = [line.split(" ", 5) for line in log.read().splitlines()]
    causes = [detail for kind, *_, detail in calls if kind == "illegal"] + [failure] * bool(failure)
    for kind, *_, detail in calls:
        if kind == "illegal":
            return "illegal", detail
        if kind == "copy" and detail.startswith("device") and not detail.endswith("device") and causes:
            return "unjudged", causes[0]
    return ("failed", failure) if failure else ("ran", "")


if __name__ == "__main__":
    with Path(os.environ["CUDA_STUB_LOG"]).open("w+") as calls_made:
        for model in pickle.loads(Path(sys.argv[1]).read_bytes())[int(sys.argv[2]) :]:
            print(json.dumps(_judge(*model, calls_made)), flush=True)
