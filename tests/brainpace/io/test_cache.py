import os
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np
import pytest

from brainpace import InputError
from brainpace.io import cache
from brainpace.io.files import compute_hash, read_arrays, write_arrays

ARRAY = np.arange(1, 251, dtype=np.float32)
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "last byte missing": lambda content: content[:-1],
    "zeroed tail": lambda content: content[:-300] + bytes(300),
    "zeroed middle": lambda content: content[:400] + bytes(100) + content[500:],
    "zeroed": lambda content: bytes(len(content)),
}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAINPACE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_leased_entries", defaultdict(set))
    return cache.get_cache_directory("volumes")


def create_old_file(path, age_days):
    """Write 1,000 bytes that were last used `age_days` ago."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(1000))
    os.utime(path, (time.time() - age_days * 86400,) * 2)
    return path


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
@pytest.mark.parametrize("memory_map", [False, True])
def test_read_cached_array_detects_corruption(directory, corrupt, memory_map):
    path = directory / f"{compute_hash(0)}.npy"
    assert cache.read_cached_array(path, memory_map) is None
    cache.write_cached_array(path, ARRAY)
    np.testing.assert_array_equal(cache.read_cached_array(path, memory_map), ARRAY)
    np.testing.assert_array_equal(np.load(path), ARRAY)
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.read_cached_array(path, memory_map) is None
    with pytest.raises(InputError, match=path.name):
        cache.load_cached_array(path, memory_map)


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_read_arrays_names_corrupt_file(directory, corrupt):
    path = directory / f"{compute_hash(0)}.npz"
    write_arrays(path, {"values": ARRAY})
    np.testing.assert_array_equal(cache.read_cached_arrays(path)["values"], ARRAY)
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.read_cached_arrays(path) is None
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        read_arrays(path)


def test_trim_cache_evicts_least_recently_used_entries_only(directory, monkeypatch):
    compiled = create_old_file(cache.get_cache_directory("xla-0") / f"{compute_hash(8)}.npy", 8)
    entries = [create_old_file(directory / f"{compute_hash(age)}.npy", age) for age in (9, 7, 6, 5)]
    other_files = [
        create_old_file(directory / "notes.npy", 20),
        create_old_file(directory.parent / "user_data" / entries[0].name, 20),
    ]
    cache.read_cached_array(entries[0])
    monkeypatch.setenv("BRAINPACE_CACHE_GB", "3e-6")
    cache.trim_cache()
    assert [path.exists() for path in (compiled, *entries)] == [False, True, False, True, True]
    assert all(path.exists() for path in other_files)


def test_trim_cache_keeps_entries_of_running_and_queued_processes(directory, monkeypatch):
    queued, running = (directory / f"{compute_hash(index)}.npy" for index in range(2))
    script = f"""
from brainpace.io.cache import *
read_cached_array(Path({str(queued)!r}))
retain_cache_entries("run")
read_cached_array(Path({str(running)!r}))
print(flush=True)
input()
"""
    monkeypatch.setenv("BRAINPACE_CACHE_GB", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        for path in (queued, running):
            create_old_file(path, 1)
        cache.trim_cache()
        assert queued.exists() and running.exists()
        process.kill()
    cache.trim_cache()
    assert queued.exists() and not running.exists()
    cache.release_cache_entries("run")
    cache.trim_cache()
    assert not queued.exists()


def test_get_cache_directory_names_invalid_environment_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BRAINPACE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(InputError, match="BRAINPACE_CACHE to a writable directory"):
        cache.get_cache_directory("volumes")
    monkeypatch.setenv("BRAINPACE_CACHE_GB", "5G")
    with pytest.raises(InputError, match=r"BRAINPACE_CACHE_GB .* '5G'"):
        cache.get_cache_directory("volumes")
