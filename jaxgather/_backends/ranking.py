"""Finds the distinct rows of a compact job by XLA's sort, for the XLA and CUDA back ends."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job


def ranked(job: Job, inputs: Inputs[jax.Array]) -> tuple[jax.Array, Inputs[jax.Array]]:
    """The distinct rows, and the inputs in their order, with places among them as the indices."""
    count, rows = np.int32(job.access.table_shape[0]), inputs.indices[0].ravel()
    ids = inputs["segment_ids"].ravel()
    counts = (rows >= 0) & (rows < count) & (ids >= 0) & (ids < len(inputs["dense"]))
    keys = jnp.where(counts, rows, count).astype(np.uint32)
    keys, order = lax.sort((keys, lax.iota(np.uint32, len(keys))), num_keys=1, is_stable=True)
    rows = keys.astype(np.int32)
    is_first = rows != lax.pad(rows, np.int32(-1), [(1, -1, 0)])
    places = jnp.where(rows < count, lax.cumsum(is_first.astype(np.int32)) - 1, job.capacity)
    firsts = jnp.where(is_first, places, job.capacity)
    distinct = jnp.full(job.capacity, count).at[firsts].set(rows, mode="drop")
    return distinct, inputs.replace(
        indices=(places[:, None, None],),
        segment_ids=ids[order, None],
        weights=None if inputs.weights is None else inputs.weights[order],
    )
