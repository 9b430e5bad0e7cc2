"""Runs jobs into a run directory. Any number of workers can share one: each job has a lock."""

import pickle
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import cloudpickle
import jax

from brainpace.errors import InputError, NumericalError, require
from brainpace.evaluation.cross_validation import Experiment
from brainpace.evaluation.jobs import Job
from brainpace.execution import plugins
from brainpace.execution.callback import CheckpointCallback
from brainpace.io.console import print_status, track_progress
from brainpace.runs.directory import RunDirectory
from brainpace.runtime import devices


def _run_job_if_unlocked(
    experiment: Experiment, directory: RunDirectory, job: Job, wait: bool
) -> None:
    is_primary = devices.is_primary_host()
    with directory.acquire_job_lock(job, wait) if is_primary else nullcontext(False) as should_run:
        if not devices.broadcast_from_primary_host(should_run):
            return
        with closing(CheckpointCallback(directory, job)) as callback:
            model, result = experiment.run(job, callback)
        if is_primary:
            directory.save_job(job, model, result)
            callback.delete_state()
            print_status(f"Finished {job} in {result.seconds:.1f} s.")


def run_jobs(
    experiment: Experiment, directory: RunDirectory, jobs: Sequence[Job], wait: bool
) -> None:
    """Run, in this process, each job that is neither finished nor locked by another process.

    Args:
        experiment: The study and its splits.
        directory: The run directory.
        jobs: The jobs, in the order in which to run them.
        wait: Afterwards wait for each locked job, and run it if its holder did not finish it.

    Raises:
        NumericalError: If any job failed numerically. The other jobs are run first.
    """
    failures: dict[Job, str] = {}
    for is_blocking in (False, True) if wait else (False,):
        for job in track_progress(jobs, "Jobs", len(jobs)):
            try:
                if job not in failures:
                    _run_job_if_unlocked(experiment, directory, job, is_blocking)
            except NumericalError as error:
                failures[job] = str(error)
    if failures:
        raise NumericalError("\n".join(failures.values()))


def serialize_experiment(experiment: Experiment) -> bytes:
    """Pickle `experiment` for workers. Lambdas and a notebook's functions are pickled by value.

    Raises:
        InputError: If a user's method refers to an object that cannot be pickled.
    """
    try:
        return cloudpickle.dumps(experiment)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"A method cannot be sent to worker processes: {error}. Define it in a module, and "
            'name it as "my_module:my_strategy".'
        ) from error


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker process needs before it unpickles the experiment, which can initialize JAX.

    Attributes:
        directory: The run directory.
        cpu_devices: The number of CPU devices.
        requires_gpu: Fail if JAX finds no GPU, rather than fall back to the CPU.
        plugin_references: The methods that the worker imports, and whose code it must check.
        module_paths: The `sys.path` of the process that starts the worker.
    """

    directory: RunDirectory
    cpu_devices: int
    requires_gpu: bool
    plugin_references: Sequence[str]
    module_paths: Sequence[str] = field(default_factory=lambda: list(sys.path))


def _check_worker(spec: WorkerSpec) -> None:
    for name in spec.plugin_references:
        require(
            plugins.matches_code_hash(spec.directory.read_metadata().methods[name], name),
            f"The code of {name} has changed since the run was started.",
        )
    require(
        not spec.requires_gpu or jax.default_backend() == "gpu",
        f"This worker was assigned a GPU, but JAX's backend is {jax.default_backend()!r}. Check "
        "that the 'cuda' extra is installed, JAX_PLATFORMS is unset, and the GPU is not in "
        "exclusive use by another process.",
    )


def run_worker(
    spec: WorkerSpec, serialized_experiment: bytes, jobs: Sequence[Job] | None, wait: bool
) -> None:
    """Run the body of a worker process, which may start long after the command that created it.

    Args:
        spec: The worker's settings.
        serialized_experiment: The result of `serialize_experiment`.
        jobs: The jobs to run, or None for all of the experiment's.
        wait: As in `run_jobs`.

    Raises:
        SystemExit: With the message of an input, numerical or operating-system error.
    """
    sys.path += [path for path in spec.module_paths if path not in sys.path]
    try:
        devices.setup(spec.cpu_devices)
        _check_worker(spec)
        experiment = pickle.loads(serialized_experiment)
        run_jobs(experiment, spec.directory, experiment.jobs if jobs is None else jobs, wait)
    except (InputError, NumericalError, OSError) as error:
        sys.exit(str(error))
