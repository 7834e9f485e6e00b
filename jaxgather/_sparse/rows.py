"""`SparseRows`: an array that is zero but for a few rows."""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from jaxgather import _compat
from jaxgather._core import specs
from jaxgather._sparse import slots
from jaxgather._sparse.assign import with_rows_set

_REMEDY = (
    "use rows + rows, rows * scalar, rows.psum(axis_name), rows.values, rows.todense() or "
    "jaxgather.sparse_update; see docs/sparse.md"
)
_REFUSAL = f"the indices of a SparseRows are no numbers to compute with; {_REMEDY}"


def _refuse(*_: object) -> NoReturn:
    raise TypeError(_REFUSAL)


# As a leaf, the indices have the type of a PRNG key, which passes through every transformation and
# allows no arithmetic. JAX's errors show the name of a type, so that name holds the remedy.
_OPAQUE = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jaxgather_sparse_rows",
    tag=f"SparseRows.indices: {_REMEDY}",
)
_OPAQUE_TYPE = jax.random.key_dtype(_OPAQUE)
_with_clear_errors = _compat.key_array_raising(_refuse)


@jax.jit(static_argnums=1, inline=_compat.INLINE_WHILE_TRACING)
def _decoded(leaf: jax.Array, length: int) -> jax.Array:
    return np.int32(length) - jax.random.key_data(leaf)[..., 0].astype(np.int32)


def _encoded(indices: Any, length: int) -> object:
    """Encodes `indices` as the pytree leaf, which holds `length - index`.

    `zeros_like` of the leaf is then all padding. Anything but an array stays as it is, such as an
    axis for `vmap` or a `PartitionSpec`.
    """
    indices = np.asarray(indices, np.int32) if type(indices) in (list, range) else indices
    if not hasattr(indices, "dtype"):
        return indices
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"indices must hold integers, got {indices.dtype}")
    if isinstance(indices, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(indices.shape, _OPAQUE_TYPE)
    counts = np.int32(length) - jnp.asarray(indices, np.int32)
    return jax.random.wrap_key_data(counts.astype(np.uint32)[..., None], impl=_OPAQUE)


_VALUES_OF: dict[int, weakref.ref[jax.Array]] = {}  # by the `id` of the leaf that holds the indices


def _keep_paired(leaf: jax.Array, values: jax.Array) -> None:
    """Refuses a tree operation that changes the floats and skips the other leaves.

    Adding two gradients that way would ignore the second one's indices. A JAX transformation may
    also replace only the values. That is allowed, and is recognised by its new tracer.
    """
    if id(leaf) not in _VALUES_OF:
        _VALUES_OF[id(leaf)] = weakref.ref(values)
        weakref.finalize(leaf, _VALUES_OF.pop, id(leaf))
    before = _VALUES_OF[id(leaf)]()
    if before is not None and before is not values and _compat.are_of_one_trace(before, values):
        raise TypeError(f"a tree operation changed only the values of a SparseRows; {_REMEDY}")


class _NamingTheRemedy(type):
    """Puts advice into the class's `repr`.

    JAX prints that when a tree of gradients does not match a tree of arrays, as in Optax.
    """

    def __repr__(cls) -> str:
        return "<class 'SparseRows', for jaxgather.sparse_update or .todense(); see docs/sparse.md>"


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class SparseRows(metaclass=_NamingTheRemedy):
    """An array of `shape` whose row `indices[k]` is `values[k]`, and whose other rows are zero.

    `indices` is sorted and has no repeats. It is padded with `shape[0]`, and `values` with zeros. A
    `SparseRows` is a pytree, but arithmetic on its leaves is an error. Use its operators and
    `psum`.
    """

    indices: jax.Array  # decoded from the leaf whenever it is read
    values: jax.Array
    shape: tuple[int, ...]

    __array_ufunc__ = None  # so that NumPy leaves `scalar * rows` to us

    def __init__(self, indices: ArrayLike, values: ArrayLike, shape: Sequence[int]) -> None:
        self._hold(_encoded(indices, shape[0]), values, tuple(shape))

    def _hold(self, leaf: object, values: object, shape: tuple[int, ...]) -> "SparseRows":
        is_ours = getattr(leaf, "dtype", None) == _OPAQUE_TYPE
        leaf = _with_clear_errors(leaf) if is_ours else leaf
        if is_ours and isinstance(leaf, jax.Array) and isinstance(values, jax.Array):
            _keep_paired(leaf, values)
        vars(self).update(_leaf=leaf, values=values, shape=shape)
        return self

    def __getattr__(self, name: str) -> Any:
        if name != "indices":
            raise AttributeError(f"a SparseRows has no {name}; {_REMEDY}")
        leaf = vars(self)["_leaf"]
        if getattr(leaf, "dtype", None) != _OPAQUE_TYPE:
            raise TypeError(f"a tree operation put {leaf!r} in place of the indices; {_REMEDY}")
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(leaf.shape, np.int32)
        return _decoded(leaf, self.shape[0])

    def __repr__(self) -> str:
        leaf = vars(self)["_leaf"]
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, _compat.Tracer)
        with jax.ensure_compile_time_eval():
            shown = self.indices if is_concrete and leaf.dtype == _OPAQUE_TYPE else "..."
        return f"SparseRows(indices={shown}, values={self.values!r}, shape={self.shape})"

    def __reduce__(self) -> tuple[object, ...]:
        return SparseRows, (self.indices, self.values, self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def todense(self) -> jax.Array:
        indices, values = self._arrays()
        sharding = specs.sharding_to_match(jax.typeof(values))
        zeros = jnp.zeros(self.shape, self.dtype, out_sharding=sharding)
        return with_rows_set(zeros, indices, values)

    def psum(self, axis_name: Hashable) -> "SparseRows":
        """The sum over a mapped axis, as `lax.psum`. The devices exchange rows, and no table."""
        names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        return self._summed([self._slots().from_all_devices(names)], self.dtype)

    def __add__(self, other: "SparseRows") -> "SparseRows":
        if type(other) is int and other == 0:  # as `sum` starts
            return self
        if not isinstance(other, SparseRows):
            raise TypeError(
                f"a SparseRows can be added only to another, got {type(other).__name__}; call "
                ".todense(), or apply it to parameters with jaxgather.sparse_update"
            )
        if other.shape != self.shape:
            raise ValueError(f"cannot add SparseRows of shapes {self.shape} and {other.shape}")
        dtype = jnp.result_type(self.dtype, other.dtype)
        return self._summed([self._slots(dtype), other._slots(dtype)], dtype)

    __radd__ = __add__

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __sub__(self, other: "SparseRows") -> "SparseRows":
        return self + -other

    def __rsub__(self, other: "SparseRows") -> "SparseRows":
        return -self + other

    def __mul__(self, scalar: ArrayLike) -> "SparseRows":
        return self._with_values(jnp.multiply(self.values, _as_scalar(scalar)))

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SparseRows":
        return self._with_values(jnp.divide(self.values, _as_scalar(scalar)))

    def _arrays(self) -> tuple[jax.Array, jax.Array]:
        check_shapes("a SparseRows", self)
        return self.indices, jnp.asarray(self.values)

    def _with_values(self, values: jax.Array) -> "SparseRows":
        """A copy with these `values`. The padding stays zero, even if multiplied by infinity."""
        is_used = lax.expand_dims(self.indices < self.shape[0], range(-len(self.shape) + 1, 0))
        return SparseRows(self.indices, jnp.where(is_used, values, 0), self.shape)

    def _slots(self, dtype: np.dtype | None = None) -> slots.Slots:
        indices, values = self._arrays()
        rows = jnp.where(indices < self.shape[0], indices, slots.DROPPED)
        return slots.Slots.of_rows(specs.replicated(rows), values.astype(dtype or self.dtype))

    def _summed(self, parts: Sequence[slots.Slots], dtype: np.dtype) -> "SparseRows":
        like = jax.typeof(self.values).update(shape=self.shape, dtype=dtype)
        return SparseRows(*slots.as_rows(parts, like), self.shape)


def check_shapes(name: str, rows: SparseRows) -> None:
    indices, values = rows.indices.shape, np.shape(rows.values)
    if len(indices) != 1 or values != (*indices, *rows.shape[1:]):
        raise ValueError(
            f"{name} has indices of shape {indices} and values of shape {values}; it needs a "
            f"vector of indices, and a row of shape {rows.shape[1:]} for each"
        )


def _as_scalar(value: Any) -> Any:
    if isinstance(value, SparseRows) or np.ndim(value):
        raise TypeError("a SparseRows can be scaled only by a scalar; call .todense() first")
    return value


_KEYS = jax.tree_util.GetAttrKey("_leaf"), jax.tree_util.GetAttrKey("values")
jax.tree_util.register_pytree_with_keys(
    SparseRows,
    lambda rows: ([(key, vars(rows)[key.name]) for key in _KEYS], rows.shape),
    lambda shape, leaves: object.__new__(SparseRows)._hold(*leaves, shape),  # type: ignore[call-arg]
)
