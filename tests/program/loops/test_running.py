"""A call of generated code, wherever JAX can put it, and the life of that code."""

import gc
import pickle
import re
import sys
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import llvmlite.binding
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from jaxgather._backends import llvm
from tests import engines, guarded, point_work, processes
from tests.point_work import deposit, read
from tests.spellings import USES, assert_close, with_gradients

ARGS = point_work.arguments(20_011)
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.usefixtures("cpu")


def both(fn, *args, **options):
    """The results with loops, of which there must be some, and of plain JAX."""
    assert engines.generated_calls(jg.accelerate(fn), *args)
    expected = jax.jit(fn)(*args)
    return jax.jit(jg.accelerate(fn), **options)(*args), expected


def test_the_number_of_threads_changes_no_bit():
    def fn(p, cells):
        values = read(p, cells)
        return deposit(p | {"mass": values}, cells), values.sum()

    args, found = point_work.arguments(300_007), set()
    assert re.search(r"in [1-9]\d tasks", jg.explain(jg.accelerate(fn), *args))
    for count in (1, 2, 3, 7):
        with engines.threads(count), engines.planning_for(count):
            results = jax.jit(jg.accelerate(fn))(*args)
            found.add(b"".join(np.asarray(x).tobytes() for x in results))
    assert len(found) == 1


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda p, c: jax.vmap(lambda x: f(p | {"x": x}, c))(jnp.stack([p["x"], -p["x"]])),
        lambda f: lambda p, c: jax.jvp(lambda p: f(p, c), (p,), (p,)),
        lambda f: lambda p, c: with_gradients(lambda p: with_gradients(f)(p, c)[1][0]["x"])(p),
        lambda f: with_gradients(jax.checkpoint(f)),
        lambda f: (
            lambda p, c: lax.fori_loop(0, 3, lambda _, m: f(p | {"mass": m}, c) + m, p["mass"])
        ),
        lambda f: lambda p, c: lax.cond(c[0, 0] < 99, f, lambda p, _: p["mass"], p, c),
    ],
    ids=["vmap", "jvp", "second derivative", "checkpoint", "loop", "cond"],
)
def test_under_transformations(around):
    ours = around(jg.accelerate(read))
    assert engines.generated_calls(ours, *ARGS)
    assert_close(jax.jit(ours)(*ARGS), jax.jit(around(read))(*ARGS))


@pytest.mark.parametrize("use", USES)
def test_a_search_joins_the_loop_that_uses_it(use):
    def fn(p, knots):
        return jnp.interp(p["x"], knots, p["heights"])

    p = {
        "x": np.float32([np.nan, np.inf, -0.0, *RNG.normal(size=50_000)]),
        "heights": np.float32(RNG.random(99)),
    }
    args = p, np.linspace(-2, 2, 99, dtype=np.float32)
    ours, theirs = (jax.jit(USES[use](x, fn)) for x in (jg.accelerate, lambda f: f))
    text = ours.lower(*args).as_text()
    assert llvm.TARGET in text
    assert "stablehlo.while" not in text
    assert_close(ours(*args), theirs(*args))


def test_a_vmap_makes_small_work_large():
    p, cells = point_work.arguments(100)
    many = jnp.stack([p["x"] + n / 100 for n in range(400)])
    ours, theirs = (
        jax.vmap(lambda x, f=f: f(p | {"x": x}, cells)) for f in (jg.accelerate(read), read)
    )
    assert engines.generated_calls(ours, many)
    assert_close(jax.jit(ours)(many), theirs(many))


def test_a_table_passes_from_one_region_to_the_next():
    def fn(p, other):
        return read(p | {"x": other, "mesh": deposit(p, None)}, None)

    args = ARGS[0], ARGS[0]["x"][::-1]
    assert jg.explain(jg.accelerate(fn), *args).count("runs in generated loops") == 2
    assert "scatter" not in jax.jit(jg.accelerate(fn)).lower(*args).as_text()
    assert_close(*both(fn, *args))


def test_a_donated_table_is_updated_in_place():
    def fn(table, at, rows):
        return table.at[at].set(rows * 2)

    table, rows = (jnp.asarray(RNG.random((n, 512)), jnp.bfloat16) for n in (9000, 1024))
    at = RNG.integers(-99, 9099, len(rows))
    with engines.generating_at_any_cost():
        ours = jax.jit(jg.accelerate(fn), donate_argnums=0).lower(table, at, rows).compile()
    assert llvm.TARGET in ours.as_text()
    assert ours.memory_analysis().temp_size_in_bytes < rows.nbytes
    expected, address = fn(table, at, rows), table.unsafe_buffer_pointer()
    got = ours(table, at, rows)
    assert got.unsafe_buffer_pointer() == address
    assert_array_equal(got, expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: lax.optimization_barrier(x.ravel())])
def test_a_table_that_is_read_while_it_is_updated(view):
    def fn(table, s, r):
        return table.at[r].max(view(table).reshape(table.shape)[s] + 1)

    table, (s, r) = jnp.zeros((40_000, 2), int), RNG.integers(0, 40_000, (2, 9000))
    with engines.generating_at_any_cost():
        assert_array_equal(*both(fn, table, s, r, donate_argnums=0))


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64", "complex64"])
def test_the_last_update_wins(x64, dtype):
    at, values = RNG.integers(-5, 105, (100_003, 2)), RNG.integers(0, 99, (100_003, 2))
    with engines.generating_at_any_cost():
        fn = lambda at, values: jnp.ones(120, dtype).at[at].set(values.astype(dtype))  # noqa: E731
        assert_array_equal(*both(fn, at, values))


@pytest.mark.parametrize("how", ["add", "set"])
def test_overlapping_frames_of_two_axes(how):
    def fn(frames):
        count, height, width = frames.shape
        at = 16 * jnp.arange(count)[:, None, None] + width * jnp.arange(height)[:, None]
        return getattr(jnp.zeros(16 * count + 120).at[at + jnp.arange(width)], how)(frames * 2)

    with guarded.guard_pages():
        assert_array_equal(*both_guarded(fn, np.float32(RNG.integers(0, 9, (2000, 10, 12)))))


def both_guarded(fn, *args):
    assert "generated loops" in jg.explain(jg.accelerate(fn), *args)
    return jax.jit(jg.accelerate(fn))(*args), jax.jit(fn)(*args)


def test_a_later_update_at_a_fixed_place_wins():
    fn = jax.vmap(lambda table, at, new: table.at[jnp.stack([at, 0, 1])].set(new * 2))
    args = RNG.random((8192, 2)), RNG.integers(0, 2, 8192), RNG.random((8192, 3))
    with engines.generating_at_any_cost():
        assert_array_equal(*both(fn, *args))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_long_sums_of_16_bits_are_rounded_once(dtype):
    def fn(terms, at):
        return jnp.zeros(2, dtype).at[at % 2].add(terms[at] * 2)

    got, _ = both(fn, jnp.full(400_000, 1 / 128, dtype), np.arange(400_000))
    assert_array_equal(got, jnp.full(2, 200_000 / 64, dtype))


BOUNDED = {
    "a later pass": lambda e, at: ((e - e.mean()) ** 2).sum(),
    "a softmax": lambda e, at: jax.ops.segment_sum(
        e / jax.ops.segment_sum(e, at, 500)[at], at, 500
    ),
    "products": lambda e, at: jax.ops.segment_sum(
        jnp.tanh(jnp.stack([e, -e, e * e], 1) @ jnp.ones((3, 32))) @ jnp.ones((32, 3)), at, 500
    ),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_chunk_bytes_bounds_what_loops_store(name):
    def fn(table, at, weights):
        return BOUNDED[name](jnp.exp(jnp.sin(table[at] * weights)), at)

    args = np.ones(500), *(jax.ShapeDtypeStruct((3_000_000,), x) for x in ("int32", "float32"))
    program = jax.jit(jg.accelerate(fn, chunk_bytes=2**20)).lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.parametrize("size", [5, 100_000])
@pytest.mark.parametrize("how", ["min", "max"])
def test_extremes_keep_nan_and_tell_the_zeros_apart(how, size):
    odd = np.float32([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, -np.nan])
    values = RNG.choice(odd, 40_000, p=[0.4, 0.4, 0.0995, 0.0995, 4e-4, 4e-4, 1e-4, 1e-4])
    at = np.where(
        np.abs(values) == 0, RNG.integers(0, size, len(values)), RNG.integers(2, size, len(values))
    )

    def fn(at, values):
        return getattr(jnp.full(size, -odd[4] if how == "max" else odd[4]).at[at], how)(values)

    with engines.generating_at_any_cost():
        got, expected = both(fn, at, values)
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(expected) | np.isnan(expected))


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_long_sums_do_not_drift(order):
    count = 3_000_000
    at = np.arange(count) * 2 // count if order == "sorted" else np.arange(count) % 2

    def fn(table, at):
        terms = table[at] * 0.1
        return jnp.zeros(2).at[at].add(terms), terms.sum() / 2

    ours, _ = both(fn, np.ones(count, np.float32), at)
    assert_allclose([*ours[0], ours[1]], count / 20, 1e-6)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint8"])
@pytest.mark.parametrize("mode", ["clip", "fill", "wrap"])
def test_indices_of_other_types_are_never_cut_short(x64, mode, dtype):
    info, table = np.iinfo(dtype), np.arange(300.0)
    odd = [
        n
        for n in (0, 7, 255, -1, -301, 2**32 + 1, -(2**32), 2**63 + 5)
        if info.min <= n <= info.max
    ]
    at = np.resize(np.array([*odd, info.max, info.min], dtype), 100)

    def lookup(implementation):
        return lambda table, at: jg.take(table, at, mode=mode, implementation=implementation) * at

    with engines.generating_at_any_cost():
        got, _ = both(lookup(None), table, at)
    assert_array_equal(got, lookup("ffi")(table, at))


def test_a_table_beyond_32_bits_gets_wide_addresses(x64):
    table = jax.ShapeDtypeStruct((2**17, 2**16), np.uint8)
    at = jax.ShapeDtypeStruct((50_000, 2), np.int32)
    with engines.generating_at_any_cost():
        text = (
            jax.jit(jg.accelerate(lambda t, at: t[at[:, 0], at[:, 1]] + 1))
            .lower(table, at)
            .as_text()
        )
    assert re.search(r"mul <\d+ x i64> %[\w.]+, splat \(i64 65536\)", text)


def test_equal_loops_compile_once_and_are_freed_with_their_executables():
    def layers(p, cells):
        return [read(p | {"x": p["x"].cumsum(n)}, cells).cumsum() for n in (0, 1)]

    jax.clear_caches()
    gc.collect()
    before = set(llvm.alive)
    with mock.patch.object(llvm, "Compiled", wraps=llvm.Compiled) as compiling:
        programs = [
            jax.jit(jg.accelerate(f)).lower(*ARGS).compile()
            for f in (layers, lambda *a: layers(*a)[0])
        ]
    assert programs[0].as_text().count(f'target="{llvm.TARGET}"') == 2
    assert compiling.call_count == len(set(llvm.alive) - before) == 1
    del programs, compiling
    jax.clear_caches()
    gc.collect()
    for _ in range(200):  # XLA may free an executable on another thread, a little later
        time.sleep(0.01 * (not set(llvm.alive) <= before))
    assert set(llvm.alive) <= before


def test_several_threads_compile_and_run_at_once():
    results, expected = {}, read(*ARGS)

    def run(n):
        results[n] = jax.jit(jg.accelerate(lambda *args: read(*args) + n))(*ARGS) - n

    threads = [threading.Thread(target=run, args=(n,)) for n in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert_close(list(results.values()), [expected] * 4)


LATER = """
import pickle, sys, jax, numpy as np, jaxgather
from jax.experimental import serialize_executable
assert "llvmlite" not in sys.modules
serialized, args, expected = pickle.load(open(sys.argv[1], "rb"))
loaded = serialize_executable.deserialize_and_load(*serialized, execution_devices=jax.devices()[:1])
assert np.array_equal(loaded(*args), expected) and "llvmlite" in sys.modules

jax.config.update("jax_compilation_cache_dir", sys.argv[2])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
fn = lambda t, at: (t[at] * at).sum(1)
table, at = np.arange(99), np.arange(400_000).reshape(-1, 4) % 99
for _ in range(2):
    jax.clear_caches()
    hits.clear()
    program = jax.jit(jaxgather.accelerate(fn)).lower(table, at).compile()
    assert "jaxgather_loops" in program.as_text()
    assert np.array_equal(program(table, at), fn(table, at))
print(any(hits))
"""


def test_from_a_serialized_executable_and_the_persistent_cache(tmp_path):
    program = jax.jit(jg.accelerate(read)).lower(*ARGS).compile()
    assert llvm.TARGET in program.as_text()
    saved = serialize_executable.serialize(program), *jax.device_get((ARGS, program(*ARGS)))
    (tmp_path / "program").write_bytes(pickle.dumps(saved))
    printed = processes.python("-c", LATER, tmp_path / "program", tmp_path, JAX_PLATFORMS="cpu")
    assert printed.split() == ["True"]


def test_without_llvmlite_the_work_stays_on_xla_and_explain_says_why():
    llvm.why_missing.cache_clear()
    try:
        with mock.patch.dict(sys.modules, {"llvmlite.binding": None}):
            ours = jg.accelerate(lambda *args: read(*args))
            assert "llvmlite cannot be loaded" in jg.explain(ours, *ARGS)
            assert not engines.generated_calls(ours, *ARGS)
            assert_close(jax.jit(ours)(*ARGS), read(*ARGS))
    finally:
        llvm.why_missing.cache_clear()


def test_a_function_that_the_c_library_lacks_ends_the_region():
    def fn(p, cells):
        return jnp.sin(read(p, cells))

    with mock.patch.object(llvm, "_functions", return_value={}):
        report = jg.explain(jg.accelerate(fn), *ARGS)
        assert_close(*both(fn, *ARGS))
    assert re.search("ends: +at sin, \\S*test_running.py:.*no vector form of sinf", report)


def test_a_call_with_the_wrong_buffers_is_refused():
    (code,) = codes_of(read)
    tasks, sizes = (np.array(x, np.int64) for x in (code.tasks, code.sizes))
    call = jax.ffi.ffi_call(llvm.TARGET, jax.ShapeDtypeStruct((3,), np.float32))
    with pytest.raises(Exception, match="a buffer has the wrong size"):
        call(
            *[jnp.zeros(3)] * (len(sizes) - 1), code=code.text, tasks=tasks, sizes=sizes
        ).block_until_ready()


def codes_of(fn):
    with mock.patch.object(llvm.Code, "lower", autospec=True, side_effect=llvm.Code.lower) as lower:
        jax.jit(jg.accelerate(lambda *args: fn(*args))).lower(*ARGS)
    return [call.args[0] for call in lower.call_args_list]


def test_the_code_compiles_to_arms_vectors():
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    machine = llvmlite.binding.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    with mock.patch.object(llvm.platform, "machine", return_value="aarch64"):
        codes = codes_of(with_gradients(lambda *args: jnp.tanh(read(*args)).astype("float16")))
    text = "".join(machine.emit_assembly(llvmlite.binding.parse_assembly(x.text)) for x in codes)
    assert re.search(r"fmul\s+v\d+\.4s", text)
    assert not re.search(r"\bbl\s", text)  # it calls nothing that might be missing
