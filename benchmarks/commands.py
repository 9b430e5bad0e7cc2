"""Whole commands, imports included. They have no peer."""

import tempfile
from pathlib import Path

from timing import build_input_flags, format_row, run_brainpace, run_python

from cl_ad.data.phantom import write_phantom
from rvfl_plus.synthetic import simulate, write_cohort


def count_scans(table):
    """Return the number of rows of a cohort table."""
    return len(table.read_text().splitlines()) - 1


def time_check_and_predict(run_directory, tables):
    """The cache is empty, so every file is read and `predict` compiles."""
    for table in tables:
        scans = f"{count_scans(table):,} time series"
        usage = run_brainpace("check", *build_input_flags(table))
        yield format_row(f"`check`, {scans}", usage.seconds)
        flags = "--data", table.parent, "--out", table.parent.with_suffix(".csv")
        usage = run_brainpace("predict", "--run", run_directory, *flags)
        yield format_row(f"`predict`, {scans}, 2 models", usage.seconds)


def time_connectome_commands(directory):
    """Yield rows for the permutation test, `report`, `check` and `predict`."""
    tables = {n: write_cohort(directory / str(n), *simulate(n, 116)) for n in (10, 50, 1000)}
    for method in ("rvfl", "spl_cmc"):
        flags = ["--recipe", "paper", "--methods", method, "--permutations", 1000, "--noreport"]
        flags += ["--out", directory / method]
        usage = run_brainpace("rvfl", *build_input_flags(tables[50]), *flags)
        work = f"1,000 permutations, paper recipe, 50 participants, `{method}`"
        yield format_row(work, usage.seconds)
    for scan_count in (10, 1000):
        run_directory = directory / f"{scan_count}.run"
        flags = "--methods", "rvfl", "--folds", 2, "--noreport", "--out", run_directory
        run_brainpace("rvfl", *build_input_flags(tables[scan_count]), *flags)
        usage = run_brainpace("report", "--run", run_directory)
        yield format_row(f"`report`, {scan_count:,} scans", usage.seconds)
    yield from time_check_and_predict(run_directory, (tables[10], tables[1000]))


def time_volume_workflow(table):
    """Yield a row for each step of a study. One epoch shows what a step costs beside training."""
    run, inputs = table.parent.with_suffix(".run"), build_input_flags(table)
    scans = f"{count_scans(table):,} volumes"
    training = "cnn", *inputs, "--methods", "simple", "--folds", 2, "--epochs", 1, "--noreport"
    tuning = "--tune", "learning_rate=0.001,0.003", "--tune_folds", 2
    predicting = "predict", "--run", run, "--data", table.parent, "--out", run.with_suffix(".csv")
    steps = {
        "`check`": ("check", *inputs),
        "`cnn`, 2 folds of one epoch": (*training, "--out", run),
        "The same with `--tune`, 10 fits": (*training, *tuning, "--out", run.with_suffix(".tuned")),
        "`report`": ("report", "--run", run),
        "`fit`": ("fit", "--run", run),
        "`predict`": predicting,
        "`predict --saliency`": (*predicting, "--saliency"),
    }
    script = "import sys, cl_ad; cl_ad.load_dataset(*sys.argv[1:])"
    yield format_row(f"`load_dataset`, {scans}", run_python("-c", script, *inputs[1::2]).seconds)
    for work, arguments in steps.items():
        yield format_row(f"{work}, {scans}", run_brainpace(*arguments).seconds)


def generate_rows(quick):
    """Yield this group's rows."""
    yield format_row("`--help`", min(run_brainpace("--help").seconds for _ in range(5)))
    with tempfile.TemporaryDirectory() as name:
        yield format_row("`demo`", run_brainpace("demo", "--out", Path(name) / "demo").seconds)
        yield from time_connectome_commands(Path(name))
        for count in (24, 292):
            yield from time_volume_workflow(write_phantom(Path(name) / f"pet{count}", count))
