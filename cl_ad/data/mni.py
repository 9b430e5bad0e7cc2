"""MNI space: the tissue maps that nilearn ships, and the default region of interest."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from jaxtyping import Float

from cl_ad.data.grid import Grid, Volume
from cl_ad.data.images import Image, read_image

# (x, y, z, radius) in millimeters.
ALZHEIMER_REGIONS = {
    "posterior cingulate": (0, -50, 28, 16),
    "precuneus": (0, -62, 44, 16),
    "left angular gyrus": (-46, -62, 36, 18),
    "right angular gyrus": (46, -62, 36, 18),
}


@cache
def load_tissue_map(name: str) -> Image:
    """Load a map of the ICBM152 2009 template.

    Args:
        name: "gm", "wm" or "t1".

    Returns:
        The image at 1 mm, with values in [0, 1].
    """
    # Importing nilearn takes longer than reading its files.
    package = Path(find_spec("nilearn").origin).parent  # type: ignore[union-attr, arg-type]
    file = package / "datasets" / "data" / f"mni_icbm152_{name}_tal_nlin_sym_09a_converted.nii.gz"
    image = read_image(file)
    return image._replace(data=image.data / image.data.max())


def compute_region_distance(points: Float[np.ndarray, "*shape 3"]) -> Float[np.ndarray, "*shape"]:
    """Compute the distance to the nearest of `ALZHEIMER_REGIONS`, in units of its radius.

    Args:
        points: MNI coordinates in millimeters, shape (..., 3).

    Returns:
        The distances from the spheres' centers, shape (...).
    """
    spheres = np.array(list(ALZHEIMER_REGIONS.values()), np.float32)
    return np.min([np.linalg.norm(points - s[:3], axis=-1) / s[3] for s in spheres], axis=0)


def build_default_roi(grid: Grid) -> Volume:
    """Return the 0/1 mask of `ALZHEIMER_REGIONS`, shape `grid.shape`."""
    return (compute_region_distance(grid.compute_coordinates()) <= 1).astype(np.float32)
