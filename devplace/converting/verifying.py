"""Checking a conversion: run it where it is meant to run, and compare it with a reference."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from devplace.converting.comparing import Comparison, compare
from devplace.converting.real_caffe2 import Caffe2
from devplace.converting.samples import made_up_inputs
from devplace.converting.sources import Subject
from devplace.data import read_arrays
from devplace.data.conforming import conform
from devplace.errors import DataError, DevplaceError, DevplaceWarning, RunError, UsageError, suggestion
from devplace.export import Export, blob_specs
from devplace.export.sharing import SHARED_WRITE
from devplace.files import PathLike
from devplace.graph.nodes import describe
from devplace.lowering import RUNTIMES
from devplace.lowering.targets import DEFAULT_RUNTIME
from devplace.net import Model, Op
from devplace.net.versions import Dataflow
from devplace.runtime.ort import Program
from devplace.tensors import Array

Arrays = PathLike | Mapping[str, Array]


class Verified(NamedTuple):
    """What a verification did.

    Attributes:
        runtime: The runtime that ran the model.
        data: Where the inputs came from; None for random ones.
        expected: What the results were compared with; None if the model was only run.
        largest_errors: For each blob that was compared, the largest absolute difference.
    """

    runtime: str
    data: str | None
    expected: str | None
    largest_errors: dict[str, float]


def verify(
    subject: Subject,
    exported: Export,
    data: Arrays | None,
    expected: Arrays | None,
    caffe2: PathLike | None,
    rtol: float,
    atol: float,
) -> Verified:
    feeds = _feeds(exported, made_up_inputs(subject, exported) if data is None else as_arrays(data))
    check = _Verification(subject, exported, feeds, rtol, atol)
    results, reference = [], None
    if caffe2 is not None:
        results, reference = check.against_caffe2(caffe2), "real Caffe2"
    elif expected is not None:
        results, reference = check.against(as_arrays(expected)), _called(expected, "the expected arrays")
    elif subject.is_lowered:
        plain = subject.plain().export_again(exported.inputs, exported.output_blobs)
        wanted = Program.of(plain.model).run(feeds).values()
        results = check.against(dict(zip(exported.output_blobs, wanted, strict=True)))
        reference = "the model before lowering, on ONNX Runtime"
    else:
        check.run(exported)
    if wrong := [result for result in results if result.fault]:
        agreeing = results[: results.index(wrong[0])]
        narrowing = "" if caffe2 or expected is None else "Record more of the blobs before it to narrow this down. "
        raise RunError(
            f"the result on {check.runtime} differs from {reference}, so nothing was written. "
            f"The first recorded blob to diverge comes from {wrong[0].producer}"
            + (f", after {agreeing[-1].blob!r} agreed:\n" if agreeing else ":\n")
            + "".join(f"  {result.blob!r} {result.fault}\n" for result in wrong[:10])
            + f"{narrowing}Check the weights, `rtol=` and `atol=`."
        )
    errors = {result.blob: result.largest_error for result in results}
    return Verified(check.runtime, None if data is None else _called(data, "the given arrays"), reference, errors)


@dataclass
class _Verification:
    subject: Subject
    exported: Export
    feeds: Mapping[str, Array]
    rtol: float
    atol: float
    runtime: str = ""

    def run(self, exported: Export) -> dict[str, Array]:
        """The outputs by their blobs, from the runtime that the model is for if that is installed."""
        target = RUNTIMES.resolve(self.subject.runtime)
        feeds = {name: self.feeds[name] for name in exported.inputs}
        if target.run is not None:
            with tempfile.TemporaryDirectory(prefix="devplace-") as folder:
                exported.save(path := Path(folder, "model.onnx"))
                try:
                    results, self.runtime = target.run(path, feeds), target.title
                    return dict(zip(exported.output_blobs, results, strict=True))
                except ImportError as error:
                    message = f"{target.title} is not installed ({error}), so ONNX Runtime verifies the model."
                    warnings.warn(message, DevplaceWarning, stacklevel=2)
                except Exception as error:
                    reason = " ".join(str(error).split())[-400:]
                    raise RunError(
                        f"{target.title} cannot run the result: {reason}. Try its newest release."
                    ) from error
        self.runtime = RUNTIMES[DEFAULT_RUNTIME].title
        return dict(zip(exported.output_blobs, Program.of(exported.model).run(feeds).values(), strict=True))

    def against(self, recorded: Mapping[str, Array]) -> list[Comparison]:
        """The outputs come from the export itself, and other recorded blobs from a second one."""
        producers, outputs = _producers(self.subject), self.exported.output_blobs
        ours = self.run(self.exported)
        ours |= self._inner(self.subject, [name for name in producers if name in recorded and name not in outputs])
        names = [
            name for name in {**{name: None for name in ours if name not in producers}, **producers} if name in ours
        ]
        if not any(name in recorded for name in names):
            listed = ", ".join(outputs)
            raise DataError(f"no recorded array is named after an output ({listed}) or another blob. Rename them.")
        return [
            self._compare(name, producers.get(name, "the init net"), ours[name], recorded[name])
            for name in names
            if name in recorded
        ]

    def against_caffe2(self, python: PathLike) -> list[Comparison]:
        """The outputs; and if they differ, every value that an operator writes, also those that are overwritten."""
        if not isinstance(self.subject.model, Model):
            raise UsageError("Caffe2 cannot run an ONNX model. Leave `caffe2=` out.")
        real = Caffe2(python, self.subject.model, self.feeds, self.exported.output_blobs)
        results = self.against(real.outputs(self.exported.output_blobs))
        if not any(result.fault for result in results):
            return results
        ops, flow = real.model.net.ops, Dataflow(real.model.net.ops)
        tensors = blob_specs(real.model, self.exported.inputs, rules=self.subject.rules)
        probes: dict[str, tuple[int, str]] = {}
        probed: list[Op] = []
        for position, op in enumerate(ops):
            probed += [op] * (op.type not in (SHARED_WRITE, "Input"))
            for version in flow.writes[position] if position in real.steps else ():
                if version in tensors and (version in flow.consumers or version.blob in self.exported.output_blobs):
                    probes[name := f"{version.blob} after {position}"] = position, version.blob
                    probed.append(Op.make("Copy", version.blob, name))
        model = replace(real.model, net=replace(real.model.net, ops=tuple(probed)))
        ours = self._inner(replace(self.subject, model=model, device=None, fallback=()), list(probes))
        theirs = real.record([probes[name] for name in ours])
        steps = [self._compare(probes[k][1], str(ops[probes[k][0]]), x, theirs[probes[k]]) for k, x in ours.items()]
        return steps if any(step.fault for step in steps) else results

    def _inner(self, subject: Subject, names: Sequence[str]) -> dict[str, Array]:
        """A dump of a whole workspace also holds gradients and such, which the export cannot make from its inputs."""
        if not names:
            return {}
        try:
            wider = subject.export_again(self.exported.inputs, names)
        except DevplaceError:
            wider = None
        if wider is not None and wider.inputs.keys() <= self.exported.inputs.keys():
            return self.run(wider)
        middle = len(names) // 2
        return self._inner(subject, names[:middle]) | self._inner(subject, names[middle:]) if middle else {}

    def _compare(self, blob: str, producer: str, got: Array, want: Array) -> Comparison:
        # Lowering has warned of a value that it gave the higher of two ranks.
        if self.subject.runtime != DEFAULT_RUNTIME and got.shape == (1,) * (got.ndim - want.ndim) + want.shape:
            got = got.reshape(want.shape)
        return compare(blob, producer, got, want, self.rtol, self.atol)


def _producers(subject: Subject) -> dict[str, str]:
    """What writes each blob last, in the order in which that happens."""
    if not isinstance(model := subject.model, Model):
        return {value.name or "": describe(node) for node in model.graph for value in node.outputs}
    flow = Dataflow(model.net.ops)
    positions = {name: flow.producer[flow.final(name)] for name in flow.written}
    return {name: str(model.net.ops[positions[name]]) for name in sorted(positions, key=positions.__getitem__)}


def _feeds(exported: Export, arrays: Mapping[str, Array]) -> dict[str, Array]:
    for name in exported.inputs.keys() - arrays.keys():
        raise DataError(f"the data has no array for the input {name!r}.{suggestion(name, arrays) or ' Add one.'}")
    return {name: conform(name, arrays[name], spec) for name, spec in exported.inputs.items()}


def as_arrays(given: Arrays) -> Mapping[str, Array]:
    return {name: np.asarray(x) for name, x in given.items()} if isinstance(given, Mapping) else read_arrays(given)


def _called(given: Arrays, otherwise: str) -> str:
    return otherwise if isinstance(given, Mapping) else str(given)
