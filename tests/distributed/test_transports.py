import re

import pytest

from devplace.distributed.transports import TRANSPORTS, candidates, plan_transport
from devplace.errors import TrainingError, UsageError
from tests.support.cuda_stub import Usage, cuda_calls
from tests.support.exchanging_rank import BUCKETS, STEPS
from tests.support.mpi import PYTHON, run_ranks
from tests.support.nccl_stub import exchange_environment

GRADIENT_BYTES = 4 * sum(BUCKETS)


def exchange(tmp_path, *choices, ranks=2, gpus=2, stall=60, status=0, **libraries):
    variables = exchange_environment(gpus=gpus, log=tmp_path / "log", **libraries)
    command = [*PYTHON, "-m", "tests.support.exchanging_rank", gpus, stall, *choices]
    result = run_ranks(ranks, *command, environment=variables, status=status)
    assert [call for call in cuda_calls(tmp_path / "log") if call.kind == "illegal"] == []
    return result


def outcomes_and_warnings(result):
    first, *others = result.json
    assert all(other == {"outcomes": first["outcomes"], "warnings": []} for other in others)
    return first["outcomes"], first["warnings"]


def test_every_transport_sums_and_only_the_last_goes_through_the_host(tmp_path):
    result = exchange(tmp_path, "auto", "mpi", "host", ranks=3, gpus=3, aware_mpi=True)
    assert outcomes_and_warnings(result) == (["nccl", "mpi", "host"], [])
    calls = [call for call in cuda_calls(tmp_path / "log") if call.gpu == 2]
    for library in ("nccl", "mpi"):
        sizes = [call.bytes for call in calls if call.kind == "allreduce" and call.detail == library]
        assert sizes[2:] == [4 * count for count in BUCKETS if count] * STEPS
    # The script itself downloads each step's sums.
    through_pinned = Usage.of([call for call in calls if "pinned" in call.detail]).downloaded
    assert through_pinned // GRADIENT_BYTES == 3 * STEPS + STEPS


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"fault": "wrong"}, "on rank 1, its sums of known values differ"),
        ({"fault": "refuse", "stall": 6}, "on rank 0, it gave no answer in 2 s; on rank 1, NCCL failed on cuda:1"),
        ({"fault": "hang", "stall": 6}, "it gave no answer in 2 s"),
        ({"gpus": 1}, "NCCL failed on cuda:0 with InvalidUsage"),
    ],
)
def test_a_broken_nccl_is_named_and_passed_over_unless_it_was_asked_for(tmp_path, trouble, reason):
    choices = ["auto", *["nccl"] * ("stall" not in trouble)]
    (used, *refusals), (warning,) = outcomes_and_warnings(exchange(tmp_path, *choices, **trouble))
    assert used == "host"
    assert warning.startswith("the GPUs exchange through pinned host memory and MPI, which is slower.")
    assert all(refusal.startswith("the GPUs cannot exchange gradients.") for refusal in refusals)
    for text in (warning, *refusals):
        assert f"NCCL does not work: {reason}" in text
        assert text.count("NCCL_DEBUG=INFO") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", r"the job stalled: rank \d waited in an allreduce through NCCL"),
        ("fail", "rank 1: NCCL failed on cuda:1 with RemoteError .*network error.*NCCL_DEBUG"),
    ],
)
def test_trouble_in_a_later_step_ends_the_job_with_one_message(tmp_path, fault, message):
    said = exchange(tmp_path, "auto", fault=fault, fault_from=5, stall=6, status=1).err
    assert len(re.findall("error: ", said)) == 1
    assert re.search(message, said)
    assert "Traceback" not in said


def test_a_plan_names_the_transport_and_what_it_lacks(monkeypatch):
    monkeypatch.setattr(TRANSPORTS["nccl"], "obstacle", lambda: "it is absent")
    assert plan_transport().startswith("pinned host memory and MPI, because it is absent and only the ranks")
    monkeypatch.setenv("DEVPLACE_TRANSPORT", "nccl")
    assert plan_transport("host") == "pinned host memory and MPI"
    with pytest.raises(TrainingError, match="cannot exchange through NCCL: it is absent"):
        plan_transport()
    monkeypatch.setenv("DEVPLACE_TRANSPORT", "gloo")
    with pytest.raises(UsageError, match=r"DEVPLACE_TRANSPORT is 'gloo'\. Choose auto, nccl, mpi, host"):
        candidates()
