"""Random generators: one default for each device, and streams derived from a seed and an identity."""

from __future__ import annotations

import copy
import hashlib
import json
import operator
import os
import threading
from typing import Any, Self

import numpy as np

from devplace.devices.backends import BACKENDS
from devplace.devices.device import Device
from devplace.devices.forks import after_fork
from devplace.errors import UsageError


class Generator:
    """A seed, and a position in the stream that it gives. A backend's own generator is a subclass."""

    def __init__(self, seed: int = 0) -> None:
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> Self:
        """Start again from `seed`."""
        self._seed = _checked(seed)
        self._stream: np.random.Generator | None = None
        self._process = os.getpid()
        return self

    @property
    def initial_seed(self) -> int:
        return self._seed

    def derive(self, *identity: str | int) -> Self:
        """An independent generator that depends on the seed and `identity` alone, never on what has been drawn."""
        parts = [part if isinstance(part, str) else operator.index(part) for part in identity]
        digest = hashlib.sha256(json.dumps([self._seed, *parts]).encode()).digest()
        return copy.copy(self).manual_seed(int.from_bytes(digest[:8], "little"))

    def numpy(self) -> np.random.Generator:
        """The stream. Drawing from it advances this generator."""
        if self._stream is None or self._process != os.getpid():
            with _defaults.lock:
                self._open_stream()
        assert self._stream is not None
        return self._stream

    def _open_stream(self) -> None:
        if self._stream is None:
            self._stream = np.random.Generator(np.random.PCG64(self._seed))
        elif self._process != os.getpid():
            # A thread of the parent may have held the stream's lock at the fork. From NumPy 2.5, even a copy would
            # wait for it, so it is reset as the standard library resets its own.
            self._stream.bit_generator.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self._process = os.getpid()

    @property
    def state(self) -> dict[str, Any]:
        """The seed and the position, as a value that JSON can hold. Assign it to go back there."""
        return {"seed": self._seed, "stream": self.numpy().bit_generator.state}

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        try:
            seed = _checked(state["seed"])
            bits = np.random.PCG64(seed)
            bits.state = state["stream"]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UsageError("this is not a generator's state. Assign a value that `Generator.state` gave.") from error
        self._seed = seed
        self.numpy().bit_generator.state = bits.state

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._seed})"


class _Defaults:
    def __init__(self) -> None:
        self.seed = 0
        self.generators: dict[Device, Generator] = {}
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = threading.RLock()


_defaults = _Defaults()
after_fork(_defaults, _Defaults.renew_lock)


def default_generator(device: Device | str = "cpu") -> Generator:
    """The generator that work on `device` uses when it is given none. Its seed is 0 until one is set."""
    device = Device.parse(device)
    if device not in _defaults.generators:
        # Looking for plugins is slow, and none can take the name of the CPU.
        backend = None if device.kind == "cpu" else BACKENDS.get(device.kind)
        make = backend.generator if backend and backend.generator else Generator
        with _defaults.lock:
            if device not in _defaults.generators:
                _defaults.generators[device] = make(_defaults.seed)
    return _defaults.generators[device]


def manual_seed(seed: int, device: Device | str = "cpu") -> Generator:
    """Seed the default generator of one device, and return it."""
    return default_generator(device).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    """Seed the default generator of every device, those not yet used included."""
    with _defaults.lock:
        _defaults.seed = _checked(seed)
        for generator in _defaults.generators.values():
            generator.manual_seed(seed)


def _checked(seed: object) -> int:
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise UsageError(f"{seed!r} cannot be a seed. Give a whole number from 0 to 2**64 - 1.")
    return int(seed)
