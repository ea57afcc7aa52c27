"""What compiled code does with raw addresses, which are integers. Nothing here checks them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()


@intrinsic
def copy(context: Any, target: Any, source: Any, size: Any) -> Any:
    """`memcpy`. With a constant size, it is a few instructions."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source, size = arguments
        cgutils.raw_memcpy(builder, builder.inttoptr(target, _BYTES), builder.inttoptr(source, _BYTES), size, 1)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def clear(context: Any, target: Any, size: Any) -> Any:
    """Set `size` bytes to zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, size = arguments
        cgutils.memset(builder, builder.inttoptr(target, _BYTES), size, 0)

    return types.void(types.intp, types.intp), generate


@intrinsic
def read(context: Any, address: Any, index: Any, dtype: Any) -> Any:
    """Element `index` of the values of a NumPy dtype at `address`, which need not be aligned."""
    element = dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, index, _ = arguments
        first = builder.inttoptr(address, context.get_data_type(element).as_pointer())
        return context.unpack_value(builder, element, builder.gep(first, [index], inbounds=True), align=1)

    return element(types.intp, types.intp, dtype), generate


@intrinsic
def write(context: Any, address: Any, index: Any, dtype: Any, value: Any) -> Any:
    """The reverse of `read`. The value is cast to the dtype as in C."""
    element = dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, index, _, value = arguments
        first = builder.inttoptr(address, context.get_data_type(element).as_pointer())
        value = context.cast(builder, value, signature.args[3], element)
        context.pack_value(builder, element, value, builder.gep(first, [index], inbounds=True), align=1)

    return types.void(types.intp, types.intp, dtype, value), generate


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Ask the memory for a cache line that is soon to be read. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, in_all_caches, as_data = flag(0), flag(3), flag(1)
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), for_reading, in_all_caches, as_data])

    return types.void(types.intp), generate


@intrinsic
def call(context: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of integers, and give the register of its result.

    Unlike a ctypes function, an address that is passed in leaves the caller cacheable.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = context.get_value_type(types.intp)
        items = cgutils.unpack_tuple(builder, values[1])
        words = [context.cast(builder, item, kind, types.intp) for item, kind in zip(items, arguments, strict=True)]
        function = builder.inttoptr(values[0], ir.FunctionType(word, [word] * len(words)).as_pointer())
        return builder.call(function, words)

    return types.intp(types.intp, arguments), generate
