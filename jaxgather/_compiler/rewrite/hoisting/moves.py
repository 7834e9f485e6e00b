"""The transpose of hoisting: sums the slots of each bin first, and then applies a linear map.

The map may depend on the bin, as the derivative of a hoisted function does.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.graph import Labelled, Rewrite, arranged
from jaxgather._compiler.primitives import Trait, has
from jaxgather._compiler.regions.axes import Link, links_through
from jaxgather._compiler.rewrite.form import lift
from jaxgather._compiler.rewrite.hoisting import tables
from jaxgather._compiler.rewrite.hoisting.distinct import Axes, Index, job_on_bins
from jaxgather._compiler.rewrite.hoisting.tables import Tables, width, work
from jaxgather._compiler.signatures import signature
from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import Inputs
from jaxgather._tracing.sites import Atom, site_of, type_of


class _SumPlan(NamedTuple):
    """How to sum a value over each bin: by a scatter, or by running `eqn` on sums of its operands.

    With neither, the value depends only on the index, so its sum is the value times the bin's
    count.
    """

    scatters: Mapping[Atom, float]  # every value that ends up being scattered, with its cost
    saved: float = 0  # the work on each slot that is no longer needed
    eqn: JaxprEqn | None = None
    links: Sequence[Link] = ()
    summed: Sequence[int] = ()

    @property
    def cost(self) -> float:
        return sum(self.scatters.values()) - self.saved


def _scatter_plan(draft: Tables, atom: Atom, index: Index) -> _SumPlan:
    """The plan that scatters `atom`. It costs double if the updates must first be stored."""
    return _SumPlan(
        {atom: width(atom, index) * (1 if lift.is_product_of_lookups(draft, atom) else 2)}
    )


def _cheapest_plan(draft: Tables, atom: Atom, index: Index, axes: Axes, depth: int = 0) -> _SumPlan:
    if draft.is_along(atom, index, axes) or draft.is_shared(Labelled.of(atom), index, axes):
        return _SumPlan({}, found.cost if (found := draft.per_index(atom)) else 0)
    if (key := ("plan", atom, index, axes)) not in draft.memo:
        plans = [_scatter_plan(draft, atom, index)]
        # A value with a table of its own is looked up by the scatter's kernel.
        if draft.gain(atom) < 0 and depth < tables.LONGEST_CHAIN:
            made = _with_rows_last(draft, atom, index, axes)
            if eqn := draft.original(made):
                position = len(eqn.invars) + eqn.outvars.index(cast(Var, made))
                if links := links_through(eqn, position, axes):
                    plans += filter(None, [_plan_through(draft, eqn, index, links, depth)])
        draft.memo[key] = min(plans, key=lambda plan: plan.cost)
    return cast(_SumPlan, draft.memo[key])


def _with_rows_last(draft: Tables, atom: Atom, index: Index, axes: Axes) -> Atom:
    """Regroups a product as `others * rows`, where `rows` depends only on the index."""
    value, eqn = Labelled.of(atom), draft.maker(atom, ops.mul, ops.div, ops.neg)
    product = lift.product_of(draft, value)
    rows, others = lift.split_by_index(draft, product.factors, index, axes)
    if eqn is None or product.masks or product.varies_along != value.varies_along:
        return atom
    if len(product.factors) < 3 or not (rows and others):
        return atom
    scalars = [factor for factor in others if not lift.spanned_by([factor])]
    others = [factor for factor in others if lift.spanned_by([factor])]

    def multiplied(factors: Sequence[lift.Factor]) -> Atom:
        """The product of `factors`. It is cached, so that several values can share one scatter."""
        atoms, wide = (
            [x.atom for x in lift.Product(tuple(factors)).arrays],
            sum_dtype(type_of(atom).dtype),
        )

        def product(*arrays: jax.Array) -> jax.Array:
            return lift.Values(atoms, arrays).regrouped([factors], value.labels, wide)

        if (key := ("factors", *map(id, atoms), signature(product, atoms))) not in draft.memo:
            (draft.memo[key],) = draft.emit(eqn, product, atoms)
        return cast(Atom, draft.memo[key])

    return (
        draft.emit(eqn, lax.mul, [multiplied(others), multiplied(rows + scalars)])[0]
        if others
        else atom
    )


def _plan_through(
    draft: Tables, eqn: JaxprEqn, index: Index, links: Sequence[Link], depth: int
) -> _SumPlan | None:
    """The plan that sums `eqn`'s operands first and runs `eqn` on the sums, if it is linear."""
    summed = _linear_operands(draft, eqn, index, links)
    if not summed or any(None in _axes(links, n) for n in summed):
        return None
    plans = [
        _cheapest_plan(draft, eqn.invars[n], index, _axes(links, n), depth + 1) for n in summed
    ]
    # A subtraction may move after the sums only if both its sides come from the same scatters.
    if any(p.scatters != plans[0].scatters for p in plans) and lift.is_difference(draft, eqn):
        return None
    factors = (draft.per_index(atom) for n, atom in enumerate(eqn.invars) if n not in summed)
    saved = work(eqn, index) + sum(x.cost for x in factors if x) + max(p.saved for p in plans)
    return _SumPlan({k: v for p in plans for k, v in p.scatters.items()}, saved, eqn, links, summed)


def _axes(links: Sequence[Link], position: int) -> Axes:
    return cast(Axes, tuple(link.operands[position] for link in links))


def _linear_operands(
    draft: Tables, eqn: JaxprEqn, index: Index, links: Sequence[Link]
) -> list[int] | None:
    """The operands to sum by bin: `eqn` must be linear in them, and the rest fixed in each bin."""
    op, count = eqn.primitive, len(eqn.invars)
    if not tables.can_resize(eqn) or not lift.keeps_precision(eqn):
        return None
    varying = [n for n in range(count) if not draft.follows(eqn, n, index, links)]
    if has(eqn, Trait.MULTIPLIES):
        return None if len(varying) > 1 or (op, varying) == (ops.div, [1]) else varying or [0]
    first = op is ops.select_n
    is_mask = first and type_of(eqn.invars[0]).dtype == np.bool_ and 0 not in varying
    if not has(eqn, Trait.LINEAR) or (first and not is_mask):
        return None
    return [n for n in range(first, count) if not draft.is_zeros(eqn.invars[n])]


def _sums(draft: Tables, atom: Atom, index: Index, axes: Axes, at: JaxprEqn) -> Atom:
    """`atom` summed over the slots of each bin, in the type of sums."""
    if (key := ("sums", id(atom), index, axes)) in draft.memo:
        return cast(Atom, draft.memo[key])
    aval, plan = type_of(atom), _cheapest_plan(draft, atom, index, axes)
    wide, (bins, counts, _) = sum_dtype(aval.dtype), draft.distinct(index, at)
    if (eqn := plan.eqn) is not None:
        given = _operand_sums(draft, eqn, index, plan)
        made = draft.run_on_bins(eqn, index, plan.links, given, wide)
        draft.memo[key] = made[eqn.outvars.index(cast(Var, atom)) if made[1:] else 0]
        return cast(Atom, draft.memo[key])

    def scattered(dense: jax.Array, bins: jax.Array) -> jax.Array:
        indices = (arranged(bins, axes, [*sorted(axes), None]),)
        job, order = index.job("table", wide, aval.shape, axes)
        job = job.with_fused("a linear map, which now follows it")
        sums = primitives.bind(job, Inputs(indices=indices, dense=dense))
        return sums.transpose(np.argsort(order))

    def counted(each: jax.Array, counts: jax.Array) -> jax.Array:
        each = widened(arranged(each, source.labels, range(aval.ndim)), wide)
        sums = each * arranged(counts, axes, range(aval.ndim)).astype(wide)
        return jnp.broadcast_to(sums, index.binned_shape(aval.shape, axes))

    if plan.scatters:
        (draft.memo[key],) = draft.emit(at, scattered, [atom, bins])
    else:
        is_shared = not draft.is_along(atom, index, axes)
        source = draft.origin(Labelled.of(atom)) if is_shared else Labelled.of(draft.table(atom))
        (draft.memo[key],) = draft.emit(at, counted, [source.atom, counts])
    return cast(Atom, draft.memo[key])


def _operand_sums(draft: Tables, eqn: JaxprEqn, index: Index, plan: _SumPlan) -> dict[int, Atom]:
    return {n: _sums(draft, eqn.invars[n], index, _axes(plan.links, n), eqn) for n in plan.summed}


def scatter_by_bin(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
    """`segment_sum(x @ w)` becomes `segment_sum(x) @ w`, and `segment_sum(ones)` a count."""
    site = site_of(eqn)
    if site is None or site.job.output != "table" or not (found := draft.worth_hoisting(site)):
        return None
    (index, axes), access, dense = found, site.job.access, site.inputs["dense"]
    if access.is_repeatable or site.job.notes.may_round_early or site.job.dtype == jnp.float16:
        return None
    # No kernel looks up the updates of `x.at[:, i]`, whose row comes first. Bins put it last.
    has_row = any(n > 1 for n in access.table_shape[access.indexed[0] + 1 :])
    before = _scatter_plan(draft, dense, index).cost if has_row else 2 * width(dense, index)
    if before - _cheapest_plan(draft, dense, index, axes).cost < tables.LEAST_SAVED_WORK:
        return None
    job, order = job_on_bins(site, index, axes)

    def added(sums: jax.Array, counts: jax.Array, at: jax.Array, base: Any = None) -> jax.Array:
        inputs = Inputs(base=base, indices=(arranged(at, axes, order),), dense=sums)
        return primitives.bind(job, inputs.replace(mask=arranged(counts > 0, axes, order[:-1])))

    _, counts, indices = draft.distinct(index, eqn)
    args = [_sums(draft, dense, index, axes, eqn), counts, indices]
    args += [] if site.inputs.base is None else [site.inputs.base]
    return draft.rewrite(eqn, added, args, must_become_dead=[dense])


def contract_by_bin(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
    """Sums by bin before a sum over all slots: `h[s].T @ g` becomes `h.T @ segment_sum(g, s)`."""
    if eqn.primitive not in (ops.dot_general, ops.reduce_sum):
        return None
    options = []
    for position, index, axes in _indices_near(draft, eqn):
        links = links_through(eqn, position, axes)
        if links and all(link.reducer for link in index.slot_axes(links)):
            options.append((_plan_through(draft, eqn, index, links, 0) or _SumPlan({}), index))
    if not options:
        return None
    plan, index = min(options, key=lambda option: option[0].cost)
    if -plan.cost < tables.LEAST_SAVED_WORK:
        return None
    counts = draft.distinct(index, eqn).counts
    given, dtype = _operand_sums(draft, eqn, index, plan), type_of(eqn.outvars[0]).dtype
    for n, atom in enumerate(eqn.invars):
        axes = _axes(plan.links, n)

        def if_counted(array: jax.Array, counts: jax.Array, axes: Axes = axes) -> jax.Array:
            return jnp.where(arranged(counts > 0, axes, range(array.ndim)), array, 0)

        if n in given or draft.is_along(atom, index, axes):
            args = [given[n] if n in given else draft.table(atom), counts]
            (given[n],) = draft.emit(eqn, if_counted, args)
    total = draft.run_on_bins(eqn, index, plan.links, given, sum_dtype(dtype))
    terms = eqn.invars if eqn.primitive is ops.reduce_sum else ()
    return draft.rewrite(
        eqn, lambda x: lax.copy_p.bind(x.astype(dtype)), total, must_become_dead=terms
    )


def _indices_near(draft: Tables, eqn: JaxprEqn) -> Iterator[tuple[int, Index, Axes]]:
    """The indices that the operands of `eqn`, or the factors of a sum, depend on.

    Each comes with the operand's position, and the index's axes in that operand.
    """
    for position, atom in enumerate(eqn.invars):
        arrays = [Labelled.of(atom)]
        if eqn.primitive is ops.reduce_sum:
            terms = addition.invars if (addition := draft.maker(atom, ops.add_any)) else [atom]
            arrays += [
                x for term in terms for x in lift.product_of(draft, Labelled.of(term)).arrays
            ]
        for array in arrays:
            if found := draft.per_index(array.atom):
                yield position, found.index, cast(Axes, tuple(array.labels[a] for a in found.axes))
