"""The models that functions take which serve Caffe2 nets and ONNX models alike. Nothing here imports ONNX."""

from typing import TYPE_CHECKING, TypeAlias, TypeVar

from devplace.files import PathLike
from devplace.net.model import Model

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

AnyModel: TypeAlias = "Model | onnx.ModelProto | ir.Model | PathLike"
ModelT = TypeVar("ModelT", bound="Model | onnx.ModelProto | ir.Model")
WANTED_MODEL = "a devplace.Model, such as devplace.load reads from a Caffe2 net, or an ONNX model or its path"
