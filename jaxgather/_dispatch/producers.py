"""What made a value, read from the MLIR that has been emitted so far.

XLA fuses a cheap producer into its own gather and computes only the elements that are read. In
front of a custom call it must compute and store them all.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir import ir

from jaxgather._compat import Site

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


class Producer(NamedTuple):
    name: str
    fuses: bool = False  # XLA could compute just the elements that a gather reads
    is_unseen: bool = False  # it may or may not


STORED = Producer("memory")
_UNSEEN = Producer("an enclosing function", is_unseen=True)


def _name(operation: ir.Operation) -> str:
    return operation.name.split(".")[-1]


def _origin(
    value: ir.Value, symbols: ir.SymbolTable, calls: tuple[ir.Operation, ...] = ()
) -> tuple[ir.Operation, ir.Value]:
    """The operation that made `value`, or the function or loop whose argument it is, and its value
    there. It looks through operations that only relabel, and into the functions in `calls`.
    """
    if isinstance(value.owner, ir.Block):
        owner, number = value.owner.owner.operation, ir.BlockArgument(value).arg_number
        if _name(owner) == "manual_computation":
            return _origin(owner.operands[number], symbols, calls)
        if _name(owner) == "func" and calls:
            return _origin(calls[-1].operands[number], symbols, calls[:-1])
        return owner, value
    operation = value.owner.operation
    if _name(operation) in _TRANSPARENT or _is_relabelling_broadcast(operation):
        return _origin(operation.operands[0], symbols, calls)
    if _name(operation) == "call":
        body = (
            symbols[ir.FlatSymbolRefAttr(operation.attributes["callee"]).value]
            .regions[0]
            .blocks[0]
            .operations
        )
        returned = body[len(body) - 1].operands[ir.OpResult(value).result_number]
        return _origin(returned, symbols, (*calls, operation))
    return operation, value


def _is_relabelling_broadcast(operation: ir.Operation) -> bool:
    if _name(operation) != "broadcast_in_dim":
        return False
    before, after = (
        [n for n in value.type.shape if n != 1] for value in (*operation.operands, operation.result)
    )
    return before == after


def producer_of(value: ir.Value, site: Site, in_loop: bool) -> Producer:
    operation, value = _origin(value, site.symbols)
    if _name(operation) != "func":
        return STORED if _name(operation) in _STORED else Producer(_name(operation), fuses=True)
    if ir.StringAttr(operation.attributes["sym_name"]).value == "main" or in_loop:
        return STORED
    # The value is an argument of a nested `jit`, `remat` or `cond`. JAX lowers such a body before
    # it emits the call, so we cannot see what is passed. But that has been emitted already, so it
    # is one of the values of the same type in the blocks that are still open.
    found = {
        _name(_origin(other, site.symbols)[0])
        for other in _open_values(site.module.operation, operation)
        if other.type == value.type
    }
    if not found:
        return _UNSEEN
    fusible = found - _STORED - {"func"}
    return Producer(min(fusible), fuses=True) if fusible else STORED


def _open_values(operation: ir.Operation, but: ir.Operation) -> Iterator[ir.Value]:
    """The values of the blocks that are still being written."""
    for block in (block for region in operation.regions for block in region.blocks):
        inner = [view.operation for view in block.operations]
        if inner and _name(inner[-1]) == "return":
            continue
        yield from block.arguments
        for each in inner:
            yield from each.results
            if each != but:
                yield from _open_values(each, but)


def is_zeros(value: ir.Value, site: Site) -> bool:
    """Whether `value` is a broadcast of +0."""
    operation, _ = _origin(value, site.symbols)
    while _name(operation) in ("broadcast_in_dim", "convert"):
        operation, _ = _origin(operation.operands[0], site.symbols)
    # The bindings cannot read a complex constant.
    if _name(operation) != "constant" or "complex" in str(operation.result.type):
        return False
    constant = operation.attributes["value"]
    if not isinstance(constant, ir.DenseElementsAttr) or not constant.is_splat:
        return False
    splat = constant.get_splat_value()
    number = splat.value if isinstance(splat, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr) else 1
    return number == 0 and math.copysign(1, number) > 0
