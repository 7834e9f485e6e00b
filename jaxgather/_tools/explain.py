"""`explain`: compiles a function with and without jaxgather, and says what changes."""

import collections
import contextlib
import functools
import math
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax

from jaxgather import _compat
from jaxgather._backends.platforms import as_platform
from jaxgather._dispatch import log
from jaxgather._dispatch.choice import AS_PLAIN_JAX
from jaxgather._dispatch.running import Chosen
from jaxgather._tools import findings
from jaxgather._tools.findings import CALLS, CHUNKS, LISTS, LOOPS, Finding
from jaxgather._tools.tuning.subject import fresh, on_device
from jaxgather._tracing import wording
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.leaves import Leaves, device_of
from jaxgather._tracing.wording import counted

MOST_IN_VERDICT = 4  # changes
MOST_IN_FULL = {CALLS: 6, LOOPS: 4, CHUNKS: 2}  # the smaller ones are only listed
MOST_REASONS, MOST_SOURCES = 5, 6  # in a list, and for each reason
ERROR_WIDTH = 300
LEAST_ROUNDS, TIMING_SECONDS = 5, 2


def _describes_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


class _Program:
    """A fresh copy of `fn` under `jit`, since a cached lowering would report no choices."""

    def __init__(self, fn: Callable[..., object], arguments: Any, is_plain: bool) -> None:
        def copy_of(body: Callable[..., object]) -> Callable[..., object]:
            return functools.wraps(body, updated=())(lambda *a, **k: body(*a, **k))

        # Inside another `jit`, a jitted function could not see that its arguments are stored.
        self._jitted: Any = _compat.jitted_like(fn, copy_of)
        self.arguments, self._is_plain = arguments, is_plain
        if self._jitted is None:
            call = Leaves(arguments, _describes_array)

            def flat(*arrays: jax.Array) -> object:
                positional, named = call.merge(arrays)
                return fn(*positional, **named)

            self._jitted, self.arguments = jax.jit(flat), (call.arrays, {})

    def _context(self) -> contextlib.AbstractContextManager[object]:
        return AS_PLAIN_JAX(True) if self._is_plain else contextlib.nullcontext()

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        with self._context():
            return self._jitted.trace(*self.arguments[0], **self.arguments[1])

    def lowered(self, platform: str | None = None) -> jax.stages.Lowered:
        with self._context():
            return self.traced.lower(lowering_platforms=None if platform is None else (platform,))

    def seconds_of_each_run(self) -> Iterator[float]:
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.arguments)):
            raise TypeError("timed runs fn, so give explain real arrays in place of their shapes")
        arguments = jax.tree.map(on_device, self.arguments)
        while True:
            args, kwargs = fresh(arguments, bool(self.traced.donate_argnums))
            with self._context():
                start = time.perf_counter()
                jax.block_until_ready(self._jitted(*args, **kwargs))
                seconds = time.perf_counter() - start
            yield seconds


class Report(str):
    """Text that a prompt or a notebook shows as it is."""

    _programs: tuple[_Program, ...]

    def __new__(cls, text: str, *programs: _Program) -> Self:
        report = super().__new__(cls, text)
        report._programs = programs
        return report

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def timed(self) -> str:
        """Runs the function with and without jaxgather in turn, and gives the median times.

        It consumes no argument, even a donated one.
        """
        rounds = zip(*(program.seconds_of_each_run() for program in self._programs), strict=True)
        next(rounds)  # which compiles
        times: list[tuple[float, ...]] = []
        end = time.perf_counter() + TIMING_SECONDS
        while len(times) < LEAST_ROUNDS or time.perf_counter() < end:
            times.append(next(rounds))
        plain, ours = (1000 * statistics.median(each) for each in zip(*times, strict=True))
        where = f"on {device_of(self._programs[0].arguments).platform}"
        return (
            f"{where}, plain JAX {plain:.4g} ms, with jaxgather {ours:.4g} ms: {plain / ours:.2f}x"
        )


def explain(
    fn: Callable[..., object], *args: object, platform: str | None = None, **kwargs: object
) -> Report:
    """Says what jaxgather changes in `fn(*args, **kwargs)` under `jax.jit`, and what it leaves.

    The report opens with a verdict: the largest changes, the temporary memory with and without
    them, and the largest thing left undone, with its remedy. The details follow, the largest first.
    It compiles `fn` and runs nothing, so the arguments may hold `jax.ShapeDtypeStruct`s. `platform`
    is that of the arguments by default, and `"cuda"` needs no GPU.

    The report is a string. Its method `timed()` runs `fn` with and without jaxgather.
    """
    here = as_platform(device_of((args, kwargs)).platform)
    named = None if platform is None else as_platform(platform)
    platform = named or here
    plain, ours = (_Program(fn, (args, kwargs), is_plain) for is_plain in (True, False))
    jaxpr = open_jaxpr(ours.traced.jaxpr)
    with log.recorded() as heard:
        lowered = ours.lowered(named)
    memory = f"It cannot be compiled here for {platform}, so any sizes below are estimates."
    try:
        if platform == here:
            after = _temporary_memory(lowered)
            # Compiling has logged the final choices under Auto axes.
            heard = [x for x in heard if not (isinstance(x, Chosen) and x.choice.is_provisional)]
            sizes = (
                f"{_temporary_memory(plain.lowered(named))} in plain JAX, {after} with jaxgather"
            )
            memory = f"Temporary memory, as XLA compiled it: {sizes}."
    except (RuntimeError, ValueError) as error:  # as for an abstract mesh, or symbolic shapes
        memory += f" JAX says: {textwrap.shorten(str(error), ERROR_WIDTH)}"
    found = findings.Finder(jaxpr, heard, platform).all()

    lines = [*_changes(found, platform), memory]
    if (share := findings.share_of_products(jaxpr, platform)) > 1 / 2:
        lines.append(f"An estimated {share:.0%} of the work is products, which XLA runs as before.")
    if undone := next((x for x in found if x.remedy), None):
        reason = " ".join(
            undone.reason.removeprefix(f"{undone.name}:").removeprefix("XLA:").split()
        )
        lines.append(f"The largest thing left undone is {_placed(undone)}: {reason}.")
        lines.append(f"Remedy: {undone.remedy}")
    lines.append("To learn whether it pays, call .timed() on this report.")
    return Report("\n\n".join(["\n".join(lines), *_details(found, platform)]), plain, ours)


def _temporary_memory(lowered: jax.stages.Lowered) -> str:
    analysis = lowered.compile().memory_analysis()
    return "unknown" if analysis is None else wording.size(analysis.temp_size_in_bytes)


def _placed(finding: Finding) -> str:
    if finding.kind == findings.GRADIENTS:
        return f"{finding.name} of {finding.source}"
    elements, _, runs = finding.size
    sizes = [f"{elements:,} elements"] * (elements > 0)
    sizes += ["in a loop"] if runs == math.inf else [f"up to {runs:,} times"] * (runs > 1)
    line = f" at {finding.source}" * (finding.source != wording.UNKNOWN)
    return finding.name + line + f" ({', '.join(sizes)})" * bool(sizes)


def _changes(found: Sequence[Finding], platform: str) -> list[str]:
    alike = collections.defaultdict[object, list[Finding]](list)
    for each in (x for x in found if x.change):
        alike[each.name, each.source, each.change].append(each)
    if not alike:
        return [f"jaxgather changes nothing that matters in this program on {platform}."]
    groups = sorted(alike.values(), key=lambda group: -sum(x.size.weight for x in group))
    lines = [f"jaxgather makes {counted(len(groups), 'change')} to this program on {platform}"]
    lines[0] += f". The largest {MOST_IN_VERDICT}:" if len(groups) > MOST_IN_VERDICT else ":"
    for first, *others in groups[:MOST_IN_VERDICT]:
        more = f" So {'do' if others[1:] else 'does'} {len(others)} more there." * bool(others)
        lines.append(f" - {_placed(first)} {first.change}.{more}")
    return lines


def _details(found: Sequence[Finding], platform: str) -> Iterator[str]:
    yield f"{counted(sum(x.kind == CALLS for x in found), 'jaxgather call')} on {platform}"
    for kind, most in MOST_IN_FULL.items():
        counts = collections.Counter(x.details for x in found if x.kind == kind)
        in_full = list(counts)[:most]
        for number, text in enumerate(in_full, 1):
            repeats = f"\n   ({counts[text]} times)" * (counts[text] > 1)
            yield f"{number}. " * (kind == CALLS) + text + repeats
        if smaller := [x for x in found if x.kind == kind and x.details not in in_full]:
            noun, space, rest = kind.partition(" ")
            yield _listed(counted(len(smaller), f"smaller {noun}") + space + rest, smaller)
    for heading in dict.fromkeys(x.kind for x in found if x.kind in LISTS):
        own = [x for x in found if x.kind == heading]
        yield _listed(heading.format(n=len(own), s="s" * (len(own) > 1)), own)


def _listed(heading: str, found: Sequence[Finding]) -> str:
    """Lists source lines by their kernel or reason."""
    sources = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for each in found:
        sources[each.reason][each.source] += 1
    lines, is_whole = [heading], found[0].kind == findings.GRADIENTS
    for reason, counts in list(sources.items())[: None if is_whole else MOST_REASONS]:
        places = [place + f"(x{n})" * (n > 1) for place, n in counts.items()]
        if len(places) > MOST_SOURCES and not is_whole:
            places[MOST_SOURCES:] = [f"and {len(places) - MOST_SOURCES} more"]
        lines.append(f"   {reason}")
        wrapped = textwrap.wrap(", ".join(places), 94, break_on_hyphens=False)
        lines += [" " * 6 + line for line in wrapped]
    if len(sources) > MOST_REASONS and not is_whole:
        lines.append(f"   and {counted(len(sources) - MOST_REASONS, 'lesser reason')}")
    return "\n".join(lines)
