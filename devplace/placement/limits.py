"""Why an operator cannot run on a device, or would compute something else there."""

from collections.abc import Callable, Mapping

from devplace.net import Op
from devplace.placement.boundary import depends_on_names
from devplace.placement.contents import Content, reads_float32, result_of
from devplace.placement.kernels import kernels_of

# Every other engine, such as DNNLOWP or GREEDY, changes the results.
_SPEED_ENGINES = frozenset({"DEPTHWISE_3x3", "EIGEN", "NNPACK", "SIMD"})

_HOST_WORK = frozenset(
    {
        *("AtomicIter", "Iter", "CheckCounterDone", "CountDown", "CountUp", "ResetCounter", "RetrieveCount"),
        *("CloseBlobsQueue", "DequeueBlobs", "EnqueueBlobs", "SafeDequeueBlobs", "SafeEnqueueBlobs", "ImageInput"),
        *("TensorProtosDBInput", "Python", "PythonGradient", "PythonDLPack", "PythonDLPackGradient"),
        *("Allgather", "Allreduce", "Barrier", "Broadcast", "Reduce", "ReduceScatter", "ReceiveTensor", "SendTensor"),
        *("CloneCommonWorld", "DestroyCommonWorld", "RecurrentNetworkBlobFetcher"),
    }
)


def obstacle(op: Op, kind: str, contents: Mapping[str, Content]) -> str | None:
    """The reason to keep `op` off devices of this kind, or None."""
    if op.type not in kernels_of(kind).kernels:
        return f"no {kind} kernel"
    if op.type in _HOST_WORK or depends_on_names(op):
        return "works on the host's files, queues or counters"
    if Content.HOST_ONLY in (result_of(op, contents), *map(contents.get, op.inputs)):
        return f"works on {Content.HOST_ONLY.value}"
    for engine in op.engine.split(","):
        if engine in kernels_of("cpu").engines.get(op.type, ()) and (
            engine not in _SPEED_ENGINES or op.args.get("activation", "identity") != "identity"
        ):
            return f"its results depend on the CPU's {engine} engine"
    return _ideep_obstacle(op, contents) if kind == "ideep" else None


def _ideep_obstacle(op: Op, contents: Mapping[str, Content]) -> str | None:
    if op.type in kernels_of("ideep").wrapped and set(op.inputs).isdisjoint(op.outputs):
        return None
    if not reads_float32(op, contents):
        return "ideep holds only float32, and its data is not known to be that"
    if op.args.get("order", "NCHW") != "NCHW":
        return "the ideep kernel takes only NCHW"
    limit = _IDEEP_LIMITS.get(op.type.removesuffix("Gradient"))
    unsupported = limit and limit(op)
    return f"the ideep kernel does not take {unsupported}" if unsupported else None


def _axis_limit(op: Op) -> str | None:
    return "a negative axis" if op.args.get("axis", 0) < 0 else None


_IDEEP_LIMITS: dict[str, Callable[[Op], str | None]] = {
    "Concat": _axis_limit,
    "Split": _axis_limit,
}
