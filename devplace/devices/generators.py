"""Random generators: one default for each device, and streams derived from a seed and an identity."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import json
import operator
import os
import threading
import weakref
from typing import Any, Self

import numpy as np

from devplace.devices.device import BACKENDS, Device
from devplace.errors import UsageError


class Generator:
    """A seed, and a position in the stream that it gives. A backend's own generator is a subclass.

    Args:
        seed: A whole number from 0 to 2**64 - 1.

    Raises:
        UsageError: The seed is not such a number.
    """

    def __init__(self, seed: int = 0) -> None:
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> Self:
        """Start again from `seed`.

        Args:
            seed: A whole number from 0 to 2**64 - 1.

        Returns:
            This generator.

        Raises:
            UsageError: The seed is not such a number.
        """
        self._seed = _checked(seed)
        self._stream: np.random.Generator | None = None
        return self

    @property
    def initial_seed(self) -> int:
        """The seed that it last started from."""
        return self._seed

    def derive(self, *identity: str | int) -> Self:
        """An independent generator that depends on the seed and `identity` alone, never on what has been drawn.

        Args:
            *identity: What the new stream is for, such as a rank and a blob's name.

        Returns:
            A new generator of this class.
        """
        parts = [part if isinstance(part, str) else operator.index(part) for part in identity]
        digest = hashlib.sha256(json.dumps([self._seed, *parts]).encode()).digest()
        return copy.copy(self).manual_seed(int.from_bytes(digest[:8], "little"))

    def numpy(self) -> np.random.Generator:
        """The stream of random numbers.

        Returns:
            NumPy's generator. Drawing from it advances this one.
        """
        if self._stream is None or id(self) not in _drawn_from:
            with _defaults.lock:
                if self._stream is None:
                    self._stream = np.random.Generator(np.random.PCG64(self._seed))
                _drawn_from[id(self)] = self
        return self._stream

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
        self.lock = threading.RLock()


_defaults = _Defaults()
_drawn_from: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()
_held_for_fork = contextlib.ExitStack()


def _finish_draws() -> None:
    """A child would wait for ever on a lock that another thread held at the fork, so the fork waits for them."""
    _held_for_fork.enter_context(_defaults.lock)
    for stream in [generator._stream for generator in _drawn_from.values()]:
        if stream is not None:
            _held_for_fork.enter_context(stream.bit_generator.lock)


def _resume_draws() -> None:
    _held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_draws, after_in_parent=_resume_draws, after_in_child=_resume_draws)


def default_generator(device: Device | str = "cpu") -> Generator:
    """The generator that work on `device` uses when it is given none. Its seed is 0 until one is set.

    Args:
        device: A device or its name.

    Returns:
        The same generator at each call for that device.
    """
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
    """Seed the default generator of one device.

    Args:
        seed: A whole number from 0 to 2**64 - 1.
        device: A device or its name.

    Returns:
        That generator.

    Raises:
        UsageError: The seed is not such a number.
    """
    return default_generator(device).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    """Seed the default generator of every device, those not yet used included.

    Args:
        seed: A whole number from 0 to 2**64 - 1.

    Raises:
        UsageError: The seed is not such a number.
    """
    with _defaults.lock:
        _defaults.seed = _checked(seed)
        for generator in _defaults.generators.values():
            generator.manual_seed(seed)


def _checked(seed: object) -> int:
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise UsageError(f"{seed!r} cannot be a seed. Give a whole number from 0 to 2**64 - 1.")
    return int(seed)
