"""Concurrent jobs on one machine: worker processes that share the run directory."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import jax

from brainpace.errors import JobError
from brainpace.evaluation.cross_validation import Experiment
from brainpace.execution.options import Execution
from brainpace.execution.plugins import select_loaded_references
from brainpace.execution.worker import WorkerSpec, run_jobs, run_worker, serialize_experiment
from brainpace.io.cache import trim_cache
from brainpace.io.console import print_status, show_progress
from brainpace.runs.directory import RunDirectory
from brainpace.runtime.allocator import skip_collection_at_exit
from brainpace.runtime.threads import count_usable_cores

# Ctrl-C reaches the whole process group. The parent handles it, and kills the workers.
_WORKER_SCRIPT = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"from {__name__} import run_local_worker; run_local_worker()"
)
_POLL_INTERVAL_SECONDS = 0.2
# Each worker needs up to 1 GB.
MAX_DEFAULT_WORKER_COUNT = 4


def build_worker_environment(worker_index: int, gpu_count: int) -> dict[str, str]:
    """Build a worker's environment variables. The visible GPUs are assigned round-robin.

    Args:
        worker_index: The worker's index, from 0.
        gpu_count: The number of GPUs that this process sees.

    Returns:
        A copy of `os.environ`, in which one GPU is visible if `gpu_count` is positive.
    """
    environment = dict(os.environ)
    if gpu_count:
        gpu_ids = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count))))
        environment["CUDA_VISIBLE_DEVICES"] = gpu_ids.split(",")[worker_index % gpu_count]
    return environment


def _exit_with_parent(descriptor: int) -> None:
    """The pipe closes when the parent dies, even by SIGKILL."""
    os.read(descriptor, 1)
    os._exit(1)


def run_local_worker() -> None:
    """Run the worker process that `run_locally` starts. Its arguments are on standard input."""
    try:
        worker_index, worker_count, spec, serialized_experiment = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # The parent has died.
        sys.exit(1)
    skip_collection_at_exit()
    threading.Thread(target=_exit_with_parent, args=(sys.stdin.fileno(),), daemon=True).start()
    if hasattr(os, "sched_setaffinity") and worker_count <= count_usable_cores():
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker_index::worker_count][: len(cores) // worker_count])
    run_worker(spec, serialized_experiment, jobs=None, wait=False)


def _forward_messages(stream: IO[bytes]) -> None:
    """Print through this process, whose standard error may be a notebook or a progress bar."""
    for line in stream:
        print_status(line.decode(errors="replace").rstrip())


@contextmanager
def _start_worker(environment: dict[str, str]) -> Iterator[subprocess.Popen]:
    """Start a worker, and kill it on exit. Its stored work is safe, since writes are atomic."""
    command = [sys.executable, "-P", "-c", _WORKER_SCRIPT]
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, stdin=pipe, stderr=pipe, env=environment)
    forwarder = threading.Thread(target=_forward_messages, args=(worker.stderr,), daemon=True)
    with suppress(BrokenPipeError), worker:
        try:
            forwarder.start()
            yield worker
        finally:
            worker.kill()
            forwarder.join()


def _run_workers(
    experiment: Experiment, directory: RunDirectory, worker_count: int, cpu_devices: int
) -> None:
    gpu_count = jax.local_device_count() if jax.default_backend() == "gpu" else 0
    references, jobs = select_loaded_references(experiment.study.methods), experiment.jobs
    spec = WorkerSpec(directory, cpu_devices, gpu_count > 0, references)
    serialized_experiment = serialize_experiment(experiment)
    with show_progress("Jobs", len(jobs)) as update_progress, ExitStack() as cleanup:
        workers = [
            cleanup.enter_context(_start_worker(build_worker_environment(index, gpu_count)))
            for index in range(worker_count)
        ]
        for index, worker in enumerate(workers):
            assert worker.stdin is not None
            with suppress(BrokenPipeError):  # The worker's exit status reports the failure.
                pickle.dump((index, worker_count, spec, serialized_experiment), worker.stdin)
                worker.stdin.flush()
        while any(worker.poll() is None for worker in workers):
            update_progress(sum(map(directory.is_done, jobs)))
            time.sleep(_POLL_INTERVAL_SECONDS)
    if status := next((worker.returncode for worker in workers if worker.returncode), 0):
        cause = (
            "its message is above"
            if status > 0
            else f"it was killed by signal {-status}, so if memory ran out, lower `jobs`"
        )
        raise JobError(f"A worker process failed: {cause}. Run the same command again to resume.")


def _count_default_workers(execution: Execution, job_count: int) -> int:
    """Cores are used better by independent jobs than by the shards of one batch."""
    if execution.cpu_devices or execution.coordinator or jax.default_backend() != "cpu":
        return 1
    return min(jax.local_device_count(), count_usable_cores(), job_count, MAX_DEFAULT_WORKER_COUNT)


def run_locally(
    experiment: Experiment,
    directory: RunDirectory,
    execution: Execution,
    prefers_workers: bool = False,
) -> None:
    """Run every unfinished job on this machine.

    Args:
        experiment: The study and its splits.
        directory: The run directory, with its metadata written.
        execution: `jobs` is the number of worker processes. With 1, jobs run in this process.
        prefers_workers: Whether to start workers on CPUs if `execution.jobs` is None.

    Raises:
        JobError: If a worker process failed.
        NumericalError: If a job in this process failed numerically.
    """
    trim_cache()
    max_worker_count = execution.jobs or 1
    if prefers_workers and execution.jobs is None:
        max_worker_count = _count_default_workers(execution, len(experiment.jobs))
    pending_count = sum(not directory.is_done(job) for job in experiment.jobs)
    if max_worker_count > 1 and pending_count:
        if jax.default_backend() == "tpu":
            print_status(
                f"`jobs={max_worker_count}` is ignored: only one process can use a host's TPU. "
                "Jobs run one at a time, each on all of its chips."
            )
        else:
            # Independent of `pending_count`, so that a resumed run has the same devices.
            cpu_devices = execution.cpu_devices or max(count_usable_cores() // max_worker_count, 1)
            _run_workers(experiment, directory, min(max_worker_count, pending_count), cpu_devices)
    # After workers, only the jobs that another command had locked remain.
    run_jobs(experiment, directory, experiment.jobs, wait=True)
