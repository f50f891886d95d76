"""Telling a training net's parts apart: its backward pass, its losses, and the predictions that they judge."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from devplace.net import Model, Op
from devplace.net.versions import Dataflow, Version

_OPTIMIZERS = ("*SGD*", "*Adam", "*Adagrad*", "*Adadelta", "*Ftrl", "*Wngrad", "*Storm", "RmsProp", "Lars", "YellowFin")
_BOOKKEEPING = {
    *("AtomicIter", "Checkpoint", "Free", "Iter", "LearningRate", "Save", "Snapshot"),
    *("EnforceFinite", "Print", "Summarize"),
}

RECURRENT_BACKWARD_ARGUMENTS = (
    "backward_link_external",
    "backward_link_internal",
    "backward_link_offset",
    "backward_step_net",
    "outputs_with_grads",
    "param",
    "param_grads",
    "recompute_blobs_on_backward",
)

# These compare their first input with labels.
_LOSSES = {
    "BernoulliJSD",
    "CrossEntropy",
    "LabelCrossEntropy",
    "LambdaRankNdcg",
    "PairWiseLoss",
    "SelectSmoothL1Loss",
    "SigmoidCrossEntropyLoss",
    "SigmoidCrossEntropyWithLogits",
    "SigmoidFocalLoss",
    "SmoothL1Loss",
    "SoftmaxFocalLoss",
    "SoftmaxWithLoss",
    "SpatialSoftmaxWithLoss",
    "WeightedSigmoidCrossEntropyWithLogits",
}
_METRICS = {"APMeter", "Accuracy", "MultiClassAccuracy", "Perplexity"}
# These are a loss only where they meet labels on the way to one.
_DISTANCES = {"CosineSimilarity", "L1Distance", "SquaredL2Distance", "Sub"}
_REDUCTIONS = {"AveragedLoss", "SumElements", "SumSqrElements"}

# Layers, and where their parameters stand among their inputs.
_LAYERS = {
    **dict.fromkeys(
        ("Conv*", "FC*", "FbFCPacked", "SpatialBN", "RecurrentNetwork", "PRelu", "AffineChannel"), slice(1, None)
    ),
    **dict.fromkeys(("Gather", "SparseLengths*"), slice(0, 1)),
}


def is_backward(op: Op) -> bool:
    """Whether `op` computes a gradient, starts a backward pass or updates a parameter."""
    gradient = op.is_gradient_op or ("Gradient" in op.type and op.type not in ("StopGradient", "NegateGradient"))
    return gradient or _seeds_gradient(op) or any(fnmatchcase(op.type, pattern) for pattern in _OPTIMIZERS)


def without_frees(model: Model) -> Model:
    """Free only saves memory, and would hide the loss or the prediction that it comes after."""
    return replace(model, net=replace(model.net, ops=tuple(op for op in model.net.ops if op.type != "Free")))


def _seeds_gradient(op: Op) -> bool:
    return op.type == "ConstantFill" and any(blob.endswith("_autogen_grad") for blob in op.outputs)


class TrainingNet:
    """The roles of a net's operators and values. `weights` names the blobs that its init net fills."""

    def __init__(self, ops: Sequence[Op], weights: Collection[str]) -> None:
        self.ops, self.flow = ops, Dataflow(ops)
        self.backward = self.downstream({position for position, op in enumerate(ops) if is_backward(op)})
        """With all that reads a gradient, such as an allreduce or a WeightedSum that updates a weight."""
        bookkeeping = {position for position, op in enumerate(ops) if op.type in _BOOKKEEPING}
        self.forward = sorted(set(range(len(ops))) - self.backward - bookkeeping)
        self._learned: set[Version] = set()
        """What a layer computed, or what came of that."""
        self._constant: set[Version] = set()
        """What no data went into."""
        self._compared: set[Version] = set()
        """What came of a prediction and other data, with no layer since."""
        self._classify(weights)

    def downstream(self, positions: set[int]) -> set[int]:
        """These operators, and all that depend on them."""
        found = set(positions)
        for position, reads in enumerate(self.flow.reads):
            if any(self.flow.producer.get(version) in found for version in reads):
                found.add(position)
        return found

    def is_learned(self, version: Version) -> bool:
        return version in self._learned

    def is_constant(self, version: Version) -> bool:
        return version in self._constant

    def predictions(self) -> tuple[list[Version], set[int]]:
        """The values that the losses judge (without losses, the metrics), and the operators that judge them."""
        losses = [position for position in self.forward if self.ops[position].type in _LOSSES]
        metrics = [position for position in self.forward if self.ops[position].type in _METRICS]
        totals = [self.flow.writes[p][0] for p in self.forward if self.ops[p].type == "AveragedLoss"]
        totals += [
            reads[0] for op, reads in zip(self.ops, self.flow.reads, strict=True) if reads and _seeds_gradient(op)
        ]
        found, judges = self._behind(totals)
        found += [self.flow.reads[position][0] for position in losses]
        found = found or [self.flow.reads[position][0] for position in metrics]
        ordered = sorted(set(found), key=lambda version: (self.flow.producer.get(version, -1), version))
        return ordered, {*judges, *losses, *metrics}

    def _behind(self, totals: list[Version]) -> tuple[list[Version], set[int]]:
        """Walk back from total losses, through whatever a hand-made loss consists of, to what it judges."""
        found: list[Version] = []
        judges: set[int] = set()
        pending = [version for version in totals if version in self._learned]
        while pending:
            version = pending.pop()
            position = self.flow.producer[version]
            op, reads = self.ops[position], self.flow.reads[position]
            if position in judges or op.type in _LOSSES:
                continue
            learned = [read for read in reads if read in self._learned]
            if op.type in _DISTANCES and self._meets_labels(reads):
                found += learned
            elif version in self._compared or op.type in _REDUCTIONS:
                pending += learned
            else:
                found.append(version)
                continue
            judges.add(position)
        return found, judges

    def _meets_labels(self, reads: Sequence[Version]) -> bool:
        predicted = any(read in self._learned and read not in self._compared for read in reads)
        return predicted and any(read not in self._learned and read not in self._constant for read in reads)

    def _classify(self, weights: Collection[str]) -> None:
        flow = self.flow
        updated = {version.blob for position in self.backward for version in flow.writes[position]}
        parameters = {Version(blob, 0) for blob in updated.intersection(flow.free())}
        for position in self.forward:
            op = self.ops[position]
            places = next((found for glob, found in _LAYERS.items() if fnmatchcase(op.type, glob)), slice(0))
            parameters.update(read for read in flow.reads[position][places] if read.number == 0)
            if op.type in ("MatMul", "BatchMatMul"):
                parameters.update(read for read in flow.reads[position][1:] if read.blob in weights)
        self._constant |= parameters
        for position in self.forward:
            op, reads, writes = self.ops[position], flow.reads[position], flow.writes[position]
            if not reads or all(read in self._constant for read in reads):
                self._constant.update(writes)
            elif any(read in parameters for read in reads):
                self._learned.update(writes)
            elif any(read in self._learned for read in reads):
                self._learned.update(writes)
                judging = op.type in _LOSSES or op.type in _REDUCTIONS or self._meets_labels(reads)
                if judging or any(read in self._compared for read in reads):
                    self._compared.update(writes)
