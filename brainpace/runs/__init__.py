"""The run directory: metadata, checkpoints, resuming and prediction."""
