"""The plan depends on the platform that a program is for, and not on the host that plans it."""

from unittest import mock

import jax
import numpy as np
import pytest

import jaxgather as jg
from tests import processes, programs

UNLIKE_CACHES = """
import os, sys
os.environ["JAXGATHER_CACHE_KIB"] = ["512,32768", "2048,8192"][int(sys.argv[2])]
"""

ROWS_ON_TWO_HOSTS = """
import hashlib, numpy as np, jaxgather as jg
found = []
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    table = jax.make_array_from_callback(
        (4000, 128), jax.NamedSharding(mesh, jax.P("x")), lambda _: np.ones((2000, 128), "f")
    )
    with jax.set_mesh(mesh):
        take = jax.jit(lambda t, i: jg.take(t, i, 0, mode="clip"))
        picks = np.arange(2000, dtype=np.int32) * 2
        text = take.lower(table, picks).as_text()
        rows = take(table, picks).addressable_data(0)
    found.append((hashlib.sha256(text.encode()).hexdigest(), int(rows.sum())))
print(found)
"""


@pytest.mark.slow
def test_two_hosts_with_unlike_caches_compile_one_program():
    first, second = processes.run_two(UNLIKE_CACHES + ROWS_ON_TWO_HOSTS)
    assert first == second
    assert first.count(", 256000)") == 2


@pytest.mark.slow
def test_hosts_that_cannot_agree_are_told_so():
    code = """
import os, numpy as np, jaxgather as jg
os.environ["JAXGATHER_AUTO_SHARDING"] = sys.argv[2]
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
table = jax.ShapeDtypeStruct((4000, 128), "f", sharding=jax.NamedSharding(mesh, jax.P("x")))
try:
    jax.jit(lambda t, i: jg.take(t, i, 0)).lower(table, np.arange(9))
except RuntimeError as error:
    print(error)
"""
    (refusal,) = processes.run_two(code)
    assert "must run jaxgather alike" in refusal
    assert "JAXGATHER_AUTO_SHARDING is 0" in refusal


def test_a_gpus_program_does_not_depend_on_the_hosts_caches():
    code = """
import hashlib, jax, numpy as np, jaxgather as jg
def fn(t, i, j):
    return t[i].reshape(40, 50, 128), t.reshape(4000, 16, 8)[i, j], t.at[i].add(t[j])
traced = jax.jit(jg.accelerate(fn)).trace(np.ones((4000, 128), "f"), *np.ones((2, 2000), "i4"))
text = str(traced.jaxpr) + traced.lower(lowering_platforms=("cuda",)).as_text()
print(hashlib.sha256(text.encode()).hexdigest())
"""
    sizes = ("512,32768", "64,64", "8192,999999")
    printed = {
        processes.python("-c", code, JAXGATHER_CACHE_KIB=kib, JAX_PLATFORMS="cpu") for kib in sizes
    }
    assert len(printed) == 1


def test_nothing_asks_for_the_default_backend(cpu):
    program = programs.Program(1)
    with mock.patch.object(jax, "default_backend", side_effect=AssertionError):
        gradient = jg.accelerate(programs.gradient(program))
        report = jg.explain(gradient, program.floats, program.indices)
        jg.autotune(lambda t, i: t[i], np.ones((9, 2)), np.arange(4), seconds=1e-3)
    assert "on cpu" in report.splitlines()[0]
