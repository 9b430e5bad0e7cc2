"""Stored models outside their run: as JAX functions, exported, and explained scan by scan."""
