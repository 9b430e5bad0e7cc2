"""Settings that select where jobs run."""

from dataclasses import dataclass
from typing import Literal

from brainpace.errors import require
from brainpace.settings import Settings, define_setting, range_from


@dataclass(frozen=True)
class Execution(Settings):
    """Where jobs run. These settings affect the results only through floating-point rounding.

    Examples:
        >>> Execution(executor="slurm", slurm_gpus=1, slurm_gpu_type="a100").gres
        'gpu:a100:1'
    """

    executor: Literal["local", "slurm"] = define_setting("local", "Where to run the jobs.")
    jobs: int | None = define_setting(
        None,
        "Maximum number of concurrent jobs. By default 64 on Slurm, up to 4 for long CNN trainings "
        "on CPUs, and otherwise 1.",
        within=range_from(1),
    )
    cpu_devices: int | None = define_setting(
        None, "CPU devices that share a batch. By default, one per core.", within=(1, 256)
    )
    slurm_partition: str | None = define_setting(None, "The partition.")
    slurm_account: str | None = define_setting(None, "The account.")
    slurm_qos: str | None = define_setting(None, "The quality of service.")
    slurm_constraint: str | None = define_setting(None, "Node features, as in sbatch -C.")
    slurm_gpu_type: str | None = define_setting(None, "The GPU type, such as a100.")
    slurm_gpus: int = define_setting(0, "GPUs for each array task.", within=range_from(0))
    slurm_cpus: int = define_setting(2, "Cores for each array task.", within=range_from(1))
    slurm_memory_gb: int = define_setting(8, "Memory for each array task.", within=range_from(1))
    slurm_minutes: int = define_setting(
        240, "Time limit for each array task.", within=range_from(1)
    )
    slurm_pack: int | None = define_setting(
        None, "Jobs in each array task. By default, short jobs are packed.", within=range_from(1)
    )
    coordinator: str | None = define_setting(
        None, "HOST:PORT of host 0, or 'auto', to train across several hosts."
    )
    hosts: int | None = define_setting(None, "The number of hosts.", within=range_from(1))
    host_index: int | None = define_setting(
        None, "This host's index, from 0.", within=range_from(0)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.slurm_gpus or not self.slurm_gpu_type,
            f'`slurm_gpu_type="{self.slurm_gpu_type}"` needs `slurm_gpus` of at least 1; got 0.',
        )

    @property
    def gres(self) -> str | None:
        """The generic resources of each array task, in Slurm's syntax; None for no GPU."""
        parts = ("gpu", self.slurm_gpu_type, str(self.slurm_gpus))
        return ":".join(filter(None, parts)) if self.slurm_gpus else None
