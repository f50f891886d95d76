"""Pickled weights, as Detectron saves them, read without running anything that the file names.

Even NumPy's own constructors are unsafe on a hostile pickle, so stand-ins only note their arguments.
Python's pure unpickler is the base: the C one allocates whatever a file asks for.
"""

import io
import pickle
import re
import struct
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from devplace.errors import FileError
from devplace.net import limits
from devplace.net.tensor_protos import shaped
from devplace.tensors import Array, DType
from devplace.wire import Buffer

_START = re.compile(rb"\x80[\x02-\x05]|\(dp[01]\r?\n|\}q[\x00\x01]|ccollections\n")
_MALFORMED = (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError, OverflowError)


def is_pickle(content: Buffer) -> bool:
    return bool(_START.match(content[:16]))


def read_pickled_arrays(content: Buffer, what: str) -> tuple[dict[str, Array], dict[str, str]]:
    """The numeric arrays of a pickled dict, or of its entry "blobs"; and what kind of thing each other entry is."""
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        with warnings.catch_warnings(action="ignore"):  # About odd escapes in Python 2's strings.
            top = _Unpickler(file, encoding="bytes").load()
        if isinstance(top, dict):
            top = top.get(b"blobs", top.get("blobs", top))
        entries = top.items() if isinstance(top, dict) else ()
        arrays = {_text(name): value.array() for name, value in entries if isinstance(value, _PickledArray)}
    except (_RefusedError, *_MALFORMED, EOFError, struct.error) as error:
        # A name that is cut short is refused too.
        if isinstance(error, _RefusedError) and (file.tell() < len(content) or content[-1:] == pickle.STOP):
            raise FileError(f"{what} is refused: {error}. Save the weights with numpy.savez instead.") from None
        raise FileError(f"{what} is a truncated or damaged pickle. Download or save it again.") from error
    numeric = {name: array for name, array in arrays.items() if array is not None}
    if not numeric:
        raise FileError(f"{what} is a pickle, but not of a dict of NumPy arrays. Save the weights with numpy.savez.")
    if sum(array.nbytes for array in numeric.values()) > len(content) + limits.MAX_FILL_BYTES:
        raise FileError(f"{what} repeats its arrays beyond the limit of {limits.MAX_FILL_BYTES >> 30} GiB. Check it.")
    others = {name.decode(errors="replace") if isinstance(name, bytes) else str(name): value for name, value in entries}
    kinds = {_PickledArray: "an array of other things than numbers", _Dict: "a Python dict"}
    return numeric, {
        name: kinds.get(type(value), f"a Python {type(value).__name__}")
        for name, value in others.items()
        if name not in numeric
    }


class _RefusedError(Exception):
    pass


class _PickledDType:
    def __init__(self, code: object, *_: object) -> None:
        self._code = _text(code)
        self._byte_order = "="

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self._byte_order = _text(state[1])

    def numeric(self) -> DType | None:
        code = self._byte_order + self._code
        return np.dtype(code) if re.fullmatch("[<>=|](b1|[iu][1248]|f[248])", code) else None


class _PickledArray:
    def __init__(self, shape: Any = None, dtype: Any = None, fortran_order: Any = False, content: Any = None) -> None:
        self._state: tuple[Any, ...] = shape, dtype, fortran_order, content

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self._state = state[-4:]

    def array(self) -> Array | None:
        shape, pickled_dtype, fortran_order, content = self._state
        if (dtype := pickled_dtype.numeric()) is None:
            return None
        if not all(type(size) is int and size.bit_length() < 64 for size in shape):
            raise ValueError("a shape is not whole numbers")
        elements = np.frombuffer(content, dtype)
        return shaped(elements, shape[::-1]).T if fortran_order else shaped(elements, shape)


def _text(name: object) -> str:
    if not isinstance(name, str | bytes):
        raise TypeError("a name is not text")
    return (name.encode() if isinstance(name, str) else name).decode()


def _plain_key(key: object) -> object:
    # Hashing nested tuples can take for ever, and large integers can be made to collide.
    if not (key is None or isinstance(key, str | bytes) or (isinstance(key, int) and key.bit_length() < 60)):
        raise _RefusedError("it has a dict whose keys are not names or small numbers")
    return key


class _Dict(dict[object, object]):
    def __setitem__(self, key: object, value: object) -> None:
        super().__setitem__(_plain_key(key), value)


class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {}
    _work = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > 2 * limits.MAX_PARTS:
            raise _RefusedError(f"it is a pickle of more than {2 * limits.MAX_PARTS:,} steps, which is the limit")

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        stand_ins: dict[str, Callable[..., object]] = {
            "numpy.ndarray": lambda: None,
            "numpy.dtype": _PickledDType,
            "numpy.core.multiarray._reconstruct": lambda *_: _PickledArray(),
            "numpy.core.multiarray.scalar": lambda dtype, content: _PickledArray((), dtype, False, content),
            "numpy.core.numeric._frombuffer": lambda content, dtype, shape, order: _PickledArray(
                shape, dtype, order == "F", content
            ),
            "collections.OrderedDict": self._dict_of,
            "_codecs.encode": self._bytes_of,
            "builtins.bytes": lambda: b"",
            "builtins.set": lambda items: items,
            "builtins.frozenset": lambda items: items,
        }
        found = stand_ins.get(
            f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        )
        if found is None:
            raise _RefusedError(f"it is a pickle that names {f'{module}.{name}'!r:.100}, and only arrays are allowed")
        self.spend(10)
        # A function, so that the file gets no class to make instances of or to change.
        return lambda *arguments: found(*arguments)

    def _dict_of(self, pairs: Any = ()) -> _Dict:
        self.spend(len(pairs))
        return _Dict((_plain_key(key), value) for key, value in pairs)

    def _bytes_of(self, text: str, encoding: str) -> bytes:
        self.spend(len(text) >> 10)
        return text.encode("latin-1")

    def _load_dict(self) -> None:
        items = self.pop_mark()
        self.stack.append(self._dict_of(list(zip(items[::2], items[1::2], strict=True))))

    def _load_build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], _PickledArray | _PickledDType):
            raise _RefusedError("it is a pickle that sets the state of something other than an array")
        self.stack[-1].__setstate__(state)

    def _load_reduce(self) -> None:
        arguments = self.stack.pop()
        if not isinstance(arguments, tuple) or len(arguments) > 4:
            raise TypeError("no stand-in takes these arguments")
        self.stack[-1] = self.stack[-1](*arguments)


def _counted(step: Callable[[Any], None]) -> Callable[[_Unpickler], None]:
    def counted(unpickler: _Unpickler) -> None:
        unpickler.spend(1)
        step(unpickler)

    return counted


def _refuse(_: _Unpickler) -> None:
    raise _RefusedError("it is a pickle of objects other than arrays and plain containers")


_STEPS = pickle._Unpickler.dispatch
_OBJECT_STEPS = (pickle.OBJ, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.PERSID, pickle.BINPERSID)
_OWN_STEPS: dict[bytes, Callable[[Any], None]] = {
    **dict.fromkeys((*_OBJECT_STEPS, pickle.EXT1, pickle.EXT2, pickle.EXT4), _refuse),
    pickle.EMPTY_DICT: lambda unpickler: unpickler.stack.append(_Dict()),
    pickle.DICT: _Unpickler._load_dict,
    pickle.BUILD: _Unpickler._load_build,
    pickle.REDUCE: _Unpickler._load_reduce,
    # Sets become lists, which hash nothing.
    pickle.EMPTY_SET: _STEPS[ord(pickle.EMPTY_LIST)],
    pickle.ADDITEMS: _STEPS[ord(pickle.APPENDS)],
    pickle.FROZENSET: _STEPS[ord(pickle.LIST)],
    # Bytes are read before they are allocated, unlike a bytearray.
    pickle.BYTEARRAY8: _STEPS[ord(pickle.BINBYTES8)],
}
_Unpickler.dispatch.update({code: _counted(_OWN_STEPS.get(bytes([code]), step)) for code, step in _STEPS.items()})
