"""Data flow analysis: whether XLA will store each value, and what kinds of operation read it.

It follows values into nested calls and loops. An unknown operation is assumed to fuse with
everything, so that no custom call is put next to it.
"""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var

from jaxgather import _compat
from jaxgather._compat import ops
from jaxgather._compiler.borders import BORDER
from jaxgather._compiler.graph import live
from jaxgather._compiler.primitives import Trait, has
from jaxgather._core.notes import STORED, UNSEEN, Reader
from jaxgather._tracing.constructs import called_body, is_stacked
from jaxgather._tracing.memo import per_kind
from jaxgather._tracing.sites import Atom, Site, is_jax_indexing, site_of, type_of

NO_READER = Reader(0)
# XLA:CPU stores the terms of a reduction if they are floats, or if an axis is longer than this.
LONGEST_FUSED_AXIS = 32
CHUNK_LOOP = Primitive("jaxgather_loop")  # stands for a loop in `chunks/`, until it is traced
GENERATED = Primitive("jaxgather_generated")  # a call of code that `loops/` has generated
_AT_MOST_PART = Reader.PART, NO_READER
_ANY_FUSION = Reader.ELEMENTWISE | Reader.ADDITION


class Source(NamedTuple):
    producer: str = STORED
    is_constant: bool = False  # known when the program is compiled


class Boundary(NamedTuple):
    """Where a jaxpr's constants and inputs come from, in that order, and what reads its results."""

    sources: tuple[Source, ...]
    readers: tuple[Reader, ...]

    @classmethod
    def around(cls, jaxpr: Jaxpr, producer: str, reader: Reader) -> "Boundary":
        count = len(jaxpr.constvars) + len(jaxpr.invars)
        return cls((Source(producer),) * count, (reader,) * len(jaxpr.outvars))

    @classmethod
    def unknown(cls, jaxpr: Jaxpr) -> "Boundary":
        return cls.around(jaxpr, UNSEEN, _ANY_FUSION)


@dataclasses.dataclass
class _Storage:
    """The facts about a buffer, which a value shares with its views."""

    source: Source
    readers: Reader = NO_READER
    is_only_gathered: bool = True


class Flow:
    def __init__(
        self, jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], results: Sequence[Atom], boundary: Boundary
    ) -> None:
        """Analyses `eqns` and `results` in place of `jaxpr`'s own. `eqns` must all be live."""
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        self._storage = dict(zip(inputs, map(_Storage, boundary.sources), strict=True))
        for eqn in eqns:
            self._note_results(eqn)
        for atom, reader in zip(results, boundary.readers, strict=True):
            self._of(atom).readers |= reader
        for eqn in reversed(eqns):
            if not is_view(eqn):
                self._note_operands(eqn)

    def knows(self, var: Var) -> bool:
        return var in self._storage

    def producer(self, atom: Atom) -> str:
        """The operation that makes `atom`, or `STORED` if it or any reader puts it in memory."""
        storage = self._of(atom)
        return STORED if Reader.MEMORY in storage.readers else storage.source.producer

    def readers(self, atom: Atom) -> Reader:
        return self._of(atom).readers

    def is_constant(self, atom: Atom) -> bool:
        return self._of(atom).source.is_constant

    def is_only_gathered(self, atom: Atom) -> bool:
        return self._of(atom).is_only_gathered

    def inside(self, eqn: JaxprEqn, body: Jaxpr) -> Boundary | None:
        """The boundary of one of the programs that `eqn` holds, if it is known."""
        op = eqn.primitive
        if eqn.params.get("branches_platforms"):
            return Boundary.around(body, STORED, Reader.MEMORY)
        if op is ops.scan:
            sources, readers = self._inside_scan(eqn, body)
        elif op is ops.while_ or (op is ops.cond and not self.is_constant(eqn.invars[0])):
            return Boundary.around(body, STORED, Reader.MEMORY)
        elif body is called_body(eqn):
            sources = list(map(self._passed, eqn.invars))
            readers = list(map(self.readers, eqn.outvars))
        else:
            return None
        return Boundary((*[Source(STORED, True)] * len(body.constvars), *sources), tuple(readers))

    def _passed(self, atom: Atom) -> Source:
        # Lowering cannot look out of a nested function, so assume that our caller stores the value.
        producer = self.producer(atom)
        return Source(STORED if producer == UNSEEN else producer, self.is_constant(atom))

    def _inside_scan(self, eqn: JaxprEqn, body: Jaxpr) -> tuple[list[Source], Sequence[Reader]]:
        is_loop = _is_loop(eqn)
        sources = [
            Source("a slice of a scan's input")
            if is_stacked(outer, inner)
            else (Source() if is_loop else self._passed(outer)._replace(is_constant=False))
            for outer, inner in zip(eqn.invars, body.invars, strict=True)
        ]
        # XLA writes a step's output straight into the stack, and fuses unrolled steps.
        carry = Reader.MEMORY if is_loop and eqn.params["unroll"] == 1 else _ANY_FUSION
        pairs = zip(eqn.outvars, body.outvars, strict=True)
        return sources, [Reader.ELEMENTWISE if is_stacked(*pair) else carry for pair in pairs]

    def _of(self, atom: Atom) -> _Storage:
        return self._storage[atom] if isinstance(atom, Var) else _Storage(Source(STORED, True))

    def _note_results(self, eqn: JaxprEqn) -> None:
        if is_view(eqn):
            self._storage[eqn.outvars[0]] = self._of(eqn.invars[0])
            return
        is_constant = not eqn.effects and all(map(self.is_constant, eqn.invars))
        for var, producer in zip(eqn.outvars, _producers(eqn), strict=True):
            self._storage[var] = _Storage(Source(producer, is_constant))

    def _note_operands(self, eqn: JaxprEqn) -> None:
        site = site_of(eqn)
        in_part = all(self._storage[var].readers in _AT_MOST_PART for var in eqn.outvars)
        readers = _readers(eqn, site, in_part=True) if in_part else readers_of(eqn)
        for atom, reader in zip(eqn.invars, readers, strict=True):
            storage = self._of(atom)
            storage.readers |= reader
            storage.is_only_gathered &= site is not None and atom is site.inputs.table


@per_kind
def is_view(eqn: JaxprEqn) -> bool:
    if not has(eqn, Trait.MAY_BE_VIEW):
        return eqn.primitive is BORDER
    before, after = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    moved = eqn.params.get("dimensions") if eqn.primitive is ops.reshape else None
    order = [d for d in eqn.params.get("permutation", moved) or () if before.shape[d] != 1]
    return (before.size, before.dtype, order) == (after.size, after.dtype, sorted(order))


def _is_loop(eqn: JaxprEqn) -> bool:
    """Whether a `scan` remains a loop, and is not fully unrolled."""
    length, unroll = eqn.params["length"], eqn.params["unroll"]
    return not isinstance(length, int) or 0 < unroll < length


def _is_unfused(eqn: JaxprEqn) -> bool:
    if eqn.primitive is ops.scan:
        return _is_loop(eqn)
    op = eqn.primitive
    return has(eqn, Trait.UNFUSED) or op in (CHUNK_LOOP, GENERATED) or _compat.is_pallas_call(op)


def stores_result(eqn: JaxprEqn) -> bool:
    """Whether XLA stores a result of `eqn` no matter what reads it."""
    return STORED in _producers(eqn)


@per_kind
def readers_of(eqn: JaxprEqn) -> list[Reader]:
    """How `eqn` reads each of its operands."""
    return _readers(eqn, site_of(eqn), in_part=False)


@per_kind
def _producers(eqn: JaxprEqn) -> list[str]:
    if (body := called_body(eqn)) is not None:
        return _summary(body).producers
    op = eqn.primitive
    if site := site_of(eqn):
        return ["a gather" if site.job.only_copies else STORED]
    is_stored = _is_unfused(eqn) or has(eqn, Trait.STORES | Trait.SCATTERS)
    return [STORED if is_stored else op.name] * len(eqn.outvars)


def _readers(eqn: JaxprEqn, site: Site | None, in_part: bool) -> list[Reader]:
    """How `eqn` reads each operand. `in_part` says that only a part of its result is read."""
    op, count = eqn.primitive, len(eqn.invars)
    fused = Reader.PART if in_part else Reader.ELEMENTWISE
    if site is not None:
        access = site.job.access
        if site.job.output == "table":
            return [Reader.MEMORY if r == "base" else Reader.REDUCTION for r in site.inputs.roles]
        table = Reader.ELEMENTWISE if access.is_static and access.density >= 1 else Reader.PART
        return [table if role == "table" else Reader.ELEMENTWISE for role in site.inputs.roles]
    if (body := called_body(eqn)) is not None:
        return _summary(body).readers
    if _is_unfused(eqn):
        return [Reader.MEMORY] * count
    if is_jax_indexing(eqn):
        return (
            [Reader.PART, fused] if op is ops.gather else [Reader.MEMORY, *[Reader.REDUCTION] * 2]
        )
    if has(eqn, Trait.SLICES):
        return [Reader.PART] * count
    if has(eqn, Trait.STORES):
        return [_reduction_kind(eqn)] * count
    if op in (ops.add, ops.add_any) and len({type_of(atom).shape for atom in eqn.invars}) == 1:
        return [Reader.ADDITION | fused] * count if not in_part else [fused] * count
    return [fused] * count


def _reduction_kind(eqn: JaxprEqn) -> Reader:
    operand = type_of(eqn.invars[0])
    if eqn.primitive is not ops.dot_general:
        is_float = jnp.issubdtype(operand.dtype, jnp.floating)
        if not has(eqn, Trait.STORES_TERMS | Trait.REDUCES):
            return Reader.ELEMENTWISE
        sizes = [operand.shape[d] for d in eqn.params.get("axes", [eqn.params.get("axis")])]
        is_long = any(not isinstance(n, int) or n > LONGEST_FUSED_AXIS for n in sizes)
        return (
            Reader.REDUCTION
            if is_long or (is_float and has(eqn, Trait.STORES_TERMS))
            else Reader.ELEMENTWISE
        )
    # If one dimension of a matrix product is 1, XLA emits a multiplication and a sum instead.
    contracted, batch = eqn.params["dimension_numbers"]
    shapes = [type_of(atom).shape for atom in eqn.invars]
    free = [
        math.prod(n for d, n in enumerate(shape) if d not in (*contracted[k], *batch[k]))
        for k, shape in enumerate(shapes)
    ]
    if math.prod(shapes[0][d] for d in contracted[0]) == 1:
        return Reader.ELEMENTWISE
    is_inexact = jnp.issubdtype(operand.dtype, jnp.inexact)
    return Reader.REDUCTION if 1 in free or not is_inexact else Reader.MATRIX_PRODUCT


class _Summary(NamedTuple):
    """How a call reads its arguments and makes its results, independent of its caller."""

    readers: list[Reader]  # of each argument
    producers: list[str]  # of each result


_SUMMARIES: weakref.WeakKeyDictionary[Jaxpr, _Summary] = weakref.WeakKeyDictionary()


def _summary(body: Jaxpr) -> _Summary:
    if body not in _SUMMARIES:
        boundary = Boundary.around(body, "a nested call", _ANY_FUSION)
        flow = Flow(body, live(body.eqns, body.outvars), body.outvars, boundary)
        _SUMMARIES[body] = _Summary(
            list(map(flow.readers, body.invars)), list(map(flow.producer, body.outvars))
        )
    return _SUMMARIES[body]
