"""Which axes of an array are short, and which hold its points."""

import math

from jaxgather._core.access import Shape

SHORT = 9  # the largest size of a short axis; XLA:CPU vectorises well enough along a longer one
LONGEST_ROW = 4  # elements; XLA and our kernels move longer ones as vectors
MOST_PLANES = 96  # of one value; each is an operation to compile
FEWEST_POINTS = 8192  # with fewer, a program must run thousands of times to repay the compilation


def short_axes(shape: Shape) -> frozenset[int]:
    """The short axes after the last long one, apart from those of size 1."""
    first = max((d + 1 for d, n in enumerate(shape) if n > SHORT), default=0)
    return frozenset(d for d in range(first, len(shape)) if shape[d] > 1)


def has_points(shape: Shape) -> bool:
    """Whether `shape` has enough points, that is, elements apart from its short axes, to unroll."""
    if not all(isinstance(n, int) for n in shape):
        return False
    short = short_axes(shape)
    return math.prod(n for d, n in enumerate(shape) if d not in short) >= FEWEST_POINTS
