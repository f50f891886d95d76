"""Summing gradients that lie in the memory of GPUs: by NCCL, by a CUDA-aware MPI, or through the host."""

from devplace.distributed.transports.choice import TRANSPORTS, candidates, open_transport, plan_transport
from devplace.distributed.transports.transport import Transport

__all__ = ["TRANSPORTS", "Transport", "candidates", "open_transport", "plan_transport"]
