"""Every function of JAX's numerical modules that can stand between a gather and a sum.

They are found by calling what the modules export, so a new JAX brings its new functions along.
"""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax

MODULES = {"jnp": jnp, "lax": lax, "nn": jax.nn, "special": jax.scipy.special}
SLOTS, ROWS, WIDTH, SEGMENTS = 37, 5, 2, 11

# The values of the parameters that are not arrays, by their names.
STATIC = {
    **dict.fromkeys(("axis", "dimension"), 1),
    **dict.fromkeys(("axes", "dimensions"), (1,)),
    **dict.fromkeys(("dtype", "new_dtype"), np.float16),
    **{"index_dtype": np.int32, "exponent_bits": 5, "mantissa_bits": 2},
}
STATIC_IN_ONE = {
    "lax.integer_pow": {"y": 3},
    "lax.top_k": {"k": 1},
    "nn.one_hot": {"num_classes": 2},
    "special.multigammaln": {"d": 1},
    **{f"jnp.{x}": {"q": 0.3} for x in ("quantile", "nanquantile", "percentile", "nanpercentile")},
}


def exported():
    """The name of each function, once if it has several."""
    found = {}
    for prefix, module in MODULES.items():
        for name, value in sorted(vars(module).items()):
            is_function = callable(value) and not isinstance(value, type) and name[0] != "_"
            if is_function and getattr(value, "__module__", "").startswith("jax"):
                found.setdefault(id(value), f"{prefix}.{name}")
    return list(found.values())


def _with_static_arguments(name):
    """The function of its arrays alone, and how many those are."""
    prefix, _, own = name.partition(".")
    fn = getattr(MODULES[prefix], own)
    if isinstance(fn, jnp.ufunc):
        return fn, fn.nin
    static, parameters = STATIC | STATIC_IN_ONE.get(name, {}), inspect.signature(fn).parameters
    listed = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    required = [p.name for p in listed if p.default is p.empty]
    options = {"axis": 1} if "axis" in parameters and "axis" not in required else {}

    def call(*arrays):
        given = iter(arrays)
        return fn(*(static[x] if x in static else next(given) for x in required), **options)

    return call, sum(x not in static for x in required)


def _keeps_slots(fn, types):
    try:
        with warnings.catch_warnings(action="error"):
            results = jax.eval_shape(fn, *(jax.ShapeDtypeStruct((SLOTS, WIDTH), x) for x in types))
    except Exception:  # JAX does not take these arguments
        return False
    shapes = [x.shape for x in jax.tree.leaves(results)]
    return bool(shapes) and all(shape[:1] == (SLOTS,) for shape in shapes)


def calls_of(name, dtypes):
    """For each of `dtypes` that the function takes, itself and the types of its arguments."""
    fn, count = _with_static_arguments(name)
    for dtype in dtypes if count else ():
        same = [dtype] * count
        # Some take a mask, an order or an exponent as their first or last argument.
        mixed = [[x, *same[1:]] for x in ("bool", "int32")] + [[*same[1:], "int32"]]
        options = [same, *mixed * (count > 1)]
        if types := next((x for x in options if _keeps_slots(fn, x)), None):
            yield fn, types


def tables_of(types):
    """Values for which most functions are finite."""
    rng = np.random.default_rng(0)

    def table(dtype):
        real, imaginary = rng.integers(1, 8, (2, ROWS, WIDTH))
        if jnp.issubdtype(dtype, jnp.inexact):
            return (real + 1j * imaginary if dtype.kind == "c" else real) / 8
        return real % 2 if dtype == np.bool_ else real

    return [table(jnp.dtype(x)).astype(jnp.dtype(x)) for x in types]


def _summed(results, r):
    wide = (x.astype(np.complex64 if x.dtype.kind == "c" else np.float32) for x in results)
    return [jax.ops.segment_sum(x, r, SEGMENTS) for x in wide]


def of_one_row(fn, tables, s, r):
    """This can be hoisted."""
    return _summed(jax.tree.leaves(fn(*(table[s] for table in tables))), r)


def of_two_rows(fn, tables, s, r):
    """This cannot, and so is unrolled and runs in chunks."""
    rows = (jnp.where(r[:, None] % 2 == 0, table[s], table[r % ROWS]) for table in tables)
    return _summed(jax.tree.leaves(fn(*rows)), r)


def with_derivative(program):
    def run(tables, *ends):
        results, backward = jax.vjp(lambda tables: program(tables, *ends), tables)
        return results, [x for x in backward(results)[0] if x.dtype != jax.dtypes.float0]

    return run


@functools.cache
def ends():
    rng = np.random.default_rng(0)
    return [rng.integers(0, n, SLOTS, np.int32) for n in (ROWS, SEGMENTS)]
