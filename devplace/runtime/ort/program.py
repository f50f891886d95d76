"""A model in an ONNX Runtime session, which runs where it was asked to, and can say where each node went."""

import ctypes
import functools
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devplace import kernels, tracing
from devplace.arguments import require, require_precision
from devplace.devices import CPU, Device, backend_of
from devplace.devices.forks import after_fork
from devplace.errors import DeviceError, DevplaceWarning, RunError, UsageError
from devplace.runtime.ort import profiles, providers
from devplace.runtime.ort.binding import Binding
from devplace.runtime.ort.engine import ort, plain_message
from devplace.runtime.ort.gpu_code import missing_code
from devplace.runtime.ort.plan import Assignment, ModelPlan
from devplace.runtime.ort.tensors import Tensor
from devplace.tensors import Array

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

    from devplace.runtime.ort.crossings import Crossings

_LEGACY_STREAM = 1
_LARGEST_GROWTH_BYTES = 256 << 20
# Other providers may compile nodes, and such a graph cannot be saved.
_SAVES_ITS_GRAPH = ("cuda", "webgpu")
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
    """Idle threads poll for work, which is faster unless other processes need the cores."""
    cuda_stream: int | None = None
    pooled: bool = False
    """Its working memory comes from one pool of the process. That suits sessions that take turns, on one stream."""
    precision: str = "float32"
    """Unless it is `float32`, a GPU may round the factors of products to TF32. A `float16` graph has its own casts."""
    deterministic: bool = False
    """Kernels that add in an order of their own give way to slower ones, where ONNX Runtime has these."""
    uses_kernels: bool = False
    """The graph has operators of `devplace.kernels`."""

    def __post_init__(self) -> None:
        require_precision(self.precision)
        require("threads", self.threads, Integral | None, "a whole number")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"cannot run on {self.threads} threads. Give 1 or more, or leave it out to use each core.")


class Program:
    """A model loaded on a device, for inputs of any shapes that it allows. Many threads may `run` it at once.

    One that is loaded while a trace is being recorded puts its operators on it.
    """

    def __init__(
        self,
        content: bytes | Path,
        plan: ModelPlan,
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
        self._guard = providers.guard(self.device)
        self._output_names = list(plan.outputs)
        options = _options(settings, optimized, save_optimized)
        # ONNX Runtime keeps a pattern for every shape that it has seen, and each allocates all that a run uses again.
        options.enable_mem_pattern = not settings.pooled and all(x.nbytes is not None for x in plan.inputs.values())
        if trace := tracing.active():
            folder = tempfile.mkdtemp(prefix="devplace-")
            weakref.finalize(trace, shutil.rmtree, folder, ignore_errors=True)
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        with self._guard, tracing.span("open session", device=self.device):
            self._session = self._load(content, options, settings)
        after_fork(self._session, _keep_for_ever)
        if trace:
            trace.collect_at_end(lambda: profiles.collect(self._session, plan, trace))
        self._placed = None if self.device == CPU else self._read_placement()
        self.inputs_on_device = frozenset[str]() if self.device == CPU else self._on_device("input")
        self.crossings: Crossings | None = None
        """Known for a pooled program on a built-in accelerator."""

    @classmethod
    def of(
        cls,
        model: "ir.Model | onnx.ModelProto",
        device: str | Device = CPU,
        *,
        threads: int | None = None,
        fallback: Iterable[str] = (),
        spin: bool = True,
        pooled: bool = False,
        precision: str = "float32",
        deterministic: bool = False,
        cuda_stream: int | None = None,
    ) -> "Program":
        """Load `model`, which is left as it is. Its pins hold, and `fallback` adds more. See SessionSettings."""
        from devplace.runtime.ort.preparation import prepare, serialized

        settings = SessionSettings(
            providers.require(device), threads, spin, cuda_stream, pooled, precision, deterministic
        )
        pinned, plan = prepare(model, settings.device, fallback)
        settings = replace(settings, uses_kernels=kernels.DOMAIN in pinned.opset_imports)
        with serialized(pinned) as content:
            if not pooled or settings.device.kind not in _SAVES_ITS_GRAPH:
                return cls(content, plan, settings)
            from devplace.runtime.ort.crossings import Crossings

            with tempfile.TemporaryDirectory(prefix="devplace-", ignore_cleanup_errors=True) as folder:
                self = cls(content, plan, settings, save_optimized=(saved := Path(folder, "model.onnx")))
                on_host = plan.inputs.keys() - self.inputs_on_device, plan.outputs.keys() - self._on_device("output")
                self.crossings = Crossings.read(saved, *on_host)
            return self

    @functools.cached_property
    def assignment(self) -> Assignment:
        """Where each node was planned, and where ONNX Runtime put it."""
        placed = {node.name: str(CPU) for node in self.plan.nodes} if self._placed is None else self._placed
        return Assignment.compare(self.plan, str(self.device), placed)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """Every output, in new arrays on the host."""
        try:
            with self._guard:
                return dict(zip(self._output_names, self._session.run(self._output_names, inputs), strict=True))
        except Exception as error:
            raise self.plan.failure(error, self.device) from error

    def bind(
        self, inputs: Mapping[str, Tensor] | None = None, outputs: Mapping[str, Tensor | Device] | None = None
    ) -> Binding:
        """A binding to this memory, which can be run any number of times. A program may have many."""
        return Binding(self._session, self.plan, self.device, self.inputs_on_device).bind(inputs, outputs)

    def _load(self, content: bytes | Path, options: Any, settings: SessionSettings) -> Any:
        backend = backend_of(self.device)
        if self.device.kind == "cuda" and (problem := missing_code(providers.cuda_gpu(self.device))):
            raise DeviceError(f"cannot run on {self.device}: {problem}")
        pinned = {node.op_type for node in self.plan.nodes if node.reason}
        if pinned:
            options.add_session_config_entry("session.layer_assignment_settings", "cpu(=cpu)")
        disabled = [name for name, merged in _EARLY_FUSIONS.items() if pinned.intersection(merged)]
        # It would turn many Slices of one tensor into a Split that has more outputs than a device's kernel can take.
        disabled += ["GatherSliceToSplitFusion"] * (settings.pooled and self.device != CPU)
        try:
            session = ort.InferenceSession(
                content,
                options,
                providers.attach(options, self.device, _cuda_options(settings, self.plan)),
                enable_fallback=False,
                read_config_from_model=False,
                disabled_optimizers=disabled,
            )
        except Exception as error:
            raise RunError(
                f"ONNX Runtime {ort.__version__} cannot load {self.plan.culprit(error)} on {self.device}: "
                f"{plain_message(error)}. Check that the model is valid, and that this version has its operators."
            ) from error
        if backend.provider not in session.get_providers():
            raise DeviceError(
                f"cannot run on {self.device}: ONNX Runtime could not start its {backend.provider}. "
                f"{backend.remedy or 'Check its libraries.'} Or choose the device cpu."
            )
        return session

    def _on_device(self, role: str) -> frozenset[str]:
        values, places = (getattr(self._session, f"get_{role}{what}")() for what in ("s", "_memory_infos"))
        pairs = zip(values, places, strict=True)
        return frozenset(value.name for value, place in pairs if place.name not in ("Cpu", "CudaPinned"))

    def _read_placement(self) -> dict[str, str]:
        device = str(self.device)
        actual = {
            node.name: str(CPU) if part.ep_name == providers.CPU_PROVIDER else device
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }
        for node in self.plan.nodes:
            if node.reason and actual.get(node.name) == device:
                raise DeviceError(
                    f"ONNX Runtime put the operator {node.source} on {device}, though it is pinned to the CPU. "
                    "Take it off the fallback list, or choose the device cpu."
                )
        return actual


def warn_of_surprises(*programs: Program) -> None:
    """Warn of fallback entries that match nothing, and of an idle device, in programs that make up one model."""
    first = programs[0]
    for entry in first.plan.unmatched:
        if all(entry in program.plan.unmatched for program in programs):
            message = f"the fallback entry {entry!r} matches no operator. Check its spelling."
            warnings.warn(message, DevplaceWarning, stacklevel=3)
    if first.device != CPU and {place for program in programs for place in program.assignment.counts} == {str(CPU)}:
        message = f"no node runs on {first.device}: each is pinned to the CPU or has no kernel there."
        warnings.warn(message, DevplaceWarning, stacklevel=3)


def _keep_for_ever(ort_session: object) -> None:
    """Freeing a session, even as Python exits, waits for its threads, and a forked child does not have them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(ort_session))


def _cuda_options(settings: SessionSettings, plan: ModelPlan) -> dict[str, str]:
    if backend_of(settings.device).provider != providers.CUDA_PROVIDER:
        return {}
    # Without TF32, ONNX Runtime also keeps convolutions in float16 off the tensor cores.
    needs_tf32 = settings.precision == "float16" and any(node.op_type.startswith("Conv") for node in plan.nodes)
    options = {"use_tf32": str(int(settings.precision == "tf32" or needs_tf32))}
    if settings.deterministic:
        options["cudnn_conv_algo_search"] = "HEURISTIC"
    if settings.cuda_stream is not None:
        # ONNX Runtime takes 0 for no stream, so the default stream goes by its other name.
        options |= {"has_user_compute_stream": "1", "user_compute_stream": str(settings.cuda_stream or _LEGACY_STREAM)}
    return options


def _options(settings: SessionSettings, optimized: bool, save_optimized: Path | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Errors come as exceptions, and the assignment is read back.
    options.intra_op_num_threads = settings.threads or providers.default_threads()
    entries = {"session.intra_op.allow_spinning": str(int(settings.spin))}
    if settings.device != CPU:
        entries["session.record_ep_graph_assignment_info"] = "1"
    if settings.pooled:
        _register_pool(CPU)
        entries["session.use_env_allocators"] = "1"
    if settings.pooled and settings.device.kind == "cuda":
        _register_pool(settings.device)
        # So the pool holds nothing that outlasts a run.
        entries["session.use_device_allocator_for_initializers"] = "1"
        options.enable_mem_reuse = False  # Or a dead tensor's memory is held until another of its shape needs it.
    options.use_deterministic_compute = settings.deterministic
    if settings.uses_kernels:
        options.register_custom_ops_library(str(kernels.library()))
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
def _register_pool(device: Device) -> None:
    name = "Cpu" if device == CPU else "Cuda"
    memory = ort.OrtMemoryInfo(name, ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, device.index, ort.OrtMemType.DEFAULT)
    if device == CPU:
        ort.create_and_register_allocator(memory, None)
    else:
        growth = ort.OrtArenaCfg({"max_power_of_two_extend_bytes": _LARGEST_GROWTH_BYTES})
        ort.create_and_register_allocator_v2(providers.CUDA_PROVIDER, memory, {"device_id": str(device.index)}, growth)
