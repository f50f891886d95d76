"""Tests for a real device, which `make test-gpu` names. The usual suite leaves them out."""

import os

import pytest

from devplace.errors import DeviceError
from devplace.runtime.ort import providers
from tests.support.webgpu import use_webgpu

NAMED = os.environ.get("DEVPLACE_TEST_DEVICE")
collect_ignore_glob = [] if NAMED else ["test_*.py"]


def named_device():
    return use_webgpu() if NAMED == "swiftshader" else NAMED


def pytest_configure():
    """One message, in place of an error in each test."""
    try:
        providers.require(named_device() or "cpu")
    except DeviceError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture(scope="session")
def device():
    return named_device()
