"""Atomic writes, array files and content hashes."""

import hashlib
import io
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from brainpace.errors import InputError

Arrays = dict[str, np.ndarray]
"""Arrays by storage key: the content of an .npz file."""
TEMPORARY_SUFFIX = ".draft"


@contextmanager
def open_atomic(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` when the block exits without an exception.

    Args:
        path: The destination. Missing parent directories are created.
        durable: Call `fsync` before the rename, so that the content survives a power failure.

    Yields:
        The temporary file, open for binary reading and writing.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # A failed write does not name its file.
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode())


def write_arrays(path: Path, arrays: Mapping[str, Any], durable: bool = True) -> None:
    """Write an .npz file atomically. Object arrays are refused.

    Args:
        path: The destination.
        arrays: Arrays or scalars by storage key.
        durable: As in `open_atomic`.
    """
    with open_atomic(path, durable) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> Arrays:
    """Read an .npz file, and verify the CRC-32 of each array. It never unpickles.

    Args:
        path: The file.

    Returns:
        The arrays by storage key.

    Raises:
        InputError: If the file is missing or damaged.
    """
    try:
        content = io.BytesIO(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing.") from error
    try:
        with np.lib.npyio.NpzFile(content, allow_pickle=False) as archive:
            return dict(archive)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise many types.
        raise InputError(f"{path} is damaged ({error}).") from error


def compute_hash(*parts: object) -> str:
    """Compute a SHA-256 hash of several values.

    Args:
        *parts: A `Path` contributes its file's content, an array its shape and bytes, and any
            other value its `repr`.

    Returns:
        The first 32 hexadecimal digits.

    Examples:
        >>> compute_hash("aal", np.arange(3)) == compute_hash("aal", np.arange(3))
        True
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
        elif isinstance(part, np.ndarray):
            hasher.update(repr(part.shape).encode() + part.tobytes())
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:32]
