"""The user's cache of preprocessed scans and compiled code: checksums, leases and a size limit.

An entry is a file named by a hash. A process that reads or writes an entry lists it in a lease
file, and `trim_cache` evicts only entries that are in no live lease.
"""

import atexit
import io
import math
import os
import platform
import re
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from brainpace.errors import InputError, require
from brainpace.io.files import (
    TEMPORARY_SUFFIX,
    Arrays,
    compute_hash,
    open_atomic,
    read_arrays,
    write_arrays,
    write_text,
)

DEFAULT_SIZE_LIMIT_GB = 20.0
# BRAINPACE_CACHE may contain other data, so eviction requires both the marker and the name.
_MARKER_NAME = ".brainpace-cache"
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}\.np[yz]|\.[0-9a-f]{{32}}\{TEMPORARY_SUFFIX}")
_LEASE_DIRECTORY_NAME = "brainpace-leases"
# Applies where the holder cannot be queried: another host's process, or queued Slurm tasks.
_LEASE_TIMEOUT_SECONDS = 30 * 24 * 3600
_CHECKSUM_SIZE = 4
_HOST_ID = compute_hash(platform.node())[:12]

_leased_entries: defaultdict[Path, set[str]] = defaultdict(set)
"""The entries that this process has used, as "directory/file", by cache root."""
_lease_lock = threading.Lock()


def _get_cache_root() -> Path:
    if root := os.environ.get("BRAINPACE_CACHE"):
        return Path(root).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "brainpace").resolve()


def _get_size_limit() -> float:
    """Return the size limit in bytes."""
    text = os.environ.get("BRAINPACE_CACHE_GB") or DEFAULT_SIZE_LIMIT_GB
    limit_gb = math.nan
    with suppress(ValueError):
        limit_gb = float(text)
    require(limit_gb >= 0, f"BRAINPACE_CACHE_GB must be a number of gigabytes; got {text!r}.")
    return limit_gb * 1e9


@contextmanager
def _explain_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write to the cache directory {directory}: {error.strerror or error}. Set the "
            "environment variable BRAINPACE_CACHE to a writable directory with free space."
        ) from error


def get_cache_directory(name: str) -> Path:
    """Return a subdirectory of the cache, creating it with access for this user only.

    Args:
        name: The subdirectory's name, such as "volumes".

    Returns:
        Its absolute path, under `BRAINPACE_CACHE` or `~/.cache/brainpace`.

    Raises:
        InputError: If it is not writable, or `BRAINPACE_CACHE_GB` is invalid.
    """
    _get_size_limit()
    directory = _get_cache_root() / name
    try:
        with _explain_write_errors(directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (directory / _MARKER_NAME).write_bytes(b"")
    except OSError as error:
        raise InputError(str(error)) from error
    return directory


def _get_process_lease_path(root: Path) -> Path:
    return root / _LEASE_DIRECTORY_NAME / f"process-{_HOST_ID}-{os.getpid()}"


def _lease_entry(path: Path) -> None:
    """Protect `path` from eviction until this process exits, and record the time of use."""
    root, entry = path.parent.parent, f"{path.parent.name}/{path.name}"
    with _lease_lock, suppress(OSError):  # A full disk must not prevent reading.
        if entry in _leased_entries[root]:
            return
        _leased_entries[root].add(entry)
        lease_path = _get_process_lease_path(root)
        lease_path.parent.mkdir(mode=0o700, exist_ok=True)
        with lease_path.open("a") as file:
            file.write(f"{entry}\n")
        os.utime(path)


def _compute_checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_SIZE)


def write_cached_array(path: Path, array: np.ndarray) -> None:
    """Write an entry as an .npy file followed by a CRC-32, which `numpy.load` ignores.

    Args:
        path: `get_cache_directory(name) / f"{compute_hash(...)}.npy"`.
        array: An array of any shape.
    """
    _lease_entry(path)
    with _explain_write_errors(path.parent), open_atomic(path, durable=False) as file:
        np.save(file, array, allow_pickle=False)
        file.seek(0)
        checksum = 0
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
        file.write(checksum.to_bytes(_CHECKSUM_SIZE))


def read_cached_array(path: Path, memory_map: bool = False) -> np.ndarray | None:
    """Read an entry that `write_cached_array` wrote, and verify its checksum.

    Args:
        path: The entry's path.
        memory_map: Return a read-only memory map, for an array too large to copy.

    Returns:
        The array, or None if the entry is missing or damaged, and must be written again.
    """
    _lease_entry(path)
    try:
        content = np.memmap(path, mode="r").data if memory_map else path.read_bytes()
        view = memoryview(content)
        if _compute_checksum(view[:-_CHECKSUM_SIZE]) != view[-_CHECKSUM_SIZE:]:
            return None
        return np.load(path, mmap_mode="r") if memory_map else np.load(io.BytesIO(content))
    except (OSError, ValueError, EOFError):
        return None


def load_cached_array(path: Path, memory_map: bool = False) -> np.ndarray:
    """Read an entry that cannot be rebuilt at this point, as during training.

    Args:
        path: The entry's path.
        memory_map: As in `read_cached_array`.

    Returns:
        The array.

    Raises:
        InputError: If the entry is missing or damaged.
    """
    array = read_cached_array(path, memory_map)
    if array is None:
        raise InputError(
            f"The cache entry {path} is missing or damaged. Load the scans again, or run the same "
            "command again, to rebuild it. BRAINPACE_CACHE must be visible from every node."
        )
    return array


def write_cached_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write several arrays as one entry. The .npz format has a CRC-32 for each.

    Args:
        path: `get_cache_directory(name) / f"{compute_hash(...)}.npz"`.
        arrays: Arrays by storage key.
    """
    _lease_entry(path)
    with _explain_write_errors(path.parent):
        write_arrays(path, arrays, durable=False)


def read_cached_arrays(path: Path) -> Arrays | None:
    """Read an entry that `write_cached_arrays` wrote; return None if it is missing or damaged."""
    _lease_entry(path)
    try:
        return read_arrays(path)
    except (InputError, OSError):
        return None


def retain_cache_entries(lease_name: str) -> None:
    """Protect the entries that this process has used beyond its exit, for queued workers.

    Args:
        lease_name: A file name. The lease ends with `release_cache_entries`, or after 30 days.
    """
    for root, entries in _leased_entries.items():
        path = root / _LEASE_DIRECTORY_NAME / f"queue-{lease_name}"
        earlier_entries = path.read_text().split() if path.exists() else []
        write_text(path, "\n".join(entries.union(earlier_entries)))


def release_cache_entries(lease_name: str) -> None:
    """End the lease that `retain_cache_entries(lease_name)` created, if there is one."""
    (_get_cache_root() / _LEASE_DIRECTORY_NAME / f"queue-{lease_name}").unlink(missing_ok=True)


def _is_lease_live(path: Path) -> bool:
    process_id = path.name.removeprefix(f"process-{_HOST_ID}-")
    if not (process_id.isdecimal() and os.name == "posix"):
        return time.time() - path.stat().st_mtime < _LEASE_TIMEOUT_SECONDS
    try:
        os.kill(int(process_id), 0)  # Signal 0 only tests that the process exists.
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _read_leased_entries(root: Path) -> set[str]:
    """Return the entries of all live leases, and delete the other leases."""
    entries = set(_leased_entries.get(root, ()))
    for path in root.glob(f"{_LEASE_DIRECTORY_NAME}/[pq]*-*"):
        with suppress(FileNotFoundError):
            if _is_lease_live(path):
                entries.update(path.read_text(errors="replace").split())
            else:
                path.unlink()
    return entries


def trim_cache() -> None:
    """Evict the least recently used entries until the cache is within `BRAINPACE_CACHE_GB`.

    Entries that a running process or a queued worker has leased are kept even above the limit.
    """
    root, statuses = _get_cache_root(), {}
    for marker in root.glob(f"*/{_MARKER_NAME}"):
        for entry in os.scandir(marker.parent):
            with suppress(FileNotFoundError):
                if _ENTRY_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    statuses[f"{marker.parent.name}/{entry.name}"] = entry.stat()
    excess_size = sum(status.st_size for status in statuses.values()) - _get_size_limit()
    candidates = statuses.keys() - _read_leased_entries(root)
    for name in sorted(candidates, key=lambda name: statuses[name].st_mtime):
        if excess_size <= 0:
            break
        with suppress(OSError):
            # The second stat detects a process that leased the entry after the leases were read.
            if (root / name).stat().st_mtime == statuses[name].st_mtime:
                (root / name).unlink()
                excess_size -= statuses[name].st_size


@atexit.register
def _trim_cache_and_end_leases() -> None:
    if _leased_entries:
        with suppress(OSError, InputError):
            trim_cache()
    for root in _leased_entries:
        with suppress(OSError):
            _get_process_lease_path(root).unlink()
