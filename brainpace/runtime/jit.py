"""`jax.jit` with options that shorten compilation on CPUs and make GPUs deterministic."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

import jax

_BACKGROUND_POOL = ThreadPoolExecutor(1)


def jit_top_level(is_small: bool = False, **jit_options: Any) -> Callable[[Callable], Callable]:
    """Return a `jax.jit` decorator that adds the compiler options of the default backend.

    JAX accepts compiler options only for a function that no other compiled function calls.

    Args:
        is_small: Whether optimizing the code for a CPU would take longer than all of its calls.
        **jit_options: Keyword arguments of `jax.jit`.

    Returns:
        A decorator. The decorated function takes positional arguments only.
    """

    options: dict[str, dict[str, Any]] = {
        # Level 3 compiles slowly, and unrolls the CPU convolution's gradient into scalar code.
        "cpu": {"xla_backend_optimization_level": 0 if is_small else 1},
        # Otherwise kernels are chosen by timing them, and a resumed run would round differently.
        "gpu": {"xla_gpu_exclude_nondeterministic_ops": True},
    }

    def decorate(function: Callable) -> Callable:
        @cache
        def build_jitted_function(backend: str) -> Any:
            return jax.jit(function, compiler_options=options.get(backend), **jit_options)

        # Querying the backend initializes JAX, so it is deferred to the first call.
        wrapper: Any = wraps(function)(
            lambda *args: build_jitted_function(jax.default_backend())(*args)
        )
        wrapper.lower = lambda *args: build_jitted_function(jax.default_backend()).lower(*args)
        return wrapper

    return decorate


def compile_in_background(function: Any, mesh: jax.sharding.Mesh, *args: Any) -> Future:
    """Start to compile `function`, a result of `jit_top_level`, for a later call with such `args`.

    Args:
        function: The decorated function. It is not run.
        mesh: The mesh that will be current during the call.
        *args: Its arguments, with the shapes, types and shardings that they will have.

    Returns:
        The compilation. It needs no check, since the call would raise the same error.
    """

    def compile_function() -> None:
        with jax.set_mesh(mesh):
            function.lower(*args).compile()

    return _BACKGROUND_POOL.submit(compile_function)
