"""The first values of a new head, drawn here so that every program that runs the model sees the same ones."""

import math

import numpy as np

from devplace.devices.generators import Generator
from devplace.tensors import Array


def xavier(name: str, shape: tuple[int, ...], seed: int) -> Array:
    bound = math.sqrt(3 / max(math.prod(shape[1:]), 1))
    return _stream(name, seed).uniform(-bound, bound, shape).astype(np.float32)


def gaussian(name: str, shape: tuple[int, ...], seed: int, std: float) -> Array:
    return _stream(name, seed).normal(0, std, shape).astype(np.float32)


def _stream(name: str, seed: int) -> np.random.Generator:
    return Generator(seed).derive("new head", name).numpy()
