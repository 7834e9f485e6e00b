"""The rule of each primitive: one element of its result, from elements of its operands.

A rule is a generator. It yields the elements that it needs, gets their expressions back, and
returns its own. So a long chain of equations takes no room on Python's stack.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._compiler.loops import formulas
from jaxgather._compiler.loops.expressions import (
    INT32,
    INT64,
    TRUE,
    ZERO,
    Expr,
    UnsupportedError,
    affine,
    binary,
    bits_as,
    clamped,
    compare,
    constant,
    flat_index,
    is_counted,
    node,
    pair,
    parts_of_number,
    resized,
    select,
    shifted,
    terms_of,
)
from jaxgather._compiler.loops.formulas import both, cast
from jaxgather._compiler.loops.iterations import CARRY, STEP
from jaxgather._compiler.loops.lookups import MOST_UNROLLED, combiner, gather_of, scatter_of
from jaxgather._compiler.primitives import Trait, has, reducer_of
from jaxgather._core.access import Shape
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.reducers import SUM, Reducer
from jaxgather._tracing.sites import Atom, Site, type_of

Index = tuple[Expr, ...]
Element = tuple[Atom, Index]
Rule = Generator[list[Element], list[Expr], Expr]


class SplitError(Exception):
    """A reshape divides a loop's variable, so the loop should be two, with `inner` steps inside."""

    def __init__(self, variable: Expr, inner: int) -> None:
        self.variable, self.inner = variable, inner


def at(atom: Atom, index: Iterable[Expr]) -> Element:
    """The element of `atom` at `index`, to which a scalar or an axis of size 1 is broadcast."""
    shape = type_of(atom).shape
    places = zip(index, shape, strict=True) if shape else ()
    return atom, tuple(ZERO if extent == 1 else place for place, extent in places)


def inserted(index: Sequence[Expr], places: Mapping[int, Expr]) -> Index:
    rest = iter(index)
    return tuple(places[d] if d in places else next(rest) for d in range(len(index) + len(places)))


def _replaced(index: Index, axis: int, *places: Expr) -> Index:
    return (*index[:axis], *places, *index[axis + 1 :])


def _divided(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """The quotient and the remainder of an index, which is not negative."""
    terms, offset = terms_of(index)
    whole = [(x, n // divisor) for x, n in terms.items() if n % divisor == 0]
    rest = affine(((x, n) for x, n in terms.items() if n % divisor), offset)
    if (carry := rest.low // divisor) == rest.high // divisor:
        return affine(whole, carry), shifted(rest, -carry * divisor)
    for term, factor in terms_of(rest)[0].items():
        inner = math.gcd(divisor // math.gcd(divisor, factor), term.high + 1)
        if term.op == "variable" and 1 < inner <= term.high:
            raise SplitError(term, inner)
    by = constant(divisor, index.dtype)
    return binary("div", index, by), binary("rem", index, by)


def _unflattened(offset: Expr, shape: Shape) -> Index:
    places = []
    for extent in reversed(shape[1:]):
        offset, place = _divided(offset, extent)
        places.append(place)
    return (offset, *reversed(places))[: len(shape)]


def _is_below(place: Expr, bound: int) -> Expr:
    return compare("lt", place, constant(min(bound, place.high + 1), place.dtype))


def element_of(eqn: JaxprEqn, result: int, index: Index) -> Rule:
    """An element of one of the results of `eqn`."""
    op, params, aval = eqn.primitive, eqn.params, type_of(eqn.outvars[result])
    if has(eqn, Trait.ELEMENTWISE):
        if op is ops.bitcast_convert_type and type_of(eqn.invars[0]).shape != aval.shape:
            raise UnsupportedError("a loop does not cast bits to another width")
        return formulas.formula(eqn, (yield [at(atom, index) for atom in eqn.invars]))
    if site := gather_of(eqn):
        place = yield from place_of(site, index)
        (value,) = yield [at(site.inputs["table"], place.coordinates)]
        outside, masked = (constant(x, aval.dtype) for x in site.job.access.fill.values(aval.dtype))
        return select(place.is_unmasked, select(place.is_inside, value, outside), masked)
    if site := scatter_of(eqn):
        return (yield from _updated(site, index))
    if op in (ops.argmax, ops.argmin):
        return (yield from _winner(eqn, index))
    if op is CARRY:
        return (yield from _carried(eqn, index))
    if op is STEP:
        step = params["step"]
        return affine([(step, -1)], step.high) if params["reverse"] else affine([(step, 1)])
    if reduction := reduction_of(eqn):
        # Like XLA's, a sum starts from positive zero.
        is_sum = reduction.reducer == SUM and math.prod(reduction.extents) > 1
        terms = [constant(0, sum_dtype(aval.dtype))] * is_sum
        for steps in itertools.product(*map(range, reduction.extents)):
            terms.append((yield from reduction.term(index, tuple(map(constant, steps)))))
        combine = functools.partial(formulas.combined, OPERATIONS[reduction.reducer.name])
        return cast(functools.reduce(combine, terms), aval.dtype)
    if op is ops.iota:
        return cast(index[params["dimension"]], aval.dtype)
    if op in (ops.concatenate, ops.stack):
        return (yield from _joined(eqn, index))
    if op is ops.pad:
        return (yield from _padded(eqn, index))
    if op in (ops.dynamic_slice, ops.dynamic_update_slice):
        return (yield from _windowed(eqn, index))
    return (yield [at(eqn.invars[0], _moved(eqn, result, index))])[0]


def _moved(eqn: JaxprEqn, result: int, index: Index) -> Iterable[Expr]:
    """Where an element lies in the operand of an equation that only moves it."""
    op, params, shape = eqn.primitive, eqn.params, type_of(eqn.invars[0]).shape
    if op is ops.broadcast_in_dim:
        return [index[d] for d in params["broadcast_dimensions"]]
    if op is ops.transpose:
        return [index[d] for d in np.argsort(params["permutation"])]
    if op in (ops.reshape, ops.squeeze):
        order = params["dimensions"] if op is ops.reshape else None
        order = range(len(shape)) if order is None else order
        offset = flat_index(index, type_of(eqn.outvars[0]).shape)
        places = _unflattened(offset, tuple(shape[d] for d in order))
        return [places[d] for d in np.argsort(order)]
    if op is ops.slice:
        steps = zip(index, params["strides"] or [1] * len(shape), strict=True)
        return map(affine, ([step] for step in steps), params["start_indices"])
    if op is ops.split:
        start = int(sum(params["sizes"][:result]))
        return _replaced(index, params["axis"], shifted(index[params["axis"]], start))
    if op is ops.unstack:
        return inserted(index, {params["axis"]: constant(result)})
    if op is ops.rev:
        flipped = {d: affine([(index[d], -1)], shape[d] - 1) for d in params["dimensions"]}
        return [flipped.get(d, place) for d, place in enumerate(index)]
    if op is ops.tile:
        return [_divided(place, extent)[1] for place, extent in zip(index, shape, strict=True)]
    raise UnsupportedError("a loop has no formula for it")


def _joined(eqn: JaxprEqn, index: Index) -> Rule:
    is_stack = eqn.primitive is ops.stack
    axis, start, wanted, tests = eqn.params["axis" if is_stack else "dimension"], 0, [], []
    for atom in eqn.invars:
        place, extent = shifted(index[axis], -start), 1 if is_stack else type_of(atom).shape[axis]
        if place.high >= 0 and place.low < extent:
            own = [] if is_stack else [clamped(place, 0, extent - 1)]
            wanted.append(at(atom, _replaced(index, axis, *own)))
            tests.append(_is_below(place, extent))
        start += extent
    *values, made = yield wanted
    for test, value in reversed(list(zip(tests, values, strict=False))):
        made = select(test, value, made)
    return made


def _padded(eqn: JaxprEqn, index: Index) -> Rule:
    (array, padding), places, is_inside = eqn.invars, [], TRUE
    sides = zip(index, type_of(array).shape, eqn.params["padding_config"], strict=True)
    for place, extent, (low, high, gap) in sides:
        if not (low or high or gap):
            places.append(place)
            continue
        moved = shifted(place, -int(low))
        kept = clamped(moved, 0, (extent - 1) * (gap + 1))
        place, between = _divided(kept, int(gap) + 1)
        is_inside = both(is_inside, both(compare("eq", kept, moved), _is_below(between, 1)))
        places.append(place)
    return select(is_inside, *(yield [at(array, places), (padding, ())]))


def _windowed(eqn: JaxprEqn, index: Index) -> Rule:
    """A dynamic slice, or an array with one replaced."""
    array, is_update = eqn.invars[0], eqn.primitive is ops.dynamic_update_slice
    window = eqn.invars[1] if is_update else eqn.outvars[0]
    sizes = list(zip(type_of(array).shape, type_of(window).shape, strict=True))
    given = (yield [(atom, ()) for atom in eqn.invars[1 + is_update :]]) if sizes else []
    starts = [clamped(x, 0, whole - part) for x, (whole, part) in zip(given, sizes, strict=True)]
    moved = [affine([(x, 1), (y, 1 - 2 * is_update)]) for x, y in zip(index, starts, strict=True)]
    if not is_update:
        return (yield [at(array, moved)])[0]
    kept = [clamped(x, 0, part - 1) for x, (_, part) in zip(moved, sizes, strict=True)]
    is_inside = functools.reduce(both, map(functools.partial(compare, "eq"), moved, kept), TRUE)
    return select(is_inside, *(yield [at(window, kept), at(array, index)]))


def _winner(eqn: JaxprEqn, index: Index) -> Rule:
    """The position of the first extreme, or of the first NaN."""
    (terms,), (axis,), dtype = eqn.invars, eqn.params["axes"], type_of(eqn.outvars[0]).dtype
    if (extent := type_of(terms).shape[axis]) > MOST_UNROLLED or type_of(terms).dtype.kind == "c":
        raise UnsupportedError(f"a loop finds a winner only among {MOST_UNROLLED} real numbers")
    values = yield [at(terms, inserted(index, {axis: constant(n)})) for n in range(extent)]
    (best, *rivals), winner = (cast(x, sum_dtype(x.dtype)) for x in values), constant(0, dtype)
    for n, rival in enumerate(rivals, 1):
        stays = compare("le", *((rival, best) if eqn.primitive is ops.argmax else (best, rival)))
        stays = binary("or", stays, compare("ne", best, best))
        best, winner = select(stays, best, rival), select(stays, winner, constant(n, dtype))
    return winner


def _carried(eqn: JaxprEqn, index: Index) -> Rule:
    """An element of a carry. The loop holds it in a register, so a lookup is a choice of those."""
    (var,), step = eqn.outvars, eqn.params["step"]
    for axis, place in enumerate(index):
        if step in place.variables or not is_counted(place):
            if place.high - place.low >= MOST_UNROLLED:
                raise UnsupportedError("its slots read each other, or carry a large table")
            places = range(place.low, place.high + 1)
            *cases, made = yield [(var, _replaced(index, axis, constant(n))) for n in places]
            for n, case in zip(places, cases, strict=False):
                made = select(_are_equal(place, constant(n)), case, made)
            return made
    (start,) = yield [at(eqn.invars[0], index)]
    parts = [
        node("carry", x.dtype, x, step, *index, detail=(var, n))
        for n, x in enumerate(parts_of_number(start))
    ]
    return pair(*parts) if start.op == "pair" else parts[0]


def _updated(site: Site, index: Index) -> Rule:
    """An element of a scatter's result, if only a few updates may reach it."""
    access, dtype, reducer = site.job.access, site.job.dtype, combiner(site.eqn)
    axes, choices = access.axes, list[Sequence[Expr]]()
    for axis in axes:
        own = None if axis.table in access.indexed else axis.table
        if own is not None and axis.extent == access.table_shape[own]:
            choices.append([index[own]])
        else:
            choices.append([constant(n) for n in range(min(axis.extent, MOST_UNROLLED + 1))])
    if math.prod(map(len, choices)) > MOST_UNROLLED:
        raise UnsupportedError("its slots scatter into one table")
    base = site.inputs.base
    (made,) = [constant(0, dtype)] if base is None else (yield [at(base, index)])
    made = cast(made, sum_dtype(dtype) if reducer else dtype)
    order = sorted(range(len(axes)), key=lambda d: axes[d].batch is None)  # slot after slot
    for steps in itertools.product(*(choices[d] for d in order)):
        slot = tuple(steps[d] for d in np.argsort(order))
        place = yield from place_of(site, slot)
        update = yield from update_of(site, slot)
        tests = (*map(_are_equal, place.coordinates, index), place.is_inside, place.is_unmasked)
        if reducer:
            update = formulas.combined(OPERATIONS[reducer.name], made, cast(update, made.dtype))
        made = select(functools.reduce(both, tests), update, made)
    return cast(made, dtype)


def update_of(site: Site, index: Index) -> Rule:
    (value,) = yield [at(site.inputs["dense"], index)]
    subtracts = site.eqn.primitive is ops.scatter_sub
    return formulas.negated(cast(value, sum_dtype(value.dtype))) if subtracts else value


def _are_equal(a: Expr, b: Expr) -> Expr:
    difference = affine([(a, 1), (b, -1)])
    return compare("eq", difference, constant(0, difference.dtype))


class Place(NamedTuple):
    coordinates: Index  # always inside the table
    is_inside: Expr
    is_unmasked: Expr


def place_of(site: Site, index: Index) -> Generator[list[Element], list[Expr], Place]:
    """Where in its table a gather or a scatter has the element `index` of its dense array.

    These are the rules of `kernels/resolve.h`.
    """
    access, inputs = site.job.access, site.inputs
    steps = list(zip(access.axes, index, strict=True))
    batch = [place for axis, place in steps if axis.batch is not None]
    coordinates = {axis.table: place for axis, place in steps}
    wanted = [
        at(atom, (*batch, constant(n)))
        for atom in inputs.indices
        for n in range(type_of(atom).shape[-1])
    ]
    wanted += [] if inputs.mask is None else [at(inputs.mask, batch)]
    given, is_inside = (yield wanted) if wanted else [], TRUE
    for axis, start in zip(access.indexed, given, strict=False):
        size, last = access.table_shape[axis], access.last_start(axis)
        within, bounds = coordinates.get(axis, ZERO), access.bounds(site.job.output)
        start = _wrapped(start, size) if bounds == "wrap" else start
        start = formulas.position(start, 2 * (size + within.high) + 1)
        if access.wrap_negative_indices:
            from_end = formulas.add(start, constant(size, start.dtype))
            start = select(_is_below(start, 0), from_end, start)
        if access.padded:
            start, within = affine([(clamped(start, -within.high - 1, size), 1), (within, 1)]), ZERO
        if bounds == "drop" and start.low < 0:  # as unsigned, one comparison does for both ends
            start = bits_as(start, np.dtype(f"u{start.dtype.itemsize}"))
        kept = _wrapped(start, size) if bounds == "wrap" else clamped(start, 0, last)
        is_inside = both(is_inside, compare("eq", kept, start)) if bounds == "drop" else is_inside
        coordinates[axis] = affine([(kept, 1), (within, 1)])
    places = tuple(coordinates.get(axis, ZERO) for axis in range(len(access.table_shape)))
    return Place(places, is_inside, TRUE if inputs.mask is None else given[-1])


def _wrapped(index: Expr, size: int) -> Expr:
    if index.dtype.itemsize < 8:
        index = resized(index, INT32 if index.high < 2**31 and size < 2**30 else INT64)
    by = constant(size, index.dtype)
    rest = binary("rem", index, by)
    return clamped(select(_is_below(rest, 0), formulas.add(rest, by), rest), 0, size - 1)


# The operation of an expression that combines two terms, by the name of the reducer.
OPERATIONS = {"sum": "add", "prod": "mul"} | {name: name for name in ("max", "min", "and", "or")}


class Reduction(NamedTuple):
    reducer: Reducer
    extents: Shape  # of the axes that it reduces
    # A term in the type that sums are made in, given the result's index and the reduced one.
    term: Callable[[Index, Index], Rule]


def reduction_of(eqn: JaxprEqn) -> Reduction | None:
    """Describes a reduction or a matrix product."""
    if eqn.primitive is ops.dot_general:
        contracted, shape = eqn.params["dimension_numbers"][0][0], type_of(eqn.invars[0]).shape
        return Reduction(SUM, tuple(shape[d] for d in contracted), functools.partial(_product, eqn))
    if not (reducer := reducer_of(eqn, Trait.REDUCES)):
        return None
    (terms,), axes = eqn.invars, eqn.params["axes"]

    def term(index: Index, steps: Index) -> Rule:
        (value,) = yield [at(terms, inserted(index, dict(zip(axes, steps, strict=True))))]
        return cast(value, sum_dtype(value.dtype))

    return Reduction(reducer, tuple(type_of(terms).shape[d] for d in axes), term)


def _product(dot: JaxprEqn, index: Index, steps: Index) -> Rule:
    contracted, batch = dot.params["dimension_numbers"]
    free, wanted = iter(index[len(batch[0]) :]), []
    for atom, summed, paired in zip(dot.invars, contracted, batch, strict=True):
        known = dict(zip((*paired, *summed), (*index[: len(paired)], *steps), strict=True))
        wanted.append(at(atom, [known.get(d) or next(free) for d in range(type_of(atom).ndim)]))
    dtype = sum_dtype(type_of(dot.outvars[0]).dtype)
    return formulas.product(*(cast(factor, dtype) for factor in (yield wanted)))
