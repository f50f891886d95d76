"""WebGPU on SwiftShader, a software Vulkan driver: a second device with its own memory and right answers."""

import ctypes.util
import functools
import importlib.util
import os
from pathlib import Path

from tests.support.requirements import unavailable

_DRIVERS = ("/usr/lib/chromium", "/usr/lib64/chromium-browser", "/opt/google/chrome")


@functools.cache
def _has_vulkan():
    return ctypes.util.find_library("vulkan") is not None


def webgpu_environment():
    """The variables under which a process finds the device `webgpu`. Skips the test where it cannot."""
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        unavailable("WebGPU's provider is not installed: pip install onnxruntime-ep-webgpu")
    manifests = [Path(folder, "vk_swiftshader_icd.json") for folder in _DRIVERS]
    manifest = next((path for path in manifests if path.exists()), None)
    if manifest is None or not _has_vulkan():
        unavailable("there is no software Vulkan driver: apt-get install libvulkan1 chromium-common")
    return {"VK_ICD_FILENAMES": str(manifest), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}


def use_webgpu():
    """Make the device usable in this process and in those that it starts, and give its name."""
    os.environ.update(webgpu_environment())
    return "webgpu"
