"""XLA's persistent compilation cache, stored as entries of `brainpace.io.cache`."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache as jax_cache

from brainpace.io.cache import get_cache_directory, read_cached_array, write_cached_array
from brainpace.io.files import compute_hash


class ExecutableCache:
    """Implements JAX's cache interface with atomic writes and checksums.

    JAX's own implementation writes in place, and never replaces an entry. An entry that a killed
    process truncated is then recompiled, with a warning, by every later process.

    Args:
        directory: The result of `get_cache_directory`.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory  # JAX reads this attribute.

    def _get_entry_path(self, key: str) -> Path:
        return self._path / f"{compute_hash(key)}.npy"

    def get(self, key: str) -> bytes | None:
        """Return the serialized executable, or None if it is missing or damaged."""
        content = read_cached_array(self._get_entry_path(key))
        return None if content is None else content.tobytes()

    def put(self, key: str, value: bytes) -> None:
        """Store a serialized executable, unless the disk is full."""
        with suppress(OSError):
            write_cached_array(self._get_entry_path(key), np.frombuffer(value, np.uint8))


def _compute_processor_hash() -> str:
    """Compiled CPU code needs its instruction set, and a cluster's nodes share the cache."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    feature_lines = [line for line in lines if line.startswith(("flags", "Features"))]
    return compute_hash(platform.machine(), feature_lines[:1])[:8]


@cache
def _register_executable_cache(directory: Path) -> None:
    """JAX has no public way to supply a cache, so its factory function is wrapped."""
    get_default_cache = jax_cache.get_file_cache

    def get_file_cache(path: str) -> Any:
        is_own_directory = path == str(directory)
        return (ExecutableCache(directory), path) if is_own_directory else get_default_cache(path)

    jax_cache.get_file_cache = get_file_cache


def enable_compilation_cache() -> None:
    """Store compiled code in the user's cache, unless JAX already has a cache directory."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    directory = get_cache_directory(f"xla-{_compute_processor_hash()}")
    _register_executable_cache(directory)
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax_cache.reset_cache()  # An earlier compilation has recorded that there is no cache.
