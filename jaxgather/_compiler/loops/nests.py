"""Turns the roots of a stage into nests of stores, which one call runs in turn."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.loops import formulas
from jaxgather._compiler.loops.expressions import (
    BOOL,
    FLOAT32,
    FLOAT64,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    UnsupportedError,
    affine,
    binary,
    checked,
    constant,
    flat_index,
    identity,
    in_order,
    load,
    node,
    on_booleans,
    select,
    variable,
)
from jaxgather._compiler.loops.formulas import both, cast
from jaxgather._compiler.loops.lift import (
    OPERATIONS,
    Index,
    Lifter,
    SplitError,
    at,
    buffer_for,
    place_of,
    reduction_of,
)
from jaxgather._compiler.loops.lookups import combiner, scatter_of
from jaxgather._compiler.loops.regions import MOST_UNROLLED, SHORT, accumulates
from jaxgather._compiler.loops.schedule import Limits, Schedule, Store, scheduled
from jaxgather._compiler.loops.stages import Stage
from jaxgather._core.access import Shape
from jaxgather._core.dtypes import sum_dtype
from jaxgather._tracing.sites import Atom, type_of

LONGEST_LEADING = 4  # unrolled axis before the long ones; a longer one is likely a mere batch
LONGEST_SUM = 1024  # terms; a longer float32 reduction is made in float64, so it does not drift
PADDING = 32  # elements; each copy of a table starts on a cache line of its own


class Nest(NamedTuple):
    schedule: Schedule
    stores: list[Store]


class Call(NamedTuple):
    nests: list[Nest]
    inputs: dict[Buffer, Atom]
    results: dict[Buffer, Var]
    scratch: list[Buffer]
    in_place: dict[Buffer, Buffer]  # for a result, the input whose memory it takes over

    @property
    def time(self) -> float:
        return sum(nest.schedule.time for nest in self.nests)


class _Total(NamedTuple):
    """A root that stores combine into."""

    root: Var
    result: Buffer
    table: Buffer  # `result`, or a buffer of a wider type
    op: str | None
    base: Atom | None


Stores = Callable[[Index], Iterator[Store]]


def _unrolled(extents: Sequence[int], most: int, is_ordered: bool) -> set[int]:
    found, count = set[int](), 1
    for n, extent in reversed(list(enumerate(extents))):
        is_leading = max(extents[:n], default=0) <= SHORT < max(extents[n:])
        if extent <= (LONGEST_LEADING if is_leading else SHORT) and count * extent <= most:
            found.add(n)
            count *= extent
        elif is_ordered:
            break
    return found


def _over(
    shape: Shape, stores: Stores, most_unrolled: int = 1, is_ordered: bool = False
) -> tuple[tuple[Expr, ...], list[Store]]:
    """The variables of the loops over `shape`, and the `stores` at each unrolled position.

    A variable is known by its extent, so stores with the same long axes get the same variables.
    """
    factors = [(axis, extent) for axis, extent in enumerate(shape) if extent > 1]
    while True:
        extents = [extent for _, extent in factors]
        unrolled, seen = _unrolled(extents, most_unrolled, is_ordered), collections.Counter[int]()
        choices = []
        for n, extent in enumerate(extents):
            seen[extent] += n not in unrolled
            own = (
                map(constant, range(extent)) if n in unrolled else [variable(extent, seen[extent])]
            )
            choices.append(list(own))
        made: list[Store] = []
        try:
            for steps in itertools.product(*choices):
                parts = [
                    [(x, n) for x, (a, n) in zip(steps, factors, strict=True) if a == axis]
                    for axis in range(len(shape))
                ]
                made += stores(
                    tuple(flat_index([x for x, _ in own], [n for _, n in own]) for own in parts)
                )
        except SplitError as split:
            n = choices.index([split.variable])
            axis, extent = factors[n]
            factors[n : n + 1] = (axis, extent // split.inner), (axis, split.inner)
        else:
            return tuple(x[0] for x in choices if x[0].op == "variable"), made


def _by_part(offset: Expr, value: Expr) -> list[tuple[Expr, Expr]]:
    """The real numbers of an element, each with its offset."""
    if value.op != "pair":
        return [(offset, value)]
    return [(affine([(offset, 2)], n), part) for n, part in enumerate(value.args)]


def _stores(
    buffer: Buffer, offset: Expr, value: Expr, mask: Expr = TRUE, op: str | None = None
) -> Iterator[Store]:
    for place, part in _by_part(offset, value):
        yield Store(buffer, checked(buffer, place), cast(part, buffer.dtype), mask, op)


def call_for(
    stage: Stage, constants: Mapping[Var, np.ndarray], long_sums: Container[int], limits: Limits
) -> Call:
    """The faster of two calls: with the short axes of its stores unrolled, or as loops.

    `long_sums` has the `id`s of the scatters whose sums must not drift.
    """
    calls, problem = [], None
    for most_unrolled in (MOST_UNROLLED, 1):
        builder = _Builder(stage, constants, long_sums, limits, most_unrolled)
        try:
            calls.append(builder.call())
        except UnsupportedError as error:
            problem = error
        if not builder.has_unrolled:
            break
    if problem and not calls:
        raise problem
    return min(calls, key=lambda call: call.time)


class _Builder:
    def __init__(
        self,
        stage: Stage,
        constants: Mapping[Var, np.ndarray],
        long_sums: Container[int],
        limits: Limits,
        most_unrolled: int,
    ) -> None:
        self._stage, self.has_unrolled = stage, False
        self._lifter = Lifter(stage.makers.get, constants)
        self._long_sums, self._limits, self._most_unrolled = long_sums, limits, most_unrolled
        self._results = {buffer_for(type_of(x).shape, type_of(x).dtype): x for x in stage.roots}
        self._totals: list[_Total] = []
        self._groups: dict[Hashable, tuple[tuple[Expr, ...], bool, list[Store]]] = {}

    def _add_roots(self) -> None:
        for buffer, root in self._results.items():
            eqn = self._stage.makers[root]
            if scatter_of(eqn):
                self._add_scatters(buffer, eqn)
            elif accumulates(eqn):
                self._add_reduction(buffer, eqn)
            else:
                self._add(type_of(root).shape, functools.partial(self._copy, buffer, root))

    def _copy(self, buffer: Buffer, atom: Atom, index: Index) -> Iterator[Store]:
        offset = flat_index(index, type_of(atom).shape)
        return _stores(buffer, offset, self._lifter.element(atom, index))

    def _add(self, shape: Shape, stores: Stores, is_ordered: bool = False) -> None:
        self.has_unrolled |= bool(
            _unrolled([n for n in shape if n > 1], self._most_unrolled, False)
        )
        variables, made = _over(shape, stores, self._most_unrolled, is_ordered)
        key = object() if is_ordered else frozenset(variables)
        self._groups.setdefault(key, (variables, is_ordered, []))[2].extend(made)

    def _total(
        self, result: Buffer, eqn: JaxprEqn, name: str | None, base: Atom | None, is_long: bool
    ) -> _Total:
        op = name and OPERATIONS[name]
        dtype = sum_dtype(result.dtype) if op else result.dtype
        dtype = FLOAT64 if is_long and (op, dtype) == ("add", FLOAT32) else dtype
        table = result if dtype == result.dtype else Buffer(dtype, result.size)
        op = on_booleans(op) if op and dtype == BOOL else op
        self._totals.append(_Total(eqn.outvars[0], result, table, op, base))
        return self._totals[-1]

    def _add_reduction(self, result: Buffer, eqn: JaxprEqn) -> None:
        reduction, shape = reduction_of(eqn), type_of(eqn.outvars[0]).shape
        assert reduction is not None
        is_long = math.prod(reduction.extents) > LONGEST_SUM
        total = self._total(result, eqn, reduction.reducer.name, None, is_long)
        # The axes go in the operand's order, as other stores of the same values have them.
        rank = len(shape) + len(reduction.extents)
        reduced = eqn.params.get("axes", range(len(shape), rank))
        kept = [axis for axis in range(rank) if axis not in reduced]
        extents = dict(zip((*kept, *reduced), (*shape, *reduction.extents), strict=True))

        def stores(index: Index) -> Iterator[Store]:
            place, steps = (tuple(index[axis] for axis in axes) for axes in (kept, reduced))
            term = self._lifter.run(reduction.term(place, steps))
            return _stores(total.table, flat_index(place, shape), term, op=total.op)

        self._add(tuple(extents[axis] for axis in range(rank)), stores)

    def _add_scatters(self, result: Buffer, last: JaxprEqn) -> None:
        """Adds a scatter, and those before it that make its base."""
        chain, site = [], scatter_of(last)
        while site:
            chain.append(site)
            site = (
                None
                if site.inputs.base is None
                else scatter_of(self._lifter.maker(site.inputs.base))
            )
        reducer, is_long = combiner(last), any(id(x.eqn) in self._long_sums for x in chain)
        total = self._total(result, last, reducer and reducer.name, chain[-1].inputs.base, is_long)
        for site in reversed(chain):
            axes = site.job.access.axes
            # Where updates replace each other, the slots must come in order, each with its window.
            order = sorted(range(len(axes)), key=lambda d: not reducer and axes[d].batch is None)
            stores = functools.partial(self._update, total, site.eqn, order)
            self._add(tuple(axes[d].extent for d in order), stores, is_ordered=not reducer)

    def _update(
        self, total: _Total, eqn: JaxprEqn, order: list[int], steps: Index
    ) -> Iterator[Store]:
        site, index = scatter_of(eqn), tuple(steps[d] for d in np.argsort(order))
        assert site is not None
        place = self._lifter.run(place_of(site, index))
        value = self._lifter.element(*at(site.inputs["dense"], index))
        if eqn.primitive is ops.scatter_sub:
            value = formulas.negated(cast(value, sum_dtype(value.dtype)))
        offset, mask = flat_index(place.coordinates, site.job.shape), both(*place[1:])
        return _stores(total.table, offset, value, mask, total.op)

    def call(self) -> Call:
        self._add_roots()
        nests = []
        for variables, is_ordered, stores in self._groups.values():
            stores = stores if is_ordered else _combined(stores)
            nests.append(Nest(scheduled(variables, stores, is_ordered, self._limits), stores))
        first, last, scratch, bases = list[Nest](), list[Nest](), list[Buffer](), {}
        for total in self._totals:
            shape, table = type_of(total.root).shape, total.table
            own = [x for x in nests if any(store.buffer is table for store in x.stores)]
            count = max(x.schedule.tasks if table in x.schedule.shared else 1 for x in own)
            if (
                count == 1
                and not scatter_of(self._lifter.maker(total.root))
                and _finish(own[0], total)
            ):
                continue
            if count == 1 and table is total.result:
                bases[total] = own
                continue
            assert total.op is not None
            stride = math.ceil(table.size / PADDING) * PADDING
            scratch.append(copies := Buffer(table.dtype, count * stride))
            for nest in own:
                _redirect(nest, table, copies, stride)
            first.append(self._filling(copies, identity(total.op, copies.dtype)))
            last.append(self._nest(shape, functools.partial(self._merge, total, copies, stride)))
        in_place = {}
        for total in bases:
            if total.base is None:
                first.append(self._filling(total.result, _start(total)))
            elif self._lifter.maker(total.base) is None and not self._lifter.reads(total.base):
                in_place[total.result] = self._lifter.buffer(total.base)
            else:
                copy = functools.partial(self._copy, total.result, total.base)
                first.append(self._nest(type_of(total.root).shape, copy))
        nests = [Nest(x.schedule, list(_with_accumulators(x))) for x in (*first, *nests, *last)]
        stored = (x for nest in nests for store in nest.stores for x in store[1:4])
        used = {x.detail for x in in_order(stored) if x.op == "load"}
        inputs = {
            x: atom for x, atom in self._lifter.inputs.items() if x in {*used, *in_place.values()}
        }
        return Call(nests, inputs, self._results, scratch, in_place)

    def _nest(self, shape: Shape, stores: Stores) -> Nest:
        variables, made = _over(shape, stores)
        return Nest(scheduled(variables, made, False, self._limits), made)

    def _filling(self, buffer: Buffer, value: Expr) -> Nest:
        return self._nest((buffer.size,), lambda index: _stores(buffer, index[0], value))

    def _merge(self, total: _Total, copies: Buffer, stride: int, index: Index) -> Iterator[Store]:
        """The result is its base and all the copies, combined in order and rounded once."""
        aval = type_of(total.root)
        start = _start(total) if total.base is None else self._lifter.element(total.base, index)
        start = cast(start, aval.dtype)
        for offset, base in _by_part(flat_index(index, aval.shape), start):
            places = (affine([(offset, 1)], n) for n in range(0, copies.size, stride))
            terms = (load(copies, place) for place in places)
            value = functools.reduce(
                functools.partial(binary, total.op), terms, cast(base, copies.dtype)
            )
            yield from _stores(total.result, offset, value)


def _start(total: _Total) -> Expr:
    """What XLA starts from where there is no base. A sum starts from positive zero."""
    assert total.op is not None
    dtype = total.table.dtype
    return constant(0, dtype) if total.op == "add" else identity(total.op, dtype)


def _combined(stores: list[Store]) -> list[Store]:
    """Combines the values that go to one place before they are stored."""
    found: dict[Hashable, Store] = {}
    for store in stores:
        if earlier := found.get(key := (store.buffer, store.offset, store.mask)):
            assert store.op is not None
            store = store._replace(value=binary(store.op, earlier.value, store.value))
        found[key] = store
    return list(found.values())


def _redirect(nest: Nest, table: Buffer, copies: Buffer, stride: int) -> None:
    """Has the stores into `table` go to the copy of their task."""
    task = nest.schedule.task if table in nest.schedule.shared else ZERO
    for n, store in enumerate(nest.stores):
        if store.buffer is table:
            offset = checked(copies, affine([(task, stride), (store.offset, 1)]))
            nest.stores[n] = store._replace(buffer=copies, offset=offset)


def _finish(nest: Nest, total: _Total) -> bool:
    """Has a reduction store its results once, if the loops finish each before they move on."""
    own = {n: store for n, store in enumerate(nest.stores) if store.buffer is total.table}
    plan, kept = nest.schedule, next(iter(own.values())).offset.variables
    if not kept.issuperset(list(plan.loops)[: plan.depth(kept)]):
        return False
    assert total.op is not None
    for n, store in own.items():
        value = binary(total.op, _start(total), _accumulated(plan, store).value)
        (nest.stores[n],) = _stores(total.result, store.offset, value)
    return True


def _with_accumulators(nest: Nest) -> Iterator[Store]:
    for store in nest.stores:
        yield _accumulated(nest.schedule, store) if store.op else store


def _accumulated(plan: Schedule, store: Store) -> Store:
    """`store`, with its terms combined in a register for as long as its address stays the same."""
    assert store.op is not None
    depth, mask = plan.depth(store.offset.variables), store.mask
    over_lanes = plan.vector is not None and plan.vector not in store.offset.variables
    is_new = TRUE
    if plan.vector is not None and plan.loops[plan.vector] % plan.width:
        is_new = node("is new", BOOL, plan.vector)  # false in the lanes that the last step repeats
    if depth == len(plan.loops) and not over_lanes:
        return store._replace(mask=both(mask, is_new))
    counts = both(mask, is_new) if over_lanes else mask
    term = select(counts, store.value, identity(store.op, store.value.dtype))
    total = node("total", term.dtype, term, detail=(store.op, depth, over_lanes))
    return store._replace(value=total, mask=TRUE if over_lanes else is_new)
