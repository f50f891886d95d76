"""Least squares under any strategy, and the same descent written out in float64."""

import numpy as np

from devplace.distributed import UpdateRule, create_strategy

RATE, MOMENTUM = 0.05, 0.5


class Toy:
    """Each of a step's samples is a target that pulls the parameters towards itself: the loss is |w - t|^2 / 2n."""

    def __init__(self, size=1000, batch=7):
        self.size, self.batch = size, batch
        generator = np.random.default_rng(0)
        self.initial, self.centre, self._noise = generator.standard_normal((3, size), np.float32)

    def targets(self, step):
        rows = [self.centre + 0.1 * np.roll(self._noise, 1 + step * self.batch + row) for row in range(self.batch)]
        return np.stack(rows)

    def part(self, parameters, step, rank=0, ranks=1):
        """A rank's part of the loss and of the gradient, and its share of the batch."""
        errors = parameters - np.array_split(self.targets(step), ranks)[rank]
        loss = float(np.square(errors).sum()) / 2 / self.size / self.batch
        return loss, errors.sum(axis=0) / self.batch, len(errors) / self.batch

    def expected(self, steps, clip_norm=None):
        """The parameters, velocity and losses of one process."""
        parameters, velocity, losses = self.initial.astype(np.float64), 0, []
        for step in range(steps):
            loss, gradient, _ = self.part(parameters, step)
            if clip_norm is not None:
                gradient *= min(1, clip_norm / np.linalg.norm(gradient))
            velocity = MOMENTUM * velocity + gradient
            parameters = parameters - RATE * velocity
            losses.append(loss)
        return parameters, velocity, losses

    def expected_replicas(self, steps, ranks, mixing):
        """Each rank's parameters when `mixing(step)` is the matrix that mixes them after their own updates."""
        replicas, velocity = np.tile(self.initial.astype(np.float64), (ranks, 1)), 0
        for step in range(steps):
            gradients = np.stack([ranks * self.part(replicas[rank], step, rank, ranks)[1] for rank in range(ranks)])
            velocity = MOMENTUM * velocity + gradients
            replicas = mixing(step) @ (replicas - RATE * velocity)
        return replicas

    def start(self, communicator, name, options=None, *, state=None, update=None, **optimizer):
        strategy = create_strategy(name, options)
        strategy.start(communicator, UpdateRule(self.size, ("velocity",), update or sgd, **optimizer))
        strategy.restore({} if communicator.rank else state or {"parameters": self.initial})
        return strategy

    def step(self, strategy, stop=False, parameters=None):
        ranks = strategy.communicator
        parameters = strategy.parameters if parameters is None else parameters
        loss, gradient, share = self.part(parameters, strategy.steps, ranks.rank, ranks.size)
        strategy.gradient[:] = gradient
        return strategy.step(loss, stop, share)

    def train(self, strategy, steps):
        """The losses, and a copy of the state, after going on to `steps`."""
        losses = [self.step(strategy).loss for _ in range(strategy.steps, steps)]
        return losses, {name: array.copy() for name, array in strategy.state().items()}


def sgd(part, step, updates):
    (velocity,) = part.slots
    velocity *= MOMENTUM
    velocity += part.gradient
    part.parameters[:] -= RATE * velocity
