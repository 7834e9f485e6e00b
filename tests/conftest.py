import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest

from tests import engines

jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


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


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
