"""What lowering can see of a job's surroundings: the operations that made its own inputs.

Readers have not been emitted yet. JAX also lowers the body of a nested `jit`, `remat`, `cond` or
`scan` once for all its callers, so nothing is known of such a function's arguments.
"""

import math
import re

import numpy as np
from jax.extend.mlir import ir

from jaxgather._compat import Equation
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED, UNSEEN, Reader

# Indices that cannot collide and touch less of the table than this, such as the labels in a loss,
# nearly always share their table with other readers. Denser ones are a permutation.
SPARSE_DENSITY = 1 / 32

SMALL_CONSTANT = 256  # elements, such as the corners of a cell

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


def with_notes_completed(job: Job, values: Inputs[ir.Value], equation: Equation) -> Job:
    """`job` with a producer for each of `values`, and with readers."""
    known = job.notes.producers or values.map(lambda _: UNSEEN)
    # The base is stored either way, and no kernel takes the gates.
    values, known = values.without_gates.replace(base=None), known.without_gates.replace(base=None)
    found = [
        _producer_of(value, equation) if producer == UNSEEN else producer
        for value, producer in zip(values.flat, known.flat, strict=True)
    ]
    readers = _likely_readers(job) if job.notes.readers is None else job.notes.readers
    return job.with_notes(producers=with_roles(values.roles, found), readers=readers)


def _likely_readers(job: Job) -> Reader:
    access = job.access
    if job.output != "table" or not access.is_static:
        return Reader.MEMORY
    is_sparse = not access.may_collide and access.density < SPARSE_DENSITY
    enclosing = ir.InsertionPoint.current.block.owner.operation
    while _name(enclosing) == "manual_computation" or _has_one_branch(enclosing):
        enclosing = enclosing.parent
    # The caller of a nested function may add its gradient to a total, even at each step of a loop.
    return Reader.ADDITION if is_sparse or not _is_main(enclosing) else Reader.MEMORY


def _has_one_branch(operation: ir.Operation) -> bool:
    """Whether it is what remains of `lax.platform_dependent`, which XLA will inline."""
    return _name(operation) == "case" and len(operation.regions) == 1


def _is_main(operation: ir.Operation) -> bool:
    is_function = _name(operation) == "func"
    return is_function and ir.StringAttr(operation.attributes["sym_name"]).value == "main"


def _name(operation: ir.Operation) -> str:
    return operation.name.split(".")[-1]


def _origin(
    value: ir.Value, symbols: ir.SymbolTable, calls: tuple[ir.Operation, ...] = ()
) -> tuple[ir.Operation, ir.Value]:
    """The operation that made `value`, and the value as that operation knows it.

    For an argument, that is its function or loop. The search looks through operations that only
    relabel and into called functions. `calls` is the stack of the calls that it has entered.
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
        callee = symbols[ir.FlatSymbolRefAttr(operation.attributes["callee"]).value]
        return _origin(_returned(callee.operation, value), symbols, (*calls, operation))
    if _has_one_branch(operation):
        return _origin(_returned(operation, value), symbols, calls)
    return operation, value


def _returned(holder: ir.Operation, result: ir.Value) -> ir.Value:
    """What the body of a function or a branch returns as `result`."""
    body = holder.regions[0].blocks[0].operations
    return body[len(body) - 1].operands[ir.OpResult(result).result_number]


def _is_relabelling_broadcast(operation: ir.Operation) -> bool:
    if _name(operation) != "broadcast_in_dim":
        return False
    before, after = (
        [n for n in value.type.shape if n != 1] for value in (*operation.operands, operation.result)
    )
    return before == after


def _producer_of(value: ir.Value, equation: Equation) -> str:
    operation, _ = _origin(value, equation.symbols)
    if _name(operation) == "func":
        return STORED if _is_main(operation) else UNSEEN
    return STORED if _name(operation) in _STORED else _name(operation)


def is_zeros(value: ir.Value, equation: Equation) -> bool:
    """Whether `value` is a broadcast of +0."""
    operation, _ = _origin(value, equation.symbols)
    while _name(operation) in ("broadcast_in_dim", "convert"):
        operation, _ = _origin(operation.operands[0], equation.symbols)
    # The bindings cannot read a complex constant.
    if _name(operation) != "constant" or "complex" in str(operation.result.type):
        return False
    constant = operation.attributes["value"]
    if not isinstance(constant, ir.DenseElementsAttr) or not constant.is_splat:
        return False
    splat = constant.get_splat_value()
    number = splat.value if isinstance(splat, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr) else 1
    return number == 0 and math.copysign(1, number) > 0


def constant_of(value: ir.Value, equation: Equation) -> np.ndarray | None:
    """The numbers of `value`, if it is a small constant of a type that NumPy has."""
    operation, _ = _origin(value, equation.symbols)
    if _name(operation) != "constant" or math.prod(value.type.shape) > SMALL_CONSTANT:
        return None
    is_plain = re.fullmatch(r"u?i(8|16|32|64)|f32|f64", str(value.type.element_type))
    return np.array(operation.attributes["value"]) if is_plain else None
