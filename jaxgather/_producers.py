"""What made a value, read from the MLIR that has been emitted so far.

XLA fuses a cheap producer into its own gather and computes only the elements that are read. In
front of a custom call it must compute and store them all.
"""

import math
import traceback
from collections.abc import Iterator
from typing import Any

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

UNSEEN = "an enclosing function"


def _name(operation: Any) -> str:
    return operation.name.split(".")[-1]


def _producer(value: Any, symbols: Any, calls: tuple[Any, ...] = ()) -> tuple[Any, Any]:
    """The operation behind `value`, or the function or loop whose argument it is, and its value."""
    if isinstance(value.owner, ir.Block):
        owner, number = value.owner.owner.operation, ir.BlockArgument(value).arg_number
        if _name(owner) == "manual_computation":
            return _producer(owner.operands[number], symbols, calls)
        if _name(owner) == "func" and calls:
            return _producer(calls[-1].operands[number], symbols, calls[:-1])
        return owner, value
    operation = value.owner.operation
    if _name(operation) in _TRANSPARENT or _is_relabelling_broadcast(operation):
        return _producer(operation.operands[0], symbols, calls)
    if _name(operation) == "call":
        body = symbols[operation.attributes["callee"].value].regions[0].blocks[0].operations
        returned = body[len(body) - 1].operands[ir.OpResult(value).result_number]
        return _producer(returned, symbols, (*calls, operation))
    return operation, value


def _is_relabelling_broadcast(operation: Any) -> bool:
    if _name(operation) != "broadcast_in_dim":
        return False
    before, after = (
        [n for n in value.type.shape if n != 1] for value in (*operation.operands, operation.result)
    )
    return before == after


def fusible_producer(value: Any, module: Any, in_loop: bool) -> str | None:
    """The name of an operation that XLA could fuse with a gather from `value`, UNSEEN, or None."""
    operation, value = _producer(value, module.symbol_table)
    if _name(operation) != "func":
        return None if _name(operation) in _STORED else _name(operation)
    if operation.attributes["sym_name"].value == "main" or in_loop:
        return None
    # The body of a nested `jit`, `remat` or `cond` is lowered before its call, but after whatever
    # is passed to it. So its argument is one of the values of this type emitted so far.
    found = {
        _name(_producer(other, module.symbol_table)[0])
        for other in _emitted(module.module.operation, operation)
        if other.type == value.type
    }
    return min(found - _STORED - {"func"}, default=None) if found else UNSEEN


def _emitted(operation: Any, but: Any) -> Iterator[Any]:
    """The values of the blocks that are still being written."""
    for block in (block for region in operation.regions for block in region.blocks):
        inner = [view.operation for view in block.operations]
        if inner and _name(inner[-1]) == "return":
            continue
        yield from block.arguments
        for each in inner:
            yield from each.results
            if each != but:
                yield from _emitted(each, but)


def is_in_loop() -> bool:
    """Whether a `scan`, `fori_loop` or `while_loop` is being lowered around this call.

    JAX lowers each nested construct into a function that is not yet attached to its caller, so
    only the Python stack tells. If JAX renames its rule, this costs speed and never correctness.
    """
    return any(frame.f_code.co_name == "_while_lowering" for frame, _ in traceback.walk_stack(None))


def is_zeros(value: Any, symbols: Any) -> bool:
    """Whether `value` is a broadcast of +0."""
    operation, _ = _producer(value, symbols)
    while _name(operation) in ("broadcast_in_dim", "convert"):
        operation, _ = _producer(operation.operands[0], symbols)
    # The bindings cannot read a complex constant.
    if _name(operation) != "constant" or "complex" in str(operation.result.type):
        return False
    constant = operation.attributes["value"]
    if not isinstance(constant, ir.DenseElementsAttr) or not constant.is_splat:
        return False
    splat: Any = constant.get_splat_value()
    number = splat.value
    return number == 0 and math.copysign(1, number) > 0
