"""Intensities that keep their meaning between scans: a file's own units, or a region's ratio."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from nibabel.affines import apply_affine

from brainpace.errors import format_items, require
from cl_ad.data.grid import Volume
from cl_ad.data.images import Image, read_image

_MAX_POINT_COUNT = 2**20
_MIN_REGION_COVERAGE = 0.9
# The cache holds float16, which is precise only in this range.
_PEAK_RANGE = 1e-2, float(np.finfo(np.float16).max)
_MAX_LEVEL_RATIO = 5


def read_mask(path: str, labels: Sequence[int], first_axis: str | None, parameter: str) -> Image:
    """Read a mask, or select regions of an atlas.

    Args:
        path: The image file.
        labels: The atlas's label numbers. With none, all positive voxels are selected.
        first_axis: As in `VolumeOptions`.
        parameter: The name of the setting that holds `labels`, for the error message.

    Returns:
        A 0/1 image in float32.
    """
    image = read_image(Path(path), first_axis)
    absent = sorted(set(labels) - set(np.unique(image.data)))
    require(not absent, f"{path} has no label {format_items(absent)}. Check `{parameter}`.")
    inside = np.isin(image.data, labels) if labels else image.data > 0
    require(inside.any(), f"{path} has no positive voxel.")
    return image._replace(data=inside.astype(np.float32))


class ReferenceRegion(NamedTuple):
    """A region as points, so that its mean depends on neither `shape` nor the box.

    Attributes:
        points: The centers of the mask's voxels in millimeters, shape (n, 3).
    """

    points: Float[np.ndarray, "n 3"]

    @classmethod
    def from_mask(cls, mask: Image) -> "ReferenceRegion":
        """Collect the nonzero voxels of `mask`; a regular sample if there are over 2**20."""
        indices = np.argwhere(mask.data)
        return cls(apply_affine(mask.affine, indices[:: -(-len(indices) // _MAX_POINT_COUNT)]))

    def compute_mean(self, image: Image, path: Path) -> float:
        """Return the mean of `image` at the points. `path` names it in an `InputError`."""
        from scipy import ndimage

        indices = apply_affine(np.linalg.inv(image.affine), self.points)
        is_covered = ((indices >= -0.5) & (indices <= np.array(image.data.shape) - 0.5)).all(1)
        require(
            is_covered.mean() >= _MIN_REGION_COVERAGE,
            f"{path} covers only {is_covered.mean():.0%} of `reference_region`. Check that they "
            "are in one space, or skip the scan with `exclude`.",
        )
        values = ndimage.map_coordinates(image.data, indices[is_covered].T, order=1, mode="nearest")
        mean = float(values.mean(dtype=float))
        require(
            mean > 0.01 * np.abs(image.data).mean(),
            f"{path} has a mean of {mean:.3g} in `reference_region`, which must be positive. "
            "Check that they are in one space, and that the region is not masked out.",
        )
        return mean


def check_value_range(volume: Volume, path: Path) -> None:
    """Raise `InputError` if float16 cannot hold `volume`, which was read from `path`."""
    peak, (low, high) = float(np.abs(volume).max()), _PEAK_RANGE
    require(
        low <= peak <= high,
        f"{path} has a largest value of {peak:.3g}, outside [{low:g}, {high:g}]. Convert it to "
        'SUVR, or use `intensity="reference"` or `intensity="range"`.',
    )


def check_levels(
    names: Sequence[str], levels: Float[np.ndarray, " n"], expected_level: float
) -> list[str]:
    """Find unscaled scans that are in another unit, such as Bq/ml among SUVR.

    Args:
        names: Each scan's file name.
        levels: Each scan's mean absolute value; NaN if it is unreadable. Shape (n,).
        expected_level: The median of the training scans' levels.

    Returns:
        One message for each scan whose level is over five times higher or lower.
    """
    is_outlier = np.abs(np.log(levels / expected_level)) > np.log(_MAX_LEVEL_RATIO)
    return [
        f"{names[index]} has a mean intensity of {levels[index]:.3g}, against {expected_level:.3g} "
        "in the training cohort. Convert it to their unit, or skip it with `exclude`."
        for index in np.flatnonzero(is_outlier).tolist()
    ]
