"""Programs on scalars and short rows at computed places. Each is `fn(p, cells)`.

`p` holds a `mesh` of three axes, an `image` with channels, a `table` of pairs, and for each point a
position `x` and a `mass`. `cells` are four stored indices into the table for each point.
"""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgather as jg
from tests import spellings

SIDE, ROWS = 12, 50
CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))
PADDINGS = (1, 0, 0), (1, 0, 1), (2, -1, 0), (-1, 1, 1)


def arguments(points, seed=0):
    rng = np.random.default_rng(seed)
    sizes = {"mesh": (SIDE,) * 3, "image": (SIDE, SIDE + 1, 3), "table": (ROWS, 2), "mass": points}
    p = {name: rng.standard_normal(shape, np.float32) for name, shape in sizes.items()}
    p["x"] = np.float32(rng.uniform(-2, SIDE + 2, (points, 3)))
    return jax.tree.map(jnp.asarray, (p, rng.integers(-ROWS, ROWS, (points, 4), np.int32)))


def cloud(x):
    corners = jnp.floor(x)[..., None, :] + CORNERS
    return corners.astype(int), (1 - jnp.abs(x[..., None, :] - corners)).prod(-1)


def read(p, _):
    places, weights = cloud(p["x"])
    return (p["mesh"][*jnp.unstack(places % SIDE, axis=-1)] * weights).sum(-1)


def deposit(p, _, dtype=np.float32):
    places, weights = cloud(p["x"])
    updates = (weights * p["mass"][:, None]).astype(dtype)
    return jnp.zeros_like(p["mesh"], dtype).at[*jnp.moveaxis(places, -1, 0)].add(updates)


def spline_read(p, _):
    nodes = jnp.round(p["x"])[:, :, None] + jnp.arange(-1, 2)
    apart = jnp.abs(p["x"][:, :, None] - nodes)
    a, b, c = jnp.unstack(jnp.where(apart < 0.5, 0.75 - apart**2, (1.5 - apart) ** 2 / 2), axis=1)
    i, j, k = jnp.unstack(nodes.astype(int), axis=1)
    taps = p["mesh"][i[:, :, None, None], j[:, None, :, None], k[:, None, None, :]]
    return jnp.einsum("nijk,ni,nj,nk->n", taps, a, b, c)


def hash_grid(p, _):
    def level(table, scale):
        places, weights = cloud(p["x"] * scale)
        keys = places.astype(np.uint32) * np.uint32([1, 2654435761, 805459861])
        rows = table[(keys[..., 0] ^ keys[..., 1] ^ keys[..., 2]) % ROWS]
        return (rows * weights[..., None]).sum(1)

    scales = jnp.linspace(1, 2, 10)
    return jax.vmap(level, out_axes=1)(p["table"] * scales[:, None, None], scales)


def windows(mode):
    def fn(p, _):
        at = p["x"][:, :2]
        taps = jg.gather_windows(p["image"], jnp.floor(at).astype(int), (2, 2, 3), mode=mode)
        down, across = (jnp.stack([1 - t, t], -1) for t in (at - jnp.floor(at)).T)
        return (taps * down[:, :, None, None] * across[:, None, :, None]).sum((1, 2))

    return fn


def slices(p, _):
    def one(at):
        patch = lax.dynamic_slice(p["mesh"], at.astype(int), (2, 2, 2))
        for t in at % 1:
            patch = patch[0] * (1 - t) + patch[1] * t
        return patch

    return jax.vmap(one)(p["x"])


def direct_bags(p, _):
    places, weights = cloud(p["x"])
    return jg.gather_sum(p["table"], places @ np.array([5, 2, 1]), weights, mask=weights > 0.01)


def neighbour_energy(p, cells):
    apart = p["x"][cells] - p["x"][:, None]
    return jnp.exp(-jnp.linalg.norm(apart - SIDE * jnp.round(apart / SIDE) + 0.1, axis=-1)).sum(1)


def elements(p, cells):
    slopes = np.float32([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    strains = jnp.einsum("eai,aj->eij", p["table"][cells], slopes)
    areas = strains[:, 0, 0] * strains[:, 1, 1] - strains[:, 0, 1] * strains[:, 1, 0]
    forces = jnp.einsum("eij,aj,e->eai", strains, slopes, areas * p["mass"])
    return jnp.zeros_like(p["table"]).at[cells].add(forces)


def time_steps(p, cells):
    def step(x, _):
        density = deposit(p | {"x": x}, cells) / len(x)
        return x + read(p | {"x": x, "mesh": density}, cells)[:, None], None

    return lax.scan(step, p["x"], length=2)[0]


ALL = {
    "cloud-in-cell read": read,
    "cloud-in-cell deposit": deposit,
    "spline": spline_read,
    "hash grid": hash_grid,
    **{f"windows, {mode}": windows(mode) for mode in ("edge", "wrap", "pad", "clip")},
    "dynamic slices": slices,
    "direct bags": direct_bags,
    "neighbours": neighbour_energy,
    "elements": elements,
    "time steps": time_steps,
}


def drawn(seed):
    """A random program of the same kind. Its values have an axis of points, and then short ones."""

    def fn(p, cells):
        draw = random.Random(seed)
        count, pool, tables = len(cells), [p["x"], p["table"][cells]], [p["table"], p["mesh"]]

        def axis(x):
            return draw.randrange(1, x.ndim)

        def indices(x):
            return lax.stop_gradient(jnp.floor(p["x"] * 3))[:, :1].astype(int).reshape(
                -1, *[1] * (x.ndim - 1)
            ) + np.arange(x[0].size).reshape(x.shape[1:]) * draw.choice([-7, 1, 3])

        def options():
            return {"mode": draw.choice(["clip", "fill"])}

        def lookup(x):
            table = draw.choice(tables)
            key = [indices(x) for _ in range(table.ndim - (table.shape[-1] == 2))]
            rows = table.at[*key].get(**options(), fill_value=draw.choice([0, 2]))
            return rows * x.reshape(*x.shape, *[1] * (rows.ndim - x.ndim))

        def scatter(x):
            table = draw.choice(tables)
            key = [indices(x) for _ in range(table.ndim - (table.shape[-1] == 2))]
            updates = x[..., None] * jnp.arange(1.0, 3) if len(key) < table.ndim else x
            tables.append(jnp.tanh(table.at[*key].add(updates / count, **options())))
            return x

        def with_other(x):
            other = draw.choice(pool).reshape(count, -1)[:, :2]
            return jnp.sin(x[..., None] + other.reshape(count, *[1] * (x.ndim - 1), -1))

        steps = [
            lookup, lookup, scatter, scatter, with_other,
            lambda x: jnp.where(indices(x) % 3 > 0, jnp.tanh(x), x * x / 4),
            lambda x: x - x.mean(axis(x), keepdims=True),
            lambda x: jnp.cos(x).prod(axis(x), keepdims=True) + x.mean((0, axis(x))).sum(),
            lambda x: jnp.flip(x, axis(x)) + jnp.roll(x, 1, axis(x)),
            lambda x: jnp.swapaxes(x, 1, -1),
            lambda x: x.reshape(count, -1),
            lambda x: x.T.reshape(-1, count)[::2].T,
            lambda x: jnp.stack([x, jnp.sin(x)], axis(x)),
            lambda x: jnp.concatenate(jnp.split(x, [1], -1)[::-1], -1),
            lambda x: sum(jnp.unstack(x, axis=axis(x)))[..., None],
            lambda x: lax.pad(x, 0.5, [(0, 0, 0)] * (x.ndim - 1) + [draw.choice(PADDINGS)]),
            lambda x: x @ jnp.cos(jnp.arange(x.shape[-1] * 2.0)).reshape(-1, 2),
            lambda x: jnp.einsum("n...i,n...j->nij", x, jnp.sin(x)) / x[0].size,
            lambda x: x.cumsum(-1) + x[::-1],
            lambda x: jg.gather_sum(p["table"], indices(x), x),
        ]  # fmt: skip
        for _ in range(draw.randint(3, 8)):
            step = draw.choice(steps) if draw.random() < 0.7 else lookup
            if step is not scatter:  # which keeps its result
                step = draw.choice([lambda f: f] * 6 + [jax.jit, jax.checkpoint])(step)
            made = step(pool[-1] if draw.random() < 0.7 else draw.choice(pool))
            pool.append(made if made[0].size <= 16 else made.reshape(count, -1)[:, :4])
        last = pool[-1].reshape(count, -1)
        last = last.sum(1) if draw.random() < 0.7 else last.ravel()
        return jnp.concatenate([last, tables[-1].ravel()])

    return fn


def check(seed):
    """Compares it, perhaps in chunks, with plain JAX. Returns what `explain` says."""
    draw = random.Random(seed)
    args, name = arguments(draw.randint(20, 60), seed), draw.choice(list(spellings.USES))
    chunk_bytes = draw.choice([None, 1000])
    changes = lambda f: jg.accelerate(f, chunk_bytes=chunk_bytes), lambda f: f
    ours, plain = (jax.jit(spellings.USES[name](x, drawn(seed))) for x in changes)
    try:
        spellings.assert_close(ours(*args), plain(*args))
    except Exception as error:
        error.add_note(f"The seed is {seed}, with {name}.")
        raise
    return jg.explain(ours, *args)
