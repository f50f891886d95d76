import os
import shutil
import tempfile

import pytest

from devplace import kernels
from tests.support.requirements import unavailable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def pytest_configure(config):
    # Also covers fixtures of wider scope and the processes that they start, which must spare the user's own cache.
    folder = os.environ["DEVPLACE_CACHE_DIR"] = tempfile.mkdtemp(prefix="devplace-test-cache-")
    os.environ.pop("DEVPLACE_NO_CACHE", None)
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty disk cache for this test alone."""
    monkeypatch.setenv("DEVPLACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def with_kernels(monkeypatch):
    monkeypatch.delenv("DEVPLACE_KERNELS", raising=False)
    if kernels.library() is None:
        unavailable("devplace was installed without a C compiler")
