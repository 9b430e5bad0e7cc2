"""Transfers batches to devices. Volumes stay on an accelerator if they fit, and stream if not."""

from functools import cached_property
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from brainpace.runtime.devices import BATCH_AXIS, build_batch_mesh
from brainpace.runtime.pytrees import is_prng_key
from cl_ad.data.volumes import Volumes, VolumeSubset

BatchIndices = Int[np.ndarray, "steps batch"]
"""The sample index in each slot of each batch, or -1 for padding."""
# Samples for each call, to amortize its overhead. It is fixed, so all folds share compiled code.
_RESIDENT_CHUNK_SIZE = 512
# 256 MB in float16, in each worker. A larger cohort is read from the cache in every epoch.
_MAX_IN_MEMORY_VOXEL_COUNT = 2**27


def _fits_on_device(byte_count: int) -> bool:
    memory = jax.local_devices()[0].memory_stats() or {}
    # The gathered batches and the activations need memory too.
    return jax.default_backend() != "cpu" and 4 * byte_count < memory.get("bytes_limit", 0)


def _compute_slot_order(size: int) -> list[int]:
    """Order slots by bit reversal (0, 1/2, 1/4, 3/4, ...), so devices share a short batch evenly.

    The order is independent of the device count, and so are dropout and augmentation.
    """
    bits = size.bit_length()
    return list(dict.fromkeys(int(f"{i:0{bits}b}"[::-1], 2) * size >> bits for i in range(2**bits)))


class SharedVolumes:
    """A cohort that is copied to memory and to an accelerator once, for all its subsets.

    Args:
        volumes: The scans, shape (n, D, H, W).
    """

    def __init__(self, volumes: Volumes) -> None:
        self.volumes, self.shape = volumes, volumes.shape
        self.device_copies: dict[jax.sharding.Mesh, jax.Array] = {}

    @cached_property
    def _source(self) -> Volumes:
        if isinstance(self.volumes, np.ndarray) or prod(self.shape) > _MAX_IN_MEMORY_VOXEL_COUNT:
            return self.volumes
        return self.volumes[np.arange(self.shape[0])]

    def __getitem__(self, indices: Int[np.ndarray, " k"]) -> np.ndarray:
        return self._source[indices]

    def __reduce__(self) -> tuple:
        """A worker process makes its own copy."""
        return SharedVolumes, (self.volumes,)


def _find_shared_volumes(volumes: Volumes) -> tuple[SharedVolumes, Int[np.ndarray, " n"]]:
    """Return the shared cohort that `volumes` is a subset of, or itself, and its rows there."""
    parent = volumes
    rows: np.ndarray = np.arange(volumes.shape[0])
    while isinstance(parent, VolumeSubset):
        rows, parent = parent.indices[rows], parent.volumes
    if isinstance(parent, SharedVolumes):
        return parent, rows
    return SharedVolumes(volumes), np.arange(len(rows))


class BatchLoader:
    """Forms padded batches of one size, and shards them over the devices.

    Args:
        volumes: The scans, shape (n, D, H, W).
        batch_size: Maximum number of samples in a batch.
        covariates: Their encoded covariates, shape (n, n_features), or None.
    """

    def __init__(
        self, volumes: Volumes, batch_size: int, covariates: np.ndarray | None = None
    ) -> None:
        self.covariates = covariates
        self.volumes, self.batch_size, self.mesh = volumes, batch_size, build_batch_mesh(batch_size)
        self.slot_count = -(-batch_size // self.mesh.size) * self.mesh.size
        cohort, self.resident_rows = _find_shared_volumes(volumes)
        self.dtype = volumes[np.arange(1)].dtype
        self.resident_volumes = None
        self.steps_per_call = 1
        voxel_count = prod(volumes.shape[1:])
        if _fits_on_device(cohort.shape[0] * voxel_count * self.dtype.itemsize):
            if self.mesh not in cohort.device_copies:
                scans = cohort[np.arange(cohort.shape[0])]
                cohort.device_copies[self.mesh] = self.put_on_mesh(scans)
            self.resident_volumes = cohort.device_copies[self.mesh]
            chunk_size = min(_RESIDENT_CHUNK_SIZE, 2**28 // voxel_count)
            self.steps_per_call = max(1, chunk_size // batch_size)

    def put_on_mesh(self, tree: Any, *axes: str | None) -> Any:
        """Copy a pytree of host arrays to the mesh: replicated, or sharded as `axes` specify."""
        sharding = jax.NamedSharding(self.mesh, jax.P(*axes))

        def put_array(array: Any) -> jax.Array:
            if is_prng_key(array):
                return jax.random.wrap_key_data(put_array(jax.random.key_data(array)))
            array = np.asarray(array)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(put_array, tree)

    def count_batches(self, sample_count: int) -> int:
        """Return the number of batches that `sample_count` samples form."""
        return -(-sample_count // self.batch_size)

    def split_into_batches(
        self, indices: Int[np.ndarray, " n"]
    ) -> Int[np.ndarray, "calls steps batch"]:
        """Form the fewest batches, with sizes that differ by at most one.

        Args:
            indices: Sample indices in order, shape (n,).

        Returns:
            The `BatchIndices` of each compiled call, shape (calls, steps, batch).
        """
        batches = np.array_split(indices, self.count_batches(len(indices)))
        slots = _compute_slot_order(self.batch_size)
        call_count = -(-len(batches) // self.steps_per_call)
        padded = np.full((call_count, self.steps_per_call, self.slot_count), -1)
        for step, batch in zip(padded.reshape(-1, self.slot_count), batches, strict=False):
            step[slots[: len(batch)]] = batch
        return padded

    def gather_covariates(self, indices: BatchIndices) -> Float[jax.Array, "steps batch _"] | None:
        """Return the covariates at `indices`, sharded over the batch axis, if there are any."""
        if self.covariates is None:
            return None
        return self.put_on_mesh(self.covariates[indices], None, BATCH_AXIS)

    def gather_volumes(self, indices: BatchIndices) -> Float[jax.Array, "steps batch *shape"]:
        """Return the volumes at `indices`, sharded over the batch axis."""
        if self.resident_volumes is not None:
            sharding = jax.NamedSharding(self.mesh, jax.P(None, BATCH_AXIS))
            positions = self.put_on_mesh(self.resident_rows[indices], None, BATCH_AXIS)
            gathered = jnp.take(self.resident_volumes, positions, axis=0, mode="clip")
            return jax.device_put(gathered, sharding)
        volumes = scans = self.volumes[indices[indices >= 0]]
        if len(scans) < indices.size:
            volumes = np.zeros((indices.size, *scans.shape[1:]), self.dtype)
            volumes[indices.ravel() >= 0] = scans
        return self.put_on_mesh(volumes.reshape(*indices.shape, *scans.shape[1:]), None, BATCH_AXIS)
