"""`Executor`: the way to call a model from Python."""

import concurrent.futures
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from devplace import tracing
from devplace.arguments import as_input_specs, as_names, as_paths, require
from devplace.devices import CPU, Device, Stream, current_stream
from devplace.devices.forks import after_fork
from devplace.devices.futures import AwaitableFuture
from devplace.devices.scopes import chosen_device
from devplace.errors import DevplaceError, UsageError
from devplace.files import PathLike
from devplace.runtime import batching
from devplace.runtime.cache.disk import DiskCache, is_enabled
from devplace.runtime.cache.memory import SHARED_CACHE, ExecutorCache
from devplace.runtime.loaded import LoadedModel, Workspace
from devplace.runtime.loading import ModelLoader
from devplace.runtime.ort import DeviceTensor, SessionSettings, Tensor, providers
from devplace.runtime.ort.plan import Assignment
from devplace.runtime.sources import Conversion, source_of
from devplace.runtime.variants import Variants
from devplace.tensors import InputSpecs, TensorSpec

if TYPE_CHECKING:
    import onnx

    from devplace.net import Model

Results = dict[str, Any]
_Call = tuple[LoadedModel, Workspace, Mapping[str, Any], Mapping[str, Tensor] | None, bool]
"""A loaded model, and the arguments of its `run`. A call that can be joined holds the bytes of its inputs."""


class Executor:
    """A model that is ready to run on a device. Any thread may call it.

    Args:
        model: A Caffe2 model, an ONNX model, the path of either, or the folder of a training run.
        device: By default that of the scope, or the CPU.
        init: The init net or the weights, for the path of a Caffe2 net.
        inputs: The types and shapes of inputs, as `to_onnx` takes them. By default they are inferred.
        outputs: The values to compute. By default the model's own outputs.
        fallback: Operators to keep on the CPU, by type, name or glob.
        int8: `exact` or `qdq`, as for `to_onnx`.
        rules: Rule files for operators of your own.
        threads: The threads of one call. By default one for each core.
        spin: Whether idle threads poll for work. Turn it off where other processes need the cores.
        cache: The memory cache: True for the shared one, False for none, or one of your own.
        disk_cache: Likewise for the disk cache.
        max_batch: `submit` joins calls until they have so many rows.
        max_delay: Or until the first has waited so many seconds.
        max_pending: `submit` blocks while so many calls are waiting.
        precision: Of matrix products and convolutions: `float32`, `tf32` on NVIDIA's GPUs, or `float16`.

    Raises:
        FileError: The model cannot be read.
        ConversionError: The net cannot be converted.
        DeviceError: The device is not available.
        RunError: ONNX Runtime cannot load the model.
        UsageError: An argument is wrong.
    """

    def __init__(
        self,
        model: "Model | onnx.ModelProto | PathLike",
        device: str | Device | None = None,
        *,
        init: PathLike | None = None,
        inputs: InputSpecs | None = None,
        outputs: Sequence[str] | None = None,
        fallback: Iterable[str] = (),
        int8: str = "exact",
        rules: Iterable[PathLike] = (),
        threads: int | None = None,
        spin: bool = True,
        cache: ExecutorCache | bool = True,
        disk_cache: DiskCache | bool = True,
        max_batch: int = batching.MAX_BATCH,
        max_delay: float = batching.MAX_DELAY,
        max_pending: int = batching.MAX_PENDING,
        precision: str = "float32",
    ) -> None:
        self.device = providers.require(chosen_device(device) or CPU)
        self._batcher = batching.Batcher(_answer, max_batch=max_batch, max_delay=max_delay, max_pending=max_pending)
        self._max_batch = max_batch
        require("cache", cache, ExecutorCache | bool | None, "True, False or an ExecutorCache")
        require("disk_cache", disk_cache, DiskCache | bool | None, "True, False or a DiskCache(folder)")
        memory = SHARED_CACHE if cache is True else cache or None
        disk = (DiskCache() if is_enabled() else None) if disk_cache is True else disk_cache or None
        self._loader = ModelLoader(source_of(model, init), as_names("fallback", fallback), memory, disk)
        rule_files = tuple(map(str, as_paths("rules", rules)))
        conversion = Conversion(as_input_specs(inputs), as_names("outputs", outputs), int8, rule_files)
        self._variants: Variants | None = Variants(
            self._loader, conversion, SessionSettings(self.device, threads, spin, precision=precision)
        )
        self._on_streams: set[concurrent.futures.Future[Results]] = set()
        after_fork(self, lambda executor: executor._on_streams.clear())

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """The type and shape of each input. For a net that does not tell them, those of the latest call."""
        return self.variants.main.program.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The type and shape of each output."""
        return self.variants.main.program.outputs

    @property
    def assignment(self) -> Assignment:
        """Where each node was planned, and where ONNX Runtime put it."""
        return self.variants.main.program.assignment

    @property
    def row_dependence(self) -> str:
        """Why `submit` runs this model call by call; empty where its rows are proved independent."""
        return self.variants.main.facts.row_dependence

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Tensor] | None = None, keep_on_device: bool = False
    ) -> Results:
        """Run the model. Inside a stream's scope, the run takes its turn on the stream.

        Args:
            inputs: Arrays or DeviceTensors by name.
            out: Contiguous buffers for some outputs, which must overlap no input.
            keep_on_device: Give the other outputs as new DeviceTensors instead of new arrays.

        Returns:
            Every output, by name.

        Raises:
            DataError: An input or a buffer does not fit the model.
            RunError: An operator fails.
            UsageError: The executor is closed.
        """
        variants, stream = self.variants, current_stream()
        if out is not None:
            _require_buffers(out)
        if stream is not None:
            return stream.call(_run, variants, stream, inputs, out, keep_on_device)
        return _run(variants, None, inputs, out, keep_on_device)

    def submit(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Tensor] | None = None, keep_on_device: bool = False
    ) -> AwaitableFuture[Results]:
        """A future of what `run` would give, or of its error. Blocks only while the queue is full.

        The arrays are copied at once, and the call is joined with others that are waiting. Inside a stream's scope it
        is queued on the stream instead, and its inputs are read when its turn comes.

        Args:
            inputs: Arrays or DeviceTensors by name.
            out: As for `run`.
            keep_on_device: As for `run`.

        Returns:
            A future, which can also be awaited.

        Raises:
            UsageError: The executor is closed.
        """
        variants, stream = self.variants, current_stream()
        if out is not None:
            _require_buffers(out)
        if stream is not None:
            given = dict(inputs) if isinstance(inputs, Mapping) else inputs
            future = stream.submit(_run, variants, stream, given, out, keep_on_device)
            self._on_streams.add(future)
            future.add_done_callback(self._on_streams.discard)
            return future
        try:
            loaded, workspace, feeds = variants.admit(inputs, None)
        except DevplaceError as error:
            return AwaitableFuture.failed(error)
        if workspace.group is None or out or keep_on_device:
            copies = {name: x if type(x) is DeviceTensor else x.copy() for name, x in feeds.items()}
            # It counts as a full batch, and so runs alone and at once.
            return self._batcher.add((loaded, workspace, copies, out, keep_on_device), None, self._max_batch)
        # NumPy lets go of the GIL to copy or join arrays, which would switch threads at every call.
        contents = {name: x.tobytes() for name, x in feeds.items()}
        return self._batcher.add((loaded, workspace, contents, None, False), workspace.group, workspace.rows)

    def to_device(self, array: Any) -> DeviceTensor:
        """Copy an array to this executor's device.

        Args:
            array: Numbers or booleans.

        Returns:
            The copy.

        Raises:
            DeviceError: The device is out of memory.
        """
        return DeviceTensor.from_array(array, self.device)

    def invalidate(self) -> None:
        """Drop this model from both caches. This executor goes on working."""
        self._loader.invalidate()

    def close(self) -> None:
        """Take no more calls, wait for those that were submitted, and let go of the model and its device memory."""
        self._variants = None
        self._batcher.close()
        concurrent.futures.wait(self._on_streams.copy())
        if self.device != CPU:  # A cached session would keep its device memory.
            self._loader.release()

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Executor of {self._loader.source.name!r} on {self.device}>"

    @property
    def variants(self) -> Variants:
        """Internal to devplace: the prepared forms of the model."""
        if (variants := self._variants) is None:
            raise UsageError(f"{self!r} is closed. Make a new one, which the cache makes cheap.")
        return variants


def _require_buffers(out: object) -> None:
    if type(out) is not dict:
        require("out", out, Mapping, "the buffers by the names of their outputs, in a dict")


def _run(
    variants: Variants, stream: Stream | None, inputs: Mapping[str, Any], out: Mapping[str, Tensor] | None, keep: bool
) -> Results:
    loaded, workspace, feeds = variants.admit(inputs, stream)
    with tracing.span("run"):
        return loaded.run(workspace, feeds, out, keep)


def _answer(calls: list[_Call]) -> list[Results]:
    loaded, workspace, feeds, out, keep_on_device = calls[0]
    if workspace.group is None or out or keep_on_device:
        return [loaded.run(workspace, feeds, out, keep_on_device)]
    _, workspaces, contents, _, _ = zip(*calls, strict=True)
    return loaded.run_joined(contents, workspaces)
