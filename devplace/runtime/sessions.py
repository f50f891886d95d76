"""ONNX Runtime sessions that run where they were asked to, and can say where each node went."""

import ctypes
import functools
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devplace import tracing
from devplace.arguments import require
from devplace.devices import CPU, Device, backend_of
from devplace.devices.forks import after_fork
from devplace.errors import DeviceError, DevplaceError, DevplaceWarning, RunError, UsageError
from devplace.runtime import profiles, providers
from devplace.runtime.bindings import Binding
from devplace.runtime.device_tensors import Tensor
from devplace.runtime.engine import failing_node, ort, plain_message
from devplace.runtime.plan import Assignment, Plan
from devplace.tensors import Array

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

# Fusions that run before nodes are given to devices, and so ignore pins; by the operators that each one merges.
_EARLY_FUSIONS = {
    "ConvAddFusion": ("Conv", "Add"),
    "ConvMulFusion": ("Conv", "Mul"),
    "ConvBNFusion": ("Conv", "BatchNormalization"),
    "MatMulAddFusion": ("MatMul", "Add"),
    "MatMul_BatchNormalization_Fusion": ("MatMul", "BatchNormalization"),
    "GemmSumFusion": ("Gemm", "Sum"),
    "GemmTransposeFusion": ("Gemm", "Transpose"),
    "Pad_Fusion": ("Pad", "Conv", "MaxPool", "AveragePool"),
    "FuseReluClip": ("Relu", "Clip"),
    "DivMulFusion": ("Div", "Mul"),
    "NotWhereFusion": ("Not", "Where"),
    "ReluQuantRewrite": ("Relu", "QuantizeLinear"),
    "ClipQuantRewrite": ("Clip", "QuantizeLinear"),
    "LayerNormFusionL1": ("ReduceMean", "Sub", "Pow", "Sqrt", "Div", "Mul", "Add"),
    "GeluFusionL1": ("Erf", "Div", "Mul", "Add"),
    "TransposeOptimizer": ("Transpose",),
}


@dataclass(frozen=True)
class SessionSettings:
    """How a session runs. None of it changes the graph."""

    device: Device = CPU
    threads: int | None = None
    spin: bool = True
    cuda_stream: int | None = None
    pooled: bool = False
    """Its working memory on the host comes from one pool of the process. That suits sessions that take turns."""

    def __post_init__(self) -> None:
        require("threads", self.threads, Integral | None, "a whole number")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"cannot run on {self.threads} threads. Give 1 or more, or leave it out to use each core.")


def open_session(
    model: "ir.Model | onnx.ModelProto",
    device: str | Device = CPU,
    *,
    threads: int | None = None,
    fallback: Iterable[str] = (),
    spin: bool = True,
) -> "Session":
    """A session for `model`, which is left as it is. Its pins hold, and `fallback` adds more.

    Idle threads `spin` while they wait for work, which is faster unless other processes need the cores. A session that
    is opened while a trace is being recorded puts its operators on it.
    """
    from devplace.runtime.preparation import prepare, serialized

    settings = SessionSettings(providers.require(device), threads, spin)
    pinned, plan = prepare(model, settings.device, fallback)
    with serialized(pinned) as content:
        session = Session(content, plan, settings)
    session.warn_of_surprises()
    return session


class Session:
    """A loaded model. `run` may be called from many threads at once."""

    def __init__(
        self,
        content: bytes | Path,
        plan: Plan,
        settings: SessionSettings,
        *,
        optimized: bool = False,
        save_optimized: Path | None = None,
    ) -> None:
        """`optimized` says that `content` is what `save_optimized` once wrote."""
        self.plan = plan
        self.device = settings.device
        self.inputs = plan.inputs
        self.outputs = plan.outputs
        self.guard = providers.guard(self.device)
        self._output_names = list(plan.outputs)
        options = _options(settings, optimized, save_optimized)
        if trace := tracing.active():
            folder = tempfile.mkdtemp(prefix="devplace-")
            weakref.finalize(trace, shutil.rmtree, folder, ignore_errors=True)
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        with self.guard, tracing.span("open session", device=self.device):
            self.ort_session = self._load(content, options, settings)
        after_fork(self.ort_session, _keep_for_ever)
        if trace:
            trace.collect_at_end(lambda: profiles.collect(self.ort_session, plan, trace))
        self.assignment = self._read_assignment()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Every output, in new arrays on the host."""
        try:
            with self.guard:
                return dict(zip(self._output_names, self.ort_session.run(self._output_names, inputs), strict=True))
        except Exception as error:
            raise self.failure(error) from error

    def bind(
        self, inputs: Mapping[str, Tensor] | None = None, outputs: Mapping[str, Tensor | Device] | None = None
    ) -> Binding:
        """A binding to this memory, which can be run any number of times."""
        return Binding(self).bind(inputs, outputs)

    def warn_of_surprises(self) -> None:
        """Warn of fallback entries that matched nothing, and of a device that was given no work."""
        for entry in self.plan.unmatched:
            message = f"the fallback entry {entry!r} matches no operator. Check its spelling."
            warnings.warn(message, DevplaceWarning, stacklevel=3)
        if self.device != CPU and set(self.assignment.counts) == {str(CPU)}:
            message = f"no node runs on {self.device}: each is pinned to the CPU or has no kernel there."
            warnings.warn(message, DevplaceWarning, stacklevel=3)

    def failure(self, error: Exception) -> DevplaceError:
        """An error of a run, in the terms of the source net."""
        message, remedy = plain_message(error), "Check the inputs' shapes and values."
        if "Failed to allocate" in message or "bad_alloc" in message:
            remedy = "Use a smaller input or batch."
        elif self.device != CPU and "NOT_IMPLEMENTED" in str(error):
            remedy = f"Keep it on the CPU with --fallback. {backend_of(self.device).remedy}".strip()
        return RunError(f"{self._culprit(error)} failed: {message}. {remedy}")

    def _culprit(self, error: Exception) -> str:
        name, kernel = failing_node(error)
        node = self.plan.origin(name, kernel)
        return f"the operator {node.source}" if node else f"the node {name!r}" if name else "the model"

    def _load(self, content: bytes | Path, options: Any, settings: SessionSettings) -> Any:
        backend = backend_of(self.device)
        pinned = {node.op_type for node in self.plan.nodes if node.reason}
        if pinned:
            options.add_session_config_entry("session.layer_assignment_settings", "cpu(=cpu)")
        stream = {"has_user_compute_stream": "1", "user_compute_stream": str(settings.cuda_stream)}
        try:
            session = ort.InferenceSession(
                content,
                options,
                providers.attach(options, self.device, {} if settings.cuda_stream is None else stream),
                enable_fallback=False,
                read_config_from_model=False,
                disabled_optimizers=[name for name, merged in _EARLY_FUSIONS.items() if pinned.intersection(merged)],
            )
        except Exception as error:
            raise RunError(
                f"ONNX Runtime {ort.__version__} cannot load {self._culprit(error)} on {self.device}: "
                f"{plain_message(error)}. Check that the model is valid, and that this version has its operators."
            ) from error
        if backend.provider not in session.get_providers():
            raise DeviceError(
                f"cannot run on {self.device}: ONNX Runtime could not start its {backend.provider}. "
                f"{backend.remedy or 'Check its libraries.'} Or choose the device cpu."
            )
        return session

    def _read_assignment(self) -> Assignment:
        device = str(self.device)
        if self.device == CPU:
            return Assignment.compare(self.plan, device, {node.name: device for node in self.plan.nodes})
        actual = {
            node.name: str(CPU) if part.ep_name == providers.CPU_PROVIDER else device
            for part in self.ort_session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }
        for node in self.plan.nodes:
            if node.reason and actual.get(node.name) == device:
                raise DeviceError(
                    f"ONNX Runtime put the operator {node.source} on {device}, though it is pinned to the CPU. "
                    "Take it off the fallback list, or choose the device cpu."
                )
        return Assignment.compare(self.plan, device, actual)


def _keep_for_ever(ort_session: object) -> None:
    """Freeing a session, even as Python exits, waits for its threads, and a forked child does not have them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(ort_session))


def _options(settings: SessionSettings, optimized: bool, save_optimized: Path | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Errors come as exceptions, and the assignment is read back.
    options.intra_op_num_threads = settings.threads or providers.default_threads()
    entries = {"session.intra_op.allow_spinning": str(int(settings.spin))}
    if settings.device != CPU:
        entries["session.record_ep_graph_assignment_info"] = "1"
    if settings.pooled:
        _register_pool()
        entries["session.use_env_allocators"] = "1"
        # A pattern is a second allocation of all that the first run used.
        options.enable_mem_pattern = False
    if optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_optimized:
        options.optimized_model_filepath = str(save_optimized)
        # Weights in a file of their own are mapped instead of parsed, and may pass 2 GB.
        entries["session.optimized_model_external_initializers_file_name"] = f"{save_optimized.name}.data"
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


@functools.cache
def _register_pool() -> None:
    host = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(host, None)
