"""Each piece of `_compat` still does what we take it to do, on the installed JAX.

Those that make sense only in a whole feature are tested there: callbacks in test_errors.py, exports
in test_export.py, offloading in test_xla_path.py, meshes in test_*sharding.py, JAX's
constructs in test_accelerate.py, and several processes in test_autotune.py.
"""

import ctypes
import importlib
import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from jaxgather import _compat
from jaxgather._backends import loading
from jaxgather._compat import ops
from tests import settings, toolchain


def doubling(seen, histories):
    """A primitive made with `_compat` alone. Its rules note what they are told."""

    def transpose(cotangent, args, totals):
        assert isinstance(args[0], _compat.UndefinedPrimal)
        (total,), term = totals, double.bind(cotangent)
        if total is None:
            return [term]
        if total.ref is not None:
            total.ref[...] += term
        else:
            histories.append(total.history)
            total.write(term if total.array is None else total.array + term, len(histories))
        return [None]

    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    _compat.compile_when_eager(double)
    _compat.set_derivative_rules(
        double,
        lambda primals, tangents: (double.bind(*primals), double.bind(*tangents)),
        transpose,
    )
    _compat.set_batching_rule(
        double,
        lambda axis, args, dims: (double.bind(_compat.mapped_axis_first(*args, *dims, axis)), 0),
    )

    def lower(equation, value):
        facts = ("platforms", "is_exported", "manual_axes", "device_count")
        seen.append({name: getattr(equation, name) for name in facts})
        seen[-1]["is_offloaded"] = _compat.is_offloaded()
        assert equation.inputs == [equation.result]
        assert "main" in equation.symbols
        return equation.emit(lambda x: x + x, [value], equation.inputs)

    _compat.set_lowering_rule(double, lower)
    return double.bind


def test_a_primitive_with_all_its_rules(cpu):
    double, x = doubling([], []), jnp.arange(6.0).reshape(2, 3)
    assert (double(x) == 2 * x).all()
    assert (jax.vmap(double, 1)(x) == 2 * x.T).all()
    assert jax.grad(double)(1.0) == 2
    assert isinstance(_compat.Zero(jax.typeof(x)).aval, _compat.ShapedArray)


def test_a_transpose_adds_into_the_gradient_so_far(cpu):
    histories = []
    double = doubling([], histories)
    assert jax.grad(lambda x: double(x) + 3 * x + double(x) + double(x))(1.0) == 9
    assert histories == [None, 1, None], "the history ends where another term is added"
    ref = jax.new_ref(jnp.ones(2))
    jax.vjp(double, jnp.ones(2))[1].with_refs(ref)(jnp.ones(2))
    assert (ref[...].tolist(), len(histories)) == ([3, 3], 3)


def test_what_a_lowering_rule_is_told(cpu):
    seen, x = [], jnp.ones(4)
    double = doubling(seen, [])
    mesh = jax.make_mesh(
        (2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    usual = {"platforms": ("cpu",), "is_exported": False, "manual_axes": (), "device_count": 1}
    usual["is_offloaded"] = False

    def differences(lower):
        seen.clear()
        lower()
        return [{k: v for k, v in facts.items() if v != usual[k]} for facts in seen]

    assert differences(lambda: jax.jit(lambda x: double(double(x))).lower(x)) == [{}, {}]
    assert differences(lambda: jax.export.export(jax.jit(double), platforms=["tpu"])(x)) == [
        {"platforms": ("tpu",), "is_exported": True}
    ]
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    assert differences(lambda: jax.jit(double).lower(sharded)) == [{"device_count": 4}]
    mapped = jax.shard_map(
        double, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), axis_names={"x"}
    )
    assert differences(lambda: jax.jit(mapped).lower(sharded)) == [
        {"manual_axes": ("x",), "device_count": 2}
    ]


def test_tracing():
    inlined = jax.jit(lambda x: lax.neg(x), inline=_compat.INLINE_WHILE_TRACING)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(inlined)(1).eqns] == ["neg"]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, "eager"),
        (jax.jit, "compiled"),
        (jax.vmap, "mapped"),
        (lambda f: jax.jit(jax.vmap(jax.grad(f))), "compiled mapped"),
        (lambda f: jax.grad(lambda x: f(x).sum()), ""),
    ],
)
def test_which_transformations_are_active(transform, expected):
    asks = (_compat.is_eager, _compat.is_being_compiled, _compat.is_being_mapped)
    seen = []
    transform(lambda x: seen.extend(ask.__name__ for ask in asks if ask()) or x)(jnp.ones(2))
    assert [name.split("_")[-1] for name in seen] == expected.split()


def test_a_jitted_function_is_wrapped_inside_and_keeps_its_options():
    jitted = jax.jit(lambda x, n: x[::n] + 1, static_argnums=1, donate_argnums=0)
    negated = _compat.jitted_like(jitted, lambda body: lambda x, n: -body(x, n))
    x = jnp.arange(2) + 1
    assert negated(x, 1).tolist() == [-2, -3]
    assert x.is_deleted()
    assert _compat.jitted_like(lambda x: x, lambda body: body) is None


@pytest.mark.skipif("jax_partitioning" not in jax.config.values, reason="this JAX lacks the flag")
def test_the_partitioning_flag_is_seen():
    assert not _compat.jax_partitions()
    with settings.changed(jax_partitioning=True):
        assert _compat.jax_partitions()


@pytest.mark.slow
def test_jaxgather_works_without_everything_that_is_optional():
    code = """
import jax, jax.extend.core, jax.extend.linear_util
import jax.interpreters.xla, jaxlib._jax
import numpy as np
jax.devices()
for module, name in [
    (jax, "Inline"), (jax, "ds"), (jax.interpreters.xla, "apply_primitive"),
    (jax.extend.linear_util, "wrap_init"),
    (jax.interpreters.mlir, "emit_python_callback"), (jaxlib._jax, "register_custom_call_target"),
    (jax._src.export._export, "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE"),
    (jax._src.core, "decompose_partition_rules"),
]:
    vars(module).pop(name, None)
register = jax.interpreters.mlir.register_lowering
jax.interpreters.mlir.register_lowering = lambda primitive, rule: register(primitive, rule)
# JAX itself needs these, so they are hidden only while jaxgather looks for them.
needed = [(jax.extend.core, "find_top_trace"), (jax._src.interpreters.ad, "fancy_transposes")]
hidden = [vars(module).pop(name) for module, name in needed]
import jaxgather
for (module, name), value in zip(needed, hidden):
    setattr(module, name, value)
total = jaxgather.accelerate(lambda x: jax.nn.relu(x[np.array([1, 1])]).sum())
print(jaxgather.index(np.arange(4), [2], implementation="ffi"), jax.grad(total)(np.ones(2)))
"""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "[2] [0. 2.]", done.stderr


def test_the_versions_that_merge_slices_wrongly(cpu):
    def twice(x, outer, inner):
        return lax.dynamic_slice(lax.dynamic_slice(x, (outer,), (4,)), (inner,), (1,))

    is_wrong = jax.jit(twice)(jnp.arange(8), 7, 0) != 4
    assert is_wrong == _compat.MERGES_SLICES_WRONGLY


def test_the_versions_that_widen_bfloat16(cpu):
    add = jax.jit(lambda table, i: table.at[i].add(1), donate_argnums=0)
    compiled = add.lower(jnp.zeros(9000, jnp.bfloat16), np.arange(8)).compile()
    assert (compiled.memory_analysis().temp_size_in_bytes > 9000) == _compat.WIDENS_BFLOAT16


def test_the_versions_that_forget_barriers(cpu):
    def read_then_write(table, i):
        total, i = lax.optimization_barrier((table[i].sum(), i))
        return table.at[i].set(0), total

    jitted = jax.jit(read_then_write, donate_argnums=0)
    compiled = jitted.lower(jnp.zeros(9000), np.arange(8)).compile()
    assert bool(re.search(r"\[9000\]\S* copy\(", compiled.as_text())) == _compat.FORGETS_BARRIERS


def test_the_axes_that_a_shard_map_makes_manual():
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    mapped = jax.shard_map(
        lax.neg, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names={"y"}
    )
    (eqn,) = jax.make_jaxpr(mapped)(1).eqns
    assert _compat.manual_axes_of(eqn.params) == {"y"}


@pytest.mark.parametrize("name", sorted(_compat.EXPANSIONS))
def test_jax_has_the_expansion_of_each_sparse_primitive(name):
    module = importlib.import_module(f"jax.experimental.sparse.{name.partition('_')[0]}")
    assert callable(_compat.expansion_of(getattr(module, f"{name}_p")))
    assert _compat.expansion_of(Primitive(name)) is None


def test_jax_has_each_primitive_that_we_name():
    for path in toolchain.ROOT.glob("jaxgather/**/*.py"):
        for name in re.findall(r"(?<![\w.])ops\.(\w+)", path.read_text()):
            getattr(ops, name)
    calls = {"call", "closed_call"}  # which `eval_jaxpr` has replaced
    new_functions = {
        *("log2", "log2p1", "exp2m1", "sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi"),
        *("atan2pi", "fma", "fmuladd", "one_minus_square", "polynomial"),
    }
    assert ops.absent <= calls | {name for name in new_functions if not hasattr(lax, f"{name}_p")}
    assert (ops.scatter_add, ops.while_) == (lax.scatter_add_p, lax.while_p)


@pytest.mark.parametrize("fn", [jax.nn.relu, jax.nn.relu6, jax.nn.log1mexp])
def test_whose_rule_a_custom_derivative_has(fn):
    def is_jaxs(fn):
        (eqn,) = jax.make_jaxpr(fn)(0.5).eqns
        return _compat.is_jaxs_own_rule(eqn.params["jvp_jaxpr_fun"])

    whole, by_argument = jax.custom_jvp(fn), jax.custom_jvp(fn)
    whole.defjvp(lambda x, t: (fn(*x), *t))
    by_argument.defjvps(lambda t, *_: t)
    assert [is_jaxs(each) for each in (fn, whole, by_argument)] == [True, False, False]


def test_pallas_call_is_known_by_its_module():
    call = pytest.importorskip("jax.experimental.pallas").pallas_call_p
    assert _compat.is_pallas_call(call)
    assert not _compat.is_pallas_call(Primitive(call.name))


def test_dynamic_slices():
    item = jax.ds(1, 2, 3)
    assert _compat.is_dynamic_slice(item)
    assert not _compat.is_dynamic_slice(slice(1))
    assert (item.start, item.size, item.stride) == (1, 2, 3)
    expected = [5] if _compat.reads_static_ds_as_slice() else [4, 5]
    assert jnp.arange(6)[jax.ds(5, 2)].tolist() == expected


def test_transformations_are_seen_from_inside():
    def double(x):
        seen.append(_compat.open_transformations())
        return 2 * x

    seen = []
    jax.jit(jax.grad(double))(1.0)
    jax.hessian(double)(1.0)
    jax.grad(jax.grad(double))(1.0)
    lax.map(double, jnp.ones(2))
    lax.fori_loop(0, 2, lambda _, x: double(x), jnp.float32(1))
    jax.linear_transpose(double, 1.0)
    assert seen == [(0, 1, 0), (0, 2, 0), (0, 2, 0), (1, 0, 0), (1, 0, 0), (0, 0, 1)]


def test_a_tracer_knows_its_trace():
    def outer(x):
        jax.make_jaxpr(lambda y: seen.extend(map(_compat.is_traced_here, (x, y))))(1)

    seen = []
    jax.make_jaxpr(outer)(1)
    assert seen == [False, True]


@pytest.mark.toolchain
@pytest.mark.parametrize("minor", [0, 999], ids=["too old", "too new"])
def test_an_extension_that_xla_would_refuse_is_not_registered(minor):
    flags = ["-fPIC", "-isystem", jax.ffi.include_dir(), f"-DCLAIMED_MINOR={minor}"]
    library = toolchain.build("versioned", [("tests/versioned_handler.cc", flags)], ["-shared"])
    capsule = jax.ffi.pycapsule(ctypes.CDLL(str(library)).handler)
    module = types.SimpleNamespace(handlers=lambda: {"versioned": capsule})
    with pytest.raises(loading.LoadError, match=rf"API version \(0.{minor}\).*reinstall jaxgather"):
        loading.register("versioned", module, "cpu")


def test_a_traced_function_takes_another_jaxpr():
    one = np.float32(1)
    traced, other = jax.jit(jnp.sin).trace(one), jax.jit(jnp.negative).trace(one)
    assert _compat.with_jaxpr(traced, other.jaxpr)(one) == -1
    assert traced(one) == jnp.sin(one)
