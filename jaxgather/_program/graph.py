"""One level of a program as the rules see it: who makes each value, and who reads it."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgather import _compat
from jaxgather._compat import ShapedArray
from jaxgather._program.inlining import append_body
from jaxgather._program.sites import Atom, type_of

# Names for the axes of a value, by which the rules follow them through transposes and broadcasts.
# An axis of size 1 has None.
Labels = tuple[int | None, ...]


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
            needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
    return kept[::-1]


def value_of(values: Mapping[Var, Any], atom: Atom) -> Any:
    return values[atom] if isinstance(atom, Var) else atom.val


def bind_equation(eqn: JaxprEqn, operands: Sequence[object]) -> Sequence[jax.Array]:
    with at_its_place(eqn):
        made = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return made if eqn.primitive.multiple_results else [made]


@contextlib.contextmanager
def at_its_place(eqn: JaxprEqn) -> Iterator[None]:
    """What is traced inside gets the equation's line of source, its name and its mesh."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


class Graph:
    def __init__(self, eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> None:
        self.eqns = live(eqns, results)
        self._makers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self._readers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for reader, atoms in ((None, results), *((eqn, eqn.invars) for eqn in self.eqns)):
            for atom in atoms:
                if isinstance(atom, Var):
                    self._readers[atom].append(reader)

    def maker(self, atom: Atom, *names: str) -> JaxprEqn | None:
        """The equation that makes `atom`, if its primitive has one of any `names` given."""
        eqn = self._makers.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn is not None and (not names or eqn.primitive.name in names) else None

    def is_read_once(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and len(self._readers[atom]) == 1

    def is_read_by(self, var: Var, *names: str) -> bool:
        return any(eqn is not None and eqn.primitive.name in names for eqn in self._readers[var])

    def only_reader(self, var: Var) -> JaxprEqn | None:
        return self._readers[var][0] if self.is_read_once(var) else None

    def origin(self, value: Labelled) -> Labelled:
        """What `value` is a broadcast, a transpose or a relabelling of."""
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
        if cast := self.maker(source, "convert_element_type"):
            inner = self.constant(cast.invars[0])
            # Any type holds these exactly.
            return inner.astype(type_of(source).dtype) if inner in (0, 1) else None
        return None

    def is_zeros(self, atom: Atom) -> bool:
        value = self.constant(atom)
        return value is not None and not any(value.tobytes())


def _operand_labels(eqn: JaxprEqn, labels: Labels) -> Sequence[int | None] | None:
    """Those of its operand, if `eqn` only moves, adds or drops axes."""
    name, params = eqn.primitive.name, eqn.params
    if name == "broadcast_in_dim":
        return [labels[d] for d in params["broadcast_dimensions"]]
    if name == "transpose":
        return [labels[d] for d in np.argsort(params["permutation"])]
    if name not in ("reshape", "squeeze", "copy", "pvary", "convert_element_type"):
        return None
    before, after = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    long_axes = [[n for n in aval.shape if n != 1] for aval in (before, after)]
    transposes = name == "reshape" and params["dimensions"] is not None
    if long_axes[0] != long_axes[1] or before.dtype != after.dtype or transposes:
        return None
    kept = (label for label, n in zip(labels, after.shape, strict=True) if n != 1)
    return [None if n == 1 else next(kept) for n in before.shape]


class Rewrite(NamedTuple):
    """Equations that can stand for one, and make the same variables."""

    eqns: list[JaxprEqn]
    spares: Sequence[Atom] = ()  # values that nothing else may need, or the rewrite gains nothing


def rewrite_as(
    eqn: JaxprEqn, fn: Callable[..., object], args: Sequence[Atom], spares: Sequence[Atom] = ()
) -> Rewrite | None:
    """`fn(*args)` in place of `eqn`, or None unless its results have exactly the same types.

    Each result must be the only use of a value that `fn` computes.
    """
    given, made = ([type_of(atom) for atom in atoms] for atoms in (args, eqn.outvars))
    if any(any(aval.sharding.spec.partitions) for aval in (*given, *made)):
        return None  # the user laid these operations out over a mesh, one by one
    with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
        mesh = jax.sharding.get_abstract_mesh()
        manual = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        with _compat.tracking_varying_axes(any(a.manual_axis_type.varying for a in given)):
            traced = jax.make_jaxpr(fn, axis_env=manual)(*given)
    if traced.consts or list(map(_essence, traced.out_avals)) != list(map(_essence, made)):
        return None
    eqns: list[JaxprEqn] = []
    results = append_body(eqns, traced.jaxpr, args, None)
    names = dict(zip(results, eqn.outvars, strict=True))

    def placed(new: JaxprEqn) -> JaxprEqn:
        return new.replace(
            outvars=[names.get(var, var) for var in new.outvars],
            source_info=new.source_info.replace(name_stack=eqn.source_info.name_stack),
        )

    return Rewrite(list(map(placed, live(eqns, results))), spares)


def _essence(aval: ShapedArray) -> tuple[object, ...]:
    return aval.shape, aval.dtype, aval.weak_type, aval.manual_axis_type
