"""Random calls on arrays in random layouts under Auto axes, each beside plain JAX."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_array_equal

import jaxgather as jg
from tests import engines, h100

ROWS = lax.ScatterDimensionNumbers((2,), (0,), (0,))
SEGMENTS = 12


def _rows(t, i):
    return t.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False)


# Ours and plain JAX, on a table [rows, width], indices [batch, bag] and weights like the indices.
CALLS = {
    "take": (
        lambda t, i, w, **k: jg.take(t, i, 0, fill_value=3, **k),
        lambda t, i, w: jnp.take(t, i, 0, fill_value=3),
    ),
    "columns": (
        lambda t, i, w, **k: jg.take(t, i[:, 0], 1, mode="clip", **k),
        lambda t, i, w: jnp.take(t, i[:, 0], 1, mode="clip"),
    ),
    "along": (
        lambda t, i, w, **k: jg.take_along_axis(w, i % 4, 1, **k),
        lambda t, i, w: jnp.take_along_axis(w, i % 4, 1),
    ),
    "points": (
        lambda t, i, w, **k: jg.index(t, (i, i // 2), mode="clip", **k),
        lambda t, i, w: t.at[i, i // 2].get(mode="clip"),
    ),
    "windows": (
        lambda t, i, w, **k: jg.gather_windows(t, jnp.abs(i[:, :1]), (2, t.shape[1]), **k),
        lambda t, i, w: lax.gather(
            t,
            jnp.abs(i[:, :1]),
            lax.GatherDimensionNumbers((1, 2), (), (0,)),
            (2, t.shape[1]),
            mode="clip",
        ),
    ),
    "bags": (
        lambda t, i, w, **k: jg.gather_sum(t, i, w, wrap_negative_indices=False, **k),
        lambda t, i, w: (_rows(t, i) * w[..., None]).sum(1),
    ),
    "scatter": (
        lambda t, i, w, **k: jg.scatter_add(t, i[..., None], w[..., None] + t[0], ROWS, **k),
        lambda t, i, w: lax.scatter_add(t, i[..., None], w[..., None] + t[0], ROWS),
    ),
    "segment_sum": (
        lambda t, i, w, **k: jg.segment_sum(w, i[:, 0], SEGMENTS, **k),
        lambda t, i, w: jax.ops.segment_sum(w, i[:, 0], SEGMENTS),
    ),
    "ragged": (
        lambda t, i, w, **k: jg.gather_reduce(
            t,
            i[:, 0],
            w[:, 0],
            segment_ids=i[:, 1] // 2,
            num_segments=SEGMENTS,
            wrap_negative_indices=False,
            **k,
        ),
        lambda t, i, w: jax.ops.segment_sum(_rows(t, i[:, 0]) * w[:, :1], i[:, 1] // 2, SEGMENTS),
    ),
    "dots": (
        lambda t, i, w, **k: jg.gather_dot(t, i, t, i // 2, wrap_negative_indices=False, **k),
        lambda t, i, w: (_rows(t, i) * _rows(t, i // 2)).sum(-1),
    ),
}


def traffic(compiled):
    """The bytes that the collectives deliver to one device."""
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    total = 0
    for types in re.findall(rf"= (.*?) (?:{names})(?:-done)?\(", compiled.as_text()):
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types):
            total += int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
    return total


class Case(NamedTuple):
    name: str
    mesh_shape: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]  # of the table and of the indices
    specs: tuple[P, P]
    has_gradient: bool


def draw(random):
    mesh_shape = random.choice([(4, 1), (2, 2), (2, 2)])

    def spec():
        names = random.choice([[], [], ["x"], ["x"], ["y"], [("x", "y")], ["x", "y"], ["y", "x"]])
        entries = [*names, None, None][:2]
        return P(*entries[:: random.choice([1, 1, -1])])

    odd = random.random() < 0.3
    sizes = [random.choice(each) for each in ((16, 400), (8, 32), (8, 120), (4, 8))]
    rows, width, batch, bag = (n + odd * random.randrange(4) for n in sizes)
    shapes = (rows, width), (batch, bag)
    return Case(
        random.choice(list(CALLS)), mesh_shape, shapes, (spec(), spec()), random.random() < 0.6
    )


def program(case, call, mesh):
    """Its arguments have sizes that any mesh divides, and it cuts them down."""

    def fn(t, i, w):
        def placed(x, n):
            x = x[: case.shapes[n][0], : case.shapes[n][1]]
            sharding = mesh and NamedSharding(mesh, case.specs[n])
            return lax.with_sharding_constraint(x, sharding) if mesh else x

        t, i, w = placed(t, 0), placed(i, 1), placed(w, 1)
        if not case.has_gradient:
            return (call(t, i, w),)
        result, backward = jax.vjp(lambda t, w: call(t, i, w), t, w)
        return result, *(placed(x, n) for n, x in enumerate(backward(result % 3)))

    return fn


def check(case, platform="cpu", implementation=None):
    """Returns whether anything ran natively."""
    rng, (ours, plain) = np.random.default_rng(0), CALLS[case.name]
    table, picks = ([-(-n // 4) * 4 for n in shape] for shape in case.shapes)
    args = (
        np.float32(rng.integers(-3, 4, table)),
        rng.integers(-2, table[0] + 2, picks, np.int32),
        np.float32(rng.integers(-2, 3, picks)),
    )
    devices = jax.devices("cpu") if platform == "cpu" else h100.devices(4)
    mesh = jax.sharding.Mesh(
        np.reshape(devices, case.mesh_shape), ("x", "y"), axis_types=(AxisType.Auto,) * 2
    )
    shardings = [NamedSharding(mesh, case.specs[n]) for n in (0, 1, 1)]
    types = [jax.typeof(x) for x in args]
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s)
        for x, s in zip(types, shardings, strict=True)
    ]

    def compiled(call):
        jitted = jax.jit(program(case, call, mesh), keep_unused=True)
        return jitted.lower(*types).compile(None if platform == "cpu" else h100.OPTIONS)

    made = compiled(lambda *a: ours(*a, implementation=implementation))
    assert 'target="jaxgather_split"' not in made.as_text()
    if platform == "cpu":
        expected = jax.jit(program(case, plain, None))(*args)
        for got, want in zip(made(*jax.device_put(args, tuple(shardings))), expected, strict=True):
            assert_array_equal(got, want, str(case))
    is_native = bool(engines.native_calls(made.as_text()))
    # On XLA, these three exchange indices or rows at other points than their plain forms do.
    if implementation is None and (is_native or case.name not in ("columns", "ragged", "dots")):
        sent, most = traffic(made), traffic(compiled(plain))
        assert sent <= most, (case, is_native, sent, most)
    return is_native
