"""A plan as the `plan` attribute of a custom call. `ffi/decode.cc` reads it.

Exported programs store these words. To change their meaning, add targets with a new version in
their names and keep the old ones.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgather._access import Arrays, Job, sum_dtype
from jaxgather._plan import Plan

GATHER = "jaxgather_gather_v1"
SCATTER_ADD = "jaxgather_scatter_add_v1"
SUM = "jaxgather_sum_v1"
DOT = "jaxgather_dot_v1"
SCATTER_KEYS = "jaxgather_scatter_keys_v1"
SCATTER_SORTED = "jaxgather_scatter_sorted_v1"

MAX_LOOPS = 16
MAX_COMPONENTS = 8

# The enums of kernels/plan.h, in order.
_TUNINGS = ("default", "general", "miniature")
_BOUNDS = ("clip", "drop", "wrap")
_TYPES = (
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float32", "float64", "bfloat16", "float16"),
    *("float8_e5m2", "float8_e4m3", "float8_e3m4", "float8_e4m3fn"),
    *("float8_e5m2fnuz", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
)
_STORED_AS = {"bool": "uint8", "complex64": "float32", "complex128": "float64"}

# Tests change this, to compare the fast kernels with the general ones on small inputs.
tuning = "default"


def target_of(job: Job) -> str:
    targets = {"gather": GATHER, "gather_sum": SUM, "scatter_add": SCATTER_ADD, "gather_dot": DOT}
    return targets[job.name]


def can_add(dtype: np.dtype) -> bool:
    return _STORED_AS.get(dtype.name, dtype.name) in _TYPES


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(_STORED_AS.get(dtype.name, dtype))


def _code(dtype: np.dtype) -> int:
    return _TYPES.index(_stored(dtype).name)


def kernel_sum_dtype(job: Job, arrays: Arrays[Any]) -> np.dtype:
    dtype = sum_dtype(_stored(job.dtype_of("dense", arrays)))
    if jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)
    return dtype


def encode(job: Job, arrays: Arrays[Any], plan: Plan) -> list[int]:
    access, table = job.access, job.dtype_of("operand", arrays)
    if job.only_copies:
        types = [table.itemsize, 0, 0, 0]
    else:
        dtypes = (table, job.dtype_of("dense", arrays), kernel_sum_dtype(job, arrays))
        types = [_stored(table).itemsize, *map(_code, dtypes)]
    patterns = b"".join(((fill or b"\0") * 16)[:16] for fill in access.fill)
    words = [
        _TUNINGS.index(tuning),
        _BOUNDS.index(access.bounds(job.output)),
        int(access.wrap_negative_indices),
        *(int(array is not None) for array in (arrays.mask, arrays.weights, arrays.base)),
        *types,
        *np.frombuffer(patterns, np.int64).tolist(),
        *(plan.table_size, plan.run, plan.bag),
        *(len(plan.loops), len(plan.components), len(arrays.indices)),
    ]
    for column in ("extent", "table", "mask", "weights"):
        words += [getattr(loop, column) for loop in plan.loops]
    for c, component in enumerate(plan.components):
        window = next((i for i, loop in enumerate(plan.loops) if loop.window_of == c), -1)
        words += [component.array, component.column, _code(arrays.indices[component.array].dtype)]
        words += [window, component.size, component.last, component.stride]
        words += [loop.indices[c] for loop in plan.loops]
    return words
