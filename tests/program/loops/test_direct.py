"""A direct call on short rows of a small table gets a loop that is made for its shape."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxgather as jg
from tests import engines, guarded

RNG = np.random.default_rng(0)
TABLE = RNG.integers(-3, 4, (90, 70)).astype(np.float32)
WILD = np.int32([2**31 - 1, -(2**31), -91, 90])
IDS = np.concatenate([RNG.integers(-95, 95, 79_996, np.int32), WILD])

pytestmark = pytest.mark.usefixtures("cpu")

CALLS = {
    **{
        f"take {n}, {mode}": lambda t, i, n=n, m=mode, **k: jg.take(t[:, :n], i, 0, mode=m, **k)
        for mode in ("fill", "clip", "wrap")
        for n in (2, 3)
    },
    **{
        f"windows, {mode}": lambda t, i, mode=mode, **k: jg.gather_windows(
            t, i.reshape(-1, 2), (3, 3), mode=mode, mask=i[::2] % 5 > 0, **k
        )
        for mode in ("pad", "edge", "wrap")
    },
    "bags": lambda t, i, **k: jg.gather_sum(
        t[:, :24], i.reshape(-1, 20), t[0, :20], mask=i.reshape(-1, 20) != 3, **k
    ),
    "segments": lambda t, i, **k: jg.segment_sum(jnp.resize(t, (len(i), 5)), i, 80, **k),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CALLS)
def test_it_and_its_gradient_agree_with_the_kernels(name, dtype):
    def run(table, ids, **options):
        result, backward = jax.vjp(lambda table: CALLS[name](table, ids, **options), table)
        return result, *backward(jnp.ones_like(result))

    args = TABLE.astype(jnp.dtype(dtype)), IDS
    on_kernels = functools.partial(run, implementation="ffi")
    assert not engines.generated_calls(on_kernels, *args)
    with guarded.guard_pages():
        assert "generated loops" in jg.explain(run, *args)
        got = jax.jit(run)(*args)
    for a, b in zip(got, jax.jit(on_kernels)(*args), strict=True):
        assert_array_equal(np.float32(a), np.float32(b))


@pytest.mark.parametrize(("width", "has_loop"), [(5, True), (17, False), (24, True)])
def test_a_row_must_be_whole_vectors_or_part_of_one(width, has_loop):
    calls = engines.generated_calls(jg.gather_sum, TABLE[:, :width], IDS.reshape(-1, 20))
    assert bool(calls) == has_loop


@pytest.mark.parametrize("width", [2, 3, 7, 8])
@pytest.mark.parametrize("level", sorted({"avx2", "avx512"} & {*engines.CPU.levels()}))
def test_copies_of_three_to_seven_numbers_need_avx512(level, width):
    with engines.using(f"cpu/default/{level}"):
        calls = engines.generated_calls(lambda t, i: jg.take(t, i, 0), TABLE[:, :width], IDS)
    assert bool(calls) == (level == "avx512" or width in (2, 8))


def test_a_hub_does_not_drift():
    terms, ids = np.full((1_000_000, 3), 1e-6, np.float32), RNG.integers(0, 10, 1_000_000) // 9
    fn = functools.partial(jg.segment_sum, num_segments=5000)
    assert engines.generated_calls(fn, terms, ids)
    assert abs(jax.jit(fn)(terms, ids)[0, 0] - (ids == 0).mean()) < 1e-6


def test_each_shard_gets_one_and_an_export_none():
    fn = CALLS["windows, edge"]
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    split = jax.shard_map(fn, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    assert engines.generated_calls(split, TABLE, IDS)
    exported = jax.export.export(jax.jit(fn), platforms=["cpu"])(TABLE, IDS)
    assert "custom_call" not in exported.mlir_module()
    assert_array_equal(jax.jit(split)(TABLE, IDS), exported.call(TABLE, IDS))
