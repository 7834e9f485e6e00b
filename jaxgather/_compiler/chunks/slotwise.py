"""Finds the regions that run along the slots of a program's gathers and scatters."""

import collections
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ops
from jaxgather._compiler.cost import bytes_of
from jaxgather._compiler.flow import is_view
from jaxgather._compiler.graph import Graph, is_plain_array
from jaxgather._compiler.primitives import Trait, reducer_of
from jaxgather._compiler.regions.axes import Link
from jaxgather._compiler.regions.find import LinkIndex, VarAxis, linked_axes
from jaxgather._compiler.regions.slots import links_with_slots, site_links
from jaxgather._core.inputs import LIKE_DENSE, LIKE_TABLE
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.memo import per_kind
from jaxgather._tracing.sites import site_of, type_of

LONGEST_ROW = 4  # elements; XLA and our kernels move longer ones as vectors
FEW_BYTES = 32  # for each slot; so little may as well be stored, to run one kernel on all slots
LARGEST_GROUP = 1024  # slots that a reshape may join into one entry, such as a node's neighbours


class Slotwise:
    """Equations that treat `count` entries independently, or reduce over them.

    An entry is a slot, or a group of them such as a node's neighbours or one graph of a batch.
    """

    def __init__(
        self, graph: Graph, axes: LinkIndex, seeds: Sequence[VarAxis], extent: int
    ) -> None:
        def fits(size: int) -> bool:
            return size % extent == 0 or (extent % size == 0 and extent <= LARGEST_GROUP * size)

        self.graph, self.extent, self._region = graph, extent, axes.region(seeds, fits=fits)
        self.axes = self._region.axes
        self.count = math.gcd(*{type_of(var).shape[axis] for var, axis in self.axes.items()})
        self.eqns = sorted(filter(self._region.link, self._region.eqns), key=graph.position)
        self._sliced: dict[int, list[Var]] = {}  # by the `id` of the equation
        self._makers: dict[Var, JaxprEqn] = {}
        for eqn in self.eqns:
            link = self.link(eqn)
            pairs = zip(eqn.invars, link.operands, strict=True)
            self._sliced[id(eqn)] = [x for x, a in pairs if a is not None and isinstance(x, Var)]
            self._makers.update(dict.fromkeys(() if link.reducer else eqn.outvars, eqn))
        self.made = set(self._makers)  # the values that the region makes entry by entry

    def __contains__(self, eqn: JaxprEqn | None) -> bool:
        return id(eqn) in self._sliced

    def link(self, eqn: JaxprEqn) -> Link:
        return self._region.links[id(eqn)]

    def reduces(self, eqn: JaxprEqn) -> bool:
        return id(eqn) in self._sliced and self._region.links[id(eqn)].reducer is not None

    def maker(self, var: Var) -> JaxprEqn | None:
        """The equation that makes `var` entry by entry in this region, if there is one."""
        return self._makers.get(var)

    def sliced(self, eqn: JaxprEqn) -> Sequence[Var]:
        """The operands of which each entry needs only its own part."""
        return self._sliced.get(id(eqn), ())

    def needed_by(
        self, wanted: Iterable[JaxprEqn], is_given: Callable[[Var], bool]
    ) -> Iterator[JaxprEqn]:
        """The `wanted` equations and all in the region that they need, in no particular order."""
        found = {id(eqn): eqn for eqn in wanted}
        waiting = list(found.values())
        while waiting:
            yield (eqn := waiting.pop())
            for var in self._sliced[id(eqn)]:
                maker = self._makers.get(var)
                if maker is not None and id(maker) not in found and not is_given(var):
                    found[id(maker)] = maker
                    waiting.append(maker)

    @functools.cached_property
    def widest(self) -> int:
        return max(map(bytes_of, self.made), default=0)

    @functools.cached_property
    def kept(self) -> set[Var]:
        """The values in `made` that something reads whole, so that they must be stored anyway."""

        def reads_whole(eqn: JaxprEqn | None, var: Var) -> bool:
            return eqn is None or self.sliced(eqn).count(var) < eqn.invars.count(var)

        return {x for x in self.made if any(reads_whole(eqn, x) for eqn in self.graph.readers(x))}

    @functools.cached_property
    def avoidable(self) -> set[Var]:
        """The values that loops need not store whole."""
        kept = set(self.kept)
        for eqn in reversed(self.eqns):
            if is_view(eqn) and eqn.outvars[0] in kept:
                kept.update(self.sliced(eqn))
            elif (site := site_of(eqn)) and eqn.outvars[0] in kept:  # it adds to its base in place
                kept.update(x for x in self.sliced(eqn) if x is site.inputs.base)
        return self.made - kept


def regions_of(
    graph: Graph,
    skipped: Container[int] = (),
    whole: Container[int] = (),
    covered: Container[Var] = (),
) -> Iterator[Slotwise]:
    """A region for each extent that the slots of some gather or scatter have, the outermost first.

    Extents in `skipped` get none, and neither do those whose lookups only have `covered` values
    when their turn comes. `whole` has the `id`s of equations that no region may hold.
    """
    seeds: dict[int, list[VarAxis]] = {}
    for eqn in graph.eqns:
        own: dict[int, list[VarAxis]] = {}
        for link in _along_slots(eqn):
            places = linked_axes(eqn, link)
            for var, axis in places[-1:]:
                own.setdefault(type_of(var).shape[axis], places)
        for extent, places in own.items():
            if extent > 1 and extent not in skipped:
                seeds.setdefault(extent, []).extend(places)
    axes = LinkIndex((eqn for eqn in graph.eqns if seeds and id(eqn) not in whole), links=_links)
    holding: dict[Var, list[Slotwise]] = collections.defaultdict(list)
    for extent, places in seeds.items():
        if all(var in covered for var, _ in places):
            continue
        region = Slotwise(graph, axes, places, extent)
        # Reshapes may join the axes of several extents into one region.
        is_new = all(region.axes != other.axes for other in holding[places[0][0]])
        if region.count > 1 and region.eqns and is_new:
            yield region
            for var in region.axes:
                holding[var].append(region)


@per_kind
def _along_slots(eqn: JaxprEqn) -> list[Link]:
    """The links of a gather or a scatter that run along its indices."""
    site, op = site_of(eqn), eqn.primitive
    if not (site or op is ops.gather or reducer_of(eqn, Trait.SCATTERS)) or not _has_plain_arrays(
        eqn
    ):
        return []
    if site and site.job.notes.is_fused and not site.job.access.summed:
        return []  # hoisting made it, with one slot for each row of a table that is stored anyway
    roles = site.inputs.roles if site else ("table", "indices", "dense")[: len(eqn.invars)]
    indices = [n for n, role in enumerate(roles) if role in ("indices", "segment_ids")]
    return [x for x in links_with_slots(eqn) if any(x.operands[n] is not None for n in indices)]


def _has_plain_arrays(eqn: JaxprEqn) -> bool:
    return bool(eqn.outvars) and all(map(is_plain_array, types_in([eqn])))


@per_kind
def _links(eqn: JaxprEqn) -> list[Link]:
    """The links along which `eqn` may be chunked.

    A ragged job that needs only a few numbers for each slot has none along its bags, since it runs
    best on all its slots at once.
    """
    if eqn.effects or not _has_plain_arrays(eqn):
        return []
    site = site_of(eqn)
    if site is None or site.job.access.segments is None:
        return links_with_slots(eqn)
    access = site.job.access
    arrays = [x for role, x in site.inputs.items() if role not in (*LIKE_TABLE, *LIKE_DENSE)]
    arrays += eqn.outvars * (site.job.output == "weights")
    slots = math.prod(access.batch_shape[: access.bag_axes.stop])
    is_narrow = max(map(bytes_of, arrays)) <= FEW_BYTES * slots
    # With short rows, the per-slot numbers are most of the work. Sorted ones still run best whole.
    is_narrow &= site.job.is_said_sorted or access.gathered_size > LONGEST_ROW * slots
    return [x for d, x in site_links(site).items() if not (is_narrow and d in access.bag_axes)]
