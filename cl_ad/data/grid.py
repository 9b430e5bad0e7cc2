"""The box that scans are cropped to, and resampling into it."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from nibabel.affines import apply_affine, voxel_sizes

from cl_ad.data.images import Affine, Image

Box = Float[np.ndarray, "2 3"]
"""The lowest and the highest x, y and z, in millimeters."""
Volume = Float[np.ndarray, "D H W"]
MNI_BOX = np.array([[-74.0, -108.0, -58.0], [74.0, 76.0, 84.0]])


class Grid(NamedTuple):
    """A regular grid. Its volumes are indexed (z, y, x): upward, to the front, to the right.

    Attributes:
        box: The extent in millimeters, shape (2, 3).
        shape: The voxel counts (D, H, W).
    """

    box: Box
    shape: tuple[int, ...]

    @property
    def affine(self) -> Affine:
        """Maps (x, y, z) voxel indices, those of a transposed volume, to millimeters."""
        sizes = (self.box[1] - self.box[0]) / self.shape[::-1]
        affine = np.diag([*sizes, 1.0])
        affine[:3, 3] = self.box[0] + sizes / 2
        return affine

    def compute_coordinates(self) -> Float[np.ndarray, "D H W 3"]:
        """Return the (x, y, z) of each voxel center in millimeters, shape (D, H, W, 3)."""
        return apply_affine(self.affine, np.moveaxis(np.indices(self.shape)[::-1], 0, -1))

    def build_image(self, volume: np.ndarray) -> Image:
        """Return `volume`, shape (D, H, W), as a float32 image with this grid's affine."""
        return Image(np.asarray(volume, np.float32).T, self.affine)


def compute_field_of_view(shape: tuple[int, ...], affine: Affine) -> Box:
    """Compute the bounding box of an image.

    Args:
        shape: The image's shape.
        affine: Maps its voxel indices to millimeters, shape (4, 4).

    Returns:
        The box, shape (2, 3).
    """
    corners = apply_affine(affine, list(itertools.product(*[(-0.5, n - 0.5) for n in shape[:3]])))
    return np.array([corners.min(0), corners.max(0)])


def choose_box(field_of_view: Box) -> Box:
    """Return `MNI_BOX` if `field_of_view`, shape (2, 3), fits MNI space, and otherwise itself."""
    overlap = np.minimum(field_of_view[1], MNI_BOX[1]) - np.maximum(field_of_view[0], MNI_BOX[0])
    covers_box = (overlap >= 0.85 * (MNI_BOX[1] - MNI_BOX[0])).all()
    is_centered = np.abs(field_of_view.mean(0) - MNI_BOX.mean(0)).max() < 12
    return MNI_BOX if covers_box and is_centered else field_of_view


def _compute_axis_weights(
    step: float, start: float, output_size: int, input_size: int
) -> Float[np.ndarray, "output input"]:
    """Linear interpolation, widened when downsampling so that every input voxel contributes."""
    width = max(abs(step), 1)
    margin = int(np.ceil(width))
    centers = (start + step * np.arange(output_size)).round(4)
    distances = np.abs(np.arange(-margin, input_size + margin) - centers[:, None])
    weights = np.maximum(1 - distances / width, 0)
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-9)
    return weights[:, margin:-margin].astype(np.float32)


def resample_image(image: Image, grid: Grid) -> Volume:
    """Resample an image linearly, with antialiasing.

    Args:
        image: The source.
        grid: The target.

    Returns:
        The volume, shape `grid.shape`. It is 0 outside the source's field of view.
    """
    to_source = np.linalg.solve(image.affine, grid.affine)
    steps = np.diag(to_source)[:3]
    if np.abs(to_source[:3, :3] - np.diag(steps)).max() > 1e-5:
        from scipy import ndimage

        # Rotate at about the source's resolution; the separable path then downsamples.
        factors = np.maximum(voxel_sizes(grid.affine) / voxel_sizes(image.affine), 1)[::-1]
        shape = np.minimum(np.round(factors * grid.shape), 512).astype(int)
        aligned = Grid(grid.box, tuple(shape.tolist()))
        matrix = np.linalg.solve(image.affine, aligned.affine)
        data = ndimage.affine_transform(
            image.data, matrix, output_shape=aligned.shape[::-1], order=1
        )
        return resample_image(Image(data, aligned.affine), grid)
    x, y, z = map(
        _compute_axis_weights, steps, to_source[:3, 3], grid.shape[::-1], image.data.shape
    )
    volume = image.data.T
    volume = (z @ volume.reshape(len(volume), -1)).reshape(len(z), *volume.shape[1:])
    return y @ volume @ x.T


def scale_intensity(volume: Volume) -> Volume:
    """Map the minimum to 0 and the 99.9th percentile to 1, and clip higher values.

    Args:
        volume: A non-constant volume, shape (D, H, W).

    Returns:
        Values in [0, 1], shape (D, H, W).
    """
    low, high = volume.min(), np.percentile(volume, 99.9)
    high = high if high > low else volume.max()
    return np.minimum((volume - low) / (high - low), 1)
