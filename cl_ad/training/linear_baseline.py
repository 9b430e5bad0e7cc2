"""The voxel baseline: logistic or ridge regression, with a penalty chosen on held-out scans."""

import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real
from scipy.special import log_softmax

from brainpace.errors import require
from brainpace.evaluation.cross_validation import FitResult
from brainpace.io.files import Arrays
from cl_ad.data.volumes import Volumes, fit_standardization, iterate_chunks
from cl_ad.samples import Samples
from cl_ad.strategies import get_labels

LINEAR_MODEL_KEY = "coefficients"
_MAX_FEATURE_COUNT = 2**16
_MAX_BYTES = 2**30
_INVERSE_PENALTIES = np.logspace(-1, 4, 11)
_INNER_FOLD_COUNT = 5
# Further inner folds are skipped once this many scans have been held out.
_MAX_HELD_OUT_COUNT = 400

Features = Float[np.ndarray, "n features"]
Labels = Real[np.ndarray, " n"]
"""Class indices, or continuous targets."""


class DatasetSplit(NamedTuple):
    """The training scans of a fold, or its validation scans."""

    volumes: Volumes
    samples: Samples


class LinearModel(NamedTuple):
    """A linear function of the means of cubes with `block` voxels a side, and of any covariates.

    Its outputs are logits, or in regression one z-score.
    """

    coefficients: Float[np.ndarray, "features outputs"]
    intercept: Float[np.ndarray, " outputs"]
    block: int = 1
    covariate_coefficients: Float[np.ndarray, "covariates outputs"] | None = None

    def to_arrays(self) -> Arrays:
        """Return the model by storage key."""
        block = np.array(self.block)
        arrays = {LINEAR_MODEL_KEY: self.coefficients, "intercept": self.intercept, "block": block}
        if self.covariate_coefficients is not None:
            arrays["covariate_coefficients"] = self.covariate_coefficients
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "LinearModel":
        """Invert `to_arrays`."""
        return cls(
            arrays[LINEAR_MODEL_KEY],
            arrays["intercept"],
            int(arrays["block"]),
            arrays.get("covariate_coefficients"),
        )

    def compute_outputs(
        self, features: Features, covariates: np.ndarray | None = None
    ) -> Float[np.ndarray, "n outputs"]:
        """Apply the model to the block means `features`, and to any encoded `covariates`."""
        outputs = features @ self.coefficients + self.intercept
        coefficients = self.covariate_coefficients
        return outputs if coefficients is None else outputs + np.asarray(covariates) @ coefficients

    def predict_log_probabilities(
        self, volumes: Volumes, covariates: np.ndarray | None = None
    ) -> Float[np.ndarray, "n outputs"]:
        """Map `volumes` and any `covariates` to log probabilities, or in regression to z-scores."""
        features = _extract_features(volumes, self.block)
        outputs = self.compute_outputs(features, covariates).astype(float)
        return outputs if len(self.intercept) == 1 else log_softmax(outputs, 1)


def compute_block_means(volumes: Float[np.ndarray, "n *channels D H W"], block: int) -> Features:
    """Average cubes of `block` voxels a side. Any remainder is added to the last cube."""
    for axis, size in enumerate(volumes.shape[-3:], volumes.ndim - 3):
        volumes = np.add.reduceat(volumes, np.arange(max(size // block, 1)) * block, axis)
    return volumes.reshape(len(volumes), -1) / block**3


def _extract_features(volumes: Volumes, block: int) -> Features:
    block_counts = [max(size // block, 1) for size in volumes.shape[-3:]]
    feature_count = int(np.prod([*volumes.shape[1:-3], *block_counts]))
    features, start = np.empty((volumes.shape[0], feature_count), np.float32), 0
    for chunk in iterate_chunks(volumes):
        features[start : start + len(chunk)] = compute_block_means(chunk, block)
        start += len(chunk)
    return features


def _fit_ridge_path(features: Features, targets: Labels) -> Iterator[LinearModel]:
    """Minimize C |errors|² + |coefficients|² for each C of `_INVERSE_PENALTIES`, with one SVD."""
    from sklearn.linear_model import Ridge

    repeated = np.tile(targets[:, None], len(_INVERSE_PENALTIES))
    ridge = Ridge(1 / _INVERSE_PENALTIES, solver="svd").fit(features, repeated)
    return map(LinearModel, ridge.coef_[..., None], ridge.intercept_[:, None])


def _fit_path(features: Features, labels: Labels, is_balanced: bool) -> Iterator[LinearModel]:
    """Fit each of `_INVERSE_PENALTIES` in turn, starting from the previous solution."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    if labels.dtype.kind == "f":
        yield from _fit_ridge_path(features, labels)
        return
    classifier = LogisticRegression(
        class_weight="balanced" if is_balanced else None, max_iter=300, warm_start=True
    )
    for inverse_penalty in _INVERSE_PENALTIES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # Equal weights act as C, whose replacement in scikit-learn 1.10 older versions lack.
            classifier.fit(features, labels, sample_weight=np.full(len(labels), inverse_penalty))
        split = [-0.5, 0.5] if len(classifier.intercept_) == 1 else 1
        yield LinearModel(classifier.coef_.T * split, classifier.intercept_ * split)


def _compute_losses(
    model: LinearModel, features: Features, labels: Labels, covariates: np.ndarray | None = None
) -> np.ndarray:
    """Compute each scan's cross-entropy, or its squared error."""
    outputs = model.compute_outputs(features, covariates)
    if labels.dtype.kind == "f":
        return np.square(outputs[:, 0] - labels)
    return -log_softmax(outputs, 1)[np.arange(len(labels)), labels]


def _cross_validate_path(
    features: Features, samples: Samples, is_balanced: bool, seed: int
) -> tuple[Float[np.ndarray, "penalties held_out"], Int[np.ndarray, " held_out"]]:
    """Return the out-of-fold loss of held-out scans at each penalty, and their labels."""
    losses: list[list[np.ndarray]] = []
    labels: list[int] = []
    for held_out in samples.split_into_folds(_INNER_FOLD_COUNT, seed):
        if len(labels) < _MAX_HELD_OUT_COUNT:
            path = _fit_path(features[~held_out], get_labels(samples)[~held_out], is_balanced)
            test = features[held_out], get_labels(samples)[held_out]
            losses.append([_compute_losses(model, *test) for model in path])
            labels.extend(test[1])
    require(labels, "The linear method needs two training participants in a class to tune on.")
    return np.concatenate(losses, axis=1), np.array(labels)


def fit_linear_model(train: DatasetSplit, validation: DatasetSplit | None, seed: int) -> FitResult:
    """Fit logistic or ridge regression to all of `train`, on z-scored voxels and any covariates.

    Args:
        train: The training scans.
        validation: The scans that choose the penalty. With None, inner folds of `train` do.
        seed: Seeds the inner folds.

    Returns:
        The model and the record of its fit.
    """
    start_time, labels = time.perf_counter(), get_labels(train.samples)
    count, covariates = len(labels), train.samples.covariates
    is_balanced = train.samples.config.class_weights != "none" and not train.samples.is_regression
    max_feature_count = min(_MAX_FEATURE_COUNT, _MAX_BYTES // (4 * count))
    block = int(np.ceil((np.prod(train.volumes.shape[1:]) / max_feature_count) ** (1 / 3)))
    features = _extract_features(train.volumes, block)
    mean, scale = fit_standardization(features)
    scale /= np.sqrt(features.shape[1])
    features -= mean
    features *= scale
    if covariates is not None:
        # The voxels together have a variance of about 1, as one covariate has.
        features = np.hstack([features, covariates])
    # The solution lies in the span of the scans, so a small cohort is fitted in n coordinates.
    basis = np.linalg.qr(features.T)[0] if 4 * count < features.shape[1] else None
    features = features if basis is None else features @ basis

    def convert_to_voxels(model: LinearModel) -> LinearModel:
        standardized = model.coefficients if basis is None else basis @ model.coefficients
        coefficients, others = np.split(standardized.astype(np.float32), [len(scale)])
        coefficients = coefficients * scale[:, None]
        intercept = (model.intercept - mean @ coefficients).astype(np.float32)
        return LinearModel(coefficients, intercept, block, None if covariates is None else others)

    path = list(_fit_path(features, labels, is_balanced))
    if validation is None:
        losses, held_out_labels = _cross_validate_path(features, train.samples, is_balanced, seed)
    else:
        held_out_labels = get_labels(validation.samples)
        test = (
            _extract_features(validation.volumes, block),
            held_out_labels,
            validation.samples.covariates,
        )
        losses = np.array([_compute_losses(convert_to_voxels(model), *test) for model in path])
    weights = 1 / np.bincount(labels)[held_out_labels] if is_balanced else None
    mean_losses = np.average(losses, axis=1, weights=weights)
    best = int(mean_losses.argmin())
    train_losses = _compute_losses(path[best], features, labels)
    row = {"round": 0, "epoch": 0, "n_selected": count, "train_loss": train_losses.mean()}
    row |= {"validation_loss": mean_losses[best], "seconds": time.perf_counter() - start_time}
    return FitResult(
        convert_to_voxels(path[best]).to_arrays(),
        {name: np.array([value]) for name, value in row.items()},
        train_losses[None],
        np.ones((1, count), np.float32),
        {"kept_step": 0, "C": _INVERSE_PENALTIES[best], "validation_loss": mean_losses[best]},
        is_balanced,
    )
