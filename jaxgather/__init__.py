"""Fast, drop-in gathers and scatter-adds for JAX."""

import os as _os

from jax.extend import source_info_util as _source_info
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers

from jaxgather._api.dot import gather_dot
from jaxgather._api.index import index
from jaxgather._api.lax import gather, scatter_add
from jaxgather._api.reduce import gather_reduce, gather_sum
from jaxgather._api.segment import segment_reduce, segment_softmax, segment_sum
from jaxgather._api.take import gather_elements, take, take_along_axis
from jaxgather._api.windows import gather_windows
from jaxgather._compiler.accelerate import accelerate
from jaxgather._compiler.chunks import derivatives as _chunk_derivatives
from jaxgather._compiler.chunks import lowering as _chunk_lowering
from jaxgather._dispatch import checks as _checks
from jaxgather._dispatch import lowering as _lowering
from jaxgather._sparse.grad import value_and_sparse_grad
from jaxgather._sparse.rows import SparseRows
from jaxgather._sparse.update import sparse_update
from jaxgather._tools.explain import explain
from jaxgather._tools.tuning.autotune import autotune

__version__ = "0.4.0"

__all__ = [
    "GatherDimensionNumbers",
    "GatherScatterMode",
    "ScatterDimensionNumbers",
    "SparseRows",
    "accelerate",
    "autotune",
    "explain",
    "gather",
    "gather_dot",
    "gather_elements",
    "gather_reduce",
    "gather_sum",
    "gather_windows",
    "index",
    "scatter_add",
    "segment_reduce",
    "segment_softmax",
    "segment_sum",
    "sparse_update",
    "take",
    "take_along_axis",
    "value_and_sparse_grad",
]

_lowering.register()
_checks.register()
_chunk_derivatives.register()
_chunk_lowering.register()
# So that the source line of a call is the user's, in `explain`, profiles and JAX's errors.
_source_info.register_exclusion(_os.path.dirname(__file__) + _os.sep)
