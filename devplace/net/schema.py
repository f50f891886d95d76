"""Caffe2's protobuf messages, in a private pool so that real Caffe2 can be imported beside devplace."""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any
"""An instance of one of these classes. They are made at run time, so their fields have no static types."""

NET_OP, OP_ARG, ARG_FLOATS, ARG_INTS = 2, 5, 5, 6
"""The numbers of the fields on the way to the weights."""

_pool = descriptor_pool.DescriptorPool()
_compiled = descriptor_pb2.FileDescriptorSet.FromString(files("devplace.schemas").joinpath("caffe2.desc").read_bytes())
_pool.AddSerializedFile(_compiled.file[0].SerializeToString())


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"devplace.caffe2.{name}"))


NetDef = _message_class("NetDef")
OperatorDef = _message_class("OperatorDef")
ArgumentDef = _message_class("Argument")
TensorProto = _message_class("TensorProto")
TensorProtos = _message_class("TensorProtos")
CaffeDatum = _message_class("CaffeDatum")
BlobProto = _message_class("BlobProto")
MetaNetDef = _message_class("MetaNetDef")
PlanDef = _message_class("PlanDef")
