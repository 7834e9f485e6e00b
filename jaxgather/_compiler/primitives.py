"""What the compiler knows about each of JAX's primitives. One that is not here has no trait."""

import enum

from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._core.reducers import ALL, ANY, MAX, MIN, PRODUCT, SUM, Reducer


class Trait(enum.IntFlag):
    # What it computes.
    ELEMENTWISE = enum.auto()
    MOVES = enum.auto()  # it only moves or repeats data
    SLICES = enum.auto()  # it reads only a part of its operand
    REDUCES = enum.auto()  # by its reducer, over the axes that it names
    SCATTERS = enum.auto()  # by its reducer, or with none by replacing
    SELECTS = enum.auto()  # each result is an element of an operand, apart from its sign or type
    COMPARES = enum.auto()  # the result is exact, such as 0 or 1, for equal or opposite operands
    LINEAR = enum.auto()  # in all its operands together
    MULTIPLIES = enum.auto()  # it is linear in one operand at a time
    KEEPS_ZERO = enum.auto()  # if all its operands are zero
    # How XLA runs it.
    MAY_BE_VIEW = enum.auto()  # its result may share its operand's buffer
    STORES = enum.auto()  # it may fuse with its operands, but its result is stored
    UNFUSED = enum.auto()  # it takes its operands from memory, and leaves its results there
    STORES_TERMS = enum.auto()  # on a CPU, if they are floats
    SHARED_ON_GPU = enum.auto()  # a result that several kernels read is stored
    # What it costs, if more than an addition.
    ONE_PASS = enum.auto()  # over its operand
    COSTLY = enum.auto()
    SLOW = enum.auto()


T = Trait
_EACH, _COPY = T.ELEMENTWISE, T.MOVES | T.SELECTS
_LINEAR = T.LINEAR | T.KEEPS_ZERO
_SAME = _EACH | T.SELECTS | T.MAY_BE_VIEW
_PASS = T.STORES | T.ONE_PASS

_ROWS: tuple[tuple[str, Trait] | tuple[str, Trait, Reducer], ...] = (
    ("add sub", _EACH | T.COMPARES | T.KEEPS_ZERO),
    ("add_any", _EACH | _LINEAR),
    ("neg", _EACH | T.SELECTS | _LINEAR),
    ("mul", _EACH | T.MULTIPLIES),
    ("div", _EACH | T.MULTIPLIES | T.COMPARES | T.COSTLY),
    ("rem", _EACH | T.COMPARES | T.COSTLY),
    ("eq ne lt le gt ge", _EACH | T.COMPARES),
    ("max min clamp", _EACH | T.SELECTS),
    ("select_n", _EACH | T.SELECTS | T.LINEAR),
    ("abs reduce_precision", _EACH | T.SELECTS | T.KEEPS_ZERO),
    ("floor ceil round sign square real imag conj complex reshard", _EACH | T.KEEPS_ZERO),
    ("eq_to le_to lt_to is_finite nextafter bitcast_convert_type", _EACH),
    ("and or xor not clz population_count mulhi", _EACH),
    ("shift_left shift_right_logical shift_right_arithmetic", _EACH),
    ("integer_pow fma fmuladd one_minus_square polynomial", _EACH),
    ("exp2m1 log2 log2p1 sinpi cospi tanpi asinpi acospi atanpi atan2pi", _EACH),
    ("bessel_i0e bessel_i1e polygamma zeta regularized_incomplete_beta", _EACH),
    ("igamma igammac igamma_grad_a", _EACH),
    ("rsqrt exp exp2 log logistic cosh acosh atanh erfc", _EACH | T.COSTLY),
    ("sqrt cbrt expm1 sinh asinh atan erf", _EACH | T.COSTLY | T.KEEPS_ZERO),
    ("tanh log1p", _EACH | T.COSTLY | T.KEEPS_ZERO | T.SHARED_ON_GPU),
    ("sin tan", _EACH | T.SLOW | T.KEEPS_ZERO),
    ("cos asin acos atan2 pow lgamma digamma erf_inv", _EACH | T.SLOW),
    ("copy convert_element_type", _SAME | _LINEAR),
    ("stop_gradient name pvary", _SAME | T.KEEPS_ZERO),
    ("sharding_constraint", _EACH | T.MAY_BE_VIEW | T.KEEPS_ZERO),
    ("reshape squeeze transpose broadcast_in_dim", _COPY | T.MAY_BE_VIEW | _LINEAR),
    ("slice split", _COPY | T.SLICES | _LINEAR),
    ("dynamic_slice unstack", _COPY | T.SLICES),
    ("concatenate", _COPY | _LINEAR),
    ("pad rev", _COPY | T.LINEAR),
    ("stack tile", _COPY),
    ("dynamic_update_slice", _COPY | T.STORES),
    ("gather pmax pmin", T.SELECTS),
    ("scatter", T.SCATTERS),
    ("scatter_add scatter_sub", T.SCATTERS, SUM),
    ("scatter_mul", T.SCATTERS, PRODUCT),
    ("scatter_max", T.SCATTERS | T.SELECTS, MAX),
    ("scatter_min", T.SCATTERS | T.SELECTS, MIN),
    ("reduce_sum", T.REDUCES | _PASS | T.STORES_TERMS | T.MAY_BE_VIEW | _LINEAR, SUM),
    ("reduce_max", T.REDUCES | _PASS | T.STORES_TERMS | T.SELECTS | T.KEEPS_ZERO, MAX),
    ("reduce_min", T.REDUCES | _PASS | T.STORES_TERMS | T.SELECTS | T.KEEPS_ZERO, MIN),
    ("reduce_prod", T.REDUCES | _PASS | T.KEEPS_ZERO, PRODUCT),
    ("reduce_and", T.REDUCES | _PASS | T.KEEPS_ZERO, ALL),
    ("reduce_or", T.REDUCES | _PASS | T.KEEPS_ZERO, ANY),
    ("cumsum cumprod", _PASS | T.STORES_TERMS),
    ("cummax cummin", _PASS | T.STORES_TERMS | T.SELECTS),
    ("argmax argmin", _PASS),
    ("reduce reduce_xor cumlogsumexp", T.ONE_PASS),
    ("reduce_window reduce_window_sum reduce_window_max reduce_window_min", T.ONE_PASS),
    ("dot_general", T.STORES | T.MULTIPLIES),
    ("random_bits", T.SLOW),
    ("sort top_k", T.UNFUSED | T.ONE_PASS | T.SELECTS),
    ("optimization_barrier", T.UNFUSED | T.SELECTS),
    ("while cond scan custom_linear_solve ffi_call pure_callback io_callback", T.UNFUSED),
    ("fft conv_general_dilated cholesky lu triangular_solve eigh svd geqrf", T.UNFUSED),
    ("all_gather all_gather_invariant all_to_all ppermute", T.UNFUSED),
    ("psum psum_invariant reduce_scatter", T.UNFUSED),
)
_TRAITS = {op: int(row[1]) for row in _ROWS for op in ops.named(row[0])}
_REDUCERS = {op: row[2] for row in _ROWS if len(row) > 2 for op in ops.named(row[0])}


def has(eqn: JaxprEqn, traits: Trait) -> bool:
    """Whether the primitive of `eqn` has any of the `traits`."""
    return bool(_TRAITS.get(eqn.primitive, 0) & int(traits))


def reducer_of(eqn: JaxprEqn, kind: Trait) -> Reducer | None:
    """The reducer of `eqn`, if it has one and is of this `kind`: a reduction or a scatter."""
    return _REDUCERS.get(eqn.primitive) if has(eqn, kind) else None
