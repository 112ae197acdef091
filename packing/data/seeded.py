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
