"""What devplace needs to know to run on a kind of device. Vendors add theirs as `devplace.backends` plugins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.resources import files
from typing import TYPE_CHECKING

from devplace.devices.device import BACKENDS, Device
from devplace.devices.kernels import KernelTable
from devplace.errors import DeviceError, PluginError

if TYPE_CHECKING:
    from devplace.devices.generators import Generator


@dataclass(frozen=True)
class Backend:
    """A kind of device, as ONNX Runtime drives it."""

    name: str
    """What users write for the device, before any `:index`."""
    provider: str
    """ONNX Runtime's name for the execution provider."""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    kernels: KernelTable | None = None
    """Nodes outside the table are planned for the CPU. With no table the provider takes what it can."""
    index_option: str | None = None
    """The provider option that picks one of several devices."""
    library: Callable[[], str] | None = None
    """For a provider that is not built into ONNX Runtime: gives the path of its library, or raises ImportError."""
    generator: "Callable[[int], Generator] | None" = None
    """Makes the device's random generator from a seed, where the shared kind will not do."""
    remedy: str = ""
    """What to install when the backend is not usable."""

    def options_for(self, device: Device) -> dict[str, str]:
        """The provider options that select `device`.

        Args:
            device: One of this backend's devices.

        Returns:
            Options for ONNX Runtime's provider.
        """
        return {**self.provider_options, **({self.index_option: str(device.index)} if self.index_option else {})}


def backend_of(device: str | Device) -> Backend:
    """The backend that runs `device`. It need not be usable on this machine.

    Args:
        device: A device or its name.

    Returns:
        Its backend.

    Raises:
        DeviceError: No backend is installed for that kind of device.
        PluginError: The plugin for it is faulty.
    """
    kind = Device.parse(device).kind
    backend = BACKENDS.get(kind)
    if backend is None:
        raise DeviceError(
            f"no backend gives ONNX Runtime a provider for {kind}. Install a backend plugin for it, "
            f"or choose one of: {', '.join(BACKENDS)}."
        )
    if not isinstance(backend, Backend) or backend.name != kind:
        raise PluginError(f"the backend plugin {kind!r} must be a devplace.devices.Backend of that name: {backend!r}.")
    return backend


def _webgpu_library() -> str:
    return str(import_module("onnxruntime_ep_webgpu").get_library_path())


for _backend in (
    Backend("cpu", "CPUExecutionProvider"),
    Backend(
        "cuda",
        "CUDAExecutionProvider",
        kernels=KernelTable.from_file(str(files("devplace.schemas") / "ort_cuda_kernels.json")),
        index_option="device_id",
        remedy="Install an NVIDIA driver for CUDA 13, and run `pip install '.[cuda]'` in devplace's folder.",
    ),
    Backend(
        "webgpu",
        "WebGpuExecutionProvider",
        # The provider's own choice, NHWC, renames nodes and adds some, so their placement could not be read back.
        {"preferredLayout": "NCHW"},
        library=_webgpu_library,
        remedy="Install a Vulkan, Metal or Direct3D 12 driver, and run `pip install '.[webgpu]'` in devplace's folder.",
    ),
):
    BACKENDS.add(_backend.name, _backend)
