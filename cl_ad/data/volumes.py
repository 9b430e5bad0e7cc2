"""Indexable collections of volumes, and statistics that stream over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float, Int

from brainpace.io.cache import load_cached_array

_MAX_CHUNK_LENGTH = 64


@runtime_checkable
class Volumes(Protocol):
    """An array of scans, or an object that returns one for an index array.

    Its shape is (n, D, H, W). Wherever that is documented, several channels give (n, C, D, H, W).
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """(n, D, H, W)."""

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class VolumeFiles:
    """Preprocessed scans that are read from the cache on demand.

    Attributes:
        paths: The cache entry of each scan.
        shape: (n, D, H, W).
    """

    paths: Sequence[Path]
    shape: tuple[int, ...]

    def __getitem__(self, indices: Int[np.ndarray, " k"]) -> Float[np.ndarray, "k *shape"]:
        volumes = np.empty((len(indices), *self.shape[1:]), np.float16)
        for position, index in enumerate(indices):
            volumes[position] = load_cached_array(self.paths[index])
        return volumes


@dataclass(frozen=True)
class VolumeChannels:
    """Several images of each scan, stacked on demand.

    Attributes:
        channels: The scans of each channel, each of shape (n, D, H, W).
    """

    channels: Sequence[Volumes]

    @property
    def shape(self) -> tuple[int, ...]:
        """(n, C, D, H, W)."""
        count, *grid = self.channels[0].shape
        return count, len(self.channels), *grid

    def __getitem__(self, indices: Int[np.ndarray, " k"]) -> Float[np.ndarray, "k C D H W"]:
        return np.stack([channel[indices] for channel in self.channels], 1)


@dataclass(frozen=True)
class VolumeSubset:
    """Some scans of a cohort. The other scans cannot be indexed through it.

    Attributes:
        volumes: All scans.
        indices: The indices of the subset, shape (n,).
    """

    volumes: Volumes
    indices: Int[np.ndarray, " n"]

    @property
    def shape(self) -> tuple[int, ...]:
        """(n, D, H, W)."""
        return len(self.indices), *self.volumes.shape[1:]

    def __getitem__(self, indices: Int[np.ndarray, " k"]) -> np.ndarray:
        return self.volumes[self.indices[indices]]


def iterate_chunks(volumes: Volumes) -> Iterator[Float[np.ndarray, "chunk *shape"]]:
    """Iterate over all scans in order, in chunks of bounded size.

    Args:
        volumes: The scans, shape (n, D, H, W).

    Yields:
        float32 arrays, shape (chunk, D, H, W).
    """
    count = volumes.shape[0]
    size = max(1, min(_MAX_CHUNK_LENGTH, 2**24 // int(np.prod(volumes.shape[1:]))))
    for start in range(0, count, size):
        yield np.asarray(volumes[np.arange(start, min(start + size, count))], np.float32)


def compute_mean_volume(volumes: Volumes) -> Float[np.ndarray, "*shape"]:
    """Return the mean of `volumes`, shape (n, D, H, W), over scans: shape (D, H, W)."""
    return np.asarray(sum(chunk.sum(0) for chunk in iterate_chunks(volumes))) / volumes.shape[0]


def fit_standardization(
    volumes: Volumes,
) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
    """Compute the statistics that z-score each voxel.

    Args:
        volumes: The training scans, shape (n, D, H, W).

    Returns:
        The mean and the inverse standard deviation, each of shape (D, H, W). A tenth of the mean
        standard deviation is added before inverting, so that background noise is not amplified.
    """
    mean = compute_mean_volume(volumes)
    squares = sum(np.square(chunk - mean).sum(0) for chunk in iterate_chunks(volumes))
    deviation = np.sqrt(np.asarray(squares) / np.float32(volumes.shape[0]))
    return mean, 1 / (deviation + (0.1 * deviation.mean() or np.float32(1)))
