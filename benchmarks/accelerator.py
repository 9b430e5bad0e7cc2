"""Checks and timings for a GPU, on synthetic data, within eight minutes.

Every step is a process with a timeout, and a failed step becomes a row. The checks run
concurrently. Each timing runs alone, with empty caches. `--quick` uses sizes that suit a CPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
from timing import BRAINPACE_ARGUMENTS, build_input_flags, format_duration, format_row

PAPER_FLAGS = Path(__file__).parents[1] / "experiments/cnn_paper.flags"
SMALL_SHAPE = "22,24,22"
# Adam amplifies rounding: one and two CPU devices already differ by 0.007 in this check.
MAX_PROBABILITY_DIFFERENCE = 0.05
SERIES_SCRIPT = """
import pathlib, sys
from rvfl_plus.synthetic import simulate, write_cohort
write_cohort(pathlib.Path(sys.argv[1]), *simulate(60, 16, effect=0.8))
"""


class Size(NamedTuple):
    """The size of the timed work, and the time limits in seconds."""

    participant_count: int
    published_shape: str
    five_fold_epochs: int
    published_epochs: int
    resume_epochs: int
    checks_timeout: float
    five_fold_timeout: float
    total_timeout: float


FULL_SIZE = Size(406, "40,98,98", 50, 100, 100, 120, 110, 470)
QUICK_SIZE = Size(20, SMALL_SHAPE, 3, 2, 10, 1200, 600, 2400)


class StepError(Exception):
    """A step failed, or exceeded its timeout."""


@dataclass(frozen=True)
class Runner:
    """Runs Python processes in `directory` until `deadline`, a `time.monotonic` value."""

    directory: Path
    size: Size
    deadline: float
    cache_name: str = "shared"

    def limit(self, timeout_seconds, cache_name="shared"):
        """Return a runner whose deadline is at most `timeout_seconds` from now."""
        deadline = min(self.deadline, time.monotonic() + timeout_seconds)
        return replace(self, deadline=deadline, cache_name=cache_name)

    @contextmanager
    def start_python(self, *arguments, **variables):
        """Yield a process, and kill it and its children on exit."""
        cache_directory = self.directory / f"cache-{self.cache_name}"
        for name in ("BRAINPACE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            variables[name] = str(cache_directory / name.lower())
        environment = os.environ | variables | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    children = psutil.Process(process.pid).children(recursive=True)
                    process.kill()
                    for child in filter(psutil.Process.is_running, children):
                        child.kill()

    def run_python(self, *arguments, **variables):
        """Return the process's standard output, its standard error and its wall-clock time."""
        start_time = time.monotonic()
        with self.start_python(*arguments, **variables) as process:
            try:
                output, errors = process.communicate(timeout=max(self.deadline - start_time, 0))
            except subprocess.TimeoutExpired as error:
                print((error.stderr or b"").decode(errors="replace")[-500:], file=sys.stderr)
                raise StepError(f"timeout after {error.timeout:.0f} s") from None
        if process.returncode:
            print(errors[-1500:], file=sys.stderr)
            raise StepError(f"exit status {process.returncode}")
        return output, errors, time.monotonic() - start_time

    def run_brainpace(self, *arguments, **variables):
        """Run a command as `run_python` does."""
        return self.run_python(*BRAINPACE_ARGUMENTS, *arguments, **variables)

    def get_study_flags(self, study, cohort_name=None):
        """Return the command and the input flags of `study`, by default for its small cohort."""
        table = self.directory / (cohort_name or f"small-{study}") / "cohort.csv"
        return [study, *build_input_flags(table)]


def read_probabilities(run_directory):
    """Return a run's test probabilities, shape (n_scans, n_classes)."""
    return pd.read_csv(run_directory / "predictions.csv").filter(regex="^p_").to_numpy()


def check_smoke_run(runner, study, *flags):
    """Run the default methods with a report, and predict with the stored models."""
    run_directory, study_flags = runner.directory / f"smoke-{study}", runner.get_study_flags(study)
    runner.run_brainpace(*study_flags, *flags, "--fold", 0, "--out", run_directory)
    output_flags = "--out", run_directory.with_suffix(".csv")
    runner.run_brainpace("predict", "--run", run_directory, *study_flags[-2:], *output_flags)
    return "passed"


def get_short_training_flags(runner, method, epoch_count):
    """Return the flags for one fold of the small volume cohort."""
    flags = [*runner.get_study_flags("cnn"), "--recipe", "paper", "--shape", SMALL_SHAPE]
    flags += ["--methods", method, "--epochs", epoch_count, "--patience", epoch_count]
    return [*flags, "--learning_rate", 1e-4, "--fold", 0, "--noreport"]


def check_resume(runner):
    """Kill a job after its first checkpoint, and compare it with an uninterrupted one."""
    flags = get_short_training_flags(runner, "spcl2", runner.size.resume_epochs)
    resumed, uninterrupted = runner.directory / "resumed", runner.directory / "uninterrupted"
    with runner.start_python(*BRAINPACE_ARGUMENTS, *flags, "--out", resumed) as process:
        while not any(resumed.glob("jobs/*/*/state.npz")):
            if process.poll() is not None or time.monotonic() > runner.deadline:
                raise StepError("no checkpoint was written")
            time.sleep(0.005)
    if "Resuming" not in runner.run_brainpace(*flags, "--out", resumed)[1]:
        raise StepError("the job did not resume")
    # With its own cache it compiles again, as a job that is requeued on another node may.
    replace(runner, cache_name="uninterrupted").run_brainpace(*flags, "--out", uninterrupted)
    difference = abs(read_probabilities(resumed) - read_probabilities(uninterrupted)).max()
    if difference:
        raise StepError(f"probabilities differ by {difference:.1e}")
    return "identical"


def check_cpu_agreement(runner, flags):
    """Compare the probabilities of one fold on the default backend and on the CPU."""
    actual, expected = (runner.directory / f"{name}-{flags[0]}" for name in ("default", "cpu"))
    runner.run_brainpace(*flags, "--out", actual)
    runner.run_brainpace(*flags, "--cpu_devices", 2, "--out", expected, JAX_PLATFORMS="cpu")
    difference = abs(read_probabilities(actual) - read_probabilities(expected)).max()
    if not difference <= MAX_PROBABILITY_DIFFERENCE:
        raise StepError(f"probabilities differ by {difference:.1e}")
    return f"within {difference:.1e}"


def describe_devices(runner):
    """Return JAX's version and devices."""
    script = "import jax; print('JAX', jax.__version__, *(d.device_kind for d in jax.devices()))"
    return runner.run_python("-c", script)[0].strip()


def write_phantom(runner, name, participant_count):
    """Write a synthetic PET cohort."""
    runner.run_brainpace(
        "phantom", "--subjects", participant_count, "--out", runner.directory / name
    )


def format_step(work, function, *arguments):
    """Return the row for the text that `function` returns, or for its failure."""
    try:
        return format_row(work, function(*arguments), format_value=str)
    except StepError as error:
        return format_row(work, f"FAILED: {error}", format_value=str)


def run_checks(runner):
    """Yield a row for each check when it finishes. The large cohort is written meanwhile."""
    rvfl_flags = [*runner.get_study_flags("rvfl"), "--methods", "rvfl", "--fold", 0, "--noreport"]
    cnn_flags = get_short_training_flags(runner, "simple", 2)
    steps = [
        ("Smoke run, `cnn`", check_smoke_run, runner, "cnn", "--shape", SMALL_SHAPE, "--epochs", 8),
        ("Smoke run, `rvfl`", check_smoke_run, runner, "rvfl"),
        ("Kill and resume, `spcl2`", check_resume, runner),
        ("Probabilities against the CPU, `simple`", check_cpu_agreement, runner, cnn_flags),
        ("Probabilities against the CPU, `rvfl`", check_cpu_agreement, runner, rvfl_flags),
    ]
    with ThreadPoolExecutor(max(psutil.cpu_count() // 2, 2)) as pool:
        small_cohorts = [
            pool.submit(write_phantom, runner, "small-cnn", 30),
            pool.submit(runner.run_python, "-c", SERIES_SCRIPT, runner.directory / "small-rvfl"),
        ]
        yield format_step("Devices", describe_devices, runner)
        for future in small_cohorts:
            future.result()
        large_cohort = pool.submit(write_phantom, runner, "large", runner.size.participant_count)
        for future in as_completed([pool.submit(format_step, *step) for step in steps]):
            yield future.result()
        large_cohort.result()


def time_five_folds(runner):
    """Yield the time of the default methods, and then its comparison with PyTorch."""
    size, run_directory = runner.size, runner.directory / "five-folds"
    epoch_count, scans_directory = size.five_fold_epochs, runner.directory / "large"
    scan_count = len(pd.read_csv(scans_directory / "cohort.csv"))
    work = f"Five folds of the default methods, {scan_count:,} scans, {epoch_count} epochs"
    flags = [*runner.get_study_flags("cnn", "large"), "--epochs", epoch_count]
    flags += ["--precision", "bfloat16", "--noreport"]
    try:
        timed_runner = runner.limit(size.five_fold_timeout, "five-folds")
        seconds = timed_runner.run_brainpace(*flags, "--out", run_directory)[2]
        accuracy = pd.read_csv(run_directory / "metrics.csv")["accuracy"].mean()
        epoch_seconds = pd.read_csv(run_directory / "history.csv")["seconds"].median()
        details = f"accuracy {accuracy:.2f}, median epoch {format_duration(epoch_seconds)}"
        yield format_row(f"{work} ({details})", seconds)
        work = "The same against PyTorch"
        script = Path(__file__).with_name("torch_study.py")
        output, _, peer_seconds = runner.limit(size.five_fold_timeout, "peer").run_python(
            script, scans_directory, run_directory, "compiled", "bfloat16"
        )
    except StepError as error:
        yield format_row(work, f"FAILED: {error}", format_value=str)
        return
    accuracy, training_seconds = map(float, output.split()[-2:])
    details = f"accuracy {accuracy:.2f}, {training_seconds:.1f} s after reading"
    peer = f"torch.compile, bfloat16, and CUDA graphs on a GPU ({details})"
    yield format_row(work, seconds, {peer: peer_seconds})


def time_published_fold(runner):
    """Time one fold of the eight published strategies."""
    size, run_directory = runner.size, runner.directory / "published"
    flags = [*runner.get_study_flags("cnn", "large"), "--flagfile", PAPER_FLAGS, "--fold", 0]
    flags += [
        "--shape",
        size.published_shape,
        "--epochs",
        size.published_epochs,
        "--precision",
        "bfloat16",
    ]
    timed_runner = replace(runner, cache_name="published")
    seconds = timed_runner.run_brainpace(*flags, "--noreport", "--out", run_directory)[2]
    epoch_count = len(pd.read_csv(run_directory / "history.csv"))
    return f"{format_duration(seconds)} for {epoch_count:,} epochs"


def generate_rows(quick):
    """Yield this group's rows."""
    size = QUICK_SIZE if quick else FULL_SIZE
    with tempfile.TemporaryDirectory() as name:
        runner = Runner(Path(name), size, time.monotonic() + size.total_timeout)
        yield from run_checks(runner.limit(size.checks_timeout))
        yield from time_five_folds(runner)
        work = "One fold of the published comparison on those scans, eight strategies"
        yield format_step(work, time_published_fold, runner)
