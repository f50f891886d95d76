"""What a step asks of a GPU, counted over stand-in libraries. test_device_step.py checks its values."""

import json
from itertools import pairwise

import pytest

from tests.support.cuda_stub import Usage, cuda_calls, run_over_cuda_stub
from tests.support.mpi import PYTHON, ROOT, run_ranks
from tests.support.nccl_stub import exchange_environment

SCENARIOS = "tests.support.cuda_scenarios"
MB = 10**6


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    log = tmp_path_factory.mktemp("cuda") / "log"
    script = f"import runpy, sys; sys.path.append({str(ROOT)!r}); runpy.run_module({SCENARIOS!r}, run_name='__main__')"
    names = "budget lifetime loops surprises precisions plans ordering replays refusals"
    return run_over_cuda_stub(script, *names.split(), log=log), cuda_calls(log)


def steps_of(calls, edges):
    return [calls[start:end] for start, end in pairwise(edges)]


def count(calls, kind):
    return sum(call.kind == kind for call in calls)


def held(calls):
    return sum(call.bytes * {"allocate": 1, "free": -1}.get(call.kind, 0) for call in calls)


@pytest.mark.parametrize(("step", "replays"), [(1, 0), (6, 3)], ids=["launched", "replayed"])
def test_resnet50_keeps_to_its_budget(ran, step, replays):
    results, calls = ran
    edges, plan = results["budget"].values()
    work = steps_of(calls, edges)[step]
    usage = Usage.of(work)

    assert [count(work, kind) for kind in ("replay", "allocate", "plan")] == [replays, 0, 0]
    assert 32 * 3 * 224 * 224 * 4 < plan["copied_bytes"]["up"] <= usage.uploaded < 21 * MB
    assert (usage.downloaded, usage.pageable, usage.waits) == (8, 0, 2)
    assert (usage.widest_filter, usage.tf32_products) == (7, 0)
    assert 500 < usage.kernels <= 1600
    assert Usage.of(calls[: edges[-1]]).peak_memory < 4500 * MB
    assert (plan["on_cpu"], plan["cuda_graph"]) == ([], True)


def test_all_work_is_on_the_chosen_gpu(ran):
    assert {call.gpu for call in ran[1] if call.kind in ("allocate", "copy", "kernel")} == {1}


def test_other_shapes_and_evaluation_share_the_arena_and_closing_frees_it(ran):
    results, calls = ran
    edges = results["lifetime"]
    trained, evaluated, closed = (
        held(calls[edges["start"] : edges[name]]) for name in ("trained", "evaluated", "closed")
    )
    batch = 4096 * 4096 * 4

    assert trained > 3 * batch
    assert evaluated - trained < 1.1 * batch  # A buffer for batches of other shapes.
    assert Usage.of(calls[edges["short"] : edges["evaluated"]]).uploaded < 1.01 * batch
    assert closed <= 0
    assert held(calls[: edges["closed"]]) < 2 * MB
    assert edges["shape"] == [6, 4096]


def test_groups_accumulation_clipping_dropout_and_statistics_stay_on_the_device(ran):
    results, calls = ran
    run = results["loops"]["replayed"]
    step = steps_of(calls, run["edges"])[-2]
    usage = Usage.of(step)

    assert count(step, "replay") >= 3
    assert (usage.downloaded, usage.pageable) == (3 * 4, 0)
    assert run["placement"]["copied_bytes"]["up"] <= usage.uploaded < run["placement"]["copied_bytes"]["up"] + 512


def test_the_next_batch_goes_up_beside_the_step(ran):
    results, calls = ran
    step = steps_of(calls, results["loops"]["launched"]["edges"])[-2]
    kinds = [call.kind for call in step]
    (upload,) = (at for at, call in enumerate(step) if (call.bytes, call.detail) == (16 * 6 * 4, "pinned device"))

    assert kinds.index("kernel") < upload < kinds.index("wait")
    assert step[upload].stream != step[kinds.index("kernel")].stream
    assert "replay" not in kinds


@pytest.mark.parametrize("name", ["replayed", "launched", "pinned", "host"])
def test_a_dry_run_tells_what_the_run_does(ran, name):
    results, calls = ran
    run = results["loops"][name]
    step, plan = steps_of(calls, run["edges"])[-2], run["placement"]
    usage = Usage.of(step)

    assert run["dry run"] == plan
    assert plan["cuda_graph"] == (name in ("replayed", "host"))
    assert plan["parameters_stay_on_device"] == (name != "host")
    assert [node["output"] for node in plan["on_cpu"]] == ["hidden"] * (name == "pinned")
    # Beside these go the rates, the norm, and the arguments of a few kernels.
    assert 0 <= usage.uploaded - plan["copied_bytes"]["up"] < 512
    assert 0 <= usage.downloaded - plan["copied_bytes"]["down"] <= 4


def test_what_falls_to_the_cpu_is_named(ran):
    found = ran[0]["surprises"]
    ((node,), (warning,)), ((scatter,), unwarned) = found["tangent"], found["deterministic"]

    assert (node["output"], node["nodes"], "CUDA cannot run all of 'Tan bend'" in warning) == ("bend", ["Tan"], True)
    assert found["lookup"] == [[], []]
    assert (scatter["output"], scatter["nodes"][0][:7], unwarned) == ("find", "Scatter", [])


@pytest.mark.parametrize("precision", ["float32", "tf32", "float16"])
def test_products_have_the_precision_that_was_asked_for(ran, precision):
    results, calls = ran
    kernels = [call.detail.split() for call in calls[slice(*results["precisions"][precision])] if call.kind == "kernel"]
    products = [words for words in kernels if words[0] in ("product", "convolution")]

    assert {tuple(words[:2]) for words in products} == {("product", precision), ("convolution", precision)}
    assert {"tensor-cores" in words[2] for words in products if words[0] == "convolution"} == {precision != "float32"}


def test_many_batch_sizes_keep_their_plans(ran):
    assert ran[0]["plans"] == [20, 0]


def test_no_buffer_is_reused_before_the_gpu_has_read_it(ran):
    assert ran[0]["ordering"] == [list(range(12))] * 2


def test_a_graph_is_captured_anew_after_another_program_may_have_kept_memory(ran):
    assert ran[0]["replays"] == [False, False, True, True] * 3


def test_work_that_a_replay_would_not_repeat_is_neither_captured_nor_done(ran):
    found = ran[0]["refusals"]
    assert found == {name: [name == "copy", 0] for name in found}


def test_two_ranks_sum_their_buckets_through_nccl_and_not_through_the_host(tmp_path):
    done = run_ranks(2, *PYTHON, "-m", SCENARIOS, "exchanged", environment=exchange_environment(log=tmp_path / "log"))
    everything = cuda_calls(tmp_path / "log")

    assert [call for call in everything if call.kind == "illegal"] == []
    for rank, result in enumerate(json.loads(done.out)["exchanged"]):
        calls = [call for call in everything if call.process == result["process"]]
        assert (result["plan"]["transport"], result["plan"]["copied_bytes"]["down"]) == ("NCCL", 4)
        # In the last step the first rank has no samples.
        assert [sums for *_, sums in result["steps"]] == [[3], [5], [7], [9], [11], [13], [8]]
        for start, end, _ in result["steps"][2:6]:
            step = calls[start:end]
            usage, kinds = Usage.of(step), [call.kind for call in step if call.kind in ("kernel", "allreduce")]
            assert (usage.downloaded, usage.uploaded < 10_000, {call.gpu for call in step}) == (8, True, {rank})
            assert [call.bytes for call in step if call.kind == "allreduce"] == [2 * 512 * 512 * 4] * 4
            assert sum(pair == ("kernel", "allreduce") for pair in pairwise(kinds)) == 4
        assert count(step, "replay") >= 4
