"""Divides a region into loops, and decides what each reads from memory and what it repeats."""

import collections
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._program.chunks.measures import bytes_of, is_free, time_of
from jaxgather._program.chunks.stages import Stages
from jaxgather._program.chunks.ties import ties_in

# A value up to this share of the region's widest is stored for later loops, if to make it again
# would take so many times as long.
NARROW_SHARE, NARROW_GAIN = 1 / 8, 8
# All the loops together may repeat this many times the region's work. Beyond that, wide values
# are stored, or layers that pass on a state for each edge would take quadratic time.
MOST_REPEATED = 2.5
# Each loop may then repeat this many times its own new work, or a typical loop's.
MOST_REPEATED_BY_ONE = 1.75
MOST_TRIED = 16  # wide values, for each that is stored


class Loop(NamedTuple):
    eqns: list[JaxprEqn]
    results: list[Var]  # its reductions, and the entries that it stores
    repeated: list[JaxprEqn]  # those of `eqns` that an earlier loop ran too


class _Origin(NamedTuple):
    """Of a value that an earlier loop could store."""

    stage: int
    time: float  # the most repeated work on one path to it


def scheduled(stages: Stages, *, stores_wide: bool) -> list[JaxprEqn | Loop] | None:
    """The loops, with what may run whole between them. None if they would repeat too much."""
    schedule, steps, seen = _Schedule(stages), list[JaxprEqn | Loop](), set[int]()
    if not schedule.choose_stored(stores_wide):
        return None
    whole = collections.defaultdict(list)
    for eqn in filter(stages.may_run_whole, stages.region.graph.eqns):
        whole[stages.of(eqn)].append(eqn)
    for stage in range(stages.count):
        steps += whole[stage]
        if eqns := schedule.needed(stage):
            steps.append(Loop(eqns, schedule.results[stage], [x for x in eqns if id(x) in seen]))
            seen.update(map(id, eqns))
    return steps


class _Schedule:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._region = stages, (region := stages.region)
        self.results: list[list[Var]] = [[] for _ in range(stages.count)]
        self._stored: dict[Var, int] = {}  # the first stage that reads it from memory
        for eqn in region.eqns:
            if region.reduces(eqn) and not stages.may_run_whole(eqn):
                self.results[stages.of(eqn)] += eqn.outvars
            for var in eqn.outvars:
                if var in region.kept and not stages.is_free(eqn):
                    self._store(var, stages.of(eqn))
        # Equations are known by their `id`.
        self._times = {id(eqn): time_of(eqn) for eqn in region.eqns}
        self._first_run: dict[int, int] = {}

    def choose_stored(self, stores_wide: bool) -> bool:
        new_work, repeated = self._new_work(), 0.0
        typical = statistics.median_high(x for x in new_work if 4 * x >= statistics.mean(new_work))
        for stage, own in enumerate(new_work):
            self._choose_for(
                stage, MOST_REPEATED_BY_ONE * max(own, typical) if stores_wide else math.inf
            )
            repeated += self._repeated(stage)
            if not stores_wide and repeated > MOST_REPEATED * sum(new_work):
                return False
            self._note_runs(stage)
        return True

    def needed(self, stage: int, also_stored: Iterable[Var] = ()) -> list[JaxprEqn]:
        makers = map(self._region.graph.maker, self.results[stage])
        given = {var for var, since in self._stored.items() if since <= stage}
        return self._region.needed_by(filter(None, makers), given.union(also_stored))

    def _store(self, var: Var, stage: int) -> None:
        if self._stages.may_run_whole(self._region.maker(var)):
            self._stored[var] = 0
        else:
            self.results[stage].append(var)
            self._stored[var] = stage + 1

    def _is_given(self, var: Var, stage: int) -> bool:
        return self._stored.get(var, stage + 1) <= stage

    def _new_work(self) -> list[float]:
        """For each loop, the time of what no loop before it needs."""
        times, made = [], set[Var]()
        for stage in range(self._stages.count):
            eqns = self.needed(stage, made)
            times.append(sum(self._times[id(eqn)] for eqn in eqns))
            made.update(var for eqn in eqns for var in eqn.outvars)
        return times

    def _repeated(self, stage: int, also_stored: Iterable[Var] = ()) -> float:
        eqns = self.needed(stage, also_stored)
        return sum(self._times[id(eqn)] for eqn in eqns if id(eqn) in self._first_run)

    def _note_runs(self, stage: int) -> None:
        for eqn in self.needed(stage):
            self._first_run.setdefault(id(eqn), stage)

    def _choose_for(self, stage: int, most_repeated: float) -> None:
        while True:
            eqns = self.needed(stage)
            narrow, wide = self._origins(stage, eqns)
            chosen = self._of_use(stage, narrow)
            if not chosen and self._repeated(stage) > most_repeated:
                chosen = self._best(stage, wide)
            if not (chosen := chosen or self._tied(stage, eqns)):
                return
            for var, earlier in chosen.items():
                self._store(var, earlier)
            for earlier in sorted(set(chosen.values()) - {stage}):
                self._note_runs(earlier)

    def _origins(
        self, stage: int, eqns: Sequence[JaxprEqn]
    ) -> tuple[dict[Var, int], dict[Var, _Origin]]:
        """The narrow values that look worth storing, with their stages, and then the others."""
        region, narrow, others = self._region, dict[Var, int](), dict[Var, _Origin]()
        for eqn in eqns:
            before = [others[var] for var in region.sliced(eqn) if var in others]
            first = self._first_run.get(id(eqn))
            time = max((x.time for x in before), default=0)
            time += 0 if first is None else self._times[id(eqn)]
            earlier = max([self._stages.of(eqn), first or 0, *(x.stage for x in before)])
            for var in eqn.outvars if earlier < stage and not region.reduces(eqn) else ():
                size = bytes_of(var)
                is_narrow = size <= NARROW_SHARE * region.widest and time >= NARROW_GAIN * size
                if is_narrow and self._may_store(var, stage):
                    narrow[var] = earlier
                elif not self._is_given(var, stage):
                    others[var] = _Origin(earlier, time)
        return narrow, others

    def _may_store(self, var: Var, stage: int) -> bool:
        eqn = self._region.maker(var)
        is_plain = eqn is not None and not is_free(eqn) and not self._stages.may_run_whole(eqn)
        return is_plain and not self._is_given(var, stage)

    def _of_use(self, stage: int, narrow: dict[Var, int]) -> dict[Var, int]:
        """To store a value saves nothing if the loop needs what that was made from anyway."""
        time = self._repeated(stage, narrow) if narrow else 0
        for var in list(narrow):
            others = {other: x for other, x in narrow.items() if other is not var}
            if (longer := self._repeated(stage, others)) - time < NARROW_GAIN * bytes_of(var):
                narrow, time = others, longer
        return narrow

    def _best(self, stage: int, origins: Mapping[Var, _Origin]) -> dict[Var, int]:
        """The value that spares the most, or if none does alone, the end of the longest path."""
        options = [var for var, x in origins.items() if x.time and self._may_store(var, stage)]
        options.sort(key=lambda var: -origins[var].time)
        now = self._repeated(stage)

        def worth(var: Var) -> float:
            spared = now - self._repeated(stage, [var]) + origins[var].time / 4
            return spared / (bytes_of(var) + self._region.widest)

        best = max(options[:MOST_TRIED], key=worth, default=None)
        return {} if best is None else {best: origins[best].stage}

    def _tied(self, stage: int, eqns: Sequence[JaxprEqn]) -> dict[Var, int]:
        """The values that this loop must not make again, since it compares them with a copy."""
        region, here = self._region, set(map(id, eqns))

        def is_made_here(var: Var) -> bool:
            return id(region.maker(var)) in here and not self._is_given(var, stage)

        found = {
            var: self._first_run.get(id(region.maker(var)), stage)
            for tie in ties_in(region.graph, eqns)
            if not all(map(is_made_here, tie.between))
            for var in filter(is_made_here, tie.sources)
        }
        whole = self._stages.may_run_whole
        return {var: n for var, n in found.items() if n < stage or whole(region.maker(var))}
