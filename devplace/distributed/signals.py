"""Turning SIGTERM and Ctrl-C into a request that the training loop answers by saving."""

import signal
import threading
from types import FrameType
from typing import Any

from devplace.distributed.environment import find_launcher


class StopSignals:
    """Inside the block, SIGTERM and SIGINT only set `received`. Pass that on to `Strategy.step`.

    In a job of one process a second Ctrl-C interrupts at once. A launcher may deliver one signal twice, so ranks
    leave that to it.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT and find_launcher() is None:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
