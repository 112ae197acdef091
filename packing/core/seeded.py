"""Every random choice in the stream.

Only a bit generator's raw output is used: NumPy keeps that the same across releases, which it does
not promise for `Generator.permutation`.
"""

import numpy as np
import xxhash


def number(*key: int | str) -> int:
    """A 64-bit number decided by `key` alone."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, key)).encode())


def permutation(size: int, *key: int | str) -> np.ndarray:
    return np.argsort(np.random.PCG64(number(*key)).random_raw(size), kind="stable")


def fractions(values: np.ndarray, *key: int | str) -> np.ndarray:
    """For each integer, a number from 0 to 1 that depends on it and on `key` alone."""
    return (mixed(values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(number(*key))) >> 11) / 2.0**53


def mixed(values: np.ndarray) -> np.ndarray:
    """The multiplying rounds of SplitMix64's finalizer, on uint64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values
