"""A final CNN or linear model as a function from preprocessed volumes to probabilities."""

import io
import json
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import nibabel as nib
import numpy as np
from jax import Array

from brainpace.data.dataset import PathLike
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays
from brainpace.runs.export import ExportInput, ExportSpec, export_final_model
from brainpace.runs.prediction import Prevalence
from brainpace.runs.stored_run import StoredRun
from cl_ad.data.covariates import CovariateEncoding
from cl_ad.data.loading import get_input_shape
from cl_ad.data.preprocessing import Space
from cl_ad.deployment.model_function import build_model_function, resolve_strategy
from cl_ad.strategies import Strategy

_TEMPLATE_NAME, _REGION_NAME = "template.nii", "reference_points.txt"
_CLIP_STEP = (
    "Let a, b and c be the image's 0.1th, 5th and 99.9th percentiles. Set the voxels below "
    "min(0, a - max(0.1 * (c - a), 4 * (b - a))) to a."
)
_REGISTER_STEP = f"Register the image to {_TEMPLATE_NAME}: 12 parameters, by mutual information."
_RESAMPLE_STEP = (
    "Resample linearly to the grid of image_shape and affine, with 0 outside the image. When "
    "downsampling, widen the triangular kernel to the grid's spacing."
)
_TRANSPOSE_STEP = "Transpose from (x, y, z) to (z, y, x): upward, to the front, to the right."
_INTENSITY_STEPS = {
    "range": "Map the resampled volume's minimum to 0 and its 99.9th percentile to 1. Clip at 1.",
    "none": "Keep the units of the file.",
    "reference": f"Divide by the image's mean at the points of {_REGION_NAME}: (x, y, z) in "
    "millimeters, interpolated linearly.",
}
_COVARIATES = (
    "For each entry of covariates, in order: (value - means[0]) / sd, or if it has categories, the "
    "indicator of each minus its entry of means. A missing value or another category gives 0."
)


def _describe_space(space: Space) -> tuple[dict[str, object], dict[str, bytes]]:
    """Return the preprocessing of an image file, and the files that it refers to."""
    steps = [_CLIP_STEP] if space.clip_outliers else []
    files = {}
    if space.template is not None:
        steps.append(_REGISTER_STEP)
        files[_TEMPLATE_NAME] = nib.Nifti1Image(*space.template).to_bytes()
    if region := space.reference_region:
        np.savetxt(buffer := io.BytesIO(), region.points, "%.3f")
        files[_REGION_NAME] = buffer.getvalue()
    description = {
        "steps": [*steps, _RESAMPLE_STEP, "Apply the channel's intensity.", _TRANSPOSE_STEP],
        "image_shape": space.grid.shape[::-1],
        "affine": space.grid.affine.tolist(),
        "channels": [
            {"intensity": name, "step": _INTENSITY_STEPS[name]} for name in space.intensity
        ],
    }
    return description, files


def _build_spec(
    is_named: bool, strategy: Strategy | None, run: StoredRun, arrays: Arrays
) -> ExportSpec:
    resolved = resolve_strategy(run, arrays, is_named, strategy)
    model = build_model_function(run, arrays, resolved, is_portable=True)
    description = "The scans after the steps in preprocessing. Any channels precede (z, y, x)."
    inputs = [ExportInput("volumes", get_input_shape(run.reference), description)]
    preprocessing: dict[str, object] = {"steps": ["As for the arrays that the run was given."]}
    files: dict[str, bytes] = {}
    if "box" in run.reference:
        preprocessing, files = _describe_space(Space.from_arrays(run.reference))
    if encoding := CovariateEncoding.from_arrays(arrays):
        inputs.append(ExportInput("covariates", (encoding.feature_count,), _COVARIATES))
        preprocessing["covariates"] = json.loads(encoding.to_json())

    def compute_outputs(*arguments: Array) -> Array:
        return model(*arguments) if run.metadata.is_regression else jnp.exp(model(*arguments))

    return ExportSpec(compute_outputs, inputs, preprocessing, files)


def export_model(
    run: PathLike | Results,
    output_directory: PathLike,
    method: str | None = None,
    *,
    prevalence: Prevalence | None = None,
    strategy: Strategy | None = None,
) -> Path:
    """Write a final model with `jax.export`, for CPU, CUDA and TPU and for any batch size.

    The function takes preprocessed volumes, and runs without brainpace or Flax. model.json, beside
    it, defines its inputs, their preprocessing, the classes and the decision rule.

    Args:
        run: The run directory, or results that have one.
        output_directory: A new directory, or that of an earlier export.
        method: A method that has a final model; by default, the best in cross-validation.
        prevalence: The class fractions to calibrate the probabilities to, as in `predict`.
        strategy: For a method that was given as a value with your own network, that value.

    Returns:
        The path of the serialized function.

    Raises:
        InputError: If `fit_final_model` has not trained the method.
    """
    build_spec = partial(_build_spec, bool(method), strategy)
    return export_final_model(run, "cnn", method, prevalence, output_directory, build_spec)
