"""Properties that hold for every net: seeded, over in-place writes, branches, loops and private workspaces."""

import random
from dataclasses import replace

import numpy as np
import pytest

from devplace.net import Op
from devplace.placement import COPY_OPS, misplaced, place
from tests.support.placement_nets import SHAPE, Simulator, model_of, on, random_model
from tests.support.real_caffe2 import run_all_in_caffe2

BATCHES = [range(start, start + 25) for start in range(0, 150, 25)]


def three_runs(model, outputs):
    """The weights change, so the later runs show whether the earlier ones left them right."""
    simulator = Simulator(model)
    return [simulator.run({"x": f"{run}"}, outputs) for run in range(3)]


def structure(model):
    return [(op.type, op.inputs, op.outputs) for net in (model.init, model.net) for op in net.walk()]


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_placement_keeps_values_passes_the_verifier_and_is_idempotent(seeds):
    for seed in seeds:
        model, fallback = random_model(seed)
        options = {"minimize_copies": seed % 3 == 0}
        placed = place(model, "cuda:1", fallback, **options)
        outputs = model.net.external_outputs
        assert three_runs(placed, outputs) == three_runs(model, outputs), seed
        assert misplaced(placed, host_boundary=True) == [], seed
        assert place(placed, "cuda:1", fallback, **options) == placed, seed
        assert structure(place(placed, "cpu")) == structure(model), seed


def test_a_net_that_declares_no_outputs_leaves_its_unread_results_on_the_host():
    for seed in range(60):
        model, fallback = random_model(seed, nested=False)
        model = replace(model, net=replace(model.net, external_outputs=()))
        unread = {}
        for op in model.net.ops:
            unread.update(dict.fromkeys(op.inputs, False) | dict.fromkeys(op.outputs, True))
        outputs = [blob for blob, is_unread in unread.items() if is_unread and blob not in ("w0", "w1")]
        placed = place(model, "cuda:0", fallback)
        assert three_runs(placed, outputs) == three_runs(model, outputs), seed
        assert place(placed, "cuda:0", fallback) == placed, seed


def test_a_version_is_copied_at_most_once_to_a_device_and_every_copy_is_needed():
    checked = 0
    for seed in range(40):
        model, fallback = random_model(seed, nested=False)
        if any(op.type == "Copy" for op in model.net.ops):
            continue  # It makes two versions with one value, which the simulator cannot tell apart.
        placed = place(model, "cuda:0", fallback)
        outputs = model.net.external_outputs
        simulator = Simulator(placed)
        simulator.run({"x": "0"}, outputs)
        assert set(simulator.copies.values()) <= {1}, seed
        ops = placed.net.ops
        for position in (position for position, op in enumerate(ops) if op.type in COPY_OPS):
            if ops[position].outputs[0].startswith(("x", "w")):
                continue  # State that goes back to where the caller or the next run expects it.
            lacking = replace(placed, net=replace(placed.net, ops=ops[:position] + ops[position + 1 :]))
            with pytest.raises(AssertionError):
                assert three_runs(lacking, outputs) == three_runs(model, outputs)
            checked += 1
    assert checked > 20


def test_copies_that_a_net_already_holds_keep_their_meaning():
    """Copies go between any two names here, so many are stale or overwritten by the time that they are read."""
    for seed in range(300):
        draw = random.Random(seed)
        where, ops = {"x": "cpu"}, []
        for _ in range(draw.randint(2, 10)):
            source, target = draw.choice(sorted(where)), draw.choice("abcdx")
            device = where[source]
            if source != target and draw.random() < 0.5:
                ops.append(on("cuda:0", Op.make("CopyCPUToGPU" if device == "cpu" else "CopyGPUToCPU", source, target)))
                where[target] = "cuda:0" if device == "cpu" else "cpu"
            else:
                ops.append(on(device, Op.make(draw.choice(["Relu", "Tanh"]), source, target)))
                where[target] = device
        outputs = [blob for blob in sorted(where) if where[blob] == "cpu" and draw.random() < 0.7]
        model = model_of(*ops, outputs=outputs)
        for device in ("cpu", "cuda:1"):
            placed = place(model, device)
            assert three_runs(placed, outputs) == three_runs(model, outputs), seed
            assert place(placed, device) == placed, seed


def test_real_caffe2_computes_the_same_on_ideep():
    runs = []
    for seed in range(40):
        model, fallback = random_model(seed, nested=seed % 4 > 0)
        feeds = {"x": np.random.default_rng(seed).normal(size=SHAPE).astype(np.float32)}
        placed = place(model, "ideep", fallback, inputs={"x": ("float32", SHAPE)})
        runs += [(one, feeds, model.net.external_outputs) for one in (model, placed)]
    results = run_all_in_caffe2(runs)
    for seed, (expected, actual) in enumerate(zip(results[::2], results[1::2], strict=True)):
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=f"seed {seed}")
