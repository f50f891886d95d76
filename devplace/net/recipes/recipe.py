"""An update as a short program over numbered values, which runs in place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from devplace.errors import TrainingError
from devplace.net.ops import Op
from devplace.net.recipes.rules import RULES
from devplace.tensors import Array

_SCALARS = (np.generic, int, float)


class Instruction(NamedTuple):
    op: Op
    function: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    changes: tuple[int, ...]
    """The places of the inputs that become the outputs."""
    copies: tuple[int, ...] = ()
    """Those of them that are still needed as they were."""


class Lookup(NamedTuple):
    """One operator's reading of a table, whose gradient is a list of ids with a row of values for each."""

    table: str
    output: str
    ids: int
    values: int


class Rate(NamedTuple):
    value: int
    base: float
    """Even where it is zero, it has the sign with which the weights descend."""
    source: str
    """The LearningRate operator's output, or the blob that holds the rate."""


@dataclass(frozen=True)
class Recipe:
    instructions: Sequence[Instruction]
    stored: Mapping[str, int]
    """The value that each blob of the checkpoint is: weights, state and constants."""
    results: Mapping[str, int]
    """The value that each of these becomes, if it changes."""
    gradients: Mapping[str, int]
    """By weight."""
    lookups: Sequence[Lookup]
    rates: Sequence[Rate]
    replicas: int
    machines: int
    """How many copies of the net add up their gradients."""
    losses: Sequence[str]
    """The blobs whose sum it descends, in one replica."""
    seed: float
    """The gradient of the loss with which the backward pass starts."""
    batch_size: int | None
    """What the readers of all replicas on all machines give together."""
    batch_norm_groups: int
    """Over how many parts of a batch the net takes separate statistics. 0 if it takes none."""

    @property
    def weights(self) -> list[str]:
        """Those that it trains."""
        return [
            name for name in dict.fromkeys([*self.gradients, *(x.table for x in self.lookups)]) if name in self.results
        ]

    def changed_by_rows(self) -> dict[str, str]:
        """The blobs that change only in the rows that a step has looked up in a table, each with that table."""
        holders = {self.stored[blob]: blob for blob in self.results if blob in self.stored}
        tables: dict[str, set[str | None]] = {}
        for op, _, inputs, outputs, changes, copies in self.instructions:
            rule = RULES.get(op.type)
            place = rule.place("w") if rule and rule.place("ids") is not None else None
            table = None if place is None else holders.get(inputs[place])
            for changed, output in zip(changes, outputs, strict=False):
                if changed not in copies and (blob := holders.get(inputs[changed])):
                    holders[output] = blob
                    tables.setdefault(blob, set()).add(table)
        in_place = (blob for blob in tables if len(tables[blob]) == 1 and holders.get(self.results[blob]) == blob)
        return {blob: table for blob in in_place if (table := tables[blob].pop())}

    def needed_for(self, value: int) -> list[Instruction]:
        wanted, found = {value}, []
        for instruction in reversed(self.instructions):
            if not wanted.isdisjoint(instruction.outputs):
                wanted.update(instruction.inputs)
                found.append(instruction)
        return found[::-1]


def run(instructions: Sequence[Instruction], values: dict[int, Array], rates: Mapping[int, float]) -> None:
    """Add what the instructions compute to `values`. `rates` has a factor for some of their outputs."""
    for op, function, inputs, outputs, changes, copies in instructions:
        operands = [values[number] for number in inputs]
        for place in copies:
            operands[place] = operands[place].copy("K")
        try:
            result = function(*operands)
        except (ValueError, TypeError, ArithmeticError, IndexError) as error:
            shapes = ", ".join(str(list(operand.shape)) for operand in operands)
            raise TrainingError(
                f"{op} fails on inputs of the shapes {shapes}: {error}. Check that the checkpoint is this net's, or "
                "choose another `optimizer=`."
            ) from error
        results = [operands[place] for place in changes] or (result if len(outputs) > 1 else [result])
        for number, array in zip(outputs, results, strict=True):
            value = array * rates[number] if number in rates else array
            # Only scalars are converted, since a value may stand in for an array.
            values[number] = np.asarray(value) if isinstance(value, _SCALARS) else value
