"""The long differential run: python -m tests.fuzz [--cases N] [--seed S] [--engines ...]

A case is one draw of data for one random program, checked forward and backward. The calls of the
default CPU engine are then replayed under the sanitizers.
"""

import argparse
import contextlib
import random
import tempfile
from pathlib import Path

import jax

from tests import cases, engines, sanitized

DRAWS = 30


def run(spec, programs, seed):
    with engines.using(spec) as engine:
        for number in range(programs):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engines", nargs="+", default=["cpu", "cpu", "xla", *engines.NATIVE])
    given = parser.parse_args()
    programs = -(-given.cases // (DRAWS * len(given.engines)))
    for number, spec in enumerate(given.engines):
        with tempfile.TemporaryDirectory() as folder:
            calls = Path(folder, "calls")
            with sanitized.recording(calls) if spec == "cpu" else contextlib.nullcontext():
                run(spec, programs, f"{given.seed}.{number}")
            print(f"{spec}: {programs * DRAWS} cases agree", flush=True)
            for sanitizer in sanitized.SANITIZERS if spec == "cpu" else ():
                replayed, refused = sanitized.replay(calls, sanitizer, 3)
                print(
                    f"  {sanitizer}: {replayed} calls clean, {refused} corrupt plans refused",
                    flush=True,
                )


if __name__ == "__main__":
    main()
