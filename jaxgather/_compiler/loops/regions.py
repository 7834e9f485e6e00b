"""Finds the regions: the equations around each large gather or scatter that loops can do."""

import collections
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather import _compat
from jaxgather._compat import ops
from jaxgather._compiler.cost import arithmetic, is_free
from jaxgather._compiler.graph import is_plain_array
from jaxgather._compiler.loops import formulas
from jaxgather._compiler.loops.elements import OPERATIONS, SplitError, element_of, reduction_of
from jaxgather._compiler.loops.expressions import (
    Expr,
    UnsupportedError,
    affine,
    in_order,
    variable,
)
from jaxgather._compiler.loops.iterations import CARRY, STEP, iteration_of
from jaxgather._compiler.loops.lift import Lifter
from jaxgather._compiler.loops.lookups import (
    MOST_UNROLLED,
    SHORT,
    any_site,
    combiner,
    gather_of,
    is_large,
    scatter_of,
)
from jaxgather._compiler.primitives import Trait, has
from jaxgather._core.dtypes import bit_width, sum_dtype
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.memo import per_kind
from jaxgather._tracing.sites import Atom, type_of

# A value is small beside a lookup with this many times as many slots. If it takes arithmetic, it is
# better computed once, by XLA. One that is this many times larger is not centred on the lookup.
SIZE_RATIO = 128
TINY = 128  # elements; a loop computes so few before it starts


class Region(NamedTuple):
    eqns: list[JaxprEqn]
    outputs: list[Var]  # the values that are read outside it


def variables(atoms: Sequence[Atom | None]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def size_of(eqn: JaxprEqn) -> int:
    return max(type_of(var).size for var in eqn.outvars)


def accumulates(eqn: JaxprEqn) -> bool:
    """Whether its result is made in memory, and so must be finished before anything reads it."""
    if reduction := reduction_of(eqn):
        return max(reduction.extents, default=1) > SHORT or (
            math.prod(reduction.extents) > MOST_UNROLLED
        )
    return scatter_of(eqn) is not None


def why_not(eqn: JaxprEqn, functions: Container[str] | None) -> str | None:
    """Why no loop can do `eqn`, if the C library has these vector `functions`, or with None all."""
    needs = _needs(eqn)
    if isinstance(needs, str):
        return needs
    missing = [name for name in needs if functions is not None and name not in functions]
    return f"the C library has no vector form of {missing[0]}" if missing else None


def why_no_steps(eqn: JaxprEqn, functions: Container[str] | None) -> tuple[JaxprEqn, str] | None:
    """The first equation in the steps of an iteration that a loop cannot do there, and why."""
    if reason := _why_unfit(eqn):
        return eqn, reason
    for inner in iteration_of(eqn).eqns:
        reason = None if inner.primitive in (CARRY, STEP) else why_not(inner, functions)
        reduction = None if reason else reduction_of(inner)
        if reduction and math.prod(reduction.extents) > MOST_UNROLLED:
            reason = "it reduces a long axis at every step"
        if reason:
            return inner, reason
    return None


def _why_unfit(eqn: JaxprEqn) -> str | None:
    types = list(types_in([eqn]))
    if not (eqn.outvars and all(map(is_plain_array, types))) or eqn.effects:
        return "it has an effect, or an array that is empty or sharded"
    if _compat.has_attributes(eqn.ctx):
        return "it carries XLA metadata or a placement"
    for dtype in (aval.dtype for aval in types):
        if not (isinstance(dtype, np.dtype) and _can_hold(dtype)):
            return f"a loop cannot hold {dtype}"
    return None


def _can_hold(dtype: np.dtype) -> bool:
    return bit_width(dtype) >= (64 if jnp.issubdtype(dtype, jnp.complexfloating) else 8)


@per_kind
def _needs(eqn: JaxprEqn) -> str | list[str]:
    """The library's functions that `eqn` needs, or why it cannot be in a loop."""
    if reason := _why_unfit(eqn):
        return reason
    if eqn.primitive is ops.dot_general and not _is_tiny_product(eqn):
        return "a loop takes only tiny matrix products"
    if not (eqn.invars or eqn.primitive is ops.iota):
        return "a loop has no formula for it"
    try:
        found = in_order([_sample(eqn.replace(invars=[Var(x.aval) for x in eqn.invars]))])
    except SplitError:  # from a reshape or the like, which needs no function
        return []
    except UnsupportedError as error:
        return str(error)
    return [x.detail for x in found if x.op == "library"]


def _sample(eqn: JaxprEqn) -> Expr:
    """Any expression with all the operations that `eqn` takes."""

    def anywhere(shape: Sequence[int]) -> tuple[Expr, ...]:
        return tuple(affine([(variable(n, object()), 1)]) for n in shape)

    lifter, result = Lifter(lambda _: None, {}), type_of(eqn.outvars[0])
    if site := scatter_of(eqn):
        term = lifter.element(site.inputs["dense"], anywhere(site.types["dense"].shape))
        if (reducer := combiner(eqn)) is None:
            return term
        if result.dtype.kind == "c" and reducer.name != "sum":
            raise UnsupportedError("a loop scatters complex numbers only by adding or replacing")
    elif reduction := reduction_of(eqn):
        steps = anywhere(reduction.extents)
        term, reducer = lifter.run(reduction.term(anywhere(result.shape), steps)), reduction.reducer
        if result.dtype.kind == "c" and reducer.name == "prod" and accumulates(eqn):
            raise UnsupportedError("a loop has no long product of complex numbers")
    else:
        return lifter.run(element_of(eqn, 0, anywhere(result.shape)))
    term = formulas.cast(term, sum_dtype(result.dtype))
    return formulas.cast(formulas.combined(OPERATIONS[reducer.name], term, term), result.dtype)


def _is_tiny_product(dot: JaxprEqn) -> bool:
    """Whether it uses no element more often than an unrolled axis would."""
    reduction, largest = reduction_of(dot), max(aval.size for aval in types_in([dot]))
    assert reduction is not None
    is_plain = isinstance(dot.params["precision"], tuple | None)
    return is_plain and size_of(dot) * math.prod(reduction.extents) <= SHORT * largest


def is_exact(eqn: JaxprEqn) -> bool:
    """Whether XLA and a loop must agree on its bits, so that both may compute it."""
    is_float = jnp.issubdtype(type_of(eqn.outvars[0]).dtype, jnp.inexact)
    narrows = (
        eqn.primitive is ops.convert_element_type and type_of(eqn.outvars[0]).dtype.itemsize < 4
    )
    return not is_float or eqn.primitive is ops.iota or (has(eqn, Trait.SELECTS) and not narrows)


class Finder:
    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        results: Sequence[Atom],
        why_not: Callable[[JaxprEqn], str | None],
        copies: int,
    ) -> None:
        self._eqns, self._why_not, self._copies = eqns, why_not, copies
        self._members: set[int] = set()  # by the `id` of the equation
        self.obstacles: dict[int, tuple[JaxprEqn, str]] = {}  # where a region ends, and why
        self._add_readers()
        self._add_makers()
        self._outputs = self._share_with_xla(results)

    def _takes(self, eqn: JaxprEqn) -> bool:
        if reason := self._why_not(eqn):
            self.obstacles[id(eqn)] = eqn, reason
        else:
            self._members.add(id(eqn))
        return not reason

    def _add_readers(self) -> None:
        """Takes the large lookups, and all that goes on with their values slot by slot."""
        sizes: dict[Var, int] = {}  # of the largest lookup that a value comes from
        for eqn in self._eqns:
            size = max((sizes.get(var, 0) for var in variables(eqn.invars)), default=0)
            site = gather_of(eqn) or scatter_of(eqn)
            if site and is_large(site, self._copies):
                size = site.job.access.gathered_size
            elif site or not size or not eqn.outvars or not _is_near(eqn, size):
                continue
            if self._takes(eqn) and not accumulates(eqn):
                sizes.update(dict.fromkeys(eqn.outvars, size))

    def _add_makers(self) -> None:
        """Takes what makes the operands of those, unless it is better stored."""
        # For a value, the most slots of any lookup that it serves. With `inf`, only a view serves.
        slots: dict[Var, float] = {}
        for eqn in reversed(self._eqns):
            count = min((slots[var] for var in eqn.outvars if var in slots), default=0)
            if id(eqn) not in self._members and not (
                count and _is_worth_taking(eqn, count) and self._takes(eqn)
            ):
                continue
            count, tables = count or max(x.size for x in types_in([eqn])), []
            if site := any_site(eqn):
                count = math.prod(site.job.access.batch_shape)
                is_reused = site.job.access.density > 1
                tables = [site.inputs.base, site.inputs.table if is_reused else None]
            for var in variables(eqn.invars):
                own = math.inf if any(var is table for table in tables) else count
                slots[var] = min(slots.get(var, own), own)

    def _share_with_xla(self, results: Sequence[Atom]) -> set[Var]:
        """Decides who computes the values that XLA reads too. Returns those that loops must."""
        looked_up = set[Var]()
        for eqn in self._eqns:
            if id(eqn) in self._members and (
                any_site(eqn) or accumulates(eqn) or not looked_up.isdisjoint(variables(eqn.invars))
            ):
                looked_up.update(eqn.outvars)
        needed, outputs = set(variables(results)), set[Var]()
        for eqn in reversed(self._eqns):
            if id(eqn) in self._members:
                if not (wanted := needed.intersection(eqn.outvars)):
                    continue
                if eqn.outvars[0] in looked_up and not is_free(eqn):
                    outputs |= wanted
                    continue
                if not is_exact(eqn):
                    self._members.remove(id(eqn))
            needed.update(variables(eqn.invars))
        return outputs

    def regions(self, origins: dict[int, JaxprEqn]) -> list[Region]:
        """Equations with one of the same `origins`, which go by `id`, stay together."""
        leaders: dict[int, int] = {}

        def leader(key: int) -> int:
            while (parent := leaders.setdefault(key, key)) != key:
                leaders[key] = key = leaders[parent]
            return key

        members = [eqn for eqn in self._eqns if id(eqn) in self._members]
        makers: dict[Var, JaxprEqn] = {}  # except views of what is stored, which any region may use
        views = collections.defaultdict[Var, list[JaxprEqn]](list)
        for eqn in members:
            before = [makers[var] for var in variables(eqn.invars) if var in makers]
            joined = [x for x in before if not accumulates(x) or continues(eqn, x)]
            if is_free(eqn) and not joined and not accumulates(eqn):
                views[eqn.outvars[0]] += [
                    *(x for v in variables(eqn.invars) for x in views[v]),
                    eqn,
                ]
                continue
            makers.update(dict.fromkeys(eqn.outvars, eqn))
            for other in (*joined, origins.get(id(eqn), eqn)):
                leaders[leader(id(other))] = leader(id(eqn))
        groups = collections.defaultdict[int, dict[int, JaxprEqn]](dict)
        for eqn in members:
            if eqn.outvars[0] in makers:
                own = [*(x for var in variables(eqn.invars) for x in views[var]), eqn]
                groups[leader(id(eqn))].update((id(x), x) for x in own)
        outputs = set(self._outputs)
        for group in groups.values():  # a total may pass from one region to another
            read = (var for eqn in group.values() for var in variables(eqn.invars))
            outputs.update(var for var in read if var in makers and id(makers[var]) not in group)
        found = (
            Region(eqns, [var for eqn in eqns for var in eqn.outvars if var in outputs])
            for eqns in ([*group.values()] for group in groups.values())
        )
        return [region for region in found if region.outputs]


def continues(eqn: JaxprEqn, earlier: JaxprEqn) -> bool:
    """Whether both are scatters of one kind, and `earlier` makes the base of `eqn`."""
    site = scatter_of(eqn)
    if site is None or scatter_of(earlier) is None or site.inputs.base is not earlier.outvars[0]:
        return False
    return combiner(eqn) is not None and combiner(eqn) == combiner(earlier)


def _is_near(eqn: JaxprEqn, size: int) -> bool:
    sizes = [getattr(aval, "size", 0) for aval in types_in([eqn])]
    return all(isinstance(n, int) for n in sizes) and max(sizes) <= SIZE_RATIO * size


def _is_worth_taking(eqn: JaxprEqn, slots: float) -> bool:
    """Whether a loop over so many `slots` should compute `eqn` as it goes."""
    if not is_plain_array(eqn.outvars[0].aval):
        return False
    if eqn.primitive in (ops.concatenate, ops.pad) and _joins_long_axis(eqn):
        return False  # each element would take a lookup in every part
    if slots == math.inf:
        return is_free(eqn) or eqn.primitive is ops.slice
    if accumulates(eqn) or eqn.primitive is ops.dynamic_update_slice:
        return False
    is_cheap = not (arithmetic(eqn) or any_site(eqn)) and (is_exact(eqn) or size_of(eqn) <= TINY)
    return is_cheap or SIZE_RATIO * size_of(eqn) >= slots


def _joins_long_axis(eqn: JaxprEqn) -> bool:
    sizes = zip(type_of(eqn.invars[0]).shape, type_of(eqn.outvars[0]).shape, strict=True)
    return any(before != after > SHORT for before, after in sizes)
