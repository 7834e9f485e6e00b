"""Work around lookups and scatters at computed places, under `accelerate`, in 32 and 64 bits."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgather as jg
from benchmarks.workloads import Workload, accelerated, gradient_of, ids, values

CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))
PRIMES = np.uint32([1, 2654435761, 805459861])


def _cloud(x: Any) -> tuple[Any, Any]:
    corners = jnp.floor(x)[:, None] + CORNERS
    return corners.astype(int), (1 - jnp.abs(x[:, None] - corners)).prod(-1)


def _hash_grid(tables: Any, x: Any) -> Any:
    def level(table: Any, scale: Any) -> Any:
        corners, weights = _cloud(x * scale)
        i, j, k = jnp.unstack(corners.astype(np.uint32) * PRIMES, axis=-1)
        return (table[(i ^ j ^ k) % len(table)] * weights[..., None]).sum(1)

    return jax.vmap(level, out_axes=1)(tables, 16 * 1.38 ** jnp.arange(len(tables)))


def _vector_field(field: Any, x: Any) -> Any:
    corners, weights = _cloud(x * len(field))
    return (field[*jnp.unstack(corners % len(field), axis=-1)] * weights[..., None]).sum(1)


def _warp(image: Any, flow: Any) -> Any:
    at = jnp.moveaxis(jnp.indices(image.shape[:2]), 0, -1) + 5 * flow
    taps = jg.gather_windows(image, jnp.floor(at).astype(int), (2, 2, 3), mode="edge")
    down, across = (jnp.stack([1 - t, t], -1) for t in jnp.unstack(at % 1, axis=-1))
    return (taps * down[..., :, None, None] * across[..., None, :, None]).sum((2, 3))


def _assembly(elements: int) -> Workload:
    """Each element adds its 8x8 matrix to entries near its own, in the values of a CSR matrix."""

    def inputs() -> tuple[Any, ...]:
        entries = 27 * jnp.arange(elements)[:, None, None] + ids(50_000, (8, 8))
        return _floats(elements), _floats(8, 8), entries % (27 * elements)

    def assemble(scales: Any, matrix: Any, entries: Any) -> Any:
        return jnp.zeros(27 * elements).at[entries].add(scales[:, None, None] * matrix)

    return accelerated("element assembly", inputs, assemble)


def _sparse_product(rows: int) -> Workload:
    def inputs() -> tuple[Any, ...]:
        columns = ids(rows, (20 * rows,)).astype(int)
        return _floats(rows), _floats(20 * rows), jnp.arange(20 * rows) // 20, columns

    def product(x: Any, data: Any, row: Any, column: Any) -> Any:
        return jax.ops.segment_sum(data * x[column], row, rows, indices_are_sorted=True)

    return accelerated("sorted COO times a vector", inputs, product)


def _back_projection(sinogram: Any, angles: Any) -> Any:
    """A sum over the leading axis, of two lookups for each view and pixel."""
    across, view = jnp.arange(256) - 128, jnp.arange(len(angles))[:, None, None]
    # The places are exact, or plain JAX would take a cell and its weight from two roundings.
    down, along = (jnp.round(45 * wave(angles)) / 64 for wave in (jnp.cos, jnp.sin))
    place = 180 + down[view] * across[:, None] + along[view] * across
    cell = jnp.floor(place).astype(int)
    left, right = sinogram[view, cell], sinogram[view, cell + 1]
    return (left + (right - left) * (place - cell)).sum(0)


def _polarised(maps: Any, pixels: Any, weights: Any, angles: Any) -> Any:
    """The points lie on the last axis."""
    intensity, q, u = (maps[:, pixels] * weights).sum(1)
    return intensity + q * jnp.cos(angles) + u * jnp.sin(angles)


def _depth_buffer(points: Any) -> Any:
    return jnp.ones((512, 512)).at[*(points[:, :2] * 512).astype(int).T].min(points[:, 2])


def _floats(*shape: int) -> jax.Array:
    """In [0, 1), and of 64 bits if those are on."""
    return (values(shape).astype(float) + values(shape) / 256 + 2) % 1


def workloads(s: int) -> list[Workload]:
    usual = [
        accelerated(
            "hash grid, gradient",
            lambda: (_floats(16, 2**17, 2), _floats(32_768 * s, 3)),
            gradient_of(_hash_grid),
        ),
        accelerated(
            "vector field, at an odd number of points",
            lambda: (_floats(64, 64, 64, 3), _floats(400_000 * s + 1, 3)),
            _vector_field,
        ),
        accelerated(
            "warp by windows", lambda: (_floats(512 * s, 512, 3), _floats(512 * s, 512, 2)), _warp
        ),
        _assembly(85_000 * s),
        _sparse_product(200_000 * s),
    ]
    others = [
        accelerated(
            "back projection",
            lambda: (_floats(180 * s, 363), 3 * _floats(180 * s)),
            _back_projection,
        ),
        accelerated(
            "polarised maps, gradient",
            lambda: (
                _floats(3, 800_000),
                ids(800_000, (4, 500_000 * s)),
                _floats(4, 500_000 * s),
                _floats(500_000 * s),
            ),
            gradient_of(_polarised),
        ),
        accelerated("depth buffer", lambda: (_floats(2_000_000 * s, 3),), _depth_buffer),
        accelerated(
            "histogram",
            lambda: (_floats(2_000_000 * s),),
            lambda x: jnp.histogram(x, 64, (0, 1))[0],
        ),
    ]
    return [
        *usual,
        *others,
        *(dataclasses.replace(x, name=f"{x.name}, 64-bit", x64=True) for x in usual),
    ]
