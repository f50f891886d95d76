"""The only importer of ONNX Runtime: a model loaded on a device, and tensors in that device's memory."""

from devplace.runtime.ort.binding import Binding
from devplace.runtime.ort.program import Program, SessionSettings, warn_of_surprises
from devplace.runtime.ort.tensors import DeviceTensor, Tensor, as_tensor

__all__ = ["Binding", "DeviceTensor", "Program", "SessionSettings", "Tensor", "as_tensor", "warn_of_surprises"]
