"""Comparing scans with a reference: their position, and their tissue contrast.

Plain correlation measures neither. A PET scan rotated by 10° correlates 0.97 with the mean PET
scan, and a T1 scan correlates 0.9 with it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from cl_ad.data import mni
from cl_ad.data.grid import Box, Grid, Volume, resample_image
from cl_ad.data.images import Image

Thumbnail = Float[np.ndarray, "24 30 24"]
Thumbnails = Float[np.ndarray, "n 24 30 24"]
THUMBNAIL_SHAPE = (24, 30, 24)
# Affinely aligned IXI scans score up to 4.1 mm; a PET scan rotated by 10° scores 7 mm.
MAX_OFFSET_MM = 5.0
MIN_CORRELATION = 0.85
# T1 and FDG-PET scans at 4 mm score over 0.7 within a modality, and under 0.1 across the two.
MIN_CONTRAST_CORRELATION = 0.35
_MIN_RELATIVE_CONTRAST = 0.02
_MAX_MNI_OFFSET_MM = 6.5
_MIN_MNI_CORRELATION = 0.8


def _resample_to_thumbnail(image: Image, box: Box) -> Thumbnail:
    return ndimage.gaussian_filter(resample_image(image, Grid(box, THUMBNAIL_SHAPE)), 0.7)


def _compute_brain_mask(reference: Thumbnail) -> Bool[np.ndarray, "24 30 24"]:
    return reference > reference.min() + 0.3 * np.ptp(reference)


def build_thumbnail(volume: Volume, grid: Grid) -> Thumbnail:
    """Downsample and smooth `volume`, shape `grid.shape`, to `THUMBNAIL_SHAPE`."""
    return _resample_to_thumbnail(grid.build_image(volume), grid.box)


class AlignmentError(NamedTuple):
    """The misalignment of scans with a reference.

    Attributes:
        offset_mm: The mean displacement of the brain's voxels, shape (n,).
        correlation: Pearson's correlation with the reference, shape (n,).
    """

    offset_mm: Float[np.ndarray, " n"]
    correlation: Float[np.ndarray, " n"]

    @property
    def is_misaligned(self) -> Bool[np.ndarray, " n"]:
        """Whether each scan is outside the tolerances, shape (n,)."""
        return ~((self.offset_mm <= MAX_OFFSET_MM) & (self.correlation >= MIN_CORRELATION))


def estimate_misalignment(thumbnails: Thumbnails, reference: Thumbnail, box: Box) -> AlignmentError:
    """Estimate misalignment with one linearized step of affine registration.

    Each scan is regressed on the reference and on its derivatives by 12 affine parameters.

    Args:
        thumbnails: The scans, shape (n, *THUMBNAIL_SHAPE).
        reference: The reference, shape `THUMBNAIL_SHAPE`.
        box: Their extent in millimeters, shape (2, 3).

    Returns:
        Each scan's offset and correlation.
    """
    grid = Grid(box, THUMBNAIL_SHAPE)
    gradients = np.stack(np.gradient(reference, *np.diag(grid.affine)[2::-1])[::-1], -1)
    points = (grid.compute_coordinates().reshape(-1, 3) - box.mean(0)) / 100
    points = np.column_stack([points, np.ones(len(points))])
    values = reference.ravel()
    # These regressors absorb intensity gradients, which would otherwise count as displacement.
    intensity = np.column_stack([values[:, None] * points, values**2, np.ones(len(values))])
    displacement = (gradients.reshape(-1, 3, 1) * points[:, None, :]).reshape(-1, 12)
    solver = np.linalg.pinv(np.hstack([displacement, intensity]))[:12].astype(np.float32)
    brain_points = points[_compute_brain_mask(reference).ravel()][::7]
    offsets, correlations = [], []
    for scan in thumbnails.reshape(len(thumbnails), -1):
        correlations.append(_correlate(scan, values))
        transform = (solver @ scan).reshape(3, 4) * values.std() / max(scan.std(), 1e-9)
        offsets.append(np.linalg.norm(brain_points @ transform.T, axis=1).mean())
    return AlignmentError(np.array(offsets), np.array(correlations))


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's correlation, or 0 if an input is constant."""
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))


def compute_contrast_correlation(
    thumbnails: Thumbnails, reference: Thumbnail
) -> Float[np.ndarray, " n"]:
    """Correlate each scan's tissue contrast with the reference's.

    All modalities share the outline of the head, so only the brain's interior is compared. A
    high-pass filter removes the bias fields by which scanners differ.

    Args:
        thumbnails: The scans, shape (n, *THUMBNAIL_SHAPE).
        reference: The reference, shape `THUMBNAIL_SHAPE`.

    Returns:
        The correlations, shape (n,). They are NaN if the reference has no interior contrast.
    """
    filled = ndimage.binary_fill_holes(_compute_brain_mask(reference))
    interior = ndimage.binary_erosion(filled, iterations=2)
    weights = ndimage.gaussian_filter(interior.astype(np.float32), 2)[interior]

    def extract_detail(volume: np.ndarray) -> np.ndarray:
        return volume[interior] - ndimage.gaussian_filter(volume * interior, 2)[interior] / weights

    detail = extract_detail(reference)
    if len(detail) < 100 or detail.std() < _MIN_RELATIVE_CONTRAST * np.ptp(reference):
        return np.full(len(thumbnails), np.nan)
    return np.array([_correlate(extract_detail(scan), detail) for scan in thumbnails])


def is_in_mni(reference: Thumbnail, box: Box) -> bool:
    """Test whether a mixture of the MNI gray and white matter maps fits a thumbnail in position.

    Args:
        reference: The thumbnail, shape `THUMBNAIL_SHAPE`.
        box: Its extent in millimeters, shape (2, 3).

    Returns:
        Whether the thumbnail is in MNI space.
    """
    gray, white = (_resample_to_thumbnail(mni.load_tissue_map(name), box) for name in ("gm", "wm"))
    if (gray + white).max() < 0.5:
        return False
    maps = np.stack([gray, white, ndimage.gaussian_filter(gray + white, 1.5)], -1)
    expected = maps @ np.linalg.lstsq(maps.reshape(-1, 3), reference.ravel())[0]
    # A scan may include the skull and scalp, which the maps lack.
    is_brain = ndimage.gaussian_filter(gray + white, 1.0) > 0.15
    error = estimate_misalignment(np.where(is_brain, reference, expected)[None], expected, box)
    return bool(
        error.offset_mm[0] <= _MAX_MNI_OFFSET_MM and error.correlation[0] >= _MIN_MNI_CORRELATION
    )
