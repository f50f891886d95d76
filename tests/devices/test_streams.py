import asyncio
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from devplace.devices import Device, Stream, current_device, current_stream, stream
from devplace.errors import UsageError

PATIENCE = 60


def test_work_runs_in_order():
    seen = []
    with Stream() as queue:
        futures = [queue.submit(seen.append, number) for number in range(500)]
    assert seen == list(range(500))
    assert all(future.done() for future in futures)


def test_streams_overlap_each_other_and_the_caller():
    meeting = threading.Barrier(3, timeout=PATIENCE)
    futures = [Stream().submit(meeting.wait) for _ in range(2)]
    assert {meeting.wait(), *(future.result() for future in futures)} == {0, 1, 2}


@pytest.mark.parametrize("by", ["event", "stream"])
def test_waiting_holds_back_the_stream_and_not_the_caller(by):
    producer, consumer, gate, seen = Stream(), Stream(), threading.Event(), []
    producer.submit(gate.wait, PATIENCE)
    producer.submit(seen.append, "made")
    event = producer.record_event()
    consumer.wait_event(event) if by == "event" else consumer.wait_stream(producer)
    consumer.submit(seen.append, "used")
    with pytest.raises(TimeoutError):
        consumer.synchronize(timeout=0.05)
    assert (seen, event.query(), consumer.query()) == ([], False, False)
    gate.set()
    consumer.synchronize()
    assert (seen, event.query(), consumer.query()) == (["made", "used"], True, True)


def test_an_error_surfaces_on_the_future_and_at_one_synchronisation():
    queue = Stream()
    failed, later = queue.submit(lambda: 1 / 0), queue.submit(int, "7")
    with pytest.raises(ZeroDivisionError):
        queue.synchronize()
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert later.result() == 7
    with pytest.raises(ValueError, match="literal"):
        queue.call(int, "x")
    queue.synchronize()


def test_waiting_work_can_be_cancelled_and_a_full_queue_blocks():
    queue, gate, running, seen = Stream(max_pending=1), threading.Event(), threading.Event(), []
    queue.submit(lambda: (running.set(), gate.wait(PATIENCE)))
    running.wait(PATIENCE)
    assert queue.submit(seen.append, "cancelled").cancel()
    blocked = threading.Thread(target=queue.submit, args=(seen.append, "late"))
    blocked.start()
    blocked.join(0.05)
    assert blocked.is_alive()
    gate.set()
    blocked.join()
    queue.close()
    assert seen == ["late"]
    with pytest.raises(UsageError, match="closed"):
        queue.submit(print)


def test_scopes_nest_and_belong_to_their_thread():
    outer, inner, elsewhere = Stream(), Stream("cuda:1"), []
    with stream(outer):
        with stream(inner):
            assert (current_stream(), current_device()) == (inner, Device("cuda", 1))
            thread = threading.Thread(target=lambda: elsewhere.append(current_stream()))
            thread.start()
            thread.join()
        assert current_stream() is outer
    assert (current_stream(), elsewhere) == (None, [None])


def test_work_can_use_its_own_stream_without_waiting_for_itself():
    queue = Stream()

    def work():
        queue.synchronize()
        return current_stream().call(int, "3")

    assert queue.submit(work).result(PATIENCE) == 3


def test_a_future_can_be_awaited():
    async def main():
        return await Stream().submit(int, "5")

    assert asyncio.run(main()) == 5


def test_queued_work_ends_before_the_process_does():
    script = "import time, devplace; s = devplace.Stream(); s.submit(time.sleep, 0.2); s.submit(print, 'written')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "written\n"


@pytest.mark.parametrize(
    "given",
    [64, SimpleNamespace(cuda_stream=64), SimpleNamespace(ptr=64), SimpleNamespace(__cuda_stream__=lambda: (0, 64))],
)
def test_a_cuda_stream_is_wrapped_in_any_library_s_form(given):
    assert Stream("cuda:0", cuda_stream=given).cuda_stream == 64
    with pytest.raises(UsageError, match="cannot wrap"):
        Stream("cpu", cuda_stream=given)
