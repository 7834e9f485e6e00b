"""When the default is native, when it gives way to XLA, and how `explain` reports both."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgather as jg
from jaxgather._backends import platforms
from tests import engines, toolchain

TABLE = jax.ShapeDtypeStruct((4000, 512), np.float32)
FEW, MANY = (jax.ShapeDtypeStruct((n,), np.int32) for n in (16, 9000))
rows = functools.partial(jg.take, axis=0)

PRODUCERS = {
    "cast": lambda x: x.astype(jnp.bfloat16),
    "transposed": lambda x: x.T,
    "scaled": lambda x: x * 3,
    "sliced": lambda x: x[1:, :300],
    "cast and reshaped": lambda x: x.astype(jnp.bfloat16).reshape(8000, 256),
    "made by a jitted function": jax.nn.relu,
}


@pytest.mark.parametrize("name", PRODUCERS)
@pytest.mark.parametrize(
    "take", [rows, jax.jit(rows), jax.checkpoint(rows)], ids=["plain", "jit", "remat"]
)
def test_a_table_is_not_made_for_a_few_rows(cpu, name, take):
    compiled = jax.jit(lambda x, i: take(PRODUCERS[name](x), i)).lower(TABLE, FEW).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4000 * 512 // 8


@pytest.mark.parametrize(
    ("fn", "picks"),
    [
        (rows, FEW),
        (jax.jit(jax.checkpoint(rows)), FEW),
        (lambda x, i: rows(x.reshape(2000, 1024), i), FEW),
        (lambda x, i: rows(x @ x[:512], i), FEW),
        (lambda x, i: rows(jnp.sort(x), i), FEW),
        (lambda x, i: rows(x * 3, i), MANY),
        (lambda x, i: rows(x * 3, i, implementation="ffi"), FEW),
        (lambda x, i: lax.map(lambda j: rows(x, j), i.reshape(2, -1)), FEW),
        (lambda x, i: lax.cond(i[0] > 0, rows, lambda x, i: x[:16], x, i), FEW),
    ],
)
def test_a_table_that_exists_anyway_is_read_natively(cpu, fn, picks):
    assert engines.lowered_calls(fn, TABLE, picks) == ["gather"]


def test_the_gradient_through_a_cast_is_still_summed_in_float32(cpu):
    loss = jax.grad(lambda x, i: rows(x.astype(jnp.bfloat16), i).astype(np.float32).sum())
    assert jax.jit(loss)(jnp.ones((9000, 2)), np.zeros(5000, np.int32))[0, 0] == 4992


def test_gradients_that_xla_adds_in_place_are_left_to_it(cpu):
    def looped(x, i):
        return lax.scan(lambda total, j: (total + rows(x, j).sum(), None), 0.0, i.reshape(4, -1))[0]

    def labelled(x):
        return (x**2).sum() - jg.take_along_axis(x, x.argmax(1, keepdims=True)).sum()

    assert "in a loop, XLA adds" in jg.explain(jax.grad(looped), TABLE, FEW)
    assert engines.lowered_calls(jax.grad(looped), TABLE, MANY) == ["scatter_add"]
    assert "one pick from each row" in jg.explain(jax.grad(labelled), TABLE)


def test_explain_shows_the_loops_the_kernel_and_the_bytes():
    picks = jax.ShapeDtypeStruct((4000, 8), np.int32)
    assert repr(jg.explain(jg.take_along_axis, TABLE, picks, 1, platform="cpu")).splitlines() == [
        "1 jaxgather call on cpu",
        "",
        "1. gather float32[4000,512] at int32[4000,8,1] -> float32[4000,8], mode fill",
        "   native: row copies",
        "   loops:  4000 (operand +512, index +8) x 8 (index +1) x run of 1",
        "   bytes:  250.0 KiB read, 125.0 KiB written",
    ]


def test_explain_repeats_itself_for_a_function_that_is_compiled_already():
    jitted = jax.jit(rows)
    jitted(np.zeros(TABLE.shape, np.float32), np.zeros(FEW.shape, np.int32))
    reports = [jg.explain(jitted, TABLE, FEW) for _ in range(2)]
    assert reports[0] == reports[1]
    assert "native:" in reports[0]


def test_other_platforms_go_to_xla():
    assert "XLA:    there are kernels for CPU and CUDA only" in jg.explain(
        rows, TABLE, FEW, platform="tpu"
    )
    with pytest.raises(NotImplementedError, match="CPU and CUDA only"):
        jg.explain(functools.partial(rows, implementation="ffi"), TABLE, FEW, platform="tpu")


def python(*args, **environment):
    done = subprocess.run(
        [sys.executable, *args],
        env=os.environ | environment,
        cwd=toolchain.ROOT / "tests",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_starts_no_backend():
    # Setting the device count is an error once a backend has started.
    code = "import jaxgather, jax; jax.config.update('jax_num_cpu_devices', 3)"
    code += "; print(jax.device_count())"
    assert python("-c", code, JAX_PLATFORMS="cpu").strip() == "3"


def test_the_module_reports_on_itself():
    report = python("-m", "jaxgather", JAXGATHER_CPU_LEVEL="baseline")
    assert f"jax {jax.__version__}" in report
    assert "cpu: loaded; instruction set baseline" in report
    assert "passed" in report
    assert "cuda: " in report


@pytest.mark.slow
def test_the_persistent_cache_hits_in_a_new_process(tmp_path):
    code = """
import jax, numpy as np, jaxgather as jg
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
loss = lambda x, i: jg.take(x, i, 0, implementation="ffi").sum()
print(jax.jit(jax.value_and_grad(loss))(np.ones((4, 2)), np.int32([1, 1]))[0])
print(events.count("cache_hits"), events.count("cache_misses"))
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (python("-c", code, **settings).split() for _ in range(2))
    assert (first, second) == (["4.0", "0", "1"], ["4.0", "1", "0"])


@pytest.mark.skipif(not platforms.NATIVE["cuda"].extension, reason="needs the CUDA extension")
@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", "XLA:    XLA adds"), ("bfloat16", "native: sums")]
)
def test_the_default_gradient_on_cuda(dtype, expected):
    gradient = jax.grad(lambda x, i: rows(x, i).sum())
    assert expected in jg.explain(
        gradient, jax.ShapeDtypeStruct((4000, 512), dtype), MANY, platform="cuda"
    )
    along = jax.grad(lambda x, i: jg.take_along_axis(x, i).sum())
    args = jax.ShapeDtypeStruct((4000, 512), dtype), jax.ShapeDtypeStruct((4000, 512), np.int32)
    assert "native: sums by line" in jg.explain(along, *args, platform="cuda")


@pytest.mark.skipif(not platforms.NATIVE["cuda"].extension, reason="needs the CUDA extension")
def test_the_limits_of_the_cuda_kernels_are_reported():
    def like(*shape, dtype=np.int32):
        return jax.ShapeDtypeStruct(shape, dtype)

    gradient = jax.grad(lambda x, i: jg.take(x, i, axis=0).sum())
    too_many = like(10**6, dtype=jnp.bfloat16), like(2**16, 2**15)
    assert "XLA:    the CUDA scatter sorts" in jg.explain(gradient, *too_many, platform="cuda")
    along = jax.grad(lambda x, i: jg.take_along_axis(x, i).sum())
    too_many = like(4, 100, dtype=jnp.bfloat16), like(4, 2**29)
    assert "XLA:    few warps" in jg.explain(along, *too_many, platform="cuda")
    long_bags = like(500, 64, dtype=np.float32), like(4, 2000)
    assert "XLA:    a few very long bags" in jg.explain(jg.gather_sum, *long_bags, platform="cuda")


def test_explain_takes_a_type_as_a_static_argument():
    report = jg.explain(lambda x, i, dtype: rows(x, i).astype(dtype), TABLE, FEW, np.float16)
    assert report.startswith("1 jaxgather call")
