"""A final connectome model as a function from correlations to probabilities."""

import dataclasses
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from brainpace.data.dataset import PathLike
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays
from brainpace.runs.export import ExportInput, ExportSpec, export_final_model
from brainpace.runs.prediction import Prevalence
from brainpace.runs.stored_run import StoredRun
from rvfl_plus import connectivity
from rvfl_plus.config import PipelineConfig
from rvfl_plus.data.atlas_check import is_table_view
from rvfl_plus.data.options import ConnectivityOptions
from rvfl_plus.pipeline.model import PipelineModel, compute_scores
from rvfl_plus.pipeline.views import Scans, View, group_views

_NORMALIZED_FRAMES = (
    "Center each region's time series and scale it to unit norm, then scale each time point to "
    "unit norm over regions. "
)
_AUTOCORRELATION = (
    "With those time series x centered and scaled to unit norm, sum(x[lag:] * x[:-lag]) for each "
    "region, minus its mean over regions. All regions at lag 1 come first, then lags 2 and 3. "
    "NaN is missing."
)


def _convert_correlations(
    config: PipelineConfig, whitening: np.ndarray | None, correlations: Float[Array, " edges"]
) -> Float[Array, " edges"]:
    """The traceable form of `compute_connectivity` and `project_to_tangent`, which use LAPACK."""
    if config.connectivity == "correlation":
        return correlations
    if config.connectivity == "fisher_z":
        return jnp.arctanh(jnp.clip(correlations, -1 + 1e-6, 1 - 1e-6))
    size = connectivity.count_regions(len(correlations))
    upper = jnp.triu_indices(size, 1)
    half = jnp.zeros((size, size)).at[upper].set(jnp.nan_to_num(correlations))
    matrix = (1 - config.shrinkage) * (half + half.T) + jnp.eye(size)
    values, vectors = jnp.linalg.eigh(
        matrix if whitening is None else whitening @ matrix @ whitening
    )
    values = jnp.maximum(values, 1e-6)
    if config.connectivity == "partial":
        precision = (vectors / values) @ vectors.T
        scale = jnp.sqrt(jnp.diag(precision))
        result = -precision / scale / scale[:, None]
    else:
        result = (vectors * jnp.log(values)) @ vectors.T
    return jnp.where(jnp.isnan(correlations), jnp.nan, result[upper])


def _list_view_inputs(reference: Arrays, config: PipelineConfig, index: int) -> list[ExportInput]:
    """Return a view's features, and then its autocorrelation if the model uses it."""
    number, width = index + 1, len(reference[f"mean-{index}"])
    if is_table_view(reference, index):
        description = f"The features of view {number}, in the order of its names. NaN is missing."
        return [ExportInput(f"features_{number}", (width,), description)]
    is_time_series = bool(reference.get(f"is_time_series-{index}"))
    region_count = connectivity.count_regions(width)
    description = (
        f"{_NORMALIZED_FRAMES if is_time_series and config.normalize_frames else ''}"
        f"Take Pearson's correlation between the {region_count} regions of view {number}, at "
        f"numpy.triu_indices({region_count}, 1). NaN is missing."
    )
    inputs = [ExportInput(f"correlations_{number}", (width,), description)]
    if is_time_series and config.autocorrelation:
        shape = (len(connectivity.AUTOCORRELATION_LAGS) * region_count,)
        inputs.append(ExportInput(f"autocorrelation_{number}", shape, _AUTOCORRELATION))
    return inputs


def _build_spec(run: StoredRun, arrays: Arrays) -> ExportSpec:
    config, reference = run.restore_config(PipelineConfig, arrays), run.reference
    model = PipelineModel.from_arrays(arrays, config)
    view_indices = range(sum(key.startswith("mean-") for key in reference))
    view_inputs = [_list_view_inputs(reference, config, index) for index in view_indices]
    inputs = [each for view in view_inputs for each in view]
    sites = run.results.cohort.site_names if config.removes_site_means else ()
    if sites:
        description = "The index into sites, or -1 for any other site."
        inputs.append(ExportInput("site_indices", (), description, "int32"))
    columns = {"confounds": config.confounds, "covariates": config.covariates}
    inputs += [
        ExportInput(name, (len(names),), f"The columns in {name}, unscaled. NaN is missing.")
        for name, names in columns.items()
        if names
    ]
    whitenings = dict(enumerate(model.whitenings))

    def compute_outputs(*arguments: Array) -> Array:
        values = {each.name: array for each, array in zip(inputs, arguments, strict=True)}
        views = []
        for index in view_indices:
            features, *autocorrelation = (values[each.name] for each in view_inputs[index])
            if not is_table_view(reference, index):
                convert = partial(_convert_correlations, config, whitenings.get(index))
                features = jax.vmap(convert)(features)
            views.append(View(features, *autocorrelation))
        site_indices = values.get("site_indices", jnp.full(1, -1))
        site_indices = jnp.where(site_indices < len(sites), jnp.maximum(site_indices, -1), -1)
        table = (values.get(name, jnp.zeros((1, 0))) for name in columns)
        scans = Scans(tuple(views), site_indices, *table)  # type: ignore[arg-type]
        fitted = jax.tree.map(jnp.asarray, model)
        scores = compute_scores(config, fitted, group_views(config, scans, jnp))
        outputs = scores @ fitted.score_map.matrix + fitted.score_map.bias
        if fitted.site_offsets is not None:
            outputs += fitted.site_offsets[site_indices, None]
        return outputs if run.metadata.is_regression else jax.nn.softmax(outputs)

    preprocessing = {
        "included": "All that is fitted: the connectivity measure of the correlations, site and "
        "confound removal, scaling, selection, the network and its calibration.",
        "not_included": "Reading files, extracting regional time series from images, and "
        "correlating them. The descriptions of the inputs define the last step.",
        "views": [{"names": reference[f"names-{index}"].tolist()} for index in view_indices],
        "sites": sites,
        **columns,
        "read_options": dataclasses.asdict(run.metadata.restore(ConnectivityOptions)),
    }
    return ExportSpec(compute_outputs, inputs, preprocessing)


def export_model(
    run: PathLike | Results,
    output_directory: PathLike,
    method: str | None = None,
    *,
    prevalence: Prevalence | None = None,
) -> Path:
    """Write a final model with `jax.export`, for CPU, CUDA and TPU and for any batch size.

    The function takes each view's correlations or table features, and runs without brainpace.
    model.json, beside it, defines its inputs, the classes and the decision rule.

    Args:
        run: The run directory, or results that have one.
        output_directory: A new directory, or that of an earlier export.
        method: A method that has a final model; by default, the best in cross-validation.
        prevalence: The class fractions to calibrate the probabilities to, as in `predict`.

    Returns:
        The path of the serialized function.

    Raises:
        InputError: If `fit_final_model` has not trained the method.
    """
    return export_final_model(run, "rvfl", method, prevalence, output_directory, _build_spec)
