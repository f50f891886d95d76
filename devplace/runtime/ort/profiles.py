"""Moving ONNX Runtime's own profile of a session onto the timeline."""

import json
from pathlib import Path
from typing import Any

from devplace.runtime.ort.plan import ModelPlan
from devplace.tracing import Trace

_COPIES = {"MemcpyToHost": "to host", "MemcpyFromHost": "to device"}


def collect(ort_session: Any, plan: ModelPlan, trace: Trace) -> None:
    """End the session's profile, and add a span for each node that ran, named after its source operator."""
    origin_ns = ort_session.get_profiling_start_time_ns()
    try:
        events = json.loads(Path(ort_session.end_profiling()).read_bytes(), strict=False)
    except (OSError, ValueError):
        return  # The timeline keeps devplace's own spans, and the run its results.
    for event in events:
        if event.get("cat") != "Node" or not event["name"].endswith("_kernel_time"):
            continue
        name, details = event["name"].removesuffix("_kernel_time"), event["args"]
        kernel = details.get("op_name", "")
        args = {"node": name, "kernel": kernel, "provider": details.get("provider", "")}
        if kernel in _COPIES:
            name, category = _COPIES[kernel], "copy"
            args["bytes"] = int(details.get("output_size", 0))
        else:
            node, category = plan.origin(name, kernel), "operator"
            name = f"{node.source_type} {node.source_name}" if node else kernel
            args["type"] = node.source_type if node else kernel
        start_ns = origin_ns + event["ts"] * 1000
        trace.add(name, category, start_ns, start_ns + event["dur"] * 1000, args, thread=event["tid"])
