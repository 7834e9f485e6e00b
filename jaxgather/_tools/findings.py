"""What `explain` has to say: each change to a program and each thing left undone, with its size."""

import collections
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.source_info_util import SourceInfo

from jaxgather import _compat
from jaxgather._backends import platforms
from jaxgather._backends.plan import make_plan
from jaxgather._compat import ops
from jaxgather._compiler import cost, foreign, indices
from jaxgather._compiler.chunks.chunking import Chunked
from jaxgather._compiler.devices.branches import is_pair
from jaxgather._compiler.graph import Graph, is_plain_array
from jaxgather._compiler.loops.generate import Generated
from jaxgather._compiler.loops.iterations import may_iterate
from jaxgather._compiler.loops.lookups import FEWEST_ELEMENTS, any_site, is_large
from jaxgather._compiler.loops.regions import why_no_steps
from jaxgather._compiler.obstacles import obstacle
from jaxgather._compiler.rewrite.hoisting.tables import ONCE_FOR_EACH_ROW
from jaxgather._compiler.rewrite.rules.loops import STEPS
from jaxgather._compiler.rewrite.rules.padding import PADDING
from jaxgather._core.access import Access
from jaxgather._core.reducers import SUM
from jaxgather._dispatch.choice import BY_ESTIMATE
from jaxgather._dispatch.running import Chosen
from jaxgather._sparse.verdicts import verdict_of
from jaxgather._tools import report
from jaxgather._tracing import inlining, wording
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.constructs import nested_eqns, open_jaxpr
from jaxgather._tracing.sites import (
    described_as_site,
    is_jax_indexing,
    site_of,
    why_unsupported,
)
from jaxgather._tracing.wording import typed

CALLS, LOOPS, CHUNKS = "call", "region in generated loops", "region in chunks"
LISTS = SORTS, SPARED, NOT_FUSED, NO_LOOPS, NOT_ENTERED, LEFT_ALONE, GRADIENTS = (
    "{n} large sort{s} or prefix sum{s}",
    "{n} program{s} planned apart for a GPU or a TPU",
    "{n} not fused, so that XLA may store a row for each slot",
    "{n} lookup{s} with no generated loop",
    "{n} construct{s} not entered",
    "{n} of JAX's gathers and scatters left alone",
    "{n} gradient{s} of value_and_sparse_grad",
)
# Findings are ranked by their elements. Finding a row, or sorting a key, counts as this many more.
SLOT_WEIGHT, SORT_WEIGHT = 8, 64

_WITH_COMBINERS = ops.named("reduce reduce_window select_and_scatter")
_WRAP = "put jaxgather.accelerate around the function."
_WRAP_INSIDE = "if it holds a function of yours, put jaxgather.accelerate on that."
_TUNE = "jaxgather.autotune times the other ways, in case the estimate is wrong."
_BATCH = "it is too small to gain, so do more at once, as with vmap."
_AVOID = "avoid what the reason names, if the program allows."
_MOVE = "apply that operation to the table or to the sums, and not to each slot, if you can."


class Size(NamedTuple):
    elements: int = 0
    weight: float = 0  # of all its runs, for ranking
    runs: float = 1  # infinite inside a `while_loop`


class Finding(NamedTuple):
    kind: str
    name: str  # of the operation
    source: str
    size: Size
    reason: str  # the kernel, or why there is none. Findings are listed by it.
    change: str = ""  # what is different from plain JAX, if anything is
    remedy: str = ""  # if it is left undone
    details: str = ""


def _programs_in(eqn: JaxprEqn, platform: str) -> list[Jaxpr]:
    """The programs that `eqn` holds, except scalar combiners and branches for other platforms."""
    held = jax.tree.leaves([*eqn.params.values()])
    programs = [open_jaxpr(x) for x in held if isinstance(x, Jaxpr | _compat.ClosedJaxpr)]
    if branches := eqn.params.get("branches_platforms"):  # the default comes last, as None
        pairs = zip(programs, branches, strict=True)
        return [program for program, own in pairs if own is None or platform in own][:1]
    return [] if is_jax_indexing(eqn) or eqn.primitive in _WITH_COMBINERS else programs


def _with_runs(
    jaxpr: Jaxpr, platform: str, runs: float = 1, callers: tuple[JaxprEqn, ...] = ()
) -> Iterator[tuple[JaxprEqn, float, tuple[JaxprEqn, ...]]]:
    """Each loop and plain equation, with its runs and its callers. A guess of runs is a float."""
    for eqn in jaxpr.eqns:
        length = eqn.params["length"] if eqn.primitive is ops.scan else 1
        is_known = eqn.primitive is not ops.while_ and isinstance(length, int)
        programs = _programs_in(eqn, platform)
        for inner in programs:
            steps = length if is_known else float(cost.ASSUMED_STEPS)
            yield from _with_runs(inner, platform, runs * steps, (eqn, *callers))
        if not programs or eqn.primitive in (ops.scan, ops.while_):
            yield eqn, runs, callers


def share_of_products(jaxpr: Jaxpr, platform: str) -> float:
    """An estimate of the share of the time that goes to matrix products and convolutions."""
    times = collections.Counter[bool]()
    for eqn, runs, _ in _with_runs(jaxpr, platform):
        if eqn.outvars and all(map(is_plain_array, types_in([eqn]))) and not cost.steps_of(eqn):
            is_product = eqn.primitive in (ops.dot_general, ops.conv_general_dilated)
            lookups = _size_of(eqn).weight if _access_of(eqn) or indices.makes_indices(eqn) else 0
            times[is_product] += int(runs * max(cost.time_of(eqn), lookups))
    return times[True] / max(times.total(), 1)


def _access_of(eqn: JaxprEqn) -> Access | None:
    site = described_as_site(eqn) if is_jax_indexing(eqn) else site_of(eqn)
    return site and site.job.access


def _size_of_access(access: Access) -> Size:
    if not access.is_static:
        return Size()
    slots = math.prod(access.batch_shape)
    return Size(access.gathered_size, access.gathered_size + SLOT_WEIGHT * slots)


def _size_of(eqn: JaxprEqn) -> Size:
    if access := _access_of(eqn):
        return _size_of_access(access)
    elements = max((x.size for x in types_in([eqn]) if is_plain_array(x)), default=0)
    steps = cost.steps_of(eqn)
    each = SORT_WEIGHT if eqn.primitive is ops.sort else steps.length if steps else 1
    return Size(elements, each * elements)


class Finder:
    """Reads the traced program, and the log of its lowering."""

    def __init__(self, jaxpr: Jaxpr, heard: Sequence[object], platform: str) -> None:
        self._jaxpr, self._heard, self._platform = jaxpr, heard, platform
        # Lowering does not know its loops, so an operation is matched to them by its traceback.
        self._runs = collections.defaultdict[tuple[int, bool], dict[int, float]](dict)
        self._callers: dict[int, tuple[JaxprEqn, ...]] = {}
        self._sorts = {
            id(x.eqn.source_info.traceback) for x in heard if isinstance(x, indices.Made)
        }
        self._is_accelerated = False
        for eqn, runs, callers in _with_runs(jaxpr, platform):
            key, site = id(eqn.source_info.traceback), site_of(eqn)
            alike = self._runs[key, _access_of(eqn) is not None]
            alike[id(eqn)], self._callers[key] = alike.get(id(eqn), 0) + runs, callers
            is_wrapped = any(x.primitive is inlining.CHUNKABLE for x in callers)
            self._is_accelerated |= is_wrapped or bool(site and site.job.notes.is_planned)

    def _over_runs(self, size: Size, source: SourceInfo) -> Size:
        key = id(source.traceback)
        runs = [*(self._runs[key, True] or self._runs[key, False]).values()] or [1]
        most = max(runs) if isinstance(sum(runs), int) else math.inf
        return Size(size.elements, size.weight * sum(runs) / len(runs), most)

    def _line(self, source: SourceInfo) -> str:
        """What one of our own functions has traced may have no line but that of its caller."""
        callers = (eqn.source_info for eqn in self._callers.get(id(source.traceback), ()))
        lines = map(wording.source, (source, *callers))
        return next((x for x in lines if x != wording.UNKNOWN), wording.UNKNOWN)

    def _about(self, kind: str, eqns: Iterable[JaxprEqn], reason: str, **more: str) -> Finding:
        """A finding about some equations, named after the largest."""
        sizes = [(self._over_runs(_size_of(eqn), eqn.source_info), eqn) for eqn in eqns]
        size, eqn = max(sizes, key=lambda pair: pair[0].weight)
        size = size._replace(weight=sum(own.weight for own, _ in sizes))
        source = self._line(eqn.source_info)
        return Finding(kind, wording.operation(eqn), source, size, reason, **more)

    def all(self) -> list[Finding]:
        """The largest first. Of equal ones, that with the more telling reason comes first."""
        regions = [x for x in self._heard if isinstance(x, Generated)]
        in_loops = {pair for x in regions if x.calls for pair in report.lookups_of(x)}
        entered = {x.eqn.primitive for x in self._heard if isinstance(x, foreign.Entered)}
        found = [x for entry in self._heard for x in self._decided(entry)]
        found += [
            x
            for x in self._left(entered, self._jaxpr)
            if x.kind not in (NOT_FUSED, LEFT_ALONE) or (x.name, x.source) not in in_loops
        ]
        chunks = (x.loops[0].region.eqns for x in self._heard if isinstance(x, Chunked))
        in_chunks = {
            wording.source(x.source_info) for eqns in chunks for x in eqns if _access_of(x)
        }
        changed = {(x.name, x.source, x.size.elements) for x in found if x.change}

        def with_remedy(each: Finding) -> Finding:
            if each.source in in_chunks or (each.name, each.source, each.size.elements) in changed:
                return each._replace(remedy="")
            is_small = each.remedy in (_TUNE, _MOVE) and 0 < each.size.elements < FEWEST_ELEMENTS
            return each._replace(remedy=_BATCH) if is_small else each

        return sorted(
            map(with_remedy, found),
            key=lambda x: (-x.size.weight, x.kind != NO_LOOPS, x.kind == CALLS),
        )

    def _decided(self, entry: object) -> Iterator[Finding]:
        match entry:
            case Chosen():
                yield self._call(entry)
            case Generated(lookups) if all(
                id(x.source_info.traceback) in self._sorts for x in lookups
            ):
                pass  # they are a part of our sort
            case Generated(lookups, calls) if calls:
                text, change = report.describe_generated(entry), "runs in generated loops"
                yield self._about(LOOPS, lookups, "generated loops", change=change, details=text)
            case Generated(lookups):
                remedy = (
                    _MOVE if entry.obstacles else _TUNE * entry.why_none.startswith(BY_ESTIMATE)
                )
                lines = collections.defaultdict[str, list[JaxprEqn]](list)
                for eqn in lookups:
                    lines[wording.source(eqn.source_info)].append(eqn)
                for eqns in lines.values():
                    are_ours = all((x := site_of(eqn)) and x.job.notes.is_fused for eqn in eqns)
                    why = report.why_no_loops(entry)
                    yield self._about(NO_LOOPS, eqns, why, remedy="" if are_ours else remedy)
            case Chunked(loops):
                eqns = loops[0].region.eqns
                lookups = [eqn for eqn in eqns if _access_of(eqn)] or eqns
                text, change = report.describe(entry), "runs in chunks, with the work around it"
                yield self._about(CHUNKS, lookups, "chunks", change=change, details=text)
            case indices.Made(eqn, ""):
                yield self._about(SORTS, [eqn], f"{eqn.primitive}: native", change="runs natively")
            case indices.Made(eqn, why):
                yield self._about(SORTS, [eqn], f"{eqn.primitive}: XLA, as {why}", remedy=_AVOID)

    def _call(self, call: Chosen) -> Finding:
        job, inputs, choice, source = call
        access, why, fused = job.access, choice.why_xla, ", ".join(job.notes.fused)
        read_from = inputs["dense" if inputs.table is None else "table"]
        at = ", ".join(map(typed, inputs.indices)) or "no index"
        title = f"{job.name} {typed(read_from)} at {at} -> {typed(job)}, mode {access.mode}"
        title += f", {'arg' * access.gives_positions}{access.reducer}" * (access.reducer != SUM)
        kernel, workspace = choice.candidate.kernel, choice.candidate.workspace_bytes
        reason = f"XLA:    {why}" if why else f"native: {kernel}"
        reason += ", if the layout and the size of a shard allow" * choice.is_provisional
        lines = [title, reason, f"source: {self._line(source)}"]
        lines += [f"fused:  {fused}"] if fused else []
        if not why and access.is_static and not access.is_empty:
            read, written = map(wording.size, wording.bytes_moved(job, inputs))
            scratch = f", {wording.size(workspace)} of workspace" if workspace else ""
            lines.append(f"loops:  {wording.loops(job, make_plan(job, inputs))}")
            lines.append(f"bytes:  at most {read} read, {written} written{scratch}")
        changes = [f'runs on the kernel "{kernel}"'] * (not why)
        changes += [f"comes after {x}" for x in job.notes.fused if x.endswith(ONCE_FOR_EACH_ROW)]
        if job.notes.is_fused and access.summed and fused:
            changes.append(f"is fused with {job.notes.fused[-1]}")
        changes += ["reads its table with no padded copy"] * (PADDING in job.notes.fused)
        changes += ["adds up the steps of a scan, and rounds once"] * (STEPS in job.notes.fused)
        change = ", and ".join(changes)
        is_undone = not (change or job.notes.is_fused) and self._platform in platforms.NATIVE
        remedy = (_TUNE if why.startswith(BY_ESTIMATE) else _AVOID) * is_undone
        size, text = self._over_runs(_size_of_access(access), source), "\n   ".join(lines)
        return Finding(CALLS, job.name, self._line(source), size, reason, change, remedy, text)

    def _left(
        self,
        entered: Container[Primitive],
        jaxpr: Jaxpr,
        call: JaxprEqn | None = None,
        within: str = "",
    ) -> Iterator[Finding]:
        """What was not fused or not entered, and the like.

        The primitives of other libraries that lowering has `entered` are left out. `within` names
        the outermost enclosing construct that `accelerate` does not enter.
        """
        eqns, results = inlining.inlined(jaxpr)
        graph, platform = Graph(eqns, results), self._platform
        is_planned = any(site and site.job.notes.is_planned for site in map(site_of, eqns))
        for own in eqns:
            eqn = own if call is None else inlining.placed_at(call, jaxpr, own)
            programs, is_entered = _programs_in(eqn, platform), bool(_compat.programs_held(eqn))
            is_open = is_entered or eqn.primitive in entered
            if not (eqn.effects or any(map(graph.maker, eqn.outvars)) or verdict_of(eqn)):
                continue  # nothing reads it
            left = [*self._not_done(eqn, within, is_open)]
            if is_planned and (why := obstacle(graph, eqn)):
                left.append((NOT_FUSED, why, _MOVE if " at " in why else ""))
            for kind, why, remedy in left:
                name = "" if kind in (SPARED, NO_LOOPS) else f"{wording.operation(eqn)}: "
                yield self._about(kind, [eqn], name + why, remedy=remedy)
            if found := verdict_of(eqn):
                change = "is sparse" if found[0] == "sparse" else ""
                yield Finding(GRADIENTS, "the gradient", found[1], _size_of(eqn), found[0], change)
            closed = within or ("" if is_entered else eqn.primitive.name)
            for inner in programs:
                yield from self._left(entered, inner, eqn, closed)

    def _not_done(
        self, eqn: JaxprEqn, within: str, is_entered: bool
    ) -> Iterator[tuple[str, str, str]]:
        """The kind of each finding about `eqn` itself, its reason and its remedy."""
        platform, outside = self._platform, "it is outside accelerate"
        may_get_more = platform == "cpu" and not self._is_accelerated
        if platform != "cpu" and is_pair(eqn):
            sites = map(site_of, nested_eqns(open_jaxpr(eqn.params["branches"][0])))
            if any(site and site.job.notes.is_fused for site in sites):
                harm = "what a CPU gains by could add traffic, memory or atomic additions here"
                yield SPARED, f"some rewrites are left out: {harm}", ""
        if is_jax_indexing(eqn) and within:
            yield LEFT_ALONE, f"accelerate does not enter {within}", _WRAP_INSIDE
        elif is_jax_indexing(eqn) and (why := why_unsupported(eqn)):
            may_loop = may_get_more and (site := any_site(eqn)) and is_large(site, 1)
            yield LEFT_ALONE, why, _WRAP if may_loop else ""
        elif is_jax_indexing(eqn):
            yield LEFT_ALONE, outside, _WRAP
        elif may_get_more and indices.makes_indices(eqn):
            yield SORTS, f"XLA, as {outside}", _WRAP
        elif _compat.can_expand(eqn.primitive):
            remedy = "" if self._is_accelerated else _WRAP
            yield NOT_ENTERED, f"{outside}, or JAX's own way of running it is kept", remedy
        elif (_programs_in(eqn, platform) and not is_entered) or _compat.is_sparse_operation(
            eqn.primitive
        ):
            yield NOT_ENTERED, "it is not known to be safe, or to gain", ""
        elif not is_entered and (why := foreign.why_closed(eqn)):
            yield NOT_ENTERED, why, _WRAP if may_get_more and foreign.body_of(eqn) else _AVOID
        if platform == "cpu" and may_iterate(eqn) and (stop := why_no_steps(eqn, None)):
            why = f"XLA takes the steps, and a loop would end {report.at_obstacle(*stop)}"
            yield NO_LOOPS, why, _AVOID
