"""What the tests of chunks share."""

import functools
import re
from unittest import mock

import jax

import jaxgather as jg
from jaxgather._tools import explain, findings
from tests import edge_work
from tests.edge_work import ALL
from tests.spellings import USES

NODES, EDGES, WIDTH = 40, 6007, 64  # a prime number of edges
ROWS_BYTES = EDGES * WIDTH * 4
ARGS = edge_work.arguments(NODES, EDGES, WIDTH)
chunked = functools.partial(jg.accelerate, chunk_bytes=2**17)


def unchanged(fn):
    return fn


def compiled(fn, *args):
    return jax.jit(fn).lower(*(args or ARGS)).compile()


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def loops(fn, *args, **options):
    """The number of chunks in each loop, by `explain`."""
    with mock.patch.dict(explain.MOST_IN_FULL, {findings.CHUNKS: None}):
        report = jg.explain(fn, *(args or ARGS), **options)
    return [int(n) for n in re.findall(r"^   \d+\. (\d+) chunks of", report, re.MULTILINE)]


@functools.cache
def plain(name, use):
    return compiled(USES[use](unchanged, ALL[name]))


def abstract(edges, nodes=2000):
    p, s, _ = edge_work.arguments(nodes, 8, WIDTH)
    ends = jax.ShapeDtypeStruct((edges,), s.dtype)
    return {k: x for k, x in p.items() if k != "e"}, ends, ends
