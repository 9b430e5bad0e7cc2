"""Affine registration with SimpleITK, by mutual information, so that PET aligns to an MRI too."""

from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes

from brainpace.errors import InputError
from cl_ad.data.grid import Grid, compute_field_of_view, resample_image, scale_intensity
from cl_ad.data.images import Affine, Image

_WORKING_MM = 3.0


def import_simple_itk() -> Any:
    """Import the optional SimpleITK module, or raise an `InputError` that says how to."""
    try:
        import SimpleITK
    except ImportError as error:
        raise InputError(
            "`register` needs SimpleITK. Install the extra: pip install '.[register]'"
        ) from error
    return SimpleITK


def downsample_image(image: Image) -> Image:
    """Return an axis-aligned copy of `image`, scaled to [0, 1], at the working resolution."""
    box = compute_field_of_view(image.data.shape, image.affine)
    sizes = np.clip(np.round((box[1] - box[0]) / _WORKING_MM), 16, 128).astype(int)
    grid = Grid(box, tuple(sizes[::-1].tolist()))
    return grid.build_image(scale_intensity(np.maximum(resample_image(image, grid), 0)))


def _convert_to_itk(image: Image) -> Any:
    """Both images keep RAS coordinates, so ITK's LPS convention does not apply."""
    converted = import_simple_itk().GetImageFromArray(
        np.ascontiguousarray(image.data.T, np.float32)
    )
    converted.SetSpacing(voxel_sizes(image.affine).tolist())
    converted.SetOrigin(image.affine[:3, 3].tolist())
    return converted


def _optimize_transform(
    fixed: Any, moving: Any, transform: Any, shrink_factors: list[int], step: float
) -> None:
    itk = import_simple_itk()
    method = itk.ImageRegistrationMethod()
    # One thread, so that sums are deterministic; scans are processed in parallel instead.
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentagePerLevel(
        [min(1.0, 0.06 * s**3) for s in shrink_factors], seed=1
    )
    method.SetInterpolator(itk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(step, 0.02, 100, 0.6, 1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel(shrink_factors)
    method.SetSmoothingSigmasPerLevel([1.5 * shrink for shrink in shrink_factors])
    method.SetInitialTransform(transform, inPlace=True)
    method.Execute(fixed, moving)


def find_transform(image: Image, template: Image) -> Affine:
    """Register an image to a template with 12 parameters.

    Args:
        image: The scan.
        template: A result of `downsample_image`.

    Returns:
        The affine from the image's coordinates to the template's, shape (4, 4).
    """
    itk = import_simple_itk()
    itk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    fixed, moving = _convert_to_itk(template), _convert_to_itk(downsample_image(image))
    rigid = itk.CenteredTransformInitializer(
        fixed, moving, itk.Similarity3DTransform(), itk.CenteredTransformInitializerFilter.MOMENTS
    )
    _optimize_transform(fixed, moving, rigid, [4], 4.0)
    affine = itk.AffineTransform(rigid.GetMatrix(), rigid.GetTranslation(), rigid.GetCenter())
    _optimize_transform(fixed, moving, affine, [2, 1], 2.0)
    to_image = np.eye(4)
    to_image[:3, :3] = np.reshape(affine.GetMatrix(), (3, 3))
    to_image[:3, 3] = affine.TransformPoint((0.0, 0.0, 0.0))
    return np.linalg.inv(to_image)
