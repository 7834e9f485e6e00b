"""The exported programs that tests/stored holds, which every release must still run.

`python -m tests.artifacts` writes those that are missing. Never replace one that is there.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgather as jg

FOLDER = Path(__file__).parent / "stored"
VERSIONS = (1, 2)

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


def path_of(platform, version=VERSIONS[-1]):
    return FOLDER / f"v{version}_{platform}.jaxexport"


def export(platform):
    native = jax.jit(functools.partial(program, implementation="ffi"))
    return jax.export.export(native, platforms=[platform])(TABLE, PICKS)


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # no file paths in the artifact
    FOLDER.mkdir(exist_ok=True)
    for name in ("cpu", "cuda"):
        if not path_of(name).exists():
            path_of(name).write_bytes(export(name).serialize())
