import contextlib
import gc
import itertools
import math
import os
import random
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Which kernel is chosen depends on these, and the tests name the kernels.
os.environ["JAXGATHER_CACHE_KIB"] = "512,32768"

import jax
import pytest

from tests import engines, settings

# A third of the suite's time would go to LLVM. XLA's own passes, which tests look at, still run.
jax.config.update("jax_disable_most_optimizations", not engines.ON_GPU)
jax.config.update("jax_num_cpu_devices", 4)
# A tenth of the time would go to recording pytest's deep stack in MLIR, and to garbage collection.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 20, 50)


def pytest_addoption(parser):
    parser.addoption("--gpu-by-default", action="store_true", help=engines.gpu_by_default.__doc__)
    parser.addoption(
        "--cases",
        choices=["sample", "all"],
        default="all",
        help="sample runs a fixed quarter of each test's cases",
    )
    parser.addoption("--part", metavar="K/N", help="run every Nth case, from the Kth on")
    parser.addoption(
        "--skipped",
        type=Path,
        metavar="FILE",
        help="also run the cases that it lists, and then list there those that were skipped again",
    )


@pytest.fixture(autouse=True, scope="session")
def default_platform(request):
    is_rehearsal = request.config.getoption("--gpu-by-default")
    with engines.gpu_by_default() if is_rehearsal else contextlib.nullcontext():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # The emulator takes a minute to compile, and needs no second version of JAX.
        if "emulator" in item.name:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.kernels)
    wanted = _skipped_so_far(config)
    owed = [item for item in items if item.nodeid in wanted]
    yield  # to the selection by `-m` and `-k`
    if config.getoption("--cases") == "sample":
        tests = itertools.groupby(items, lambda item: item.nodeid.partition("[")[0])
        items[:] = [case for name, cases in tests for case in _seeded_quarter(name, list(cases))]
    items += [item for item in owed if item not in items]
    if part := config.getoption("--part"):
        first, count = map(int, part.split("/"))
        items[:] = items[first - 1 :: count]


def _skipped_so_far(config):
    path = config.getoption("--skipped")
    return set(path.read_text().splitlines()) if path else set()


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--skipped"):
        skipped = {report.nodeid for report in terminalreporter.stats.get("skipped", ())}
        path.write_text("\n".join(sorted(skipped & (_skipped_so_far(config) or skipped))))


def _seeded_quarter(seed, cases):
    chosen = random.Random(seed).sample(range(len(cases)), math.ceil(len(cases) / 4))
    return [cases[n] for n in sorted(chosen)]


@pytest.fixture(autouse=True, scope="module")
def llvm(request):
    """LLVM optimises in the planner's tests, since that is where two programs round differently."""
    is_wanted = request.module.__name__.startswith("tests.program.")
    with (
        settings.changed(jax_disable_most_optimizations=False)
        if is_wanted
        else contextlib.nullcontext()
    ):
        yield


@pytest.fixture(params=engines.MAIN)
def engine(request):
    """Runs a test on each set of kernels, and on XLA."""
    with engines.using(request.param) as chosen:
        yield chosen


@pytest.fixture(params=[name for name in engines.MAIN if name != "xla"])
def native(request):
    with engines.using(request.param) as chosen:
        yield chosen


@pytest.fixture
def cpu():
    with engines.using("cpu") as chosen:
        yield chosen


@pytest.fixture(scope="module")
def without_generated_loops():
    with engines.without_generated_loops():
        yield


@pytest.fixture
def at_any_cost():
    with engines.at_any_cost():
        yield


@pytest.fixture
def plan_for():
    """Call it with a number of cores."""
    with contextlib.ExitStack() as stack:
        yield lambda cores: stack.enter_context(engines.planning_for(cores))


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
