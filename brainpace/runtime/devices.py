"""JAX setup, the device mesh for a batch, and agreement between hosts."""

import os
from collections.abc import Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils

from brainpace.errors import require
from brainpace.runtime.allocator import reuse_freed_memory
from brainpace.runtime.compilation_cache import enable_compilation_cache
from brainpace.runtime.threads import count_usable_cores

BATCH_AXIS = "batch"


def _set_cpu_device_count(cpu_devices: int | None) -> None:
    if cpu_devices is None and jax.config.values["jax_num_cpu_devices"] > 0:
        return
    try:
        jax.config.update("jax_num_cpu_devices", cpu_devices or count_usable_cores())
    except RuntimeError:  # JAX has created its devices already.
        device_count = jax.local_device_count("cpu")
        require(
            cpu_devices in (None, device_count),
            f"`cpu_devices={cpu_devices}` cannot be applied: JAX is already initialized with "
            f"{device_count}. Call brainpace.setup({cpu_devices}) before any JAX computation.",
        )


def select_local_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Choose the `local_device_ids` argument of `jax.distributed.initialize`.

    Under `srun`, JAX gives each task the one GPU whose index is the task's index on its node.
    That leaves GPUs idle with one task per node, and names an invisible GPU where Slurm has bound
    each task to its own.

    Args:
        environment: This process's environment variables.

    Returns:
        An empty list, which selects every visible GPU, or None for JAX's own choice.
    """
    if "JAX_LOCAL_DEVICE_IDS" in environment or "SLURM_STEP_NUM_NODES" not in environment:
        return None
    has_one_task_per_node = environment.get("SLURM_NTASKS") == environment["SLURM_STEP_NUM_NODES"]
    visible_gpus = environment.get("CUDA_VISIBLE_DEVICES", "")
    has_one_visible_gpu = visible_gpus != "" and "," not in visible_gpus
    is_bound = "gres/gpu" in environment.get("SLURM_TRES_PER_TASK", "") or (
        "SLURM_GPUS_PER_TASK" in environment
    )
    return [] if has_one_task_per_node or has_one_visible_gpu or is_bound else None


def setup(
    cpu_devices: int | None = None,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_index: int | None = None,
) -> None:
    """Make each CPU core a JAX device, and enable the cache of compiled code.

    Call it before the first JAX computation, which fixes the number of devices. A later call
    keeps that number.

    Args:
        cpu_devices: The number of CPU devices that share a batch. The default is one per core.
        coordinator: "HOST:PORT" of host 0, or "auto" on Slurm and TPU pods, to join other hosts.
        hosts: The number of hosts. "auto" detects it.
        host_index: This host's index, from 0. "auto" detects it.

    Raises:
        InputError: If JAX is initialized with a number of CPU devices other than `cpu_devices`,
            or the cache directory is not writable.
    """
    reuse_freed_memory()
    # Worker processes need the GPU memory that JAX would otherwise reserve.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _set_cpu_device_count(cpu_devices)
    enable_compilation_cache()
    if coordinator and not jax.distributed.is_initialized():
        address = None if coordinator == "auto" else coordinator
        # JAX's preemption service would intercept SIGTERM.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            address,
            hosts,
            host_index,
            local_device_ids=select_local_device_ids(os.environ),
            coordinator_bind_address=address,  # The default is every network interface.
        )


def build_batch_mesh(batch_size: int) -> jax.sharding.Mesh:
    """Build the mesh over which a batch is sharded.

    Args:
        batch_size: The number of samples in a batch. On one host it limits the device count.

    Returns:
        A mesh with the one axis `BATCH_AXIS`.
    """
    devices = jax.devices() if jax.process_count() > 1 else jax.devices()[:batch_size]
    return jax.sharding.Mesh(np.array(devices), (BATCH_AXIS,))


def is_primary_host() -> bool:
    """Return whether this process writes the run directory. Of several hosts, only host 0 does."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def broadcast_from_primary_host(value: bool) -> bool:
    """Return the primary host's `value` on every host. It is also a barrier."""
    if not jax.distributed.is_initialized():
        return value
    return bool(multihost_utils.broadcast_one_to_all(np.int32(value)))
