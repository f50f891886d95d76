"""Seeded sequences of random edits on nets that reuse a few names.

Every operator that is added or removed here computes the identity, so no accepted edit may change what the outputs
mean. `meaning` works that out symbolically, with none of the editor's code.
"""

import random

import numpy as np
import pytest

from devplace import Editor, Net
from devplace.errors import NetError
from devplace.net.versions import Dataflow
from tests.support.edited_nets import assert_valid, model_of, op
from tests.support.real_caffe2 import run_all_in_caffe2

IDENTITIES = ("Copy", "StopGradient")
NAMES = "abcdef"


def random_ops(rng, known, count, nest=True):
    ops = []
    for _ in range(count):
        first, second, result = rng.choice(known), rng.choice(known), rng.choice(NAMES)
        if nest and rng.random() < 0.1:
            inner = [each for each in random_ops(rng, list(known), 2, nest=False) if each.outputs[0] in known]
            if all(set(each.inputs) <= set(known) for each in inner):
                ops.append(op("If go >", then_net=Net(tuple(inner))))
            continue
        texts = [f"Tanh {first}", f"Sin {first}", f"Sub {first} {second}", f"StopGradient {first}", f"Softmax {first}"]
        text = rng.choice(texts)
        if result != first or text.split()[0] not in ("Sin", "Softmax"):
            ops.append(op(f"{text} > {result}"))
            known.append(result)
    return ops


def random_model(rng):
    ops = [op("Tanh x > a"), *random_ops(rng, ["x", "a", "w", "v"], 14)]
    written = sorted({blob for each in ops for blob in each.outputs})
    outputs = rng.sample(written, min(2, len(written)))
    return model_of(*ops, outputs=" ".join(outputs), w=[[1, 2]], v=[[3, 4]], go=np.array([rng.random() < 0.5]))


def meaning(model):
    """An expression for each output. The one input is the same under any name."""
    blobs = dict.fromkeys(model.net.external_inputs, "input")
    blobs |= {name: str(array) for name, array in model.weights.items()}
    run(model.net, blobs)
    return [blobs[blob] for blob in model.net.external_outputs]


def run(net, blobs):
    for each in net.ops:
        if each.type == "If":
            run(each.args["then_net"], taken := dict(blobs))
            blobs |= {name: hash((value, blobs.get(name))) for name, value in taken.items() if value != blobs.get(name)}
        else:
            values = [blobs[blob] for blob in each.inputs]
            blobs[each.outputs[0]] = values[0] if each.type in IDENTITIES else hash((each.type, *values))


def random_edit(rng, editor):
    if not (nodes := list(editor)):
        return
    node = rng.choice(nodes)
    blobs = [blob for each in nodes for blob in each.inputs + each.outputs if not blob.startswith("go")]
    blobs = blobs or list(editor.outputs)
    blob = rng.choice([*node.inputs, *node.outputs] if rng.random() < 0.7 and node.type != "If" else blobs)
    target = rng.choice([blob, rng.choice(NAMES), editor.fresh_name("n"), editor.fresh_name("n")])
    identity = op(f"{rng.choice(IDENTITIES)} {blob} > {target}")
    step = editor.fresh_name("step")
    chain = rng.sample(nodes, min(2, len(nodes)))
    edits = [
        lambda: editor.insert_after(node, identity),
        lambda: editor.insert_after(blob, op(f"Copy {blob} > {step}"), op(f"StopGradient {step} > {target}")),
        lambda: editor.insert_before(node, identity),
        lambda: editor.insert_after(node, op(f"Tanh {blob} > {target}"), rewire=False),
        lambda: editor.remove(*[each for each in chain if each.type in IDENTITIES]),
        lambda: editor.remove(*editor.find("StopGradient")[:1]),
        lambda: editor.replace(chain, *(each.op for each in nodes if each in chain)),
        lambda: editor.rename(blob, target),
        lambda: editor.unshare(blob, node),
        lambda: editor.set_args(node, net_pos=rng.random()),
    ]
    rng.choice([*edits * 3, editor.prune])()


def edited(seed):
    rng = random.Random(seed)
    original = random_model(rng)
    editor = Editor(original)
    for _ in range(25):
        before = editor.model()
        try:
            random_edit(rng, editor)
        except NetError:
            assert editor.model() == before
        yield original, editor


@pytest.mark.parametrize("first_seed", range(0, 80, 40))
def test_the_net_stays_valid_and_means_the_same(first_seed):
    changed = 0
    for seed in range(first_seed, first_seed + 40):
        for original, editor in edited(seed):
            model = editor.model()
            inputs = set(model.net.external_inputs) - set(model.weights)
            assert len(inputs) <= 1, seed
            assert_valid(model, inputs)
            assert meaning(model) == meaning(original), seed
        changed += model != original
        assert_agrees_with_dataflow(editor)
    assert changed == 40


def assert_agrees_with_dataflow(editor):
    nodes = list(editor)
    flow = Dataflow([node.op for node in nodes])
    for node, reads in zip(nodes, flow.reads, strict=True):
        for version in reads:
            producer = nodes[flow.producer[version]] if version.number else None
            assert editor.producer(version.blob, at=node) is producer
            assert editor.consumers(version.blob, at=node) == [nodes[at] for at in flow.consumers[version]]


def test_caffe2_runs_the_results_and_gets_the_same_values():
    runs = []
    for seed in range(1000, 1040):
        *_, (original, editor) = edited(seed)
        for model in (original, editor.model()):
            inputs = set(model.net.external_inputs) - set(model.weights)
            runs.append((model, dict.fromkeys(inputs, np.array([[0.3, -0.7]], "f")), model.net.external_outputs))
    results = [list(result.values()) for result in run_all_in_caffe2(runs)]
    for before, after in zip(results[::2], results[1::2], strict=True):
        np.testing.assert_array_equal(after, before)
