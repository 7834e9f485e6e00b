"""Follows one axis through a program, backward and forward, by the links of its equations."""

import collections
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.regions.axes import Link, links_of
from jaxgather._tracing.sites import type_of

VarAxis = tuple[Var, int]  # a variable and one of its axes
_Joint = tuple[JaxprEqn, Link, list[VarAxis]]  # an equation, its link, and the axes that it joins


class Region(NamedTuple):
    """The values that share an axis, and the equations that link them."""

    axes: dict[Var, int]
    links: dict[int, Link]  # by the `id` of the equation
    # The equations that hold the axis twice, as `x @ x.T` does, and so mix its entries after all.
    crossed: set[int]
    eqns: list[JaxprEqn]  # all those in `links`, in no particular order

    def link(self, eqn: JaxprEqn) -> Link | None:
        """None if the equation mixes the entries, or does not have the axis."""
        return None if id(eqn) in self.crossed else self.links.get(id(eqn))


class LinkIndex:
    """A program's links, indexed so that finding a region takes time in proportion to its size."""

    def __init__(
        self,
        eqns: Iterable[JaxprEqn],
        same: Iterable[tuple[Var, Var]] = (),
        links: Callable[[JaxprEqn], list[Link]] = links_of,
    ) -> None:
        """Each pair in `same` shares all its axes, as a loop's input and output do."""
        self._links: dict[VarAxis, list[_Joint]] = collections.defaultdict(list)
        for eqn in eqns:
            for link in links(eqn):
                joint = eqn, link, linked_axes(eqn, link)
                for var_axis in joint[2]:
                    self._links[var_axis].append(joint)
        self._twins: dict[Var, list[Var]] = collections.defaultdict(list)
        for first, second in same:
            self._twins[first].append(second)
            self._twins[second].append(first)

    def region(
        self,
        seeds: Sequence[VarAxis],
        ends: Container[Var] = (),
        fits: Callable[[int], bool] = lambda _: True,
    ) -> Region:
        """The region that links connect to `seeds`.

        From a value in `ends`, the search goes back to its maker, but not on to its other readers.
        It follows a reshape only to an axis whose size `fits`.
        """
        region, waiting = Region(dict(seeds), {}, set(), []), collections.deque(seeds)
        while waiting:
            var, axis = waiting.popleft()
            for twin in () if var in ends else self._twins.get(var, ()):
                if twin not in region.axes:
                    region.axes[twin] = axis
                    waiting.append((twin, axis))
            for eqn, link, linked in self._links.get((var, axis), ()):
                known = region.links.get(id(eqn))
                if known is link or (var in ends and var not in eqn.outvars):
                    continue
                if not all(fits(type_of(other).shape[a]) for other, a in linked):
                    continue
                if known is None:
                    region.links[id(eqn)] = link
                    region.eqns.append(eqn)
                own = dict(linked)  # a variable that is linked on two axes keeps only one here
                if known is not None or any(region.axes.get(x, own[x]) != a for x, a in linked):
                    region.crossed.add(id(eqn))
                    continue
                for other, a in linked:
                    if other not in region.axes:
                        waiting.append((other, a))
                    region.axes[other] = a
        return region


def linked_axes(eqn: JaxprEqn, link: Link) -> list[VarAxis]:
    pairs = zip((*eqn.invars, *eqn.outvars), (*link.operands, *link.results), strict=True)
    return [(atom, axis) for atom, axis in pairs if axis is not None and isinstance(atom, Var)]
