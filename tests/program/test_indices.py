"""Sorts and prefix sums of integers run on our kernels, with exactly JAX's results."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines

SORT, SUMS = "jaxgather_sort", "jaxgather_prefix_sums"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32"
TYPES = "bool", *INTEGERS, *FLOATS, "float64", "complex64", "complex128"
RNG = np.random.default_rng(0)
X, IDS = RNG.normal(size=20_000).astype(np.float32), RNG.integers(0, 900, 20_000, np.int32)

pytestmark = pytest.mark.usefixtures("cpu")


def odd_values(dtype, shape, seed=0):
    """Any bits, with many ties, and zeros, subnormals, infinities and NaNs of both signs."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype.kind in "bc":
        part = f"f{dtype.itemsize // 2}" if dtype.kind == "c" else "u1"
        parts = odd_values(part, (*shape, 2), seed)
        return parts.view(dtype)[..., 0] if dtype.kind == "c" else parts[..., 0] > 100
    bits = np.dtype(f"u{dtype.itemsize}")
    sign = 1 << 8 * dtype.itemsize - 1
    special = [0, 1, 2, sign - 1]
    if jnp.issubdtype(dtype, jnp.floating):
        info = jnp.finfo(dtype)
        special += [*np.array([np.inf, np.nan, info.tiny, info.max], dtype).view(bits)]
    special = np.array([int(x) | y for x in special for y in (0, sign)], bits)
    drawn = rng.integers(0, np.iinfo(bits).max, shape, bits, endpoint=True)
    return np.where(rng.random(shape) < 0.4, rng.choice(special, shape), drawn).view(dtype)


def targets(fn, *args, **options):
    text = jax.jit(fn).trace(*args).lower(**options).as_text()
    return set(re.findall(f"{SORT}|{SUMS}", text))


def assert_same(fn, *args, target=SORT):
    assert target in targets(jg.accelerate(fn), *args)
    got, expected = (jax.tree.leaves(jax.jit(x)(*args)) for x in (jg.accelerate(fn), fn))
    for a, b in zip(map(np.asarray, got), map(np.asarray, expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.itemsize < 4 and jnp.issubdtype(a.dtype, jnp.floating):  # XLA widens those
            a, b = (np.nan_to_num(x.astype(np.float32), nan=12345.0) for x in (a, b))
        assert a.tobytes() == b.tobytes()


def with_positions(*operands, axis=-1, keys=1):
    positions = lax.broadcasted_iota(np.int32, operands[0].shape, axis % operands[0].ndim)
    return lax.sort((*operands, positions), axis, num_keys=keys)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_of_key(dtype, x64):
    def fn(x):
        return with_positions(x), jnp.argsort(x, descending=True)

    assert_same(fn, odd_values(dtype, (3, 1500)))


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(
    ("shape", "axis"), [((200_003,), 0), ((2, 170_001), 1), ((700, 67), 1), ((5, 300, 7), 1)]
)
def test_several_keys_on_any_axis(shape, axis, threads):
    few = np.random.default_rng(1).integers(-2, 2, shape, np.int8)
    arrays = few, odd_values("float32", shape), odd_values("uint16", shape)
    with engines.threads(threads):
        assert_same(functools.partial(with_positions, axis=axis, keys=2), *arrays)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: i,
        lambda i: -i,
        lambda i: 0 * i - 7,
        lambda i: np.where(i % 1000, 5, i << 40),
        lambda i: (i * 7919 % 64 - 32) << 57,
        lambda i: (i * 7919 % 50_021 << 32) + 3,
        lambda i: np.float64(i * 7919 % 100 - 50),
    ],
    ids=["sorted", "reversed", "equal", "crowded", "top bits", "high word", "whole floats"],
)
def test_keys_that_differ_in_few_bits(make, x64):
    assert_same(with_positions, make(np.arange(2**17)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_prefix_sums_wrap_around(dtype, x64):
    def fn(x):
        return [lax.cumsum(x, axis, reverse) for axis in range(3) for reverse in (False, True)]

    assert_same(fn, odd_values(dtype, (70, 33, 41)), target=SUMS)


FUNCTIONS = {
    "lexsort": (lambda x, i: jnp.lexsort((x, i)), SORT),
    "unique": (lambda x, i: jnp.unique(i, True, True, True, size=1000), SORT),
    "unique rows": (lambda x, i: jnp.unique(i.reshape(-1, 2) % 9, axis=0, size=99), SORT),
    "permutation": (lambda x, i: jax.random.permutation(jax.random.key(0), x), SORT),
    "median": (lambda x, i: jnp.median(x[1:]), SORT),
    "unstable integers": (lambda x, i: jnp.sort(i, stable=False), SORT),
    "in a scan": (lambda x, i: lax.map(jnp.argsort, x.reshape(4, -1)), SORT),
    "nonzero": (lambda x, i: jnp.nonzero(x > 0, size=11_000, fill_value=-1), SUMS),
    "repeat": (lambda x, i: jnp.repeat(x, i % 3, total_repeat_length=21_000), SUMS),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_that_make_indices(name):
    assert_same(FUNCTIONS[name][0], X, IDS, target=FUNCTIONS[name][1])


@pytest.mark.parametrize(
    "around",
    [
        lambda f: jax.grad(lambda x: (f(x) * IDS).sum()),
        lambda f: lambda x: jax.jvp(f, (x,), (x * x,)),
        lambda f: lambda x: jax.vmap(f, 1)(x.reshape(100, -1)),
        lambda f: jax.grad(lambda x: jax.vmap(jax.checkpoint(f))(x.reshape(100, -1))[:, 3].sum()),
    ],
    ids=["grad", "jvp", "vmap", "all at once"],
)
def test_transformations_outside(around):
    ours, theirs = around(jg.accelerate(jnp.sort)), around(jnp.sort)
    assert targets(ours, X) == {SORT}
    jax.tree.map(assert_allclose, jax.jit(ours)(X), jax.jit(theirs)(X))


def ranks(x):
    return jnp.cumsum(jnp.argsort(x))


def test_each_shard_sorts_for_itself_but_a_sharded_axis_stays_with_xla():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    x = jax.device_put(np.tile(X, 4), jax.NamedSharding(mesh, jax.P("x")))
    assert_same(jax.shard_map(ranks, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")), x)
    assert not targets(jg.accelerate(ranks), x)
    assert_array_equal(jax.jit(jg.accelerate(ranks))(x), ranks(np.asarray(x)))


def test_devices_and_exports_keep_xlas_operations():
    fn = jg.accelerate(ranks)
    assert targets(fn, X) == {SORT, SUMS}
    for platform in ("cuda", "tpu"):
        assert not targets(fn, X, lowering_platforms=(platform,))
    assert "custom_call" not in jax.export.export(jax.jit(fn), platforms=["cpu"])(X).mlir_module()


LEFT_TO_XLA = {
    "small": (lambda x: ranks(x[:100]), None, ""),
    "short rows": (lambda x: jnp.sort(x.reshape(-1, 4)), None, ""),
    "sums of floats": (jnp.cumsum, None, ""),
    "unstable": (lambda x: jnp.argsort(x, stable=False), None, "ask for a stable sort"),
    "no signed zero": (lambda x: jnp.sort(x.astype("float8_e4m3fnuz")), None, "do not take"),
    "memory first": (ranks, 2**20, "chunk_bytes was given"),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_what_is_left_to_xla(name):
    fn, chunk_bytes, reason = LEFT_TO_XLA[name]
    fn = jg.accelerate(fn, chunk_bytes=chunk_bytes)
    assert not targets(fn, X)
    assert reason in jg.explain(fn, X)


def test_memory_is_linear():
    x = jax.ShapeDtypeStruct((10_000_000,), np.float32)
    compiled = jax.jit(jg.accelerate(jnp.argsort)).lower(x).compile()
    assert 16 * x.size <= compiled.memory_analysis().temp_size_in_bytes < 21 * x.size


def test_a_call_that_does_not_fit_its_buffers_is_refused():
    call = jax.ffi.ffi_call(SUMS, jax.typeof(IDS))
    with pytest.raises(Exception, match="do not fit"):
        call(IDS, numbers=np.int64([1, 30_000, 1]), number=np.int64(0)).block_until_ready()
