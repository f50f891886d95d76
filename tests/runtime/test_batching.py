import asyncio
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed, wait

import numpy as np
import pytest

from devplace import batched
from devplace.errors import UsageError
from devplace.runtime import Batcher, batching

FOREVER = 3600
PATIENCE = 60


class Recorder:
    """Doubles its items, and notes each batch."""

    def __init__(self, is_open=True):
        self.batches, self.gate, self.entered = [], threading.Event(), threading.Event()
        if is_open:
            self.gate.set()

    def __call__(self, items):
        self.entered.set()
        self.gate.wait(PATIENCE)
        self.batches.append(items)
        return [item * 2 for item in items]


def test_a_full_batch_goes_at_once_and_closing_drains_the_rest():
    function = Recorder()
    with Batcher(function, max_batch=4, max_delay=FOREVER) as double:
        futures = [double(number) for number in range(10)]
        assert futures[7].result(PATIENCE) == 14
        assert not futures[8].done()
    assert function.batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert [future.result(0) for future in futures] == list(range(0, 20, 2))
    with pytest.raises(UsageError, match="closed"):
        double(1)


def test_a_lone_call_goes_after_the_delay_and_again_after_an_idle_spell():
    double = batched(Recorder())
    assert double(1).result(PATIENCE) == 2
    for thread in threading.enumerate():
        if thread is double._worker:
            thread.join(PATIENCE)
    assert double(2).result(PATIENCE) == 4


def test_callers_that_wait_for_their_answers_are_not_kept_for_the_delay_once_all_are_back(monkeypatch):
    monkeypatch.setattr(batching, "_RETURN_SECONDS", FOREVER)
    function = Recorder()
    with Batcher(function, max_delay=0.2) as double:
        wait([double(number) for number in range(3)], PATIENCE)
        double._max_delay = FOREVER
        with ThreadPoolExecutor(3) as pool:
            answers = pool.map(lambda number: [double(number).result(PATIENCE) for _ in range(20)], range(3))
            assert list(answers) == [[0] * 20, [2] * 20, [4] * 20]
    assert [sorted(batch) for batch in function.batches] == [[0, 1, 2]] * 21


def test_a_later_call_is_kept_for_the_delay_again(monkeypatch):
    monkeypatch.setattr(batching, "_RETURN_SECONDS", 0)
    with Batcher(Recorder(), max_delay=0) as double:
        double(1).result(PATIENCE)
        double._max_delay = FOREVER
        assert wait([double(2)], 0.05).not_done


def test_items_are_grouped_by_shape_and_counted_by_size():
    function = Recorder()
    with Batcher(function, max_delay=FOREVER) as double:
        for length in (2, 3, 2, 3, 2):
            double(np.zeros(length))
    assert [[len(item) for item in batch] for batch in function.batches] == [[2, 2, 2], [3, 3]]
    function = Recorder()
    with Batcher(function, max_batch=5, max_delay=FOREVER, size=int) as double:
        wait([double(size) for size in (2, 3, 9, 4, 5)], PATIENCE)
    assert function.batches == [[2, 3], [9], [4], [5]]


def test_a_bad_item_fails_alone():
    with batched(max_delay=FOREVER)(lambda items: [1 / item for item in items]) as invert:
        futures = [invert(number) for number in (1, 2, 0, 4, None)]
    assert [type(future.exception()).__name__ for future in futures[2::2]] == ["ZeroDivisionError", "TypeError"]
    assert [futures[index].result() for index in (0, 1, 3)] == [1, 0.5, 0.25]
    assert futures[4].exception().__context__ is None


def test_a_function_that_loses_results_is_an_error():
    assert "0 results for 1 items" in str(batched(lambda items: [])(1).exception(PATIENCE))


def test_a_cancelled_call_is_not_run():
    function = Recorder()
    with Batcher(function, max_delay=FOREVER) as double:
        futures = [double(number) for number in range(3)]
        assert futures[1].cancel()
    assert function.batches == [[0, 2]]
    assert not wait(futures, 0).not_done


def test_a_call_blocks_only_while_the_queue_is_full_and_takes_no_thread():
    function = Recorder(is_open=False)
    with Batcher(function, max_batch=1, max_pending=50) as double:
        double(0)
        function.entered.wait(PATIENCE)
        threads = set(threading.enumerate())
        for number in range(1, 51):
            double(number)
        assert set(threading.enumerate()) <= threads
        blocked = threading.Thread(target=double, args=(51,))
        blocked.start()
        blocked.join(0.05)
        assert blocked.is_alive()
        function.gate.set()
        blocked.join()
    assert function.batches == [[number] for number in range(52)]


def test_a_callback_can_submit_to_a_full_queue():
    function, chained = Recorder(is_open=False), []
    double = Batcher(function, max_batch=1, max_pending=1)
    double(1).add_done_callback(lambda future: chained.append(double(future.result())))
    function.entered.wait(PATIENCE)
    last = double(5)
    function.gate.set()
    assert (last.result(PATIENCE), chained[0].result(PATIENCE)) == (10, 4)


def test_it_decorates_methods_and_serves_asyncio():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @batched(max_batch=2, max_delay=FOREVER)
        def scale(self, items):
            """Multiply."""
            return [(item * self.factor, len(items)) for item in items]

    async def main(two, ten):
        return await asyncio.gather(two.scale(1), ten.scale(1), two.scale(2), ten.scale(2))

    assert asyncio.run(main(Scaler(2), Scaler(10))) == [(2, 2), (10, 2), (4, 2), (20, 2)]
    assert Scaler.scale.__doc__ == "Multiply."


@pytest.mark.parametrize("limits", [{"max_batch": 0}, {"max_pending": 0}, {"max_delay": -1}, {"max_delay": np.nan}])
def test_limits_are_checked(limits):
    with pytest.raises(UsageError):
        Batcher(list, **limits)


def test_its_futures_behave_as_the_standard_ones():
    function = Recorder(is_open=False)
    double = Batcher(function, max_batch=1)
    running, waiting = double(1), double(2)
    with pytest.raises(TimeoutError):
        running.result(0.01)
    with ThreadPoolExecutor(4) as pool:
        waiters = [pool.submit(future.result, PATIENCE) for future in (running, running, running, waiting)]
        assert waiting.cancel()
        assert isinstance(waiters[3].exception(PATIENCE), CancelledError)
        function.gate.set()
        assert set(as_completed([running, waiting, *waiters], PATIENCE)) >= {running, waiting}
    assert [waiter.result() for waiter in waiters[:3]] == [2, 2, 2]
