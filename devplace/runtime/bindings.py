"""A session's inputs and outputs, tied to memory that the caller owns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from devplace.devices import CPU, Device
from devplace.errors import DataError, suggestion
from devplace.runtime.device_tensors import DeviceTensor, Tensor, memory_of
from devplace.runtime.engine import ort
from devplace.tensors import TensorSpec

if TYPE_CHECKING:
    from devplace.runtime.sessions import Session


class Binding:
    """Each `run` reads what the bound inputs hold at that moment, and writes straight into the bound outputs.

    Arrays must be contiguous, as slices of a flat array are. An output bound to a Device is allocated there anew by
    each run, and returned. ONNX Runtime does not order reads and writes of memory that is bound twice.
    A binding serves one thread at a time.
    """

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._ort = session.ort_session.io_binding()
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor | Device] = {}
        self._allocated: dict[str, Device] = {}
        self._copied_inputs: dict[str, Any] = {}
        self._echoed = [name for name in session.outputs if name in session.inputs]

    def bind(
        self, inputs: Mapping[str, Tensor] | None = None, outputs: Mapping[str, Tensor | Device] | None = None
    ) -> "Binding":
        """Bind these, or bind them anew. The others stay as they are. Outputs that are not bound are not fetched."""
        session = self._session
        try:
            with session.guard:
                for name, tensor in (inputs or {}).items():
                    self._bind_input(name, tensor)
                for name, target in (outputs or {}).items():
                    self._bind_output(name, target)
        except DataError:
            raise
        except Exception as error:
            raise session.failure(error) from error
        return self

    def run(self) -> dict[str, Tensor]:
        """Run the session. Gives the outputs that are bound to a Device: as arrays where that is the CPU."""
        session = self._session
        try:
            with session.guard:
                for name, value in self._copied_inputs.items():
                    self._ort.bind_ortvalue_input(name, value)
                # Or ONNX Runtime would write over what the last run returned.
                for name, device in self._allocated.items():
                    self._ort.bind_output(name, *memory_of(device))
                session.ort_session.run_with_iobinding(self._ort)
                return self._collect() if self._allocated or self._echoed else {}
        except DataError:
            raise
        except Exception as error:
            raise session.failure(error) from error

    def clear(self) -> None:
        """Let go of all bound memory."""
        with self._session.guard:
            self._ort.clear_binding_inputs()
            self._ort.clear_binding_outputs()
            for bound in (self._inputs, self._outputs, self._allocated, self._copied_inputs):
                bound.clear()

    def _bind_input(self, name: str, tensor: Tensor) -> None:
        value = self._value(name, tensor, self._session.inputs, "input")
        self._inputs[name] = tensor
        if self._session.device == CPU:
            self._ort.bind_ortvalue_input(name, value)
        else:
            # An input that a node on the other side reads is copied when it is bound, not when it is read.
            self._copied_inputs[name] = value

    def _bind_output(self, name: str, target: Tensor | Device) -> None:
        if isinstance(target, Device):
            self._ort.bind_output(name, *memory_of(target))
            self._allocated[name] = target
        else:
            if isinstance(target, np.ndarray) and not target.flags.writeable:
                raise DataError(f"the buffer for the output {name!r} is read-only. Give one that can be written.")
            self._ort.bind_ortvalue_output(name, self._value(name, target, self._session.outputs, "output"))
            self._allocated.pop(name, None)
        self._outputs[name] = target

    def _value(self, name: str, tensor: Tensor, specs: Mapping[str, TensorSpec], role: str) -> Any:
        if name not in specs:
            raise DataError(f"the model has no {role} {name!r}.{suggestion(name, specs) or f' It has {list(specs)}.'}")
        if tensor.dtype != specs[name].dtype:
            raise DataError(f"the {role} {name!r} is {specs[name]}, not {tensor.dtype}. Give a buffer of its type.")
        if isinstance(tensor, DeviceTensor):
            if tensor.device not in (CPU, self._session.device):
                raise DataError(
                    f"the {role} {name!r} is on {tensor.device}, but the model runs on {self._session.device}. "
                    "Copy it with DeviceTensor.from_array."
                )
            return tensor.ort_value
        if not (tensor.flags.c_contiguous and tensor.flags.aligned):
            # ONNX Runtime would bind a copy, and say nothing.
            raise DataError(f"the buffer for the {role} {name!r} is not contiguous. Give one in C order.")
        return ort.OrtValue.ortvalue_from_numpy(tensor)

    def _collect(self) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for (name, target), value in zip(self._outputs.items(), self._ort.get_outputs(), strict=True):
            if name in self._echoed:
                # ONNX Runtime hands such an input back as it is, and writes nothing.
                echo = np.array(self._inputs[name])
                if isinstance(target, Device):
                    results[name] = echo if target == CPU else DeviceTensor.from_array(echo, target)
                elif (target.dtype, target.shape) != (echo.dtype, echo.shape):
                    raise DataError(f"the output {name!r} is {TensorSpec.of(echo)}. Give a buffer of that shape.")
                elif isinstance(target, DeviceTensor):
                    target.copy_from(echo)
                else:
                    target[...] = echo
            elif isinstance(target, Device):
                results[name] = value.numpy() if target == CPU else DeviceTensor(value, target)
        return results
