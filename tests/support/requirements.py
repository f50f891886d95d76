"""Tests that need more than Python packages skip where it is missing, and fail instead in CI."""

import os

import pytest


def unavailable(reason):
    if os.environ.get("DEVPLACE_NO_SKIPS"):
        pytest.fail(f"DEVPLACE_NO_SKIPS is set, but {reason}")
    pytest.skip(reason)
