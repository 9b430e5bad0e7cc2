"""Measurement and formatting that the benchmarks share."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

BRAINPACE_ARGUMENTS = ("-m", "brainpace_experiments.main")


def measure_seconds(function):
    """Return the wall-clock time of `function()`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_interleaved(functions, round_count):
    """Return each function's median time by name, after one warm-up call.

    The functions alternate, so that a change in the machine's load affects all of them equally.
    """
    times = {name: [] for name in functions}
    for _ in range(round_count + 1):
        for name, function in functions.items():
            time.sleep(0.15)  # The previous function's threads busy-wait for a while.
            times[name].append(measure_seconds(function))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def format_duration(seconds):
    """Format a time in seconds or milliseconds."""
    return f"{seconds:.1f} s" if seconds >= 2 else f"{1e3 * seconds:.{int(seconds < 0.02)}f} ms"


def format_megabytes(byte_count):
    """Format a size in units of 2**20 bytes."""
    return f"{byte_count / 2**20:,.0f} MB"


def format_row(work, value, peer_values=None, format_value=format_duration):
    """Format a Markdown row that compares `value` with the lowest of `peer_values`, by name."""
    if not peer_values:
        return f"| {work} | {format_value(value)} | | | |"
    peer = min(peer_values, key=peer_values.get)
    peer_cells = f"{peer} | {format_value(peer_values[peer])} | {peer_values[peer] / value:.1f}x"
    return f"| {work} | {format_value(value)} | {peer_cells} |"


class Usage(NamedTuple):
    """The wall-clock time of a process, and the peak anonymous resident bytes of its tree."""

    seconds: float
    memory: int


def run_python(*arguments, cache=None):
    """Run Python to completion and return its `Usage`. By default its cache starts empty."""
    with tempfile.TemporaryDirectory() as empty_directory:
        names = "BRAINPACE_CACHE", "TORCHINDUCTOR_CACHE_DIR"
        environment = os.environ | dict.fromkeys(names, str(cache or empty_directory))
        start_time, peak_memory = time.perf_counter(), 0
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                usages = [p.memory_info() for p in (process, *process.children(recursive=True))]
                peak_memory = max(peak_memory, sum(u.rss - getattr(u, "shared", 0) for u in usages))
            time.sleep(0.05)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return Usage(time.perf_counter() - start_time, peak_memory)


def run_brainpace(*arguments, cache=None):
    """Run a brainpace command as `run_python` does."""
    return run_python(*BRAINPACE_ARGUMENTS, *arguments, cache=cache)


def build_input_flags(table):
    """Return the flags for a cohort table whose scans are in the same directory."""
    return "--cohort", table, "--data", table.parent
