"""`explain`: lowers a function and reports each choice, and what was left alone."""

import collections
import functools
import textwrap
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from jaxgather import _compat
from jaxgather._backends.plan import make_plan
from jaxgather._backends.platforms import as_platform
from jaxgather._compat import ops
from jaxgather._compiler import foreign, indices
from jaxgather._compiler.chunks import chunking
from jaxgather._compiler.devices.branches import is_pair, nested_eqns
from jaxgather._compiler.graph import Graph
from jaxgather._compiler.loops.generate import Generated
from jaxgather._compiler.loops.iterations import may_iterate
from jaxgather._compiler.loops.regions import why_no_steps
from jaxgather._compiler.obstacles import obstacle
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job
from jaxgather._core.reducers import SUM
from jaxgather._dispatch import log
from jaxgather._dispatch.choice import Choice
from jaxgather._dispatch.running import Chosen
from jaxgather._sparse.verdicts import verdict_of
from jaxgather._tools import report
from jaxgather._tracing import inlining, wording
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.inlining import placed_at
from jaxgather._tracing.leaves import Leaves, device_of
from jaxgather._tracing.sites import is_jax_indexing, site_of, why_unsupported
from jaxgather._tracing.wording import counted, typed

MOST_IN_FULL = 10  # distinct calls shown in detail; the rest are listed by kernel or reason

_WITH_COMBINERS = ops.named("reduce reduce_window select_and_scatter")
_HEADINGS = _INDICES, _SPARED, _NOT_FUSED, _NO_LOOPS, _NOT_ENTERED, _LEFT_ALONE, _GRADIENTS = (
    "{n} large sort{s} or prefix sum{s}",
    "{n} program{s} planned apart for a GPU or a TPU",
    "{n} not fused, with a row for each slot",
    "{n} lookup{s} with no generated loop",
    "{n} construct{s} not entered",
    "{n} of JAX's gathers and scatters left alone",
    "{n} gradient{s} of value_and_sparse_grad",
)


class Report(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


class _Call(NamedTuple):
    title: str
    verdict: str
    source: str
    details: tuple[str, ...] = ()
    bytes_moved: int = 0


def _describes_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def explain(
    fn: Callable[..., object], *args: object, platform: str | None = None, **kwargs: object
) -> str:
    """Says how each gather and scatter in `fn(*args, **kwargs)` would run under `jax.jit`.

    For a jaxgather call, the report gives the source line, the kernel or the reason for XLA, what
    was fused, the merged loops and the bytes moved. For work that runs in chunks, it gives each
    loop, what that computes again, and the memory saved. It names the lookups in generated loops.
    It then lists what stood in the way of each fusion, the constructs that were not entered, JAX's
    own gathers and scatters with the reason that each was left alone, and which gradients are
    sparse. Nothing is run. The arguments may hold `jax.ShapeDtypeStruct`s. `platform` is that of
    the arguments by default, and `"cuda"` needs no GPU.
    """
    platform = None if platform is None else as_platform(platform)
    traced = _traced_anew(fn, args, kwargs)
    with log.recorded() as heard:
        lowered = traced.lower(lowering_platforms=None if platform is None else (platform,))
    is_provisional = any(isinstance(x, Chosen) and x.choice.is_provisional for x in heard)
    is_settled = is_provisional and platform is None and _settle(lowered)
    calls = [
        _describe(*x)
        for x in heard
        if isinstance(x, Chosen) and not (is_settled and x.choice.is_provisional)
    ]

    counts = collections.Counter(calls)
    largest = set(sorted(counts, key=lambda call: -call.bytes_moved)[:MOST_IN_FULL])
    in_full = [call for call in counts if call in largest]
    platform = platform or device_of((args, kwargs)).platform
    parts = [f"{counted(len(calls), 'jaxgather call')} on {platform}"]
    for number, each in enumerate(in_full, 1):
        lines = [f"{number}. {each.title}", each.verdict, f"source: {each.source}", *each.details]
        lines[2] += f", {counts[each]} times" * (counts[each] > 1)
        parts.append("\n   ".join(lines))
    if smaller := [call for call in calls if call not in largest]:
        parts.append(_listed(counted(len(smaller), "smaller call"), smaller))
    groups = [x for x in heard if isinstance(x, Generated) and x.calls]
    parts += map(report.describe_generated, groups)
    parts += [report.describe(x) for x in heard if isinstance(x, chunking.Chunked)]
    findings: dict[str, list[_Call]] = {heading: [] for heading in _HEADINGS}
    for region in (x for x in heard if isinstance(x, Generated) and x.why_none):
        lookups = report.lookups_of(region)
        findings[_NO_LOOPS] += [_Call("", report.why_no_loops(region), line) for _, line in lookups]
    for made in (x for x in heard if isinstance(x, indices.Made)):
        way = f"XLA, as {made.why_xla}" if made.why_xla else "native"
        verdict = f"{made.eqn.primitive.name}: {way}"
        findings[_INDICES].append(_Call("", verdict, wording.source(made.eqn.source_info)))
    entered = {x.eqn.primitive for x in heard if isinstance(x, foreign.Entered)}
    for heading, finding in _findings(platform, entered, open_jaxpr(traced.jaxpr)):
        lookup = finding.verdict.partition(":")[0], finding.source
        if heading != _NOT_FUSED or not any(lookup in report.lookups_of(group) for group in groups):
            findings[heading].append(finding)
    parts += [
        _listed(heading.format(n=len(x), s="s" * (len(x) > 1)), x)
        for heading, x in findings.items()
        if x
    ]
    return Report("\n\n".join(parts))


def _settle(lowered: jax.stages.Lowered) -> bool:
    """Compiles if it can, which logs the final choices that are made under Auto axes."""
    try:
        lowered.compile()
    except RuntimeError:  # an abstract mesh has no devices to compile for
        return False
    return True


def _traced_anew(
    fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> jax.stages.Traced:
    """Traces a fresh copy of `fn`, since a cached lowering would report no choices."""

    def copy_of(body: Callable[..., object]) -> Callable[..., object]:
        return functools.wraps(body, updated=())(lambda *a, **k: body(*a, **k))

    # Inside another `jit`, a jitted function could not see that its arguments are stored.
    jitted: Any = _compat.jitted_like(fn, copy_of)
    if jitted is not None:
        return jitted.trace(*args, **kwargs)
    call = Leaves((args, kwargs), _describes_array)

    def flat(*arrays: jax.Array) -> object:
        positional, named = call.merge(arrays)
        return fn(*positional, **named)

    return jax.jit(flat).trace(*call.arrays)


def _describe(
    job: Job, inputs: Inputs[Typed], choice: Choice, line: source_info_util.SourceInfo
) -> _Call:
    read_from = inputs["dense" if inputs.table is None else "table"]
    at = ", ".join(map(typed, inputs.indices)) or "no index"
    title = f"{job.name} {typed(read_from)} at {at} -> {typed(job)}, mode {job.access.mode}"
    if job.access.reducer != SUM:
        title += f", {'arg' * job.access.gives_positions}{job.access.reducer}"
    kernel, workspace = choice.candidate.kernel, choice.candidate.workspace_bytes
    verdict = f"XLA:    {choice.why_xla}" if choice.why_xla else f"native: {kernel}"
    verdict += ", if the layout and the size of a shard allow" * choice.is_provisional
    details, read, written = [], 0, 0
    if job.notes.fused:
        details.append(f"fused:  {', '.join(job.notes.fused)}")
    if job.access.is_static and not job.access.is_empty:
        read, written = wording.bytes_moved(job, inputs)
        scratch = f", {wording.size(workspace)} of workspace" if workspace else ""
        details.append(f"loops:  {wording.loops(job, make_plan(job, inputs))}")
        details.append(
            f"bytes:  {wording.size(read)} read, {wording.size(written)} written{scratch}"
        )
    return _Call(title, verdict, wording.source(line), tuple(details), read + written)


def _findings(
    platform: str,
    entered: Container[Primitive],
    jaxpr: Jaxpr,
    call: JaxprEqn | None = None,
    within: str = "",
) -> Iterator[tuple[str, _Call]]:
    """Yields what was not fused or not entered, and the like, each with its heading.

    The primitives of other libraries that lowering has `entered` are left out. `within` names the
    outermost enclosing construct that `accelerate` does not enter.
    """
    eqns, results = inlining.inlined(jaxpr)
    graph = Graph(eqns, results)
    is_planned = any(site and site.job.notes.is_planned for site in map(site_of, eqns))
    for own in eqns:
        eqn, name = own if call is None else placed_at(call, jaxpr, own), own.primitive.name
        source = functools.partial(_Call, "", source=wording.source(eqn.source_info))
        programs, is_entered = _programs_in(eqn, platform), bool(_compat.programs_held(eqn))
        is_needed = is_planned and any(map(graph.maker, eqn.outvars))
        if is_needed and (text := obstacle(graph, eqn)):
            yield _NOT_FUSED, source(f"{wording.operation(eqn)}: {text}")
        if platform != "cpu" and is_pair(eqn) and _is_rewritten_for_cpu(eqn):
            reason = "what a CPU gains by could add traffic, memory or atomic additions here"
            yield _SPARED, source(f"some rewrites are left out: {reason}")
        if is_jax_indexing(eqn):
            closed = within and f"accelerate does not enter {within}"
            reason = why_unsupported(eqn) or closed or "it is outside accelerate"
            yield _LEFT_ALONE, source(f"{name}: {reason}")
        elif _compat.can_expand(eqn.primitive):
            reason = "it is outside accelerate, or JAX's own way of running it is kept"
            yield _NOT_ENTERED, source(f"{name}: {reason}")
        elif (programs and not is_entered) or _compat.is_sparse_operation(eqn.primitive):
            yield _NOT_ENTERED, source(f"{name}: it is not known to be safe, or to gain")
        elif not is_entered and eqn.primitive not in entered and (why := foreign.why_closed(eqn)):
            yield _NOT_ENTERED, source(f"{name}: {why}")
        if platform == "cpu" and may_iterate(eqn) and (stop := why_no_steps(eqn, None)):
            yield (
                _NO_LOOPS,
                source(f"XLA takes the steps, and a loop would end {report.at_obstacle(*stop)}"),
            )
        if found := verdict_of(eqn):
            yield _GRADIENTS, _Call("", found[0], found[1])
        for inner in programs:
            yield from _findings(
                platform, entered, inner, eqn, within or ("" if is_entered else name)
            )


def _is_rewritten_for_cpu(pair: JaxprEqn) -> bool:
    sites = map(site_of, nested_eqns(open_jaxpr(pair.params["branches"][0])))
    return any(site and site.job.notes.is_fused for site in sites)


def _programs_in(eqn: JaxprEqn, platform: str) -> list[Jaxpr]:
    """The programs that `eqn` holds, except scalar combiners and branches for other platforms."""
    held = jax.tree.leaves([*eqn.params.values()])
    programs = [open_jaxpr(x) for x in held if isinstance(x, Jaxpr | _compat.ClosedJaxpr)]
    if branches := eqn.params.get("branches_platforms"):  # the default comes last, as None
        pairs = zip(programs, branches, strict=True)
        return [program for program, own in pairs if own is None or platform in own][:1]
    return [] if is_jax_indexing(eqn) or eqn.primitive in _WITH_COMBINERS else programs


def _listed(heading: str, calls: Iterable[_Call]) -> str:
    """Lists the source lines of `calls`, grouped by kernel or reason."""
    sources: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for call in calls:
        sources[call.verdict][call.source] += 1
    lines = [heading]
    for verdict, counts in sources.items():
        places = ", ".join(place + f"(x{n})" * (n > 1) for place, n in counts.items())
        lines.append(f"   {verdict}")
        lines += textwrap.wrap(places, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
