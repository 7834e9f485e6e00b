"""Applies rules to a level of a program until none fits, and undoes those that gained nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxgather._compiler.graph import Graph, Rewrite, live, on_arguments, traced_at
from jaxgather._compiler.signatures import signature
from jaxgather._tracing.memo import once
from jaxgather._tracing.sites import Atom, site_of

# A rule gives a rewrite, or None if it does not apply, or as a string the reason that it refused.
Rule = Callable[[Any, JaxprEqn], Rewrite | str | None]


class _Trial(NamedTuple):
    """An applied rewrite that may still be undone."""

    original: JaxprEqn
    must_become_dead: Sequence[Atom]
    site: Var | None  # the result of the site that must run natively


class Draft(Graph):
    """A program under rewriting. Replaced equations are kept, so that any rewrite can be undone.

    All the rules are applied again to the equations that a rewrite adds. So the order of the rules
    matters only when two of them fit the same equation.
    """

    def __init__(self, program: Graph, results: Sequence[Atom], rules: Sequence[Rule]) -> None:
        super().__init__([], [])
        self.results, self._rules = results, rules
        self.refusals: dict[Var, str] = {}  # why a reduction was not fused
        self._chosen: dict[Var, JaxprEqn] = {}
        self._trials: dict[Var, list[_Trial]] = {}  # by the variable made, the latest last
        # A rule never applies again to its own result, so the rules end.
        self._applied: dict[tuple[Var, Primitive], tuple[Rule, ...]] = {}
        for eqn in program.eqns:
            self.add(eqn)

    def note(self, eqn: JaxprEqn) -> None:
        """Records `eqn` as the maker of its results, which makes it visible to the rules."""
        self._makers.update(dict.fromkeys(eqn.outvars, eqn))

    def add(self, eqn: JaxprEqn, is_final: bool = False) -> None:
        self.eqns.append(eqn)
        self._chosen.update(dict.fromkeys(eqn.outvars, eqn))
        if is_final:
            return
        self.note(eqn)
        if len(eqn.outvars) != 1:
            return
        (made,) = eqn.outvars
        used = self._applied.get((made, eqn.primitive), ())
        for rule in self._rules:
            rewrite = None if rule in used else rule(self, eqn)
            if isinstance(rewrite, str):
                self.refusals[made] = rewrite
            elif rewrite is not None:
                self._applied[made, eqn.primitive] = (*used, rule)
                site = _largest_site(rewrite.eqns) if rewrite.needs_kernel else None
                self._trials.setdefault(made, []).append(
                    _Trial(eqn, rewrite.must_become_dead, site)
                )
                for new in rewrite.eqns:
                    self.add(new, rewrite.is_final)
                return

    def trace(
        self, at: JaxprEqn, fn: Callable[..., object], args: Sequence[Atom]
    ) -> tuple[list[JaxprEqn], list[Atom]]:
        """Caches the trace, so that equal layers share it. So `fn` must not query the draft."""
        key = at.ctx, jax.enable_x64.value, signature(fn, args)
        return on_arguments(once(key, lambda: traced_at(at, fn, args)), args, at.source_info)

    def emit(self, at: JaxprEqn, fn: Callable[..., object], args: Sequence[Atom]) -> list[Atom]:
        """Adds `fn(*args)`, whose results several rewrites may then share."""
        eqns, results = self.trace(at, fn, args)
        for eqn in eqns:
            self.add(eqn)
        return results

    def original(self, atom: Atom) -> JaxprEqn | None:
        """The equation that made `atom` before any rule rewrote it."""
        trials = self._trials.get(atom) if isinstance(atom, Var) else None
        return trials[0].original if trials else self.maker(atom)

    def program(self) -> list[JaxprEqn]:
        chosen = [e for e in self.eqns if not e.outvars or self._chosen[e.outvars[0]] is e]
        return live(chosen, self.results)

    def undo_trials(self, why_no_gain: Callable[[JaxprEqn, bool], str | None] | None) -> bool:
        """Undoes the rewrites that gain nothing, and returns whether there were any.

        Undoing one can make others fail, so call this until it returns False. `why_no_gain(eqn,
        needs_kernel)` gives a reason to reject a site that a rewrite made, or None.
        """
        atoms = (*self.results, *(atom for eqn in self.program() for atom in eqn.invars))
        needed, originals = {atom for atom in atoms if isinstance(atom, Var)}, {}
        for var in needed & self._trials.keys():
            trials = self._trials[var]
            for position, trial in reversed(list(enumerate(trials))):
                is_needed = any(isinstance(x, Var) and x in needed for x in trial.must_become_dead)
                reason = "something else needs the rows anyway" if is_needed else None
                if why_no_gain and not is_needed and trial is trials[-1]:
                    reason = why_no_gain(self._chosen[trial.site or var], trial.site is not None)
                if reason:
                    self.refusals.setdefault(var, reason)
                    originals[var], trials[position:] = trial.original, []
                    break
        self._chosen |= originals
        return bool(originals)


def _largest_site(eqns: Sequence[JaxprEqn]) -> Var:
    sites = {eqn.outvars[0]: site for eqn in eqns if (site := site_of(eqn))}
    return max(sites, key=lambda var: sites[var].job.access.gathered_size)
