"""What a process does with the memory that it has freed."""

import ctypes
import functools
import gc
import platform

import pyarrow as pa

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


@functools.cache
def reuse_memory() -> None:
    """For the pipeline's processes, which make the same large arrays for every block.

    Handed back to the kernel, their pages would be faulted in and zeroed again, which takes a fifth of the time.
    """
    gc.set_threshold(10_000)  # chats make many small objects, and almost no cycles

    if platform.libc_ver()[0] == "glibc":
        pa.set_memory_pool(pa.system_memory_pool())
        for option, value in ((_MMAP_THRESHOLD, 32 << 20), (_TOP_PAD, 64 << 20), (_TRIM_THRESHOLD, 256 << 20)):
            ctypes.CDLL(None).mallopt(option, value)


def release_memory() -> None:
    """For the driver, which is done with its sample and has a long wait ahead."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
