import json
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from devplace.errors import NetError
from devplace.net.dtypes import data_type_of, dtype_of
from tests.support.formats import NET_FIXTURES
from tools.compile_schema import SCHEMAS, compile_schema

CAFFE2 = json.loads((NET_FIXTURES / "schema.json").read_text())
OURS = FileDescriptorSet.FromString((SCHEMAS / "caffe2.desc").read_bytes())


def entries(messages, enums):
    for enum in enums:
        yield enum.name, {value.name: value.number for value in enum.value}
    for message in messages:
        yield message.name, {f.name: [f.number, f.type, f.label, f.options.packed] for f in message.field}
        yield from entries(message.nested_type, message.enum_type)


def test_the_descriptor_set_is_compiled_from_the_proto(tmp_path):
    compile_schema(tmp_path / "fresh.desc")
    assert FileDescriptorSet.FromString((tmp_path / "fresh.desc").read_bytes()) == OURS


def test_every_field_and_enum_value_is_caffe2s():
    ours = dict(entries(OURS.file[0].message_type, OURS.file[0].enum_type))
    assert ours["DeviceOption"].pop("hip_gpu_id")[0] == 7
    assert ours.pop("MetaNetDef").items() < CAFFE2["MetaNetDef"].items()
    assert ours == {name: CAFFE2[name] for name in ours}


@pytest.mark.parametrize(
    "name", sorted(set(CAFFE2["DataType"]) - {"UNDEFINED", "ZERO_COLLISION_HASH", "REBATCHING_BUFFER"})
)
def test_element_types(name):
    expected = np.dtype({"FLOAT": "float32", "BYTE": "uint8", "STRING": "object"}.get(name, name.lower()))
    assert dtype_of(CAFFE2["DataType"][name]) == dtype_of(name.lower()) == expected
    assert data_type_of(expected) == CAFFE2["DataType"]["UINT8" if name == "BYTE" else name]


@pytest.mark.parametrize("wrong", [0, 11, "complex", [1], 1.0])
def test_unknown_element_types(wrong):
    with pytest.raises(NetError, match="not a Caffe2 element type"):
        dtype_of(wrong)


def test_reading_files_imports_nothing_heavy():
    code = "import sys, devplace.net, devplace.data; print({'onnx', 'onnxruntime', 'PIL', 'lmdb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
