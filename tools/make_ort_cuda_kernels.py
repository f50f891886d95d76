"""Regenerate schemas/ort_cuda_kernels.json from the installed onnxruntime-gpu. It needs gcc, and no GPU.

ONNX Runtime lists its kernels only if its CUDA and TensorRT providers both load, so this runs a second process over
stand-in libraries in which every function does nothing.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

TABLE = Path(__file__).parents[1] / "schemas" / "ort_cuda_kernels.json"
PROVIDERS = ("cuda", "tensorrt")

# TensorRT's provider calls methods of what the factories return, so each must be an object whose methods return itself.
SHARED_SOURCE = """
static void *methods[512];
static struct { void **methods; void *fields[64]; } object;
static void *itself(void) { return &object; }
static void *new_object(void) {
    for (int i = 0; i < 512; i++) methods[i] = itself;
    for (int i = 0; i < 64; i++) object.fields[i] = &object;
    object.methods = methods;
    return &object;
}
"""
DEFINITIONS = {
    "cudaGetDeviceCount": "int cudaGetDeviceCount(int *count) { *count = 1; return 0; }",
    "cudaGetDevice": "int cudaGetDevice(int *device) { *device = 0; return 0; }",
    "getInferLibVersion": "int getInferLibVersion(void) { return 101500; }",
}


def tool_output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def wanted_symbols():
    """The functions that the providers import, by NVIDIA library."""
    folder = Path(find_spec("onnxruntime").origin).parent / "capi"
    symbols = defaultdict(set)
    for provider in PROVIDERS:
        path = folder / f"libonnxruntime_providers_{provider}.so"
        needed = [line.split()[1] for line in tool_output("objdump", "-p", path).splitlines() if "NEEDED" in line]
        libraries = [name for name in needed if name.startswith(("libcu", "libnv"))]
        for library in libraries:
            symbols[library] |= set()
        for line in tool_output("nm", "-D", "--undefined-only", path).splitlines():
            name, _, version = line.split()[-1].partition("@")
            if version in libraries:
                symbols[version].add(name)
            elif not version and name.startswith(("cu", "createInfer", "createNv", "getInfer", "getPlugin")):
                symbols[libraries[0]].add(name)
    return symbols


def build_stand_ins(folder):
    for library, names in wanted_symbols().items():
        functions = [
            DEFINITIONS.get(name, f"void *{name}(void) {{ return {'new_object()' if 'createInfer' in name else 0}; }}")
            for name in sorted(names)
        ]
        versions = folder / f"{library}.versions"
        versions.write_text(f"{library} {{ global: *; }};")
        link = [f"-Wl,-soname,{library}", f"-Wl,--version-script,{versions}"]
        command = ["gcc", "-xc", "-", "-shared", "-fPIC", "-o", folder / library, *link]
        subprocess.run(command, input="\n".join([SHARED_SOURCE, *functions]), text=True, check=True)


def merged(rows):
    """Join the rows that differ in one type parameter, until none do."""
    while True:
        count = len(rows)
        for key in sorted({key for row in rows for key in row}):
            groups = {}
            for row in rows:
                rest = frozenset((other, names) for other, names in row.items() if other != key)
                joined = groups.setdefault((key in row, rest), dict(row))
                if key in row:
                    joined[key] |= row[key]
            rows = list(groups.values())
        if len(rows) == count:
            return rows


def write_table():
    import onnxruntime
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    found = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CUDAExecutionProvider" and "internal" not in kernel.domain:
            types = {
                key: frozenset(name[len("tensor(") : -1] if name.startswith("tensor(") else name for name in names)
                for key, names in kernel.type_constraints.items()
            }
            found[kernel.domain or "ai.onnx", kernel.op_name, *kernel.version_range].append(types)
    domains = defaultdict(lambda: defaultdict(list))
    for (domain, op_type, since, until), rows in sorted(found.items()):
        for types in sorted(sorted((key, sorted(names)) for key, names in row.items()) for row in merged(rows)):
            row = {"since": since, "until": until if until < 1000 else None, "types": dict(types)}
            domains[domain][op_type].append(row)
    source = f"onnxruntime-gpu {onnxruntime.__version__}, read by tools/{Path(__file__).name}"
    text = json.dumps({"format": 1, "source": source, "kernels": domains})
    # One line to an operator keeps the differences between releases readable.
    TABLE.write_text(re.sub(r' ?("\w+": \[\{"since")', r"\n\1", text) + "\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--over-stand-ins"]:
        write_table()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            build_stand_ins(Path(scratch))
            environment = {**os.environ, "LD_LIBRARY_PATH": scratch, "ORT_DISABLE_TELEMETRY": "1"}
            subprocess.run([sys.executable, __file__, "--over-stand-ins"], env=environment, check=True)
