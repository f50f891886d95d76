"""Tests for a real device, which `make test-gpu` names. The usual suite leaves them out."""

import os

import pytest

from devplace.runtime.ort import providers
from tests.support.webgpu import use_webgpu

collect_ignore_glob = [] if os.environ.get("DEVPLACE_TEST_DEVICE") else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    name = os.environ["DEVPLACE_TEST_DEVICE"]
    if name == "swiftshader":
        name = use_webgpu()
    providers.require(name)
    return name
