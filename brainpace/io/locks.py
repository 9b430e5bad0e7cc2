"""File locks that a dead process cannot hold, on file systems with and without `flock`."""

import errno
import os
import tempfile
from functools import cache
from pathlib import Path

import filelock

_LEASE_DURATION_SECONDS = 120.0
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)


@cache
def _supports_native_locks(directory: Path) -> bool:
    if os.name != "posix":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _UNSUPPORTED_ERRNOS:
                return False
            raise
    return True


def create_lock(path: Path) -> filelock.BaseFileLock:
    """Create a lock that is released if its holder dies, even on another host.

    Where the file system has no `flock` (as on some Lustre and NFS mounts), `filelock.FileLock`
    uses a marker file that never expires. This function returns a lease there, which a thread
    renews, and which a waiting process takes over after two minutes without renewal.

    Args:
        path: The lock file. Missing parent directories are created.

    Returns:
        The lock, not yet acquired.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if _supports_native_locks(path.parent.resolve()):
        return filelock.FileLock(path)
    return filelock.SoftFileLease(
        path.with_name(f"{path.name}.lease"), lease_duration=_LEASE_DURATION_SECONDS
    )
