"""A region's loops as `explain` shows them."""

import collections
import textwrap
from collections.abc import Iterable, Iterator

from jax.extend.core import JaxprEqn

from jaxgather._compiler.chunks.chunking import Chunked
from jaxgather._compiler.chunks.measures import time_of
from jaxgather._compiler.chunks.sizing import SizedLoop
from jaxgather._tracing import wording
from jaxgather._tracing.sites import type_of
from jaxgather._tracing.wording import counted, size, typed

MOST_NAMED = 6  # operations; the costliest come first


def describe(region: Chunked) -> str:
    heading = (
        f"{counted(len(region.loops), 'loop')} over chunks of an axis of "
        f"{region.loops[0].region.extent}: about {size(region.bytes_after)} of values "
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
