"""Write schemas/caffe2_arguments.json: for each operator type, the arguments that Caffe2 reads.

Caffe2's documentation leaves many out, so they are also measured. Reading a single argument that holds a net raises an
error with its name. So each recorded operator is built with every known name holding a net, until none is named.
"""

import base64
import contextlib
import gzip
import io
import json
import re
from pathlib import Path

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from record_cases import RECORDED, load_caffe2

TABLE = Path(__file__).resolve().parents[2] / "schemas" / "caffe2_arguments.json"
HEADERS = Path(core.__file__).parents[2] / "torch" / "include" / "caffe2"
# The documentation has these, and the code reads other names.
MISDOCUMENTED = {"GroupNorm": "num_groups", "RMSNorm": "epsilon", "ConvTranspose": "no_bias"}
MISDOCUMENTED.update(
    (f"Reduce{end}{how}", "num_reduce_dims") for end in ("Front", "Back") for how in ("Sum", "Mean", "Max")
)


def documented(op_type):
    arguments = getattr(workspace.C.OpSchema.get(op_type), "args", [])
    return {word for argument in arguments for word in argument.name.split()[:1]} - {MISDOCUMENTED.get(op_type)}


def names_in_headers():
    pattern = re.compile(r'(?:Argument\w*(?:<[^(]*>)?\(|OP_SINGLE_ARG\([^,]*,)\s*"(\w+)"')
    return {name for path in HEADERS.rglob("*.h") for name in pattern.findall(path.read_text(errors="replace"))}


def recorded_operators():
    for path in sorted(RECORDED.glob("*.jsonl.gz")):
        for line in gzip.decompress(path.read_bytes()).splitlines():
            yield from caffe2_pb2.NetDef.FromString(base64.b64decode(json.loads(line)["net"])).op


def measured(op, candidates):
    found = set()
    for blob in op.input:
        workspace.CreateBlob(blob)
    while True:
        net = caffe2_pb2.NetDef(name="probe", op=[op])
        for name in sorted(candidates - found - {argument.name for argument in op.arg}):
            net.op[0].arg.add(name=name).n.name = "poison"
        try:
            workspace.C.create_net(net.SerializeToString(), True)
            return found
        except RuntimeError as error:
            named = re.search(r"Argument (\w+) does not have the right field", str(error))
            if named is None or named[1] in found:
                return found
            found.add(named[1])


def main():
    load_caffe2()
    op_types = [name for name in sorted(core._GetRegisteredOperators()) if "_ENGINE_" not in name]
    forward = [name for name in op_types if "Gradient" not in name or name in ("StopGradient", "NegateGradient")]
    table = {name: documented(name) for name in forward}
    candidates = names_in_headers().union(*table.values())
    with contextlib.redirect_stdout(io.StringIO()):
        for op in recorded_operators():
            table[op.type] = table.get(op.type, set()) | measured(op, candidates)
    rows = (f"  {json.dumps(op_type)}: {json.dumps(sorted(names))}" for op_type, names in table.items())
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
