"""What made a value, read from the MLIR that has been emitted so far.

XLA fuses a cheap producer into its own gather and computes only the elements that are read. In
front of a custom call it must compute and store them all.
"""

from typing import Any

import numpy as np
from jax.extend.mlir import ir

# These only relabel their first operand.
_TRANSPARENT = {"reshape", "sharding_constraint"}

# XLA stores the results of these whatever reads them. Nearly all other operations are elementwise
# or rearrange elements, and fuse.
_STORED = {
    *("constant", "custom_call", "dot_general", "convolution", "fft", "cholesky"),
    *("triangular_solve", "reduce", "reduce_window", "sort", "scatter", "select_and_scatter"),
    *("dynamic_update_slice", "while", "case", "if", "optimization_barrier", "rng_bit_generator"),
    *("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "collective_permute"),
    *("manual_computation", "top_k"),
}

# The functions that JAX makes of the bodies of `scan` and `fori_loop`.
_LOOP_BODIES = ("closed_call", "eval_jaxpr")

UNSEEN = "the caller of a nested jit"


def _name(operation: Any) -> str:
    return operation.name.split(".")[-1]


def _function_name(function: Any) -> str:
    return function.attributes["sym_name"].value


def _producer(value: Any, symbols: Any, calls: tuple[Any, ...] = ()) -> Any:
    """The operation behind `value`, or the function or loop whose argument it is."""
    if isinstance(value.owner, ir.Block):
        owner, number = value.owner.owner.operation, ir.BlockArgument(value).arg_number
        if _name(owner) == "manual_computation":
            return _producer(owner.operands[number], symbols, calls)
        if _name(owner) == "func" and calls:
            return _producer(calls[-1].operands[number], symbols, calls[:-1])
        return owner
    operation = value.owner.operation
    if _name(operation) in _TRANSPARENT or _is_relabelling_broadcast(operation):
        return _producer(operation.operands[0], symbols, calls)
    if _name(operation) == "call":
        body = symbols[operation.attributes["callee"].value].regions[0].blocks[0].operations
        returned = body[len(body) - 1].operands[ir.OpResult(value).result_number]
        return _producer(returned, symbols, (*calls, operation))
    return operation


def _is_relabelling_broadcast(operation: Any) -> bool:
    if _name(operation) != "broadcast_in_dim":
        return False
    before, after = (
        [n for n in value.type.shape if n != 1] for value in (*operation.operands, operation.result)
    )
    return before == after


def fusible_producer(value: Any, symbols: Any) -> str | None:
    """The name of an operation that XLA could fuse with a gather from `value`, UNSEEN, or None."""
    operation = _producer(value, symbols)
    if _name(operation) == "func":
        function = _function_name(operation)
        return None if function == "main" or function.startswith(_LOOP_BODIES) else UNSEEN
    return None if _name(operation) in _STORED else _name(operation)


def is_in_loop() -> bool:
    """Whether the operations now being emitted are part of the body of a loop."""
    operation = ir.InsertionPoint.current.block.owner.operation
    while _name(operation) not in ("func", "while"):
        operation = operation.parent
    return _name(operation) == "while" or _function_name(operation).startswith(_LOOP_BODIES)


def is_zeros(value: Any, symbols: Any) -> bool:
    """Whether `value` is a broadcast of +0."""
    operation = _producer(value, symbols)
    while _name(operation) in ("broadcast_in_dim", "convert"):
        operation = _producer(operation.operands[0], symbols)
    if _name(operation) != "constant":
        return False
    constant = operation.attributes["value"]
    if not isinstance(constant, ir.DenseElementsAttr) or not constant.is_splat:
        return False
    number = getattr(constant.get_splat_value(), "value", 1)
    return number == 0 and not np.signbit(number)
