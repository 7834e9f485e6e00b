"""Replaces each region that gains by calls of its generated loops."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgather._backends import llvm
from jaxgather._compiler.cost import steps_of
from jaxgather._compiler.graph import Graph, in_dependency_order
from jaxgather._compiler.loops.calls import Call, call_for
from jaxgather._compiler.loops.expressions import UnsupportedError
from jaxgather._compiler.loops.iterations import may_iterate
from jaxgather._compiler.loops.judge import Judge, Limits
from jaxgather._compiler.loops.lookups import (
    any_site,
    parts_of,
)
from jaxgather._compiler.loops.regions import Finder, Region, why_no_steps, why_not
from jaxgather._compiler.loops.schedule import Room
from jaxgather._compiler.loops.stages import Stages
from jaxgather._dispatch import log
from jaxgather._tracing.sites import Atom


class Generated(NamedTuple):
    """A region's entry in the log."""

    lookups: list[JaxprEqn]  # as they were before any was expanded
    calls: list[Call]  # none if it stays with XLA and the kernels
    why_none: str
    obstacles: list[tuple[JaxprEqn, str]]  # the operations at which it ends, with the reason


def can_take(graph: Graph, eqn: JaxprEqn) -> bool:
    functions = llvm.processor().functions
    return not any(why_not(part, functions) for part in parts_of(graph, eqn) or [eqn])


class Regions:
    """The regions of a program, which is first expanded where that lets loops take more of it."""

    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        results: Sequence[Atom],
        functions: Container[str] | None = None,
        reserved: Container[int] = (),
        copies: int = 1,
    ) -> None:
        """The equations whose `id` is `reserved` are left out. For `functions`, see `why_not`."""
        self.origins: dict[int, JaxprEqn] = {}  # by the `id` of each equation after the expansion
        self._reserved = reserved
        graph, expanded = Graph(eqns, results), []
        for eqn in eqns:
            parts = None if id(eqn) in reserved else parts_of(graph, eqn, copies)
            if parts is None or any(why_not(part, functions) for part in parts):
                parts = [eqn]
            self.origins.update(dict.fromkeys(map(id, parts), eqn))
            expanded += parts

        def obstacle(eqn: JaxprEqn) -> str | None:
            return "it is left for chunks" if id(eqn) in reserved else why_not(eqn, functions)

        self.graph = Graph(expanded, results)
        finder = Finder(self.graph.eqns, results, obstacle, copies)
        self.all, self._obstacles = finder.regions(self.origins), finder.obstacles
        # Each of these is a region of its own, which reads its operands from memory.
        self.iterations = [
            Region([eqn], list(filter(self.graph.readers, eqn.outvars)))
            for eqn in self.graph.eqns
            if id(eqn) not in reserved
            and may_iterate(eqn, copies)
            and not why_no_steps(eqn, functions)
        ]

    def originals(self, region: Region) -> list[JaxprEqn]:
        return list({id(x := self.origins[id(eqn)]): x for eqn in region.eqns}.values())

    def obstacles(self, region: Region) -> list[tuple[JaxprEqn, str]]:
        makers = (self.graph.maker(atom) for eqn in region.eqns for atom in eqn.invars)
        readers = (x for var in region.outputs for x in self.graph.readers(var))
        keys = dict.fromkeys(map(id, (*makers, *readers)))
        return [
            self._obstacles[x] for x in keys if x in self._obstacles and x not in self._reserved
        ]


def with_loops(
    eqns: list[JaxprEqn],
    results: Sequence[Atom],
    constants: Mapping[Var, np.ndarray],
    reserved: Container[int],
    limits: Limits,
) -> list[JaxprEqn]:
    """`eqns` with loops for the regions that gain, or `eqns` itself if none does."""
    processor = llvm.processor()
    regions = Regions(eqns, results, processor.functions, reserved)
    if not (regions.all or regions.iterations):
        return eqns
    stages = Stages(regions.graph, regions.all, limits.most_bytes)
    room, judge = Room(processor.vector_bytes, limits.most_bytes), Judge(eqns, results, limits)
    long_sums = {
        key for key, eqn in regions.origins.items() if (x := any_site(eqn)) and x.job.may_sum_long
    }
    changed, calls = set[int](), list[JaxprEqn]()
    for region in (*regions.all, *regions.iterations):
        originals, made = regions.originals(region), []
        try:
            judge.check_region(originals, region)
            made = [call_for(x, constants, long_sums, room) for x in stages.of(region)]
            judge.check_calls(originals, region, made)
            if problem := processor.problem or llvm.why_missing():
                raise UnsupportedError(problem)
        except UnsupportedError as error:
            made, why_none = [], str(error)
        else:
            why_none = ""
            changed.update(map(id, originals))
            # A value that only passes between the calls gets a new name, as XLA may compute it too.
            passed = {var for call in made for var in call.results} - {*region.outputs}
            names = {var: Var(var.aval) for var in passed}
            like = next(filter(any_site, region.eqns), region.eqns[-1])
            calls += [call.equation(like, names) for call in made]
        lookups = [eqn for eqn in originals if any_site(eqn) or steps_of(eqn)]
        log.announce(Generated(lookups, made, why_none, regions.obstacles(region)))
    if not calls:
        return eqns
    parts = [x for x in regions.graph.eqns if id(regions.origins[id(x)]) in changed]
    return in_dependency_order(
        [*(x for x in eqns if id(x) not in changed), *parts], calls, results, eqns
    )
