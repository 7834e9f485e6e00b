"""Asks which of JAX's transformations are active, and traces as they do."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
from jax.core import Tracer
from jax.extend import core
from jax.extend.core import Jaxpr

from jaxgather._compat.optional import optional


def is_mapped_here(value: object) -> bool:
    """Whether it differs between the members of the innermost `vmap`."""
    is_own = is_traced_here(value)
    return is_own and getattr(value, "batch_dim", None) is not None


if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr
else:
    # Newer versions have one class for both, and this name only as an alias.
    ClosedJaxpr = optional("jax.extend.core", "ClosedJaxpr") or Jaxpr

# From JAX 0.11, `jit(inline=True)` waits until lowering, where a function cannot see its caller.
INLINE_WHILE_TRACING: bool = getattr(optional("jax", "Inline"), "JAX_EARLY", True)


def without_constants(program: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, which takes its constants as its first arguments."""
    body: Any = program if isinstance(program, Jaxpr) else program.jaxpr
    if body is program:
        return cast(Any, body).with_consts(())
    inputs, unnamed = [*body.constvars, *body.invars], body.debug_info._replace(arg_names=None)
    return ClosedJaxpr(body.replace(constvars=[], invars=inputs, debug_info=unnamed), ())


def is_traced_here(value: object) -> bool:
    """Whether it is a tracer of the innermost trace."""
    return isinstance(value, Tracer) and value._trace is core.find_top_trace(())


def are_of_one_trace(a: jax.Array, b: jax.Array) -> bool:
    """Whether both are tracers of the same trace, or both are concrete."""
    return getattr(a, "_trace", None) is getattr(b, "_trace", None)


def _open_traces(kind: str) -> Iterator[Any]:
    trace = core.find_top_trace(())
    while trace is not None:
        if type(trace).__name__ == kind:
            yield trace
        trace = getattr(trace, "parent_trace", None)


def is_being_compiled() -> bool:
    """Whether operations are being staged, by `jit` or the like, and not run one by one."""
    return any(True for _ in _open_traces("DynamicJaxprTrace"))


def is_being_mapped() -> bool:
    """Whether a `vmap` will batch the operations that are bound now."""
    return any(True for _ in _open_traces("BatchTrace"))


class Transformations(NamedTuple):
    """What will be done to the operations that are bound now."""

    scan: bool = False
    derivatives: int = 0
    transpose: bool = False  # by `linear_transpose`, which runs no rule for a derivative


def open_transformations() -> Transformations:
    purposes = {trace.frame.debug_info.traced_for for trace in _open_traces("DynamicJaxprTrace")}
    derivatives = [*_open_traces("JVPTrace"), *_open_traces("LinearizeTrace")]
    return Transformations(
        not purposes.isdisjoint(("scan", "fori_loop")),
        len(derivatives),
        "linear_transpose" in purposes or any(True for _ in _open_traces("JaxprTrace")),
    )


def mapped_size() -> int:
    """The product of the sizes of the enclosing `vmap`s, leaving out symbolic and empty ones."""
    sizes = (trace.axis_data.size for trace in _open_traces("BatchTrace"))
    return math.prod(size for size in sizes if isinstance(size, int) and size)


def is_eager() -> bool:
    """Whether no transformation at all is active."""
    return type(core.find_top_trace(())).__name__ == "EvalTrace"


def tracking_varying_axes(tracks: bool) -> contextlib.AbstractContextManager[None]:
    """A context that, if `tracks`, traces operations as a `shard_map` with `check_vma` does."""
    setting = optional("jax._src.config", "_check_vma")
    return setting(True) if tracks and setting is not None else contextlib.nullcontext()


def jitted_like(
    jitted: object, wrap: Callable[[Callable[..., object]], Callable[..., object]]
) -> Callable[..., Any] | None:
    """Given `jax.jit(f, **options)`, returns `jax.jit(wrap(f), **options)`. Otherwise None."""
    make = optional("jax._src.pjit", "_cpp_pjit")
    options = getattr(jitted, "_jit_info", None)
    if make is None or options is None or type(jitted).__name__ != "PjitFunction":
        return None
    return make(wrap(cast(Any, jitted)._fun), options)
