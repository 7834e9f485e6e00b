"""Plans a program: rewrites it where a kernel would gain, and notes each site's surroundings.

Tracing does not know the platform, so the last word is lowering's. It applies that platform's cost
rule to the notes, and where XLA wins it emits XLA's own operation again.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._compat import ClosedJaxpr
from jaxgather._core.notes import STORED, UNSEEN, Reader
from jaxgather._dispatch import choice
from jaxgather._program import inlining
from jaxgather._program.checks import with_originals
from jaxgather._program.constructs import AnyJaxpr, open_jaxpr, with_inner_rewritten
from jaxgather._program.flow import Boundary, Flow
from jaxgather._program.graph import Graph, Rewrite, live
from jaxgather._program.rules import (
    bags,
    casts,
    gradients,
    indices,
    loops,
    reshapes,
    segments,
    updates,
)
from jaxgather._program.sites import Site, as_site, has_promise_on_rounding, site_of

Rule = Callable[[Graph, JaxprEqn], Rewrite | None]

# XLA's own operations lose nothing by these.
_ALWAYS: tuple[Rule, ...] = (
    loops.round_after_scan,
    gradients.drop_zeros,
    casts.gather_before_cast,
    casts.scatter_after_cast,
    gradients.scatter_into_sum,
    updates.count_once_for_each_row,
)
# These are undone unless the site that they make may run natively.
_ON_TRIAL: tuple[Rule, ...] = (
    indices.unstack_indices,
    reshapes.gather_in_shape,
    reshapes.scatter_in_shape,
    segments.fuse_dots,
    bags.fuse_sum,
    segments.fuse_messages,
    bags.fuse_scatter,
)


class Judge(Protocol):
    """Decides in place of the cost rule. `autotune` has one."""

    def verdict(self, site: Site) -> tuple[str, str] | None:
        """A platform and the kernel to run there, or None to leave it to the cost rule."""


class _Trial(NamedTuple):
    """A rewrite that is undone unless its site would run natively."""

    original: JaxprEqn
    site: Var  # that site's result
    spares: Sequence[object]


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    at_any_size: bool = False  # a `vmap` around the program will make every site larger
    judge: Judge | None = None
    only_for_rounding: bool = False  # leave alone every level that JAX rounds as we promise

    # JAX caches compilations by the identity of a jaxpr, so each is planned once for each boundary,
    # and the result lives as long as the original. None means that nothing changed: an entry that
    # held its own key would never be freed.
    _done: weakref.WeakKeyDictionary[object, dict[Boundary | None, Jaxpr | ClosedJaxpr | None]] = (
        dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    )

    def planned(self, jaxpr: AnyJaxpr, boundary: Boundary | None) -> AnyJaxpr:
        """With no `boundary`, the equations will run one by one, each as a program of its own."""
        done = self._done.setdefault(jaxpr, {})
        if boundary not in done:
            body = open_jaxpr(jaxpr)
            new = self._plan_each(body) if boundary is None else self._plan(body, boundary)
            done[boundary] = new if new is None or body is jaxpr else jaxpr.replace(jaxpr=new)
        return cast(AnyJaxpr, done[boundary] or jaxpr)

    def _plan_each(self, jaxpr: Jaxpr) -> Jaxpr | None:
        def whole(inner: AnyJaxpr) -> AnyJaxpr:
            return self.planned(inner, Boundary.around(open_jaxpr(inner), STORED, Reader.MEMORY))

        flow = Flow(jaxpr, jaxpr.eqns, jaxpr.outvars, Boundary.around(jaxpr, STORED, Reader.MEMORY))
        eqns = [
            with_inner_rewritten(eqn, whole)
            if eqn.primitive.name == "jit"
            else self._entered(as_site(eqn), flow)
            for eqn in jaxpr.eqns
        ]
        return None if _are_same(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

    def _plan(self, jaxpr: Jaxpr, boundary: Boundary) -> Jaxpr | None:
        is_fine = self.only_for_rounding and not has_promise_on_rounding(jaxpr)
        if is_fine or not inlining.holds_site(jaxpr):
            flow = Flow(jaxpr, jaxpr.eqns, jaxpr.outvars, boundary)
            eqns = [self._entered(eqn, flow) for eqn in jaxpr.eqns]
            return None if _are_same(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

        draft = _Draft(jaxpr, boundary)
        for rule in _ALWAYS:
            draft.apply(rule)
        for rule in _ON_TRIAL:
            draft.apply(rule, on_trial=True)
        while draft.undo_trials(self._may_gain):
            pass
        draft.apply(gradients.join_scatters)
        eqns, flow = draft.analysed()
        eqns = [self._entered(self._noted(eqn, flow), flow) for eqn in eqns]
        eqns = with_originals(eqns, draft.original)
        return jaxpr.replace(eqns=eqns, outvars=draft.results, debug_info=jaxpr.debug_info)

    def _entered(self, eqn: JaxprEqn, flow: Flow) -> JaxprEqn:
        return with_inner_rewritten(
            eqn, lambda inner: self.planned(inner, flow.inside(eqn, open_jaxpr(inner)))
        )

    def _may_gain(self, site: Site) -> bool:
        if self.judge is not None and (verdict := self.judge.verdict(site)):
            return verdict[1] != choice.XLA.kernel
        # Lowering may yet see that what our own caller passes is stored.
        producers = site.job.notes.producers
        assert producers is not None
        job = site.job.with_notes(producers=producers.map(lambda p: STORED if p == UNSEEN else p))
        return choice.may_gain(job, site.types, at_any_size=self.at_any_size)

    def _noted(self, eqn: JaxprEqn, flow: Flow) -> JaxprEqn:
        site = _with_surroundings(eqn, flow)
        if site is None:
            return eqn
        if self.judge is not None and site.is_open:
            site = site._replace(job=site.job.with_notes(tuned=self.judge.verdict(site)))
        return site.in_place_of(eqn)


def _are_same(new: list[JaxprEqn], old: list[JaxprEqn]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _with_surroundings(eqn: JaxprEqn, flow: Flow) -> Site | None:
    site = site_of(eqn)
    if site is None:
        return None
    inputs, result = site.inputs, eqn.outvars[0]
    job = site.job.with_notes(
        is_planned=True,
        producers=inputs.map(flow.producer),
        readers=flow.readers(result),
        is_constant=flow.is_constant(result),
        table_is_shared=inputs.table is not None and not flow.is_only_gathered(inputs.table),
    )
    return site._replace(job=job)


class _Draft:
    """One level of a program while it is rewritten. Equations stay until the end, needed or not,
    so that a rewrite can be undone by putting back the one equation that it replaced.
    """

    def __init__(self, jaxpr: Jaxpr, boundary: Boundary) -> None:
        self._jaxpr, self._boundary = jaxpr, boundary
        self.original, self.results = inlining.inlined(jaxpr)
        arguments = {*jaxpr.constvars, *jaxpr.invars}
        self._eqns = [as_site(eqn, arguments) for eqn in self.original]
        self._trials: dict[Var, list[_Trial]] = {}  # by the variable made, the latest last

    def apply(self, rule: Rule, on_trial: bool = False) -> None:
        graph, eqns = Graph(self._eqns, self.results), []
        needed = set(map(id, graph.eqns))
        for eqn in self._eqns:
            rewrite = rule(graph, eqn) if id(eqn) in needed else None
            eqns += [eqn] if rewrite is None else rewrite.eqns
            if rewrite is not None and on_trial:
                *_, site = (new.outvars[0] for new in rewrite.eqns if site_of(new))
                self._trials.setdefault(eqn.outvars[0], []).append(
                    _Trial(eqn, site, rewrite.spares)
                )
        self._eqns = eqns

    def analysed(self) -> tuple[list[JaxprEqn], Flow]:
        eqns = live(self._eqns, self.results)
        return eqns, Flow(self._jaxpr, eqns, self.results, self._boundary)

    def undo_trials(self, may_gain: Callable[[Site], bool]) -> bool:
        """Whether any was undone, which changes the surroundings of the others."""
        eqns, flow = self.analysed()
        makers = {var: eqn for eqn in eqns for var in eqn.outvars}
        originals = {}
        for var, trials in self._trials.items():
            if trials and var in makers:
                site = _with_surroundings(makers[trials[-1].site], flow)
                assert site is not None
                if not may_gain(site) or any(rows in makers for rows in trials[-1].spares):
                    originals[var] = trials.pop().original
        self._eqns = [
            originals.get(eqn.outvars[0], eqn) if eqn.outvars else eqn for eqn in self._eqns
        ]
        return bool(originals)
