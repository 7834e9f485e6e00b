"""Reads a reduction as a `Form`, however it is spelled with broadcasts, casts and `einsum`s.

A factor of the form can be any array. `sides.py` finds the factors that are lookups.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxgather._compat import ShapedArray, ops
from jaxgather._compiler.graph import Graph, Labelled, Labels, Rewrite, arranged
from jaxgather._compiler.primitives import Trait, reducer_of
from jaxgather._compiler.rewrite.hoisting.distinct import Index
from jaxgather._compiler.rewrite.hoisting.tables import Tables
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import Inputs
from jaxgather._core.reducers import SUM, Addition, Extreme, Reducer
from jaxgather._tracing.sites import Atom, Site, extreme_scatter, site_of, type_of

_MAX_DEPTH = 8  # keeps the search short in a long chain of products


class Mask(NamedTuple):
    value: Labelled
    keeps: bool  # elements are kept where the mask has this value, and are zero elsewhere


class Factor(NamedTuple):
    value: Labelled
    rounded_to: np.dtype | None = None
    divides: bool = False
    masks: tuple[Mask, ...] = ()


class Product(NamedTuple):
    factors: tuple[Factor, ...]
    masks: tuple[Mask, ...] = ()  # applied after the factors are multiplied

    @property
    def arrays(self) -> list[Labelled]:
        masks = [*self.masks, *(mask for factor in self.factors for mask in factor.masks)]
        return [factor.value for factor in self.factors] + [mask.value for mask in masks]

    @property
    def varies_along(self) -> set[int]:
        return set().union(*(array.varies_along for array in self.arrays))


class Form(NamedTuple):
    """A reduction in a normal form: a reducer applied to a product of factors, with masks.

    The result either keeps some axes of the product, or is a scatter of the product.
    """

    eqn: JaxprEqn
    reducer: Reducer
    terms: Sequence[Labelled]  # what is reduced; a contraction has two
    product: Product
    kept: Labels  # the axes of the result, unless it is a scatter
    scatter: Site | None = None

    @property
    def labels(self) -> set[int]:
        return set().union(*(term.varies_along for term in self.terms))

    @property
    def dtype(self) -> np.dtype:
        return type_of(self.eqn.outvars[0]).dtype


def lift(draft: Tables, eqn: JaxprEqn) -> Form | None:
    reducer, scatter = reducer_of(eqn, Trait.REDUCES), site_of(eqn) or extreme_scatter(eqn)
    if scatter is not None and is_plain(scatter, "scatter_add"):
        reducer, terms, kept = (
            scatter.job.access.reducer,
            [Labelled.of(scatter.inputs["dense"])],
            Labels(),
        )
    elif isinstance(reducer, Addition | Extreme):
        terms = [Labelled.of(eqn.invars[0])]
        kept = tuple(a for d, a in enumerate(terms[0].labels) if d not in eqn.params["axes"])
    elif eqn.primitive is ops.dot_general and _is_exact(eqn) and _contracts(eqn):
        reducer, kept = SUM, Labelled.of(eqn.outvars[0]).labels
        terms = _dot_operands(eqn, kept)
    else:
        return None
    if not is_plain_float(type_of(eqn.outvars[0]).dtype):
        return None
    first, *second = (product_of(draft, term) for term in terms)
    product = times(first, *second) if second else first
    form = product and Form(eqn, reducer, terms, product, kept, scatter)
    return form if form and (scatter or form.product.varies_along == form.labels) else None


def _contracts(dot: JaxprEqn) -> bool:
    return bool(dot.params["dimension_numbers"][0][0])


def is_plain(site: Site | None, name: str) -> bool:
    """Whether `site` is a rewritable job with this name, with no padded windows and no bags."""
    if site is None or site.job.name != name or not site.can_rewrite:
        return False
    return not (site.job.access.padded or site.job.access.summed)


def spanned_by(factors: Sequence[Factor] = (), masks: Sequence[Mask] = ()) -> set[int]:
    return Product(tuple(factors), tuple(masks)).varies_along


def is_plain_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def product_of(graph: Tables, value: Labelled, depth: int = _MAX_DEPTH) -> Product:
    """Splits `value` into factors and masks.

    Only operands with the full size of `value` are split further; a smaller one is one factor. A
    product of whole rows is also one factor if it can be hoisted into a table of its own.
    """
    key = "product", id(value.atom), value.labels, depth
    if key not in graph.memo:
        origin = graph.origin(value)
        product, found = _product_of(graph, value, origin, depth), graph.per_index(origin.atom)
        if found is not None and graph.gain(origin.atom) >= 0:
            slots = {origin.labels[axis] for axis in found.axes}
            if sum(not array.varies_along <= slots for array in product.arrays) > 1:
                product = Product((Factor(origin),))
        graph.memo[key] = product
    return cast(Product, graph.memo[key])


def _product_of(graph: Tables, value: Labelled, origin: Labelled, depth: int) -> Product:
    eqn, whole = graph.maker(origin.atom), Product((Factor(origin),))
    if eqn is None or not depth or origin.varies_along != value.varies_along:
        return whole
    op, full = eqn.primitive, value.varies_along

    def part(operand: Labelled) -> Product:
        if operand.varies_along != full:
            return Product((Factor(operand),))
        return product_of(graph, operand, depth - 1)

    if op in (ops.mul, ops.div, ops.dot_general) and not keeps_precision(eqn):
        return whole
    if op is ops.dot_general and not _contracts(eqn):
        return times(*(part(graph.origin(x)) for x in _dot_operands(eqn, origin.labels))) or whole
    if op not in (ops.mul, ops.div, ops.neg, ops.select_n, ops.convert_element_type):
        return whole
    operands = graph.operands(eqn, origin.labels)
    if op is ops.mul:
        return times(*map(part, operands)) or whole
    if op is ops.neg:
        dtype = type_of(origin.atom).dtype
        sign = Labelled(Literal(np.array(-1).astype(dtype), ShapedArray((), dtype)), ())
        return times(part(operands[0]), Product((Factor(sign),))) or whole
    if op is ops.div:
        return times(part(operands[0]), Product((Factor(operands[1], divides=True),))) or whole
    if op is ops.select_n:
        zeros = [graph.is_zeros(operand.atom) for operand in operands[1:]]
        if type_of(operands[0].atom).dtype != np.bool_ or sorted(zeros) != [False, True]:
            return whole
        inner = part(operands[1 + zeros.index(False)])
        return inner._replace(masks=(*inner.masks, Mask(operands[0], keeps=zeros[0])))
    before, after = type_of(operands[0].atom).dtype, type_of(origin.atom).dtype
    if is_plain_float(before) and is_plain_float(after) and before.itemsize < after.itemsize:
        return part(operands[0])
    if operands[0].varies_along != full:
        return Product((Factor(operands[0], rounded_to=after),))
    return whole


def keeps_precision(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is on floats, and running it in the type of sums changes only the rounding.

    That is false for a narrowing cast, and for float16, which overflows long before float32.
    """
    *operands, result = (type_of(atom).dtype for atom in (*eqn.invars, eqn.outvars[0]))
    if eqn.primitive is ops.dot_general and not _is_exact(eqn):
        return False
    operands = operands[eqn.primitive is ops.select_n :]
    return result != np.float16 and all(
        is_plain_float(x) and x.itemsize <= result.itemsize and sum_dtype(x) == sum_dtype(result)
        for x in (*operands, result)
    )


def is_difference(graph: Tables, eqn: JaxprEqn) -> bool:
    """Whether `eqn` is an addition with a negated term, or with a lookup in a negated table."""

    def has_sign(atom: Atom, is_table: bool = False) -> bool:
        origin = graph.origin(Labelled.of(atom))
        for factor in _product_of(graph, origin, origin, _MAX_DEPTH).factors:
            value, site = graph.constant(factor.value.atom), site_of(graph.maker(factor.value.atom))
            if graph.maker(factor.value.atom, ops.neg) or (value is not None and value.real < 0):
                return True
            if (
                site
                and site.job.only_copies
                and not is_table
                and has_sign(site.inputs["table"], True)
            ):
                return True
        return False

    return eqn.primitive in (ops.add, ops.add_any) and any(map(has_sign, eqn.invars))


def is_product_of_lookups(draft: Tables, atom: Atom) -> bool:
    """Whether `atom` is a product of lookups and of smaller arrays, and so need not be stored."""
    atoms = (array.atom for array in product_of(draft, Labelled.of(atom)).arrays)
    full = (x for x in atoms if type_of(x).size == type_of(atom).size)
    return all(draft.gain(x) >= 0 or is_plain(site_of(draft.maker(x)), "gather") for x in full)


def split_by_index(
    draft: Tables, factors: Sequence[Factor], index: Index, slots: Sequence[int | None]
) -> tuple[list[Factor], list[Factor]]:
    """Splits `factors` into the rows that depend only on `index`, and all the others.

    Such a factor varies along the row, and is the same for all slots that have the same index.
    """
    rows, others = list[Factor](), list[Factor]()
    for factor in factors:
        (atom, labels), along = factor.value, factor.value.varies_along
        axes = [labels.index(a) if a in labels else None for a in slots]
        follows = draft.is_along(atom, index, axes) or along.isdisjoint(index.slot_axes(slots))
        is_row = follows and not (along <= set(slots) or factor.masks or factor.rounded_to)
        (rows if is_row else others).append(factor)
    return rows, others


def times(*sides: Product) -> Product | None:
    """The product of `sides`, or None if a mask would end up around only some of the factors."""
    if any(side.masks and len(side.factors) > 1 for side in sides):
        return None
    factors = (f._replace(masks=f.masks + side.masks) for side in sides for f in side.factors)
    return Product(tuple(factors))


def _is_surely_finite(graph: Graph, factor: Factor) -> bool:
    """Whether `factor` is a finite constant or a cast of integers. Neither has a gradient."""
    atom, dtype = factor.value.atom, factor.rounded_to or type_of(factor.value.atom).dtype
    if (value := graph.constant(atom)) is not None and value.dtype.kind != "c":
        with np.errstate(over="ignore"):
            number = float(value.astype(dtype))
        return math.isfinite(number) and not (factor.divides and number == 0)
    converted = graph.maker(atom, ops.convert_element_type)
    source = type_of(atom if converted is None else converted.invars[0]).dtype
    fits = source == np.bool_ or np.float16 not in (dtype, type_of(atom).dtype)
    return source.kind in "biu" and fits and not factor.divides


def are_surely_finite(graph: Graph, factors: Sequence[Factor]) -> bool:
    return all(_is_surely_finite(graph, factor) for factor in factors)


def _is_exact(dot: JaxprEqn) -> bool:
    """Whether `dot` is on plain floats, and asks for no algorithm that might round its operands."""
    types = [type_of(atom).dtype for atom in (*dot.invars, *dot.outvars)]
    precision = dot.params["precision"]
    return isinstance(precision, tuple | None) and all(map(is_plain_float, types))


def _dot_operands(dot: JaxprEqn, labels: Labels) -> list[Labelled]:
    """Labels the operands, given the result's `labels`. Contracted axes get the next numbers."""
    contracted, batch = dot.params["dimension_numbers"]
    free, operands = iter(labels[len(batch[0]) :]), []
    for side, atom in enumerate(dot.invars):
        known = dict(zip(batch[side], labels, strict=False))
        known |= {d: len(labels) + k for k, d in enumerate(contracted[side])}
        own = [known[d] if d in known else next(free) for d in range(type_of(atom).ndim)]
        operands.append(Labelled.of(atom, own))
    return operands


def as_factor(array: jax.Array) -> jax.Array:
    """An identity that stops XLA from turning `x * booleans` into a select, which loses a NaN."""
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant)


def rewrite_with(
    draft: Tables,
    eqn: JaxprEqn,
    fn: Callable[["Values"], jax.Array],
    atoms: Iterable[Atom],
    **options: Any,
) -> Rewrite | None:
    """Like `Graph.rewrite`, but `fn` gets one `Values`, in which it can look up any of `atoms`."""
    args = list({id(atom): atom for atom in atoms}.values())
    return draft.rewrite(eqn, lambda *arrays: fn(Values(args, arrays)), args, **options)


class Values:
    """Computes parts of a form while a rewrite is traced, with their axes in a given order."""

    def __init__(self, atoms: Sequence[Atom], arrays: Sequence[jax.Array]) -> None:
        # By identity, since a literal cannot be hashed.
        self._arrays = dict(zip(map(id, atoms), arrays, strict=True))

    def __getitem__(self, atom: Atom) -> jax.Array:
        return self._arrays[id(atom)]

    def inputs(self, site: Site) -> Inputs[jax.Array]:
        return site.inputs.replace(dense=None).map(self.__getitem__)

    def of(self, value: Labelled, order: Sequence[int | None]) -> jax.Array:
        return arranged(self[value.atom], value.labels, order)

    def kept(self, masks: Sequence[Mask], order: Sequence[int | None]) -> jax.Array | None:
        each = [self.of(m.value, order) if m.keeps else ~self.of(m.value, order) for m in masks]
        return functools.reduce(lax.bitwise_and, each) if each else None

    def product(
        self, factors: Sequence[Factor], order: Sequence[int | None], wide: np.dtype
    ) -> jax.Array | None:
        """Multiplies `factors` in the type `wide`. A single narrower factor keeps its own type."""

        is_lone = len(factors) == 1 and not factors[0].divides

        def convert(array: jax.Array) -> jax.Array:
            keeps_its_type = is_lone and array.dtype.itemsize < wide.itemsize
            return array if keeps_its_type else widened(array, wide)

        each = [self._factor(factor, order, convert) for factor in factors]
        if len(each) > 1:
            return functools.reduce(lax.mul, map(as_factor, each))
        return each[0] if each else None

    def regrouped(
        self, groups: Sequence[Sequence[Factor]], order: Sequence[int | None], wide: np.dtype
    ) -> jax.Array:
        """The product of the groups' products, in operations that the rules can read again."""
        each = (
            [self._factor(f, order, lambda x: x.astype(wide)) for f in group] for group in groups
        )
        return functools.reduce(lax.mul, (functools.reduce(lax.mul, group) for group in each))

    def _factor(
        self, factor: Factor, order: Sequence[int | None], convert: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        array = self.of(factor.value, order)
        array = convert(array.astype(factor.rounded_to or array.dtype))
        array, kept = 1 / array if factor.divides else array, self.kept(factor.masks, order)
        return array if kept is None else jnp.where(kept, array, 0)
