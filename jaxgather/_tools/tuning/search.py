"""Looks for the fastest choices by racing whole programs, one change at a time."""

import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, Self

# Maps some groups of sites to a kernel, or "chunks" to a size. The rest keep their defaults. None
# means the plain function, with only the rewrites that the promises on rounding need.
Choices = Mapping[str, str] | None

SAMPLE_SECONDS = 2e-3  # shorter programs are run several times for one sample
MOST_RUNS = 200
# A change must win all but one of this many rounds, which happens by chance once in 170 races.
ROUNDS = 11
# It must also gain this fraction, since two compilations of one program differ by about as much.
LEAST_GAIN = 0.03
# If time runs out first, a change still wins if it has won this many rounds and lost none.
FEWEST_ROUNDS = 5


class Program(Protocol):
    @property
    def fingerprint(self) -> str:
        """Equal for choices that give the same program."""

    @property
    def fits(self) -> bool:
        """Whether the program fits in the device's memory."""

    def prepared(self) -> Callable[[], object]:
        """A function that runs the program once and waits for it. Only that function is timed."""

    def differs_from(self, default: Self) -> bool:
        """Whether its result differs from that of `default` by more than rounding."""


class Subject(Protocol):
    def build(self, choices: Choices) -> Program: ...

    def options(self) -> Mapping[str, list[str]]:
        """The kernels for each group that has been seen so far, the most promising group first."""


class _Entrant(NamedTuple):
    choices: Choices
    program: Program


def _is_right(entrant: _Entrant, default: _Entrant, what: str) -> bool:
    if differs := entrant.program.differs_from(default.program):
        message = f"autotune drops {what}, since its result differs from that of the defaults"
        warnings.warn(message, RuntimeWarning, 4)
    return not differs


@dataclasses.dataclass
class Search:
    subject: Subject
    seconds: float
    clock: Callable[[], float]
    report: Callable[[str], None]
    # Returns the same number in every process, so that all take the same steps.
    agreed: Callable[[float], float] = float

    def run(self) -> Choices:
        self._start = self.clock()
        best, plain = self._entrant({}), self._entrant(None)
        default, seen = best, {best.program.fingerprint}
        is_same = plain.program.fingerprint in seen
        may_race = not is_same and plain.program.fits and _is_right(plain, default, "plain JAX")
        plain_leads = may_race and self._beats(plain, best, "plain JAX")
        for group, kernel in self._changes():
            assert best.choices is not None
            changed = self._entrant({**best.choices, group: kernel})
            if changed.program.fingerprint in seen:
                continue
            seen.add(changed.program.fingerprint)
            what = f"{kernel} for {group}"
            if (
                changed.program.fits
                and _is_right(changed, default, what)
                and self._beats(changed, best, what)
            ):
                best = changed
                plain_leads = plain_leads and not self._beats(best, plain, "that over plain JAX")
        return None if plain_leads else best.choices

    def _entrant(self, choices: Choices) -> _Entrant:
        return _Entrant(choices, self.subject.build(choices))

    def _elapsed(self) -> float:
        return self.agreed(self.clock() - self._start)

    def _changes(self) -> Iterator[tuple[str, str]]:
        """Yields each untried (group, kernel) until time runs out.

        It asks for the options anew each time, since a change can uncover new groups, as when a
        fused sum falls apart.
        """
        tried: set[tuple[str, str]] = set()
        while self._elapsed() < self.seconds:
            every = ((g, k) for g, kernels in self.subject.options().items() for k in kernels)
            change = next((pair for pair in every if pair not in tried), None)
            if change is None:
                return
            tried.add(change)
            yield change

    def _sample(self, entrant: _Entrant, runs: int) -> float:
        times = []
        for _ in range(runs):
            run = entrant.program.prepared()
            before = self.clock()
            run()
            times.append(self.clock() - before)
        return max(self.agreed(statistics.median(times)), 1e-9)

    def _beats(self, new: _Entrant, old: _Entrant, what: str) -> bool:
        for entrant in (new, old):
            self._sample(entrant, 1)  # to warm it up
        runs = min(math.ceil(SAMPLE_SECONDS / self._sample(old, 1)), MOST_RUNS)
        gains: list[float] = []
        losses = 0
        while len(gains) < ROUNDS and losses < 2 and (not gains or self._elapsed() < self.seconds):
            # They take turns to go first, so that a drifting machine favours neither.
            order = (new, old) if len(gains) % 2 else (old, new)
            times = {entrant is new: self._sample(entrant, runs) for entrant in order}
            gains.append(times[False] / times[True])
            losses += gains[-1] <= 1
        is_unbeaten = len(gains) >= FEWEST_ROUNDS and losses == 0
        is_steady = losses < 2 if len(gains) == ROUNDS else is_unbeaten
        wins = is_steady and statistics.median(gains) > 1 + LEAST_GAIN
        verdict = "kept" if wins else "not kept"
        self.report(f"{self._elapsed():4.0f} s  {statistics.median(gains):5.2f}x {verdict}: {what}")
        return wins
