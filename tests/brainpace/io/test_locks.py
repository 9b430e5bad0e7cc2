import errno
import fcntl
import subprocess
import sys

import filelock
import pytest

from brainpace.io import locks

# The holder has another host name, so its process ID says nothing about whether it is alive.
HOLDER_SCRIPT = """
import pathlib, socket, sys
socket.gethostname = lambda: "other-node"
from brainpace.io import locks
locks._LEASE_DURATION_SECONDS = 2.0
if sys.argv[2] == "False":
    locks._supports_native_locks = lambda directory: False
with locks.create_lock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("has_flock", [True, False])
def test_create_lock_excludes_live_holder_and_recovers_from_dead_one(
    tmp_path, monkeypatch, has_flock
):
    def raise_enosys(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(locks, "_LEASE_DURATION_SECONDS", 2.0)
    path = tmp_path / "locks" / "job"
    command = [sys.executable, "-c", HOLDER_SCRIPT, path, str(has_flock)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(filelock.Timeout):
            locks.create_lock(path).acquire(blocking=False)
        holder.kill()
    lock = locks.create_lock(path)
    with lock.acquire(timeout=60):
        assert lock.is_locked
