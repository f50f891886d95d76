"""Convert an image classifier with Caffe2's own exporter: caffe2_exporter.py FOLDER INPUT_BLOB OUT.onnx"""

import sys
from pathlib import Path

import onnx
from caffe2.proto import caffe2_pb2
from caffe2.python.onnx import frontend
from google.protobuf import text_format


def read_net(path):
    if path.suffix == ".pbtxt":
        return text_format.Parse(path.read_text(), caffe2_pb2.NetDef())
    return caffe2_pb2.NetDef.FromString(path.read_bytes())


folder, blob, out = sys.argv[1:]
predict, init = (read_net(min(Path(folder).glob(f"{name}_net.*"))) for name in ("predict", "init"))
predict.name = predict.name or "net"
value_info = {blob: (onnx.TensorProto.FLOAT, (1, 3, 224, 224))}
Path(out).write_bytes(frontend.caffe2_net_to_onnx_model(predict, init, value_info).SerializeToString())
