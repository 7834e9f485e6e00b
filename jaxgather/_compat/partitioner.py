"""Has XLA's partitioner call us back, to split a custom call over Auto mesh axes."""

import functools
import importlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgather._compat.optional import optional

# XLA's tile assignment for one array: the number of the device that holds each shard. It has an
# axis for each of the array's, and a last one for the replicas of a shard.
Tiling = np.ndarray


class ShardProgram(NamedTuple):
    """What each device runs in place of a custom call, and how it needs the arrays to be split."""

    lowered: jax.stages.Lowered
    arguments: Sequence[Tiling]
    result: Tiling


# Takes a call's key, and the tilings of its arguments and of its result.
Partitioner = Callable[[str, Sequence[Tiling], Tiling], ShardProgram | None]

_SPLIT_TARGET = "jaxgather_split"


def uses_shardy() -> bool:
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def register_partitioner(partitioner: Partitioner) -> bool:
    """Has XLA ask `partitioner` about each call from `emit_split_call`.

    Returns False if this JAX has no such hook.
    """
    register = optional("jaxlib.xla_client", "register_custom_call_partitioner")
    for_plugins = optional("jax._src.xla_bridge", "register_plugin_callbacks")
    if register is None or for_plugins is None:
        return False
    hooks = functools.partial(
        register,
        name=_SPLIT_TARGET,
        partition=functools.partial(_partition, partitioner),
        # Only GSPMD asks these two, as it may for a program that holds an old export.
        prop_user_sharding=lambda sharding, *_: sharding,
        infer_sharding_from_operands=lambda _, shardings, *__: shardings[-1],
    )
    try:
        hooks()
    except TypeError:
        return False
    for_plugins(hooks)
    return True


def emit_split_call(key: str, devices: int, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Emits a call that returns its last argument, unless the partitioner gives a program for it.

    Shardings spread only between that argument and the result, just as if there were no call.
    """
    types = [ir.RankedTensorType(value.type) for value in values]
    sizes = [size for each in types for size in each.shape]
    names = [chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n in range(len(sizes))]
    unused = iter(names)
    axes = [f"[{', '.join(next(unused) for _ in each.shape)}]" for each in types]
    factors = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))
    rule = f"#sdy.op_sharding_rule<({', '.join(axes)})->({axes[-1]}) {{{factors}}}, custom>"
    config = {"key": key, "devices": devices, "types": [str(t.element_type) for t in types]}
    attributes = {
        "call_target_name": ir.StringAttr.get(_SPLIT_TARGET),
        "backend_config": ir.StringAttr.get(json.dumps(config)),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 2),
        "sdy.sharding_rule": ir.Attribute.parse(rule),
    }
    call = ir.Operation.create("stablehlo.custom_call", types[-1:], list(values), attributes)
    return list(call.results)


def _partition(
    partitioner: Partitioner, shapes: Any, shardings: Any, _: object, result: Any, text: bytes
) -> tuple[bytes, list[object], object]:
    """XLA's callback. Returns a shard's program, and the shardings of its arguments and result.

    With no program from `partitioner`, it gives one that just returns its last argument.
    """
    config = json.loads(text)

    def tile_types(splits: Sequence[Any]) -> list[str]:
        tiles = (
            split.tile(shape).dimensions() for split, shape in zip(splits, shapes, strict=True)
        )
        pairs = zip(tiles, config["types"], strict=True)
        return [f"tensor<{'x'.join([*map(str, tile), name])}>" for tile, name in pairs]

    ranks = [len(shape.dimensions()) for shape in shapes]
    tilings = [_tiling(*pair, config["devices"]) for pair in zip(shardings, ranks, strict=True)]
    program = partitioner(config["key"], tilings, _tiling(result, ranks[-1], config["devices"]))
    if program is not None:
        wanted, made = list(map(_sharding, program.arguments)), _sharding(program.result)
        module: Any = program.lowered.compiler_ir()
        found = cast(Any, ir.SymbolTable(module.operation)["main"]).type
        expected = [*tile_types(wanted), tile_types([*wanted[:-1], made])[-1]]
        if list(map(str, [*found.inputs, *found.results])) != expected:  # XLA would abort
            raise TypeError(f"a shard's program has the type {found}, and not {expected}")
        return mlir.module_to_bytecode(module), wanted, made
    kept = [*shardings[:-1], result]
    types = tile_types(kept)
    arguments = ", ".join(f"%arg{n}: {each}" for n, each in enumerate(types))
    body = f"return %arg{len(types) - 1} : {types[-1]}"
    return f"func.func @main({arguments}) -> {types[-1]} {{ {body} }}".encode(), kept, result


def _tiling(sharding: Any, rank: int, devices: int) -> Tiling:
    if sharding.is_replicated():
        return np.arange(devices).reshape(*[1] * rank, devices)
    tiles = sharding.tile_assignment_dimensions()[:rank]
    return np.reshape(sharding.tile_assignment_devices(), (*tiles, devices // math.prod(tiles)))


def _sharding(tiling: Tiling) -> object:
    client = importlib.import_module("jaxlib.xla_client")
    copies = tiling.shape[-1]
    if copies == tiling.size:
        return client.HloSharding.replicate()
    proto = client.OpSharding()
    proto.type, proto.replicate_on_last_tile_dim = client.OpSharding.Type.OTHER, copies > 1
    proto.tile_assignment_dimensions = tiling.shape if copies > 1 else tiling.shape[:-1]
    proto.tile_assignment_devices = tiling.ravel().tolist()
    return client.HloSharding.from_proto(proto)
