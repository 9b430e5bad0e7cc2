"""The run directory. Each finished job is one file, and the tables are built from those files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import pandas as pd
from filelock import BaseFileLock, Timeout

from brainpace.data.cohort import Cohort
from brainpace.data.dataset import PathLike
from brainpace.data.decisions import get_decision_value
from brainpace.errors import InputError, require
from brainpace.evaluation.jobs import Job, JobResult
from brainpace.evaluation.label_issues import find_label_issues
from brainpace.evaluation.metadata import RunMetadata
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays, compute_hash, read_arrays, write_arrays, write_text
from brainpace.io.locks import create_lock
from brainpace.io.tables import read_csv, write_csv

IDENTITY_COLUMNS = ["person", "session_id", "label", "site", "content"]
_NUMERIC_COLUMNS = ("age", "motion", "length", "gap_days")


class DamagedFileError(InputError):
    """A file of a run directory cannot be read. Resuming the run recomputes it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is missing or damaged. Resume the run to recompute it."


def escape_path_component(text: str) -> str:
    """Percent-encode `text` so that it is exactly one component of a path."""
    return quote(text, safe="").replace(".", "%2E")


def compute_fingerprint(scans: pd.DataFrame) -> str:
    """Hash the identity, label, site and content of every scan."""
    return compute_hash(scans[IDENTITY_COLUMNS].to_numpy().tolist())


@contextmanager
def _name_damaged_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise DamagedFileError(path) from error


@dataclass(frozen=True)
class RunDirectory:
    """Reads and writes the files of one run. Readers may raise `DamagedFileError`."""

    path: Path

    @property
    def has_run(self) -> bool:
        """Whether a run was started here."""
        return (self.path / "run.json").is_file()

    def get_job_path(self, subdirectory: str, job: Job, suffix: str = "") -> Path:
        """Return the path of `job` under `subdirectory`, such as "models"."""
        name = ("final" if job.is_final else f"repeat{job.repeat}-fold{job.fold}") + suffix
        return self.path / subdirectory / escape_path_component(job.method) / name

    def lock(self) -> BaseFileLock:
        """Return the lock for all files that do not belong to one job."""
        return create_lock(self.path / ".locks" / "run")

    @contextmanager
    def acquire_job_lock(self, job: Job, wait: bool) -> Iterator[bool]:
        """Yield whether this process should run `job`. The lock is released if the process dies."""
        lock = create_lock(self.get_job_path(".locks", job))
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            yield False
            return
        try:
            yield not self.is_done(job)
        finally:
            lock.release()

    def is_done(self, job: Job) -> bool:
        """Return whether `job` has stored its result."""
        return self.get_job_path("jobs", job, ".npz").exists()

    def read_metadata(self) -> RunMetadata:
        """Read run.json."""
        path = self.path / "run.json"
        require(self.has_run, f"{self.path} is not a run directory: it has no run.json.")
        try:
            return RunMetadata.from_json(path.read_bytes())
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or was not written by brainpace.") from error

    def write_metadata(self, metadata: RunMetadata) -> None:
        """Write run.json."""
        write_text(self.path / "run.json", metadata.to_json())

    def save_job(self, job: Job, model: Arrays, result: JobResult) -> None:
        """Store the model and then the result, so that a job that is done has both."""
        from brainpace.runs.checkpoints import save_model  # Orbax is slow to import.

        save_model(self.get_job_path("models", job), model)
        write_arrays(self.get_job_path("jobs", job, ".npz"), result.to_arrays())

    def load_model(self, job: Job) -> Arrays:
        """Read the model of a finished job."""
        from brainpace.runs.checkpoints import load_model

        path = self.get_job_path("models", job)
        with _name_damaged_file(path):
            return load_model(path)

    def read_job_result(self, job: Job) -> JobResult:
        """Read the result of a finished job."""
        with _name_damaged_file(path := self.get_job_path("jobs", job, ".npz")):
            return JobResult.from_arrays(read_arrays(path))

    def read_reference(self) -> Arrays:
        """Read what prediction needs to know of the training data, besides the models."""
        with _name_damaged_file(path := self.path / "models" / "reference.npz"):
            return read_arrays(path)

    def read_cohort(self) -> Cohort:
        """Read the cohort. It lacks the user's own table columns."""
        metadata = self.read_metadata()
        with _name_damaged_file(path := self.path / "cohort.csv"):
            scans = read_csv(path)
            require(compute_fingerprint(scans) == metadata.fingerprint, "Fingerprint mismatch.")
        for name in scans.columns.intersection(_NUMERIC_COLUMNS):
            scans[name] = pd.to_numeric(scans[name], errors="coerce")
        with _name_damaged_file(path := self.path / "left_out.csv"):
            left_out = read_csv(path)[["kind", "name", "reason"]]
        return Cohort(
            scans,
            metadata.classes,
            metadata.positive,
            left_out=left_out,
            synthetic=metadata.synthetic,
            label_column=get_decision_value(metadata.decisions, "label") or "",
            decisions=metadata.decisions,
            task=metadata.task,
        )

    def read_results(self) -> Results:
        """Read every finished job."""
        metadata = self.read_metadata()
        job_results = {j: self.read_job_result(j) for j in metadata.jobs if self.is_done(j)}
        require(job_results, f"No job of {self.path} has finished. Run its command again.")
        finished_methods = {job.method for job in job_results}
        methods = tuple(name for name in metadata.methods if name in finished_methods)
        # The process that started the run may be a login node without the workers' devices.
        devices = sorted({result.device for result in job_results.values() if result.device})
        if devices and set(devices) != set(metadata.devices):
            metadata = replace(metadata, devices=tuple(devices))
        return Results(self.read_cohort(), methods, job_results, metadata, self.path)

    def write_tables(self) -> Results:
        """Write the CSV tables from the finished jobs, and return their results."""
        with self.lock():
            results = self.read_results()
            tables = {
                "predictions.csv": results.predictions,
                "metrics.csv": results.metrics,
                "history.csv": results.history,
                "choices.csv": results.choices,
                "samples.csv": results.samples,
            }
            if not results.is_regression:
                tables["class_metrics.csv"] = results.class_metrics
                tables["label_issues.csv"] = find_label_issues(results)
            if len(results.tuning):
                tables["tuning.csv"] = results.tuning
                tables["validation_predictions.csv"] = results.validation_predictions
            for name, table in tables.items():
                write_csv(self.path / name, table)
            if results.metadata != self.read_metadata():
                self.write_metadata(results.metadata)
        return results


def open_run(path: PathLike) -> Results:
    """Read the finished jobs of a run directory.

    Args:
        path: The `output_directory` of `run_study`, or the `--out` of a command.

    Returns:
        The results. The directory is not modified.
    """
    return RunDirectory(Path(path)).read_results()
