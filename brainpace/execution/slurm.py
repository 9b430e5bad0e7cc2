"""Jobs as one Slurm array, through submitit.

Progress is read from the run directory and `squeue` only: without an accounting database,
submitit's own job states are always unknown.
"""

import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from brainpace.errors import InputError, JobError, format_items, require
from brainpace.evaluation.cross_validation import Experiment
from brainpace.evaluation.jobs import Job
from brainpace.execution.options import Execution
from brainpace.execution.plugins import select_loaded_references
from brainpace.execution.worker import WorkerSpec, run_worker, serialize_experiment
from brainpace.io import cache
from brainpace.io.console import print_status, show_progress
from brainpace.io.files import compute_hash, open_atomic, write_text
from brainpace.runs.directory import RunDirectory

_MAX_TASK_COUNT = 1000
_MAX_TIMEOUT_COUNT = 50
_DEFAULT_CONCURRENT_TASK_COUNT = 64
_MAX_POLL_INTERVAL_SECONDS = 30
# What an allocation exports, except the variables that locate the controller.
_ALLOCATION_VARIABLE = re.compile(
    r"(?!SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT)$)(SLURMD?|SRUN|SUBMITIT|PMIX?)_.*"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
JobsByTask = dict[str, list[Job]]
"""The jobs of each array task, by its Slurm ID."""


def require_slurm() -> None:
    """Raise `InputError` unless this machine can submit jobs to Slurm."""
    require(
        shutil.which("sbatch") and shutil.which("squeue"),
        "Slurm's sbatch and squeue are not on this machine's PATH. Run on a login node, or use "
        '`executor="local"`.',
    )
    require(
        find_spec("submitit"),
        "Slurm needs submitit. Install the 'slurm' extra: pip install '.[slurm]'",
    )


@dataclass(frozen=True)
class _ArrayTask:
    """The callable that submitit pickles for each task. All tasks share one experiment file."""

    spec: WorkerSpec
    experiment_path: Path

    def __call__(self, jobs: Sequence[Job]) -> None:
        run_worker(self.spec, self.experiment_path.read_bytes(), jobs, wait=True)

    def checkpoint(self, jobs: Sequence[Job]) -> Any:
        """Requeue on preemption or timeout. The job resumes from its stored state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, jobs)


def _get_job_name(directory: RunDirectory) -> str:
    return f"brainpace-{compute_hash(str(directory.path))[:10]}"


def _list_queued_tasks(directory: RunDirectory) -> set[str]:
    """Return the IDs of the run's pending and running tasks, in hidden partitions too."""
    command = ["squeue", "--all", "--noheader", "--array", "--format=%F_%K"]
    command.append(f"--name={_get_job_name(directory)}")
    # SQUEUE_PARTITION, SQUEUE_STATES and the like would filter the list.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    require(not process.returncode, f"Slurm's squeue failed: {process.stderr.strip()}")
    return {task_id.removesuffix("_N/A") for task_id in process.stdout.split()}


def _read_submitted_tasks(directory: RunDirectory) -> JobsByTask:
    path = directory.path / "slurm" / "tasks.json"
    try:
        stored_tasks = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError:
        print_status(f"{path} is damaged. Queued tasks are assumed to cover every job.")
        return {}
    return {task_id: [Job(*job) for job in jobs] for task_id, jobs in stored_tasks.items()}


@contextmanager
def _hide_allocation_variables() -> Iterator[None]:
    """A task inherits them, and its `srun` then fails on SLURM_MEM_PER_CPU or SLURM_CPU_BIND.

    `submitit.helpers.clean_env` would also remove SLURM_CONF and the user's SBATCH_ACCOUNT.
    """
    names = (
        filter(_ALLOCATION_VARIABLE.fullmatch, os.environ) if "SLURM_JOB_ID" in os.environ else ()
    )
    hidden_variables = {name: os.environ.pop(name) for name in list(names)}
    try:
        yield
    finally:
        os.environ.update(hidden_variables)


def _submit_array(
    experiment: Experiment,
    directory: RunDirectory,
    execution: Execution,
    job_groups: list[list[Job]],
) -> JobsByTask:
    import submitit

    serialized_experiment = serialize_experiment(experiment)
    experiment_path = directory.path / "slurm" / f"{compute_hash(time.time_ns())}.pkl"
    with open_atomic(experiment_path) as file:
        file.write(serialized_experiment)
    optional_parameters = {
        "partition": execution.slurm_partition,
        "account": execution.slurm_account,
        "qos": execution.slurm_qos,
        "constraint": execution.slurm_constraint,
        "gres": execution.gres,
    }
    executor = submitit.SlurmExecutor(directory.path / "slurm", max_num_timeout=_MAX_TIMEOUT_COUNT)
    executor.update_parameters(
        job_name=_get_job_name(directory),
        time=execution.slurm_minutes,
        signal_delay_s=30,
        cpus_per_task=execution.slurm_cpus,
        mem=f"{execution.slurm_memory_gb}G",
        array_parallelism=execution.jobs or _DEFAULT_CONCURRENT_TASK_COUNT,
        stderr_to_stdout=True,
        # Since Slurm 22.05, srun does not inherit sbatch's core count.
        srun_args=[f"--cpus-per-task={execution.slurm_cpus}"],
        additional_parameters={"requeue": True},
        **{name: value for name, value in optional_parameters.items() if value},
    )
    cpu_devices = execution.cpu_devices or execution.slurm_cpus
    references = select_loaded_references(experiment.study.methods)
    spec = WorkerSpec(directory, cpu_devices, execution.slurm_gpus > 0, references)
    try:
        with _hide_allocation_variables():
            handles = executor.map_array(_ArrayTask(spec, experiment_path), job_groups)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(
            f"Slurm refused the jobs: {error}\nCheck `slurm_partition` and related settings."
        ) from error
    return {handle.job_id: jobs for handle, jobs in zip(handles, job_groups, strict=True)}


def _submit_missing_jobs(
    experiment: Experiment, directory: RunDirectory, execution: Execution, jobs_per_task: int
) -> None:
    with directory.lock():
        tasks, queued_ids = _read_submitted_tasks(directory), _list_queued_tasks(directory)
        queued_jobs = {job for task_id in queued_ids for job in tasks.get(task_id, experiment.jobs)}
        jobs = [j for j in experiment.jobs if j not in queued_jobs and not directory.is_done(j)]
        if queued_ids:
            print_status(f"Attached to {len(queued_ids)} tasks in the queue.")
        if jobs:
            size = max(execution.slurm_pack or jobs_per_task, -(-len(jobs) // _MAX_TASK_COUNT))
            job_groups = [jobs[start : start + size] for start in range(0, len(jobs), size)]
            tasks |= _submit_array(experiment, directory, execution, job_groups)
            write_text(directory.path / "slurm" / "tasks.json", json.dumps(tasks))
            print_status(
                f"Submitted {len(jobs)} jobs as {len(job_groups)} tasks. You can stop this "
                "command, and run it again later."
            )


def _wait_for_jobs(directory: RunDirectory, jobs: Sequence[Job]) -> list[Job]:
    """Wait until all jobs are finished or the queue is empty, and return the unfinished ones."""
    poll_interval_seconds = 0.5
    with show_progress("Jobs", len(jobs)) as update_progress:
        while True:
            has_queued_tasks = True
            with suppress(InputError):  # Tasks continue while the controller is unreachable.
                has_queued_tasks = bool(_list_queued_tasks(directory))
            unfinished_jobs = [job for job in jobs if not directory.is_done(job)]
            update_progress(len(jobs) - len(unfinished_jobs))
            if not (unfinished_jobs and has_queued_tasks):
                return unfinished_jobs
            poll_interval_seconds = min(1.1 * poll_interval_seconds, _MAX_POLL_INTERVAL_SECONDS)
            time.sleep(poll_interval_seconds)


def run_on_slurm(
    experiment: Experiment, directory: RunDirectory, execution: Execution, jobs_per_task: int
) -> None:
    """Submit the jobs that are neither finished nor queued, and wait for all jobs.

    Args:
        experiment: The study and its splits.
        directory: The run directory, with its metadata written.
        execution: The Slurm settings.
        jobs_per_task: The number of jobs in an array task, unless `slurm_pack` is set.

    Raises:
        InputError: If Slurm refuses the submission.
        JobError: If the queue is empty and jobs are unfinished. The message names their logs.
    """
    directory = RunDirectory(directory.path.resolve())
    lease_name = _get_job_name(directory)
    cache.retain_cache_entries(lease_name)
    cache.trim_cache()
    _submit_missing_jobs(experiment, directory, execution, jobs_per_task)
    unfinished_jobs = _wait_for_jobs(directory, experiment.jobs)
    tasks = _read_submitted_tasks(directory)
    task_ids = {job: task_id for task_id, jobs in tasks.items() for job in jobs}
    # Another command may have queued other jobs of this run.
    if all(map(directory.is_done, task_ids)):
        cache.release_cache_entries(lease_name)
    if unfinished_jobs:
        logs = [
            f"{job}: {directory.path / 'slurm'}/{task_ids.get(job, '*')}_0_log.out"
            for job in unfinished_jobs
        ]
        raise JobError(
            f"{len(logs)} jobs did not finish. The same command submits them again. Their logs:\n  "
            + format_items(logs, 20, "\n  ")
        )
