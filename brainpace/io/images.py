"""Opening NIfTI, Analyze and MGZ images, with the checks that the header alone allows."""

import math
import zlib
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from brainpace.errors import InputError, require

IMAGE_ERRORS = (
    OSError, EOFError, ValueError, KeyError, zlib.error,
    nib.filebasedimages.ImageFileError, nib.spatialimages.HeaderDataError,
)  # fmt: skip
"""The exceptions that nibabel raises for a damaged file."""
_MAX_VALUE_COUNTS = {3: 2**27, 4: 2**31}


def list_image_files(path: Path) -> list[Path]:
    """List the files that hold one image.

    Args:
        path: Any file of the image.

    Returns:
        `path`, or the .hdr, the .img and SPM's optional .mat of an Analyze pair.
    """
    stem, extension, compression = nib.filename_parser.splitext_addext(path)
    if extension.lower() not in (".hdr", ".img"):
        return [path]
    names = (f"{stem}.hdr{compression}", f"{stem}.img{compression}", f"{stem}.mat")
    return [Path(name) for name in names if Path(name).exists()] or [path]


def has_orientation(image: Any) -> bool:
    """Return whether the header of the nibabel `image` states which side is left."""
    if isinstance(image.header, nib.Nifti1Header):
        return bool(image.header["sform_code"] or image.header["qform_code"])
    return isinstance(image, nib.MGHImage) or len(list_image_files(Path(image.get_filename()))) == 3


def open_image(path: Path, dimension_count: int) -> Any:
    """Open an image and validate its header, without reading its voxels.

    Args:
        path: The image file.
        dimension_count: 3 for a volume, or 4 for a time series of volumes.

    Returns:
        The nibabel image. Axes after the first `dimension_count` have size 1.

    Raises:
        InputError: If the header is unreadable, or its shape, data type or affine is invalid.
    """
    try:
        image: Any = nib.load(path, mmap=False)
    except IMAGE_ERRORS as error:
        raise InputError(f"{path} cannot be read ({error}). Copy it again.") from error
    shape = tuple(int(size) for size in image.shape)
    require(
        len(shape) >= dimension_count
        and min(shape[:dimension_count]) > 1
        and image.get_data_dtype().kind in "uif",
        f"{path} is not a {dimension_count}-D image of real numbers: its shape is {shape}.",
    )
    max_count = _MAX_VALUE_COUNTS[dimension_count]
    require(
        math.prod(shape[:dimension_count]) <= max_count,
        f"{path} has shape {shape}, over the limit of {max_count:,} values.",
    )
    frame_count = math.prod(shape[dimension_count:])
    require(
        frame_count == 1,
        f"{path} has {frame_count} frames. Average them into one, or skip it with `exclude`.",
    )
    require(
        np.isfinite(image.affine).all() and abs(np.linalg.det(image.affine)) > 1e-9,
        f"{path} has a singular or non-finite affine in its header. Convert it again.",
    )
    return image


def read_voxels(image: Any) -> np.ndarray:
    """Read a 3-D image's voxels.

    Args:
        image: A result of `open_image(path, 3)`.

    Returns:
        A float32 array, shape (x, y, z). Non-finite values, SPM's background, become 0.
    """
    try:
        voxels = np.asarray(image.dataobj, np.float32).reshape(image.shape[:3])
    except IMAGE_ERRORS as error:
        raise InputError(
            f"{image.get_filename()} is truncated or damaged. Copy it again."
        ) from error
    return np.nan_to_num(voxels, copy=False, nan=0, posinf=0, neginf=0)
