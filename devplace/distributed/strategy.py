"""What a training loop and a strategy ask of each other.

A loop looks like this, on every rank:

    communicator = connect()
    with communicator.guard(), StopSignals() as signals:
        communicator.require_agreement({"the model": digest, "the rate": lr})
        strategy = create_strategy("local-sgd", {"k": "8"})
        strategy.start(communicator, UpdateRule(size, ("velocity",), update))
        strategy.restore({"parameters": initial})  # Or what `state()` gave.
        ...  # Bind the model's weights to `strategy.parameters` and its gradients to `strategy.gradient`, once.
        while strategy.steps < total:
            loss = ...  # Fill `strategy.gradient`.
            outcome = strategy.step(loss, signals.received is not None)
            if outcome.stop or a_checkpoint_is_due:
                state = strategy.state()  # Rank 0 writes it.
        with strategy.consensus():
            ...  # Evaluate and save `strategy.parameters`.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from devplace.distributed.communicator import PIECE, Communicator, aligned_zeros
from devplace.errors import TrainingError
from devplace.tensors import Array

BLOCK = 1 << 16
"""How many values the optimizer is given at a time, so that its passes over them stay in the cache."""

HEADER = 16
"""The values in front of a flat array that travel with it: one cache line."""


class Message:
    """A flat array behind a header, so that the loss and the stop flag need no exchange of their own.

    Args:
        size: How many float32 values its body has.
    """

    def __init__(self, size: int) -> None:
        self.whole = aligned_zeros(HEADER + size)
        self.header, self.body = self.whole[:HEADER], self.whole[HEADER:]


class Part(NamedTuple):
    """One slice of the flat float32 arrays. The arrays are views that are already cut to `where`."""

    where: slice
    parameters: Array
    gradient: Array
    """The mean gradient, already clipped. The optimizer may overwrite it, unless it is `resident`."""
    slots: tuple[Array, ...]


@dataclass(frozen=True)
class UpdateRule:
    """The optimizer, as a strategy sees it: an elementwise function over a slice of the flat arrays."""

    size: int
    """The number of trainable values."""
    slots: tuple[str, ...]
    """The names of its state arrays, such as ("velocity",). Each has `size` values and starts as zeros."""
    update: Callable[[Part, int, int], None]
    """`update(part, step, updates)` changes `part.parameters` and `part.slots` in place.

    It is called many times a step, or on some ranks never, perhaps on another thread, so it keeps no count of its
    own. `step` counts the finished steps, for schedules. `updates` counts the earlier updates, for Adam's bias
    correction. They are equal except under `batched-server`.
    """
    clip_norm: float | None = None
    """The strategy scales the whole gradient down to this Euclidean norm before `update` sees it."""
    resident: bool = False
    """The parameters and slots live on a device. Allowed if the strategy `allows_resident`.

    Every rank then gets one `update` a step, with the whole mean gradient, which it must not change, and the host's
    `parameters` and `slots` are not touched: upload them after `restore`, and download into them before `state`.
    """


class Outcome(NamedTuple):
    loss: float
    """The mean loss of the global batch. Where ranks are not `in_step`, an estimate from the ranks heard from."""
    stop: bool
    """A rank asked to stop. It is true on all ranks after the same step, perhaps a few steps after the request."""


class Plan(NamedTuple):
    """What a strategy will send, for a dry run."""

    summary: str
    buckets: tuple[int, ...]
    """The bytes of each piece that is exchanged."""
    bytes_per_step: int
    """What the busiest rank sends in a step, on average. Shared memory does not count."""


class Strategy(ABC):
    """How the ranks' gradients become an update. A strategy owns the flat arrays and all that changes them.

    A subclass takes its options as annotated keyword arguments and implements `exchange`. If its ranks hold
    different parameters, it derives from `ReplicaStrategy`. Every method but `plan` and `ready` is collective.
    """

    in_step: ClassVar[bool] = True
    """All ranks compute each step at the same time on the same parameters, as synchronised batch norm needs."""
    allows_resident: ClassVar[bool] = False
    """It needs only the gradient on the host: see `UpdateRule.resident`."""

    communicator: Communicator
    optimizer: UpdateRule
    parameters: Array
    """Flat float32, at a fixed address. Other ranks may share it: change it only through `restore`."""
    gradient: Array
    """Flat float32, at a fixed address. The loop fills all of it before each `step`, which may overwrite it.

    It is this rank's *part* of the mean gradient: the sum over its samples divided by the size of the global batch
    (seed the backward pass with share / batch). So the parts add up, and a rank with no samples writes zeros.
    """
    slots: tuple[Array, ...]
    parameters_message: Message
    """`parameters` is its body."""
    gradient_message: Message
    """`gradient` is its body."""
    share = 1.0
    """This rank's fraction of the global batch in the present step."""
    steps = 0
    """Finished steps."""
    updates = 0
    overlaps = False
    """Known after `start`: calling `ready` during the backward pass would save time."""

    def start(self, communicator: Communicator, optimizer: UpdateRule) -> None:
        """Allocate the arrays. `restore` then gives them their first values.

        Args:
            communicator: The job's ranks.
            optimizer: The size of the model, and how a gradient changes it.

        Raises:
            TrainingError: The optimizer is resident, and this strategy needs the parameters on the host.
        """
        if optimizer.resident and not self.allows_resident:
            raise TrainingError(f"{type(self).__name__} needs the parameters on the host. Use allreduce.")
        self.communicator, self.optimizer = communicator, optimizer
        self.steps = self.updates = 0
        self.allocate()

    def allocate(self) -> None:
        """Set `parameters`, `gradient` and `slots`. Extend it to make buffers of your own."""
        size = self.optimizer.size
        self.parameters_message, self.gradient_message = Message(size), Message(size)
        self.parameters, self.gradient = self.parameters_message.body, self.gradient_message.body
        self.slots = tuple(aligned_zeros(size) for _ in self.optimizer.slots)

    def ready(self, start: int) -> None:  # noqa: B027
        """Optional: `gradient[start:]` is final for this step, so its exchange may begin while the rest is computed.

        Args:
            start: A position in the flat gradient.
        """

    def step(self, loss: float, stop: bool = False, share: float | None = None) -> Outcome:
        """Take one step with what `gradient` holds.

        Args:
            loss: This rank's part of the mean loss, weighted as `gradient` is.
            stop: Whether this rank asks all to stop.
            share: This rank's fraction of the global batch, if not an even one. It only serves to estimate the loss.

        Returns:
            The mean loss, and whether to stop.

        Raises:
            TrainingError: A loss or a gradient is not finite, perhaps on one rank only. The arrays may then be half
                updated, and must not be saved.
        """
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}")
        self.share = 1 / self.communicator.size if share is None else share
        outcome = self.exchange(loss, stop)
        self.steps += 1
        return outcome

    @abstractmethod
    def exchange(self, loss: float, stop: bool) -> Outcome:
        """Turn `gradient` into new `parameters`, by messages and `apply`.

        Args:
            loss: This rank's part of the mean loss.
            stop: Whether this rank asks all to stop.

        Returns:
            The mean loss, and whether all ranks stop after this step.
        """

    def apply(self, gradient: Array, step: int | None = None) -> None:
        """Check and clip a whole mean gradient, which is overwritten, and update this rank's parameters with it.

        Args:
            gradient: The flat mean gradient.
            step: The step for the schedule, if not this rank's own.

        Raises:
            TrainingError: The gradient is not finite.
        """
        scale = self.clip_scale(squared_norm(gradient))
        if scale != 1:
            gradient *= scale
        for start in range(0, len(gradient), BLOCK):
            part = self.part(slice(start, min(start + BLOCK, len(gradient))), gradient)
            self.optimizer.update(part, self.steps if step is None else step, self.updates)
        self.updates += 1

    def part(self, where: slice, gradient: Array) -> Part:
        """Cut the flat arrays to a slice, for the optimizer.

        Args:
            where: The slice.
            gradient: The whole flat gradient.

        Returns:
            Views of the parameters, the gradient and the slots.
        """
        return Part(where, self.parameters[where], gradient[where], tuple(slot[where] for slot in self.slots))

    def clip_scale(self, squares: float) -> float:
        """Find the factor that clips a gradient.

        Args:
            squares: The gradient's squared norm.

        Returns:
            A factor of at most 1.

        Raises:
            TrainingError: The norm is not finite.
        """
        if not math.isfinite(squares):
            raise self._diverged("the gradient is not finite")
        limit = self.optimizer.clip_norm
        return 1.0 if limit is None else min(1.0, limit / (math.sqrt(squares) + 1e-6))

    def state(self) -> dict[str, Array]:
        """Take all that is needed to go on, which does not change the course of the run.

        Returns:
            Arrays that are complete on rank 0: the whole "parameters" (the consensus), each slot as "slots/NAME",
            "counts", and perhaps more. They are views, so write them before the next step.
        """
        return {**self._arrays(), "counts": np.array([self.steps, self.updates], np.int64)}

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go on from a saved state. With the same strategy and ranks, the run goes on bit for bit.

        Args:
            state: A `state()` of any strategy and any number of ranks, or "parameters" alone. Only rank 0's is read.

        Raises:
            TrainingError: It is that of a model of another size.
        """
        leads = self.communicator.rank == 0
        counts = np.array(state["counts"] if leads and "counts" in state else (0, 0), np.int64)
        self.communicator.allreduce(counts)  # Also holds rank 0 back until nobody reads what it shares.
        for name, array in self._arrays().items():
            if leads:
                saved = state[name] if name == "parameters" else state.get(name)
                if saved is not None and saved.shape != array.shape:
                    raise TrainingError(
                        f"the saved {name} have shape {saved.shape}, not {array.shape}. Resume with the same model."
                    )
                array[...] = 0 if saved is None else saved
            self._copy_from_root(array)
        self.steps, self.updates = counts.tolist()

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        """Inside the block, `parameters` is the one model to evaluate or save, on every rank.

        Enter it before any collective of your own between steps: ranks that are not `in_step` meet here.

        Yields:
            Nothing.
        """
        yield

    def spread(self) -> float | None:
        """Measure how far the replicas have drifted apart.

        Returns:
            Their root-mean-square distance from their mean, over its norm. None if there is one model.
        """
        return None

    def plan(self, size: int, hosts: Sequence[int]) -> Plan:
        """Say what would be sent. It needs no `start`.

        Args:
            size: The number of parameters.
            hosts: How many ranks each host has.

        Returns:
            What a dry run prints.
        """
        ranks = sum(hosts)
        return Plan(type(self).__name__, piece_bytes(size), 8 * size * (ranks - 1) // ranks)

    def _arrays(self) -> dict[str, Array]:
        slots = {f"slots/{name}": slot for name, slot in zip(self.optimizer.slots, self.slots, strict=True)}
        return {"parameters": self.parameters, **slots}

    def _copy_from_root(self, array: Array) -> None:
        self.communicator.broadcast(array)

    def _diverged(self, symptom: str) -> TrainingError:
        return TrainingError(
            f"{symptom} at step {self.steps + 1}, so training stops; the last checkpoint, if any, is kept. "
            "Lower the learning rate, clip the gradient, or look for NaN in the data."
        )


def squared_norm(array: Array) -> float:
    if len(array) <= BLOCK:
        return float(np.vdot(array, array))
    # Summed by blocks, since float32 loses digits over millions of terms.
    return sum(squared_norm(array[start : start + BLOCK]) for start in range(0, len(array), BLOCK))


def piece_bytes(size: int) -> tuple[int, ...]:
    return tuple(4 * min(PIECE, size - start) for start in range(0, size, PIECE))
