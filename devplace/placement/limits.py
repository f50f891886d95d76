"""Why an operator cannot run on a device, or would compute something else there."""

from collections.abc import Mapping

from devplace.net import Op
from devplace.placement.boundary import depends_on_names
from devplace.placement.contents import Content, result_of
from devplace.placement.ideep import Surroundings, ideep_obstacle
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


def obstacle(op: Op, kind: str, contents: Mapping[str, Content], around: Surroundings | None = None) -> str | None:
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
    return ideep_obstacle(op, contents, around or Surroundings()) if kind == "ideep" else None
