"""Tunes, fits and calibrates methods on one training fold."""

import itertools
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from brainpace.evaluation.cross_validation import FitResult
from brainpace.evaluation.metrics import compute_metrics
from brainpace.runtime.threads import limit_solver_threads
from rvfl_plus.config import PipelineConfig
from rvfl_plus.core import cascade
from rvfl_plus.core.calibration import ScoreMap, fit_score_line, fit_score_map
from rvfl_plus.core.cascade import Penalty, RandomWeights
from rvfl_plus.core.self_paced import MethodSpec, RoundWeights
from rvfl_plus.core.solve import require_finite
from rvfl_plus.pipeline import steps
from rvfl_plus.pipeline.fold_features import (
    FoldFeatures,
    Layout,
    Scores,
    TrainingData,
    score_inner_folds,
)
from rvfl_plus.pipeline.model import PipelineModel
from rvfl_plus.pipeline.steps import Features, SampleInfo

# In-sample scores lie in the span of the features, so they need more strength to have an effect.
_CASCADE_STRENGTHS = {
    "held_out": (0, 0.5, 1.5, 5),
    "residuals": (0, 0.5, 1.5, 5),
    "in_sample": (0.1, 1, 10, 100),
}


class _Tuning(NamedTuple):
    random_weights: RandomWeights
    penalty: Penalty
    scores: Scores | None
    """The inner-fold scores of the tuned network, shape (1, n, classes), if tuning gave them."""


class FoldTrainer:
    """Fits methods on one training fold. They share its features, and cascades their tuning.

    Args:
        config: The settings.
        layout: The cohort's layout.
        data: The training rows. Test rows never reach this class.
        seed: Seed of the inner folds and the random layers.
    """

    def __init__(
        self, config: PipelineConfig, layout: Layout, data: TrainingData, seed: int
    ) -> None:
        self._config, self._fold = config, FoldFeatures(config, layout, data, seed)
        self._last_tuning: dict[MethodSpec, _Tuning] = {}

    def _tune_network(self, method: MethodSpec) -> _Tuning:
        """Select the ridge and ε on the first column, and then the cascade strength."""
        config, fold, architecture = self._config, self._fold, method.architecture
        privileged_count = fold.privileged.shape[1] * method.uses_privileged
        random_weights = cascade.sample_random_weights(
            fold.seed, architecture, fold.input_count, privileged_count, fold.layout.output_count
        )

        def select_on_inner_folds(step: Any, candidates: Penalty) -> tuple[int, Scores]:
            scores = score_inner_folds(fold.inner_folds, lambda *rows: step(*rows, candidates))
            index = fold.select_candidate(scores)
            return index, scores[[index]]

        epsilons = config.epsilon if privileged_count else config.epsilon[:1]
        pairs = np.array(list(itertools.product(fold.ridges, epsilons)), np.float32)
        index, scores = 0, None
        if len(pairs) > 1:
            # As a single column, a cascade reuses the compiled code of `rvfl` or `rvfl_plus`.
            column = MethodSpec(architecture.first_column, privileged_count > 0)
            step = partial(
                steps.score_penalties, column, cascade.select_first_column(random_weights)
            )
            index, scores = select_on_inner_folds(step, Penalty(*pairs.T))
        ridge, epsilon = pairs[index]
        if architecture.layer_count * architecture.column_count > 1:
            scores = None
        strengths = np.array(
            config.cascade_strengths or _CASCADE_STRENGTHS[config.cascade_scores], np.float32
        )
        strengths, index = strengths if architecture.has_cascade_strength else strengths[:1] * 0, 0
        if len(strengths) > 1:
            step = partial(steps.score_cascade_strengths, method, random_weights)
            index, scores = select_on_inner_folds(step, Penalty(ridge, epsilon, strengths))
        return _Tuning(random_weights, Penalty(ridge, epsilon, strengths[index]), scores)

    def _get_tuning(self, method: MethodSpec) -> _Tuning:
        unpaced = MethodSpec(method.architecture, method.uses_privileged)
        if unpaced not in self._last_tuning:
            self._last_tuning = {unpaced: self._tune_network(unpaced)}
        return self._last_tuning[unpaced]

    def _fit_rounds(self, method: MethodSpec, features: Features, samples: SampleInfo) -> Any:
        random_weights, penalty, _ = self._get_tuning(method)
        min_ridge = np.float32(min(self._fold.ridges))
        return steps.fit_rounds(method, random_weights, features, samples, penalty, min_ridge)

    def _score_rounds(self, method: MethodSpec) -> Scores:
        """Score each round on the inner folds; under the published rule, the round it stops at."""
        scores = self._get_tuning(method).scores
        if scores is not None and not method.fractions:
            return scores

        def compute_scores(features: Features, samples: SampleInfo) -> np.ndarray:
            rounds, stop_index = self._fit_rounds(method, features, samples)
            fitted = np.asarray(rounds.solutions.fitted)
            return fitted[[int(stop_index)]] if method.stopping == "published" else fitted

        return score_inner_folds(self._fold.inner_folds, compute_scores)

    def _calibrate_scores(self, scores: np.ndarray) -> ScoreMap:
        require_finite(scores)
        targets, weights = map(np.asarray, self._fold.full_fold.samples[:2])
        if self._fold.targets is not None:
            return fit_score_line(scores[weights > 0, 0], targets[weights > 0, 0])
        if self._config.calibration == "affine":
            return fit_score_map(scores, targets, weights)
        scale = float(steps.fit_inverse_temperature(scores, targets, weights))
        return ScoreMap.from_inverse_temperature(scale, targets.shape[1])

    def _describe_views(self) -> dict[str, Any]:
        """Return the columns of choices.csv for the views' weights and inner-fold scores."""
        fold, config = self._fold, self._config
        view_weights, covariate_weight, single_view_scores = fold.selection
        if single_view_scores is None:
            return {}
        names = fold.layout.view_names if config.combine_views == "weighted" else ("data",)
        names += ("covariates",) * bool(config.covariates)
        choices: dict[str, Any] = (
            {"covariate_weight": covariate_weight} if config.covariates else {}
        )
        for index, name in enumerate(names):
            rows = np.flatnonzero(np.asarray(fold.inputs.presence)[:, index])
            labels, scores = fold.labels[rows], single_view_scores[index, rows].astype(float)
            choices[f"view_weight:{name}"] = view_weights[index]
            if fold.targets is None:
                choices[f"view_auc:{name}"] = compute_metrics(labels, softmax(scores, 1), 1)["auc"]
            else:
                choices[f"view_r:{name}"] = compute_metrics(labels, scores, None)["pearson_r"]
        return choices

    def _score_calibrated(self, outputs: np.ndarray) -> dict[str, Any]:
        """Return the column of choices.csv for the calibrated inner-fold `outputs`."""
        fold = self._fold
        targets, weights = map(np.asarray, fold.full_fold.samples[:2])
        if fold.targets is not None:
            errors = np.abs(outputs - targets)[:, 0] * fold.targets.scale
            return {"inner_mae": np.average(errors, weights=weights)}
        is_correct = outputs.argmax(1) == targets.argmax(1)
        return {"inner_accuracy": np.average(is_correct, weights=weights)}

    def fit(self, method: MethodSpec, calibrate: bool = True) -> FitResult:
        """Tune, fit and calibrate one method.

        Args:
            method: The method.
            calibrate: If false, omit a calibration that cannot change the predicted classes.

        Returns:
            The fit. Its model is `PipelineModel.to_arrays`.
        """
        with limit_solver_threads(self._fold.row_count):
            return self._fit(method, calibrate or self._config.calibration == "affine")

    def _fit(self, method: MethodSpec, calibrate: bool) -> FitResult:
        start, fold = time.perf_counter(), self._fold
        # Tuning comes first, so that `full.x` is not in memory while inner folds are preprocessed.
        (random_weights, penalty, _), full = self._get_tuning(method), fold.full_fold
        targets, weights = map(np.asarray, full.samples[:2])
        rounds, stop_index = self._fit_rounds(method, full.features, full.samples)
        round_count, sample_count = len(rounds.losses), len(fold.labels)
        selects_round = round_count > 1 and method.stopping != "published"
        round_weights: Any = RoundWeights(*[np.eye(round_count, dtype=np.float32)[stop_index]] * 2)
        score_map = ScoreMap.from_inverse_temperature(1.0, fold.layout.output_count)
        validation_losses, inner_score = np.full(round_count, np.nan), {"inner_accuracy": np.nan}
        if calibrate or selects_round:
            round_scores = self._score_rounds(method)
            scored_rounds = np.arange(round_count) if selects_round else [int(stop_index)]
            squared_errors = np.square(round_scores - targets).sum(-1)
            validation_losses[scored_rounds] = np.average(squared_errors, 1, weights)
            if selects_round:
                arguments = targets, weights, self._config.standard_errors, fold.group_indices
                round_weights = jax.device_get(
                    steps.select_rounds(method.stopping, round_scores, rounds.losses, *arguments)
                )
            coefficients = round_weights.coefficients[scored_rounds]
            scores = np.tensordot(coefficients[coefficients > 0], round_scores[coefficients > 0], 1)
            score_map = self._calibrate_scores(scores)
            inner_score = self._score_calibrated(score_map.transform(scores))

        kernel = full.samples.covariate_kernel
        network, interactions = steps.build_network(
            method.architecture,
            fold.is_dual,
            random_weights,
            rounds.solutions,
            round_weights.coefficients,
            full.x,
            kernel,
            fold.inputs.covariates,
        )
        require_finite(network.direct, network.hidden, network.intercept, score_map.matrix)
        view_weights = fold.selection.view_weights
        model = PipelineModel(
            full.whitenings,
            full.preprocessors,
            view_weights,
            kernel,
            interactions,
            network,
            score_map,
        )
        if fold.targets is not None:
            score_map, site_offsets = (
                fold.targets.restore_unit(score_map),
                fold.targets.site_offsets,
            )
            model = model._replace(score_map=score_map, site_offsets=site_offsets)

        # The published rule fits one round after the one that it keeps, and skips the rest.
        end = int(stop_index) + 2 if method.stopping == "published" else None
        masks, losses = (np.asarray(array)[:end, :sample_count] for array in rounds[1:])
        kept_index = int(round_weights.proportions.argmax())
        require_finite(losses[kept_index])
        history = {
            "round": np.arange(len(masks)),
            "epoch": np.zeros(len(masks), int),
            "n_selected": masks.sum(1).astype(int),
            "train_loss": (losses * masks).sum(1) / masks.sum(1),
            "validation_loss": validation_losses[:end],
            "seconds": np.full(len(masks), (time.perf_counter() - start) / len(masks)),
        }
        choices: dict[str, Any] = {
            "kept_step": kept_index,
            "share": round_weights.proportions[:end] @ masks.mean(1),
            "ridge": penalty.ridge,
            "epsilon": penalty.epsilon,
            **inner_score,
        }
        if method.architecture.has_cascade_strength:
            inverse_epsilon = float(np.asarray(rounds.solutions.inverse_epsilon)[kept_index])
            choices["cascade_strength"] = penalty.cascade_strength
            choices["cascade_epsilon"] = 1 / inverse_epsilon if inverse_epsilon else np.inf
        choices = {name: float(value) for name, value in (choices | self._describe_views()).items()}
        return FitResult(
            model.to_arrays(), history, losses, masks, choices, is_balanced=self._config.balance
        )
