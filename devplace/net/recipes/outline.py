"""What a training net says around its update: its replicas, losses and batch, and where its backward pass ends."""

import re
from collections.abc import Collection

import numpy as np

from devplace.errors import TrainingError
from devplace.net.model import Model
from devplace.net.ops import Op
from devplace.net.readers import READER_OPS
from devplace.net.roles.training_nets import TrainingNet, without_frees
from devplace.net.versions import Version

_SCOPE = re.compile(r"^(_?)((?:gpu|cpu|ideep)_[0-9]{1,9}/)")


class TrainingOutline:
    """`own` is the scope of the replica that stands for all: the one that has the blob `like`, or else the first."""

    def __init__(self, model: Model, like: str | None = None) -> None:
        self._model, self.ops = model, without_frees(model).net.ops
        self.roles = TrainingNet(self.ops, model.weights)
        self.flow = self.roles.flow
        self._blobs = {*self.flow.free(), *self.flow.written}
        self.seeds = [op for position, op in enumerate(self.ops) if self._is_seed(position)]
        scopes = sorted({scope_of(op.inputs[0]) for op in self.seeds}, key=lambda scope: (len(scope), scope))
        names = {in_replica(op.inputs[0], scopes[0]) for op in self.seeds}
        self.scopes = frozenset(scopes if len(names) * len(scopes) == len(self.seeds) and all(scopes) else ())
        self.own = "" if len(self.scopes) < 2 else like if like and scope_of(like) else scopes[0]
        self.lookups = [position for position in self.roles.forward if _ids_place(self.ops[position]) is not None]
        self.ids = {self.ids_of(position) for position in self.lookups}

    def updated(self) -> list[str]:
        """The blobs that outlive a step, and that a gradient goes into."""
        finals = (self.flow.final(blob) for blob in self.flow.free() if self.twin(blob) == blob)
        return [v.blob for v in finals if self.flow.producer.get(v) in self.roles.backward and not self.is_leaf(v)]

    def refusal(self, op: Op, reason: str) -> TrainingError:
        return TrainingError(
            f"cannot follow the update of {self.name} at {op}: {reason}. Edit the net, or choose another `optimizer=`."
        )

    def twin(self, blob: str) -> str:
        return in_replica(blob, self.own)

    def ids_of(self, position: int) -> Version:
        return self.flow.reads[position][_ids_place(self.ops[position]) or 0]

    def is_leaf(self, version: Version) -> bool:
        position = self.flow.producer.get(version)
        if position is None or version in self.ids:
            return True
        # A fused operator computes a gradient and updates a weight with it.
        return self.is_derivative(position) and Version(version.blob, 0) not in self.flow.reads[position]

    def is_derivative(self, position: int) -> bool:
        """Whether the operator is part of the backward pass proper. Old nets do not mark these."""
        op = self.ops[position]
        if op.type == "Concat" and op.outputs[0].endswith("_concat"):
            return False
        return (
            op.is_gradient_op
            or "Gradient" in op.type.replace("StopGradient", "")
            or any("_autosplit_" in blob for blob in (*op.inputs, *op.outputs))
            or any(
                number == 1 and blob.endswith("_grad") and blob.removesuffix("_grad") in self._blobs
                for blob, number in self.flow.writes[position]
            )
        )

    def require_steady_forward_pass(self, weights: Collection[str], results: Collection[str]) -> None:
        """Of what changes from step to step, the forward graph knows only the weights and batch norm's statistics."""
        flow = self.flow
        for position in flow.needed_for(flow.final(op.inputs[0]) for op in self.seeds):
            op = self.ops[position]
            for blob, number in (*flow.reads[position], *flow.writes[position]):
                if blob in results and (number or blob not in weights):
                    raise self.refusal(op, f"the loss depends on {blob!r}, which the optimizer changes")
                last = flow.producer.get(flow.final(blob))
                is_carried = not number and last is not None and self.roles.is_learned(flow.final(blob))
                if is_carried and blob not in self.ops[last or 0].inputs and self.twin(blob) == blob:
                    raise self.refusal(self.ops[last or 0], f"it carries {blob!r} from one batch to the next")

    def require_mean_losses(self) -> None:
        """One replica stands for all by taking their samples together, which would count a sum over them many times."""
        for seed in self.seeds if self.own else ():
            version = self.flow.final(seed.inputs[0])
            while (position := self.flow.producer.get(version)) is not None and self.ops[position].type == "Scale":
                version = self.flow.reads[position][0]
            op = seed if position is None else self.ops[position]
            if op.type == "SumElements" and not op.args.get("average") and not self.roles.is_constant(version):
                raise self.refusal(op, "each replica's loss is a sum over its samples, and not a mean")

    def seed(self) -> float:
        values = {op.args.get("value", 0): op for op in self.seeds}
        if len(values) > 1:
            raise self.refusal(self.seeds[-1], "the losses start their backward passes with different gradients")
        return float(next(iter(values), 1))

    def machines(self) -> int:
        """The init net tells how many take part in an Allreduce. A checkpoint does not, but the loss's scale does."""
        op = next((op for op in self.ops if op.type == "Allreduce"), None)
        if op is None:
            return 1
        sizes = [each.args.get("size") for each in self._model.init.ops if each.type == "CreateCommonWorld"]
        if sizes and isinstance(sizes[0], int):
            return sizes[0]
        losses = (self.flow.producer.get(self.flow.final(seed.inputs[0])) for seed in self.seeds)
        scales = [self.ops[position].args.get("scale") for position in losses if position is not None]
        counts = [1 / (x * (len(self.scopes) or 1)) for x in scales if isinstance(x, float) and x > 0]
        if not counts or len(counts) < len(self.seeds) or not np.allclose(counts, round(counts[0]), 1e-4):
            raise self.refusal(op, "neither the init net nor the scale of the loss tells how many machines take part")
        return round(counts[0])

    def batch_norm_groups(self, machines: int) -> int:
        if not any(op.type == "SpatialBN" and not op.args.get("is_test") for op in self.ops):
            return 0
        return (len(self.scopes) or 1) * machines

    def batch_size(self, machines: int) -> int | None:
        readers = (op for op in self.ops if op.type in READER_OPS)
        sizes = {size for op in readers if isinstance(size := op.args.get("batch_size"), int) and size > 0}
        return sizes.pop() * (len(self.scopes) or 1) * machines if len(sizes) == 1 else None

    @property
    def name(self) -> str:
        return self._model.source or "the net"

    def _is_seed(self, position: int) -> bool:
        """Whether the operator makes the gradient of a loss. Its name need not tell, as memonger renames blobs."""
        op = self.ops[position]
        if op.type != "ConstantFill" or len(op.inputs) != 1 or op.is_gradient_op:
            return False
        if not isinstance(value := op.args.get("value"), int | float) or not value:
            return False
        readers = [each for version in self.flow.writes[position] for each in self.flow.consumers.get(version, ())]
        return bool(readers) and all(map(self.is_derivative, readers))


def in_replica(blob: str, like: str) -> str:
    """The twin of `blob` in the replica that has `like`."""
    scope = _SCOPE.match(like)
    return _SCOPE.sub(lambda match: match[1] + scope[2], blob) if scope else blob


def scope_of(blob: str) -> str:
    return match[2] if (match := _SCOPE.match(blob)) else ""


def _ids_place(op: Op) -> int | None:
    """Among the inputs of an operator that looks up rows of its first."""
    is_lookup = op.type == "Gather" or op.type.startswith(("SparseLengths", "SparseSorted", "SparseUnsorted"))
    place = 1 + ("Weighted" in op.type)
    return place if is_lookup and place < len(op.inputs) and op.outputs else None
