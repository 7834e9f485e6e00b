"""Estimates of the time and the memory that XLA takes for some equations."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ShapedArray, ops
from jaxgather._compiler import flow
from jaxgather._compiler.regions.elementwise import ELEMENTWISE
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._compiler.work import arithmetic
from jaxgather._core.notes import Reader
from jaxgather._tracing.constructs import is_plain_scan, open_jaxpr
from jaxgather._tracing.memo import per_kind
from jaxgather._tracing.sites import Atom, site_of, type_of

# Times are for a CPU. The unit is the time to store one byte in fresh memory and read it back.
LOOKUP_TIME = 1  # for each element of a gather or a scatter whose rows stay in the cache
ARITHMETIC_TIME = 0.4  # for each unit of `arithmetic`
ELEMENT_TIME = 1 / 8  # for each element of any other result
MISS_TIME = 25  # for each slot, if its table is too large for an L2 cache
LARGEST_CACHED_BYTES = 2 << 20


def bytes_of(atom: Atom) -> int:
    return _bytes_of_type(atom.aval)


@functools.lru_cache(1024)
def _bytes_of_type(aval: object) -> int:
    if not isinstance(aval, ShapedArray) or not isinstance(aval.size, int):
        return 0
    return aval.size * aval.dtype.itemsize


@per_kind
def is_free(eqn: JaxprEqn) -> bool:
    """Whether XLA makes the result at no cost, inside whatever reads it."""
    return eqn.primitive in (ops.broadcast_in_dim, ops.iota) or flow.is_view(eqn)


@per_kind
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


class Habits(NamedTuple):
    """How XLA treats an equation, whatever surrounds it."""

    is_view: bool
    stores_result: bool
    is_never_repeated: bool  # it is too costly to recompute in each fusion that reads it
    reads: list[int]  # for each operand, the bits of its `Reader`


@per_kind
def usual_habits(eqn: JaxprEqn) -> Habits:
    is_lookup = eqn.primitive is ops.gather or site_of(eqn) is not None
    return Habits(
        flow.is_view(eqn),
        flow.stores_result(eqn),
        is_lookup or (eqn.primitive in ELEMENTWISE and arithmetic(eqn) > 0),
        [reader.value for reader in flow.readers_of(eqn)],
    )


_SEVERAL = -1


class Lifetimes:
    """Which values XLA stores if `eqns` run in order, and from which equation to which."""

    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        stores_for: Reader,
        results: Iterable[Var] = (),
        habits: Callable[[JaxprEqn], Habits] = usual_habits,
    ) -> None:
        """Any `results` are stored, and live to the end."""
        self.fusions = 0  # the operations that XLA runs, each of which stores one value
        self._spans: dict[Var, tuple[int, int]] = {}
        # For each value: the kinds of its readers, its last use, and the fusion that would compute
        # it if it were not stored, or `_SEVERAL`.
        uses = dict.fromkeys(results, (Reader.MEMORY.value, len(eqns), len(eqns)))
        storing = stores_for.value
        for n in reversed(range(len(eqns))):
            eqn, use = eqns[n], None
            for var in eqn.outvars:
                use = _joined(use, uses[var]) if var in uses else use
            onward, end, fusion = use or (0, n, n)
            is_view, stores_result, is_never_repeated, reads = habits(eqn)
            is_shared = fusion == _SEVERAL and is_never_repeated
            if not is_view and (is_shared or stores_result or onward & storing):
                for var in eqn.outvars:
                    self._spans[var] = n, uses[var][1] if var in uses else n
                self.fusions, end, fusion = self.fusions + 1, n, n
            # What is not stored is computed by its readers, which keep its operands alive.
            for atom, kind in zip(eqn.invars, reads, strict=True):
                if isinstance(atom, Var):
                    uses[atom] = _joined(uses.get(atom), (onward if is_view else kind, end, fusion))

    def is_stored(self, var: Var) -> bool:
        return var in self._spans

    @property
    def peak(self) -> int:
        return self.memory(self._spans).peak

    def memory(self, values: Iterable[Var]) -> Memory:
        """The bytes that those of `values` take that are stored."""
        changes: collections.Counter[int] = collections.Counter()
        total = 0
        for var in filter(self._spans.__contains__, values):
            (first, last), size = self._spans[var], bytes_of(var)
            changes[first] += size
            changes[last + 1] -= size
            total += size
        return Memory(
            max(itertools.accumulate((changes[n] for n in sorted(changes)), initial=0)), total
        )


def _joined(a: tuple[int, int, int] | None, b: tuple[int, int, int]) -> tuple[int, int, int]:
    return b if a is None else (a[0] | b[0], max(a[1], b[1]), a[2] if a[2] == b[2] else _SEVERAL)
