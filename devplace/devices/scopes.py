"""The device for whatever is built inside a `with` block. Each thread and each asyncio task has its own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace

from devplace.devices.device import CPU, Device

_CURRENT: ContextVar[Device | None] = ContextVar("devplace.device", default=None)


def current_device() -> Device | None:
    """The device of the innermost scope.

    Returns:
        That device, or None outside every scope.
    """
    return _CURRENT.get()


def chosen_device(device: str | Device | None) -> Device | None:
    """What a `device` argument means. Only None stands for the scope's: 0 is a mistake, and must not give the CPU."""
    return current_device() if device is None else Device.parse(device)


@contextmanager
def device_scope(device: str | Device) -> Iterator[Device]:
    """Make a device the current one inside a `with` block.

    Args:
        device: A device or its name. If it names no node, it stays on the node of the scope around it.

    Yields:
        The device.

    Raises:
        DeviceError: The text names no device.
    """
    chosen = Device.parse(device)
    if (outer := current_device()) and not chosen.node:
        chosen = replace(chosen, node=outer.node)
    token = _CURRENT.set(chosen)
    try:
        yield chosen
    finally:
        _CURRENT.reset(token)


def cpu_scope() -> AbstractContextManager[Device]:
    """Short for `device_scope("cpu")`.

    Returns:
        A context manager that yields the CPU.
    """
    return device_scope(CPU)
