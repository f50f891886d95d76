"""Decoding images on several cores.

Threads suffice for a few, but about a sixth of the work holds Python's lock. So where more of them cannot keep up,
each hands its images to a process. Whatever that cannot do quietly the thread does itself, with the usual messages.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from devplace.data.augmentation import Draw
from devplace.data.decoding import ImageDecoder
from devplace.data.images import ImageTransform
from devplace.tensors import Array

MOST_PLAIN_THREADS = 2
PROCESSES_AFTER_IMAGES = 512
"""Of those that were decoded with no rest. So many take about as long as a process takes to start."""

_REST = 0.25
_DONE, _DECLINED = b"+", b"-"
_thread = threading.local()


class DecodingPool:
    """It can be used again after it was closed."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._threads: ThreadPoolExecutor | None = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._images, self._rested_at = 0, 0.0

    def run(self, work: Callable[[int], None], pieces: Iterable[int], images: int) -> None:
        """Do all pieces of work on so many images. If several fail, the first one's error is raised."""
        needs_process = self.workers > MOST_PLAIN_THREADS and self._images >= PROCESSES_AFTER_IMAGES
        start = time.monotonic()
        self._images += images * (start <= self._rested_at)

        def on_thread(piece: int) -> None:
            if needs_process and not hasattr(_thread, "process"):
                _thread.process = self._start_process()
            work(piece)

        self._threads = self._threads or ThreadPoolExecutor(self.workers, "decode")
        list((self._threads.map if self.workers > 1 else map)(on_thread, pieces))
        end = time.monotonic()
        self._rested_at = end + _REST * (end - start)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(OSError), process:
                process.kill()
        self._threads, self._processes, self._images = None, [], 0

    def _start_process(self) -> subprocess.Popen[bytes] | None:
        # Forking is unsafe beside MPI and CUDA, and multiprocessing would run the user's script again.
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        try:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, env=variables)
        except OSError:
            return None
        self._processes.append(process)
        return process


def written_by_process(
    content: bytes, background: int | None, transform: ImageTransform, out: Array, draw: Draw | None
) -> bool:
    """Whether this thread has a process, and that put the encoded image into a sample's place."""
    if (process := getattr(_thread, "process", None)) is None:
        return False
    with contextlib.suppress(OSError):
        process.stdin.write(pickle.dumps((content, background, transform, out.dtype.char, draw)))
        process.stdin.flush()
        if (answer := process.stdout.read(1)) == _DECLINED:
            return False
        if answer == _DONE and process.stdout.readinto(out) == out.nbytes:
            return True
    # A signal that asks the job to stop also reaches these processes.
    _thread.process = None
    return False


def serve() -> None:
    """The life of a process, which ends with its input."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    decoder_for = functools.cache(ImageDecoder)
    while requests.peek(1):  # type: ignore[union-attr]
        content, background, transform, dtype, draw = pickle.load(requests)
        out = np.empty(transform.sample_shape, dtype)
        try:
            with warnings.catch_warnings(action="error"):
                transform.write(decoder_for(background).decode(content, "an image"), out, draw)
        except Exception:
            answers.write(_DECLINED)
        else:
            answers.write(_DONE + out.tobytes())
        answers.flush()
