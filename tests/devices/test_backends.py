import os
import subprocess
import sys

import pytest

from devplace.devices import Device, KernelTable, backend_of
from devplace.errors import DeviceError, FileError

# Format 1, which every later version must read.
TABLE = """{"format": 1, "kernels": {"ai.onnx": {"Add": [
    {"since": 7, "until": 12, "types": {"T": ["float"]}}, {"since": 14, "types": {"T": ["float", "int32"]}}]}}}"""


def test_a_table_matches_versions_and_types(tmp_path):
    (tmp_path / "table.json").write_text(TABLE)
    table = KernelTable.from_file(tmp_path / "table.json")
    assert table.missing("Add", 12, {"T": "float"}) is table.missing("Add", 14, {"T": "int32"}) is None
    assert table.missing("Add", 7, {"T": "int32"}) == "no kernel for Add on int32"
    assert table.missing("Add", 15) == "no kernel for version 15 of Add"
    assert table.missing("Add", 14, domain="com.example") == "no kernel for Add"


@pytest.mark.parametrize("content", ["[]", "{", '{"format": 1}', '{"format": 2}', TABLE.replace('"since": 7,', "")])
def test_a_faulty_table_is_named(tmp_path, content):
    (tmp_path / "table.json").write_text(content)
    with pytest.raises(FileError, match=r"table\.json is"):
        KernelTable.from_file(tmp_path / "table.json").missing("Add", 14)


def test_the_cuda_backend():
    cuda = backend_of("cuda:3")
    assert cuda.options_for(Device("cuda", 3)) == {"device_id": "3"}
    assert cuda.kernels.missing("MaxPool", 12, {"T": "float"}) is None
    assert cuda.kernels.missing("MaxPool", 22)
    assert cuda.kernels.missing("Pad", 21, {"T": "int64"})
    assert cuda.kernels.missing("QLinearConv", 10)


def test_a_device_with_no_provider_cannot_run():
    with pytest.raises(DeviceError, match="no backend gives ONNX Runtime a provider for ideep"):
        backend_of("ideep")


def test_an_installed_plugin_becomes_a_device(tmp_path):
    (tmp_path / "acme_backend.py").write_text(
        "from devplace.devices import Backend, KernelTable\n"
        "BACKEND = Backend('acme', 'AcmeProvider', kernels=KernelTable.of(['Conv']), index_option='card')\n"
    )
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[devplace.backends]\nacme = acme_backend:BACKEND\n")
    script = (
        "from devplace.devices import Device, backend_of\n"
        "device = Device.parse('acme:2')\n"
        "backend = backend_of(device)\n"
        "missing = backend.kernels.missing\n"
        "print(device, backend.options_for(device), missing('Conv', 11), missing('Tan', 7))"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-P", "-c", script], env=environment, text=True)
    assert printed == "acme:2 {'card': '2'} None no kernel for Tan\n"
