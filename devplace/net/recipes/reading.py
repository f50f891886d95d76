"""Following a training net's operators back from each blob that it updates, as far as the gradients.

Equal operators on equal values become one instruction, and every replica's blob counts as the first one's. So the
replicas of a data-parallel net leave one update, which is given the sum of their gradients.
"""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from devplace.errors import TrainingError
from devplace.net.copies import COPY_OPS
from devplace.net.model import Model
from devplace.net.ops import Op
from devplace.net.recipes.outline import TrainingOutline, scope_of
from devplace.net.recipes.rates import keywords_for, policy_of
from devplace.net.recipes.recipe import Instruction, Lookup, Rate, Recipe
from devplace.net.recipes.rules import RULES, NumpyRule
from devplace.net.recipes.state import stored_value
from devplace.net.roles.training_nets import is_backward
from devplace.net.versions import Version

_COUNTERS = ("Iter", "AtomicIter")
_COLLECTIVES = ("Allreduce", "NCCLAllreduce")
_SAME_VALUE = {*COPY_OPS, "Copy", "StopGradient"}
# The first input of these is a mutex, or the group of machines.
_HAS_HANDLE = ("AtomicIter", "Allreduce")


def optimizer_of(model: Model) -> list[str]:
    """The types of the operators with which the net updates its weights, whether or not they can be followed."""
    if not any(map(is_backward, model.net.ops)):
        return []
    net = TrainingOutline(model)
    producers = (net.flow.producer[net.flow.final(blob)] for blob in net.updated())
    return list(dict.fromkeys(net.ops[position].type for position in sorted(producers)))


def read_recipe(model: Model, frozen: Collection[str] = (), *, like: str | None = None) -> Recipe:
    """The update of all but the `frozen` weights, in the replica that has the blob `like`, or else in the first.

    Raises:
        TrainingError: The net has no update, or one that cannot be followed.
    """
    return _Follower(model, frozen, like).read()


class _Numbered(NamedTuple):
    number: int
    parts: frozenset[str] | None = None
    """Of a gradient that has not yet been summed over all replicas, the scopes of those that it has."""


class _Follower:
    def __init__(self, model: Model, frozen: Collection[str], like: str | None) -> None:
        self._net, self._model, self._frozen = TrainingOutline(model, like), model, frozen
        self.ops, self.flow = self._net.ops, self._net.flow
        self._values: dict[Version, _Numbered] = {}
        self._numbers: dict[Hashable, int] = {}
        self._leaves: dict[int, Version] = {}
        self._readers: dict[int, Op] = {}
        self._instructions: dict[int, Instruction] = {}
        """By the number of each output."""

    def read(self) -> Recipe:
        flow, ops = self.flow, self.ops
        if not (updated := self._net.updated()):
            raise TrainingError(
                f"{self._net.name} has no operators that update its weights, so there is no optimizer to follow. "
                "Give the training net, or choose another `optimizer=`."
            )
        if not self._net.seeds:
            raise self._net.refusal(
                ops[min(self._net.roles.backward)], "the backward pass does not start from a loss of the net"
            )

        def is_kept(blob: str, op: Op) -> bool:
            return blob in op.inputs and all(stored_value(self._model, each) is not None for each in op.inputs)

        roots = [b for b in updated if not any(x in self._frozen for x in ops[flow.producer[flow.final(b)]].outputs)]
        # No gradient goes into a counter, or into an average of the weights that is taken before their update.
        roots += [
            blob
            for op in ops
            if op.type in _COUNTERS or (op.type in RULES and not set(op.inputs).isdisjoint(updated))
            for blob in op.outputs
            if self._net.twin(blob) == blob and blob not in updated and (op.type in _COUNTERS or is_kept(blob, op))
        ]
        positions, roots = self._needed(roots)
        for position in positions:
            self._follow(position)
        results = {blob: self._whole(flow.final(blob), ops[flow.producer[flow.final(blob)]]) for blob in roots}
        instructions = list({each.outputs: each for each in self._instructions.values()}.values())
        lookups = [lookup for each in instructions for lookup in self._lookups_of(each)]
        gradients, stored = self._sorted_leaves({number for each in lookups for number in (each.ids, each.values)})
        self._net.require_steady_forward_pass({*gradients, *(each.table for each in lookups)}, results)
        self._net.require_mean_losses()
        machines, kept = self._net.machines(), {results.get(blob, number) for blob, number in stored.items()}
        return Recipe(
            _with_copies(instructions, kept | set(results.values())),
            stored,
            results,
            gradients,
            lookups,
            self._rates(instructions, stored, results, gradients),
            len(self._net.scopes) or 1,
            machines,
            [op.inputs[0] for op in self._net.seeds if self._net.twin(op.inputs[0]) == op.inputs[0]],
            self._net.seed(),
            self._net.batch_size(machines),
            self._net.batch_norm_groups(machines),
        )

    def _operands(self, position: int) -> Sequence[Version]:
        op, reads = self.ops[position], self.flow.reads[position]
        if op.type == "Iter" and not reads:
            return [Version(blob, number - 1) for blob, number in self.flow.writes[position]]
        return reads[op.type in _HAS_HANDLE :]

    def _needed(self, roots: Iterable[str]) -> tuple[list[int], list[str]]:
        """The operators, and all the blobs that they carry from one step to the next."""
        carried, needed = dict.fromkeys(roots), set[int]()
        pending = [self.flow.final(blob) for blob in carried]
        while pending:
            version = pending.pop()
            if version.number == 0 and version not in self._net.ids:
                blob = self._net.twin(version.blob)
                if self.flow.final(blob).number and blob not in carried and blob not in self._frozen:
                    carried[blob] = None
                    pending.append(self.flow.final(blob))
            elif not self._net.is_leaf(version) and (position := self.flow.producer[version]) not in needed:
                op = self.ops[position]
                if op.type not in (*RULES, *_SAME_VALUE, *_COLLECTIVES, "LearningRate"):
                    raise self._net.refusal(op, "devplace has no rule for this operator in an update")
                needed.add(position)
                pending += self._operands(position)
        return sorted(needed), list(carried)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _value(self, version: Version, reader: Op) -> _Numbered:
        if version in self._values:
            return self._values[version]
        if not self._net.is_leaf(version):
            raise self._net.refusal(
                self.ops[self.flow.producer[version]], f"its output {version.blob!r} is not computed"
            )
        number = self._number(twin := version._replace(blob=self._net.twin(version.blob)))
        self._leaves[number] = twin
        self._readers.setdefault(number, reader)
        is_part = self._net.own and (version.number or version in self._net.ids)
        return _Numbered(number, frozenset([scope_of(version.blob)]) if is_part else None)

    def _whole(self, version: Version, reader: Op) -> int:
        number, parts = self._value(version, reader)
        if parts is not None:
            raise self._net.refusal(reader, f"it reads {version.blob!r} before all replicas have added theirs to it")
        return number

    def _follow(self, position: int) -> None:
        op, operands, writes = self.ops[position], self._operands(position), self.flow.writes[position]
        values = [self._value(version, op) for version in operands]
        parts = [scope for value in values for scope in value.parts or ()]
        is_one = len({value.number for value in values}) == 1
        if len(values) == 1 and op.type in (*_SAME_VALUE, *_COLLECTIVES):
            self._values.update(dict.fromkeys(writes, values[0]))
            return
        if op.type in (*_COLLECTIVES, "Sum", "Add", "Concat") and is_one and all(value.parts for value in values):
            if len(set(parts)) < len(parts):
                raise self._net.refusal(op, "it adds one replica's gradient twice")
            joined = _Numbered(values[0].number, None if set(parts) == self._net.scopes else frozenset(parts))
            self._values.update(dict.fromkeys(writes if op.type in _COLLECTIVES else writes[:1], joined))
            return
        inputs = tuple(self._whole(version, op) for version in operands)
        try:
            rule, function, arguments = _bound(op, len(inputs))
        except ValueError as error:
            raise self._net.refusal(op, str(error)) from None
        outputs = tuple(self._number((op.type, arguments, inputs, index)) for index in range(rule.results))
        for number in outputs:
            self._instructions.setdefault(number, Instruction(op, function, inputs, outputs, rule.changes))
        self._values.update(zip(writes, map(_Numbered, outputs), strict=False))

    def _origins(self, number: int) -> list[int]:
        """The leaves that a list of ids, or of rows, is made of."""
        while (instruction := self._instructions.get(number)) is not None:
            if instruction.op.type == "Concat":
                return [origin for part in instruction.inputs for origin in self._origins(part)]
            changes = instruction.changes
            number = instruction.inputs[changes[instruction.outputs.index(number)] if changes else 0]
        return [number]

    def _lookups_of(self, instruction: Instruction) -> list[Lookup]:
        """A sparse update names its table, and pairs each list of ids with its values."""
        op, rule = instruction.op, RULES.get(instruction.op.type)
        places = [rule.place(name) for name in ("w", "ids", "values")] if rule else [None]
        if None in places:
            return []
        table, ids, values = (self._origins(instruction.inputs[place or 0]) for place in places)
        name, found = self._leaves[table[0]].blob, []
        readers = [position for position in self._net.lookups if self.ops[position].inputs[0] == name]
        readers = [position for position in readers if self._net.twin(x := self.ops[position].outputs[0]) == x]
        for ids_number, values_number in zip(ids, values, strict=False):
            # The backward pass meets the last lookup first.
            matches = [p for p in readers if self._net.ids_of(p) == self._leaves[ids_number]]
            if len(ids) != len(values) or not matches or not self._leaves[values_number].number:
                raise self._net.refusal(op, f"its ids and values are not the gradient of a lookup in {name!r}")
            readers.remove(matches[-1])
            found.append(Lookup(name, self.ops[matches[-1]].outputs[0], ids_number, values_number))
        return found

    def _sorted_leaves(self, sparse: Collection[int]) -> tuple[dict[str, int], dict[str, int]]:
        """The dense gradients by weight, and the stored blobs."""
        gradients, stored, free = {}, {}, set(self.flow.free())
        for number, version in self._leaves.items():
            if version.number == 0 and version not in self._net.ids:
                stored[version.blob] = number
            elif number not in sparse:
                weight, position = version.blob.removesuffix("_grad"), self.flow.producer.get(version, -1)
                later = range(version.number + 1, self.flow.final(version.blob).number + 1)
                is_last = not any(self._net.is_derivative(self.flow.producer[Version(version.blob, n)]) for n in later)
                if position < 0 or weight == version.blob or weight not in free or not is_last:
                    raise self._net.refusal(self._readers[number], f"{version.blob!r} is not the gradient of a weight")
                gradients[weight] = number
        return gradients, stored

    def _rates(
        self,
        instructions: Sequence[Instruction],
        stored: dict[str, int],
        results: Collection[str],
        weights: Collection[str],
    ) -> list[Rate]:
        """The outputs of LearningRate, or else the blobs that serve as a rate, which a script feeds."""
        made = [(each.outputs[0], each.op) for each in instructions if each.op.type == "LearningRate"]
        if made:
            return [Rate(number, op.args["base_lr"], op.outputs[0]) for number, op in made]
        constants = {number: blob for blob, number in stored.items() if blob not in results}
        uses = [(x.op, x.inputs[place]) for x in instructions if (place := RULES[x.op.type].place("lr")) is not None]
        sums = (x for x in instructions if x.op.type == "WeightedSum" and len(x.inputs) == 4)
        rates = {}
        for op, number in uses or [(x.op, x.inputs[3]) for x in sums if self._net.twin(x.op.outputs[0]) in weights]:
            while number in self._instructions and self._instructions[number].op.type in ("Mul", "Scale"):
                number = self._instructions[number].inputs[0]
            if number in constants:
                value = stored_value(self._model, constants[number])
                base = float(value.flat[0]) if value is not None and value.size else 0
                rates[number] = Rate(number, base or (0.0 if "Momentum" in op.type else -0.0), constants[number])
        return list(rates.values())


def _bound(op: Op, inputs: int) -> tuple[NumpyRule, Callable[..., Any], Hashable]:
    """The operator's rule, its function with the arguments, and these as a key. Raises ValueError."""
    if op.type == "LearningRate":
        if not isinstance(base := op.args.get("base_lr"), float) or inputs != 1:
            raise ValueError("it needs the iteration and a 'base_lr'")
        policy = policy_of(op.args)
        rule = NumpyRule(lambda iteration: np.float32(base * policy(iteration.item())), (), 1)
        return rule, rule.function, repr(sorted(op.args.items()))
    if op.type not in RULES:
        raise ValueError("it joins blobs that are not the replicas' gradients of one weight")
    rule = RULES[op.type]
    keywords = keywords_for(rule.function, op.args)
    try:
        inspect.signature(rule.function).bind(*range(inputs), **keywords)
    except TypeError:
        raise ValueError(f"devplace has no rule for its form with {inputs} inputs") from None
    return rule, partial(rule.function, **keywords), tuple(keywords.items())


def _with_copies(instructions: Sequence[Instruction], kept: set[int]) -> list[Instruction]:
    """An instruction may overwrite a value only if nothing reads it later, and it is not among those `kept`."""
    needed, found = set(kept), []
    for each in reversed(instructions):
        copies = [p for p in each.changes if each.inputs[p] in needed or each.inputs.count(each.inputs[p]) > 1]
        found.append(each._replace(copies=tuple(copies)))
        needed.update(each.inputs)
    return found[::-1]
