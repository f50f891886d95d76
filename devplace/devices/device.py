"""One value for a device, and its spellings: `cuda:1`, Caffe2's DeviceOption and TensorFlow's `/gpu:1`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from devplace.devices.option import DeviceOption
from devplace.errors import DeviceError, UsageError, suggestion
from devplace.registry import Registry

if TYPE_CHECKING:
    from devplace.devices.backends import Backend

BACKENDS: Registry[Backend] = Registry("backend", "devplace.backends")
"""The kinds of device that models can run on, by name."""

# By Caffe2's number for each.
_CAFFE2_KINDS = ("cpu", "cuda", "mkldnn", "opengl", "opencl", "ideep", "hip", "fpga", "ort", "xla", "mlc")
_CAFFE2_NUMBERS = {kind: number for number, kind in enumerate(_CAFFE2_KINDS)}
_UNNAMED_TYPE = re.compile(r"type(-?[0-9]{1,10})")
_NUMBERED_KINDS = ("cuda", "hip")
_SINGLE_KINDS = ("cpu", "ideep", "mkldnn")

_NAME = re.compile(r"(?P<kind>[A-Za-z][\w.-]*)(?::(?P<index>[0-9]{1,9}))?(?:@(?P<node>.+))?")
_TENSORFLOW_NAME = re.compile(
    r"(?P<node>(?:/(?:job|replica|task):[^/]+)*)/(?:device:)?(?P<kind>cpu|gpu):(?P<index>[0-9]{1,9}|\*)", re.IGNORECASE
)


class DeviceNameError(DeviceError, UsageError):
    """A text names no device."""


@dataclass(frozen=True, slots=True)
class Device:
    """Where operators run and blobs live. `node` names the machine in a distributed net, and is normally empty."""

    kind: str
    index: int = 0
    node: str = ""

    @classmethod
    def parse(cls, device: str | Device) -> Device:
        """Read `cpu`, `cuda:1`, `hip:0@worker3`, a plugin backend's name, or one of TensorFlow's strings.

        Args:
            device: The text, or a Device, which is returned as it is.

        Returns:
            The device. It need not exist on this machine.

        Raises:
            DeviceError: The text names no device. It is also a UsageError.
        """
        if isinstance(device, Device):
            return device
        text = device.strip() if isinstance(device, str) else ""
        match = _NAME.fullmatch(text) or _TENSORFLOW_NAME.fullmatch(text)
        if match is None:
            raise DeviceNameError(f"cannot read the device {device!r}. Write one such as cpu, cuda:0, hip:1 or ideep.")
        kind, index = _known_kind(match["kind"]), int((match["index"] or "0").replace("*", "0"))
        if index and kind in _SINGLE_KINDS:
            raise DeviceNameError(f"there is no device {text!r}: a machine has one {kind} device. Write {kind}.")
        return cls(kind, index, match["node"] or "")

    @classmethod
    def from_option(cls, option: DeviceOption | None) -> Device:
        """The device that Caffe2 would use.

        Args:
            option: An operator's or a net's option. None means the CPU.

        Returns:
            The device.
        """
        if option is None:
            return CPU
        number = option.device_type or 0
        kind = _CAFFE2_KINDS[number] if 0 <= number < len(_CAFFE2_KINDS) else f"type{number}"
        index = option.hip_gpu_id if kind == "hip" and option.hip_gpu_id is not None else option.device_id
        return cls(kind, 0 if kind in _SINGLE_KINDS else index or 0, option.node_name or "")

    def to_option(self, *, legacy: bool = False) -> DeviceOption:
        """Caffe2's form of this device.

        Args:
            legacy: Use the form of releases before October 2018, where HIP had its own index field.

        Returns:
            The option.

        Raises:
            DeviceError: Caffe2 does not know this kind of device.
        """
        unnamed = _UNNAMED_TYPE.fullmatch(self.kind)
        number = int(unnamed[1]) if unnamed else _CAFFE2_NUMBERS.get(self.kind)
        if number is None:
            raise DeviceError(
                f"Caffe2 has no device option for {self.kind}, so a Caffe2 net cannot name it. "
                f"Use `devplace convert --device {self}` or `devplace run --device {self}`, which place ONNX nodes."
            )
        index = self.index if self.index or self.kind in _NUMBERED_KINDS else None
        if legacy and self.kind == "hip":
            return DeviceOption(number, hip_gpu_id=index, node_name=self.node or None)
        return DeviceOption(number, index, node_name=self.node or None)

    @classmethod
    def from_tensorflow(cls, name: str) -> Device | None:
        """Read one of TensorFlow's device strings.

        Args:
            name: Such as `/gpu:1` or `/job:worker/device:GPU:1`.

        Returns:
            The device, or None for the empty string.

        Raises:
            DeviceError: It is not such a string.
        """
        if name and not _TENSORFLOW_NAME.fullmatch(name):
            raise DeviceNameError(f"{name!r} is not a TensorFlow device. Write one such as /cpu:* or /gpu:1.")
        return cls.parse(name) if name else None

    def __str__(self) -> str:
        index = f":{self.index}" if self.index or self.kind in _NUMBERED_KINDS else ""
        return f"{self.kind}{index}@{self.node}" if self.node else f"{self.kind}{index}"


CPU = Device("cpu")


def tensorflow_name(device: Device | DeviceOption | None) -> str:
    """Spell a device as TensorFlow does, which is what TensorBoard groups by.

    Args:
        device: A device, a Caffe2 option, or None.

    Returns:
        Such as `/cpu:*` or `/gpu:1`; the empty string where no device is set.

    Raises:
        DeviceError: It is neither a CPU nor a GPU.
    """
    if device is None or (isinstance(device, DeviceOption) and device.device_type is None):
        return ""
    if isinstance(device, DeviceOption):
        device = Device.from_option(device)
    if device.kind not in (*_SINGLE_KINDS, *_NUMBERED_KINDS):
        raise DeviceError(f"TensorFlow has no name for the device {device}. Only CPUs and GPUs have one.")
    job = device.node if device.node.startswith("/job:") else ""
    return f"{job}/gpu:{device.index}" if device.kind in _NUMBERED_KINDS else f"{job}/cpu:*"


def _known_kind(written: str) -> str:
    kind = "cuda" if written.lower() == "gpu" else written.lower()
    if kind in _CAFFE2_NUMBERS or _UNNAMED_TYPE.fullmatch(kind):
        return kind
    for name in (written, kind):
        if name in BACKENDS:
            return name
    known = sorted({*BACKENDS, "hip", "ideep"})
    hint = suggestion(kind, known) or f" Choose one of: {', '.join(known)}; or install its backend plugin."
    raise DeviceNameError(f"there is no kind of device named {written!r}.{hint}")
