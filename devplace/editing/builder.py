"""Making a net from nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from numpy.typing import ArrayLike, DTypeLike

from devplace.editing import initializers
from devplace.editing.editor import Editor
from devplace.errors import NetError
from devplace.net import Model, Net, Op
from devplace.tensors import Dim


class _Scoped(str):
    """A name that a builder handed out. It is complete, so no scope is put before it again."""

    __slots__ = ()


class NetBuilder:
    """Builds a net and its init net, one operator at a time. Each method returns the names of the blobs that it made.

    Operators and weights go on the device of the `device_scope` around them. `seed` is that of the random fills.
    """

    def __init__(self, name: str = "", *, seed: int | None = None) -> None:
        model = Model(Net(name=name), Net(name=name and f"{name}_init"))
        self._editor = Editor(model if seed is None else replace(model, seed=seed, seed_chosen=True))
        self._prefix = ""

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Put `name/` before each new name in the block. Blobs that are read are always given by their full name."""
        outer = self._prefix
        self._prefix = f"{outer}{name.rstrip('/')}/"
        try:
            yield
        finally:
            self._prefix = outer

    def input(self, name: str, dtype: DTypeLike = "float32", shape: Sequence[Dim] | None = None) -> str:
        """A blob that the caller feeds. Strings in `shape` name free sizes."""
        name = self._scoped(name)
        self._editor.add_input(str(name), dtype, shape)
        return name

    def weight(self, name: str, value: ArrayLike | Op) -> str:
        """A blob of the init net, from an array or one of `initializers`."""
        name = self._scoped(name)
        self._editor.add_weight(str(name), value)
        return name

    def op(self, type: str, inputs: str | Sequence[str], output: str | None = None, /, **args: object) -> str:
        """An operator with one output, which is named after its type unless it is given."""
        output = output or _Scoped(self._editor.fresh_name(self._scoped(type.lower())))
        return self.ops(type, inputs, [output], **args)[0]

    def ops(self, type: str, inputs: str | Sequence[str], outputs: Sequence[str], /, **args: object) -> tuple[str, ...]:
        """An operator with any number of outputs."""
        names = tuple(map(self._scoped, [outputs] if isinstance(outputs, str) else outputs))
        read = [inputs] if isinstance(inputs, str) else inputs
        self._editor.append(Op.make(type, list(map(str, read)), list(map(str, names)), **args))
        return names

    def conv(self, x: str, name: str, channels: tuple[int, int], kernel: int, bias: bool = True, **args: object) -> str:
        """A 2-D convolution from `channels[0]` to `channels[1]`, with the weights `name_w` and `name_b`."""
        group = args.get("group", 1)
        if not isinstance(group, int) or group < 1 or channels[0] % group or channels[1] % group:
            raise NetError(f"the channels of {name!r}, {channels}, do not divide into {group!r} groups.")
        depth, window = (channels[0] // group,), (kernel, kernel)
        shape = (channels[1], *(window + depth if args.get("order") == "NHWC" else depth + window))
        with self._editor.atomic():
            weights = self._layer_weights(name, shape, bias)
            return self.op("Conv", [x, *weights], name, kernel=kernel, **args)

    def fc(self, x: str, name: str, features: tuple[int, int], **args: object) -> str:
        """A fully connected layer from `features[0]` to `features[1]`, with the weights `name_w` and `name_b`."""
        with self._editor.atomic():
            return self.op("FC", [x, *self._layer_weights(name, features[::-1], bias=True)], name, **args)

    def batch_norm(self, x: str, name: str, channels: int, **args: object) -> str:
        """A SpatialBN in test mode, with weights named as Caffe2 does: `name_s`, `_b`, `_rm` and `_riv`."""
        with self._editor.atomic():
            weights = [
                self.weight(self._suffixed(name, suffix), initializers.constant([channels], value))
                for suffix, value in (("s", 1), ("b", 0), ("rm", 0), ("riv", 1))
            ]
            return self.op("SpatialBN", [x, *weights], name, is_test=1, **args)

    def finish(self, *outputs: str) -> Model:
        """The model so far. By default its outputs are the results that nothing reads."""
        self._editor.set_outputs(*map(str, outputs or self._editor.outputs))
        model = self._editor.model()
        self._editor.set_outputs()
        return model

    def _layer_weights(self, name: str, shape: Sequence[int], bias: bool) -> list[str]:
        weight = self.weight(self._suffixed(name, "w"), initializers.xavier(shape))
        return [weight, self.weight(self._suffixed(name, "b"), initializers.constant(shape[:1]))] if bias else [weight]

    def _suffixed(self, name: str, suffix: str) -> str:
        return _Scoped(f"{self._scoped(name)}_{suffix}")

    def _scoped(self, name: str) -> str:
        return name if isinstance(name, _Scoped) else _Scoped(self._prefix + name)
