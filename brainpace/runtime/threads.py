"""Thread pools, and limits on the threads of BLAS and LAPACK."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController, threadpool_limits

_CHUNK_SIZE = 256
_MAX_THREAD_COUNT = 16
_MAX_SINGLE_THREAD_SIZE = 2048


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item] | np.ndarray
) -> Iterator[Result]:
    """Apply `function` to `items` in a thread pool, with one BLAS thread for each call.

    Args:
        function: A thread-safe function of one item.
        items: The arguments. They are submitted in chunks, which bounds the results in memory.

    Yields:
        The results, in the order of `items`.

    Examples:
        >>> list(map_in_threads(abs, [-1, 2, -3]))
        [1, 2, 3]
    """
    thread_count = min(count_usable_cores(), _MAX_THREAD_COUNT)
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(items), _CHUNK_SIZE):
            yield from pool.map(function, items[start : start + _CHUNK_SIZE])


@cache
def _get_lapack_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX solves with SciPy's LAPACK, which must be loaded first.

    return ThreadpoolController()


def limit_solver_threads(size: int) -> AbstractContextManager:
    """Limit LAPACK to one thread for a small system: its idle threads busy-wait and delay XLA's.

    Args:
        size: The number of rows of the matrix to factorize.

    Returns:
        A context manager, which has no effect for a `size` above 2,048.
    """
    if size > _MAX_SINGLE_THREAD_SIZE:
        return nullcontext()
    return _get_lapack_controller().limit(limits=1, user_api="blas")
