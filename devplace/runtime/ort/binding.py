"""A program's inputs and outputs, tied to memory that the caller owns."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from devplace.devices import CPU, Device
from devplace.errors import DataError, suggestion
from devplace.runtime.ort import providers
from devplace.runtime.ort.engine import ort
from devplace.runtime.ort.plan import ModelPlan
from devplace.runtime.ort.tensors import DeviceTensor, Tensor, memory_of
from devplace.tensors import TensorSpec


class Binding:
    """Each `run` reads what the bound inputs hold at that moment, and writes straight into the bound outputs.

    Bound arrays must be contiguous, as slices of a flat array are. ONNX Runtime does not order the reads and writes of
    memory that is bound twice. A binding serves one thread at a time.
    """

    def __init__(self, session: Any, plan: ModelPlan, device: Device, on_device: Collection[str]) -> None:
        """`on_device` names the inputs that the session reads in the memory of the device."""
        self._session, self._plan, self._device, self._on_device = session, plan, device, on_device
        self._guard = providers.guard(device)
        self._ort = session.io_binding()
        self._inputs: dict[str, Tensor] = {}
        self._copied_inputs: dict[str, Any] = {}
        self._positions = {name: position for position, name in enumerate(plan.outputs)}
        self._outputs: dict[str, Tensor] = {}
        self._allocated = dict.fromkeys(plan.outputs, CPU)
        self._echoed = [name for name in plan.outputs if name in plan.inputs]
        for name in plan.outputs:
            self._ort.bind_output(name)  # The first binding of each fixes its position among the results.

    def bind(
        self, inputs: Mapping[str, Tensor] | None = None, outputs: Mapping[str, Tensor | Device] | None = None
    ) -> "Binding":
        """Bind these, or bind them anew. An output that is bound to a Device is allocated there by each run."""
        try:
            with self._guard:
                for name, tensor in (inputs or {}).items():
                    self._bind_input(name, tensor)
                for name, target in (outputs or {}).items():
                    self._bind_output(name, target)
        except DataError:
            raise
        except Exception as error:
            raise self._plan.failure(error, self._device) from error
        return self

    def run(
        self, inputs: Mapping[str, Tensor] | None = None, *, waits: bool = True, trims: bool = False
    ) -> dict[str, Any]:
        """Run with these further inputs, of any shape and layout, and give the outputs that have no buffer.

        They are new arrays, or new DeviceTensors where they were bound to an accelerator. Without `waits`, a GPU may
        still be at work. With `trims`, the arena then gives back the memory that is not in use.
        """
        try:
            with self._guard:
                if inputs:
                    self._feed(inputs)
                for name, value in self._copied_inputs.items():
                    self._ort.bind_ortvalue_input(name, value)
                # Or ONNX Runtime would write over what the last run returned.
                for name, device in self._allocated.items():
                    self._ort.bind_output(name, *memory_of(device))
                options = None if waits and not trims else _run_options(waits, self._device if trims else None)
                self._session.run_with_iobinding(self._ort, options)
                return self._collect() if self._allocated or self._echoed else {}
        except DataError:
            raise
        except Exception as error:
            raise self._plan.failure(error, self._device) from error

    def release(self, inputs: Collection[str]) -> None:
        """Let go of these inputs, and of the outputs that the last run allocated."""
        kept = {name: tensor for name, tensor in self._inputs.items() if name not in inputs}
        with self._guard:
            for name, device in self._allocated.items():
                self._ort.bind_output(name, *memory_of(device))
            if len(kept) < len(self._inputs):
                self._ort.clear_binding_inputs()
                self._inputs, self._copied_inputs = {}, {}
                self.bind(kept)

    def _feed(self, inputs: Mapping[str, Tensor]) -> None:
        for name, tensor in inputs.items():
            spec = self._plan.inputs.get(name)
            if isinstance(tensor, np.ndarray) and spec and spec.dtype == tensor.dtype and tensor.flags.aligned:
                self._ort.bind_cpu_input(name, tensor)
                self._inputs[name] = tensor
                self._copied_inputs.pop(name, None)
            else:
                self._bind_input(name, tensor if isinstance(tensor, DeviceTensor) else np.array(tensor, order="C"))

    def _bind_input(self, name: str, tensor: Tensor) -> None:
        value = self._value(name, tensor, self._plan.inputs, "input")
        self._inputs[name] = tensor
        if self._device == CPU or (name in self._on_device and value.device_name() != "cpu"):
            self._ort.bind_ortvalue_input(name, value)
            self._copied_inputs.pop(name, None)
        else:
            # An input that a node on the other side reads is copied when it is bound, not when it is read.
            self._copied_inputs[name] = value

    def _bind_output(self, name: str, target: Tensor | Device) -> None:
        if isinstance(target, Device):
            _spec(name, self._plan.outputs, "output")
            self._allocated[name] = target
            return
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise DataError(f"the buffer for the output {name!r} is read-only. Give one that can be written.")
        self._ort.bind_ortvalue_output(name, self._value(name, target, self._plan.outputs, "output"))
        self._allocated.pop(name, None)
        self._outputs[name] = target

    def _value(self, name: str, tensor: Tensor, specs: Mapping[str, TensorSpec], role: str) -> Any:
        if tensor.dtype != (spec := _spec(name, specs, role)).dtype:
            raise DataError(f"the {role} {name!r} is {spec}, not {tensor.dtype}. Give a buffer of its type.")
        if isinstance(tensor, DeviceTensor):
            if tensor.device not in (CPU, self._device):
                raise DataError(
                    f"the {role} {name!r} is on {tensor.device}, but the model runs on {self._device}. "
                    "Copy it with DeviceTensor.from_array."
                )
            return tensor.ort_value
        if not (tensor.flags.c_contiguous and tensor.flags.aligned):
            # ONNX Runtime would bind a copy, and say nothing.
            raise DataError(f"the buffer for the {role} {name!r} is not contiguous. Give one in C order.")
        return ort.OrtValue.ortvalue_from_numpy(tensor)

    def _collect(self) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        made = self._ort.get_outputs_as_ortvaluevector()
        for name, device in self._allocated.items():
            value = made[self._positions[name]]
            if name not in self._echoed:
                results[name] = value.numpy() if device == CPU else DeviceTensor(ort.OrtValue(value), device)
        for name in self._echoed:
            # ONNX Runtime hands such an input back as it is, and writes nothing.
            echo = np.array(self._inputs[name])
            if name in self._allocated:
                device = self._allocated[name]
                results[name] = echo if device == CPU else DeviceTensor.from_array(echo, device)
            elif (target := self._outputs[name]).shape != echo.shape:
                raise DataError(f"the output {name!r} is {TensorSpec.of(echo)}. Give a buffer of that shape.")
            elif isinstance(target, DeviceTensor):
                target.copy_from(echo)
            else:
                target[...] = echo
        return results


@functools.cache
def _run_options(waits: bool, trimmed: Device | None) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    if trimmed is not None:
        arena = "cpu:0" if trimmed == CPU else f"gpu:{trimmed.index}"
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
    return options


def _spec(name: str, specs: Mapping[str, TensorSpec], role: str) -> TensorSpec:
    if name not in specs:
        raise DataError(f"the model has no {role} {name!r}.{suggestion(name, specs) or f' It has {list(specs)}.'}")
    return specs[name]
