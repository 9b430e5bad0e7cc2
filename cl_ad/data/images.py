"""Reading one scan, in any format and orientation, as an array in RAS order."""

from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from jaxtyping import Float

from brainpace.errors import require
from brainpace.io.images import has_orientation, open_image, read_voxels

IMAGE_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".mgz", ".mgh")
Affine = Float[np.ndarray, "4 4"]


class Image(NamedTuple):
    """A volume whose axes run to the right, to the front and upward.

    Attributes:
        data: Voxel values, shape (x, y, z).
        affine: Maps voxel indices to millimeters, shape (4, 4).
    """

    data: Float[np.ndarray, "x y z"]
    affine: Affine


def open_volume(path: Path, first_axis: str | None = None) -> tuple[Any, Affine]:
    """Open a 3-D image without reading its voxels.

    Args:
        path: The image file.
        first_axis: "left" or "right": the direction of the first axis, if the header has none.

    Returns:
        The nibabel image, and its affine, shape (4, 4).
    """
    image = open_image(path, 3)
    affine = image.affine.copy()
    if not has_orientation(image):
        require(
            first_axis,
            f"{path}: its header has no orientation, so left and right are unknown. "
            'Set `first_axis="left"` or `first_axis="right"`.',
        )
        affine[0] *= np.sign(affine[0, 0]) * (1 if first_axis == "right" else -1)
    return image, affine


def read_image(path: Path, first_axis: str | None = None) -> Image:
    """Read a 3-D image, and reorder its axes to RAS.

    Args:
        path: The image file.
        first_axis: "left" or "right": the direction of the first axis, if the header has none.

    Returns:
        The image, in float32.
    """
    image, affine = open_volume(path, first_axis)
    data = read_voxels(image)
    require(data.min() < data.max(), f"{path} is blank: every voxel is {data.flat[0]:g}.")
    orientation = nib.io_orientation(affine)
    affine = affine @ nib.orientations.inv_ornt_aff(orientation, data.shape)
    # One memory layout, so that sums round identically however the file was stored.
    return Image(np.asfortranarray(nib.apply_orientation(data, orientation)), affine)


def clip_negative_outliers(image: Image) -> Image:
    """Raise isolated, very negative voxels to the 0.1th percentile.

    Intensity scaling maps the minimum to 0, so one such voxel would compress the whole scan. A
    voxel is an outlier if its distance below that percentile exceeds both a tenth of the
    intensity range and four times the width of the lower tail, which noise does not reach.

    Args:
        image: The scan.

    Returns:
        The scan. Its values are unchanged if it has no outlier.
    """
    if image.data.min() >= 0:
        return image
    low, tail, high = np.percentile(image.data, [0.1, 5, 99.9], method="higher")
    threshold = min(low - max(0.1 * (high - low), 4 * (tail - low)), 0)
    return image._replace(data=np.where(image.data < threshold, low, image.data))
