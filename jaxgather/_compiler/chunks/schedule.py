"""Divides a region into loops, and decides what each reads from memory and what it recomputes."""

import math
import statistics
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.chunks.stages import Stages
from jaxgather._compiler.chunks.ties import Ties
from jaxgather._compiler.cost import bytes_of, is_free, time_of

# A value is narrow if it is at most `NARROW_FRACTION` of the region's widest. It is stored for
# later loops if recomputing it would take `NARROW_GAIN` times as long as storing it.
NARROW_FRACTION, NARROW_GAIN = 1 / 8, 8
# All the loops together may repeat this many times the region's work. Beyond that, wide values
# are stored, or layers that pass on a state for each edge would take quadratic time.
MOST_REPEATED = 2.5
# Once wide values are stored, a loop may repeat this many times its own new work, or a typical
# loop's if that is more.
MOST_REPEATED_BY_ONE = 1.75
MOST_TRIED = 16  # how many wide values are compared, each time that one must be stored


class Loop(NamedTuple):
    eqns: list[JaxprEqn]
    results: list[Var]  # its reductions, and the per-entry values that it stores
    repeated: list[JaxprEqn]  # those of `eqns` that an earlier loop ran too


class _Origin(NamedTuple):
    """Which earlier loop could store a value, and how much work that might save."""

    stage: int
    time: float  # the most repeated work on one path to it


def schedules(stages: Stages, ties: Ties, most_time: float) -> Iterator[dict[int, Loop]]:
    """The loops by their stages: first with no wide value stored, and then with some.

    It leaves out a schedule that would repeat work for more than `most_time`.
    """
    for stores_wide in (False, True):
        schedule = _Schedule(stages, ties)
        if schedule.choose_stored(stores_wide, most_time):
            yield schedule.loops()
        if not schedule.has_long_repeats:
            return  # storing wide values would change nothing


class _Schedule:
    def __init__(self, stages: Stages, ties: Ties) -> None:
        self._stages, self._region = stages, (region := stages.region)
        self._ties = ties
        self.has_long_repeats = False  # some loop repeats more than `MOST_REPEATED_BY_ONE`
        self.results: list[list[Var]] = [[] for _ in range(stages.count)]
        self._stored: dict[Var, int] = {}  # the first stage that reads it from memory
        for eqn in region.eqns:
            if region.reduces(eqn) and not stages.may_run_whole(eqn):
                self.results[stages.of(eqn)] += eqn.outvars
            for var in eqn.outvars:
                if var in region.kept and not stages.is_free(eqn):
                    self._store(var, stages.of(eqn))
        self._sizes = {var: bytes_of(var) for var in region.made}
        self._narrow_bytes = NARROW_FRACTION * region.widest
        # Equations are known by their `id`.
        self._times = {id(eqn): time_of(eqn) for eqn in region.eqns}
        self._first_run: dict[int, int] = {}
        self._made: set[Var] = set()  # the results of the equations in `_first_run`

    def choose_stored(self, stores_wide: bool, most_time: float) -> bool:
        new_work, repeated = self._new_work() or [0], 0.0
        total = sum(new_work)
        typical = statistics.median_high(x for x in new_work if 4 * x * len(new_work) >= total)
        for stage in range(self._stages.count):
            limit = MOST_REPEATED_BY_ONE * max(new_work[stage], typical)
            eqns = self._choose_for(stage, limit if stores_wide else math.inf)
            repeated += (own := self._repeated_time(eqns))
            self.has_long_repeats |= own > limit
            if not stores_wide and repeated > MOST_REPEATED * total:
                self.has_long_repeats = True
                return False
            if repeated > most_time:
                return False
            self._note_runs(eqns, stage)
        return True

    def loops(self) -> dict[int, Loop]:
        loops, seen = dict[int, Loop](), set[int]()
        for stage, results in enumerate(self.results):
            if eqns := self.eqns_of(stage):
                loops[stage] = Loop(eqns, results, [x for x in eqns if id(x) in seen])
                seen.update(map(id, eqns))
        return loops

    def eqns_of(self, stage: int) -> list[JaxprEqn]:
        needed = self._needed(self.results[stage], stage)
        return sorted(needed, key=self._region.graph.position)

    def _needed(
        self, values: Iterable[Var], stage: int, also_given: Container[Var] = ()
    ) -> Iterator[JaxprEqn]:
        """The equations by which the loop of `stage` would make `values`."""
        makers = filter(None, map(self._region.graph.maker, values))
        return self._region.needed_by(
            makers, lambda var: var in also_given or self._is_in_memory(var, stage)
        )

    def _store(self, var: Var, stage: int) -> None:
        if self._stages.may_run_whole(self._region.maker(var)):
            self._stored[var] = 0
        else:
            self.results[stage].append(var)
            self._stored[var] = stage + 1

    def _is_in_memory(self, var: Var, stage: int) -> bool:
        return self._stored.get(var, stage + 1) <= stage

    def _new_work(self) -> list[float]:
        """For each loop, the time of the equations that no earlier loop needs."""
        times, made = [], set[Var]()
        for stage in range(self._stages.count):
            eqns = list(self._needed(self.results[stage], stage, made))
            times.append(sum(self._times[id(eqn)] for eqn in eqns))
            made.update(var for eqn in eqns for var in eqn.outvars)
        return times

    def _repeated_time(self, eqns: Iterable[JaxprEqn]) -> float:
        return sum(self._times[id(eqn)] for eqn in eqns if id(eqn) in self._first_run)

    def _note_runs(self, eqns: Iterable[JaxprEqn], stage: int) -> None:
        for eqn in eqns:
            self._first_run.setdefault(id(eqn), stage)
            self._made.update(eqn.outvars)

    def _choose_for(self, stage: int, most_repeated: float) -> list[JaxprEqn]:
        """Stores what this loop should not compute again, and returns its equations."""
        while True:
            eqns = self.eqns_of(stage)
            narrow, wide = self._origins(stage, eqns) if stage else ({}, {})
            chosen = self._worth_storing(stage, narrow)
            if not chosen and self._repeated_time(eqns) > most_repeated:
                chosen = self._best_to_store(stage, wide, self._repeated_time(eqns))
            if not (chosen := chosen or self._compared_with_copies(stage, eqns)):
                return eqns
            for var, earlier in chosen.items():
                self._store(var, earlier)
            for var, earlier in sorted(chosen.items(), key=lambda pair: pair[1]):
                if earlier != stage and not self._is_in_memory(var, earlier):
                    self._note_runs(list(self._needed([var], earlier, self._made)), earlier)

    def _origins(
        self, stage: int, eqns: Sequence[JaxprEqn]
    ) -> tuple[dict[Var, int], dict[Var, _Origin]]:
        """Sorts the values that an earlier loop could store into two groups.

        Returns the narrow ones that look worth storing, each with that loop's stage, and all
        others.
        """
        region, narrow, others = self._region, dict[Var, int](), dict[Var, _Origin]()
        for eqn in eqns:
            if (earlier := self._stages.of(eqn)) >= stage or region.reduces(eqn):
                continue
            time = 0.0
            for origin in filter(None, map(others.get, region.sliced(eqn))):
                earlier, time = max(earlier, origin.stage), max(time, origin.time)
            if (first := self._first_run.get(id(eqn))) is not None:
                earlier, time = max(earlier, first), time + self._times[id(eqn)]
            for var in eqn.outvars if earlier < stage else ():
                size = self._sizes[var]
                is_narrow = size <= self._narrow_bytes and time >= NARROW_GAIN * size
                if is_narrow and self._may_store(var, stage):
                    narrow[var] = earlier
                elif not self._is_in_memory(var, stage):
                    others[var] = _Origin(earlier, time)
        return narrow, others

    def _may_store(self, var: Var, stage: int) -> bool:
        eqn = self._region.maker(var)
        is_plain = eqn is not None and not is_free(eqn) and not self._stages.may_run_whole(eqn)
        return is_plain and not self._is_in_memory(var, stage)

    def _worth_storing(self, stage: int, narrow: dict[Var, int]) -> dict[Var, int]:
        """Drops from `narrow` the values that save too little time to be worth storing.

        Storing a value saves nothing if the loop needs its operands anyway.
        """
        if not narrow:
            return narrow
        region, given = self._region, set(narrow)  # the values that are stored, or made anyway
        read = set(self.results[stage])

        def add(eqns: Iterable[JaxprEqn]) -> None:
            for eqn in eqns:
                given.update(eqn.outvars)
                read.update(region.sliced(eqn))

        add(list(self._needed(self.results[stage], stage, given)))
        worth = {}
        for var, earlier in narrow.items():
            eqns, time = [], 0.0
            for eqn in self._needed([var] if var in read else [], stage, given):
                eqns.append(eqn)
                if (time := time + self._repeated_time([eqn])) >= NARROW_GAIN * bytes_of(var):
                    worth[var] = earlier
                    break
            else:
                given.discard(var)
                add(eqns)
        return worth

    def _best_to_store(
        self, stage: int, origins: Mapping[Var, _Origin], now: float
    ) -> dict[Var, int]:
        """The wide value whose storing saves the most time for its size, with its stage.

        If no value saves time alone, it is the one at the end of the longest recomputed path.
        """
        options = [var for var, x in origins.items() if x.time and self._may_store(var, stage)]
        options.sort(key=lambda var: -origins[var].time)

        def worth(var: Var) -> float:
            left = self._repeated_time(self._needed(self.results[stage], stage, [var]))
            time_saved = now - left + origins[var].time / 4
            return time_saved / (bytes_of(var) + self._region.widest)

        best = max(options[:MOST_TRIED], key=worth, default=None)
        return {} if best is None else {best: origins[best].stage}

    def _compared_with_copies(self, stage: int, eqns: Sequence[JaxprEqn]) -> dict[Var, int]:
        """The values that this loop must read from memory, as it compares them with a stored copy.

        A recomputed value might round differently; see `ties.py`.
        """
        region, here = self._region, set(map(id, eqns))

        def is_made_here(var: Var) -> bool:
            return id(region.maker(var)) in here and not self._is_in_memory(var, stage)

        found = {
            var: self._first_run.get(id(region.maker(var)), stage)
            for tie in self._ties.among(eqns)
            if not all(map(is_made_here, tie.between))
            for var in filter(is_made_here, tie.sources)
        }
        whole = self._stages.may_run_whole
        return {var: n for var, n in found.items() if n < stage or whole(region.maker(var))}
