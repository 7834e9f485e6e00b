"""Gives a CPU's large sorts and integer prefix sums to our kernels, when the program is lowered."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxgather import _compat
from jaxgather._backends import indices
from jaxgather._backends.platforms import cpu_extension
from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Rewrite, is_plain_array, traced_at
from jaxgather._compiler.loops.lookups import parts_from
from jaxgather._core.dtypes import bit_width
from jaxgather._dispatch import log
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.sites import Atom, type_of

# The fewest elements in a row, and in all.
_LEAST = {ops.sort: (64, 512), ops.cumsum: (8, 2048)}
_LEAST_LONE_INTEGERS = 128  # in a row, since XLA is fastest at a sort of those alone
_REARRANGEMENTS = ops.named("rev broadcast_in_dim transpose reshape convert_element_type pvary")


class Made(NamedTuple):
    """The entry in the log of a sort or a prefix sum that is large enough for a kernel."""

    eqn: JaxprEqn
    why_xla: str


def makes_indices(eqn: JaxprEqn, copies: int = 1) -> bool:
    """Whether it is a large sort or sum of integers. `copies` is the size of a `vmap` to come."""
    if eqn.primitive not in _LEAST or not all(map(is_plain_array, types_in([eqn]))):
        return False
    first, (row, whole) = type_of(eqn.invars[0]), _LEAST[eqn.primitive]
    is_integer = jnp.issubdtype(first.dtype, jnp.integer)
    if eqn.primitive is ops.cumsum and not is_integer:
        return False
    if eqn.primitive is ops.sort and len(eqn.invars) == 1 and is_integer:
        row = _LEAST_LONE_INTEGERS
    return first.shape[_axis(eqn)] >= row and first.size * copies >= whole


def _axis(eqn: JaxprEqn) -> int:
    return eqn.params["dimension" if eqn.primitive is ops.sort else "axis"]


def on_kernels(bounds_memory: bool, graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    if not makes_indices(eqn):
        return None
    reason = "chunk_bytes was given, so memory comes first" if bounds_memory else _why_xla(eqn)
    log.announce(Made(eqn, reason))
    if reason:
        return None
    if eqn.primitive is ops.cumsum:
        run = functools.partial(indices.prefix_sums, **eqn.params)
        return Rewrite(parts_from(eqn, traced_at(eqn, run, eqn.invars)))
    wanted = [n for n, var in enumerate(eqn.outvars) if graph.readers(var)]
    copied = [n for n in wanted if not _only_counts(graph, eqn.invars[n])]

    def sort(*operands: jax.Array) -> list[jax.Array]:
        keys, axis = operands[: eqn.params["num_keys"]], _axis(eqn)
        order, arrays = indices.sort(keys, [operands[n] for n in copied], axis)
        made = dict(zip(copied, arrays, strict=True))
        lookup = functools.partial(jnp.take_along_axis, axis=axis, mode="promise_in_bounds")
        return [made[n] if n in made else lookup(operands[n], order) for n in wanted]

    pruned = eqn.replace(outvars=[eqn.outvars[n] for n in wanted])
    return Rewrite(parts_from(pruned, traced_at(eqn, sort, eqn.invars)))


def _why_xla(eqn: JaxprEqn) -> str:
    dtypes = [type_of(atom).dtype for atom in eqn.invars]
    for dtype in dtypes:
        # XLA has an order of its own for the floats with no negative zero.
        if not isinstance(dtype, np.dtype) or bit_width(dtype) < 8 or "fnu" in dtype.name:
            return f"the kernels do not take {dtype}"
    if _compat.has_attributes(eqn.ctx):
        return "it carries XLA metadata or a placement"
    if eqn.primitive is ops.sort:
        if type_of(eqn.invars[0]).shape[_axis(eqn)] >= 2**31:
            return "a row has more elements than int32 can count"
        are_ties_alike = eqn.params["num_keys"] == len(dtypes) and all(
            dtype.kind in "biu" for dtype in dtypes
        )
        if not (eqn.params["is_stable"] or are_ties_alike):
            return "only XLA knows its order of ties; ask for a stable sort"
    return "" if cpu_extension() else "the CPU extension is not loaded"


def _only_counts(graph: Graph, atom: Atom) -> bool:
    """Whether it is an `arange`, as in `argsort`. XLA looks that up with no memory."""
    return graph.maker(graph.before(atom, _REARRANGEMENTS), ops.iota) is not None
