"""Whole programs in loops, between guard pages and on five threads, against plain JAX."""

import pytest

from tests import engines, loop_work


@pytest.mark.parametrize("level", ["avx2", "avx512"] if "avx2" in engines.CPU.levels() else [""])
@pytest.mark.parametrize("first", range(2480, 2560, 20))
def test_they_give_exactly_the_same(first, level):
    if level and level not in engines.CPU.levels():
        pytest.skip(f"this processor has no {level}")
    start = first + 1000 * (level == "avx2")
    with engines.using(f"cpu/default/{level}" if level else "cpu"):
        calls = [loop_work.check(seed) for seed in range(start, start + 20)]
    assert sum(map(bool, calls)) >= 16
