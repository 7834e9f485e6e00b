"""Finds the values that depend only on a slot's index, and computes them once for each bin.

`distinct.py` defines the bins. Costs are per slot, and their unit is the time to look up one
element.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.cost import arithmetic
from jaxgather._compiler.flow import stores_result
from jaxgather._compiler.graph import (
    Graph,
    Labelled,
    Rewrite,
    arranged,
    is_explicitly_sharded,
    is_plain_array,
)
from jaxgather._compiler.primitives import Trait, has
from jaxgather._compiler.regions.axes import Link, links_through
from jaxgather._compiler.regions.elementwise import is_elementwise
from jaxgather._compiler.regions.evaluate import bind_resized
from jaxgather._compiler.rewrite.draft import Draft, Rule
from jaxgather._compiler.rewrite.hoisting.distinct import (
    Axes,
    Distinct,
    Index,
    distinct,
    index_of,
    job_on_bins,
    without_unread_tangents,
)
from jaxgather._core import primitives
from jaxgather._core.access import Shape
from jaxgather._core.dtypes import widened
from jaxgather._core.inputs import Inputs
from jaxgather._tracing import wording
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.sites import Atom, Site, site_of, type_of

LEAST_RATIO = 2  # of slots to bins, since hoisting copies the table once and computes on it
FUSED_RATIO = 8  # the same for a function such as `tanh`, which XLA computes as it gathers
LEAST_SLOTS = 2048  # fewer do not repay the kernels that assign slots to bins
LEAST_SAVED_WORK = 16  # counting the slots in each bin costs about half of this
LEAST_SAVED_BYTES = 16  # for each slot; its bin and its term of the count may take half of this
LONGEST_CHAIN = 100  # of equations whose tables are not made yet; making them recurses
ONCE_FOR_EACH_ROW = "once for each row"


@dataclasses.dataclass(frozen=True)
class PerIndex:
    """A value whose entries for a slot depend only on that slot's index."""

    index: Index
    axes: Axes
    cost: float  # of the lookups, and of the work from them to this value
    eqn: JaxprEqn
    links: Sequence[Link] = ()  # of `eqn`, unless that is the lookup
    pending_depth: int = 0  # the longest chain of equations before it whose tables are not made yet
    is_light: bool = True  # it is elementwise all the way, with nothing as slow as `sin`
    stores_rows: bool = False  # XLA stores rows on the way to it, for a product or a reduction


def width(atom: Atom, index: Index) -> float:
    """How many elements `atom` has for each slot."""
    return type_of(atom).size / math.prod(index.shape)


def work(eqn: JaxprEqn, index: Index) -> float:
    return arithmetic(eqn) / math.prod(index.shape)


class Tables(Draft):
    """A draft that tracks the values that depend only on an index, and makes tables on demand."""

    def __init__(
        self,
        program: Graph,
        results: Sequence[Atom],
        rules: Sequence[Rule],
        *,
        hoists: bool = True,
        most_crowded_rows: float = math.inf,
        bounds_memory: bool = False,
    ) -> None:
        """With a limit on the rows of a crowded table, its slots are counted with no scatter."""
        self._hoists, self.bounds_memory = hoists, bounds_memory
        self._most_crowded_rows = most_crowded_rows
        self._per_index: dict[Atom, PerIndex] = {}
        self._tables: dict[Atom, Atom] = {}
        self._lookups: dict[Atom, Site] = {}
        self._distinct: dict[Index, Distinct[Atom]] = {}
        self.memo: dict[object, object] = {}  # caches what the rules find out about values
        super().__init__(program, results, rules)

    def per_index(self, atom: Atom) -> PerIndex | None:
        return self._per_index.get(atom) if isinstance(atom, Var) else None

    def gain(self, atom: Atom) -> float:
        """The cost saved by looking `atom` up in its own table. It is negative for a broadcast."""
        found = self.per_index(atom)
        return -math.inf if found is None else found.cost - width(atom, found.index)

    def worth_hoisting(self, site: Site) -> tuple[Index, Axes] | None:
        found = index_of(self, site) if self._hoists and site.inputs.mask is None else None
        if found is None or site.job.notes.is_fused or is_explicitly_sharded(site.inputs.flat):
            return None
        if any(each.bins is found[0].array for each in self._distinct.values()):
            return None
        index, mesh = found[0], type_of(found[0].array).sharding.mesh
        if index.is_crowded and index.rows > self._most_crowded_rows:
            return None
        row_bytes = site.job.access.gathered_size * site.job.dtype.itemsize / math.prod(index.shape)
        if self.bounds_memory and row_bytes < LEAST_SAVED_BYTES:
            return None
        # On a mesh the slots may be split among the devices, while each computes the whole table.
        devices = math.prod(mesh.shape[name] for name in mesh.auto_axes)
        are_many = index.slots >= LEAST_RATIO * devices * (index.rows + 2)
        return found if are_many and math.prod(index.shape) >= LEAST_SLOTS else None

    def note(self, eqn: JaxprEqn) -> None:
        super().note(eqn)
        if site := site_of(eqn):
            if site.job.only_copies and (lookup := self.worth_hoisting(site)):
                (made,) = eqn.outvars
                self._per_index[made] = PerIndex(*lookup, width(made, lookup[0]), eqn)
            return
        known = {n: found for n, atom in enumerate(eqn.invars) if (found := self.per_index(atom))}
        if not known or eqn.primitive in (ops.sharding_constraint, ops.reshard) or _quantises(eqn):
            return
        position, first = next(iter(known.items()))
        index, links = first.index, links_through(eqn, position, first.axes)
        if links is None or any(link.reducer for link in links) or not can_resize(eqn):
            return
        if not all(self.follows(eqn, n, index, links) for n in range(len(eqn.invars))):
            return
        cost = work(eqn, index) + max(found.cost for found in known.values())
        pending_depth = 1 + max(
            x.pending_depth * (eqn.invars[n] not in self._tables) for n, x in known.items()
        )
        is_heavy = work(eqn, index) > 0 and (not is_elementwise(eqn) or has(eqn, Trait.SLOW))
        is_light = not is_heavy and all(found.is_light for found in known.values())
        stores_rows = stores_result(eqn) or any(found.stores_rows for found in known.values())
        for n, var in enumerate(eqn.outvars if pending_depth < LONGEST_CHAIN else ()):
            axes = tuple(link.results[n] or 0 for link in links)
            self._per_index[var] = PerIndex(
                index, axes, cost, eqn, links, pending_depth, is_light, stores_rows
            )

    def follows(self, eqn: JaxprEqn, position: int, index: Index, links: Sequence[Link]) -> bool:
        """Whether an operand depends only on the index along `links`, or is equal for all slots."""
        atom, axes = eqn.invars[position], tuple(link.operands[position] for link in links)
        return self.is_along(atom, index, axes) or self.is_shared(Labelled.of(atom), index, axes)

    def is_along(self, atom: Atom, index: Index, axes: Sequence[int | None]) -> bool:
        found = self.per_index(atom)
        return found is not None and (found.index, found.axes) == (index, tuple(axes))

    def is_shared(self, value: Labelled, index: Index, axes: Sequence[int | None]) -> bool:
        return self.origin(value).varies_along.isdisjoint(index.slot_axes(axes))

    def distinct(self, index: Index, at: JaxprEqn) -> Distinct[Atom]:
        if index not in self._distinct:
            by_comparing = index.is_crowded and self._most_crowded_rows < math.inf
            made = self.emit(at, functools.partial(distinct, index, by_comparing), [index.array])
            self._distinct[index] = Distinct(*made)
        return self._distinct[index]

    def has_bins(self, index: Index, bins: Atom) -> bool:
        return index in self._distinct and self._distinct[index].bins is bins

    def table(self, var: Atom) -> Atom:
        """The table of a value that depends only on the index: one entry per bin, not per slot."""
        if var in self._tables:
            return self._tables[var]
        found = self._per_index[var]
        eqn, index, axes = found.eqn, found.index, found.axes
        if site := site_of(eqn):
            job, order = job_on_bins(site, index, axes)

            def looked_up(table: jax.Array, counts: jax.Array, indices: jax.Array) -> jax.Array:
                rows = primitives.bind(
                    job, Inputs(table, indices=(arranged(indices, axes, order),))
                )
                return without_unread_tangents(rows, arranged(counts, axes, range(rows.ndim)))

            args = [site.inputs["table"], *self.distinct(index, eqn)[1:]]
            made = self.emit(eqn, looked_up, args)
        else:
            made = self.run_on_bins(eqn, index, found.links, {})
        self._tables.update(zip(eqn.outvars, made, strict=True))
        return self._tables[var]

    def run_on_bins(
        self,
        eqn: JaxprEqn,
        index: Index,
        links: Sequence[Link],
        given: Mapping[int, Atom],
        dtype: np.dtype | None = None,
    ) -> list[Atom]:
        """Runs `eqn` once for each bin, on its operands' tables or on those `given` by position.

        If `dtype` is given, floats are computed in that type.
        """
        operands, shapes = [], []
        for n, atom in enumerate(eqn.invars):
            axes, value = [link.operands[n] for link in links], Labelled.of(atom)
            shape = index.binned_shape(type_of(atom).shape, axes)
            if n in given or self.is_along(atom, index, axes):
                value = Labelled.of(given[n] if n in given else self.table(atom))
                shape = type_of(value.atom).shape
            operands.append(value if shape == type_of(value.atom).shape else self.origin(value))
            shapes.append(shape)
        sizes = index.binned_shape(index.shape, range(len(links)))
        resizes = {link: lambda _, n=n: n for link, n in zip(links, sizes, strict=True)}

        if dtype is not None:
            names = ("preferred_element_type", "new_dtype", "out_dtype")
            types = {name: dtype for name in names if eqn.params.get(name) is not None}
            eqn = eqn.replace(params=eqn.params | types)

        def operand(array: jax.Array, value: Labelled, shape: Shape) -> jax.Array:
            if array.shape != shape:
                array = jnp.broadcast_to(arranged(array, value.labels, range(len(shape))), shape)
            return array if dtype is None or array.dtype == np.bool_ else widened(array, dtype)

        def run(*arrays: jax.Array) -> Sequence[jax.Array]:
            made = primitives.varying_alike(list(map(operand, arrays, operands, shapes)))
            return bind_resized(eqn, made, resizes)

        return self.emit(eqn, run, [value.atom for value in operands])

    def lookup(self, var: Atom) -> Site:
        """The gather that reads `var`, which depends only on the index, from its own table."""
        found, aval = self._per_index[var], type_of(var)
        eqn, index, axes = found.eqn, found.index, found.axes
        job, order = index.job("dense", aval.dtype, aval.shape, axes)

        def laid_out(table: jax.Array, bins: jax.Array) -> tuple[jax.Array, jax.Array]:
            return table.transpose(order), arranged(bins, axes, [*sorted(axes), None])

        if var not in self._lookups:
            args = [self.table(var), self.distinct(index, eqn).bins]
            table, indices = self.emit(eqn, laid_out, args)
            job = job.with_fused(f"{wording.operation(eqn)}, {ONCE_FOR_EACH_ROW}")
            self._lookups[var] = Site(job, Inputs(table, indices=(indices,)), eqn)
        return self._lookups[var]


def hoist(draft: Tables, eqn: JaxprEqn) -> Rewrite | None:
    """`f(table[i])` becomes `f(table)[i]`. For a cheap `f`, only if `table[i]` becomes dead."""
    (made,), found = eqn.outvars, draft.per_index(eqn.outvars[0])
    if found is None or site_of(eqn) or draft.gain(made) < LEAST_SAVED_WORK:
        return None
    if found.is_light and found.index.slots < FUSED_RATIO * found.index.rows:
        return None
    if draft.bounds_memory and not found.stores_rows:
        return None  # hoisting would store the bins, where XLA stores nothing
    site = draft.lookup(made)

    def looked_up(table: jax.Array, indices: jax.Array) -> jax.Array:
        return primitives.bind(site.job, Inputs(table, indices=(indices,)))

    operands = [] if work(eqn, found.index) else list(filter(draft.per_index, eqn.invars))
    return draft.rewrite(eqn, looked_up, site.inputs.flat, must_become_dead=operands, is_final=True)


def _quantises(eqn: JaxprEqn) -> bool:
    """Whether `eqn` rounds floats to a narrow range, or to fewer bits than their type has.

    It must stay with the slots. Its derivative rounds the gradient of each, and not their sum.
    """
    if eqn.primitive not in (ops.convert_element_type, ops.reduce_precision):
        return False
    dtypes = [type_of(atom).dtype for atom in (*eqn.invars, *eqn.outvars)]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return False
    before, after = map(jnp.finfo, dtypes)
    if eqn.primitive is ops.reduce_precision:
        return (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) != (
            after.nexp,
            after.nmant,
        )
    return after.bits < 32 and after.dtype not in (before.dtype, jnp.bfloat16)


def can_resize(eqn: JaxprEqn) -> bool:
    """Whether `eqn`'s arrays have static, nonzero sizes, NumPy types and no Explicit sharding."""
    return all(is_plain_array(x) and isinstance(x.dtype, np.dtype) for x in types_in([eqn]))
