"""The settings of the C allocator and of the garbage collector."""

import atexit
import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def reuse_freed_memory() -> None:
    """Keep up to 1 GB of freed memory for the next array, in this process.

    glibc calls mmap for every large array, and the page faults take a quarter of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Return the heap's free pages to the operating system.

    glibc often cannot reuse a freed aligned array for the next one of the same size, so after
    `reuse_freed_memory` a sequence of large arrays grows the heap.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def skip_collection_at_exit() -> None:
    """Leave JAX's caches to the operating system. Collecting them delays the exit by a second."""
    atexit.register(gc.freeze)
