"""Adds all the gradients of one table into one table.

JAX scatters each lookup's gradient into zeros of its own, and then adds the tables.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Rewrite, is_explicitly_sharded
from jaxgather._compiler.regions.axes import links_through
from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import with_roles
from jaxgather._core.totals import Sum, Term
from jaxgather._tracing.binding import bind_equation
from jaxgather._tracing.sites import Atom, Site, site_of, type_of


class Addends(NamedTuple):
    """A value as a sum of whole arrays and of scatters into zeros."""

    arrays: list[Atom]
    scatters: list[Site]

    @property
    def scatter_inputs(self) -> list[Atom]:
        return [atom for site in self.scatters for atom in site.inputs.replace(base=None).flat]

    def terms(self, values: Sequence[jax.Array]) -> Iterator[Term]:
        """Yields a term for each scatter, given a value for each of `scatter_inputs`.

        The caller's loop body is traced in that scatter's own context.
        """
        given = iter(values)
        for site in self.scatters:
            roles = site.inputs.replace(base=None).roles
            with site.in_own_context():
                yield Term(site.job, with_roles(roles, itertools.islice(given, len(roles))))


def addends(graph: Graph, atoms: Sequence[Atom], *, with_bases: bool = False) -> Addends:
    """Splits the sum of `atoms` into its terms, as far as nothing else reads the partial sums.

    A scatter into a base other than zeros is split into the two only if `with_bases` is true.
    """
    found, waiting = Addends([], []), list(atoms[::-1])
    opened = _sums_of_scatters(graph, atoms)
    while waiting:
        atom = waiting.pop()
        maker, (chain, base) = graph.maker(atom), _chain(graph, atom)
        if maker is not None and atom in opened:
            waiting += maker.invars[::-1]
        elif chain and (base is None or with_bases):
            found.scatters.extend(chain)
            waiting += [] if base is None else [base]
        else:
            found.arrays.append(atom)
    return found


def _sums_of_scatters(graph: Graph, atoms: Sequence[Atom]) -> set[Atom]:
    """The partial sums that contain a scatter. Any other may be a difference, and is not split."""
    found: set[Atom] = set()
    readers: dict[Atom, Atom | None] = {}
    waiting: list[tuple[Atom, Atom | None]] = [(atom, None) for atom in atoms]
    while waiting:
        atom, total = waiting.pop()
        maker, (chain, base) = graph.maker(atom), _chain(graph, atom)
        if maker is not None and _is_addition(maker) and graph.is_read_once(atom):
            readers[atom] = total
            waiting += [(operand, atom) for operand in maker.invars]
        elif chain:
            waiting += [] if base is None else [(base, None)]
            while total is not None and total not in found:
                found.add(total)
                total = readers[total]
    return found


def _is_addition(eqn: JaxprEqn | None) -> bool:
    if eqn is None or eqn.primitive not in (ops.add, ops.add_any):
        return False
    return len({type_of(atom).shape for atom in eqn.invars}) == 1


def _chain(graph: Graph, atom: Atom | None) -> tuple[list[Site], Atom | None]:
    """The chain of scatters that ends in `atom`, each adding to the last, and the first's base."""
    chain: list[Site] = []
    while atom is not None and graph.is_read_once(atom):
        site = site_of(graph.maker(atom))
        if site is None or site.job.output != "table":
            break
        chain.append(site)
        atom = site.inputs.base
    return chain[::-1], atom


def drop_zeros(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Drops a base of zeros, since a scatter with no base clears its table as it goes."""
    site = site_of(eqn)
    if site is None or site.inputs.base is None or not graph.is_zeros(site.inputs.base):
        return None
    if is_explicitly_sharded([*eqn.invars, *eqn.outvars]):
        return None
    return Rewrite([site._replace(inputs=site.inputs.replace(base=None)).in_place_of(eqn)])


def scatter_into_sum(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """`x + scatter(zeros) + scatter(zeros)` becomes `scatter(scatter(x))`."""
    if not _is_addition(eqn) or _is_addition(graph.only_reader(eqn.outvars[0])):
        return None  # a tree of additions is rewritten once, at its root
    parts = addends(graph, eqn.invars)
    if not parts.scatters:
        return None
    count = len(parts.arrays)

    def added(*args: jax.Array) -> jax.Array | None:
        total = functools.reduce(lax.add, args[:count]) if count else None
        for job, inputs in parts.terms(args[count:]):
            job = (
                job
                if total is None
                else job.with_fused("an addition").with_notes(was_addition=True)
            )
            total = primitives.bind(job, inputs.replace(base=total))
        return total

    return graph.rewrite(eqn, added, [*parts.arrays, *parts.scatter_inputs])


def join_scatters(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Joins a chain of scatters, if it was an addition or would round narrow floats repeatedly."""
    last = site_of(eqn)
    if last is None or last.job.output != "table":
        return None
    following = site_of(graph.only_reader(eqn.outvars[0]))
    if following is not None and following.inputs.base is eqn.outvars[0]:
        return None
    chain, base = _chain(graph, last.inputs.base)
    is_narrow = sum_dtype(last.job.dtype) != last.job.dtype
    if not chain or not (is_narrow or last.job.notes.was_addition):
        return None
    parts = Addends([] if base is None else [base], [*chain, last])

    def added(*args: jax.Array) -> jax.Array:
        summed = Sum(None if base is None else args[0])
        for term in parts.terms(args[len(parts.arrays) :]):
            summed = summed.plus(term, primitives.bind)
        return summed.rounded

    return graph.rewrite(eqn, added, [*parts.arrays, *parts.scatter_inputs])


def drop_unread_columns(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Turns `split(a @ b)` into one product for each part, if some parts are never read.

    The cotangent of a concatenation is split like this, and hoisting may have replaced some parts.
    """
    dot = graph.maker(eqn.invars[0], ops.dot_general) if eqn.primitive is ops.split else None
    if dot is None or not graph.is_read_once(eqn.invars[0]) or all(map(graph.readers, eqn.outvars)):
        return None
    ends, links = (
        list(itertools.accumulate(eqn.params["sizes"], initial=0)),
        links_through(dot, 2, [eqn.params["axis"]]),
    )

    def parts(*operands: jax.Array) -> list[jax.Array]:
        pairs = list(zip(operands, links[0].operands if links else (), strict=True))
        cut = (
            [x if a is None else lax.slice_in_dim(x, *part, axis=a) for x, a in pairs]
            for part in itertools.pairwise(ends)
        )
        return [bind_equation(dot, each)[0] for each in cut]

    return graph.rewrite(eqn, parts, dot.invars)
