"""A vector of 16 float32 for numba kernels whose loops the compiler does not vectorize well by itself.

LLVM maps it to the registers that the processor has. Loads and stores take a flat index, and check no bounds.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

VECTOR_LENGTH = 16
_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_LENGTH)


class _VectorType(types.Type):
    pass


_vector_type = _VectorType("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _get_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


def _broadcast_scalar(builder: Any, scalar: Any) -> Any:
    lanes = builder.insert_element(_VECTOR(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(lanes, lanes, ir.VectorType(ir.IntType(32), VECTOR_LENGTH)(None))


def _to_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _vector_type:
        return value
    return _broadcast_scalar(builder, context.cast(builder, value, numba_type, types.float32))


def _is_float32_array(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


def _type_load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, args)
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return (_vector_type(array, types.intp), generate) if _is_float32_array(array) else None


def _type_load_repeated(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast_scalar(builder, builder.load(_get_pointer(context, builder, signature, args)))

    return (_vector_type(array, types.intp), generate) if _is_float32_array(array) else None


def _type_store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_pointer(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return (types.void(array, types.intp, _vector_type), generate) if _is_float32_array(array) else None


def _type_make_zeros(typing_context: Any) -> Any:
    return _vector_type(), lambda *_: _VECTOR(None)


def _define_binary_operation(emit: Any) -> Any:
    """Either operand may be a scalar."""

    def type_operation(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(
                builder, *(_to_vector(context, builder, *pair) for pair in zip(args, signature.args, strict=True))
            )

        return _vector_type(left, right), generate

    return intrinsic(type_operation)


def _overload_operator(python_operator: Any, emit: Any) -> None:
    operation = _define_binary_operation(lambda builder, a, b: emit(builder, a, b, flags=["contract"]))

    @overload(python_operator, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: operation(left, right)) if _vector_type in (left, right) else None


load: Any = intrinsic(_type_load)
load_repeated: Any = intrinsic(_type_load_repeated)  # one element in every lane
store: Any = intrinsic(_type_store)
make_zeros: Any = intrinsic(_type_make_zeros)
maximum = _define_binary_operation(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
