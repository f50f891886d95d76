"""Arguments that a rule left unread: an error where Caffe2 reads them, and otherwise at most a warning."""

import functools
import json
from importlib import resources

from devplace.errors import suggestion
from devplace.export.context import OpContext
from devplace.export.rules import Rule
from devplace.placement.kernels import kernels_of

# Caffe2's Python helpers put these on operators of every type. They tune kernels or steer the backward pass.
_WITHOUT_EFFECT = frozenset(
    {
        "allow_broadcast_fastpath",
        "cudnn_exhaustive_search",
        "cudnn_state",
        "deterministic",
        "enable_tensor_core",
        "exhaustive_search",
        "float16_compute",
        "force_algo",
        "force_algo_dgrad",
        "force_algo_fwd",
        "force_algo_wgrad",
        "net_pos",
        "no_gradient_to_input",
        "shared_buffer",
        "training_mode",
        "use_cudnn",
        "ws_nbytes_limit",
    }
)
_SET_EVERYWHERE = frozenset({"order", "is_test"})


def check_engine(op: OpContext) -> None:
    """Some engines quantise or round, also for float operators. Caffe2 passes over one that lacks the operator."""
    for engine in op.source.engine.split(","):
        if engine.startswith(("DNNLOWP", "FAKE_")) and (
            op.type.startswith("Int8") or engine in kernels_of("cpu").engines.get(op.type, ())
        ):
            raise op.error(
                f"its engine, {engine}, has other arithmetic than the default one, and is not supported. "
                "Convert the float net that it was made from."
            )


def check_unread(op: OpContext, rule: Rule) -> None:
    unread = [name for name in op.source.args if name not in {*op.handled, *rule.ignores, *_WITHOUT_EFFECT}]
    read_by_caffe2 = _caffe2_arguments().get(op.source.type) if unread else None
    for name in unread:
        if read_by_caffe2 is None and name not in _SET_EVERYWHERE:
            raise op.error(f"its rule does not read the argument {name!r}. Read it there, or list it as ignored.")
        if name in (read_by_caffe2 or ()):
            raise op.error(f"its argument {name!r} is not supported. Remove it if it has its default value.")
        if name not in _SET_EVERYWHERE:
            op.warn(f"the argument {name!r} is ignored, as Caffe2 ignores it.{suggestion(name, op.handled)}")


@functools.cache
def _caffe2_arguments() -> dict[str, list[str]]:
    table: dict[str, list[str]] = json.loads(
        resources.files("devplace.schemas").joinpath("caffe2_arguments.json").read_bytes()
    )
    return table
