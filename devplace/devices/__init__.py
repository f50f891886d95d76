"""Devices, their scopes, backends, random generators and streams."""

from devplace.devices.backends import Backend, backend_of
from devplace.devices.device import BACKENDS, CPU, Device, tensorflow_name
from devplace.devices.fallback import DEFAULT_FALLBACK, FallbackList
from devplace.devices.generators import Generator, default_generator, manual_seed, manual_seed_all
from devplace.devices.kernels import KernelTable
from devplace.devices.option import DeviceOption
from devplace.devices.scopes import cpu_scope, current_device, device_scope
from devplace.devices.streams import Event, Stream, current_stream, stream

__all__ = [
    "BACKENDS",
    "CPU",
    "DEFAULT_FALLBACK",
    "Backend",
    "Device",
    "DeviceOption",
    "Event",
    "FallbackList",
    "Generator",
    "KernelTable",
    "Stream",
    "backend_of",
    "cpu_scope",
    "current_device",
    "current_stream",
    "default_generator",
    "device_scope",
    "manual_seed",
    "manual_seed_all",
    "stream",
    "tensorflow_name",
]
