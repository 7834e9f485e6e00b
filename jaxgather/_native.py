"""The native path: a job as custom calls."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather import _encoding
from jaxgather._access import Arrays, Job
from jaxgather._backends import Backend


def custom_call(
    target: str, words: list[int], results: Sequence[Any], args: Sequence[Any], in_place: bool
) -> Sequence[jax.Array]:
    """With `in_place`, the last argument becomes the first result."""
    aliases = {len(args) - 1: 0} if in_place else None
    call = jax.ffi.ffi_call(target, list(results), input_output_aliases=aliases)
    return call(*args, plan=np.array(words, np.int64))


def sorted_sizes(job: Job, backend: Backend, words: list[int]) -> Sequence[int] | None:
    """Entries, phases and workspace bytes if the rows must be sorted; empty if too many."""
    if backend.family == "cuda" and job.output == "operand":
        return backend.module.sorted_sizes(words)
    return None


def run(job: Job, arrays: Arrays[Any], backend: Backend, words: list[int]) -> jax.Array:
    selectors = [*arrays.indices]
    if arrays.mask is not None:
        selectors.append(arrays.mask)
    if arrays.weights is not None:
        selectors.append(arrays.weights.astype(_encoding.kernel_sum_dtype(job, arrays)))
    dense: Any = arrays.dense
    if job.output == "weights":
        dense = jnp.conj(dense)  # Re(a * b) is the real dot product of a and conj(b)
    data = [array for array in (arrays.operand, dense, arrays.base) if array is not None]
    result, in_place = jax.ShapeDtypeStruct(job.shape, job.dtype), arrays.base is not None

    sizes = sorted_sizes(job, backend, words)
    if sizes is None:
        target = _encoding.target_of(job)
        made = custom_call(target, words, [result], [*selectors, *data], in_place)[0]
        return _in_own_buffer(made) if backend.family == "cuda" else made

    entries, phase_count, workspace_bytes = sizes
    wanted = [jax.ShapeDtypeStruct((n,), np.uint32) for n in (entries, phase_count)]
    keys, phases = custom_call(_encoding.SCATTER_KEYS, words, wanted, selectors, False)
    keys, order = lax.sort((keys, lax.iota(np.uint32, entries)), num_keys=1, is_stable=True)
    workspace = jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)
    args = [*selectors, keys, phases, order, *data]
    made, _ = custom_call(_encoding.SCATTER_SORTED, words, [result, workspace], args, in_place)
    return _in_own_buffer(made)


def _in_own_buffer(result: jax.Array) -> jax.Array:
    """Keeps XLA:GPU from writing a custom call's result straight into a slice of a larger array.

    It does that even if the call also reads that array, as in `x.at[1].set(take(x[1], i))`.
    """
    return lax.optimization_barrier(result)
