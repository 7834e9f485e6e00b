"""Finds the regions that run along the slots of a program's gathers and scatters."""

import functools
import math
from collections.abc import Container, Iterable, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgather._compat import ShapedArray, ops
from jaxgather._core.inputs import LIKE_DENSE, LIKE_TABLE
from jaxgather._core.notes import Reader
from jaxgather._program.chunks.measures import Memory, bytes_of, memory_of
from jaxgather._program.flow import is_view
from jaxgather._program.graph import Graph, is_explicitly_sharded
from jaxgather._program.regions.axes import Link
from jaxgather._program.regions.find import LinkIndex, VarAxis, linked_axes
from jaxgather._program.regions.slots import SCATTERS, links_with_slots, site_links
from jaxgather._program.sites import Atom, site_of, type_of
from jaxgather._program.unrolling.shapes import LONGEST_ROW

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
        self.count = math.gcd(*(type_of(var).shape[axis] for var, axis in self.axes.items()))
        self.eqns = [eqn for eqn in graph.eqns if self._region.link(eqn)]
        self._positions = {id(eqn): n for n, eqn in enumerate(self.eqns)}

    def __contains__(self, eqn: JaxprEqn | None) -> bool:
        return id(eqn) in self._positions

    def link(self, eqn: JaxprEqn) -> Link:
        return self._region.links[id(eqn)]

    def reduces(self, eqn: JaxprEqn | None) -> bool:
        return eqn is not None and eqn in self and self.link(eqn).reducer is not None

    def maker(self, atom: Atom) -> JaxprEqn | None:
        """The equation that makes `atom` entry by entry in this region, if there is one."""
        eqn = self.graph.maker(atom)
        return eqn if eqn in self and not self.reduces(eqn) else None

    def sliced(self, eqn: JaxprEqn) -> list[Var]:
        """The operands of which each entry needs only its own part."""
        pairs = zip(eqn.invars, self.link(eqn).operands, strict=True) if eqn in self else ()
        return [atom for atom, axis in pairs if axis is not None and isinstance(atom, Var)]

    def needed_by(self, wanted: Iterable[JaxprEqn], given: Container[Var]) -> list[JaxprEqn]:
        """The `wanted` equations and all in the region that they need beyond `given`, in order."""
        found = {id(eqn): eqn for eqn in wanted}
        waiting = list(found.values())
        while waiting:
            for var in self.sliced(waiting.pop()):
                if var not in given and (maker := self.maker(var)) and id(maker) not in found:
                    found[id(maker)] = maker
                    waiting.append(maker)
        return sorted(found.values(), key=lambda eqn: self._positions[id(eqn)])

    @functools.cached_property
    def made(self) -> set[Var]:
        """The values that the region makes entry by entry."""
        return {var for eqn in self.eqns if not self.reduces(eqn) for var in eqn.outvars}

    @functools.cached_property
    def widest(self) -> int:
        return max(map(bytes_of, self.made), default=0)

    @functools.cached_property
    def kept(self) -> set[Var]:
        """The values in `made` that something reads whole, so that they must be stored anyway."""

        def reads_whole(eqn: JaxprEqn | None, var: Var) -> bool:
            return eqn is None or self.sliced(eqn).count(var) < sum(x is var for x in eqn.invars)

        return {x for x in self.made if any(reads_whole(eqn, x) for eqn in self.graph.readers(x))}

    def avoidable(self, stores_for: Reader) -> Memory:
        """The memory for values that XLA would store whole, but that loops need not."""
        kept = set(self.kept)
        for eqn in reversed(self.eqns):
            if is_view(eqn) and eqn.outvars[0] in kept:
                kept.update(self.sliced(eqn))
            elif (site := site_of(eqn)) and eqn.outvars[0] in kept:  # it adds to its base in place
                kept.update(x for x in self.sliced(eqn) if x is site.inputs.base)
        return memory_of(self.eqns, stores_for, (self.made - kept).__contains__)


def regions_of(
    graph: Graph, skipped: Container[int] = (), whole: Container[int] = ()
) -> list[Slotwise]:
    """A region for each extent that the slots of some gather or scatter have, the outermost first.

    Extents in `skipped` get none. `whole` has the `id`s of equations that no region may hold.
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
    found = (Slotwise(graph, axes, places, extent) for extent, places in seeds.items())
    return [region for region in found if region.count > 1 and region.eqns]


def _along_slots(eqn: JaxprEqn) -> list[Link]:
    """The links of a gather or a scatter that run along its indices."""
    site, op = site_of(eqn), eqn.primitive
    if not (site or op is ops.gather or op in SCATTERS) or not _has_plain_arrays(eqn):
        return []
    if site and site.job.notes.is_fused and not site.job.access.summed:
        return []  # hoisting made it, with one slot for each row of a table that is stored anyway
    roles = site.inputs.roles if site else ("table", "indices", "dense")[: len(eqn.invars)]
    indices = [n for n, role in enumerate(roles) if role in ("indices", "segment_ids")]
    return [x for x in links_with_slots(eqn) if any(x.operands[n] is not None for n in indices)]


def _has_plain_arrays(eqn: JaxprEqn) -> bool:
    atoms = [*eqn.invars, *eqn.outvars]
    if not eqn.outvars or not all(type(atom.aval) is ShapedArray for atom in atoms):
        return False
    are_static = all(isinstance(n, int) and n for atom in atoms for n in type_of(atom).shape)
    return are_static and not is_explicitly_sharded(atoms)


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
