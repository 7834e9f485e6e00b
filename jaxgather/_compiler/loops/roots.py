"""Turns the roots of a stage into stores, and groups those that share their long axes."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.cost import steps_of
from jaxgather._compiler.loops import formulas
from jaxgather._compiler.loops.elements import (
    OPERATIONS,
    Index,
    SplitError,
    place_of,
    reduction_of,
    update_of,
)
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
    checked,
    constant,
    flat_index,
    in_order,
    node,
    on_booleans,
    parts_of_number,
    select,
    terms_of,
    variable,
)
from jaxgather._compiler.loops.iterations import Iteration, iteration_of
from jaxgather._compiler.loops.lift import Lifter, buffer_for
from jaxgather._compiler.loops.lookups import MOST_UNROLLED, SHORT, combiner, scatter_of
from jaxgather._compiler.loops.regions import accumulates
from jaxgather._compiler.loops.schedule import Store
from jaxgather._compiler.loops.stages import Stage
from jaxgather._core.access import Shape
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.reducers import Reducer
from jaxgather._tracing.sites import Atom, Site, type_of

LONGEST_LEADING = 4  # unrolled axis before the long ones; a longer one is likely a mere batch
LONGEST_SUM = 1024  # terms; a longer float32 reduction is made in float64, so it does not drift
MOST_CARRIED = 96  # numbers for each slot of an iteration

Stores = Callable[[Index], Iterator[Store]]  # those of one element


class Group(NamedTuple):
    """Stores that run in one nest."""

    variables: tuple[Expr, ...]
    stores: list[Store]
    is_ordered: bool = False  # those that go to one place must keep their order
    step: Expr | None = None  # the variable of an iteration, whose loop is inside all others


class Total(NamedTuple):
    """A root that is made in memory: a scatter, or a long reduction."""

    root: Var
    result: Buffer
    table: Buffer  # `result`, or a buffer of a wider type
    op: str | None
    base: Atom | None
    is_scatter: bool


def _unrolled(extents: Sequence[int], most: int, is_ordered: bool, longest: int) -> set[int]:
    found, count = set[int](), 1
    for n, extent in reversed(list(enumerate(extents))):
        is_leading = max(extents[:n], default=0) <= SHORT < max(extents[n:])
        limit = longest if max(extents[:n], default=0) > longest else SHORT
        if extent <= (LONGEST_LEADING if is_leading else limit) and count * extent <= most:
            found.add(n)
            count *= extent
        elif is_ordered:
            break
    return found


def over(
    shape: Shape,
    stores: Stores,
    most_unrolled: int = 1,
    is_ordered: bool = False,
    longest: int = SHORT,
) -> Group:
    """Loops over the long axes of `shape`, with the `stores` of each position on the short ones.

    A variable is known by its extent, so stores with the same long axes get the same variables.
    """
    factors = [(axis, extent) for axis, extent in enumerate(shape) if extent > 1]
    while True:
        extents, seen, choices = [n for _, n in factors], collections.Counter[int](), []
        unrolled = _unrolled(extents, most_unrolled, is_ordered, longest)
        for n, extent in enumerate(extents):
            seen[extent] += n not in unrolled
            counter = variable(extent, seen[extent])
            choices.append(list(map(constant, range(extent))) if n in unrolled else [counter])
        made: list[Store] = []
        try:
            for steps in itertools.product(*choices):
                index = [ZERO] * len(shape)
                for step, (axis, extent) in zip(steps, factors, strict=True):
                    index[axis] = affine([(index[axis], extent), (step, 1)])
                made += stores(tuple(index))
        except SplitError as split:
            n = choices.index([split.variable])
            axis, extent = factors[n]
            factors[n : n + 1] = (axis, extent // split.inner), (axis, split.inner)
        else:
            return Group(tuple(x[0] for x in choices if x[0].op == "variable"), made, is_ordered)


def with_loops_merged(group: Group) -> Group:
    """Makes one loop of two neighbours that only ever appear as `outer * extent + inner`."""
    exprs = in_order(x for store in group.stores for x in store.exprs)
    sums, loops = [terms_of(x)[0] for x in exprs if x.op == "affine"], list[list[Expr]]()
    for outer, inner in itertools.pairwise([None, *group.variables]):
        assert inner is not None
        if outer and all(x.get(outer, 0) == (inner.high + 1) * x.get(inner, 0) for x in sums):
            loops[-1].append(inner)
        else:
            loops.append([inner])
    if len(loops) == len(group.variables) or group.step:
        return group
    variables = [variable(math.prod(x.high + 1 for x in own), own[-1]) for own in loops]
    new = dict.fromkeys(group.variables, ZERO) | {
        own[-1]: x for own, x in zip(loops, variables, strict=True)
    }
    for expr in exprs:
        if expr.op == "affine":
            terms, offset = terms_of(expr)
            new[expr] = affine(((new[x], n) for x, n in terms.items()), offset, expr.dtype)
        elif expr.op != "variable":
            args, bounds = map(new.__getitem__, expr.args), (expr.low, expr.high)
            new[expr] = node(expr.op, expr.dtype, *args, detail=expr.detail, bounds=bounds)
    stores = [Store(x.buffer, new[x.offset], new[x.value], new[x.mask], x.op) for x in group.stores]
    return Group(tuple(variables), stores, group.is_ordered)


def by_part(offset: Expr, value: Expr) -> list[tuple[Expr, Expr]]:
    """The real numbers of an element, each with its offset."""
    if value.op != "pair":
        return [(offset, value)]
    return [(affine([(offset, 2)], n), part) for n, part in enumerate(value.args)]


def stores_of(
    buffer: Buffer, offset: Expr, value: Expr, mask: Expr = TRUE, op: str | None = None
) -> Iterator[Store]:
    for place, part in by_part(offset, value):
        # A long sum of 16 bits comes here as float64, which rounds to those by way of float32.
        part = part if part.dtype == buffer.dtype else formulas.cast(part, sum_dtype(buffer.dtype))
        yield Store(buffer, checked(buffer, place), formulas.cast(part, buffer.dtype), mask, op)


def copied(lifter: Lifter, buffer: Buffer, atom: Atom, index: Index) -> Iterator[Store]:
    return stores_of(buffer, flat_index(index, type_of(atom).shape), lifter.element(atom, index))


class Roots:
    def __init__(
        self, stage: Stage, lifter: Lifter, long_sums: Container[int], most_unrolled: int
    ) -> None:
        """`long_sums` has the `id`s of the scatters whose sums must not drift."""
        self.lifter, self._long_sums, self._most_unrolled = lifter, long_sums, most_unrolled
        self.results = {buffer_for(type_of(x).shape, type_of(x).dtype): x for x in stage.roots}
        self.totals: list[Total] = []
        self.groups: dict[Hashable, Group] = {}
        self.has_unrolled = False
        for buffer, root in self.results.items():
            eqn = lifter.maker(root)
            assert eqn is not None
            if scatter_of(eqn):
                self._add_scatters(buffer, eqn)
            elif steps_of(eqn):
                self._add_iteration(buffer, iteration_of(eqn), eqn.outvars.index(root))
            elif accumulates(eqn) or root in stage.looped:
                self._add_reduction(buffer, eqn)
            else:
                self._add(type_of(root).shape, functools.partial(copied, lifter, buffer, root))

    def _add(
        self, shape: Shape, stores: Stores, is_ordered: bool = False, step: Expr | None = None
    ) -> None:
        longest = MOST_UNROLLED if step else SHORT  # a carry's elements mostly need each other
        group = over(shape, stores, self._most_unrolled, is_ordered, longest)._replace(step=step)
        self.has_unrolled |= math.prod(x.high + 1 for x in group.variables) < math.prod(shape)
        key = object() if is_ordered else (frozenset(group.variables), step)
        self.groups.setdefault(key, group._replace(stores=[])).stores.extend(group.stores)

    def _add_iteration(self, result: Buffer, iteration: Iteration, number: int) -> None:
        is_carry = number < len(iteration.carries)
        atom = [*iteration.carries, *iteration.stacked][number]
        shape, element = type_of(atom).shape, self.lifter.element

        def stores(index: Index) -> Iterator[Store]:
            offset = flat_index(index, shape)
            if is_carry and isinstance(atom, Var):
                value = self._after_step(iteration, atom, index)[0]
            else:
                value = element(atom, index)
                offset = affine([(element(iteration.position, ()), math.prod(shape)), (offset, 1)])
            steps = self._steps_for(iteration, value)
            for x in stores_of(result, offset, value):
                yield x._replace(
                    value=node("stepped", x.value.dtype, x.value, *steps, detail=is_carry)
                )

        self._add(shape, stores, step=iteration.step)

    def _after_step(self, iteration: Iteration, carry: Var, index: Index) -> tuple[Expr, Expr]:
        """An element of a carry after a step, and whether its slot took that step."""
        element, test = self.lifter.element, iteration.test
        goes_on = TRUE if test is None else element(test, index[: type_of(test).ndim])
        after = element(iteration.carries[carry], index)
        return select(goes_on, after, element(carry, index)), goes_on

    def _steps_for(self, iteration: Iteration, value: Expr) -> list[Expr]:
        """The steps of all the carried numbers that `value` needs, at once or in a later step."""
        steps, seen, waiting = list[Expr](), set[Expr](), [value]
        while found := in_order(waiting, seen):
            seen.update(found)
            waiting = []
            for carry in (x for x in found if x.op == "carry"):
                after, goes_on = self._after_step(iteration, carry.detail[0], carry.args[2:])
                tests = [goes_on] * (iteration.test is not None)
                after = parts_of_number(after)[carry.detail[1]]
                waiting.append(node("step", carry.dtype, carry, after, *tests))
            if len(steps := steps + waiting) > MOST_CARRIED:
                raise UnsupportedError("its slots read each other, or carry too much")
        return steps

    def _total(
        self, result: Buffer, eqn: JaxprEqn, reducer: Reducer | None, is_long: bool
    ) -> Total:
        op, site = OPERATIONS[reducer.name] if reducer else None, scatter_of(eqn)
        # Only a sum is promised one rounding. A wider table would take longer than a few updates.
        is_sparse = site is not None and site.job.access.density < 1
        dtype = result.dtype if not op or (is_sparse and op != "add") else sum_dtype(result.dtype)
        dtype = FLOAT64 if is_long and (op, dtype) == ("add", FLOAT32) else dtype
        table = result if dtype == result.dtype else Buffer(dtype, result.size)
        op = on_booleans(op) if op and dtype == BOOL else op
        return Total(eqn.outvars[0], result, table, op, None, is_scatter=False)

    def _add_reduction(self, result: Buffer, eqn: JaxprEqn) -> None:
        reduction, shape = reduction_of(eqn), type_of(eqn.outvars[0]).shape
        assert reduction is not None
        is_long = math.prod(reduction.extents) > LONGEST_SUM
        self.totals.append(total := self._total(result, eqn, reduction.reducer, is_long))
        # The axes go in the operand's order, as other stores of the same values have them.
        rank = len(shape) + len(reduction.extents)
        reduced = eqn.params.get("axes", range(len(shape), rank))
        kept = [axis for axis in range(rank) if axis not in reduced]
        extents = dict(zip((*kept, *reduced), (*shape, *reduction.extents), strict=True))

        def stores(index: Index) -> Iterator[Store]:
            place, steps = (tuple(index[axis] for axis in axes) for axes in (kept, reduced))
            term = self.lifter.run(reduction.term(place, steps))
            return stores_of(total.table, flat_index(place, shape), term, op=total.op)

        self._add(tuple(extents[axis] for axis in range(rank)), stores)

    def _add_scatters(self, result: Buffer, last: JaxprEqn) -> None:
        """Adds a scatter, and those before it that make its base."""
        chain, base = list[Site](), last.outvars[0]
        while base is not None and (site := scatter_of(self.lifter.maker(base))):
            chain.insert(0, site)
            base = site.inputs.base  # type: ignore[assignment]
        reducer, is_long = combiner(last), any(id(x.eqn) in self._long_sums for x in chain)
        total = self._total(result, last, reducer, is_long)._replace(base=base, is_scatter=True)
        self.totals.append(total)
        for site in chain:
            axes = site.job.access.axes
            # Where updates replace each other, the slots must come in order, each with its window.
            order = sorted(range(len(axes)), key=lambda d: not reducer and axes[d].batch is None)
            stores = functools.partial(self._update, total, site, order)
            self._add(tuple(axes[d].extent for d in order), stores, is_ordered=not reducer)

    def _update(self, total: Total, site: Site, order: list[int], steps: Index) -> Iterator[Store]:
        index = tuple(steps[d] for d in np.argsort(order))
        place = self.lifter.run(place_of(site, index))
        value = self.lifter.run(update_of(site, index))
        offset = flat_index(place.coordinates, site.job.shape)
        mask = formulas.both(place.is_inside, place.is_unmasked)
        return stores_of(total.table, offset, value, mask, total.op)
