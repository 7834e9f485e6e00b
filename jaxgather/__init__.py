"""Fast, drop-in gathers and scatter-adds for JAX."""

from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers

from jaxgather._accelerate import accelerate
from jaxgather._explain import explain
from jaxgather._index import index
from jaxgather._lax import gather, scatter_add
from jaxgather._sum import gather_sum
from jaxgather._take import gather_elements, take, take_along_axis
from jaxgather._windows import gather_windows

__all__ = [
    "GatherDimensionNumbers",
    "GatherScatterMode",
    "ScatterDimensionNumbers",
    "accelerate",
    "explain",
    "gather",
    "gather_elements",
    "gather_sum",
    "gather_windows",
    "index",
    "scatter_add",
    "take",
    "take_along_axis",
]
