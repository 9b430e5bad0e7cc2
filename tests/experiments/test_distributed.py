import contextlib
import json
import os
import signal
import socket
import subprocess

import jax
import numpy as np
import pandas as pd
import pytest
from processes import read_predictions, start_process, wait_for_exit, wait_until

CPU_ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu"}
SLURM_FLAGS = ["--executor", "slurm", "--slurm_memory_gb", 2]
requires_slurm = pytest.mark.skipif(
    "BRAINPACE_TEST_SLURM" not in os.environ, reason="the Slurm tests need .ci/with_slurm"
)


def test_devices_and_hosts_agree_to_rounding(pet, tmp_path):
    # Batches of 6 or fewer do not divide evenly among 4 devices, and mostly not among 2.
    flags = [*pet, "--methods", "spcl2", "--epochs", 4, "--batch_size", 6, "--fold", 0]
    flags += ["--dropout", 0.2, "--learning_rate", 1e-4, "--validate", "--noreport"]

    def start_run(name, cpu_devices, *host_flags):
        run_flags = ["--cpu_devices", cpu_devices, "--out", tmp_path / name, *host_flags]
        return start_process(*flags, *run_flags, env=CPU_ENVIRONMENT)

    wait_for_exit(start_run("one_device", 1))
    wait_for_exit(start_run("four_devices", 4))
    with socket.create_server(("127.0.0.1", 0)) as server:
        host_flags = ["--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--hosts", 2]
    hosts = [start_run("two_hosts", 1, *host_flags, "--host_index", index) for index in range(2)]
    assert ["Finished" in wait_for_exit(host) for host in hosts] == [True, False]
    columns_by_table = {
        "history.csv": ["n_selected", "train_loss", "validation_loss"],
        "predictions.csv": ["p_AD"],
    }
    for name, device_count in (("four_devices", 4), ("two_hosts", 2)):
        metadata = json.loads((tmp_path / name / "run.json").read_text())
        assert len(metadata["devices"]) == device_count
        for table, columns in columns_by_table.items():
            actual, expected = (pd.read_csv(tmp_path / run / table) for run in (name, "one_device"))
            np.testing.assert_allclose(actual[columns], expected[columns], atol=1e-3)


def test_worker_processes_match_serial_run(cli, fmri, tmp_path):
    flags = [*fmri, "--methods", "rvfl", "--noreport"]
    cli(*flags, "--out", tmp_path / "serial")
    assert cli(*flags, "--jobs", 2, "--out", tmp_path / "parallel").count("Finished") == 3
    assert read_predictions(tmp_path / "parallel") == read_predictions(tmp_path / "serial")


def read_task_ids(run_directory):
    path = run_directory / "slurm/tasks.json"
    return list(json.loads(path.read_text())) if path.exists() else []


def requeue_and_kill(task_id):
    """Slurm kills a requeued task only after some seconds, in which a small job could finish."""
    job_id = subprocess.check_output(["squeue", "-h", "-j", task_id, "-o", "%A"], text=True).strip()
    process_table = subprocess.check_output(["scontrol", "listpids", f"{job_id}.0"], text=True)
    subprocess.run(["scontrol", "requeue", task_id], check=True)
    for line in process_table.splitlines()[1:]:
        with contextlib.suppress(ProcessLookupError):
            if (process_id := int(line.split()[0])) > 1:
                os.kill(process_id, signal.SIGKILL)


@requires_slurm
def test_slurm_packs_jobs_and_resubmits_from_inside_an_allocation(cli, fmri, tmp_path, monkeypatch):
    flags, run_directory = [*fmri, "--methods", "elm,rvfl", "--noreport"], tmp_path / "run"
    cli(*flags, "--out", tmp_path / "serial")
    flags += [*SLURM_FLAGS, "--out", run_directory]
    assert "Slurm refused" in cli(*flags, "--slurm_partition", "nowhere", status=2)
    process = start_process(*flags)
    wait_until(lambda: read_task_ids(run_directory), process)
    [task_id] = read_task_ids(run_directory)
    subprocess.run(["scancel", task_id], check=True)
    assert f"slurm/{task_id}_0_log.out" in wait_for_exit(process, status=1)
    monkeypatch.setenv("SLURM_JOB_ID", "9999")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPU_BIND", "quiet,mask_cpu:0x10000")
    assert "Submitted 6 jobs as 1 tasks" in cli(*flags)
    assert read_predictions(run_directory) == read_predictions(tmp_path / "serial")


@requires_slurm
def test_slurm_requeued_job_resumes_and_command_attaches(cli, pet, tmp_path):
    flags = [*pet, "--methods", "spcl2", "--fold", 0, "--epochs", 150, "--patience", 150]
    flags += ["--cpu_devices", jax.local_device_count("cpu"), "--learning_rate", 2e-4, "--noreport"]
    run_directory = tmp_path / "run"
    cli(*flags, "--out", tmp_path / "serial")
    flags += [*SLURM_FLAGS, "--out", run_directory]
    process = start_process(*flags)
    wait_until(lambda: any(run_directory.glob("jobs/spcl2/*/state.npz")), process)
    [task_id] = read_task_ids(run_directory)
    requeue_and_kill(task_id)
    process.terminate()
    wait_for_exit(process, status=130)
    assert "Submitted" not in cli(*flags)
    assert read_task_ids(run_directory) == [task_id]
    assert (run_directory / f"slurm/{task_id}_0_log.out").read_text().count("Resuming spcl2") == 1
    assert read_predictions(run_directory) == read_predictions(tmp_path / "serial")
