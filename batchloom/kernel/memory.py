"""What compiled code does with raw addresses, which are integers. Nothing here checks them."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from batchloom.kernel.jit import inlined, intrinsic

_BYTE = ir.IntType(8)
_BYTES = _BYTE.as_pointer()
_WORD = ir.IntType(64)
_NOT_VOLATILE = ir.IntType(1)(0)
_DATA_OFFSET = object.__basicsize__  # in NumPy's C interface, the first field of an array


def address(array: np.ndarray) -> int:
    """For Python: `array.ctypes.data`, in a fifth of the time. The caller keeps the array alive."""
    return ctypes.c_ssize_t.from_address(id(array) + _DATA_OFFSET).value


def instructions(generate: Callable[..., Any]) -> Any:
    """An intrinsic of integers, from a function that emits it with an LLVM builder. It gives an integer, or None."""

    @functools.wraps(generate)
    def typed(context: Any, *arguments: Any) -> Any:
        from numba import types

        result = types.void if generate.__annotations__["return"] is None else types.intp
        signature = result(*[types.intp] * len(arguments))
        return signature, lambda context, builder, signature, values: generate(builder, *values)

    return intrinsic(typed)


@instructions
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    """`memcpy`. With a constant size, it is a few instructions."""
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTES, _BYTES, _WORD])
    builder.call(memcpy, [builder.inttoptr(target, _BYTES), builder.inttoptr(source, _BYTES), size, _NOT_VOLATILE])


@instructions
def fill(builder: Any, target: Any, byte: Any, size: Any) -> None:
    """`memset`."""
    memset = builder.module.declare_intrinsic("llvm.memset", [_BYTES, _WORD])
    builder.call(memset, [builder.inttoptr(target, _BYTES), builder.trunc(byte, _BYTE), size, _NOT_VOLATILE])


@instructions
def stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copy 64 bytes to a cache line, past the CPU's caches. Other threads are sure to see them only after a `fence`."""
    line = ir.VectorType(_WORD, 8).as_pointer()
    store = builder.store(
        builder.load(builder.inttoptr(source, line), align=1), builder.inttoptr(target, line), align=64
    )
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@instructions
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@inlined
def clear(target: int, size: int) -> None:
    """Set `size` bytes to zero."""
    fill(target, 0, size)


@instructions
def stack(builder: Any, size: Any) -> Any:
    """The address of a few bytes that last until the calling function returns. Never call it in a loop."""
    words = builder.udiv(builder.add(size, _WORD(7)), _WORD(8))
    return builder.ptrtoint(builder.alloca(_WORD, words), _WORD)


@instructions
def byte_at(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(builder.inttoptr(address, _BYTES)), _WORD)


@instructions
def int32_at(builder: Any, address: Any) -> Any:
    """In the machine's byte order, which is little-endian wherever torch and Numba both run."""
    return builder.sext(builder.load(builder.inttoptr(address, ir.IntType(32).as_pointer()), align=1), _WORD)


@instructions
def big_endian_32(builder: Any, address: Any) -> Any:
    """Unsigned."""
    stored = builder.load(builder.inttoptr(address, ir.IntType(32).as_pointer()), align=1)
    return builder.zext(builder.bswap(stored), _WORD)


@instructions
def big_endian_64(builder: Any, address: Any) -> Any:
    return builder.bswap(builder.load(builder.inttoptr(address, _WORD.as_pointer()), align=1))


@instructions
def acquire(builder: Any, address: Any) -> Any:
    """Read an int64 that another thread may set, and see all that it wrote before."""
    return builder.load_atomic(builder.inttoptr(address, _WORD.as_pointer()), "acquire", 8)


@instructions
def smaller(builder: Any, left: Any, right: Any) -> Any:
    """`min`, which takes far longer to compile."""
    return builder.select(builder.icmp_signed("<", left, right), left, right)


@instructions
def larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.icmp_signed(">", left, right), left, right)


@instructions
def if_at_most(builder: Any, left: Any, right: Any, value: Any) -> Any:
    """`value if left <= right else 0` without a branch, for a search, in which the CPU would guess wrong."""
    chosen = builder.select(builder.icmp_signed("<=", left, right), value, _WORD(0))
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


@instructions
def product(builder: Any, left: Any, right: Any) -> Any:
    """The product of two sizes, or -1 if it overflows or either is negative."""
    result = builder.smul_with_overflow(left, right)
    negative = builder.icmp_signed("<", builder.or_(left, right), _WORD(0))
    unsound = builder.or_(negative, builder.extract_value(result, 1))
    return builder.select(unsound, _WORD(-1), builder.extract_value(result, 0))


@instructions
def prefetch(builder: Any, address: Any) -> None:
    """Ask the memory for a cache line that is soon to be read. Any address is safe."""
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, flag, flag, flag])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    for_reading, in_all_caches, as_data = flag(0), flag(3), flag(1)
    builder.call(function, [builder.inttoptr(address, _BYTES), for_reading, in_all_caches, as_data])


@intrinsic
def read(context: Any, address: Any, index: Any, dtype: Any) -> Any:
    """Element `index` of the values of a NumPy dtype at `address`, which need not be aligned."""
    from numba import types

    element = dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, index, _ = arguments
        first = builder.inttoptr(address, context.get_data_type(element).as_pointer())
        return context.unpack_value(builder, element, builder.gep(first, [index], inbounds=True), align=1)

    return element(types.intp, types.intp, dtype), generate


@intrinsic
def write(context: Any, address: Any, index: Any, dtype: Any, value: Any) -> Any:
    """The reverse of `read`. The value is cast to the dtype as in C."""
    from numba import types

    element = dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, index, _, value = arguments
        first = builder.inttoptr(address, context.get_data_type(element).as_pointer())
        value = context.cast(builder, value, signature.args[3], element)
        context.pack_value(builder, element, value, builder.gep(first, [index], inbounds=True), align=1)

    return types.void(types.intp, types.intp, dtype, value), generate


@intrinsic
def record(context: Any, address: Any, index: Any, dtype: Any) -> Any:
    """Record `index` of those of a structured dtype at `address`. Its fields are read and written in place."""
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, index, _ = arguments
        return builder.gep(builder.inttoptr(address, context.get_value_type(dtype.dtype)), [index])

    return dtype.dtype(types.intp, types.intp, dtype), generate


@intrinsic
def call(context: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of integers, and give the register of its result.

    Unlike a ctypes function, an address that is passed in leaves the caller cacheable.
    """
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = [builder.extract_value(values[1], position) for position in range(len(arguments))]
        words = [context.cast(builder, item, kind, types.intp) for item, kind in zip(items, arguments, strict=True)]
        function = builder.inttoptr(values[0], ir.FunctionType(_WORD, [_WORD] * len(words)).as_pointer())
        return builder.call(function, words)

    return types.intp(types.intp, arguments), generate
