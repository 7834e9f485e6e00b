"""The long differential run: python -m tests.fuzz [--cases N] [--programs N] [--seed S] [--engines]

A case is one draw of data for one random call, checked forward and backward. The calls of the
default CPU engine are then replayed under the sanitizers. The programs are those of `programs.py`,
with and without `accelerate`. LLVM's optimisation is on.
"""

import argparse
import contextlib
import functools
import itertools
import random
import tempfile
from pathlib import Path

import jax

import jaxgather as jg
from tests import cases, edge_work, engines, loop_work, point_work, programs, sanitized
from tests.program import test_jax_functions

DRAWS = 30


def run(spec, calls, seed):
    with engines.using(spec) as engine:
        for number in range(calls):
            name = f"{seed} {spec} {number}"
            try:
                cases.check(
                    cases.KINDS[number % len(cases.KINDS)], random.Random(name), engine, DRAWS
                )
            except Exception as error:
                error.add_note(f"The program's seed is {name!r}.")
                raise
            if number % 100 == 99:
                jax.clear_caches()


def run_programs(count, seed):
    """Equally many of each: small ones in several ways, and large ones as users would run them."""
    hoisted = [engines.at_any_cost, engines.hoisting_at_any_size]
    ways = {
        "small programs on the kernels": (1, None, [engines.at_any_cost]),
        "small programs, hoisted": (1, None, hoisted),
        "small programs, hoisted and on XLA": (1, None, [*hoisted, engines.without_kernels]),
        "small programs in chunks": (1, programs.TINY_CHUNKS, [engines.at_any_cost]),
        "small programs in chunks, on XLA": (1, programs.TINY_CHUNKS, []),
        "small programs in generated loops": (1, None, [engines.generating_at_any_cost]),
        "large programs under the cost rule": (programs.LARGE, None, []),
    }
    draw = random.Random(seed)
    for name, (scale, chunk_bytes, contexts) in ways.items():
        accelerate = functools.partial(jg.accelerate, chunk_bytes=chunk_bytes)
        with contextlib.ExitStack() as stack:
            for context in (lambda: engines.using("cpu"), *contexts):
                stack.enter_context(context())
            for number in range(count // len(ways)):
                use = draw.choice(list(programs.USES))
                programs.check(draw.getrandbits(32), use, accelerate, scale)
                if number % 50 == 49:
                    jax.clear_caches()
        print(f"{count // len(ways)} {name} agree", flush=True)
    for number in range(count // len(ways)):
        edge_work.check(draw.getrandbits(31))
        if number % 50 == 49:
            jax.clear_caches()
    print(f"{count // len(ways)} programs with work on each edge agree", flush=True)
    with engines.generating_at_any_cost():
        for number in range(count // len(ways)):
            point_work.check(draw.getrandbits(31))
            if number % 50 == 49:
                jax.clear_caches()
    print(f"{count // len(ways)} programs with short axes agree", flush=True)
    for _ in range(count):
        loop_work.check(draw.getrandbits(31))
    print(f"{count} programs agree in generated loops, between guard pages", flush=True)


def run_functions():
    """All of JAX's functions in every type. The suite has that only for float32."""
    names, parts = test_jax_functions.NAMES, test_jax_functions.PARTS
    types = [*test_jax_functions.TYPES, "float16", "float64", "int8", "uint32"]
    for dtype, part in itertools.product(types, range(parts)):
        with engines.using("cpu"), jax.enable_x64(dtype == "float64"):
            calls, options = test_jax_functions.calls_of(names[part::parts], dtype), {}
            if dtype == "float16":
                calls.pop("nn.dot_product_attention", None)  # XLA:CPU cannot compile it
                # This pass turns a division into a product, which rounds twice.
                options = {"xla_disable_hlo_passes": "algsimp"}
            test_jax_functions.check_values(calls, **options)
    print("JAX's functions agree in every type", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--programs", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engines", nargs="+", default=["cpu", "cpu", "xla", *engines.NATIVE])
    given = parser.parse_args()
    run_programs(given.programs, given.seed)
    run_functions()
    count = -(-given.cases // (DRAWS * len(given.engines)))
    for number, spec in enumerate(given.engines if count else ()):
        with tempfile.TemporaryDirectory() as folder:
            calls = Path(folder, "calls")
            with sanitized.recording(calls) if spec == "cpu" else contextlib.nullcontext():
                run(spec, count, f"{given.seed}.{number}")
            print(f"{spec}: {count * DRAWS} cases agree", flush=True)
            for sanitizer in sanitized.SANITIZERS if spec == "cpu" else ():
                replayed, refused = sanitized.replay(calls, sanitizer, 3)
                print(
                    f"  {sanitizer}: {replayed} calls clean, {refused} corrupt plans refused",
                    flush=True,
                )


if __name__ == "__main__":
    main()
