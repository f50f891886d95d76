"""Training on devices with memory of their own."""

import json
from collections import defaultdict

import devplace
from tests.support.command_line import DEVPLACE, devplace_command
from tests.support.cuda_stub import cuda_calls, cuda_environment, run_over_cuda_stub
from tests.support.mpi import Job
from tests.support.training_runs import (
    CAFFE2_RUNS,
    DIGITS,
    assert_same_run,
    changed,
    recorded,
    saved,
    small_data,
    small_net,
    train_on_ranks,
)
from tests.support.webgpu import webgpu_environment


def operators_in(trace):
    """For each operator of the net, the providers on which the nodes that came from it ran, forward and backward."""
    providers = defaultdict(set)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") == "operator":
            providers[event["name"]].add(event["args"]["provider"].removesuffix("ExecutionProvider"))
    return providers


def test_two_ranks_on_webgpu_with_a_pinned_operator_match_the_cpu(tmp_path):
    small = [*saved(tmp_path, small_net(batch_norm=True, dropout=True), small_data(16)), "--batch-size", 8]
    small += ["--sync-batch-norm", "--epochs", 2, "--momentum", 0.9, "--lr", 0.1, "--weight-decay", 0.01]
    lenet = changed(recorded(CAFFE2_RUNS / "lenet")[0], "--steps", 4)
    webgpu = ["--device", "webgpu", "--fallback"]
    runs = {
        tmp_path / "lenet": [*lenet, *webgpu, "pool1", "--profile", tmp_path / "trace.json"],
        tmp_path / "resident": [*small, *webgpu, "Tanh", "--eval-data", small[2]],
        tmp_path / "copied": [*small, *webgpu, "Tanh", "--strategy", "parameter-server"],
    }
    train_on_ranks(2, runs, webgpu_environment())

    devplace_command("train", *lenet, "-o", tmp_path / "lenet on the cpu")
    devplace_command("train", *small, "-o", tmp_path / "cpu")
    assert_same_run(tmp_path / "lenet", tmp_path / "lenet on the cpu", 1e-4)
    for name in ("resident", "copied"):
        assert_same_run(tmp_path / name, tmp_path / "cpu", 1e-4)
    operators = operators_in(tmp_path / "trace.json")
    assert operators["MaxPool pool1"] == {"CPU"}
    assert operators["FC fc3"] == {"WebGpu"}


def test_each_rank_opens_its_own_gpu_and_a_placed_net_partitions_as_planned(tmp_path):
    placed = devplace.place(small_net(dropout=True, head="SoftmaxWithLoss"), "cuda:0", fallback=["Tanh"])
    arguments = [*saved(tmp_path, placed, small_data()), "--steps", 2, "--fallback", "SoftmaxWithLoss"]
    arguments += ["--ranks", 2, "--device", "cuda", "--profile", tmp_path / "trace.json", "-o", tmp_path / "run"]
    with Job([*DEVPLACE, "train", *arguments], cuda_environment(2, tmp_path / "calls")) as job:
        result = job.finish()
    assert result.status == 0, result.err

    gpus = defaultdict(set)
    for call in cuda_calls(tmp_path / "calls"):
        gpus[call.process].add(call.gpu)
    assert sorted(map(sorted, gpus.values())) == [[0], [1]]
    operators = operators_in(tmp_path / "trace.json")
    on_cpu = {name: providers for name, providers in operators.items() if "CPU" in providers}
    assert on_cpu == {"Tanh hidden": {"CPU"}, "SoftmaxWithLoss out_cuda0": {"CPU"}}
    assert operators["FC fc1"] == operators["Dropout dropped"] == operators["FC logits"] == {"CUDA"}


def test_a_convolutional_nets_training_graph_lies_on_cuda_but_for_its_pins():
    script = """if True:
        import json, sys, devplace
        print(json.dumps(devplace.Trainer(*sys.argv[1:], device="cuda", fallback=["MaxPool"]).plan()))"""
    plan = run_over_cuda_stub(script, DIGITS, DIGITS / "train.npz")
    assert [(node["type"], node["output"]) for node in plan["on_cpu"]] == [("MaxPool", "pool2")]


def test_a_placed_net_names_the_device_unless_another_is_asked_for(tmp_path):
    files = saved(tmp_path, devplace.place(small_net(head="SoftmaxWithLoss"), "cuda:1", ["Tanh"]), small_data())
    plan = devplace_command("train", *files, "--dry-run", "--json").json
    assert (plan["ranks"][0]["device"], [node["type"] for node in plan["on_cpu"]]) == ("cuda:1", ["Tanh"])
    result = devplace_command(
        "train", *files, "--device", "cpu", "--eval-data", files[2], "--json", "-o", tmp_path / "a"
    )
    assert result.json["evaluation"]["accuracy"] is not None
    devplace.Trainer(small_net(), small_data()).fit(tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
