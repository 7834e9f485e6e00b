"""Each function gives a step and its arguments, and its docstring is the name in the tables."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np

Step = tuple[Callable[..., Any], tuple[Any, ...]]
STEPS: dict[str, Callable[[], Step]] = {}


def listed(make: Callable[[], Step]) -> Callable[[], Step]:
    STEPS[make.__name__] = make
    return make


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def uniform(high: float, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).uniform(0, high, shape), np.float32)


def integers(high: int, *shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape), np.int32)


def keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.PRNGKey(0), count)


@listed
def scico() -> Step:
    """SCICO: a gradient step of CT"""
    from scico.linop.xray import XRayTransform2D

    project = XRayTransform2D((256, 256), np.linspace(0, np.pi, 180, endpoint=False))
    args = normal(256, 256), normal(*project.output_shape)
    return lambda x, y: x - 1e-3 * project.T(project(x) - y), args


@listed
def mbirjax() -> Step:
    """MBIRJAX: forward and back projection"""
    os.environ["MBIRJAX_NUM_CPU_DEVICES"] = "1"
    import mbirjax as mj
    from mbirjax import projectors

    sinogram = 64, 40, 128
    model = mj.ParallelBeamModel(sinogram, jnp.linspace(0, np.pi, sinogram[0], endpoint=False))
    shape = model.get_params("recon_shape")
    pixels = jnp.asarray(mj.gen_full_indices(shape))
    voxels = normal(len(pixels), shape[2])
    # The public projectors refuse to run under `jit`, so record the jitted drivers that they call.
    names = "_jit_sparse_forward_project", "_jit_sparse_back_project"
    forward, back = (getattr(projectors, name) for name in names)
    with mock.patch.multiple(projectors, **dict.fromkeys(names, mock.DEFAULT)) as recorded:
        for driver in recorded.values():
            driver.return_value = jnp.zeros(())
        model.projector_functions.sparse_forward_project(voxels, pixels)
        model.projector_functions.sparse_back_project(normal(*sinogram), pixels)
    there, home = (recorded[name].call_args for name in names)

    def both(voxels: Any, angles: Any, pixels: Any, centres: Any, back_centres: Any) -> Any:
        views = forward(angles, voxels, pixels, centres, **there.kwargs)
        return back(angles, views, pixels, back_centres, **home.kwargs)

    return both, (voxels, there.args[0], pixels, there.args[3], home.args[3])


@listed
def healpy() -> Step:
    """jax-healpy: gradient of a fit of sky maps"""
    jax.config.update("jax_enable_x64", True)
    import jax_healpy

    t = np.arange(1_000_000)
    scan = 1.57 + 1.4 * np.sin(t * 2e-3), (t * 1.3e-5 + 0.8 * np.cos(t * 2e-3)) % (2 * np.pi)

    def loss(maps: Any, theta: Any, phi: Any, psi: Any, data: Any) -> Any:
        i, q, u = jax_healpy.get_interp_val(maps, theta, phi)
        return jnp.mean((i + q * jnp.cos(2 * psi) + u * jnp.sin(2 * psi) - data) ** 2)

    args = normal(3, 12 * 256**2), *scan, t * 0.1, normal(len(t))
    return jax.value_and_grad(loss), tuple(jnp.asarray(x, float) for x in args)


@listed
def cryojax() -> Step:
    """cryoJAX: gradient of images of 10,000 atoms"""
    import cryojax.simulator as cs

    theory = cs.ContrastTransferTheory(cs.AstigmaticCTF(defocus_in_angstroms=10000.0))
    integrator = cs.GaussianMixtureProjection(n_spread=9)

    def loss(atoms: Any, angles: Any, images: Any) -> Any:
        volume = cs.GaussianMixtureVolume(atoms, 1.0, 1.0)
        config = cs.BasicImageConfig((128, 128), 1.0, 300.0)  # in here, as it caches its grids

        def image(a: Any) -> Any:
            pose = cs.EulerAnglePose(phi_angle=a[0], theta_angle=a[1], psi_angle=a[2])
            model = cs.make_image_model(volume, config, pose, theory, volume_integrator=integrator)
            return model.simulate()

        return jnp.mean((jax.vmap(image)(angles) - images) ** 2)

    args = 15 * normal(10_000, 3), uniform(180, 8, 3), normal(8, 128, 128)
    return jax.value_and_grad(loss, (0, 1)), args


@listed
def nufftax() -> Step:
    """nufftax: the normal operator of radial MRI"""
    from nufftax import nufft2d1, nufft2d2

    radii, angles = np.linspace(-np.pi, np.pi, 512, endpoint=False), np.arange(201) * 1.9416
    x, y = (jnp.asarray(np.outer(f(angles), radii).ravel(), np.float32) for f in (np.cos, np.sin))

    def operator(image: Any, x: Any, y: Any) -> Any:
        return nufft2d1(x, y, nufft2d2(x, y, image, eps=1e-4), image.shape, eps=1e-4)

    return operator, (normal(256, 256) + 1j * normal(256, 256, seed=1), x, y)


@listed
def pgmax() -> Step:
    """PGMax: belief propagation on a grid"""
    # PGMax predates the removal of these two names.
    vars(jax.lib).setdefault("xla_bridge", jax.extend.backend)
    vars(np).setdefault("NINF", -np.inf)
    from pgmax import fgraph, fgroup, infer, vgroup

    n, spins = 128, vgroup.NDVarArray(num_states=2, shape=(128, 128))
    graph = fgraph.FactorGraph(variable_groups=spins)
    pairs = [
        [spins[i, j], spins[(i + down) % n, (j + 1 - down) % n]]
        for i, j, down in np.ndindex(n, n, 2)
    ]
    coupling = 0.8 * np.array([[1.0, -1.0], [-1.0, 1.0]])
    graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=coupling))
    bp = infer.build_inferer(graph.bp_state, backend="bp")

    def beliefs(evidence: Any) -> Any:
        arrays = bp.run(bp.init(evidence_updates={spins: evidence}), num_iters=20, temperature=0.0)
        return bp.get_beliefs(arrays)[spins]

    return beliefs, (normal(n, n, 2),)


@listed
def pgx() -> Step:
    """pgx: random moves in 256 games of chess"""
    from pgx import make

    chess = make("chess")

    def move(state: Any, key: Any) -> tuple[Any, None]:
        action = jax.random.categorical(key, jnp.log(state.legal_action_mask.astype(np.float32)))
        return jax.vmap(chess.step)(state, action), None

    def play(games: Any, moves: Any) -> Any:
        state, _ = jax.lax.scan(move, jax.vmap(chess.init)(games), moves)
        return state.observation, state.legal_action_mask, state.rewards

    return play, (keys(256), keys(4))


@listed
def jaxkd() -> Step:
    """jaxkd: a k-d tree, and neighbours in it"""
    from jaxkd import build_tree, query_neighbors

    args = normal(50_000, 3), normal(10_000, 3, seed=1)
    return lambda points, queries: query_neighbors(build_tree(points), queries, k=8), args


@listed
def nequix() -> Step:
    """Nequix: forces on 216 atoms"""
    import ase.build
    import equinox
    import jraph
    from matscipy.neighbours import neighbour_list
    from nequix.model import Nequix

    atoms = ase.build.bulk("Si", cubic=True).repeat(3)
    atoms.rattle(0.05, seed=0)
    receivers, senders, shifts = neighbour_list("ijS", atoms, 6.0)
    nodes = {"species": np.full(len(atoms), 13, np.int32), "positions": np.float32(atoms.positions)}
    cells = {"cell": np.float32(atoms.cell.array)[None]}
    sizes = np.array([len(atoms)]), np.array([len(senders)])
    edges = {"shifts": np.float32(shifts)}
    graph = jraph.GraphsTuple(nodes, edges, receivers, senders, cells, *sizes)
    graph = jraph.pad_with_graphs(graph, len(atoms) + 1, len(senders) + 64)
    model = Nequix(
        jax.random.PRNGKey(0),
        89,
        cutoff=6.0,
        hidden_irreps="128x0e + 64x1o + 32x2e + 32x3o",
        n_layers=4,
        radial_mlp_layers=2,
        radial_polynomial_p=6.0,
        index_weights=False,
        layer_norm=True,
        avg_n_neighbors=46.0,
    )
    params, static = equinox.partition(model, equinox.is_array)
    return lambda p, g: equinox.combine(p, static)(g), (params, jax.tree.map(jnp.asarray, graph))


@listed
def jaxley() -> Step:
    """Jaxley: gradient through 100 neurons"""
    import jaxley as jx
    from jaxley.channels import HH
    from jaxley.connect import fully_connect
    from jaxley.synapses import IonotropicSynapse

    cell = jx.Cell(jx.Branch(jx.Compartment(), ncomp=4), parents=[-1, 0, 0, 1, 1, 2, 2])
    net, inputs, outputs = jx.Network([cell] * 100), range(50), range(50, 100)
    np.random.seed(0)
    fully_connect(net.cell(inputs), net.cell(outputs), IonotropicSynapse())
    net.insert(HH())
    current = jx.step_current(0.5, 3.0, 0.1, 0.025, 5.0)
    net.cell(inputs).branch(0).loc(0.0).stimulate(current, verbose=False)
    net.cell(outputs).branch(0).loc(0.0).record(verbose=False)
    net.IonotropicSynapse.edge("all").make_trainable("IonotropicSynapse_gS", verbose=False)
    net.make_trainable("HH_gNa", verbose=False)
    step = jax.value_and_grad(lambda p: jnp.mean((jx.integrate(net, params=p) + 60) ** 2))
    return step, (net.get_parameters(),)


# The steps below were timed before anyone had profiled them.
PROFILED = tuple(STEPS)


@listed
def pix() -> Step:
    """PIX: rotations and crops"""
    import dm_pix

    def augmented(key: Any, image: Any) -> Any:
        turning, cropping = jax.random.split(key)
        turned = dm_pix.rotate(image, jax.random.uniform(turning))
        return dm_pix.random_crop(cropping, turned, (192, 192, 3))

    return jax.vmap(augmented), (keys(16), uniform(1, 16, 224, 224, 3))


@listed
def augmax() -> Step:
    """augmax: a chain of warps"""
    from augmax import ByteToFloat, Chain, HorizontalFlip, RandomSizedCrop, Rotate, Warp

    chain = Chain(RandomSizedCrop(160), HorizontalFlip(), Rotate(), Warp(), ByteToFloat())
    return jax.vmap(chain), (keys(32), integers(255, 32, 256, 256, 3).astype(np.uint8))


@listed
def interpax() -> Step:
    """interpax: cubic interpolation in 3-D"""
    from interpax import interp3d

    knots, args = [jnp.linspace(0, 1, 48)] * 3, (normal(48, 48, 48), uniform(1, 3, 100_000))
    return lambda grid, points: interp3d(*points, *knots, grid, method="cubic"), args


@listed
def numpyro() -> Step:
    """NumPyro: gradient of an item-response model"""
    from numpyro import distributions, sample
    from numpyro.infer.util import log_density

    sizes = {"ability": 20_000, "difficulty": 500, "slope": 500}

    def model(person: Any, item: Any, answer: Any) -> None:
        a, d, s = (sample(name, distributions.Normal().expand([n])) for name, n in sizes.items())
        logits = jnp.exp(s[item]) * (a[person] - d[item])
        sample("answer", distributions.Bernoulli(logits=logits), obs=answer)

    data = (integers(high, 1_000_000, seed=high) for high in (20_000, 500, 2))
    params = {name: normal(n) / 3 for name, n in sizes.items()}
    return jax.value_and_grad(lambda p, *x: log_density(model, x, {}, p)[0]), (params, *data)


@listed
def blackjax() -> Step:
    """BlackJAX: resampling in a particle filter"""
    from blackjax.smc.resampling import systematic

    def step(x: Any, given: Any) -> tuple[Any, Any]:
        key, observed = given
        x = x[systematic(key, jax.nn.softmax(-0.5 * (x[:, 0] - observed) ** 2), len(x))]
        return 0.9 * x + 0.1 * jnp.sin(x[:, ::-1] * 7), (x * x).mean(0)

    args = normal(200_000, 4), keys(10), normal(10)
    return lambda x, *given: jax.lax.scan(step, x, given)[1], args


@listed
def cfd() -> Step:
    """JAX-CFD: semi-Lagrangian advection"""
    from jax_cfd.base import advection, boundaries, grids

    grid = grids.Grid((512, 512), domain=((0, 6.28), (0, 6.28)))

    def field(values: Any, offset: Any) -> Any:
        periodic = boundaries.periodic_boundary_conditions(2)
        return grids.GridVariable(grids.GridArray(values, offset, grid), periodic)

    def advected(velocity: Any, tracer: Any) -> Any:
        def step(_: Any, values: Any) -> Any:
            flow = tuple(map(field, velocity, grid.cell_faces))
            return advection.advect_step_semilagrangian(
                field(values, grid.cell_center), flow, 0.01
            ).data

        return jax.lax.fori_loop(0, 10, step, tracer)

    return advected, (normal(2, 512, 512), normal(512, 512))


@listed
def mctx() -> Step:
    """Mctx: a tree search"""
    from mctx import RecurrentFnOutput, RootFnOutput, muzero_policy

    def dynamics(params: Any, _: Any, action: Any, state: Any) -> tuple[Any, Any]:
        state = jnp.tanh(state @ params[0] + params[1][action])
        discount = jnp.full(len(state), 0.99)
        outputs = {"reward": state[:, 0], "prior_logits": state[:, :18], "value": state[:, 1]}
        return RecurrentFnOutput(discount=discount, **outputs), state

    def search(params: Any, state: Any, key: Any) -> Any:
        root = RootFnOutput(prior_logits=state[:, :18], value=state[:, 1], embedding=state)
        return muzero_policy(params, key, root, dynamics, num_simulations=32).action_weights

    return search, ((normal(32, 32) / 5, normal(18, 32)), normal(256, 32), keys(1)[0])


@listed
def flashbax() -> Step:
    """Flashbax: prioritised replay"""
    from flashbax import make_prioritised_flat_buffer

    buffer = make_prioritised_flat_buffer(200_000, 10, 1024, add_sequences=True, add_batch_size=64)
    empty = buffer.init({"seen": jnp.zeros(32), "reward": jnp.zeros(())})
    filled = buffer.add(empty, {"seen": normal(64, 2000, 32), "reward": normal(64, 2000)})

    def step(state: Any, key: Any) -> tuple[Any, Any]:
        batch = buffer.sample(state, key)
        first = batch.experience.first
        state = buffer.set_priorities(state, batch.indices, abs(first["reward"]) + 0.1)
        return state, first["seen"].mean()

    return lambda state, draws: jax.lax.scan(step, state, draws)[1], (filled, keys(50))


@listed
def minigrid() -> Step:
    """XLand-MiniGrid: 2,048 episodes"""
    import xminigrid

    world, params = xminigrid.make("MiniGrid-DoorKey-16x16")

    def step(state: Any, action: Any) -> tuple[Any, Any]:
        state = world.step(params, state, action)
        return state, state.observation.sum()

    def episode(key: Any) -> Any:
        return jax.lax.scan(step, world.reset(params, key), jax.random.randint(key, (32,), 0, 6))[1]

    return jax.vmap(episode), (keys(2048),)


@listed
def craftax() -> Step:
    """Craftax: a step of 256 games"""
    from craftax.craftax_env import make_craftax_env_from_name

    world = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    states = jax.jit(jax.vmap(lambda key: world.reset(key, world.default_params)[1]))(keys(256))
    step = jax.vmap(lambda *args: world.step(*args, world.default_params)[:2])
    return step, (keys(256), states, integers(17, 256))
