"""Running jobs in this process, in worker processes or on Slurm."""
