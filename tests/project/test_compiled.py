"""Every whole program of the benchmark, compiled for an H100 with jaxgather and without."""

import pytest

from benchmarks import compiled
from tests import h100

pytestmark = pytest.mark.toolchain

GROUPS = compiled.groups(seed=1)  # the published table has another
RANDOM = GROUPS.pop("sweep-programs")[:48]


@pytest.mark.parametrize(
    ("group", "work"),
    [
        pytest.param(group, work, id=f"{group}: {work.name}")
        for group, works in (GROUPS | {"sweep-programs": RANDOM}).items()
        for work in works
    ],
)
def test_nothing_is_worse_on_an_h100_but_for_a_stated_reason(group, work):
    h100.devices(1)
    try:
        ours, plain = compiled.compare(work)
    except ModuleNotFoundError as error:
        pytest.skip(f"needs the extra 'libraries': {error}")
    assert set(compiled.added(ours, plain)) <= set(compiled.excuse(group, work.name).ways)
