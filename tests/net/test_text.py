from dataclasses import replace

import numpy as np
import pytest

from devplace import load
from devplace.devices.option import DeviceOption
from devplace.errors import FileError
from devplace.net import Model, Net, Op, limits
from devplace.net.text import parse_text_net
from tests.support.formats import NET_FIXTURES, TEXT_FORMS, assert_same, small_model, written

NET = 'name: "café"  # Déjà vu \u2013 “quoted”\nop {\n  input: "x"\n  output: "y"\n  type: "Relu"\n}\n'


def parse(text):
    return parse_text_net(text.encode(), "the net")


def test_caffe2s_text_and_binary_forms_agree():
    assert load(NET_FIXTURES / "fills.pbtxt").net == load(NET_FIXTURES / "fills.pb").net


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_encodings_and_line_endings(tmp_path, form):
    path = written(tmp_path / "mon réseau" / "NET.PB", TEXT_FORMS[form](NET))
    assert load(path).net == Net((Op.make("Relu", "x", "y"),), "café")


def test_old_field_names_change_only_outside_strings():
    net = parse("""name: "cuda_gpu_id: 1" # it's cuda_gpu_id
        device_option { device_type: 1 cuda_gpu_id: 3 } op { type: 'X' device_option { hip_gpu_id: 2 } }""")
    assert net.name == "cuda_gpu_id: 1"
    assert net.device_option == DeviceOption(1, 3)
    assert net.ops[0].device_option == DeviceOption(hip_gpu_id=2)


@pytest.mark.parametrize("between", ["", "# a remark\n", "floats: [] ", 'strings: "s" '])
@pytest.mark.parametrize("split", [3, 4097, 4999])
def test_long_lists_keep_their_order(between, split):
    lines = [f"floats: {number}\n" for number in range(5000)]
    text = f'op {{ type: "X" arg {{ name: "v" {"".join(lines[:split])}{between}{"".join(lines[split:])}}} }}'
    assert_same(parse(text).ops[0].argument("v").floats, np.arange(5000, dtype=np.float32))


def test_a_list_inside_a_string_stays_text():
    inside = "floats: 1 " * 100
    assert parse(f'name: "\\"{inside}"').name == f'"{inside}'


@pytest.mark.parametrize("count", [10, 3000])
def test_saving_as_text_keeps_every_bit(tmp_path, count):
    rng = np.random.default_rng(0)
    floats = rng.integers(0, 2**32, count, np.uint32).view(np.float32)
    floats = np.concatenate([floats[~np.isnan(floats)], np.array([np.inf, -np.inf, np.nan, -0.0, 1e-45], "f")])
    ints = np.append(rng.integers(-(10**17), 10**17, count), [2**63 - 1, -(2**63)])
    step = Net((Op.make("X", (), "y", floats=floats, ints=ints, raw=b"\xff\x00\n'"),), "é\n")
    model = Model(Net((Op.make("If", "c", "y", then_net=step),)), step)
    model.save(tmp_path, text=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["init_net.pbtxt", "predict_net.pbtxt"]
    assert load(tmp_path) == model


def test_text_is_refused_where_it_would_lose_unknown_fields(tmp_path):
    model = small_model()
    with pytest.raises(FileError, match="unknown fields"):
        replace(model, init=replace(model.init, other_fields=b"\xa8\x06\x07")).save(tmp_path, text=True)
    assert not list(tmp_path.iterdir())


def test_a_mistake_is_found_by_its_line_also_after_long_lists():
    text = "op {\n  arg {\n" + "    floats: 1\n" * 9000 + '  }\n  inptu: "x"\n  type: "X"\n}\n'
    with pytest.raises(FileError, match=r'line 9004: .* no field named "inptu"'):
        parse(text)


def test_every_cut_inside_an_operator_is_called_truncated(tmp_path):
    text = 'name: "n"\nop {\n  input: "x"\n  type: "Relu"\n  arg {\n    name: "a"\n    f: -1e-05\n  }\n}\n'
    for end in range(text.index("op") + 1, len(text) - 1):
        with pytest.raises(FileError, match="truncated"):
            load(written(tmp_path / "cut", text[:end]))


def test_the_limit_on_structure_spares_lists_and_strings(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_STRUCTURE", 1000)
    assert parse(f'name: "{"n" * 2000}" arg {{ {"ints: 1 " * 2000} }}').arguments[0].value == [1] * 2000
    with pytest.raises(FileError, match="which is the limit"):
        parse("op {} " * 200)
