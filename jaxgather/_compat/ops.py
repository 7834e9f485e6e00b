"""JAX's own primitives, as in `eqn.primitive is ops.mul`.

Any library may give a primitive the name of one of JAX's, so equations are compared with these
objects and never with names. A hyphen is written `_`, and a Python keyword ends in one: `ops.or_`.
"""

import functools
import sys

import jax
from jax.extend.core import Primitive, primitives

# The modules that define the primitives which JAX does not export. `import jax` loads them all.
_PRIVATE_HOMES = (
    *("core", "callback", "custom_batching", "custom_derivatives", "ffi", "hijax", "pjit"),
    *("shard_map", "lax.eval_jaxpr", "lax.linalg", "lax.parallel", "state.primitives"),
)
_HOMES = (*(sys.modules.get(f"jax._src.{home}") for home in _PRIVATE_HOMES), jax.lax, primitives)
_OWN = {
    value.name.replace("-", "_"): value
    for home in filter(None, _HOMES)
    for value in vars(home).values()
    if isinstance(value, Primitive)
}

exported = frozenset(x for x in vars(primitives).values() if isinstance(x, Primitive))
absent: set[str] = set()  # the names asked for so far that this version of JAX lacks


@functools.cache
def _own(name: str) -> Primitive:
    """JAX's primitive, or if this version lacks it, one that no equation has."""
    if name not in _OWN:
        absent.add(name)
    return _OWN.get(name) or Primitive(name)


def __getattr__(name: str) -> Primitive:
    if name.startswith("_"):
        raise AttributeError(name)
    return globals().setdefault(name, _own(name.removesuffix("_")))


def named(*names: str) -> frozenset[Primitive]:
    """The primitives with these names. Each string may hold several, between spaces."""
    return frozenset(map(_own, " ".join(names).split()))


@functools.lru_cache(1024)
def is_defined_in(module: str, primitive: Primitive) -> bool:
    """Whether `primitive` belongs to a module that only some programs import."""
    return module in sys.modules and any(x is primitive for x in vars(sys.modules[module]).values())


def is_jaxs(primitive: Primitive) -> bool:
    """Whether any of JAX's modules defines it."""
    homes = (name for name in list(sys.modules) if name.startswith("jax."))
    return _OWN.get(primitive.name.replace("-", "_")) is primitive or any(
        is_defined_in.__wrapped__(home, primitive) for home in homes
    )
