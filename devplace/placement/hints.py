"""The pass that fits engines and tuning arguments to an operator's device."""

from dataclasses import replace

from devplace.net import Model, Op
from devplace.placement.kernels import kernels_of
from devplace.placement.options import device_of, map_model_ops, with_explicit_options
from devplace.placement.request import Request

_CUDNN_ARGUMENTS = (
    *("use_cudnn", "use_gpu_engine", "cudnn_exhaustive_search", "cudnn_state", "exhaustive_search", "deterministic"),
    *("ws_nbytes_limit", "enable_tensor_core", "force_algo", "force_algo_fwd", "force_algo_dgrad", "force_algo_wgrad"),
)
_KINDS_THAT_READ = {
    **dict.fromkeys(_CUDNN_ARGUMENTS, ("cuda", "hip")),
    **dict.fromkeys(("algo", "convolution_transform_strategy"), ("cpu",)),
    **dict.fromkeys(("conv_algorithm", "training_mode"), ("ideep",)),
}
# For inference, oneDNN may pick a channels-last layout, which CopyIDEEPToCPU then copies as if it were NCHW.
_NEED_TRAINING_MODE = ("Conv", "ConvFusion", "ConvGradient", "ConvTranspose", "ConvTransposeGradient")
_CPU_DEFAULT_SLOPE = 0.01


def fit_hints(model: Model, request: Request) -> Model:
    """Drop the engines and tuning arguments that Caffe2 has for other devices, and set those that ideep needs.

    Args:
        model: A Caffe2 model. It is not changed.
        request: What the placement is asked to do.

    Returns:
        The model with engines and arguments that fit its devices.
    """
    return map_model_ops(with_explicit_options(model), _fitted)


def _fitted(op: Op) -> Op:
    kind = device_of(op).kind
    if op.type not in kernels_of(kind).kernels:
        return op  # A user's own operator may read anything.
    if kind == "ideep" and op.type in _NEED_TRAINING_MODE:
        op = op.with_args(training_mode=1)
    if kind == "ideep" and op.type.startswith("LeakyRelu") and "alpha" not in op.args:
        op = op.with_args(alpha=_CPU_DEFAULT_SLOPE)
    known = kernels_of(kind).engines.get(op.type, ())
    engine = ",".join(engine for engine in op.engine.split(",") if engine in known)
    dropped = {argument.name for argument in op.arguments if kind not in _KINDS_THAT_READ.get(argument.name, (kind,))}
    if op.type == "Do" and any(device_of(inner).kind == "ideep" for net in op.nested_nets for inner in net.walk()):
        dropped.add("copy_external_blobs")  # It only serves gradients, and fails on an ideep tensor.
    if engine == op.engine and not dropped:
        return op
    return replace(op, engine=engine, arguments=tuple(old for old in op.arguments if old.name not in dropped))
