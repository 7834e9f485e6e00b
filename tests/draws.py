"""Random shapes, indices and values for the differential tests."""

import numpy as np

from tests import reference

SUMMED = ["float32", "float32", "bfloat16", "float16", "float64", "complex64", "complex128"]
SUMMED += ["float8_e4m3fn", "float8_e5m2"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SUM_TYPES = [
    *((dtype, dtype) for dtype in [*SUMMED, "int32", "int64", "uint8"]),
    *(
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
        ("int8", "float32"),
        ("uint8", "bfloat16"),
        ("float32", "float64"),
    ),
    *(("complex64", "float32"), ("float32", "complex64"), ("int16", "int32"), ("float16", "int32")),
]


def random_size(random, empty=True):
    if empty and random.randrange(40) == 39:
        return 0
    return random.choice([1, 2, 3, 4, 5, 8, 2, 3, 4, 7, 16, 33])


def random_shape(random, rank, most=3000, empty=True):
    shape = [random_size(random, empty) for _ in range(rank)]
    while np.prod(shape) > most:
        shape[np.argmax(shape)] //= 2
    return tuple(shape)


def some_ones(random, shape):
    return tuple(1 if random.randrange(4) == 3 else n for n in shape)


def draw_indices(rng, shape, size, dtype, wild):
    """In range, or with `wild` also just outside and at the ends of every integer type."""
    info, size = np.iinfo(dtype), np.maximum(np.asarray(size, int), 1)
    drawn = rng.integers(0, size if rng.random() < 0.8 else np.minimum(size, 2), shape).astype(
        object
    )
    if wild:
        near = rng.integers(-size - 3, size + 3, shape)
        edges = [
            s * 2**bits + d
            for bits in (7, 8, 15, 16, 30, 31, 32, 62, 63, 64)
            for s in (1, -1)
            for d in (-1, 0, 1)
        ]
        far = rng.choice(np.array([e for e in edges if info.min <= e <= info.max], object), shape)
        drawn = np.where(
            rng.random(shape) < 0.5, drawn, np.where(rng.random(shape) < 0.7, near, far)
        )
    values = [min(max(int(v), info.min), info.max) for v in np.ravel(drawn)]
    return np.array(values, dtype).reshape(shape)


def any_bits(rng, shape, dtype):
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def small_numbers(rng, shape, dtype):
    """Their sums are exact in any order."""
    real, imaginary = rng.integers(-2, 3, (2, *shape))
    if dtype.kind == "c":
        return np.asarray(real + 1j * imaginary, dtype)
    return np.asarray(np.asarray(real).astype(dtype))


def rounded(exact, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(exact).astype(dtype)


def assert_same_numbers(actual, exact):
    assert actual.shape == exact.shape
    np.testing.assert_array_equal(
        reference.exact(actual), reference.exact(rounded(exact, actual.dtype))
    )
