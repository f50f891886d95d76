"""The step that stays on a device, beside the host's.

WebGPU has memory of its own, but no views. So the same step also runs on the CPU's memory, with views as on CUDA.
"""

import json

import numpy as np
import pytest

from devplace.errors import TrainingError, UsageError
from devplace.graph.files import from_proto
from devplace.training import TrainStep, scaling
from devplace.training.passes.stages import cut_after
from tests.support.caffe2_recipes import arguments, assert_like_caffe2, unpacked
from tests.support.command_line import devplace_command
from tests.support.mpi import PYTHON, run_ranks
from tests.support.onnx_models import normal, parse
from tests.support.training_runs import assert_close, small_data, small_net
from tests.support.webgpu import use_webgpu, webgpu_environment

PLUGINS = "tests.support.training_plugins"
GROUPS = {"*_b": {"weight_decay": 0}, "logits_*": {"lr": 0.03}}
RESIDENT = {
    "momentum": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01, "clip_norm": 0.3, "lr": 0.1},
    "groups": {"optimizer": "adamw", "epsilon": 1e-3, "weight_decay": 0.1, "groups": GROUPS, "warmup_steps": 3},
    "accumulation": {"accumulate": 2, "lr": 0.1},
}
THROUGH_THE_HOST = {
    "plugin strategy": {"strategy": f"{PLUGINS}:PlainSum", "momentum": 0.9, "accumulate": 2},
    "plugin optimizer": {"optimizer": f"{PLUGINS}:MaskedDescent", "freeze": "fc1_b"},
}


def use_device_step(monkeypatch):
    for module in ("programs", "step"):
        monkeypatch.setattr(f"devplace.training.{module}.has_own_memory", lambda _: True)


@pytest.fixture(params=["views", "webgpu"])
def device(request, monkeypatch):
    """Call it for the device's name. From then on the step is the one for a device."""

    def choose():
        use_device_step(monkeypatch)
        return "cpu" if request.param == "views" else use_webgpu()

    return choose


def trained(sizes, path=None, **settings):
    with TrainStep(small_net(batch_norm=True, dropout=True), seed=0, **settings) as step:
        if path:
            step.restore(path)
        scores = []
        for size in sizes:
            scores += [step(small_data(size, seed=step.state.step)), step.evaluate(small_data(7)).loss]
    return step, scores


@pytest.mark.parametrize("name", RESIDENT | THROUGH_THE_HOST)
def test_a_step_on_a_device_is_the_hosts(device, name):
    settings, sizes = (RESIDENT | THROUGH_THE_HOST)[name], (8, 8, 6, 8)
    expected, losses = trained(sizes, **settings)
    step, scores = trained(sizes, device=device(), **settings)

    assert step.plan()["parameters_stay_on_device"] == (name in RESIDENT)
    np.testing.assert_allclose(scores, losses, atol=2e-5)
    assert_close(step.state.weights, expected.state.weights, 2e-5)
    for slot, arrays in expected.state.slots.items():
        assert_close(step.state.slots[slot], arrays, 2e-5)


def test_a_checkpoint_goes_from_the_host_to_a_device_and_on_bit_for_bit(device, tmp_path):
    settings = RESIDENT["momentum"]
    trained([8], **settings)[0].save(tmp_path / "first.npz")
    on_host, _ = trained([8] * 3, **settings)
    settings = settings | {"device": device()}
    unbroken, _ = trained([8] * 2, tmp_path / "first.npz", **settings)
    trained([8], tmp_path / "first.npz", **settings)[0].save(tmp_path / "second.npz")
    resumed, _ = trained([8], tmp_path / "second.npz", **settings)

    assert_close(unbroken.state.weights, on_host.state.weights, 2e-5)
    assert_close(resumed.state.weights, unbroken.state.weights, 0)


def test_a_caffe2_nets_own_update_runs_on_a_device(device, tmp_path):
    cases, name = unpacked(tmp_path), device()
    for case in ("momentum", "decay_adagrad", "clip_by_value", "lars") if name == "cpu" else ("detectron",):
        done = devplace_command("train", *arguments(cases / case), "--device", name, "-o", tmp_path / f"{case} run")
        assert ("stay on the device" in done.err) == (case != "lars")
        assert_like_caffe2(cases / case, tmp_path / f"{case} run")


def root(**settings):
    """The gradient of w is x / (2 sqrt(w x)), which is not finite where x is 0."""
    graph = "(float[N, 1] x) => (float[N, 1] y) { h = Mul(x, w) y = Sqrt(h) }"
    return TrainStep(parse(graph, w=np.ones(1, np.float32)), loss="l1", train="w", lr=0.125, **settings)


def at(x):
    return {"x": np.float32([[x]]), "label": np.float32([[-1]])}


def test_a_gradient_that_is_not_finite_changes_nothing_on_a_device(device):
    with root(device=device()) as step, pytest.raises(TrainingError, match="the gradient is not finite at step 1"):
        step(at(0))
    assert step.state.weights["w"] == 1


@pytest.mark.parametrize("where", ["host", "local-sgd", "device"])
def test_float16_skips_a_step_that_overflows_and_keeps_its_scale(where, monkeypatch, tmp_path):
    monkeypatch.setattr(scaling, "GROWS_AFTER_STEPS", 2)
    if where == "device":
        use_device_step(monkeypatch)
    settings = {"precision": "float16", "momentum": 0.5, "strategy": where if "-" in where else "allreduce"}
    with root(**settings) as step:
        assert (step(at(0)), step(at(0)), step.state.step, step.state.weights["w"]) == (1, 1, 2, 1)
        assert (step(at(4)), step.state.weights["w"]) == (3, 0.875)
        step.save(tmp_path)
    with root(**settings) as step:
        step.restore(tmp_path)
        step(at(4))
        assert step.state.notes["loss_scale"] == {"scale": 2**15, "finite_steps": 0, "skipped_steps": 2}
        assert step.state.weights["w"] == pytest.approx(0.875 - 0.125 * (0.5 + 0.875**-0.5))
        for _ in range(15):
            step(at(0))
        with pytest.raises(TrainingError, match="at step 20, even with no loss scale"):
            step(at(0))


def test_float16_clips_and_updates_tables_by_the_unscaled_gradient():
    graph = "(int64[N] x) => (float[N, 64] y) { rows = Gather(table, x) y = Mul(rows, w) }"
    model, batch = (
        parse(graph, table=normal(4096, 64), w=normal(64)),
        {"x": np.array([3, 3, 9]), "label": normal(3, 64)},
    )
    found = []
    for precision in ("float32", "float16"):
        with TrainStep(model, loss="mse", lr=0.5, clip_norm=0.1, precision=precision) as step:
            step(batch)
        assert step.state.updater.tables
        found.append(step.state.weights)
    assert_close(*found, 1e-6)


def test_wrong_choices_are_named():
    with pytest.raises(UsageError, match="float32, tf32, float16"):
        root(precision="bfloat16")
    with pytest.raises(UsageError, match="there is no transport 'pigeon'"):
        root(strategy_options={"transport": "pigeon"})


def test_a_gradient_that_a_later_stage_needs_is_handed_on_as_a_copy():
    model = from_proto(parse("(float[2] x) => (float[2] late, float[2] early) { early = Neg(x) late = Exp(early) }"))
    first, second = (stage.model.graph for stage in cut_after(model, [["early"], ["late"]]))

    assert [value.name for value in second.inputs] == ["early/inner"]
    assert [value.name for value in first.outputs] == ["early", "early/inner"]


def test_ranks_on_webgpu_or_the_host_all_skip_a_step_that_overflows_on_one():
    script = """if True:
        import json
        from tests.training.test_device_step import at, root

        for device in ("cpu", "webgpu"):
            with root(device=device, precision="float16") as step:
                rank = step.communicator.rank
                losses = [step(at(4 * rank)), step(at(4))]
                own = [losses, step.state.weights["w"].item(), step.state.notes["loss_scale"]]
                found = step.communicator.allgather(own)
            if not rank:
                print(json.dumps(found))"""
    lines = run_ranks(2, *PYTHON, "-c", script, environment=webgpu_environment()).out.splitlines()
    expected = [[2, 3], 0.875, {"scale": 2**15, "finite_steps": 1, "skipped_steps": 1}]
    assert list(map(json.loads, lines)) == [[expected] * 2] * 2
