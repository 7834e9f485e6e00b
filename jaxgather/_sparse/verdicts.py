"""Labels each leaf's gradient in the jaxpr as sparse or dense, for `explain` to show."""

import dataclasses
import json

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._sparse.analysis import Dense
from jaxgather._sparse.rows import SparseRows
from jaxgather._tracing import wording

_PREFIX = "jaxgather gradient "


def labelled(
    gradient: jax.Array | SparseRows, name: str, dense: Dense | None
) -> jax.Array | SparseRows:
    """The same gradient, passed through an identity equation whose name holds the label."""
    leaf = f"{name or 'argument'}:{wording.typed(gradient)}"
    if isinstance(gradient, SparseRows):
        line = "sparse", f"{leaf}(up to {wording.counted(len(gradient.indices), 'row')})"
        values = checkpoint_name(gradient.values, _PREFIX + json.dumps(line))
        return dataclasses.replace(gradient, values=values)
    assert dense is not None
    where = "" if dense.source is None else f"({wording.source(dense.source)})"
    return checkpoint_name(gradient, _PREFIX + json.dumps((f"dense: {dense.reason}", leaf + where)))


def verdict_of(eqn: JaxprEqn) -> list[str] | None:
    """The verdict and the leaf, if `labelled` made the equation."""
    name = eqn.params["name"] if eqn.primitive is ops.name else ""
    return json.loads(name.removeprefix(_PREFIX)) if name.startswith(_PREFIX) else None
