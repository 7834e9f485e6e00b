"""The exported programs that tests/stored holds, which every release must still run.

`python -m tests.artifacts` writes those that are missing. Never replace one that is there.
"""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgather as jg
from tests import engines

FOLDER = Path(__file__).parent / "stored"

TABLE = (np.arange(240).reshape(20, 12) % 7 - 3).astype(jnp.bfloat16)
PICKS = (np.arange(80, dtype=np.int32).reshape(20, 4) * 7) % 29 - 5


def program(table, picks, implementation):
    """Every target, and every field of the plan."""
    keep, options = picks != 2, {"implementation": implementation}

    def forward(table, weights):
        return (
            jg.take(table, picks, 0, fill_value=5, mask=keep, **options),
            jg.take_along_axis(table, picks.astype(np.int8), 1, "clip", **options),
            jg.gather_windows(table, picks[:, :2], (2, 3), mode="wrap", **options),
            jg.gather_windows(table, picks[:, :2], (2, 5), mode="fill", fill_value=1, **options),
            jg.gather_sum(table, picks, weights, mask=keep, **options),
        )

    results, backward = jax.vjp(forward, table, picks.astype(np.float32) % 2)
    rows = jg.ScatterDimensionNumbers((1,), (0,), (0,))
    return *results, *backward(results), jg.scatter_add(table, picks[:, :1], table, rows, **options)


def ragged_program(table, picks, implementation):
    """Every role, attribute and reduction that segments add."""
    ids, offsets, options = (
        picks[:, 1],
        jnp.array([1, 4, 4, 19]),
        {"implementation": implementation},
    )

    def forward(table, weights):
        heads, slots = table.reshape(20, 3, 4), picks[:, 0]
        return (
            jg.gather_reduce(heads, slots, weights[..., None], offsets=offsets, **options),
            jg.gather_reduce(
                table, slots, segment_ids=ids, num_segments=9, reduce="max", **options
            ),
            jg.gather_reduce(table, picks, reduce="min", **options),
            jg.gather_dot(table, picks, table, ids[:, None], **options),
        )

    weights = picks[:, :3].astype(np.float32) % 2
    results, backward = jax.vjp(forward, table, weights)
    cotangents = jax.tree.map(jnp.ones_like, results)
    return (
        *forward(table, weights),
        *backward(cotangents),
        jg.segment_sum(table, ids, 9, True, **options),
    )


def sparse_program(table, picks, implementation):
    """A scatter with a capacity."""

    def loss(table):
        weights = picks.astype(np.float32) % 2
        return jg.gather_sum(table, picks, weights, implementation=implementation).sum()

    gradient = jg.value_and_sparse_grad(loss)(table)[1]
    return gradient.indices, gradient.values


def tuned_program(table, picks, implementation):
    """A call for each of `TUNED_KERNELS`."""
    options = {"implementation": implementation}
    return (
        jg.take(table, picks, 0, fill_value=5, **options),
        jg.gather_sum(jnp.tile(table, 8), picks, **options),
        jg.segment_sum(picks, picks[:, 1], 9, **options),
        jg.take_along_axis(table, picks, 1, "clip", **options),
    )


def unsorted_program(table, picks, implementation):
    """On CPU, a call for each of `UNSORTED_KERNELS`."""
    ids, options = picks[:, 1], {"implementation": implementation}
    return (
        jg.gather_reduce(table, picks[:, 0], segment_ids=ids, num_segments=9, **options),
        jg.segment_sum(table, ids, 9, True, **options),
        jg.segment_sum(table, ids, 900, True, **options),
    )


def reducers_program(table, picks, implementation):
    """Ragged calls with no index, the positions of winners, and on CPU products."""
    ids, options = picks[:, 1], {"implementation": implementation}
    offsets = jnp.array([1, 4, 4, 19])
    products = jax.lax.platform_dependent(
        cpu=lambda: jg.segment_reduce(table, ids, 9, reduce="prod", **options),
        default=lambda: jg.segment_reduce(table, ids, 9, reduce="prod", implementation="xla"),
    )
    sums, backward = jax.vjp(lambda x: jg.segment_reduce(x, offsets=offsets, **options), table)
    return (
        products,
        sums,
        *backward(sums),
        jg.segment_reduce(table, ids, 9, reduce="argmin", **options),
    )


UNSORTED_KERNELS = tuple(f"sums by segment, else by {x}" for x in ("tile", "section", "bucket"))

# Only `autotune` picks these.
TUNED_KERNELS = (
    "direct loads, each index once",
    "bag sums, each index once",
    "atomic sums, merged in each warp",
    "direct loads, eight in flight",
)

# By the start of the file's name.
PROGRAMS = {
    "v1": program,
    "v2": program,
    "v2_ragged": ragged_program,
    "v2_reducers": reducers_program,
    "v2_sparse": sparse_program,
    "v2_tuned": tuned_program,
    "v2_unsorted": unsorted_program,
}


def path_of(platform, name):
    return FOLDER / f"{name}_{platform}.jaxexport"


def export(platform, name):
    native = jax.jit(functools.partial(PROGRAMS[name], implementation="ffi"))
    return jax.export.export(native, platforms=[platform])(TABLE, PICKS)


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # no file paths in the artifact
    FOLDER.mkdir(exist_ok=True)
    for platform, name in itertools.product(("cpu", "cuda"), PROGRAMS):
        if not path_of(platform, name).exists():
            with engines.using("cuda", TUNED_KERNELS if name == "v2_tuned" else ()):
                path_of(platform, name).write_bytes(export(platform, name).serialize())
