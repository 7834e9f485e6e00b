"""Adds all the gradients of one table into one table.

JAX scatters each lookup's gradient into zeros of its own, and then adds the tables.
"""

import functools
import itertools

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import with_roles
from jaxgather._core.totals import Sum, Term
from jaxgather._program.graph import Graph, Rewrite, rewrite_as
from jaxgather._program.sites import Atom, Site, site_of, type_of

_ADDITION = "an addition"


def _scatter(graph: Graph, atom: Atom) -> Site | None:
    """The scatter that makes `atom`, if nothing else reads it."""
    site = site_of(graph.maker(atom)) if graph.is_read_once(atom) else None
    return site if site is not None and site.job.output == "table" else None


def _is_addition(eqn: JaxprEqn | None) -> bool:
    if eqn is None or eqn.primitive.name not in ("add", "add_any"):
        return False
    return len({type_of(atom).shape for atom in eqn.invars}) == 1


def _terms(scatters: list[Site], args: list[jax.Array]) -> list[Term]:
    given = iter(args)
    roles = (site.inputs.replace(base=None).roles for site in scatters)
    inputs = (with_roles(own, itertools.islice(given, len(own))) for own in roles)
    return [Term(site.job, own) for site, own in zip(scatters, inputs, strict=True)]


def _without_bases(scatters: list[Site]) -> list[Atom]:
    return [atom for site in scatters for atom in site.inputs.replace(base=None).flat]


def drop_zeros(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """A scatter with no base clears its table as it goes."""
    site = site_of(eqn)
    if site is None or site.inputs.base is None or not graph.is_zeros(site.inputs.base):
        return None

    def cleared(*args: jax.Array) -> jax.Array:
        return primitives.bind(*_terms([site], list(args))[0])

    return rewrite_as(eqn, cleared, _without_bases([site]))


def scatter_into_sum(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """`x + scatter(zeros) + scatter(zeros)` becomes `scatter(scatter(x))`."""
    if not _is_addition(eqn) or _is_addition(graph.only_reader(eqn.outvars[0])):
        return None  # a tree of additions is rewritten once, at its root
    scatters, arrays, waiting = [], [], list(eqn.invars[::-1])
    while waiting:
        atom = waiting.pop()
        maker, chain, base = graph.maker(atom), *_chain(graph, atom)
        if maker is not None and _is_addition(maker) and graph.is_read_once(atom):
            waiting += maker.invars[::-1]
        elif chain and base is None:
            scatters += chain
        else:
            arrays.append(atom)
    if not scatters:
        return None

    def added(*args: jax.Array) -> jax.Array:
        total = functools.reduce(lax.add, args[: len(arrays)]) if arrays else None
        for job, inputs in _terms(scatters, list(args[len(arrays) :])):
            job = job if total is None else job.with_fused(_ADDITION)
            total = primitives.bind(job, inputs.replace(base=total))
        assert total is not None
        return total

    return rewrite_as(eqn, added, [*arrays, *_without_bases(scatters)])


def _chain(graph: Graph, atom: Atom | None) -> tuple[list[Site], Atom | None]:
    """The scatters that each add to the one before and end in `atom`, and the first one's base."""
    chain: list[Site] = []
    while atom is not None and (site := _scatter(graph, atom)):
        chain.append(site)
        atom = site.inputs.base
    return chain[::-1], atom


def join_scatters(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """A chain of scatters that was a sum, or that would round narrow floats at each link."""
    last = site_of(eqn)
    if last is None or last.job.output != "table":
        return None
    following = site_of(graph.only_reader(eqn.outvars[0]))
    if following is not None and following.inputs.base is eqn.outvars[0]:
        return None
    chain, base = _chain(graph, last.inputs.base)
    is_narrow = sum_dtype(last.job.dtype) != last.job.dtype
    if not chain or not (is_narrow or _ADDITION in last.job.notes.fused):
        return None
    scatters, bases = [*chain, last], [] if base is None else [base]

    def added(*args: jax.Array) -> jax.Array:
        summed = Sum(args[0] if bases else None)
        for term in _terms(scatters, list(args[len(bases) :])):
            summed = summed.plus(term, primitives.bind)
        return summed.rounded

    return rewrite_as(eqn, added, [*bases, *_without_bases(scatters)])
