"""How a job is divided over a mesh.

The table stays where it is. Each axis of the gathered array is split as the table, the other inputs
or the result already split it, in that order of preference. If the table is split along an indexed
axis, each shard looks up the rows that it holds.

Consider `take(table, indices, axis=0)` on a mesh of x=2 and y=4, with a table of [1000, 64] and
indices of [32]. The gathered array is [32, 64].

    table    indices work     indexed         each shard looks up    collectives
    whole    x       [x, -]                   [1000, 64] at [16]     none
    [-, y]   x       [x, y]                   [1000, 16] at [16]     none
    [y, -]   x       [x, -]   axis 0 over y   [250, 64] at [16]      sum over y
    [x, -]   x       [-, -]   axis 0 over x   [500, 64] at [32]      all-gather, sum over x

In the last two cases a shard gives zeros for the rows that other shards hold, and the sum fills
them in. In the very last, the indices are all-gathered, because the table already uses x.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from jaxgather._core import specs
from jaxgather._core.access import Shape
from jaxgather._core.inputs import LIKE_TABLE, Inputs, Role, Typed
from jaxgather._core.job import Job
from jaxgather._core.reducers import PRODUCT, SUM
from jaxgather._core.specs import MeshAxes, Spec


@dataclasses.dataclass(frozen=True)
class Split:
    """How one job is sharded over a mesh."""

    job: Job
    mesh: Mapping[str, int]  # the size of each axis
    work: Spec  # how the gathered array is sharded
    indexed: dict[int, MeshAxes]  # the table's indexed axes that are split, and over what

    def spec(self, role: Role, shape: Shape) -> Spec:
        """How the array with this role must be split."""
        spec: Spec = [()] * len(shape)
        for names, own in zip(self.work, specs.walked(self.job, role), strict=True):
            if own is not None and shape[own] != 1:
                spec[own] = names
        if role in LIKE_TABLE:
            spec = [self.indexed.get(a, names) for a, names in enumerate(spec)]
        return spec

    @property
    def summed_axes(self) -> set[str]:
        """The mesh axes that split an indexed axis, over which a lookup must be summed."""
        return specs.used_by(self.indexed.values())

    @property
    def reduced_axes(self) -> MeshAxes:
        """The mesh axes over which the shards' results are combined."""
        kept = specs.used_by(self.spec(self.job.output, self.job.shape))
        return tuple(sorted((specs.used_by(self.work) | self.summed_axes) - kept))

    def scattered_as(self, wanted: Spec) -> tuple[int, MeshAxes] | None:
        """The result's axis and the mesh axes for a reduce-scatter, or None if there is none.

        That needs an axis that `wanted` shards further by exactly the reduced axes.
        """
        job = self.job
        if job.access.reducer != SUM:
            return None
        for d, (have, want) in enumerate(
            zip(self.spec(job.output, job.shape), wanted, strict=True)
        ):
            more = want[len(have) :]
            is_further = want[: len(have)] == have and tuple(sorted(more)) == self.reduced_axes
            if more and is_further and job.shape[d] % self.shards(want) == 0:
                return d, more
        return None

    def shards(self, names: Iterable[str]) -> int:
        return math.prod(self.mesh[name] for name in names)

    def tile(self, shape: Iterable[int], spec: Spec) -> Shape:
        """A shard's shape. If the mesh does not divide an axis, the last shards are padded."""
        return tuple(-(-n // self.shards(names)) for n, names in zip(shape, spec, strict=True))

    def needs_resharding(self, inputs: Inputs[Typed], given: Inputs[Spec], wanted: Spec) -> bool:
        """Whether an input or the result must cross devices, beyond what `indexed` always costs."""

        def is_local(have: Spec, want: Spec) -> bool:
            # Splitting an axis further only drops data. An all-gather over a summed axis is
            # unavoidable.
            kept = (tuple(n for n in names if n not in self.summed_axes) for names in have)
            return all(k == w[: len(k)] or h == w for h, k, w in zip(have, kept, want, strict=True))

        job = self.job
        needed = (self.spec(role, array.shape) for role, array in inputs.items())
        moves = [*zip(given.flat, needed, strict=True), (self.spec(job.output, job.shape), wanted)]
        return not all(is_local(*move) for move in moves)


def split_of(job: Job, given: Inputs[Spec], wanted: Spec, mesh: Mapping[str, int]) -> Split:
    """Chooses how to shard a job, from the inputs' specs `given` and the result's `wanted`."""
    access = job.access
    table = wanted if job.output == "table" else given["table"]
    # A window that is wider than one element along an indexed axis could span two shards.
    is_thin = {a: access.slice_sizes[a] == 1 for a in access.indexed}
    # Whether a collective can combine the shards' results.
    can_combine = not access.gives_positions and access.reducer != PRODUCT
    can_split = can_combine and (not access.padded or all(is_thin.values()))
    indexed = {a: table[a] for a in access.indexed if table[a] and is_thin[a] and can_split}

    def options(splitters: Iterable[tuple[Role, Spec]]) -> list[list[MeshAxes]]:
        proposed = zip(specs.proposals(job, splitters), access.axes, strict=True)
        whole = () if can_combine else access.bag_axes
        return [
            [] if axis.extent == 1 or axis.table in access.indexed or axis.batch in whole else found
            for found, axis in proposed
        ]

    work = specs.completed([()] * len(access.axes), options([("table", table)]))
    others = options([*given.items(), (job.output, wanted)])
    work = specs.completed(work, others, taken=specs.used_by(indexed.values()))
    return Split(job, mesh, work, indexed)
