"""A function and its arguments, compiled with whatever choices the search asks for."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgather import _compat
from jaxgather._backends.platforms import native_backend
from jaxgather._backends.xla import XLA
from jaxgather._compiler.accelerate import (
    Plan,
    is_concrete_mask,
    is_traceable_numpy,
    jitted_with_plan,
    planned_here,
    with_plan,
)
from jaxgather._compiler.chunks import budget, chunking
from jaxgather._compiler.loops.generate import Generated
from jaxgather._compiler.planner import Planner
from jaxgather._dispatch import log
from jaxgather._tools.tuning import results
from jaxgather._tools.tuning.search import Choices
from jaxgather._tracing.constructs import open_jaxpr
from jaxgather._tracing.leaves import Leaves
from jaxgather._tracing.sites import Site
from jaxgather._tracing.wording import typed

MOST_MEMORY_FRACTION = (
    0.8  # a program is tried only if it needs at most this fraction of the memory
)
# Besides the groups of sites, the search has one choice for the size of all chunks.
CHUNKS, NO_CHUNKS = "chunks", "none"
CHUNK_SIZES = {NO_CHUNKS: math.inf} | {f"{4**n} MiB": 4**n * 2**20 for n in range(7)}
# It has another for whether a CPU gets generated loops.
LOOPS, GENERATED, NO_LOOPS = "loops", "generated", "none"


def group_of(site: Site) -> str:
    """The name of the group of `site`.

    Sites that do the same work are switched together, such as those of a model's layers. The name
    leaves out the indices, so that a site keeps its group however they are rewritten.
    """
    job, types = site.job, site.types
    source = types["dense" if types.table is None else "table"]
    return f"{job.name} of {job.access.gathered_size} from {typed(source)} to {typed(job)}"


@dataclasses.dataclass(frozen=True)
class _Judge:
    platform: str
    kernels: Choices
    seen: dict[str, Site] = dataclasses.field(default_factory=dict)

    def verdict(self, site: Site) -> tuple[str, str] | None:
        if self.kernels is None:
            return self.platform, XLA.kernel
        group = group_of(site)
        self.seen.setdefault(group, site)
        return (self.platform, self.kernels[group]) if group in self.kernels else None


def plan_with(platform: str, choices: Choices, seen: dict[str, Site]) -> Plan:
    options = budget.Options(math.inf, generates=False)
    if choices is not None:
        options = budget.Options(
            CHUNK_SIZES.get(choices.get(CHUNKS, "")), choices.get(LOOPS) != NO_LOOPS
        )
    planner = Planner(
        options=options,
        judge=_Judge(platform, choices, seen),
        only_for_rounding=choices is None,
    )
    return functools.partial(planned_here, planner)


class _Program:
    def __init__(self, jitted: Any, args: Sequence[object], platform: str) -> None:
        traced = jitted.trace(*args)
        lowered = traced.lower()
        self.fingerprint = hashlib.sha256(lowered.as_text().encode()).hexdigest()
        self._tolerance = results.tolerance_of(open_jaxpr(traced.jaxpr))
        self._donates = any(info.donated for info in jax.tree.leaves(lowered.args_info))
        self._jitted, self._args, self._lowered, self._platform = jitted, args, lowered, platform

    @property
    def fits(self) -> bool:
        needs = self._lowered.compile().memory_analysis()
        total = needs.temp_size_in_bytes + needs.argument_size_in_bytes + needs.output_size_in_bytes
        room = MOST_MEMORY_FRACTION * budget.memory_of_device(self._platform)
        return not _compat.in_any_process(total - needs.alias_size_in_bytes > room)

    def prepared(self) -> Callable[[], object]:
        args = fresh(self._args, self._donates)
        return lambda: jax.block_until_ready(self._jitted(*args))

    def _results(self) -> list[jax.Array]:
        args = fresh(self._args, self._donates)
        returned = jax.tree.leaves(self._jitted(*args))
        written = [leaf[...] for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Ref)]
        return [x for x in (*returned, *written) if x.dtype != jax.dtypes.float0]

    def differs_from(self, default: "_Program") -> bool:
        """Whether any result differs, ignoring those that vary between two runs of `default`."""
        expected = default._results()

        def is_off(program: _Program) -> list[bool]:
            found = program._results()
            with jax.transfer_guard("allow"):
                close = results.are_close(found, expected, default._tolerance)
                return [_compat.in_any_process(not each) for each in close]

        ours = is_off(self)
        return any(ours) and any(a and not b for a, b in zip(ours, is_off(default), strict=True))


class Subject:
    def __init__(self, fn: Callable[..., object], args: Sequence[object], platform: str) -> None:
        self._fn, self._platform = fn, platform
        self._args = jax.tree.map(on_device, tuple(args))
        self._seen: dict[str, Site] = {}

    @property
    def fingerprint(self) -> str:
        """A hash of the function as the user wrote it, before any planning."""
        return self._build_with(lambda jaxpr: jaxpr).fingerprint

    def build(self, choices: Choices) -> _Program:
        return self._build_with(plan_with(self._platform, choices, self._seen))

    def _build_with(self, plan: Plan) -> _Program:
        if jitted := jitted_with_plan(self._fn, lambda _: plan):
            return _Program(jitted, self._args, self._platform)
        fn = with_plan(self._fn, lambda _: plan)

        def with_traced(is_traced: Callable[[object], bool]) -> _Program:
            call = Leaves(self._args, is_traced)
            return _Program(
                jax.jit(lambda *arrays: fn(*call.merge(arrays))), call.arrays, self._platform
            )

        try:
            return with_traced(_is_on_device)
        except (TypeError, IndexError):  # perhaps `x[mask]` needs the values of a mask
            return with_traced(lambda leaf: _is_on_device(leaf) and not is_concrete_mask(leaf))

    @functools.cached_property
    def _program_options(self) -> dict[str, list[str]]:
        """The choices for the whole program: whether to generate loops, and the chunk size.

        Only sizes that give some region several chunks are offered.
        """
        least = min(CHUNK_SIZES, key=CHUNK_SIZES.__getitem__)
        with log.recorded() as heard:
            for choices in ({CHUNKS: least, LOOPS: NO_LOOPS}, {}):
                self._build_with(plan_with(self._platform, choices, {}))
        regions = (x for x in heard if isinstance(x, chunking.Chunked))
        largest = max((region.bytes_before for region in regions), default=0)
        sizes = [name for name, size in CHUNK_SIZES.items() if 2 * size <= largest]
        has_loops = any(isinstance(x, Generated) and x.calls for x in heard)
        found = {LOOPS: [GENERATED, NO_LOOPS]} if has_loops else {}
        return found | ({CHUNKS: [*sizes[::-1], NO_CHUNKS]} if sizes else {})

    def options(self) -> dict[str, list[str]]:
        backend = native_backend(self._platform).for_these_devices()
        by_size = sorted(self._seen.items(), key=lambda pair: -pair[1].job.access.gathered_size)
        return self._program_options | {
            group: [XLA.kernel, *(c.kernel for c in backend.offer(site.job, site.types).candidates)]
            for group, site in by_size
        }


def _is_on_device(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref)


def fresh(args: Any, are_donated: bool) -> Any:
    """`args`, with a copy of whatever a run would consume or write to."""

    def copied(leaf: object) -> object:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        return jnp.copy(leaf) if are_donated and isinstance(leaf, jax.Array) else leaf

    return jax.block_until_ready(jax.tree.map(copied, args))


def on_device(leaf: object) -> object:
    """Moves a NumPy array to the device once, so that no timed run has to."""
    is_data = is_traceable_numpy(leaf) and getattr(leaf, "dtype", None) != jnp.bool_
    return jnp.asarray(leaf) if is_data else leaf
