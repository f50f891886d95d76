"""The fused layouts. A row holds its codes, packed from the low bits up, and then its scale and its bias."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from devplace.export.operators.rowwise.float_bytes import from_bytes, to_bytes
from devplace.graph import Value
from devplace.tensors import DType

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)


def bits_of(op_type: str) -> int:
    """The bits of a code, which the operator's name gives."""
    [digit] = re.findall(r"(\d)Bit", op_type)
    return int(digit)


@dataclass(frozen=True)
class RowLayout:
    codes_per_byte: int
    scale_type: DType

    @classmethod
    def of(cls, op_type: str) -> "RowLayout":
        bits = 8 if "Fake" in op_type else bits_of(op_type)
        return cls(8 // bits, SINGLE if bits == 8 and "HalfScaleBias" not in op_type else HALF)

    def fuse(self, codes: Value, scale: Value, bias: Value) -> Value:
        """The bytes of a matrix of codes, given a column of scales and one of biases."""
        g, step = codes.g, self.codes_per_byte
        packed = codes if step == 1 else codes.slice(1, 0, None, step)
        for place in range(1, step):
            packed = packed + codes.slice(1, place, None, step) * 2 ** (8 // step * place)
        trailer = to_bytes(g.concat([scale, bias], 1), self.scale_type).flatten()
        return g.concat([packed.cast(np.uint8), trailer], 1)

    def restore(self, rows: Value, dtype: DTypeLike = np.float32) -> Value:
        """The numbers that a matrix of fused rows stands for, computed in `dtype`."""
        g, size, bits = rows.g, self.scale_type.itemsize, 8 // self.codes_per_byte
        codes, trailer = rows.slice(1, 0, -2 * size), rows.slice(1, -2 * size).reshape([rows.dim(0), 2, size])
        if self.codes_per_byte > 1:
            codes_of_byte = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
            codes = g.constant(codes_of_byte, dtype).gather(codes.cast(np.int32)).flatten()
        return scaled(codes, from_bytes(trailer, self.scale_type).cast(dtype))


def scaled(codes: Value, scale_bias: Value) -> Value:
    """`code * scale + bias`, given a scale and a bias for each row."""
    scale, bias = (scale_bias.gather(column, 1).with_rank(codes.rank) for column in (0, 1))
    return codes.cast(scale.dtype) * scale + bias
