"""A net together with its weights."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from devplace.arguments import as_path, require, wrong_type
from devplace.devices.generators import Generator, default_generator
from devplace.errors import NetError
from devplace.files import PathLike
from devplace.net import fills
from devplace.net.binary import net_bytes
from devplace.net.copies import originals
from devplace.net.folders import save_folder
from devplace.net.loads import loads_everything
from devplace.net.ops import Net, Op
from devplace.net.schema import Message, NetDef
from devplace.net.versions import effects
from devplace.tensors import Array, TensorSpec


@dataclass(frozen=True, repr=False)
class Model:
    """A Caffe2 net, and the init net that runs once before it. Change it with `dataclasses.replace`.

    `devplace.load` makes one from files, from bytes or from Caffe2's own NetDef messages.

    Args:
        net: The operators that run for each batch.
        init: The operators that make the weights.
        value_info: The types and shapes of inputs, by name.
        source: What messages call the model.
        seed: What random fills derive their values from, together with the name of their blob.
        seed_chosen: Whether the caller chose that seed.
        files: The files that were read.

    Raises:
        UsageError: `net` or `init` is not a `Net`.
    """

    net: Net
    init: Net = field(default_factory=Net)
    value_info: Mapping[str, TensorSpec] = field(default_factory=dict, hash=False)
    """The types and shapes of inputs, where value_info.json gave them."""
    source: str = field(default="", compare=False)
    """What messages call the model."""
    seed: int = field(default_factory=lambda: default_generator().initial_seed)
    """Random fills derive their values from this and from the name of their blob."""
    seed_chosen: bool = field(default=False, compare=False)
    """False where the seed is only that of the default generator."""
    files: tuple[Path, ...] = field(default=(), compare=False)
    """The files that were read. An edited model keeps them, so they do not identify its content."""

    def __post_init__(self) -> None:
        for name, given in (("net", self.net), ("init", self.init)):
            require(name, given, Net, "a devplace.Net. For a path, bytes or a NetDef, call devplace.load(net, init)")

    @cached_property
    def weights(self) -> Mapping[str, Array]:
        """Each blob whose last write in the init net is a fill. The arrays are read-only, and made when asked for."""
        return _Weights(self)

    def filled(self, position: int) -> Array:
        """Evaluate one fill of the init net.

        Args:
            position: The fill's index in `init.ops`.

        Returns:
            The read-only array that it makes.

        Raises:
            NetError: That operator is no fill without inputs, or is malformed.
        """
        op = self.init.ops[position]
        if not (fills.is_random(op) and fills.is_fill(op)):
            return fills.evaluate_fill(op)
        own_seed = self._own_seed(op)
        generator = Generator(self.seed if own_seed is None else own_seed)
        return fills.evaluate_fill(op, generator.derive("fill", op.outputs[0], self._later_draws[position]))

    @property
    def has_unseeded_fills(self) -> bool:
        """Whether the init net draws random values for which neither the file nor the caller chose a seed."""
        return not self.seed_chosen and any(
            fills.is_random(op) and self._own_seed(op) is None for op in self.init.walk()
        )

    def with_weights(self, weights: Mapping[str, Array]) -> "Model":
        """A model with these weights set, or added.

        A weight that exists keeps its place, its device and any Int8 scale. In a placed net, a weight and its copies on
        other devices are one, and any of their names sets them all.

        Args:
            weights: The new arrays, by the name of their blob. They are copied.

        Returns:
            A new model. This one does not change.

        Raises:
            NetError: Caffe2 cannot store an array, or two copies of one weight are given different values.
        """
        require("weights", weights, Mapping, "arrays by name, in a dict")
        places = _weight_places(self.init)
        new_ops: list[tuple[Op, ...]] = [(op,) for op in self.init.ops]
        for name, array in _by_original(weights, originals(self.init)).items():
            if name not in places:
                new_ops.append(fills.fill_ops(name, array))
                continue
            *parts, last = places[name]
            for position in parts:
                new_ops[position] = ()
            new_ops[last] = _refilled(self.init.ops[last], np.asarray(array))
        return replace(self, init=replace(self.init, ops=tuple(op for group in new_ops for op in group)))

    def save(self, folder: PathLike, text: bool = False) -> None:
        """Write predict_net.pb and init_net.pb, and value_info.json if there is any. All appear, or none.

        Args:
            folder: Where to write. It is made if it is missing.
            text: Write .pbtxt files in place of .pb.

        Raises:
            FileError: The folder cannot be written, text would lose fields, or an older file there would be loaded
                instead.
        """
        save_folder(as_path("folder", folder), self.net, self.init, self.value_info, text)

    def to_netdefs(self, message_class: Any = NetDef) -> tuple[Message, Message]:
        """The net and the init net as protobuf messages.

        Args:
            message_class: Such as `caffe2_pb2.NetDef`, for code that insists on it. The default has the same fields
                and the same bytes on the wire, and Caffe2's `workspace` and `Predictor` take it as it is.

        Returns:
            The predict net and the init net, as new messages that share nothing with the model.

        Raises:
            NetError: A net is over protobuf's limit of 2 GB. `save` has no such limit.
            UsageError: `message_class` is not a class of protobuf messages.
        """
        if not (isinstance(message_class, type) and hasattr(message_class, "FromString")):
            raise wrong_type("message_class", message_class, "a protobuf class, such as caffe2_pb2.NetDef")
        return message_class.FromString(net_bytes(self.net)), message_class.FromString(net_bytes(self.init))

    def __repr__(self) -> str:
        return f"<Model {self.source or self.net.name!r}: {len(self.net.ops)} operators, {len(self.weights)} weights>"

    def _own_seed(self, op: Op) -> int | None:
        options = (op.device_option, self.init.device_option)
        return next((option.random_seed for option in options if option and option.random_seed is not None), None)

    @cached_property
    def _later_draws(self) -> list[int]:
        """How many later random fills write each operator's blob. Dropping overwritten fills leaves it unchanged."""
        seen: Counter[tuple[str, ...]] = Counter()
        counts = []
        for op in reversed(self.init.ops):
            counts.append(seen[op.outputs])
            seen[op.outputs] += fills.is_random(op)
        return counts[::-1]


def require_model(given: object, name: str = "model") -> None:
    require(name, given, Model, "a devplace.Model, such as devplace.load reads from a Caffe2 net")


class _Weights(Mapping[str, Array]):
    def __init__(self, model: Model) -> None:
        # A copy, so that no cycle keeps the model's mapped file open after its last use.
        self._model = replace(model)
        self._places = _weight_places(model.init)

    def __getitem__(self, name: str) -> Array:
        *parts, last = self._places[name]
        if not parts:
            return self._model.filled(last)
        return fills.join_parts(self._model.init.ops[last], [self._model.filled(position) for position in parts])

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"<weights {', '.join(map(repr, self._places))}>"


def _by_original(weights: Mapping[str, Array], original_of: Mapping[str, str]) -> dict[str, Array]:
    merged: dict[str, Array] = {}
    for name, array in weights.items():
        original = original_of.get(name, name)
        first = merged.setdefault(original, array)
        if first is not array and not np.array_equal(first, array):
            raise NetError(f"{original!r} and its copy on another device are one weight. Give it one value.")
    return merged


def _weight_places(init: Net) -> dict[str, tuple[int, ...]]:
    """The positions of the operators that make each weight: one fill, or the several that `fill_ops` can give."""
    places: dict[str, tuple[int, ...]] = {}
    aliased: dict[str, str] = {}
    for position, op in enumerate(init.ops):
        # Writing to an alias changes the blob whose storage it shares.
        for blob in aliased.keys() & op.outputs:
            places.pop(aliased[blob], None)
        if op.type.startswith("Alias") and op.inputs and op.outputs and op.inputs != op.outputs:
            aliased[op.outputs[0]] = aliased.get(op.inputs[0], op.inputs[0])
        if fills.is_fill(op):
            places[op.outputs[0]] = (position,)
        elif fills.joins_parts(op) and all(len(places.get(part, ())) == 1 for part in op.inputs):
            places[op.outputs[0]] = (*(places.pop(part)[0] for part in op.inputs), position)
        elif any(map(loads_everything, Net((op,)).walk())):
            places.clear()
        else:
            for blob in effects(op).writes:
                places.pop(blob, None)
    return places


def _refilled(old: Op, array: Array) -> tuple[Op, ...]:
    name = old.outputs[0]
    made: tuple[Op, ...]
    if fills.is_quantized(old):
        made = (fills.quantized_fill(name, array, old.args.get("Y_scale", 1.0), old.args.get("Y_zero_point", 0)),)
    else:
        made = fills.fill_ops(name, array)
    return tuple(replace(op, name=old.name, device_option=old.device_option) for op in made)
