import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import compilation_cache as jax_cache
from jax._src.clusters import ClusterEnv

from brainpace import InputError
from brainpace.runtime import devices
from brainpace.runtime.compilation_cache import enable_compilation_cache

SRUN_ENVIRONMENT = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_PROCID": "1",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}


@pytest.mark.parametrize(
    ("variables", "expected_ids"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}, []),
        ({"SLURM_NTASKS": "8", "SLURM_LOCALID": "1"}, [1]),
        ({"SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0"}, []),
        ({"SLURM_NTASKS": "4", "SLURM_LOCALID": "1", "SLURM_GPUS_PER_TASK": "4"}, []),
    ],
)
def test_setup_under_srun_uses_each_gpu_once(monkeypatch, variables, expected_ids):
    """JAX's own detection runs on a mock environment. An empty list means every visible GPU."""
    actual_ids = []

    def detect_parameters(*args, local_device_ids, coordinator_bind_address):
        detect = ClusterEnv.auto_detect_unset_distributed_params
        actual_ids.append(detect(*args, local_device_ids, "slurm", 1)[3])

    jax.devices()
    for name, value in (SRUN_ENVIRONMENT | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(jax.distributed, "initialize", detect_parameters)
    devices.setup(coordinator="auto")
    assert actual_ids == [expected_ids]


def test_setup_after_initialization_refuses_only_another_device_count():
    device_count = jax.local_device_count("cpu")
    devices.setup()
    devices.setup(device_count)
    with pytest.raises(InputError, match=f"`cpu_devices={device_count + 1}`"):
        devices.setup(device_count + 1)


@pytest.fixture
def compilation_cache_directory(tmp_path, monkeypatch):
    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    monkeypatch.setenv("BRAINPACE_CACHE", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    enable_compilation_cache()
    yield Path(jax.config.values["jax_compilation_cache_dir"])
    jax.config.update("jax_compilation_cache_dir", previous_directory)
    jax_cache.reset_cache()


def test_compilation_cache_reuses_entry_and_rebuilds_truncated_one(compilation_cache_directory):
    def compile_and_run():
        with warnings.catch_warnings(action="error"):
            assert jax.jit(lambda x: 3 * x)(np.float32(2)).item() == 6

    compile_and_run()
    [path] = compilation_cache_directory.glob("*.npy")
    inode, size = path.stat().st_ino, path.stat().st_size
    compile_and_run()
    assert path.stat().st_ino == inode
    path.write_bytes(path.read_bytes()[: size // 2])
    compile_and_run()
    assert path.stat().st_size > 0.9 * size
