"""Copies between devices, which give one value a second name."""

from devplace.net.ops import Net, Op
from devplace.net.versions import Dataflow

COPY_OPS = frozenset(
    "CopyCPUToGPU CopyGPUToCPU CopyCPUToIDEEP CopyIDEEPToCPU CopyFromCPUInput EnsureCPUOutput CopyCPUToMKL "
    "CopyMKLToCPU".split()
)
"""The types of the operators that move one blob between devices and change nothing else."""


def is_device_copy(op: Op) -> bool:
    return op.type in COPY_OPS and len(op.inputs) == len(op.outputs) == 1


def originals(init: Net) -> dict[str, str]:
    """For each blob that the init net leaves as another's copy on a second device, that other blob."""
    flow = Dataflow(init.ops)
    found: dict[str, str] = {}
    for op, reads, writes in zip(init.ops, flow.reads, flow.writes, strict=True):
        if is_device_copy(op) and all(version == flow.final(version.blob) for version in reads + writes):
            found[op.outputs[0]] = found.get(op.inputs[0], op.inputs[0])
    return found
