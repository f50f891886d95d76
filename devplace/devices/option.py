"""Caffe2's DeviceOption message, as a plain value."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DeviceOption:
    """None marks a field that the file leaves out. Old files' `cuda_gpu_id` is `device_id`."""

    device_type: int | None = None
    device_id: int | None = None
    random_seed: int | None = None
    node_name: str | None = None
    numa_node_id: int | None = None
    hip_gpu_id: int | None = None
    extra_info: tuple[str, ...] = ()
    other_fields: bytes = b""
