"""Plans a program: rewrites it where a kernel would gain, and notes each site's surroundings.

Lowering makes the final choice. It applies its platform's cost rule to the notes, and where XLA
wins it emits XLA's own operation again. `devices/` decides which rewrites a GPU or a TPU gets.
"""

import dataclasses
import enum
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

from jax.extend.core import Jaxpr, JaxprEqn

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ops
from jaxgather._compiler.borders import with_borders, without_borders
from jaxgather._compiler.checks import with_originals
from jaxgather._compiler.chunks import deferral
from jaxgather._compiler.chunks.budget import Options
from jaxgather._compiler.flow import Boundary, Flow
from jaxgather._compiler.graph import Graph, applied
from jaxgather._compiler.obstacles import with_refusals
from jaxgather._compiler.rewrite.draft import Draft, Rule
from jaxgather._compiler.rewrite.form import indices, matches, select, simplify
from jaxgather._compiler.rewrite.hoisting import distinct, moves, tables
from jaxgather._compiler.rewrite.rules import casts, gradients, libraries, loops, masks, padding
from jaxgather._core.dtypes import x64_if_needed
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED, UNSEEN, Reader
from jaxgather._core.reducers import SUM
from jaxgather._dispatch import choice
from jaxgather._tracing import inlining
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.constructs import AnyJaxpr, open_jaxpr, with_inner_rewritten
from jaxgather._tracing.memo import planning
from jaxgather._tracing.sites import (
    Atom,
    Site,
    as_site,
    is_jax_indexing,
    needs_accurate_sums,
    site_of,
)

# These rules run in one pass each, since they must know a value's readers. They are never undone,
# since they cost nothing if XLA ends up running the sites.
_BEFORE = (
    libraries.open_indices,
    loops.round_after_scan,
    masks.product_as_selection,
    gradients.drop_zeros,
    padding.gather_before_pad,
    casts.gather_before_cast,
    casts.scatter_after_cast,
    gradients.scatter_into_sum,
)
_AFTER = (gradients.join_scatters, gradients.drop_unread_columns)

# These run to a fixed point, and may be undone. Where two fit, the earlier one gains more.
RULES: tuple[Rule, ...] = (
    gradients.drop_zeros,
    indices.unstack_indices,
    simplify.subtract_by_adding,
    tables.hoist,
    moves.scatter_by_bin,
    moves.contract_by_bin,
    simplify.split_blocks,
    simplify.split_scores,
    matches.share_as_factor,
    simplify.regroup,
    select.select,
)


# See `chunks/deferral.py`.
_CHANGED_LATE = ops.named("sort cumsum dynamic_slice dynamic_update_slice")


class Caution(enum.Enum):
    """What a plan leaves out. All but the first are for devices."""

    NONE = enum.auto()
    NO_EXTREMES = enum.auto()  # fused maxima and minima, which those below leave out too
    NO_CROWDED_HOISTS = enum.auto()
    NO_HOISTS = enum.auto()
    NO_RULES = enum.auto()


def suits_devices(job: Job) -> bool:
    """Whether a device may get this fused job. XLA takes more passes over a fused max or min."""
    return job.access.reducer == SUM and job.access.match is None


class Judge(Protocol):
    """Decides in place of the cost rule. `autotune` has one."""

    @property
    def platform(self) -> str: ...

    def verdict(self, site: Site) -> tuple[str, str] | None:
        """A platform and the kernel to run there, or None to leave it to the cost rule."""


class PlanCache:
    """Plans each jaxpr once for each boundary, since JAX caches compilations by its identity."""

    def __init__(self) -> None:
        # A result lives as long as its original. None means that nothing changed: an entry that
        # held its own key would never be freed.
        self._done: weakref.WeakKeyDictionary[
            object, dict[Boundary | None, Jaxpr | ClosedJaxpr | None]
        ] = weakref.WeakKeyDictionary()

    def planned(
        self, jaxpr: AnyJaxpr, boundary: Boundary | None, plan: Callable[[Jaxpr], Jaxpr | None]
    ) -> AnyJaxpr:
        """`plan` returns None or its argument if it changes nothing."""
        done = self._done.setdefault(jaxpr, {})
        if boundary not in done:
            new = plan(body := open_jaxpr(jaxpr))
            if new is None or new is body:
                done[boundary] = None
            else:
                done[boundary] = new if body is jaxpr else jaxpr.replace(jaxpr=new)
        return cast(AnyJaxpr, done[boundary] or jaxpr)


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    at_any_size: bool = False  # a `vmap` around the program will make every site larger
    copies: int = 1  # by this factor
    options: Options = Options()  # noqa: RUF009 (immutable)
    judge: Judge | None = None
    only_for_rounding: bool = False  # skip each level where JAX already rounds as we promise
    caution: Caution = Caution.NONE
    # Plans an inner program as a whole of its own, since its surroundings say nothing about it.
    plan_apart: Callable[[Any, Boundary], Any] = lambda jaxpr, _: jaxpr

    _cache: PlanCache = dataclasses.field(default_factory=PlanCache, init=False)

    def planned(self, jaxpr: AnyJaxpr, boundary: Boundary | None) -> AnyJaxpr:
        """The rewritten `jaxpr`. With no `boundary`, its equations will run eagerly, one by one."""
        if boundary is None:
            return self._cache.planned(jaxpr, None, self._plan_each)
        return self._cache.planned(jaxpr, boundary, lambda body: self._plan(body, boundary))

    @planning()
    def _plan_each(self, jaxpr: Jaxpr) -> Jaxpr | None:
        def whole(inner: AnyJaxpr) -> AnyJaxpr:
            boundary = Boundary.around(open_jaxpr(inner), STORED, Reader.MEMORY)
            return self.plan_apart(inner, boundary)

        flow = Flow(jaxpr, jaxpr.eqns, jaxpr.outvars, Boundary.around(jaxpr, STORED, Reader.MEMORY))
        eqns = [
            with_inner_rewritten(eqn, whole)
            if eqn.primitive is ops.jit
            else self._entered(as_site(eqn), flow, is_apart=True)
            for eqn in jaxpr.eqns
        ]
        return None if _are_same(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

    @planning()
    def _plan(self, jaxpr: Jaxpr, boundary: Boundary) -> Jaxpr | None:
        has_narrow_loop = any(map(loops.indexes_narrow_table, jaxpr.eqns))
        is_skipped = self.only_for_rounding and not (has_narrow_loop or needs_accurate_sums(jaxpr))
        has_site = has_narrow_loop or inlining.holds_site(jaxpr)
        if not (has_site or any(map(_may_change, jaxpr.eqns))):
            return None
        if is_skipped or not has_site:
            flow = Flow(jaxpr, jaxpr.eqns, jaxpr.outvars, boundary)
            eqns = [self._entered(eqn, flow) for eqn in jaxpr.eqns]
            eqns = self._deferred(jaxpr, eqns, jaxpr.outvars)
            return None if _are_same(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

        original, results = inlining.inlined(jaxpr)
        arguments = {*jaxpr.constvars, *jaxpr.invars}
        # Sums that we promise to round once need these passes, even with no other rule.
        is_bare = self.caution is Caution.NO_RULES and not (
            has_narrow_loop or needs_accurate_sums(jaxpr)
        )
        before, after = ((), ()) if is_bare else (_BEFORE, _AFTER)
        with x64_if_needed(types_in(original)):
            eqns = with_borders([as_site(eqn, arguments) for eqn in original])
            draft = self._drafted(jaxpr, applied(before, eqns, results), results, boundary)
            eqns = without_borders(applied(after, draft.program(), results))
        eqns = with_refusals(eqns, results, draft.refusals)
        flow = Flow(jaxpr, eqns, results, boundary)
        eqns = with_originals([self._entered(self._noted(e, flow), flow) for e in eqns], original)
        eqns = self._deferred(jaxpr, eqns, results)
        return jaxpr.replace(eqns=eqns, outvars=results, debug_info=jaxpr.debug_info)

    def _deferred(
        self, jaxpr: Jaxpr, eqns: list[JaxprEqn], results: Sequence[Atom]
    ) -> list[JaxprEqn]:
        options = deferral.with_least_chunks(self.options, jaxpr.eqns)
        if any(map(loops.indexes_narrow_table, eqns)):
            eqns = applied([loops.widen_tangents], eqns, results)
        return deferral.deferred(eqns, results, options, self.copies, self.caution is Caution.NONE)

    def _drafted(
        self, jaxpr: Jaxpr, eqns: list[JaxprEqn], results: list[Atom], boundary: Boundary
    ) -> Draft:
        """Applies `RULES` and undoes what gains nothing. `eqns` and `results` replace `jaxpr`'s."""
        caution = self.caution
        expand = functools.partial(libraries.expand, caution is not Caution.NONE)
        crowded_rows = {Caution.NONE: math.inf, Caution.NO_EXTREMES: distinct.MOST_COMPARED_ROWS}
        draft = tables.Tables(
            Graph(eqns, results),
            results,
            (expand,) if caution is Caution.NO_RULES else (expand, *RULES),
            hoists=caution is not Caution.NO_HOISTS,
            most_crowded_rows=crowded_rows.get(caution, 0),
            bounds_memory=self.options.bounds_memory,
        )
        while draft.undo_trials(None) or draft.undo_trials(
            functools.partial(self._why_no_gain, Flow(jaxpr, draft.program(), results, boundary))
        ):
            pass
        return draft

    def _entered(self, eqn: JaxprEqn, flow: Flow, is_apart: bool = False) -> JaxprEqn:
        def planned(inner: AnyJaxpr) -> AnyJaxpr:
            boundary = flow.inside(eqn, body := open_jaxpr(inner))
            if boundary is None or is_apart:
                return self.plan_apart(inner, boundary or Boundary.unknown(body))
            return self.planned(inner, boundary)

        return with_inner_rewritten(eqn, planned)

    def _why_no_gain(self, flow: Flow, eqn: JaxprEqn, needs_kernel: bool) -> str | None:
        if not flow.knows(eqn.outvars[0]) or (site := _with_surroundings(eqn, flow)) is None:
            return None
        if site.job.only_copies and site.job.notes.readers == Reader.PART:
            return "only a part of it is read"
        if self.caution is not Caution.NONE and needs_kernel and not suits_devices(site.job):
            return "only a CPU gains by fusing it"
        return "no kernel would gain" if needs_kernel and not self._may_gain(site) else None

    def _may_gain(self, site: Site) -> bool:
        if self.judge is not None and (verdict := self.judge.verdict(site)):
            return verdict[1] != choice.XLA.kernel
        # Assume that inputs from an enclosing function are stored, as lowering may yet find.
        producers = site.job.notes.producers
        assert producers is not None
        job = site.job.with_notes(producers=producers.map(lambda p: STORED if p == UNSEEN else p))
        return choice.may_gain(job, site.types, at_any_size=self.at_any_size)

    def _noted(self, eqn: JaxprEqn, flow: Flow) -> JaxprEqn:
        site = _with_surroundings(eqn, flow)
        if site is None:
            return eqn
        if self.options.bounds_memory:
            site = site._replace(job=site.job.with_notes(bounds_memory=True))
        if self.judge is not None and site.can_rewrite:
            site = site._replace(job=site.job.with_notes(tuned=self.judge.verdict(site)))
        return site.in_place_of(eqn)


def _may_change(eqn: JaxprEqn) -> bool:
    is_late = _compat.is_foreign(eqn.primitive) or eqn.primitive in _CHANGED_LATE
    return is_late or is_jax_indexing(eqn) or bool(_compat.programs_held(eqn))


def _are_same(new: list[JaxprEqn], old: list[JaxprEqn]) -> bool:
    return list(map(id, new)) == list(map(id, old))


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
