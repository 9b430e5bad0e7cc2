import errno
import os
import random
import re
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from processes import read_predictions, start_process, wait_for_exit, wait_until

import brainpace
from brainpace.execution.callback import CheckpointCallback
from brainpace.runs import checkpoints
from brainpace_experiments.main import main

STRATEGY_SOURCE = "import cl_ad\nfrom {0}_loss import loss\nmine = cl_ad.Strategy(loss=loss)\n"
LOSS_SOURCE = (
    "import jax\ndef loss(logits, label):\n    return -jax.nn.log_softmax(logits)[label] * {0}\n"
)
ONE_EPOCH_FLAGS = ["--epochs", 1, "--fold", 0, "--noreport", "--out", "run"]


@pytest.fixture(scope="module")
def flags(pet):
    """Six jobs. At the default learning rate, all 8 dense units of this network can die."""
    return [*pet, "--methods", "spcl2,mmse", "--epochs", 9, "--learning_rate", 2e-4, "--noreport"]


@pytest.fixture(scope="module")
def expected_predictions(flags, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    assert main([*map(str, flags), "--out", str(run_directory)]) == 0
    return read_predictions(run_directory)


@pytest.fixture
def call_after_save(monkeypatch):
    """Schedule `action` once, after the `save_count`-th state that this process saves from now."""
    monkeypatch.setattr("brainpace.execution.callback._SAVE_INTERVAL_SECONDS", 0)
    save = CheckpointCallback.save

    def schedule(save_count, action):
        counts = Counter()

        def save_and_call(self, state):
            save(self, state)
            counts["saves"] += 1
            if counts["saves"] == save_count:
                action()

        monkeypatch.setattr(CheckpointCallback, "save", save_and_call)

    return schedule


def raise_sigterm():
    signal.raise_signal(signal.SIGTERM)


def test_resume_after_signals_is_deterministic(
    cli, flags, expected_predictions, call_after_save, tmp_path, monkeypatch
):
    arguments = [*flags, "--out", tmp_path]
    process = start_process(*arguments)
    wait_until(lambda: any(tmp_path.glob("jobs/*/*.resume/state.npz")), process)
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)
    # Interruptions in both methods, and in different rounds.
    for save_count in (2, 4, 7, 5):
        call_after_save(save_count, raise_sigterm)
        output = cli(*arguments, status=130)
    assert "Resuming" in output

    save_model = checkpoints.save_model
    with monkeypatch.context() as patch:  # Between a job's model and its result.
        patch.setattr(checkpoints, "save_model", lambda *args: (save_model(*args), raise_sigterm()))
        cli(*arguments, status=130)
    cli("report", "--run", tmp_path)
    assert "Partial run" in (tmp_path / "report.html").read_text()
    assert "spcl2, repeat 0, fold 0" not in cli(*arguments)
    assert read_predictions(tmp_path) == expected_predictions


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("seed", range(4))
def test_signal_during_startup_exits_with_status_130(flags, tmp_path, seed):
    def has_sigterm_handler():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"SigCgt:\s*(\w+)", status)[1], 16) >> (signal.SIGTERM - 1) & 1

    process = start_process(*flags, "--out", tmp_path)
    wait_until(has_sigterm_handler, process)
    time.sleep(random.Random(seed).uniform(0, 1.5))
    process.send_signal((signal.SIGINT, signal.SIGTERM)[seed % 2])
    output = wait_for_exit(process, 130)
    assert "stopped" in output and "Traceback" not in output


def test_resume_after_enospc_matches_uninterrupted_run(
    cli, flags, expected_predictions, tmp_path, monkeypatch
):
    def fsync(descriptor):
        if any(tmp_path.glob("jobs/mmse/*/state.npz")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in cli(*flags, "--out", tmp_path, status=1)
    assert not list(tmp_path.rglob("*.draft"))
    assert cli(*flags, "--out", tmp_path).count("Finished") == 5
    assert read_predictions(tmp_path) == expected_predictions


def test_resume_names_damaged_state_and_restarts_job(
    cli, flags, expected_predictions, call_after_save, tmp_path
):
    call_after_save(3, raise_sigterm)
    cli(*flags, "--out", tmp_path, status=130)
    [path] = tmp_path.rglob("state.npz")
    path.write_bytes(path.read_bytes()[:-100])
    assert f"{path} is damaged" in cli(*flags, "--out", tmp_path)
    assert read_predictions(tmp_path) == expected_predictions


def test_concurrent_commands_run_each_job_once(
    cli, flags, expected_predictions, call_after_save, tmp_path
):
    processes = []

    def run_other_jobs_in_second_command():
        processes.append(start_process(*flags, "--out", tmp_path))
        wait_until(lambda: len(list(tmp_path.glob("jobs/*/*.npz"))) == 5, processes[0])

    call_after_save(1, run_other_jobs_in_second_command)
    assert cli(*flags, "--out", tmp_path).count("Finished") == 1
    assert wait_for_exit(processes[0]).count("Finished") == 5
    assert read_predictions(tmp_path) == expected_predictions


def test_extended_run_computes_only_new_jobs(cli, fmri, tmp_path, monkeypatch):
    extended_flags = [*fmri, "--noreport", "--out", tmp_path / "extended"]
    all_jobs_flags = ["--methods", "rvfl,elm", "--repeats", 2]
    assert cli(*extended_flags, "--methods", "rvfl", "--fold", 1).count("Finished") == 1
    assert cli(*extended_flags, *all_jobs_flags).count("Finished") == 11
    cli(*fmri, *all_jobs_flags, "--noreport", "--out", tmp_path / "expected")
    monkeypatch.delattr(checkpoints, "save_model")
    cli(*extended_flags, "--methods", "elm")
    for name in ("predictions.csv", "splits.csv"):
        actual, expected = (tmp_path / run / name for run in ("extended", "expected"))
        assert actual.read_text() == expected.read_text()


def test_resume_refuses_changed_settings_and_inputs(cli, fmri, tmp_path):
    scans, run_directory = shutil.copytree(fmri[4], tmp_path / "scans"), tmp_path / "run"
    flags = ["--methods", "rvfl", "--noreport", "--out", run_directory]
    cli(*fmri, *flags)
    expected, table = read_predictions(run_directory), pd.read_csv(fmri[2])
    moved_flags = ["rvfl", "--cohort", scans / "cohort.csv", "--data", scans, "--folds", 3, *flags]
    cli(*moved_flags)
    assert "--seed: was 0, is now 1" in cli(*moved_flags, "--seed", 1, status=2)
    assert "--privileged has changed" in cli(*moved_flags, "--privileged", "age", status=2)
    table.assign(age=1).to_csv(scans / "cohort.csv", index=False)
    assert "column age has changed" in cli(*moved_flags, status=2)
    table.loc[4, "diagnosis"] = "autism"
    table[1:].to_csv(scans / "cohort.csv", index=False)
    scan_path = scans / "sub-SYN0007_synthetic.1D"
    scan_path.write_text("".join(scan_path.read_text().splitlines(keepends=True)[:-9]))
    output = cli(*moved_flags, status=2)
    assert "removed: sub-SYN0000" in output
    assert "label changed: sub-SYN0004" in output
    assert "content changed: sub-SYN0007" in output
    assert read_predictions(run_directory) == expected


@pytest.fixture
def write_strategy(tmp_path, monkeypatch):
    """Write a plugin whose loss is scaled by `factor`, and return its reference."""

    def write(name, factor, appended_source=""):
        (tmp_path / f"{name}.py").write_text(STRATEGY_SOURCE.format(name) + appended_source)
        (tmp_path / f"{name}_loss.py").write_text(LOSS_SOURCE.format(factor))
        for module_name in (name, f"{name}_loss"):
            sys.modules.pop(module_name, None)
        return f"{name}:mine"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    return write


def test_resume_refuses_edited_strategy_and_accepts_appended_one(cli, pet, write_strategy):
    flags = [*pet, *ONE_EPOCH_FLAGS, "--methods"]
    cli(*flags, write_strategy("edited", 1))
    write_strategy("edited", 1, "other = cl_ad.Strategy()\n")
    assert cli(*flags, "edited:mine,edited:other").count("Finished") == 1
    assert "the code of edited:mine has changed" in cli(
        *flags, write_strategy("edited", 2), status=2
    )


def test_nan_loss_names_job_and_keeps_other_jobs(cli, pet, write_strategy):
    methods = write_strategy("broken", "float('nan')") + ",simple"
    output = cli(*pet, *ONE_EPOCH_FLAGS, "--methods", methods, status=1)
    assert "broken:mine, repeat 0, fold 0" in output
    assert "--learning_rate" in output
    assert list(pd.read_csv("run/metrics.csv")["method"]) == ["simple"]
    assert list(brainpace.open_run("run").methods) == ["simple"]
