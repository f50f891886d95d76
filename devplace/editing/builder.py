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

    Operators and weights go on the device of the `device_scope` around them.

    Args:
        name: The net's name.
        seed: The seed of the random fills. By default, the default generator's.
    """

    def __init__(self, name: str = "", *, seed: int | None = None) -> None:
        model = Model(Net(name=name), Net(name=name and f"{name}_init"))
        self._editor = Editor(model if seed is None else replace(model, seed=seed, seed_chosen=True))
        self._prefix = ""

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Put `name/` before each new name in the block. Blobs that are read are always given by their full name.

        Args:
            name: The scope. Scopes can be nested.

        Yields:
            Nothing.
        """
        outer = self._prefix
        self._prefix = f"{outer}{name.rstrip('/')}/"
        try:
            yield
        finally:
            self._prefix = outer

    def input(self, name: str, dtype: DTypeLike = "float32", shape: Sequence[Dim] | None = None) -> str:
        """Add a blob that the caller feeds.

        Args:
            name: Its name within the scope.
            dtype: Its element type.
            shape: Its sizes, of which strings name dynamic ones.

        Returns:
            The blob's full name.

        Raises:
            NetError: The name is taken.
        """
        name = self._scoped(name)
        self._editor.add_input(str(name), dtype, shape)
        return name

    def weight(self, name: str, value: ArrayLike | Op) -> str:
        """Add a blob to the init net.

        Args:
            name: Its name within the scope.
            value: An array, or a fill from `initializers`.

        Returns:
            The blob's full name.

        Raises:
            NetError: The name is taken.
        """
        name = self._scoped(name)
        self._editor.add_weight(str(name), value)
        return name

    def op(self, type: str, inputs: str | Sequence[str], output: str | None = None, /, **args: object) -> str:
        """Add an operator with one output.

        Args:
            type: Caffe2's type, such as `Relu`.
            inputs: The full name of each blob that it reads.
            output: The name of its result. By default that is made from its type.
            **args: The operator's arguments.

        Returns:
            The result's full name.

        Raises:
            NetError: Nothing writes an input, or Caffe2 would refuse the operator.
        """
        output = output or _Scoped(self._editor.fresh_name(self._scoped(type.lower())))
        return self.ops(type, inputs, [output], **args)[0]

    def ops(self, type: str, inputs: str | Sequence[str], outputs: Sequence[str], /, **args: object) -> tuple[str, ...]:
        """Add an operator with any number of outputs.

        Args:
            type: Caffe2's type, such as `Relu`.
            inputs: The full name of each blob that it reads.
            outputs: The names of its results.
            **args: The operator's arguments.

        Returns:
            The results' full names.

        Raises:
            NetError: Nothing writes an input, or Caffe2 would refuse the operator.
        """
        names = tuple(map(self._scoped, [outputs] if isinstance(outputs, str) else outputs))
        read = [inputs] if isinstance(inputs, str) else inputs
        self._editor.append(Op.make(type, list(map(str, read)), list(map(str, names)), **args))
        return names

    def conv(self, x: str, name: str, channels: tuple[int, int], kernel: int, bias: bool = True, **args: object) -> str:
        """Add a 2-D convolution, with the weights `name_w` and `name_b`.

        Args:
            x: The blob that it reads.
            name: The name of its result, and the stem of its weights' names.
            channels: How many it reads, and how many it writes.
            kernel: The side of its window.
            bias: Whether it has one.
            **args: Conv's other arguments, such as `stride`, `pad` and `group`.

        Returns:
            The result's full name.

        Raises:
            NetError: A name is taken, or the channels do not divide into the groups.
        """
        group = args.get("group", 1)
        if not isinstance(group, int) or group < 1 or channels[0] % group or channels[1] % group:
            raise NetError(f"the channels of {name!r}, {channels}, do not divide into {group!r} groups.")
        depth, window = (channels[0] // group,), (kernel, kernel)
        shape = (channels[1], *(window + depth if args.get("order") == "NHWC" else depth + window))
        with self._editor.atomic():
            weights = self._layer_weights(name, shape, bias)
            return self.op("Conv", [x, *weights], name, kernel=kernel, **args)

    def fc(self, x: str, name: str, features: tuple[int, int], **args: object) -> str:
        """Add a fully connected layer, with the weights `name_w` and `name_b`.

        Args:
            x: The blob that it reads.
            name: The name of its result, and the stem of its weights' names.
            features: How many it reads, and how many it writes.
            **args: FC's other arguments, such as `axis`.

        Returns:
            The result's full name.

        Raises:
            NetError: The name is taken.
        """
        with self._editor.atomic():
            return self.op("FC", [x, *self._layer_weights(name, features[::-1], bias=True)], name, **args)

    def batch_norm(self, x: str, name: str, channels: int, **args: object) -> str:
        """Add a SpatialBN in test mode, with weights named as Caffe2 does: `name_s`, `_b`, `_rm` and `_riv`.

        Args:
            x: The blob that it reads.
            name: The name of its result, and the stem of its weights' names.
            channels: How many it normalises.
            **args: SpatialBN's other arguments, such as `epsilon`.

        Returns:
            The result's full name.

        Raises:
            NetError: The name is taken.
        """
        with self._editor.atomic():
            weights = [
                self.weight(self._suffixed(name, suffix), initializers.constant([channels], value))
                for suffix, value in (("s", 1), ("b", 0), ("rm", 0), ("riv", 1))
            ]
            return self.op("SpatialBN", [x, *weights], name, is_test=1, **args)

    def finish(self, *outputs: str) -> Model:
        """Give the model so far. Building can go on.

        Args:
            *outputs: The blobs to declare as outputs. By default, the results that nothing reads.

        Returns:
            The net with its init net.

        Raises:
            NetError: There is no such blob.
        """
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
