"""Sums by NCCL, through the low-level half of NVIDIA's nccl4py, which takes plain addresses."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from devplace.distributed.transports.transport import Transport
from devplace.distributed.waits import CLOCK
from devplace.errors import TrainingError

_AWAKE_SECONDS = 0.5


def _bindings() -> Any:
    from nccl.bindings import nccl

    return nccl


def nccl_version() -> str:
    code = _bindings().get_version()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


class NcclTransport(Transport):
    name = "nccl"
    summary = "NCCL"
    remedy = (
        "Give each rank a GPU of its own, and set NCCL_DEBUG=INFO to see NCCL's reasons; "
        "NCCL_P2P_DISABLE=1 or NCCL_SOCKET_IFNAME often helps."
    )

    _group: Any = None

    @classmethod
    def obstacle(cls) -> str:
        try:
            nccl_version()
        except ImportError:
            return "nccl4py is not installed (the extra `cuda` has it, on Linux)"
        except RuntimeError:
            return "NCCL's library cannot be loaded (the extra `cuda` has it)"
        return ""

    @classmethod
    def invitation(cls) -> str:
        return bytes(_bindings().get_unique_id()).hex()

    def connect(self, invitation: str) -> None:
        with self._calling() as nccl:
            identity = bytearray.fromhex(invitation)
            self._group = nccl.comm_init_rank(self.communicator.size, identity, self.communicator.rank)

    def begin(self, address: int, count: int) -> None:
        self.gpu.order(self._computing, self._stream, self._event)
        with self._calling() as nccl:
            nccl.all_reduce(address, address, count, nccl.DataType.Float32, nccl.RedOp.Sum, self._group, self._stream)

    def wait(self) -> None:
        # A failed network leaves the kernel spinning, so a blocking wait would never learn of it.
        start = time.monotonic()
        with self._calling() as nccl, CLOCK.running():
            while True:
                is_done = self.gpu.is_idle(self._stream)
                nccl.check_status(nccl.comm_get_async_error(self._group))
                if is_done:
                    return
                time.sleep(0 if time.monotonic() - start < _AWAKE_SECONDS else 0.001)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            # An orderly end would wait for the other ranks, which may have failed.
            with self._calling() as nccl:
                nccl.comm_abort(group)
        super().close()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Any]:
        nccl = _bindings()
        self.gpu.select()
        try:
            yield nccl
        except nccl.NCCLError as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise TrainingError(f"NCCL failed on cuda:{self.gpu.index} with {reason}. {self.remedy}") from error
