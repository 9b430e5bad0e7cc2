"""Helpers for tests that run a command in another process."""

import signal
import subprocess
import sys
import time

TIMEOUT_SECONDS = 600


def start_process(*arguments, **popen_options):
    """Start `brainpace ARGUMENTS`, with both output streams in one pipe."""
    command = [sys.executable, "-m", "brainpace_experiments.main", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # If pytest is a shell's background job, it ignores SIGINT, and a child would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, **pipes, **popen_options)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def wait_for_exit(process, status=0):
    """Assert that `process` exits with `status`, and return its output."""
    try:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process):
    """Poll until `condition()` is true, and fail if `process` exits first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_predictions(run_directory):
    """Return the text of a run's predictions.csv."""
    return (run_directory / "predictions.csv").read_text()
