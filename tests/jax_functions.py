"""Every function of JAX's numerical modules that can stand between a gather and a sum.

They are found by calling what the modules export, so a new JAX brings its new functions along.
"""

import inspect
import warnings

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax

from jaxgather._compiler.regions.flatten import flattened
from jaxgather._tracing.inlining import inlined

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
    "jnp.clip": {"min": 0, "max": 1},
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
    required = [p.name for p in listed if p.default is p.empty] or [p.name for p in listed[:1]]
    required += ["x", "y"] * (name == "jnp.where")
    options = {"axis": 1} if "axis" in parameters else {}
    options = {
        k: x for k, x in (options | STATIC_IN_ONE.get(name, {})).items() if k not in required
    }

    def call(*arrays):
        given = iter(arrays)
        return fn(*(static[x] if x in static else next(given) for x in required), **options)

    return call, sum(x not in static for x in required)


def _keeps_slots(fn, types):
    try:
        with warnings.catch_warnings(action="error"):
            traced = jax.jit(fn).trace(*(jax.ShapeDtypeStruct((SLOTS, WIDTH), x) for x in types))
            if not all(jnp.issubdtype(x, jnp.floating) for x in types):
                traced.lower()  # some refuse other numbers only now
    except Exception:  # JAX does not take these arguments
        return False
    shapes = [getattr(x, "shape", ()) for x in traced.jaxpr.out_avals]
    return bool(shapes) and all(shape[:1] == (SLOTS,) for shape in shapes)


def call_of(name, dtype):
    """The function and the types of its arguments, or None if it does not take `dtype`."""
    fn, count = _with_static_arguments(name)
    same = [dtype] * count
    # Some take a mask, an order or an exponent as their first or last argument.
    mixed = [[x, *same[1:]] for x in ("bool", "int32")] + [[*same[1:], "int32"]]
    options = [same] * (count > 0) + mixed * (count > 1)
    return next(((fn, types) for types in options if _keeps_slots(fn, types)), None)


def kinds_of_equation(fn, types):
    """Each primitive that the function uses, with the types of its operands."""
    program = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct((SLOTS, WIDTH), x) for x in types))
    eqns = [*inlined(program.jaxpr)[0], *flattened(program.eqns)[0]]
    return {(eqn.primitive, *(atom.aval.dtype for atom in eqn.invars)) for eqn in eqns}


def tables_of(types):
    """Values for which most functions are finite."""
    rng = np.random.default_rng(0)

    def table(dtype):
        real, imaginary = rng.integers(1, 8, (2, ROWS, WIDTH))
        if jnp.issubdtype(dtype, jnp.inexact):
            return (real + 1j * imaginary if dtype.kind == "c" else real) / 8
        return real % 2 if dtype == np.bool_ else real

    return [table(jnp.dtype(x)).astype(jnp.dtype(x)) for x in types]


def _summed(columns, r):
    sums = jax.ops.segment_sum(jnp.hstack([x for own in columns for x in own]), r, SEGMENTS)
    return jnp.split(sums, np.cumsum([sum(x.shape[1] for x in own) for own in columns])[:-1], 1)


def between_gather_and_sum(functions):
    """A program of a list of tables for each function. It returns the sums of each."""

    def run(tables, s, r):
        columns = []
        for fn, own in zip(functions, tables, strict=True):
            results = jax.tree.leaves(fn(*(table[s] for table in own)))
            parts = [y for x in results for y in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]
            # The division makes even a cheap function worth hoisting.
            columns.append([x.astype(np.float32).reshape(SLOTS, -1) / 3 for x in parts])
        # A few share each sum, which is quickest to compile.
        return [x for n in range(0, len(columns), 4) for x in _summed(columns[n : n + 4], r)]

    return run


def with_gradients(program):
    def run(tables, *ends):
        sums, backward = jax.vjp(lambda tables: program(tables, *ends), tables)
        (gradients,) = backward([jnp.ones_like(x) for x in sums])
        return [
            [x, *(y for y in own if y.dtype != jax.dtypes.float0)]
            for x, own in zip(sums, gradients, strict=True)
        ]

    return run


def is_differentiable(fn, types):
    try:
        jax.eval_shape(with_gradients(between_gather_and_sum([fn])), [tables_of(types)], *ends())
    except Exception:  # JAX has no rule for it, or for one of its arguments
        return False
    return True


def ends():
    rng = np.random.default_rng(0)
    return [rng.integers(0, n, SLOTS, np.int32) for n in (ROWS, SEGMENTS)]
