"""Machine operations that numba lacks: atomics on int64 arrays, arrays at raw addresses, and prefetch.

They can be called from compiled code only. The atomics are sequentially consistent.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _word(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


@intrinsic
def load(typing: Any, words: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, args), "seq_cst", 8)

    return types.int64(words, types.intp), generate


def _read_modify_write(operation: str) -> Any:
    def declare(typing: Any, words: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, _word(context, builder, signature, args), args[2], "seq_cst")

        return types.int64(words, types.intp, types.int64), generate

    return intrinsic(declare)


# Each returns the value that the word had before.
exchange = _read_modify_write("xchg")
fetch_add = _read_modify_write("add")
fetch_max = _read_modify_write("max")


@intrinsic
def compare_and_swap(typing: Any, words: Any, index: Any, expected: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        outcome = builder.cmpxchg(_word(context, builder, signature, args), args[2], args[3], "seq_cst")
        return builder.extract_value(outcome, 1)

    return types.boolean(words, types.intp, types.int64, types.int64), generate


@intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    """The address as a pointer to elements of the type that the array `like` has."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, like), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Starts to fetch a cache line that is about to be written."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), int32(1), int32(3), int32(1)])
        return context.get_dummy_value()

    return types.void(types.int64), generate
