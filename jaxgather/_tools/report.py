"""Chunks and generated loops as `explain` shows them."""

import collections
import textwrap
from collections.abc import Iterable, Iterator

from jax.extend.core import JaxprEqn

from jaxgather._compiler.chunks.chunking import Chunked
from jaxgather._compiler.chunks.sizing import SizedLoop
from jaxgather._compiler.cost import time_of
from jaxgather._compiler.loops.generate import Generated
from jaxgather._tracing import wording
from jaxgather._tracing.sites import type_of
from jaxgather._tracing.wording import counted, size, typed

MOST_NAMED = 6  # operations in one list


def describe(region: Chunked) -> str:
    heading = (
        f"{counted(len(region.loops), 'loop')} over chunks of an axis of "
        f"{region.loops[0].region.extent}: an estimated {size(region.bytes_after)} of values "
        f"in place of {size(region.bytes_before)}"
    )
    lines = (line for n, loop in enumerate(region.loops, 1) for line in _lines(n, loop))
    wrapped = (
        textwrap.fill(x, 100, initial_indent="   ", subsequent_indent=" " * 14) for x in lines
    )
    return "\n".join([heading, *wrapped])


def _lines(number: int, sized: SizedLoop) -> Iterator[str]:
    region, loop = sized.region, sized.loop
    length = sized.length * region.extent // region.count
    chunks = counted(sized.steps, "chunk")
    yield f"{number}. {chunks} of {length}, with {size(sized.chunk_bytes)} each"
    if sums := [eqn for eqn in loop.eqns if region.reduces(eqn)]:
        yield f"   sums:   {_named(sums)}"
    if stored := [var for var in loop.results if region.maker(var)]:
        yield f"   stores: {', '.join(typed(type_of(var)) for var in stored)}"
    if repeated := list(filter(time_of, loop.repeated)):
        yield f"   again:  {_named(repeated)}"


def _named(eqns: Iterable[JaxprEqn]) -> str:
    times: collections.Counter[str] = collections.Counter()
    for eqn in eqns:
        times[f"{wording.operation(eqn)} at {wording.source(eqn.source_info)}"] += int(time_of(eqn))
    more = f" and {len(times) - MOST_NAMED} more" * (len(times) > MOST_NAMED)
    return ", ".join(name for name, _ in times.most_common(MOST_NAMED)) + more


def lookups_of(region: Generated) -> list[tuple[str, str]]:
    """The name and the source line of each gather, scatter and search."""
    return [*{(wording.operation(x), wording.source(x.source_info)): None for x in region.lookups}]


def describe_generated(region: Generated) -> str:
    scratch = max(sum(call.compiled.scratch) for call in region.calls)
    lines = [f"{name} at {line}" for name, line in lookups_of(region)[:MOST_NAMED]]
    for call in region.calls:
        main = call.compiled.main
        loops = (f"{n}{f' by {main.width}' * (x is main.vector)}" for x, n in main.loops.items())
        lines.append(f"loops:  {' x '.join(loops) or 'none'}, in {counted(main.tasks, 'task')}")
        lines.append(f"stores: {', '.join(typed(type_of(var)) for var in call.results)}")
    lines += [f"ends:   {end}" for end in _ends(region)[:MOST_NAMED]]
    heading = f"generated loops, with {size(scratch)} of scratch" if scratch else "generated loops"
    return "\n   ".join([heading, *lines])


def why_no_loops(region: Generated) -> str:
    return ", and it would end ".join([region.why_none, *_ends(region)[:1]])


def _ends(region: Generated) -> list[str]:
    return list(dict.fromkeys(at_obstacle(*obstacle) for obstacle in region.obstacles))


def at_obstacle(eqn: JaxprEqn, reason: str) -> str:
    return f"at {wording.operation(eqn)}, {wording.source(eqn.source_info)}, as {reason}"
