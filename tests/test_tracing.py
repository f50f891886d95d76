import json
import threading

import numpy as np
import pytest

from devplace import tracing
from devplace.errors import UsageError


def spans(trace):
    return [event for event in json.loads(trace.to_json())["traceEvents"] if event["ph"] == "X"]


def test_only_what_happens_while_recording_is_kept():
    with tracing.span("before"), tracing.record(rank=3) as trace, tracing.span("during", "data", rows=np.int64(4)):
        tracing.instant("hit", "cache")
    with tracing.span("after"):
        pass
    (event,) = spans(trace)
    assert (event["name"], event["cat"], event["pid"], event["args"]) == ("during", "data", 3, {"rows": "4"})
    assert [event["name"] for event in trace.events if event["ph"] == "i"] == ["hit"]


def test_threads_get_named_tracks_and_a_failed_span_is_kept():
    def fail():
        with pytest.raises(KeyError), tracing.span('<b>"odd"\n'):
            raise KeyError

    with tracing.record() as trace:
        worker = threading.Thread(target=fail, name="loader")
        worker.start()
        worker.join()
    (event,) = spans(trace)
    assert (event["name"], event["tid"]) == ('<b>"odd"\n', worker.native_id)
    assert {"name": "loader"} in [event["args"] for event in trace.events if event["name"] == "thread_name"]


def test_totals_leave_out_inner_spans_and_add_up_ranks():
    first, second = tracing.Trace(0), tracing.Trace(1)
    second_ns = 10**9
    first.add("step", "train", 0, 10 * second_ns, {})
    first.add("Conv a", "operator", second_ns, 3 * second_ns, {"type": "Conv"})
    first.add("Conv b", "operator", 3 * second_ns, 7 * second_ns, {"type": "Conv"})
    second.add("step", "train", 2 * second_ns, 3 * second_ns, {})
    first.merge(json.loads(json.dumps(second.events)))
    assert first.totals() == [("operator", "Conv", 2, 6.0), ("train", "step", 2, 5.0)]


def test_a_trace_is_bounded_and_recordings_do_not_nest(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_EVENTS", 10)
    with tracing.record() as trace:
        for _ in range(50):
            tracing.instant("tick")
        with pytest.raises(UsageError, match="already"), tracing.record():
            pass
    assert len(trace.events) == 10
    assert tracing.active() is None
