"""The targets of `tools.fuzz` that read models and what runs leave behind."""

import io
import json
import tempfile
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import devplace
from devplace import Op, wire
from devplace.converting import convert_tree
from devplace.data.augmentation import Augmentation
from devplace.data.preprocessing import KEY, read_preprocessing
from devplace.editing import inspect
from devplace.graph.files import load_onnx, save_onnx
from devplace.graph.mapped_weights import split_weights
from devplace.net.recipes.describing import describe_net
from devplace.net.recipes.reading import read_recipe
from devplace.runtime.detection.detector import _names_by_class
from devplace.training import merge_adapters
from tests.data.test_images import STORED_PREPROCESSING
from tests.support.caffe2_recipes import ARCHIVE, CASES
from tests.support.training_runs import small_data, small_net
from tools.fuzzing import Target, damaging, fixtures, mutate, or_none

_ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2,
    1 << 70,
    0.5,
    np.inf,
    np.nan,
    "",
    "x",
    [],
    [[]],
    [-1],
    [1 << 40],
    {},
    {"x": 1},
]


def mutate_json(value, rng):
    """One entry at any depth is changed or removed, as by hand or by another version."""
    if not (isinstance(value, dict | list) and value and rng.random() < 0.9):
        return rng.choice(_ODD_VALUES)
    changed, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del changed[key]
    else:
        changed[key] = mutate_json(value[key], rng)
    return changed


def damaged_json(text, rng):
    if rng.random() < 0.02:
        return b"[" * 100_000
    return mutate(text, rng) if rng.random() < 0.3 else json.dumps(mutate_json(json.loads(text), rng)).encode()


def damaged_archive(content, rng):
    """Mostly with right checksums, so that the damage gets past them."""
    if rng.random() < 0.25:
        return mutate(content, rng)
    arrays, file = dict(np.load(io.BytesIO(content))), io.BytesIO()
    if rng.random() < 0.6:
        arrays["header"] = np.frombuffer(damaged_json(arrays["header"].tobytes(), rng), np.uint8)
    else:
        array = arrays.pop(name := rng.choice(list(arrays)))
        forms = (array.reshape(-1)[1:], array[None], array.astype(np.int8), array.astype(float), array.flat[:1].sum())
        arrays |= {name: rng.choice(forms)} if rng.random() < 0.9 else {}
    np.savez(file, **arrays)
    return file.getvalue()


def _in_a_file(name):
    def decorate(check):
        def with_file(content):
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, name)).write_bytes(content)
                return or_none(lambda: check(path) or True) is not None

        return with_file

    return decorate


def check_plan(content):
    models = [or_none(lambda name=name: devplace.load(content, net=name)) for name in (None, "train", "test")]
    return any(model is not None for model in models)


def check_weights(content):
    net = small_net().to_netdefs()[0]
    return or_none(lambda: dict(devplace.load(net, content).weights)) is not None


@cache
def _weight_files():
    files = [io.BytesIO(), io.BytesIO()]
    np.savez(files[0], **small_net().weights)
    np.savez_compressed(files[1], **{f"gpu_0/{name}": x.astype(float) for name, x in small_net().weights.items()})
    return [file.getvalue() for file in files]


@_in_a_file("model.onnx")
def check_onnx(path):
    save_onnx(load_onnx(path), path.with_name("copy.onnx"))
    inspect(path)


@cache
def _large_model():
    weight = onnx.numpy_helper.from_array(np.ones((128, 128), np.float32), "w")
    return onnx.ModelProto(ir_version=10, graph={"initializer": [weight], "name": "g"}).SerializeToString()


def _damaged_around_a_weight(rng):
    content = _large_model()
    return mutate(content[:40], rng) + content[40:] if rng.random() < 0.7 else content + mutate(content[:40], rng)


def check_mapped(content):
    theirs = or_none(lambda: onnx.ModelProto.FromString(content), DecodeError)
    try:
        message, weights = split_weights(content)
        ours = onnx.ModelProto.FromString(message)
    except (DecodeError, wire.WireError):
        assert theirs is None, "protobuf reads what the scanner refuses"
        return False
    for tensor in (tensor for tensor in ours.graph.initializer if tensor.name in weights):
        tensor.raw_data = weights[tensor.name].tobytes()
    assert ours == theirs, "the scanner and protobuf disagree"
    return True


@cache
def _training_net(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return devplace.load(archive.read(f"{name}/train_net.pb"), archive.read(f"{name}/checkpoint.minidb"))


def _rewired_training_net(rng):
    """Damage to the bytes would rarely get as far as the update."""
    model = _training_net(rng.choice(CASES))
    ops = list(model.net.ops)
    op, other = ops[at := rng.randrange(len(ops) // 2, len(ops))], rng.choice(ops)
    odd = Op.make(op.type, (), (), **dict.fromkeys(list(op.args)[:2], rng.choice((0, -1, "x", [1.5], 1e30))))
    changes = [
        {"type": other.type},
        {"inputs": op.inputs[:-1]},
        {"outputs": op.outputs[1:]},
        {"arguments": odd.arguments},
    ]
    changes += [
        {"inputs": (*other.outputs[:1], *op.inputs[1:])},
        {"inputs": op.inputs[::-1]},
        {"arguments": other.arguments},
    ]
    ops[at : at + 1] = rng.choice(([], [op, op], *([replace(op, **change)] for change in changes)))
    return replace(model, net=replace(model.net, ops=tuple(ops)))


def check_recipe(model):
    or_none(lambda: describe_net(model))
    return or_none(lambda: read_recipe(model).changed_by_rows()) is not None


def _trainer(steps):
    options = {"optimizer": "adam", "validation_split": 0.2, "patience": 5, "tuning": False, "threads": 1}
    return devplace.Trainer(small_net(batch_norm=True), small_data(), steps=steps, **options)


@cache
def _checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        _trainer(2).fit(folder)
        return Path(folder, "checkpoint.npz").read_bytes()


@_in_a_file("checkpoint.npz")
def check_checkpoint(path):
    assert _trainer(3).fit(path.parent, resume=True).resumed_from == 2


@_in_a_file("adapters.npz")
def check_adapters(path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[N, 16] data) => (float[N, 3] y) { h = MatMul(data, w) y = MatMul(h, head) }""")
    for name, shape in (("w", (16, 4)), ("head", (4, 3))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    onnx.save(model, path.with_name("base.onnx"))
    merge_adapters(path.with_name("base.onnx"), path, path.with_name("merged.onnx"))
    for tensor in onnx.load(path.with_name("merged.onnx")).graph.initializer:
        assert np.isfinite(onnx.numpy_helper.to_array(tensor)).all(), "the merged weights are not finite"


@_in_a_file("report.json")
def check_report(path):
    (tree := path.parent / "tree").mkdir()
    (tree / "predict_net.pb").write_bytes(b"?")
    convert_tree(tree, path.parent, jobs=1)


def _damaged_metadata(rng):
    return damaged_json(rng.choice((STORED_PREPROCESSING.encode(), *fixtures("runtime/detector_version_1.json"))), rng)


def check_metadata(content):
    text = content.decode(errors="replace")
    names = or_none(lambda: _names_by_class(("cat", "dog"), {"devplace.detector": text}))
    return or_none(lambda: read_preprocessing({KEY: text}, "case")) is not None or names == {1: "cat", 2: "dog"}


def check_augment(content):
    parsed = or_none(lambda: Augmentation.parse(content.decode(errors="replace")))
    assert parsed is None or str(Augmentation.parse(str(parsed))) == str(parsed), "it reads back otherwise"
    return parsed is not None


def _stored(damage, *patterns):
    return lambda rng: damage(rng.choice(fixtures(*patterns)), rng)


_SMALL_MODELS = [f"training/pytorch_exports/{name}.onnx" for name in ("tied_legacy", "grouped_legacy_fixed", "scaled")]
TARGETS = {
    "plan": Target(_stored(mutate, "net/fixtures/plan.pb*"), check_plan),
    "weights": Target(damaging(_weight_files), check_weights),
    "onnx": Target(_stored(mutate, *_SMALL_MODELS), check_onnx),
    "mapped": Target(_damaged_around_a_weight, check_mapped),
    "recipe": Target(_rewired_training_net, check_recipe),
    "checkpoint": Target(lambda rng: damaged_archive(_checkpoint(), rng), check_checkpoint),
    "adapters": Target(_stored(damaged_archive, "training/adapters_v1.npz"), check_adapters),
    "report": Target(_stored(damaged_json, "converting/report_version_1.json"), check_report),
    "metadata": Target(_damaged_metadata, check_metadata),
    "augment": Target(damaging(lambda: [b"crop,mirror,color=0.4", b"none", b"mirror"]), check_augment),
}
