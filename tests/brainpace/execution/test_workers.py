"""Local workers and Slurm submission, with mock experiments, devices and Slurm commands."""

import os
import pickle
import signal
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from brainpace import InputError
from brainpace.errors import JobError
from brainpace.evaluation.jobs import Job
from brainpace.execution import local, slurm, worker
from brainpace.execution.callback import CheckpointCallback
from brainpace.execution.options import Execution
from brainpace.runs.directory import RunDirectory
from brainpace.runtime.signals import handle_stop_signals

JOBS = [Job("lr:0.1", 0, fold) for fold in range(2)]
EXPERIMENT = SimpleNamespace(jobs=JOBS, study=SimpleNamespace(methods=["lr:0.1"]))
MOCK_COMMANDS = {
    "sbatch": 'cd "$MOCK_LOG"; env > environment; cp "$1" script; echo Submitted batch job 11',
    "squeue": 'echo "$@" "$SQUEUE_PARTITION" > "$MOCK_LOG/squeue_arguments"',
    "srun": "exit 1",
}


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(tmp_path / "run")


def test_build_worker_environment_assigns_gpus_round_robin(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    environments = [local.build_worker_environment(index, 2) for index in range(3)]
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["3", "5", "3"]


def test_run_locally_on_tpu_starts_no_worker(directory, monkeypatch, capsys):
    actual_jobs = []
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.delattr(subprocess, "Popen")
    monkeypatch.setattr(local, "run_jobs", lambda *args, wait: actual_jobs.extend(args[2]))
    local.run_locally(EXPERIMENT, directory, Execution(jobs=2))
    assert actual_jobs == JOBS
    assert "`jobs=2` is ignored" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("backend", "execution", "prefers_workers", "expected"),
    [
        ("cpu", Execution(), True, [(2, 4)]),
        ("cpu", Execution(), False, []),
        ("cpu", Execution(jobs=1), True, []),
        ("cpu", Execution(cpu_devices=8), True, []),
        ("gpu", Execution(), True, []),
    ],
)
def test_run_locally_starts_default_workers_only_on_cpus(
    backend, execution, prefers_workers, expected, directory, monkeypatch
):
    actual = []
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "local_device_count", lambda: 8)
    monkeypatch.setattr(local, "count_usable_cores", lambda: 8)
    monkeypatch.setattr(local, "run_jobs", lambda *args, wait: None)
    monkeypatch.setattr(local, "_run_workers", lambda *args: actual.append(args[2:]))
    local.run_locally(EXPERIMENT, directory, execution, prefers_workers)
    assert actual == expected


def test_run_worker_refuses_cpu_fallback(directory, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    spec = worker.WorkerSpec(directory, jax.local_device_count("cpu"), True, [])
    with pytest.raises(SystemExit, match="assigned a GPU, but JAX's backend is 'cpu'"):
        worker.run_worker(spec, worker.serialize_experiment(EXPERIMENT), JOBS, wait=False)


def test_run_locally_kills_workers_on_sigterm(directory, monkeypatch):
    workers, start = [], subprocess.Popen

    def start_and_record(*args, **kwargs):
        workers.append(start(*args, **kwargs))
        return workers[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_record)
    monkeypatch.setattr(local.time, "sleep", lambda seconds: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt), handle_stop_signals():
        local.run_locally(EXPERIMENT, directory, Execution(jobs=2))
    assert [process.returncode for process in workers] == [-signal.SIGKILL] * 2


def test_worker_runs_local_function_without_torch_and_exits_with_parent(directory, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported torch')")

    def run_forever(job, callback):
        callback.log(0, {"loss": 1.0})
        print("running", flush=True)
        signal.pause()

    experiment = worker.serialize_experiment(SimpleNamespace(jobs=JOBS, run=run_forever))
    command = [sys.executable, "-c", local._WORKER_SCRIPT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, cwd=tmp_path, **pipes)
    try:
        pickle.dump((0, 1, worker.WorkerSpec(directory, 1, False, []), experiment), process.stdin)
        process.stdin.flush()
        assert process.stdout.readline() == b"running\n"
        process.communicate(timeout=60)  # It closes the pipe, as the parent's death does.
    finally:
        process.kill()
    assert process.returncode == 1


def test_checkpoint_callback_logs_every_step(directory):
    callback = CheckpointCallback(directory, JOBS[0])
    for step in range(3):
        callback.log(step, {"validation_loss": 1.0})
    callback.close()
    [path] = directory.path.rglob("events.out.tfevents.*")
    assert path.read_bytes().count(b"validation_loss") == 3


def test_run_on_slurm_submits_options_without_allocation_variables(
    directory, tmp_path, monkeypatch
):
    for name, script in MOCK_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    allocation_names = [
        "SLURM_JOB_ID",
        "SLURM_MEM_PER_CPU",
        "SLURM_CPU_BIND",
        "CUDA_VISIBLE_DEVICES",
    ]
    for name in [*allocation_names, "SLURM_CONF", "SBATCH_ACCOUNT", "SQUEUE_PARTITION"]:
        monkeypatch.setenv(name, "inherited")
    monkeypatch.setenv("MOCK_LOG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    execution = Execution(
        slurm_qos="long", slurm_constraint="avx512|zen4", slurm_gpus=2, slurm_gpu_type="a100"
    )
    with pytest.raises(JobError, match="2 jobs did not finish"):
        slurm.run_on_slurm(EXPERIMENT, directory, execution, 1)
    script = (tmp_path / "script").read_text()
    for option in ("--qos=long", "--constraint='avx512|zen4'", "--gres=gpu:a100:2"):
        assert f"#SBATCH {option}\n" in script
    environment = (tmp_path / "environment").read_text()
    assert not any(f"{name}=inherited" in environment for name in allocation_names)
    assert "SLURM_CONF=inherited" in environment and "SBATCH_ACCOUNT=inherited" in environment
    assert os.environ["SLURM_JOB_ID"] == "inherited"
    squeue_arguments = (tmp_path / "squeue_arguments").read_text().split()
    assert "--all" in squeue_arguments and "inherited" not in squeue_arguments


def test_execution_refuses_gpu_type_without_gpus():
    with pytest.raises(InputError, match="slurm_gpus"):
        Execution(slurm_gpu_type="a100")
