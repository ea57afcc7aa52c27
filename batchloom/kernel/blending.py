"""The innermost step of resizing, in vector instructions: blend a square of values, and turn it on its side.

Values are blended as floats, eight to a vector. Bytes may also be blended in fixed point, sixteen to a vector: a value
then has eight bits of fraction, and a weight sixteen.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from batchloom.kernel.jit import intrinsic
from batchloom.kernel.values import float_limits

FIXED_POINT = np.dtype(np.uint16)
_VALUE_FRACTION_BITS = 8
_WEIGHT_FRACTION_BITS = 16


def lanes_of(real: np.dtype) -> int:
    """The side of a square whose values are blended in this dtype."""
    return 16 if real == FIXED_POINT else 8


@intrinsic
def blend_square(
    context: Any, target: Any, stride: Any, source: Any, taps: Any, source_type: Any, real: Any, target_type: Any
) -> Any:
    """Make each vector of a square as a weighted sum, and write the square's columns `stride` bytes apart.

    `taps` has the address of the terms' offsets from `source`, that of their weights, and their number in each sum.
    Both tables have a row for each term and a column for each vector.
    """
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, stride, source, taps = arguments[:4]
        offsets, weights, count = cgutils.unpack_tuple(builder, taps)
        vectors = (_Floats if isinstance(real.dtype, types.Float) else _FixedPoint)(context, builder, real.dtype)
        word = count.type
        may_be_nan = all(isinstance(dtype.dtype, types.Float) for dtype in (source_type, target_type))

        def term(tap: Any, lane: int) -> Any:
            index = builder.add(builder.mul(tap, word(vectors.lanes)), word(lane))
            offset = builder.load(builder.gep(builder.inttoptr(offsets, word.as_pointer()), [index]))
            weight = builder.load(builder.gep(builder.inttoptr(weights, vectors.type.element.as_pointer()), [index]))
            stored = builder.load(vectors.pointer(builder.add(source, offset), source_type.dtype), align=1)
            vector = stored if source_type == real else vectors.widened(stored, source_type.dtype)
            return vectors.product(vector, vectors.repeated(weight), may_be_nan)

        def sums(lanes: range) -> list[Any]:
            totals = [cgutils.alloca_once_value(builder, term(word(0), lane)) for lane in lanes]
            with cgutils.for_range(builder, count, start=word(1)) as loop:
                for lane, total in zip(lanes, totals, strict=True):
                    builder.store(vectors.sum(builder.load(total), term(loop.index, lane)), total)
            return [builder.load(total) for total in totals]

        # Half a square at a time fits the CPU's registers.
        half = vectors.lanes // 2
        upper = vectors.quarters_transposed(sums(range(half)))
        lower = vectors.quarters_transposed(sums(range(half, vectors.lanes)))
        for row in range(vectors.lanes):
            start = row // half * half
            picks = [*range(start, start + half), *range(vectors.lanes + start, vectors.lanes + start + half)]
            vector = vectors.shuffled(upper[row % half], lower[row % half], picks)
            stored = vector if target_type == real else vectors.rounded(vector, target_type.dtype)
            address = builder.add(target, builder.mul(stride, word(row)))
            builder.store(stored, vectors.pointer(address, target_type.dtype), align=1)

    return types.void(*[types.intp] * 3, taps, source_type, real, target_type), generate


class _Vectors:
    """Emits the instructions. Its dtypes are Numba's."""

    def __init__(self, context: Any, builder: Any, real: Any) -> None:
        self.context = context
        self.builder = builder
        self.real = real
        self.lanes = lanes_of(np.dtype(real.name))
        self.type = self.type_of(real)

    def type_of(self, dtype: Any) -> Any:
        return ir.VectorType(self.context.get_value_type(dtype), self.lanes)

    def pointer(self, address: Any, dtype: Any) -> Any:
        return self.builder.inttoptr(address, self.type_of(dtype).as_pointer())

    def constant(self, value: float) -> Any:
        return self.type([value] * self.lanes)

    def shuffled(self, one: Any, other: Any, picks: list[int]) -> Any:
        return self.builder.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), self.lanes)(picks))

    def repeated(self, value: Any) -> Any:
        in_first_lane = self.builder.insert_element(self.type(None), value, ir.IntType(32)(0))
        return self.shuffled(in_first_lane, in_first_lane, [0] * self.lanes)

    def quarters_transposed(self, rows: list[Any]) -> list[Any]:
        """Transpose the left and the right of half a square, each by itself. CPUs interleave so in one instruction."""
        half, quarter = self.lanes // 2, self.lanes // 4
        low = [side + at + other for side in (0, half) for at in range(quarter) for other in (0, self.lanes)]
        high = [lane + quarter for lane in low]
        for _ in range(quarter.bit_length()):
            pairs = zip(rows[:quarter], rows[quarter:], strict=True)
            rows = [self.shuffled(one, other, picks) for one, other in pairs for picks in (low, high)]
        return rows


class _Floats(_Vectors):
    def widened(self, stored: Any, dtype: Any) -> Any:
        return (self.builder.sitofp if dtype.signed else self.builder.uitofp)(stored, self.type)

    def rounded(self, vector: Any, dtype: Any) -> Any:
        builder = self.builder
        for comparison, limit in zip("><", map(self.constant, float_limits(np.dtype(dtype.name))), strict=True):
            vector = builder.select(builder.fcmp_ordered(comparison, vector, limit), vector, limit)
        name = f"llvm.rint.v{self.lanes}f{self.real.bitwidth}"
        rint = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(self.type, [self.type]))
        return (builder.fptosi if dtype.signed else builder.fptoui)(builder.call(rint, [vector]), self.type_of(dtype))

    def product(self, vector: Any, weights: Any, may_be_nan: bool) -> Any:
        product = self.builder.fmul(vector, weights)
        if not may_be_nan:
            return product
        # A pixel with no weight must not spread its NaN.
        zeros = self.constant(0.0)
        return self.builder.select(self.builder.fcmp_ordered("==", weights, zeros), zeros, product)

    def sum(self, one: Any, other: Any) -> Any:
        return self.builder.fadd(one, other)


class _FixedPoint(_Vectors):
    def widened(self, stored: Any, dtype: Any) -> Any:
        return self.builder.shl(self.builder.zext(stored, self.type), self.constant(_VALUE_FRACTION_BITS))

    def rounded(self, vector: Any, dtype: Any) -> Any:
        builder = self.builder
        raised = builder.add(vector, self.constant(1 << _VALUE_FRACTION_BITS - 1))
        return builder.trunc(builder.lshr(raised, self.constant(_VALUE_FRACTION_BITS)), self.type_of(dtype))

    def product(self, vector: Any, weights: Any, may_be_nan: bool) -> Any:
        builder = self.builder
        wide = ir.VectorType(ir.IntType(32), self.lanes)
        product = builder.mul(builder.zext(vector, wide), builder.zext(weights, wide))
        return builder.trunc(builder.lshr(product, wide([_WEIGHT_FRACTION_BITS] * self.lanes)), self.type)

    def sum(self, one: Any, other: Any) -> Any:
        return self.builder.add(one, other)
