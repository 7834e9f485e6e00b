"""Opens the primitives of JAX's own libraries that hide gathers and scatters."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather import _compat
from jaxgather._api.reduce import gather_reduce
from jaxgather._backends import determinism
from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Rewrite, applied, is_plain_array, live, program_of
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.notes import Checked
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.sites import as_site, site_of, type_of


def is_expanded_on_devices(eqn: JaxprEqn) -> bool:
    """A device keeps JAX's own product, unless that breaks a promise on sums."""
    if not _compat.can_expand(eqn.primitive) or _compat.uses_cusparse(eqn.primitive):
        return False
    dtype = type_of(eqn.outvars[0]).dtype
    return determinism.is_asked_for() or sum_dtype(dtype) != dtype


def expand(is_for_devices: bool, graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Expands a library primitive into plain operations."""
    op = eqn.primitive
    expansion = _compat.expansion_of(op)
    if expansion is None or (is_for_devices and not is_expanded_on_devices(eqn)):
        return None
    # `gather_reduce` promises repeatable sums, which cost a device more.
    may_repeat = not is_for_devices or determinism.is_asked_for()
    follows_offsets = may_repeat and _is_plain_csr_product(eqn)

    def expanded(*args: jax.Array) -> jax.Array:
        if follows_offsets:
            data, columns, offsets, table = args
            return gather_reduce(table, columns, data, offsets=offsets)
        return expansion(*args, **eqn.params)

    if (rewrite := graph.rewrite(eqn, expanded, eqn.invars)) is None:
        return None
    eqns, rows, dtype = [], [], type_of(eqn.outvars[0]).dtype
    for new in map(as_site, applied([_columns_as_slices], rewrite.eqns, eqn.outvars)):
        if site := site_of(new):
            # These matrices are padded with indices out of range, which JAX does not report.
            new = site._replace(job=site.job.with_notes(checked=Checked(0))).in_place_of(new)
            # JAX's own derivatives store fewer rows, and on CPU it has a kernel for BCSR.
            is_worse = op.name.startswith("bcsr") or type_of(new.outvars[0]).ndim > 1
            rows += new.outvars * (is_worse and site.job.only_copies and site.job.dtype == dtype)
        eqns.append(new)
    return Rewrite(
        eqns, must_become_dead=rows, needs_kernel=follows_offsets and any(map(site_of, eqns))
    )


def open_indices(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Expands a `searchsorted` or a `nonzero`. They give integers, so no derivative is lost."""
    expansion = _compat.index_function_of(eqn)
    if expansion is None or not all(map(is_plain_array, types_in([eqn]))):
        return None
    rewrite = graph.rewrite(eqn, expansion, eqn.invars)
    return rewrite and Rewrite(list(map(as_site, rewrite.eqns)))


def _is_plain_csr_product(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a CSR `matrix @ dense`, whose offsets a kernel can follow as they are."""
    if not _compat.is_bcsr_product(eqn.primitive):
        return False
    data, _, _, table = map(type_of, eqn.invars)
    contracted, batch = (tuple(map(tuple, x)) for x in eqn.params["dimension_numbers"])
    is_alike = data.dtype == table.dtype == type_of(eqn.outvars[0]).dtype != bool
    return is_alike and data.ndim == 1 and (contracted, batch) == (((1,), (0,)), ((), ()))


def _columns_as_slices(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Turns BCOO's gather of its index columns into slices, since XLA would store the gather."""
    if eqn.primitive is not ops.gather:
        return None
    (table, indices), (result,) = map(type_of, eqn.invars), map(type_of, eqn.outvars)
    last, numbers = table.ndim - 1, eqn.params["dimension_numbers"]
    if numbers != lax.GatherDimensionNumbers(tuple(range(last)), (last,), (last,)):
        return None
    is_constant = not program_of(live(graph.eqns, eqn.invars[1:]), eqn.invars[1:]).invars
    if not is_constant or result.shape != table.shape or indices.ndim != 2:
        return None

    def reordered(array: jax.Array, order: jax.Array) -> jax.Array:
        starts = jnp.unstack(jnp.ravel(order))  # XLA folds them, and then the slices are static
        columns = [lax.dynamic_index_in_dim(array, start, last) for start in starts]
        return lax.concatenate(columns, last)

    return graph.rewrite(eqn, reordered, eqn.invars)
