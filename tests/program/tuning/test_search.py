"""`autotune`'s search, on made-up programs and a clock that only they move."""

import dataclasses
import random

import pytest

from jaxgather._tools.tuning.search import Search


@dataclasses.dataclass
class Machine:
    """A program takes 10 ms, times the factor of each of its choices."""

    factors: dict  # by group, then by kernel
    plain: float = 2
    noise: float = 0
    drift: float = 0  # by which every run is slower than the one before
    seed: int = 0
    now: float = 0
    runs: int = 0

    def __post_init__(self):
        self.random = random.Random(self.seed)

    def options(self):
        return {group: list(kernels) for group, kernels in self.factors.items()}

    def build(self, choices):
        return Program(self, choices)

    def search(self, seconds=60):
        self.lines = []
        return Search(self, seconds, lambda: self.now, self.lines.append).run()


@dataclasses.dataclass
class Program:
    machine: Machine
    choices: dict | None

    @property
    def fingerprint(self):
        """The kernel "default" changes nothing."""
        return str(self.choices and {g: k for g, k in self.choices.items() if k != "default"})

    @property
    def fits(self):
        return "huge" not in (self.choices or {}).values()

    def differs_from(self, default):
        assert default.choices == {}
        return "wrong" in (self.choices or {}).values()

    def prepared(self):
        self.machine.now += 0.004  # as for copying donated arguments
        return self.run

    def run(self):
        machine = self.machine
        seconds = 0.01 * (machine.plain if self.choices is None else 1)
        for group, kernel in (self.choices or {}).items():
            seconds *= machine.factors[group][kernel]
        machine.runs += 1
        seconds *= (1 + machine.drift) ** machine.runs
        machine.now += seconds * machine.random.lognormvariate(0, machine.noise)


GROUPS = {
    "large": {"default": 1, "slower": 1.5, "faster": 0.7, "fastest": 0.5},
    "medium": {"same": 1, "hardly faster": 0.99},
    "small": {"faster": 0.8},
}


@pytest.mark.parametrize("noise", [0, 0.03])
def test_each_group_gets_its_fastest_kernel(noise):
    machine = Machine(GROUPS, noise=noise)
    assert machine.search() == {"large": "fastest", "small": "faster"}
    assert any("kept: fastest for large" in line for line in machine.lines)
    assert not any("default" in line for line in machine.lines), "it is the same program"


@pytest.mark.parametrize(("plain", "wins"), [(0.3, True), (0.6, False)])
def test_plain_jax_is_set_against_the_best_choices(plain, wins):
    assert (Machine(GROUPS, plain=plain).search() is None) == wins


@pytest.mark.parametrize(("noise", "drift"), [(0.1, 0), (0.4, 0), (0, 0.05), (0, -0.05)])
def test_noise_and_drift_are_seldom_taken_for_a_gain(noise, drift):
    equal = {"group": {"other": 1}}
    found = [Machine(equal, 1, noise, drift, seed).search() for seed in range(200)]
    assert sum(choices != {} for choices in found) <= 6


def test_a_program_that_does_not_fit_the_memory_is_not_run():
    assert Machine({"chunks": {"huge": 0.1, "small": 0.9}}).search() == {"chunks": "small"}


def test_it_stops_in_time_with_what_it_has():
    machine = Machine({f"group {n}": {"faster": 0.9} for n in range(50)})
    found = machine.search(seconds=2)
    assert 2 <= machine.now < 2.2
    assert 0 < len(found) < 50


def test_a_race_that_is_cut_short_changes_nothing():
    assert Machine(GROUPS, plain=0.5).search(seconds=0.01) == {}


def test_a_candidate_with_another_result_is_never_timed():
    machine = Machine({"group": {"wrong": 0.1, "faster": 0.8}})
    with pytest.warns(RuntimeWarning, match="drops wrong for group, since its result differs"):
        assert machine.search() == {"group": "faster"}
    assert not any("wrong" in line for line in machine.lines)
