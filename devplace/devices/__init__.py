"""Devices, their scopes, backends, random generators and streams."""

from devplace.devices.backends import BACKENDS, Backend, backend_of
from devplace.devices.device import CPU, Device, tensorflow_name
from devplace.devices.fallback import DEFAULT_FALLBACK, FallbackList
from devplace.devices.kernels import KernelTable
from devplace.devices.option import DeviceOption
from devplace.devices.scopes import cpu_scope, current_device, device_scope

__all__ = [
    "BACKENDS",
    "CPU",
    "DEFAULT_FALLBACK",
    "Backend",
    "Device",
    "DeviceOption",
    "FallbackList",
    "KernelTable",
    "backend_of",
    "cpu_scope",
    "current_device",
    "device_scope",
    "tensorflow_name",
]
