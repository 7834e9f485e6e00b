"""Estimates what a program asks of a GPU, so that a plan can be held against the original."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgather import _compat
from jaxgather._backends import determinism
from jaxgather._backends.cuda_costs import CROWDED
from jaxgather._compat import ops
from jaxgather._compiler.cost import Lifetimes, bytes_of
from jaxgather._compiler.devices import storage
from jaxgather._compiler.flow import is_view
from jaxgather._compiler.graph import Graph, live, renamed
from jaxgather._compiler.primitives import Trait, has
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._tracing.sites import Site, as_site, described_as_site, site_of, type_of

LAUNCH_BYTES = 1 << 20  # a GPU moves about this much in the time that it takes to start a kernel
LEAST_SAVING = 0.05  # of the traffic; a smaller one may be an error of the estimate
_SUMS = ops.named("add add_any sub neg reduce_sum convert_element_type")


class Load(NamedTuple):
    traffic: float = 0  # in bytes, if each kernel reads its operands and writes its results once
    kernels: float = 0
    memory: float = 0  # the peak of the temporary values
    waits: float = 0  # the atomic additions to crowded tables that must follow one another
    is_unordered: bool = False  # it adds floats atomically, so two runs may differ
    is_any_gradient_unordered: bool = False  # every gradient needs the result of such a sum
    looked_up: float = 0  # in elements, each of which a gradient would scatter

    def is_no_worse_than(self, other: "Load", must_save: bool) -> bool:
        extra_launches = max(self.kernels - other.kernels, 0)
        saving = other.traffic * (1 - LEAST_SAVING)
        return (
            self.traffic + LAUNCH_BYTES * extra_launches <= (saving if must_save else other.traffic)
            and (self.looked_up <= other.looked_up or self.traffic <= saving)
            and self.memory <= other.memory
            and self.waits <= other.waits
            and self.is_unordered <= other.is_unordered
        )


def load_of(jaxpr: Jaxpr, are_perturbed: Sequence[bool] = ()) -> Load:
    """The load of `jaxpr`, whose gradient is taken for the inputs that `are_perturbed`.

    Of a gradient, only two things count: the values that are stored for it, and whether it
    scatters.
    """
    eqns, names = flattened(live(jaxpr.eqns, jaxpr.outvars))
    results = {x for x in renamed(names, jaxpr.outvars) if isinstance(x, Var)}
    graph = Graph(list(map(as_site, eqns)), list(results))
    eqns = graph.eqns
    inputs = itertools.compress([*jaxpr.constvars, *jaxpr.invars], are_perturbed)
    perturbed = _perturbed(eqns, set(inputs))
    residuals = storage.residuals(graph, perturbed)
    lifetimes = storage.lifetimes(graph, results | residuals)
    needed = _needed_by_gradients(eqns, results)
    parts = [part for eqn in eqns for part in _inner_loads(eqn, perturbed, needed)]
    # A scatter's result takes the buffer of its base.
    bases = (site.inputs.base for site in map(site_of, eqns) if site)
    uncounted = results | {x for x in bases if isinstance(x, Var)}
    made = (var for eqn in eqns for var in eqn.outvars if var not in uncounted)
    return Load(
        _traffic(eqns, lifetimes) + sum(map(bytes_of, residuals)) + sum(x.traffic for x in parts),
        lifetimes.fusions + sum(x.kernels for x in parts),
        lifetimes.memory(made).peak + max((x.memory for x in parts), default=0),
        sum(x.waits for x in parts),
        any(x.is_unordered for x in parts),
        any(x.is_any_gradient_unordered for x in parts),
        sum(x.looked_up for x in parts),
    )


def _perturbed(eqns: Sequence[JaxprEqn], found: set[Var]) -> set[Var]:
    for eqn in eqns if found else ():
        reads_one = any(isinstance(x, Var) and x in found for x in eqn.invars)
        if reads_one and eqn.primitive is not ops.stop_gradient:
            found.update(x for x in eqn.outvars if jnp.issubdtype(type_of(x).dtype, jnp.inexact))
    return found


def _needed_by_gradients(eqns: Sequence[JaxprEqn], results: set[Var]) -> set[Var]:
    """The values that reach an operation which is not linear, here or perhaps in the caller."""
    needed = {var for var in results if getattr(var.aval, "shape", ())}  # a scalar is the loss
    for eqn in reversed(eqns):
        operands = [x for x in eqn.invars if isinstance(x, Var)]
        is_scaling = eqn.primitive in (ops.mul, ops.div) and operands == eqn.invars[:1]
        is_linear = is_scaling or eqn.primitive in _SUMS or is_view(eqn)
        if not (is_linear and needed.isdisjoint(eqn.outvars)):
            needed.update(operands)
    return needed


def _traffic(eqns: Sequence[JaxprEqn], lifetimes: Lifetimes) -> int:
    sources: dict[Var, set[Var]] = {}  # for a value that is not stored: the stored ones it needs
    depths: dict[Var, int] = {}  # the longest chain of kernels that leads to a stored value
    shared = set[tuple[int, Var]]()  # XLA merges reductions of one depth that read the same
    total = 0
    for eqn in eqns:
        read = set[Var]().union(*(sources.get(x, (x,)) for x in eqn.invars if isinstance(x, Var)))
        if not any(map(lifetimes.is_stored, eqn.outvars)):
            sources.update(dict.fromkeys(eqn.outvars, read))
            continue
        depth = 1 + max((depths.get(x, 0) for x in read), default=0)
        depths.update(dict.fromkeys(eqn.outvars, depth))
        if has(eqn, Trait.REDUCES):
            read = {x for x in read if (depth, x) not in shared}
            shared.update((depth, x) for x in read)
        total += sum(map(bytes_of, (*read, *eqn.outvars)))
        if (site := site_of(eqn)) and site.job.output == "table" and site.inputs.base is None:
            total += 2 * bytes_of(eqn.outvars[0])  # zeros are written, and then read
    return total


def _inner_loads(eqn: JaxprEqn, perturbed: set[Var], needed: Container[Var]) -> Iterator[Load]:
    """What `eqn` asks for besides its operands and its results."""
    flags = [isinstance(x, Var) and x in perturbed for x in eqn.invars]
    if site := site_of(eqn):
        yield _load_of_site(site, perturbed, eqn.outvars[0] in needed)
    elif eqn.primitive is ops.scatter_sub:
        yield _load_of_site(described_as_site(eqn), perturbed, eqn.outvars[0] in needed)
    elif eqn.primitive in _compat.CONSTRUCTS:
        steps = eqn.params["length"] if eqn.primitive is ops.scan else 1
        steps = steps if isinstance(steps, int) else 1
        for body in jaxprs_in_params(eqn.params):
            count = len(body.constvars) + len(body.invars)  # its inputs are the last operands
            load = load_of(body, flags[len(flags) - count :] if count <= len(flags) else ())
            yield load._replace(
                traffic=steps * load.traffic, kernels=steps * load.kernels, waits=steps * load.waits
            )


def _load_of_site(site: Site, perturbed: set[Var], is_needed: bool) -> Load:
    job, access = site.job, site.job.access
    if not access.is_static or access.is_empty:
        return Load()
    densities = [access.density] * (job.output == "table" and access.may_collide)
    if job.output == "dense" and access.segments and access.segments.count > 1:
        densities.append(access.bag_size / access.segments.count)
    is_ordered = access.is_repeatable or determinism.is_asked_for()
    adds = job.adds_floats and bool(densities) and not is_ordered
    tables = site.inputs.table, site.inputs.dense if access.segments else None
    is_perturbed = any(isinstance(table, Var) and table in perturbed for table in tables)
    gradient_adds = is_perturbed and access.may_collide and not is_ordered
    lookups = (job.output != "table") + (job.output != "dense" and access.segments is not None)
    return Load(
        waits=sum(x for x in densities if x > CROWDED and not (job.adds_floats and is_ordered)),
        is_unordered=gradient_adds or (adds and (is_needed or not perturbed)),
        is_any_gradient_unordered=adds and is_needed,
        looked_up=access.gathered_size * lookups,
    )
