"""When a direct call is native by default, and when it gives way to XLA."""

import cProfile
import functools
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgather as jg
from jaxgather._backends import platforms
from tests import engines
from tests.processes import python

TABLE = jax.ShapeDtypeStruct((4000, 512), np.float32)
FEW, MANY = (jax.ShapeDtypeStruct((n,), np.int32) for n in (400, 9000))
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
        (lambda x, i: jax.jit(jax.checkpoint(rows))(x[:50], i), MANY),
        (lambda x, i: rows(x.reshape(2000, 1024), i), FEW),
        (lambda x, i: rows(x @ x[:512], i), FEW),
        (lambda x, i: rows(jnp.sort(x), i), FEW),
        (lambda x, i: rows(x[:50] * 3, i), MANY),
        (lambda x, i: rows(x * 3, i, implementation="ffi"), FEW),
        (lambda x, i: lax.map(lambda j: rows(x[:50], j), i.reshape(2, -1)), MANY),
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

    assert engines.lowered_calls(jax.grad(looped), TABLE, FEW) == []
    assert engines.lowered_calls(jax.grad(labelled), TABLE) == []
    assert engines.lowered_calls(jax.grad(lambda x, i: rows(x, i).sum()), TABLE, MANY)


def like(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("fn", "indices", "expected"),
    [
        (rows, like(2), "estimate, it is too small"),
        (lambda x, i: jg.gather_windows(x, i, (2000, 512)), like(2), "estimate, it is a slice"),
        (
            lambda x, i: lax.map(lambda r: jg.take(r, i), x.reshape(2, -1)),
            like(40000),
            "store the operand",
        ),
        (jg.take_along_axis, like(4000, 64), "native"),
        (jax.checkpoint(jg.take_along_axis), like(4000, 512), "native"),
        (lambda x, i: jg.take_along_axis(x, i, 0), like(4000, 512), "native"),
        (lambda x, i: jg.gather_windows(x, i, (16, 16)), like(5000, 2), "native"),
        (lambda x, i: jg.gather_windows(x, i, (3, 3), mode="pad"), like(50000, 2), "native"),
    ],
)
def test_the_default_by_size_and_kind(platform, fn, indices, expected):
    if not platforms.NATIVE[platform].extension:
        pytest.skip("needs the extension")
    assert expected in jg.explain(fn, TABLE, indices, platform=platform)


@pytest.mark.parametrize(
    ("fn", "table", "indices", "expected"),
    [
        (lambda x, i: jg.take(x, i, 0, mode="clip"), like(999, 128), like(3000), "in the cache"),
        (lambda x, i: jg.take(x, i, 0, mode="clip"), like(99999, 128), like(3000), "native"),
        (lambda x, i: jg.take(x, i, 0), like(999, 128), like(3000), "native"),
        (jg.gather_sum, like(9999, 64, dtype=np.int8), like(3000, 8), "XLA adds int8 faster"),
        (jg.gather_sum, like(9999, 64, dtype=np.int8), like(3000, 40), "generated loops"),
        (jg.gather_sum, like(99999, 64, dtype=np.int8), like(3000, 40), "native"),
    ],
)
def test_where_the_cpu_kernels_lose(fn, table, indices, expected):
    assert expected in jg.explain(fn, table, indices, platform="cpu")


def test_the_choice_does_not_depend_on_unrelated_code(cpu):
    def alone(x, i):
        return jax.jit(rows)(x, i)

    def among_others(x, i):
        looped = lax.map(lambda j: jax.jit(rows)(x * 2, j), i.reshape(2, -1))
        return alone(x, i), looped, jnp.sin(x.T)

    for picks in (FEW, MANY):
        _verdict, _count, call = jg.explain(alone, TABLE, picks).split("\n\n")
        assert call[3:].split("source:")[0] in jg.explain(among_others, TABLE, picks)


@pytest.mark.parametrize("wrap", [lambda f: f, jg.accelerate], ids=["direct", "accelerated"])
def test_the_work_of_lowering_is_linear_in_the_layers(cpu, wrap):
    def python_calls(layers):
        def model(x, i):
            for layer in range(layers):
                x = jax.checkpoint(lambda x, layer=layer: rows(x, i) + layer)(x)
            return x

        jax.clear_caches()
        with cProfile.Profile() as profile:
            jax.jit(wrap(model)).lower(TABLE, like(4000))
        return pstats.Stats(profile).total_calls

    python_calls(1)  # imports
    few, many = python_calls(10), python_calls(80)
    assert many < 8.2 * few


@pytest.mark.parametrize("implementation", [None, "ffi"])
def test_a_gradient_into_a_ref_adds_in_place(cpu, implementation):
    def accumulate(table, picks, total):
        result, backward = jax.vjp(lambda t: rows(t, picks, implementation=implementation), table)
        total = jax.new_ref(total)
        backward.with_refs(total)(jnp.ones_like(result))
        return jax.freeze(total)

    args = np.ones(TABLE.shape, np.float32), np.int32([5, 9] * 100), jnp.ones(TABLE.shape) + 0
    compiled = jax.jit(accumulate, donate_argnums=2).lower(*args).compile()
    assert implementation is None or engines.native_calls(compiled.as_text()) == ["scatter_add"]
    assert compiled.memory_analysis().temp_size_in_bytes < TABLE.size * 4 / 8
    assert compiled(*args)[4:6, 0].tolist() == [1, 101]


@pytest.mark.parametrize("count", [2, 4000], ids=["widened", "joined"])
@pytest.mark.parametrize("how", ["direct", "grad inside", "grad outside"])
def test_the_narrow_gradients_of_one_table_are_rounded_once(cpu, how, count):
    if how == "direct" and jax.__version_info__ >= (0, 11):
        pytest.skip("this JAX transposes each direct call apart, as docs/semantics.md says")

    def loss(table, take):
        picks = [np.zeros(n, np.int32) for n in (*[1] * 4, 256, *[1] * 4)]
        return sum(take(table, i, axis=0).astype(np.float32).sum() for i in picks)

    gradient = {
        "direct": jax.grad(lambda t: loss(t, jg.take)),
        "grad inside": jg.accelerate(jax.grad(lambda t: loss(t, jnp.take))),
        "grad outside": jax.grad(jg.accelerate(lambda t: loss(t, jnp.take))),
    }[how]
    assert jax.jit(gradient)(jnp.ones((count, 4), jnp.bfloat16))[0, 0] == 264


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
    ("dtype", "expected"),
    [("float32", "XLA:    by estimate, XLA adds"), ("bfloat16", "native: sums")],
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
    gradient = jax.grad(lambda x, i: jg.take(x, i, axis=0).sum())
    too_many = like(10**6, dtype=jnp.bfloat16), like(2**16, 2**15)
    assert "XLA:    the CUDA scatter sorts" in jg.explain(gradient, *too_many, platform="cuda")
    along = jax.grad(lambda x, i: jg.take_along_axis(x, i).sum())
    too_many = like(4, 100, dtype=jnp.bfloat16), like(4, 2**29)
    assert "XLA:    by estimate, few warps" in jg.explain(along, *too_many, platform="cuda")
    long_bags = like(500, 64, dtype=np.float32), like(4, 2000)
    assert "as no card has timed" in jg.explain(jg.gather_sum, *long_bags, platform="cuda")
    forced = jg.explain(jg.gather_sum, *long_bags, platform="cuda", implementation="ffi")
    assert "native: sums by segment" in forced
