"""Write schemas/caffe2_recorded_arguments.json: the arguments that operators have in the cases recorded from Caffe2.

caffe2_arguments.json lacks those that hold lists, which its probe cannot find. The editor takes the two together as
the names that are not misspelt.
"""

import base64
import gzip
import json
from collections import defaultdict
from pathlib import Path

from devplace.export import arguments
from devplace.net.binary import parse_binary_net

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    probed = json.loads((ROOT / "schemas" / "caffe2_arguments.json").read_bytes())
    names = defaultdict(set, {"*": {*arguments._WITHOUT_EFFECT, *arguments._SET_EVERYWHERE}})
    names.update(ChannelShuffle={"kernel"}, WeightedSum={"grad_on_w"})  # For IDEEP, and for the gradient.
    for path in sorted((ROOT / "tests" / "export" / "recorded").glob("*.jsonl.gz")):
        for line in gzip.decompress(path.read_bytes()).splitlines():
            for op in parse_binary_net(base64.b64decode(json.loads(line)["net"]), path.name).walk():
                names[op.type].update(set(op.args).difference(probed.get(op.type, ()), names["*"]))
    rows = (f"  {json.dumps(op_type)}: {json.dumps(sorted(found))}" for op_type, found in sorted(names.items()))
    (ROOT / "schemas" / "caffe2_recorded_arguments.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
