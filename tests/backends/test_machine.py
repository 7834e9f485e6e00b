"""The threads are counted as XLA counts them, and a container's memory limit is respected."""

import sys

import pytest

from jaxgather._backends import machine
from tests import processes

COUNT = """
import glob, jax
from jaxgather._backends import machine
jax.jit(jax.numpy.sin)(jax.numpy.ones(10**6)).block_until_ready()
names = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
print(machine.threads(), sum("XLAEigen" in name for name in names))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of the threads in /proc")
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"PJRT_NPROC": "1", "NPROC": "5"},
        {"PJRT_NPROC": "x", "NPROC": "7"},
        {"JAX_NUM_CPU_DEVICES": "8"},
    ],
    ids=str,
)
def test_the_threads_are_those_of_xlas_pool(variables):
    ours, xlas = processes.python("-c", COUNT, JAX_PLATFORMS="cpu", **variables).split()
    assert ours == xlas


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 1000}, 1000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 2000, "memory.max": 3000}, 2000),
        ("4:memory:/docker/a\n1:cpu:/", {"memory/memory.limit_in_bytes": 4000}, 4000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/a", {"b/memory.max": 1000}, None),
    ],
)
def test_the_least_limit_of_the_enclosing_groups_counts(tmp_path, groups, files, limit):
    whole = machine.host_memory(tmp_path)
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": x for k, x in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.host_memory(tmp_path) == (limit or whole)
