from devplace.devices import BACKENDS, Backend
from tests.support.command_line import devplace_command
from tests.support.webgpu import use_webgpu


def test_usable_devices_are_listed_with_the_reasons_for_the_rest(monkeypatch):
    def library():
        raise ImportError("No module named 'vendor'")

    use_webgpu()
    monkeypatch.setitem(BACKENDS._entries, "npu", Backend("npu", "Npu", library=library, remedy="Install vendor."))
    monkeypatch.setitem(BACKENDS._entries, "odd", "not a backend")
    rows = {row["device"]: row for row in devplace_command("devices", "--json").json}
    assert [rows[name]["usable"] for name in ("cpu", "webgpu", "npu", "odd", "hip")] == [1, 1, 0, 0, 0]
    assert "No module named 'vendor'). Install vendor." in rows["npu"]["problem"]
    assert devplace_command("devices").out.splitlines()[1].split() == ["cpu", "yes", "CPUExecutionProvider"]
