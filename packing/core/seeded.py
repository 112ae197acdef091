"""Every random choice in the stream, as a pure function of a key such as `(seed, "documents", epoch, block)`.

Only a bit generator's raw output is used. NumPy keeps that the same across its releases, which it does not promise for
`Generator.permutation`. A stopped run resumes with the same documents only while these functions, and the keys that
their callers pass, stay as they are.
"""

import numpy as np
import xxhash

# The constants of SplitMix64.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SHIFTS_AND_FACTORS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def number(*key: int | str) -> int:
    """Return a 64-bit number that depends on `key` alone."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, key)).encode())


def permutation(size: int, *key: int | str) -> np.ndarray:
    """Return the numbers below `size` in an order that depends on `key` alone."""
    draws = np.random.PCG64(number(*key)).random_raw(size)
    return np.argsort(draws, kind="stable")


def fractions(values: np.ndarray, *key: int | str) -> np.ndarray:
    """Map each integer in `values` to a float64 in [0, 1) that depends on that integer and on `key` alone."""
    states = values.astype(np.uint64) * _INCREMENT + np.uint64(number(*key))
    top_bits = mixed(states) >> 11  # the 53 bits that a float64 holds exactly
    return top_bits / 2.0**53


def mixed(values: np.ndarray) -> np.ndarray:
    """Scramble the bits of uint64 values, with the two multiplying rounds of SplitMix64's finalizer."""
    for shift, factor in _SHIFTS_AND_FACTORS:
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values
