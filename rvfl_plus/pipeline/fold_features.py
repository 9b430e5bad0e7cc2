"""The features of one training fold and of its inner folds, which all methods share.

Leave-one-out scores leak once any earlier step was fitted on the same rows. So every choice is
made on inner folds of participants, each of which refits the preprocessing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.special import fdtri

from brainpace.data.labels import Labels, compute_strata, is_continuous
from brainpace.evaluation.splits import assign_stratified_folds
from brainpace.runtime.allocator import release_freed_memory
from rvfl_plus import connectivity
from rvfl_plus.config import PipelineConfig
from rvfl_plus.core import cascade
from rvfl_plus.core.cascade import Penalty
from rvfl_plus.core.padding import pad_rows, round_up_row_count
from rvfl_plus.pipeline import steps
from rvfl_plus.pipeline.covariates import BASIS_SIZE
from rvfl_plus.pipeline.methods import find_method
from rvfl_plus.pipeline.steps import Features, SampleInfo, ViewSpec
from rvfl_plus.pipeline.targets import standardize_targets
from rvfl_plus.pipeline.views import (
    ModelInputs,
    Scans,
    ViewPreprocessor,
    Whitenings,
    build_model_inputs,
    count_view_features,
    find_present_rows,
)

_RIDGES = (1.0, 0.3, 3.0, 10.0)
# A table's rows span few dimensions, so its hidden units need a smaller ridge to have an effect.
# So does a regression, whose target can have far less noise than a diagnosis.
_WIDE_RIDGES = (*_RIDGES, 0.1, 0.01)
# Candidate weights of a view, relative to the view that scores best alone.
_VIEW_WEIGHTS = (0.0, 0.03, 0.1, 0.3, 1.0)
# From this size of a view on (32 MB), the freed copies of earlier folds dominate the peak memory.
_MIN_RELEASED_VALUE_COUNT = 2**23

Scores = Float[np.ndarray, "candidates n classes"]


class Layout(NamedTuple):
    """The properties of a cohort that are equal in all of its folds."""

    output_count: int
    site_count: int
    """The number of sites whose means are removed; 0 for none."""
    view_names: tuple[str, ...]
    is_table: tuple[bool, ...]
    """For each view, whether it is a feature table and not a connectome."""


class TrainingData(NamedTuple):
    """The training rows of one fold."""

    scans: Scans
    privileged: Float[np.ndarray, "n p"]
    labels: Labels
    group_indices: Int[np.ndarray, " n"]
    """Rows of one group are never on both sides of an inner fold."""


class ViewSelection(NamedTuple):
    """The weights that inner folds selected."""

    view_weights: Float[np.ndarray, " views"]
    covariate_weight: float
    single_view_scores: Scores | None
    """The inner-fold scores of each view alone; None if there is one view."""


class InnerFold(NamedTuple):
    """All training rows, preprocessed without those in `held_out_mask`."""

    held_out_mask: np.ndarray
    features: Features
    samples: SampleInfo


class FullFold(NamedTuple):
    """All training rows, preprocessed together."""

    whitenings: Whitenings
    preprocessors: tuple[ViewPreprocessor, ...]
    x: Any
    features: Features
    samples: SampleInfo


class _PreparedViews(NamedTuple):
    """The rows, preprocessed by those in one mask, before the views are weighted."""

    held_out_mask: np.ndarray
    views: tuple[Features, ...]
    samples: SampleInfo


def score_inner_folds(
    folds: Sequence[InnerFold], compute_scores: Callable[[Features, SampleInfo], Any]
) -> Scores:
    """Return each row's scores from the inner fold that held it out.

    Args:
        folds: The inner folds.
        compute_scores: Returns the scores of all rows, shape (candidates, n, classes).

    Returns:
        The held-out scores, shape (candidates, n, classes); 0 in the padding.
    """
    scores = [
        np.where(fold.held_out_mask[:, None], compute_scores(fold.features, fold.samples), 0)
        for fold in folds
    ]
    return np.sum(scores, 0)


class FoldFeatures:
    """Preprocesses the training rows on demand, and selects the weights of the views.

    Args:
        config: The settings.
        layout: The cohort's layout.
        data: The training rows. Test rows never reach this class.
        seed: Seed of the inner folds and the random layers.
    """

    def __init__(
        self, config: PipelineConfig, layout: Layout, data: TrainingData, seed: int
    ) -> None:
        self.config, self.layout, self.seed, self.labels = config, layout, seed, data.labels
        self.row_count = row_count = round_up_row_count(len(data.labels))
        self.targets = None
        if is_regression := is_continuous(data.labels):
            shrinks = config.shrink_site_means and not all(layout.is_table)
            sites = data.scans.site_indices
            self.targets = standardize_targets(data.labels, sites, layout.site_count, shrinks)
            self.labels = self.targets.values
        has_wide_grid = is_regression or all(layout.is_table)
        self.ridges = config.ridge or (_WIDE_RIDGES if has_wide_grid else _RIDGES)
        self.privileged = pad_rows(data.privileged, row_count)
        # Quantile bins of a target stand for classes in the feature selection and in the quotas.
        strata = compute_strata(self.labels)
        identity = np.eye(max(layout.output_count, strata.max() + 1), dtype=np.float32)
        self._one_hot_labels = pad_rows(identity[strata], row_count)
        group_indices = np.unique(data.group_indices, return_inverse=True)[1]
        self.group_indices = pad_rows(group_indices, row_count)
        fold_indices = assign_stratified_folds(
            data.labels,
            data.group_indices,
            data.scans.site_indices,
            config.inner_folds,
            np.random.default_rng([seed, 1]),
        )
        self._held_out_masks = [
            pad_rows(fold_indices == index, row_count) for index in np.unique(fold_indices)
        ]
        self._no_whitenings = (None,) * len(data.scans.views)
        self.inputs = build_model_inputs(config, data.scans, self._no_whitenings, row_count)
        # Only the tangent projection needs the host copy again.
        self._scans = data.scans if config.connectivity == "tangent" else None

        is_table = layout.is_table
        is_table = (any(is_table),) if config.combine_views == "concatenated" else is_table
        widths = [count_view_features(config, view) for view in self.inputs.views]
        self.input_count = sum(widths)
        link_count = self.input_count * (1 + BASIS_SIZE * len(config.covariates))
        architecture = find_method("cmc", config).architecture
        self.is_dual = cascade.prefers_dual(architecture, row_count, link_count)
        settings = [(config, flag) for flag in is_table]
        if config.covariates:
            settings.append((replace(config, unit_table_rows=False), True))
        self._view_specs = [
            ViewSpec(view_config, layout.site_count, flag, sum(widths[:index]), self.is_dual)
            for index, (view_config, flag) in enumerate(settings)
        ]

    def _fit_tangent_space(self, mask: np.ndarray) -> tuple[Whitenings, ModelInputs]:
        if self._scans is None:
            return self._no_whitenings, self.inputs
        mask, whitenings = mask[: len(self.labels)], []
        for view, is_table in zip(self._scans.views, self.layout.is_table, strict=True):
            present = mask & find_present_rows(view)
            correlations = np.asarray(view.features)[present if present.any() else mask]
            shrinkage = self.config.shrinkage
            whitenings.append(
                None if is_table else connectivity.fit_tangent_whitening(correlations, shrinkage)
            )
        inputs = build_model_inputs(self.config, self._scans, tuple(whitenings), self.row_count)
        return tuple(whitenings), inputs

    def _prepare_samples(self, mask: np.ndarray) -> SampleInfo:
        one_hot_labels = self._one_hot_labels * mask[:, None]
        balance, targets = self.config.balance, None
        if self.targets is not None:
            balance, targets = False, pad_rows(self.labels[:, None].astype(np.float32), len(mask))
        return steps.prepare_samples(
            balance, one_hot_labels, self.privileged, self.inputs.covariates, targets
        )

    def _prepare_view(self, inputs: ModelInputs, index: int, mask: np.ndarray) -> tuple:
        """Fit one view to the rows in `mask` that have it; return `steps.prepare_view`."""
        one_hot_labels = (
            self._one_hot_labels * (mask * np.asarray(inputs.presence)[:, index])[:, None]
        )
        class_count, sample_count = one_hot_labels.any(0).sum(), one_hot_labels.sum(dtype=float)
        quantile = 1 - self.config.p_threshold
        critical_value = np.float32(fdtri(class_count - 1, sample_count - class_count, quantile))
        if np.size(inputs.views[index].features) >= _MIN_RELEASED_VALUE_COUNT:
            release_freed_memory()
        prepared = steps.prepare_view(
            self._view_specs[index],
            inputs.views[index],
            inputs.nuisance,
            one_hot_labels,
            critical_value,
            cascade.sample_input_signs(self.seed, self.input_count),
        )
        # Asynchronous calls would each allocate their rows, shape (n, d), before the first ends.
        return jax.block_until_ready(prepared)

    def _prepare_inner_views(self, held_out_mask: np.ndarray) -> _PreparedViews:
        mask = self._one_hot_labels.any(1) & ~held_out_mask
        _, inputs = self._fit_tangent_space(mask)
        views = [self._prepare_view(inputs, index, mask)[-1] for index in range(len(inputs.views))]
        return _PreparedViews(held_out_mask, tuple(views), self._prepare_samples(mask))

    def _combine_views(
        self, prepared: _PreparedViews, view_weights: np.ndarray, covariate_weight: float
    ) -> InnerFold:
        held_out_mask, views, samples = prepared
        if len(views) == 1:
            return InnerFold(held_out_mask, views[0], samples)
        kernel: Any = samples.covariate_kernel
        kernel = None if kernel is None else kernel._replace(weight=np.float32(covariate_weight))
        features = steps.combine_views(
            views, view_weights, self.inputs.presence, kernel, self.inputs.covariates
        )
        return InnerFold(held_out_mask, features, samples._replace(covariate_kernel=kernel))

    @cached_property
    def _samples(self) -> SampleInfo:
        return self._prepare_samples(self._one_hot_labels.any(1))

    def select_candidate(self, scores: Scores, standard_errors: float | None = None) -> int:
        """Apply the selection rule to inner-fold scores, shape (candidates, n, classes)."""
        threshold = self.config.standard_errors if standard_errors is None else standard_errors
        targets, weights = self._samples[:2]
        return int(steps.select_candidate(scores, targets, weights, threshold, self.group_indices))

    def _select_view_weights(self, folds: Sequence[_PreparedViews]) -> ViewSelection:
        """Add the views greedily, best first, by the scores of a linear model."""
        method = find_method("linear", self.config)
        random_weights = cascade.sample_random_weights(
            self.seed, method.architecture, self.input_count, 0, self.layout.output_count
        )
        penalty = Penalty(np.array(self.ridges[:1], np.float32), np.ones(1, np.float32))

        def score_weights(view_weights: np.ndarray, covariate_weight: float = 0.0) -> np.ndarray:
            return score_inner_folds(
                [self._combine_views(fold, view_weights, covariate_weight) for fold in folds],
                lambda *fold: steps.score_penalties(method, random_weights, *fold, penalty),
            )[0]

        identity = np.eye(len(self._view_specs), dtype=np.float32)
        single_view_scores = np.stack([score_weights(weights) for weights in identity])
        cosines = steps.compute_cosines(single_view_scores, *self._samples[:2])
        best_index, *other_indices = np.argsort(-np.asarray(cosines), kind="stable")
        view_weights, scores = identity[best_index], single_view_scores[best_index]
        for index in other_indices:
            candidates = [view_weights + weight * identity[index] for weight in _VIEW_WEIGHTS]
            candidate_scores = np.stack([scores, *map(score_weights, candidates[1:])])
            # A margin would reject useful views. Only the covariates' main effects need one.
            is_covariates = self.config.covariates and index == len(identity) - 1
            selected = self.select_candidate(candidate_scores, None if is_covariates else 0.0)
            view_weights, scores = candidates[selected], candidate_scores[selected]
        view_weights, covariate_weight = view_weights / view_weights.sum(), 0.0
        if self.config.covariates:
            weights = self.config.covariate_weights
            scores = np.stack([score_weights(view_weights, weight) for weight in weights])
            covariate_weight = weights[self.select_candidate(scores)]
        return ViewSelection(view_weights, covariate_weight, single_view_scores)

    @cached_property
    def _inner_folds_and_selection(self) -> tuple[list[InnerFold], ViewSelection]:
        """Computed together, so that the Gram matrices of single views are not retained."""
        folds = [self._prepare_inner_views(mask) for mask in self._held_out_masks]
        selection = self._select_view_weights(folds) if self._has_views else self.selection
        return [self._combine_views(fold, *selection[:2]) for fold in folds], selection

    @property
    def _has_views(self) -> bool:
        return len(self._view_specs) > 1

    @property
    def selection(self) -> ViewSelection:
        """The weights of the views and of the covariates."""
        if self._has_views:
            return self._inner_folds_and_selection[1]
        return ViewSelection(np.ones(1, np.float32), 0.0, None)

    @property
    def inner_folds(self) -> list[InnerFold]:
        """The inner folds, with the selected weights."""
        return self._inner_folds_and_selection[0]

    @cached_property
    def full_fold(self) -> FullFold:
        """The features of the final fit, with the selected weights."""
        mask, selection = self._one_hot_labels.any(1), self.selection
        whitenings, inputs = self._fit_tangent_space(mask)
        prepared = [self._prepare_view(inputs, index, mask) for index in range(len(inputs.views))]
        preprocessors, view_rows, views = zip(*prepared, strict=True)
        fold = self._combine_views(_PreparedViews(~mask, views, self._samples), *selection[:2])
        x = view_rows[0]
        if self._has_views:
            x = steps.concatenate_views(view_rows, selection.view_weights, inputs.presence)
        return FullFold(whitenings, preprocessors, x, fold.features, fold.samples)
