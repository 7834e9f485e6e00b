"""One level of a program as the rules see it: who makes each value, and who reads it."""

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Primitive, Var

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ShapedArray, ops
from jaxgather._core.dtypes import x64_if_needed
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.inlining import append_body
from jaxgather._tracing.sites import Atom, type_of

# Names for the axes of a value, by which the rules follow them through transposes and broadcasts.
# An axis of size 1 has None.
Labels = tuple[int | None, ...]

_SELECTIONS = ops.named("slice squeeze reshape unstack broadcast_in_dim convert_element_type")


class Labelled(NamedTuple):
    atom: Atom
    labels: Labels

    @classmethod
    def of(cls, atom: Atom, labels: Sequence[int | None] | None = None) -> "Labelled":
        """By default each axis is labelled with its position."""
        shape = type_of(atom).shape
        names = range(len(shape)) if labels is None else labels if shape else ()
        return cls(atom, tuple(None if n == 1 else a for n, a in zip(shape, names, strict=True)))

    @property
    def varies_along(self) -> set[int]:
        return {label for label in self.labels if label is not None}


def arranged(array: jax.Array, labels: Labels, order: Sequence[int | None]) -> jax.Array:
    """`array` with an axis for each label in `order`, of size 1 where it has none."""
    own = [label for label in labels if label is not None]
    array = lax.squeeze(array, [d for d, label in enumerate(labels) if label is None])
    array = lax.transpose(array, [own.index(label) for label in order if label in own])
    return lax.expand_dims(array, [d for d, label in enumerate(order) if label not in own])


def live(eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> list[JaxprEqn]:
    needed, kept = {atom for atom in results if isinstance(atom, Var)}, []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            kept.append(eqn)
            needed.update([atom for atom in eqn.invars if isinstance(atom, Var)])
    return kept[::-1]


def in_dependency_order(
    eqns: Sequence[JaxprEqn],
    replacements: Sequence[JaxprEqn],
    results: Sequence[Atom],
    like: Sequence[JaxprEqn],
) -> list[JaxprEqn]:
    """What `results` need of both lists, less the `eqns` whose results `replacements` make.

    The order is as near to that of the program `like` as the operands allow.
    """
    makers = {var: eqn for eqn in replacements for var in eqn.outvars}
    kept = [eqn for eqn in eqns if makers.keys().isdisjoint(eqn.outvars)]
    makers |= {var: eqn for eqn in kept for var in eqn.outvars}
    seen, ordered = set[int](), []
    wanted = (x for eqn in like for x in ([makers.get(var) for var in eqn.outvars] or [eqn]))
    waiting = [(eqn, False) for eqn in wanted if eqn][::-1]
    while waiting:
        eqn, is_ready = waiting.pop()
        if is_ready:
            ordered.append(eqn)
        elif id(eqn) not in seen:
            seen.add(id(eqn))
            before = (makers.get(x) for x in reversed(eqn.invars) if isinstance(x, Var))
            waiting += [(eqn, True), *((x, False) for x in before if x)]
    return live(ordered, results)


def program_of(
    eqns: Sequence[JaxprEqn], results: Sequence[Atom], inputs: Iterable[Var] | None = None
) -> Jaxpr:
    """A jaxpr of `eqns`. By default its inputs are the variables that they read and do not make."""
    if inputs is None:
        made = {var for eqn in eqns for var in eqn.outvars}
        read = (*(atom for eqn in eqns for atom in eqn.invars), *results)
        inputs = dict.fromkeys(x for x in read if isinstance(x, Var) and x not in made)
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    about = DebugInfo("jaxgather", "a part of a program", None, None)
    return Jaxpr([], list(inputs), list(results), list(eqns), effects, about)


def renamed(names: Mapping[Var, Atom], atoms: Iterable[Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


class Graph:
    def __init__(self, eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> None:
        self.eqns, self.results = live(eqns, results), results
        self._makers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self._canonical: dict[Hashable, Var] = {}
        self._readers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for reader, atoms in ((None, results), *((eqn, eqn.invars) for eqn in self.eqns)):
            for atom in atoms:
                if isinstance(atom, Var):
                    self._readers[atom].append(reader)

    def maker(self, atom: Atom, *among: Primitive) -> JaxprEqn | None:
        """The equation that makes `atom`, if its primitive is `among` any that are given."""
        eqn = self._makers.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn is not None and (not among or eqn.primitive in among) else None

    def before(self, atom: Atom, skipped: Collection[Primitive]) -> Atom:
        """What `atom` was before any chain of the `skipped` operations, which have one operand."""
        while eqn := self.maker(atom, *skipped):
            atom = eqn.invars[0]
        return atom

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(eqn): n for n, eqn in enumerate(self.eqns)}

    def position(self, eqn: JaxprEqn) -> int:
        return self._positions[id(eqn)]

    @functools.cached_property
    def depths(self) -> dict[Var, int]:
        """For each value that is made here, the longest chain of equations that leads to it."""
        depths: dict[Var, int] = {}
        for eqn in self.eqns:
            before = (depths.get(atom, 0) for atom in eqn.invars if isinstance(atom, Var))
            depths.update(dict.fromkeys(eqn.outvars, 1 + max(before, default=0)))
        return depths

    def is_read_once(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and len(self._readers[atom]) == 1

    def readers(self, var: Var) -> list[JaxprEqn | None]:
        """The equations that read `var`, with None for each use as a result of the program."""
        return self._readers[var]

    def only_reader(self, var: Var) -> JaxprEqn | None:
        return self._readers[var][0] if self.is_read_once(var) else None

    def canonical(self, atom: Atom, depth: int = 4) -> Atom:
        """One representative for equal slices, reshapes or casts, such as each `edges[0]`."""
        eqn = self.maker(atom, *_SELECTIONS)
        if eqn is None or not isinstance(atom, Var) or not depth:
            return atom
        source = self.canonical(eqn.invars[0], depth - 1)
        key = eqn.primitive, *eqn.params.items(), id(source), eqn.outvars.index(atom)
        return self._canonical.setdefault(key, atom)

    def origin(self, value: Labelled) -> Labelled:
        """Follows `value` back through operations that only move, add or drop axes."""
        while (eqn := self.maker(value.atom)) is not None:
            labels = _operand_labels(eqn, value.labels)
            if labels is None:
                break
            value = Labelled.of(eqn.invars[0], labels)
        return value

    def operands(self, eqn: JaxprEqn, labels: Labels) -> list[Labelled]:
        """The origins of what an elementwise equation reads, given its result's labels."""
        return [self.origin(Labelled.of(atom, labels)) for atom in eqn.invars]

    def constant(self, atom: Atom) -> np.ndarray | None:
        """The scalar that fills `atom`, if it is known."""
        source = self.origin(Labelled.of(atom)).atom
        if isinstance(source, Literal):
            return None if np.ndim(source.val) else np.asarray(source.val, type_of(source).dtype)
        if cast := self.maker(source, ops.convert_element_type):
            inner = self.constant(cast.invars[0])
            dtype = type_of(source).dtype
            if inner is None or (inner.dtype.kind == "c" and inner not in (0, 1)):
                return None
            # NumPy and XLA may round or saturate differently, so the number must stay as it is.
            with np.errstate(all="ignore"):
                made = np.asarray(inner.real).astype(dtype)
            number = inner.real.item()
            return made if made.item() == number and not 0 < abs(number) < 1e-30 else None
        return None

    def trace(
        self, at: JaxprEqn, fn: Callable[..., object], args: Sequence[Atom]
    ) -> tuple[list[JaxprEqn], list[Atom]]:
        """The equations and results of `fn(*args)`, with the line, name and mesh of `at`."""
        eqns, results = on_arguments(traced_at(at, fn, args), args)
        stack = at.source_info.name_stack
        return [
            e.replace(source_info=e.source_info.replace(name_stack=stack)) for e in eqns
        ], results

    def rewrite(
        self,
        eqn: JaxprEqn,
        fn: Callable[..., object],
        args: Sequence[Atom],
        *,
        keeps_shardings: bool = False,
        **options: Any,
    ) -> "Rewrite | None":
        """`fn(*args)` in place of `eqn`, or None unless its results have exactly the same types.

        Each result of `fn` must be a value that it computes and uses nowhere else. `options` are
        passed on to `Rewrite`. Arrays on Explicit axes are refused unless it `keeps_shardings`.
        """
        if not keeps_shardings and is_explicitly_sharded([*args, *eqn.outvars]):
            return None
        eqns, results = self.trace(eqn, fn, args)
        if list(map(_type_key, results)) != list(map(_type_key, eqn.outvars)):
            return None
        names = dict(zip(results, eqn.outvars, strict=True))
        return Rewrite(
            [e.replace(outvars=[names.get(v, v) for v in e.outvars]) for e in eqns], **options
        )

    def is_zeros(self, atom: Atom) -> bool:
        value = self.constant(atom)
        return value is not None and not any(value.tobytes())


def _operand_labels(eqn: JaxprEqn, labels: Labels) -> Sequence[int | None] | None:
    """The labels of `eqn`'s operand, given its result's, if it only moves, adds or drops axes."""
    op, params = eqn.primitive, eqn.params
    if op is ops.broadcast_in_dim:
        return [labels[d] for d in params["broadcast_dimensions"]]
    if op is ops.transpose:
        return [labels[d] for d in np.argsort(params["permutation"])]
    if op not in (ops.reshape, ops.squeeze, ops.copy, ops.pvary, ops.convert_element_type):
        return None
    before, after = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    long_axes = [[n for n in aval.shape if n != 1] for aval in (before, after)]
    transposes = op is ops.reshape and params["dimensions"] is not None
    if long_axes[0] != long_axes[1] or before.dtype != after.dtype or transposes:
        return None
    kept = (label for label, n in zip(labels, after.shape, strict=True) if n != 1)
    return [None if n == 1 else next(kept) for n in before.shape]


class Rewrite(NamedTuple):
    """Equations that can replace one equation, and define the same variables."""

    eqns: list[JaxprEqn]
    # The rewrite is undone if anything still needs one of these values.
    must_become_dead: Sequence[Atom] = ()
    needs_kernel: bool = False  # undo it unless its largest site would run natively
    is_final: bool = False  # no rule is applied to `eqns`; the rules still see the original


def applied(
    rules: Iterable[Callable[[Graph, JaxprEqn], Rewrite | None]],
    eqns: list[JaxprEqn],
    results: Sequence[Atom],
) -> list[JaxprEqn]:
    """The equations after one pass of each rule in turn."""
    graph = Graph(eqns, results)
    for rule in rules:
        rewrites = [(rule(graph, eqn), eqn) for eqn in graph.eqns]
        if any(done for done, _ in rewrites):
            graph = Graph(
                [x for done, eqn in rewrites for x in (done.eqns if done else [eqn])], results
            )
    return graph.eqns


def traced_at(at: JaxprEqn, fn: Callable[..., object], args: Sequence[Atom]) -> Jaxpr:
    """`fn` as a template for `on_arguments`, traced with the line and the settings of `at`."""
    given = list(map(type_of, args))
    with (
        at.ctx.manager,
        source_info_util.user_context(at.source_info.traceback),
        x64_if_needed([*given, *types_in([at])]),
    ):
        mesh = jax.sharding.get_abstract_mesh()
        manual = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        with _compat.tracking_varying_axes(any(a.manual_axis_type.varying for a in given)):
            program = jax.make_jaxpr(fn, axis_env=manual)(*given)
    return _as_template(program)


def _as_template(program: ClosedJaxpr) -> Jaxpr:
    """`program` with its calls inlined, and no constants or dead code."""
    eqns, constants = list[JaxprEqn](), list[Atom]()
    for value in program.consts:  # wrap each in a `jit`: the enclosing jaxpr cannot gain consts
        with x64_if_needed([value]):
            holder = jax.make_jaxpr(jax.jit(lambda value=value: value))()
        constants += append_body(eqns, holder.jaxpr, [])
    inputs = program.jaxpr.invars
    results = append_body(eqns, program.jaxpr, [*constants, *inputs], is_copy=True)
    return program_of(live(eqns, results), results, inputs)


def on_arguments(
    template: Jaxpr, args: Sequence[Atom], source: source_info_util.SourceInfo | None = None
) -> tuple[list[JaxprEqn], list[Atom]]:
    """A fresh copy of a template's equations, applied to `args`, and their results."""
    names, eqns = dict(zip(template.invars, args, strict=True)), []
    for eqn in template.eqns:
        made = [Var(var.aval) for var in eqn.outvars]
        eqns.append(eqn.replace(renamed(names, eqn.invars), made, source_info=source))
        names.update(zip(eqn.outvars, made, strict=True))
    return eqns, renamed(names, template.outvars)


def is_explicitly_sharded(atoms: Iterable[Atom]) -> bool:
    """Whether one of `atoms` is sharded over Explicit mesh axes, which no rule may change."""
    return any(any(type_of(atom).sharding.spec.partitions) for atom in atoms)


@functools.lru_cache(1024)
def is_plain_array(aval: object) -> bool:
    """Whether it is the type of an array with static, nonzero sizes and no Explicit sharding."""
    if type(aval) is not ShapedArray or any(aval.sharding.spec.partitions):
        return False
    return all(isinstance(n, int) and n for n in aval.shape)


def _type_key(atom: Atom) -> tuple[object, ...]:
    aval = type_of(atom)
    return aval.shape, aval.dtype, aval.weak_type, aval.manual_axis_type
