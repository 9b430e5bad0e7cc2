"""A fitted pipeline: its storage format, and its predictions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from brainpace.io.files import Arrays
from brainpace.runtime.jit import jit_top_level
from rvfl_plus.config import PipelineConfig
from rvfl_plus.core import cascade
from rvfl_plus.core.calibration import ScoreMap
from rvfl_plus.core.cascade import Network
from rvfl_plus.core.padding import round_up_row_count
from rvfl_plus.core.solve import Targets
from rvfl_plus.pipeline.covariates import CovariateKernel, compute_covariate_features
from rvfl_plus.pipeline.preprocessing import Preprocessor
from rvfl_plus.pipeline.views import (
    ModelInputs,
    Scans,
    ViewPreprocessor,
    Whitenings,
    build_model_inputs,
    concatenate_weighted_views,
    transform_view,
)

_PREDICTION_BATCH_SIZE = 1024
# The storage key of each field, after a prefix. Stored runs depend on these values.
_STORAGE_KEYS: dict[type, dict[str, str]] = {
    Preprocessor: {
        "means": "means",
        "confound_means": "confound_means",
        "confound_coefficients": "slopes",
        "site_scales": "site_scales",
        "selected_indices": "picked",
        "scales": "gains",
        "normalizes_rows": "normalizes_rows",
    },
    Network: {
        "signs": "signs",
        "weights": "weights",
        "biases": "biases",
        "direct": "direct",
        "hidden": "hidden",
        "intercept": "intercept",
    },
    CovariateKernel: {
        "mean": "mean",
        "inverse_sd": "inverse_sd",
        "missing_basis": "missing_basis",
        "weight": "weight",
    },
    ScoreMap: {"matrix": "matrix", "bias": "bias"},
}


def _format_prefix(block_name: str, view_index: int) -> str:
    return f"{block_name}{view_index or ''}"


def _write_fields(prefix: str, value: Any) -> Arrays:
    keys = {} if value is None else _STORAGE_KEYS[type(value)]
    fields = {f"{prefix}-{key}": getattr(value, field) for field, key in keys.items()}
    return {key: np.asarray(array) for key, array in fields.items() if array is not None}


def _read_fields(prefix: str, value_type: type, arrays: Arrays) -> Any:
    """Return None if no field is stored."""
    keys = _STORAGE_KEYS[value_type]
    fields = {field: arrays.get(f"{prefix}-{key}") for field, key in keys.items()}
    return value_type(**fields) if any(array is not None for array in fields.values()) else None


class PipelineModel(NamedTuple):
    """The model of one method on one training fold."""

    whitenings: Whitenings
    """Trailing views that are not projected have no entry."""
    preprocessors: tuple[ViewPreprocessor, ...]
    view_weights: Float[ArrayLike, " views"]
    covariate_kernel: CovariateKernel | None
    interactions: Float[ArrayLike, "terms d classes"] | None
    """The direct links' coefficients for each basis function of the covariates."""
    network: Network
    score_map: ScoreMap
    site_offsets: Float[np.ndarray, " sites_and_pooled"] | None = None
    """What each site adds to the output of a regression. The last entry is for site -1."""

    def to_arrays(self) -> Arrays:
        """Return the model as host arrays by storage key."""
        optional = {f"whitening-{i}": matrix for i, matrix in enumerate(self.whitenings)}
        values = optional | {
            "view_weights": self.view_weights,
            "interactions": self.interactions,
            "site_offsets": self.site_offsets,
        }
        arrays = {key: np.asarray(array) for key, array in values.items() if array is not None}
        for index, (features, autocorrelation) in enumerate(self.preprocessors):
            arrays |= _write_fields(_format_prefix("preprocessor", index), features)
            arrays |= _write_fields(_format_prefix("autocorrelation", index), autocorrelation)
        arrays |= _write_fields("covariates", self.covariate_kernel)
        arrays |= _write_fields("network", self.network)
        return arrays | _write_fields("calibration", self.score_map)

    @classmethod
    def from_arrays(cls, arrays: Arrays, config: PipelineConfig) -> "PipelineModel":
        """Restore a model of format 1 or later.

        Args:
            arrays: The result of `to_arrays`.
            config: The settings that the model was fitted with.

        Returns:
            The model.
        """
        network = _read_fields("network", Network, arrays)
        if "sharpness" in arrays:  # Format 1 has one view and a temperature.
            scale, class_count = float(arrays["sharpness"]), len(network.intercept)
            arrays = {
                **arrays,
                **_write_fields(
                    "calibration", ScoreMap.from_inverse_temperature(scale, class_count)
                ),
                "view_weights": np.ones(1, np.float32),
                "preprocessor-normalizes_rows": np.array(config.unit_rows),
            }
        preprocessors = tuple(
            ViewPreprocessor(
                _read_fields(_format_prefix("preprocessor", index), Preprocessor, arrays),
                _read_fields(_format_prefix("autocorrelation", index), Preprocessor, arrays),
            )
            for index in range(len(arrays["view_weights"]))
        )
        indices = [int(key.split("-")[1]) for key in arrays if key.startswith("whitening-")]
        return cls(
            tuple(arrays.get(f"whitening-{i}") for i in range(max(indices, default=-1) + 1)),
            preprocessors,
            arrays["view_weights"],
            _read_fields("covariates", CovariateKernel, arrays),
            arrays.get("interactions"),
            network,
            _read_fields("calibration", ScoreMap, arrays),
            arrays.get("site_offsets"),
        )

    def compute_feature_weights(self, class_index: int) -> Float[np.ndarray, " d"]:
        """Compute the direct link from each standardized feature of the first view to a class.

        Args:
            class_index: The class; 0 for a regression.

        Returns:
            The coefficients, averaged over the training covariates, shape (d,); 0 for a feature
            that was not selected.
        """
        coefficients, first = np.asarray(self.network.direct), self.preprocessors[0].features
        if (kernel := self.covariate_kernel) is not None:
            missing = jnp.full((1, len(kernel.mean)), jnp.nan)
            mean_terms = np.asarray(compute_covariate_features(kernel, missing))[0, 1:]
            coefficients = coefficients + np.tensordot(mean_terms, np.asarray(self.interactions), 1)
        width = first.means.shape[1]
        indices = np.arange(width) if first.selected_indices is None else first.selected_indices
        return np.bincount(indices, coefficients[: len(indices), class_index], width)


def compute_scores(config: PipelineConfig, model: PipelineModel, inputs: ModelInputs) -> Targets:
    """Apply the preprocessors and the network, and return uncalibrated scores, (n, outputs)."""
    view_features = [
        transform_view(config, preprocessor, view, inputs.nuisance)
        for preprocessor, view in zip(model.preprocessors, inputs.views, strict=True)
    ]
    x = concatenate_weighted_views(view_features, jnp.asarray(model.view_weights), inputs.presence)
    scores: Array = cascade.compute_scores(model.network, x, config.activation)
    if model.interactions is None:
        return scores
    terms = compute_covariate_features(model.covariate_kernel, inputs.covariates)[:, 1:]
    products = jnp.einsum("nd,tdc->ntc", x, model.interactions, precision=lax.Precision.HIGHEST)
    return scores + (terms[..., None] * products).sum(1)


_compute_scores = jit_top_level(static_argnums=0)(compute_scores)


def compute_model_logits(
    config: PipelineConfig, model: PipelineModel, scans: Scans
) -> Float[np.ndarray, "n classes"]:
    """Apply a fitted pipeline.

    Args:
        config: The settings that the model was fitted with.
        model: The model.
        scans: The scans, with the views of the training data in the same order.

    Returns:
        Calibrated logits, shape (n, classes). With `config.balance`, they assume equal classes.
        For a regression, the predicted targets, shape (n, 1).
    """
    whitenings = (*model.whitenings, *[None] * (len(scans.views) - len(model.whitenings)))
    device_model: Any = model._replace(whitenings=(), score_map=None, site_offsets=None)  # type: ignore[arg-type]

    def score_batch(start: int) -> np.ndarray:
        batch = jax.tree.map(lambda array: array[start : start + _PREDICTION_BATCH_SIZE], scans)
        size = len(batch.site_indices)
        inputs = build_model_inputs(config, batch, whitenings, round_up_row_count(size))
        return np.asarray(_compute_scores(config, device_model, inputs))[:size]

    starts = range(0, len(scans.site_indices), _PREDICTION_BATCH_SIZE)
    outputs = model.score_map.transform(np.concatenate([score_batch(start) for start in starts]))
    if model.site_offsets is None:
        return outputs
    return outputs + model.site_offsets[scans.site_indices, None]
