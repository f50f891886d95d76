"""Regenerate schemas/caffe2_kernels.json from real Caffe2's operator registries. It needs g++, and no GPU."""

import ctypes
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from caffe2.proto import caffe2_pb2
from caffe2.python import core, dyndep

TABLE = Path(__file__).parents[2] / "schemas" / "caffe2_kernels.json"
TORCH = Path(torch.__file__).parent

# Python sees neither IDEEP's registry nor which class implements a kernel.
LISTER = """
#include <c10/util/Registry.h>
struct Operator {};
extern "C" const char* list_kernels(c10::Registry<std::string, std::unique_ptr<Operator>>* registry) {
    static std::string lines;
    lines.clear();
    for (const auto& key : registry->Keys()) lines += key + "\\t" + registry->HelpMessage(key) + "\\n";
    return lines.c_str();
}
"""

# What kernels do and their schemas do not declare, read from Caffe2's source. Negative positions count from the end.
UNDECLARED = {
    "cuda": {
        "host_inputs": {
            "AtomicIter": [0, 1],
            "GRUUnit": [-1],
            "GRUUnitGradient": [-3],
            "Iter": [0],
            "LSTMUnit": [-1],
            "LSTMUnitGradient": [-5],
            "OneHot": [1],
            "YellowFin": [-1],
        },
        "host_outputs": {"AtomicIter": [0], "Iter": [0], "Reshape": [1]},
        "either_inputs": {"EnsureCPUOutput": [0], "Print": [0], "Reshape": [1], "SplitByLengths": [1]},
    },
    "ideep": {
        "host_inputs": {"Adam": [5], "CopyCPUToIDEEP": [0], "Reshape": [1], "Split": [1]},
        "host_outputs": {
            "BoxWithNMSLimit": [0, 1, 2, 3, 4, 5],
            "Concat": [1],
            "Reshape": [1],
            **{name: [0] for name in ("AtomicIter", "AveragedLoss", "CopyIDEEPToCPU", "Iter", "Shape")},
            **{name: [0] for name in ("EQ", "GE", "GT", "LE", "LT", "NE")},
            **{f"GivenTensor{kind}Fill": [0] for kind in ("Bool", "Double", "Int", "Int64", "String")},
        },
        "either_inputs": {"CopyIDEEPToCPU": [0], "Shape": [0]},
    },
}


def build_lister(folder):
    library = folder / "lister.so"
    flags = ["-std=c++14", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    paths = [f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}", "-lc10"]
    subprocess.run(["g++", "-xc++", "-", "-o", library, *flags, *paths], input=LISTER, text=True, check=True)
    lister = ctypes.CDLL(str(library)).list_kernels
    lister.argtypes, lister.restype = [ctypes.c_void_p], ctypes.c_char_p
    return lister


def registered(lister, device):
    function = f"{device.upper()}OperatorRegistry"
    registry = getattr(ctypes.CDLL(str(TORCH / "lib" / "libtorch_cpu.so")), f"_ZN6caffe2{len(function)}{function}Ev")
    registry.restype = ctypes.c_void_p
    kernels, wrapped, engines = set(), set(), defaultdict(list)
    for line in sorted(lister(registry()).decode().splitlines()):
        key, implementation = line.split("\t")
        op_type, _, engine = key.partition("_ENGINE_")
        kernels.add(op_type)
        if engine:
            engines[op_type].append(engine)
        elif "FallbackOp" in implementation:
            wrapped.add(op_type)
    return {"kernels": sorted(kernels), "wrapped": sorted(wrapped), "engines": engines}


def declared_host_blobs(op_types):
    """The positions that the schemas put on the host, asked with the most inputs and outputs that each allows."""
    found = {"host_inputs": {}, "host_outputs": {}}
    for op_type in op_types:
        schema = core.C.OpSchema.get(op_type)
        if schema is None:
            continue
        op = caffe2_pb2.OperatorDef(type=op_type, device_option=core.DeviceOption(caffe2_pb2.CUDA))
        op.input.extend(f"in{index}" for index in range(min(schema.max_input, 8)))
        op.output.extend(f"out{index}" for index in range(min(schema.max_output, 8)))
        for positions, options in zip(found.values(), core.InferOpBlobDevices(op)):
            if on_host := [index for index, option in enumerate(options) if option.device_type == caffe2_pb2.CPU]:
                positions[op_type] = on_host
    return found


def main():
    dyndep.InitOpsLibrary(str(TORCH / "lib" / "libcaffe2_detectron_ops_gpu.so"))
    with tempfile.TemporaryDirectory() as scratch:
        lister = build_lister(Path(scratch))
        devices = {device: registered(lister, device) for device in ("cpu", "cuda", "ideep")}
    devices["cuda"].update(declared_host_blobs(devices["cuda"]["kernels"]))
    for device, facts in UNDECLARED.items():
        for key, positions in facts.items():
            devices[device][key] = dict(sorted({**devices[device].get(key, {}), **positions}.items()))
    source = f"Caffe2 in PyTorch {torch.__version__} with its Detectron module, read by {Path(__file__).name}"
    text = json.dumps({"format": 1, "source": source, "devices": devices}, indent=1)
    TABLE.write_text(re.sub(r"\[[-\d,\s]+\]", lambda match: json.dumps(json.loads(match[0])), text) + "\n")


if __name__ == "__main__":
    main()
