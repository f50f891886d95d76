"""The strategies on real ranks, against the same descent written out in float64."""

import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.mpi import PYTHON, run_ranks
from tests.support.strategy_scenarios import LARGE, NAMES, STEPS, SYNCHRONOUS
from tests.support.toy_training import Toy

# The ranks, and the most that share a window. Each window stands for a host.
LAYOUTS = {"1": (1, 1), "2": (2, 2), "3": (3, 3), "2+2": (4, 2), "2+1": (3, 2)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strategies(layout, tmp_path):
    """One job for each layout, since the checks share its results."""
    ranks, window = LAYOUTS[layout]
    program = ("-m", "tests.support.strategy_scenarios", tmp_path / "results")
    finished = run_ranks(ranks, *PYTHON, *program, environment={"DEVPLACE_WINDOW_RANKS": str(window)})
    assert finished.err == ""
    results = pickle.loads((tmp_path / "results").read_bytes())
    check_synchronous_strategies_follow_one_process(results["synchronous"])
    check_resident_parameters_stay_off_the_host(*results["resident"])
    check_overlap_changes_no_bit(*results["overlapped"], results["synchronous"], across=window < ranks)
    check_compression_is_close(*results["compressed"], results["synchronous"], across=window < ranks)
    check_replicas_mix_as_specified(results["replicas"], ranks)
    check_resume_is_bit_for_bit(results["resumed"])
    check_resume_with_other_ranks(results["resumed_from_one_rank"])
    check_all_ranks_stop_together(results["stopped"], ranks)
    check_staleness_is_bounded(*results["asynchronous"], ranks)
    check_exchanges(*results["exchanges"], ranks, window)


def check_synchronous_strategies_follow_one_process(results):
    for label, (shape, _, _, optimizer) in SYNCHRONOUS.items():
        losses, state, by_rank = results[label]
        parameters, velocity, expected_losses = Toy(*shape).expected(STEPS, **optimizer)
        assert_allclose(state["parameters"], parameters, atol=5e-6, err_msg=label)
        assert_allclose(state["slots/velocity"], velocity, atol=2e-5, err_msg=label)
        assert_allclose(losses, expected_losses, rtol=1e-5, err_msg=label)
        assert state["counts"].tolist() == [STEPS, STEPS], label
        assert all(theirs == by_rank[0] for theirs in by_rank), label


def check_resident_parameters_stay_off_the_host(on_device, on_host, digests):
    toy = Toy(LARGE, 3)
    assert_allclose(on_device, toy.expected(STEPS, clip_norm=500.0)[0], atol=5e-6)
    assert_array_equal(on_host, toy.initial)
    assert len(set(digests)) == 1


def check_overlap_changes_no_bit(overlaps, parameters, plain, across):
    assert overlaps == across
    assert_array_equal(parameters, plain["many buckets"][1]["parameters"])


def check_compression_is_close(losses, state, plain, across):
    plain_losses, plain_state, _ = plain["many buckets"]
    assert_allclose(state["parameters"], plain_state["parameters"], atol=2e-3)
    assert losses[0] == pytest.approx(plain_losses[0], rel=1e-6), "the loss travels uncompressed"
    assert np.array_equal(state["parameters"], plain_state["parameters"]) != across


def check_replicas_mix_as_specified(results, ranks):
    alone = np.eye(ranks)
    ring = np.minimum(1, alone + np.roll(alone, 1, 0) + np.roll(alone, -1, 0))
    mixings = {
        "neighbors": lambda step: ring / ring.sum(axis=1),
        "local-sgd": lambda step: np.full_like(alone, 1 / ranks) if step == 3 else alone,
    }
    for name, mixing in mixings.items():
        consensus, spread, state_inside, state_after = results[name]
        replicas = Toy().expected_replicas(STEPS, ranks, mixing)
        mean = replicas.mean(axis=0)
        assert_allclose(consensus, mean, atol=5e-6, err_msg=name)
        distance = np.linalg.norm(replicas - mean) / np.sqrt(ranks)
        assert spread == pytest.approx(distance / np.linalg.norm(mean), abs=1e-6), name
        for state in (state_inside, state_after):
            assert_allclose(state["replicas/parameters"], replicas, atol=5e-6, err_msg=name)
            assert_allclose(state["parameters"], mean, atol=5e-6, err_msg=name)


def check_resume_is_bit_for_bit(results):
    for name, (unbroken, half_way, resumed) in results.items():
        assert not np.array_equal(unbroken["parameters"], half_way["parameters"])
        assert unbroken.keys() == resumed.keys()
        for key in unbroken:
            assert_array_equal(resumed[key], unbroken[key], err_msg=f"{name}: {key}")


def check_resume_with_other_ranks(results):
    expected = Toy().expected(STEPS)[0]
    for name in NAMES:
        assert results[name]["counts"][0] == STEPS
    for name in ("allreduce", "parameter-server"):
        assert_allclose(results[name]["parameters"], expected, atol=5e-6)
    for name in ("neighbors", "local-sgd"):
        assert_allclose(results[name]["parameters"], expected, atol=0.03)


def check_all_ranks_stop_together(results, ranks):
    latest = {"neighbors": 2 + max(1, ranks // 2), "local-sgd": 4, "batched-server": 10}
    for name, (steps, stops_again) in results.items():
        assert len(set(steps)) == 1, name
        assert 3 <= steps[0] <= latest.get(name, 3), name
        assert not stops_again, name


def check_staleness_is_bounded(most_missed, updates, parameters, ranks):
    assert most_missed <= 2
    assert (most_missed > 0 and updates > 60) or ranks == 1, "ranks did not run ahead of each other"
    assert np.abs(parameters - Toy().centre)[1:].max() < 0.2


def check_exchanges(summed, rows, received, facts, ranks, window):
    expected = np.arange(300_001) + np.arange(ranks)[:, None]
    assert_array_equal(rows, expected)
    assert_array_equal(summed, expected.sum(axis=0))
    assert received == [[(rank - 1) % ranks, ranks - 1 - rank] for rank in range(ranks)]
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    windows = [min(window, ranks - rank // window * window) for rank in range(ranks)]
    assert facts == [[rank, ranks, [ranks], threads, windows[rank]] for rank in range(ranks)]
