"""Reads a value as a product of factors, whatever broadcasts, casts and `einsum`s spell it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxgather._compat import ShapedArray
from jaxgather._core.dtypes import widened
from jaxgather._program.graph import Graph, Labelled, Labels, arranged
from jaxgather._program.sites import type_of

_DEEPEST = 8  # keeps the search short in a long chain of products


class Mask(NamedTuple):
    value: Labelled
    keeps: bool  # where the mask has this value; elsewhere there is a zero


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


def spanned_by(factors: Sequence[Factor] = (), masks: Sequence[Mask] = ()) -> set[int]:
    return Product(tuple(factors), tuple(masks)).varies_along


def is_plain_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def product_of(graph: Graph, value: Labelled, depth: int = _DEEPEST) -> Product:
    """Only what has the full size of `value` is taken apart. Anything smaller is one factor."""
    origin = graph.origin(value)
    eqn, whole = graph.maker(origin.atom), Product((Factor(origin),))
    if eqn is None or not depth or origin.varies_along != value.varies_along:
        return whole
    name, full = eqn.primitive.name, value.varies_along

    def part(operand: Labelled) -> Product:
        if operand.varies_along != full:
            return Product((Factor(operand),))
        return product_of(graph, operand, depth - 1)

    if name in ("mul", "div", "dot_general") and _may_be_cut_short(eqn):
        return whole
    if name == "dot_general" and not eqn.params["dimension_numbers"][0][0] and _is_exact(eqn):
        return times(*(part(graph.origin(x)) for x in _dot_operands(eqn, origin.labels))) or whole
    if name not in ("mul", "div", "neg", "select_n", "convert_element_type"):
        return whole
    operands = graph.operands(eqn, origin.labels)
    if name == "mul":
        return times(*map(part, operands)) or whole
    if name == "neg":
        dtype = type_of(origin.atom).dtype
        sign = Labelled(Literal(np.array(-1).astype(dtype), ShapedArray((), dtype)), ())
        return times(part(operands[0]), Product((Factor(sign),))) or whole
    if name == "div":
        return times(part(operands[0]), Product((Factor(operands[1], divides=True),))) or whole
    if name == "select_n":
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


def _may_be_cut_short(product: JaxprEqn) -> bool:
    """Whether it narrows its result, or is of float16, which overflows long before float32."""
    *operands, result = (type_of(atom).dtype for atom in (*product.invars, *product.outvars))
    return result == np.float16 or any(dtype.itemsize > result.itemsize for dtype in operands)


def times(*sides: Product) -> Product | None:
    """None if a mask would end up around only some of the factors."""
    if any(side.masks and len(side.factors) > 1 for side in sides):
        return None
    factors = (f._replace(masks=f.masks + side.masks) for side in sides for f in side.factors)
    return Product(tuple(factors))


def _is_surely_finite(graph: Graph, factor: Factor) -> bool:
    """True of a finite constant and of a cast of integers, which have no gradient either."""
    atom, dtype = factor.value.atom, factor.rounded_to or type_of(factor.value.atom).dtype
    if (value := graph.constant(atom)) is not None and value.dtype.kind != "c":
        with np.errstate(over="ignore"):
            number = float(value.astype(dtype))
        return math.isfinite(number) and not (factor.divides and number == 0)
    cast = graph.maker(atom, "convert_element_type")
    source = type_of(atom if cast is None else cast.invars[0]).dtype
    fits = source == np.bool_ or np.float16 not in (dtype, type_of(atom).dtype)
    return source.kind in "biu" and fits and not factor.divides


def are_surely_finite(graph: Graph, factors: Sequence[Factor]) -> bool:
    return all(_is_surely_finite(graph, factor) for factor in factors)


def summed_product(graph: Graph, eqn: JaxprEqn) -> tuple[Product, Labels] | None:
    """The terms that a sum or a contraction adds up, and the labels of its result."""
    name = eqn.primitive.name
    if name not in ("reduce_sum", "dot_general") or not is_plain_float(
        type_of(eqn.outvars[0]).dtype
    ):
        return None
    if name == "reduce_sum":
        terms = Labelled.of(eqn.invars[0])
        kept = tuple(a for d, a in enumerate(terms.labels) if d not in eqn.params["axes"])
        product = product_of(graph, terms)
        return (product, kept) if product.varies_along == terms.varies_along else None
    if not eqn.params["dimension_numbers"][0][0] and _may_be_cut_short(eqn):
        return None
    kept = Labelled.of(eqn.outvars[0]).labels
    sides = _dot_operands(eqn, kept)
    contraction = times(*(product_of(graph, side) for side in sides)) if _is_exact(eqn) else None
    if contraction is None:
        return None
    full = sides[0].varies_along | sides[1].varies_along
    return (contraction, kept) if contraction.varies_along == full else None


def _is_exact(dot: JaxprEqn) -> bool:
    """Otherwise it asks for an algorithm, or rounds its operands."""
    types = [type_of(atom).dtype for atom in (*dot.invars, *dot.outvars)]
    precision = dot.params["precision"]
    return isinstance(precision, tuple | None) and all(map(is_plain_float, types))


def _dot_operands(dot: JaxprEqn, labels: Labels) -> list[Labelled]:
    """Contracted axes get labels that follow those of the result's."""
    contracted, batch = dot.params["dimension_numbers"]
    free, operands = iter(labels[len(batch[0]) :]), []
    for side, atom in enumerate(dot.invars):
        known = dict(zip(batch[side], labels, strict=False))
        known |= {d: len(labels) + k for k, d in enumerate(contracted[side])}
        own = [known[d] if d in known else next(free) for d in range(type_of(atom).ndim)]
        operands.append(Labelled.of(atom, own))
    return operands


def as_factor(array: jax.Array) -> jax.Array:
    """The same values. If XLA saw that they were booleans, it would select, and lose a NaN."""
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant)


class Values:
    """Computes parts of a product while a rewrite is traced, with their axes in a given order."""

    def __init__(self, product: Product, arrays: Sequence[jax.Array]) -> None:
        # By identity, since a literal cannot be hashed.
        self._arrays = {id(x): array for x, array in zip(product.arrays, arrays, strict=True)}

    def of(self, value: Labelled, order: Sequence[int | None]) -> jax.Array:
        return arranged(self._arrays[id(value)], value.labels, order)

    def kept(self, masks: Sequence[Mask], order: Sequence[int | None]) -> jax.Array | None:
        each = [self.of(m.value, order) if m.keeps else ~self.of(m.value, order) for m in masks]
        return functools.reduce(lax.bitwise_and, each) if each else None

    def product(
        self, factors: Sequence[Factor], order: Sequence[int | None], wide: np.dtype
    ) -> jax.Array | None:
        """In the type `wide`, unless it is one factor that is narrower."""
        each = []
        for factor in factors:
            array = self.of(factor.value, order)
            array = array.astype(factor.rounded_to or array.dtype)
            if len(factors) > 1 or factor.divides or array.dtype.itemsize >= wide.itemsize:
                array = widened(array, wide)
            array = 1 / array if factor.divides else array
            kept = self.kept(factor.masks, order)
            each.append(array if kept is None else jnp.where(kept, array, 0))
        if len(each) > 1:
            return functools.reduce(lax.mul, map(as_factor, each))
        return each[0] if each else None
