"""Estimates of the time and the memory that XLA takes for some equations."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ShapedArray, ops
from jaxgather._core.notes import Reader
from jaxgather._program import flow
from jaxgather._program.constructs import is_plain_scan, open_jaxpr
from jaxgather._program.regions.elementwise import ELEMENTWISE
from jaxgather._program.regions.flatten import flattened
from jaxgather._program.sites import Atom, site_of, type_of
from jaxgather._program.work import arithmetic

# Times are for a CPU. The unit is the time to store one byte in fresh memory and read it back.
LOOKUP_TIME = 1  # for each element of a gather or a scatter whose rows stay in the cache
ARITHMETIC_TIME = 0.4  # for each unit of `arithmetic`
ELEMENT_TIME = 1 / 8  # for each element of any other result
MISS_TIME = 25  # for each slot, if its table is too large for an L2 cache
LARGEST_CACHED_BYTES = 2 << 20


def bytes_of(atom: Atom) -> int:
    aval = atom.aval
    is_known = isinstance(aval, ShapedArray) and isinstance(aval.size, int)
    return type_of(atom).size * type_of(atom).dtype.itemsize if is_known else 0


def is_free(eqn: JaxprEqn) -> bool:
    """Whether XLA makes the result at no cost, inside whatever reads it."""
    return eqn.primitive in (ops.broadcast_in_dim, ops.iota) or flow.is_view(eqn)


def time_of(eqn: JaxprEqn) -> float:
    if site := site_of(eqn):
        return LOOKUP_TIME * site.job.access.gathered_size
    if is_free(eqn) or not eqn.outvars:
        return 0
    if is_plain_scan(eqn):
        steps = flattened(open_jaxpr(eqn.params["jaxpr"]).eqns)[0]
        return eqn.params["length"] * sum(map(time_of, steps))
    return ARITHMETIC_TIME * arithmetic(eqn) + ELEMENT_TIME * type_of(eqn.outvars[0]).size


def miss_time_of(eqn: JaxprEqn) -> float:
    """The time that a gather or a scatter waits for rows, which `time_of` leaves out."""
    if (site := site_of(eqn)) is None:
        return 0
    access = site.job.access
    tables = math.prod(x.extent for x in access.axes if None not in (x.batch, x.table))
    table_bytes = math.prod(access.table_shape) * site.job.dtype.itemsize / tables
    return MISS_TIME * math.prod(access.batch_shape) * (table_bytes > LARGEST_CACHED_BYTES)


class Memory(NamedTuple):
    peak: int
    total: int
    fusions: int  # the operations that XLA runs, each of which stores one value


def memory_of(
    eqns: Sequence[JaxprEqn], stores_for: Reader, is_counted: Callable[[Var], bool]
) -> Memory:
    """The bytes that XLA stores for the values that pass `is_counted`, if `eqns` run in order."""
    readers: dict[Var, Reader] = collections.defaultdict(lambda: flow.NO_READER)
    last_use: dict[Var, int] = {}
    # The fusions that would compute each value, if it were not stored. At most two are listed,
    # since it only matters whether there are several.
    fused_into: dict[Var, list[int]] = collections.defaultdict(list)
    changes, total, fusions = [0] * (len(eqns) + 1), 0, 0
    for n, eqn in reversed(list(enumerate(eqns))):
        onward, is_view = _union(readers[var] for var in eqn.outvars), flow.is_view(eqn)
        consumers = [
            *dict.fromkeys(consumer for var in eqn.outvars for consumer in fused_into[var])
        ]
        is_shared = len(consumers) > 1 and _is_never_repeated(eqn)
        is_stored = not is_view and (
            is_shared or flow.stores_result(eqn) or bool(onward & stores_for)
        )
        consumers, fusions = [n] if is_stored or not consumers else consumers, fusions + is_stored
        for var in filter(is_counted, eqn.outvars if is_stored else ()):
            changes[n] += bytes_of(var)
            changes[last_use.get(var, n) + 1] -= bytes_of(var)
            total += bytes_of(var)
        # What is not stored is computed by its readers, which keep its operands alive.
        end = n if is_stored else max((last_use.get(var, n) for var in eqn.outvars), default=n)
        kinds = [onward] if is_view else flow.readers_of(eqn)
        for atom, kind in zip(eqn.invars, kinds, strict=True):
            if isinstance(atom, Var):
                readers[atom] |= kind
                last_use[atom] = max(last_use.get(atom, n), end)
                fused_into[atom] = [*dict.fromkeys((*fused_into[atom], *consumers))][:2]
    return Memory(max(itertools.accumulate(changes)), total, fusions)


def _is_never_repeated(eqn: JaxprEqn) -> bool:
    """Whether XLA finds `eqn` too costly to recompute in each fusion that reads it."""
    is_lookup = eqn.primitive is ops.gather or site_of(eqn) is not None
    return is_lookup or (eqn.primitive in ELEMENTWISE and arithmetic(eqn) > 0)


def _union(kinds: Iterable[Reader]) -> Reader:
    return functools.reduce(operator.or_, kinds, flow.NO_READER)
