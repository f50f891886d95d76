"""Compile schemas/caffe2.proto to schemas/caffe2.desc, the descriptor set that devplace loads. Needs grpcio-tools."""

import subprocess
import sys
from pathlib import Path

SCHEMAS = Path(__file__).resolve().parents[1] / "schemas"


def compile_schema(target):
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={target}", "caffe2.proto"]
    subprocess.run(command, cwd=SCHEMAS, check=True)


if __name__ == "__main__":
    compile_schema(SCHEMAS / "caffe2.desc")
