"""A saliency map for each new scan, by integrated gradients (Sundararajan et al. 2017)."""

import gzip
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import nibabel as nib
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, Int

from brainpace.evaluation.results import ID_COLUMNS
from brainpace.io.console import track_progress
from brainpace.io.files import Arrays, open_atomic
from brainpace.runs.output_directory import write_manifest
from brainpace.runs.prediction import Prediction
from brainpace.runs.stored_run import StoredRun
from brainpace.runtime.jit import jit_top_level
from brainpace.runtime.threads import map_in_threads
from cl_ad.data.covariates import CovariateEncoding
from cl_ad.data.grid import Grid, resample_image
from cl_ad.data.loading import VolumeDataset
from cl_ad.data.volumes import Volumes
from cl_ad.deployment.model_function import ModelFunction, build_model_function
from cl_ad.strategies import Strategy

SALIENCY_MANIFEST_NAME = "saliency.json"
_STEP_COUNT = 16
_STEP_BATCH_SIZE = 4
_MAX_NAME_PART_LENGTH = 60
Scan = Float[ArrayLike, "*shape"]


@jit_top_level()
def compute_integrated_gradients(
    model: ModelFunction,
    scan: Scan,
    baseline: Scan,
    covariates: Float[ArrayLike, "1 features"] | None,
    class_index: Int[ArrayLike, ""],
) -> Float[Array, "*shape"]:
    """Attribute the change in a model's output, from a baseline to a scan, to the voxels.

    Args:
        model: The model.
        scan: The scan, shape (D, H, W) or (C, D, H, W).
        baseline: The scan to compare it with, of the same shape.
        covariates: The scan's encoded covariates, which apply to `baseline` too.
        class_index: The class whose log-odds are explained. A regression ignores it.

    Returns:
        A map of the shape of `scan`. Up to the error of the midpoint rule, it sums to the change.
    """
    difference = jnp.asarray(scan) - baseline
    repeated = None if covariates is None else jnp.tile(covariates, (_STEP_BATCH_SIZE, 1))

    def sum_outputs(volumes: Array) -> Array:
        scores = model(volumes, repeated)
        if scores.shape[1] == 1:
            return scores.sum()
        is_other = jnp.arange(scores.shape[1]) != class_index
        return (scores[:, class_index] - jax.nn.logsumexp(scores, 1, where=is_other)).sum()

    def sum_gradients(fractions: Array) -> Array:
        return jax.grad(sum_outputs)(baseline + jnp.tensordot(fractions, difference, 0)).sum(0)

    fractions = (jnp.arange(_STEP_COUNT).reshape(-1, _STEP_BATCH_SIZE) + 0.5) / _STEP_COUNT
    return difference * jax.lax.map(sum_gradients, fractions).sum(0) / _STEP_COUNT


def build_file_names(keys: Iterable[Sequence[str]]) -> list[str]:
    """Build one file name from each sequence of IDs.

    The names are ASCII, have no path separator, and differ even if case is ignored.

    Examples:
        >>> build_file_names([("sub-01", "M0"), ("../a", ""), ("A", "")])
        ['sub-01_M0_saliency.nii.gz', 'a_saliency.nii.gz', 'A_saliency2.nii.gz']
    """
    names, counts = [], Counter[str]()
    for key in keys:
        parts = (re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-") for text in key)
        stem = "_".join(part[:_MAX_NAME_PART_LENGTH] for part in parts if part) or "scan"
        counts[stem.lower()] += 1
        count = counts[stem.lower()]
        names.append(f"{stem}_saliency{count if count > 1 else ''}.nii.gz")
    return names


def _get_baseline(reference: Arrays) -> np.ndarray:
    """Return the run's mean scan. An earlier run has only the thumbnail of its median scan."""
    if "mean_volume" in reference:
        return reference["mean_volume"].astype(np.float32)
    shape = tuple(reference["shape"].tolist())
    if "thumbnail" not in reference:
        return np.zeros(shape, np.float32)
    thumbnail = Grid(reference["box"], reference["thumbnail"].shape)
    return resample_image(thumbnail.build_image(reference["thumbnail"]), Grid(thumbnail.box, shape))


def _compute_mean_map(
    models: Sequence[tuple[ModelFunction, np.ndarray | None]],
    volumes: Volumes,
    baseline: Scan,
    class_indices: Sequence[int],
    index: int,
) -> np.ndarray:
    """Average the maps of scan `index` over `models`, each with its covariates of all scans."""
    [scan] = np.asarray(volumes[np.array([index])], np.float32)
    maps = [
        compute_integrated_gradients(
            model, scan, baseline, None if rows is None else rows[[index]], class_indices[index]
        )
        for model, rows in models
    ]
    return np.mean(maps, axis=0)


def write_scan_saliency(
    runs: Sequence[StoredRun],
    dataset: VolumeDataset,
    prediction: Prediction,
    find_strategy: Callable[[StoredRun, Arrays], Strategy | None],
    directory: Path,
) -> None:
    """Write a NIfTI map for each row of a prediction, and a manifest that lists them.

    Args:
        runs: The methods of `prediction`, in order.
        dataset: Its scans.
        prediction: The result of `predict_dataset`.
        find_strategy: Maps a method and one of its stored models to its strategy.
        directory: A directory that `check_output_directory` accepted. Earlier maps are removed.
    """
    metadata, reference = runs[0].metadata, runs[0].reference
    classes, table = metadata.classes, prediction.table
    records = table[ID_COLUMNS].assign(method=table.get("method", prediction.method))
    records["file"] = build_file_names(table.filter([*ID_COLUMNS, "method"]).to_numpy())
    if classes:
        has_positive = metadata.positive is not None
        records["class"] = classes[metadata.positive or 0] if has_positive else table["predicted"]
    is_synthetic = metadata.synthetic or dataset.cohort.synthetic
    unit = "the log-odds of its class" if classes else "the predicted target"
    manifest = {
        "description": f"Integrated gradients: what each voxel adds to {unit}, relative to the "
        "run's average scan. Maps are on the run's grid, and are averaged over models.",
        "synthetic": is_synthetic,
        "maps": records.to_dict("records"),
    }
    write_manifest(directory / SALIENCY_MANIFEST_NAME, manifest)
    for path in directory.glob("*_saliency*.nii.gz"):
        path.unlink()
    baseline = jnp.asarray(_get_baseline(reference))
    affine = Grid(reference["box"], baseline.shape[-3:]).affine if "box" in reference else np.eye(4)
    for run in runs:
        models = []
        for arrays in map(run.directory.load_model, run.prediction_jobs):
            encoding = CovariateEncoding.from_arrays(arrays)
            function = build_model_function(run, arrays, find_strategy(run, arrays))
            covariates = None if encoding is None else encoding.encode(dataset.cohort.table)
            models.append((jax.device_put(function), covariates))
        method_records = records[records["method"] == run.method].to_dict("records")
        class_indices = [classes.index(r["class"]) if classes else 0 for r in method_records]
        compute_map = partial(_compute_mean_map, models, dataset.volumes, baseline, class_indices)
        maps = map_in_threads(compute_map, range(len(dataset)))
        progress = track_progress(maps, f"Saliency of {run.method}", len(dataset))
        for record, values in zip(method_records, progress, strict=True):
            image = nib.Nifti1Image(values.T, affine)
            image.header.set_xyzt_units("mm")
            image.header["descrip"] = b"from SYNTHETIC scans" * is_synthetic
            with open_atomic(directory / record["file"], durable=False) as file:
                file.write(gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
