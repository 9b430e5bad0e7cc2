"""The compiled steps of one training fold.

An inner fold is a mask over the same padded rows, so all inner folds share one compiled program.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from brainpace.runtime.jit import jit_top_level
from rvfl_plus.config import PipelineConfig
from rvfl_plus.core import calibration, cascade, model_selection, self_paced
from rvfl_plus.core.cascade import Architecture, CascadeSolution, Network, Penalty, RandomWeights
from rvfl_plus.core.feature_selection import OneHotLabels
from rvfl_plus.core.random_features import sketch_features
from rvfl_plus.core.self_paced import MethodSpec, Rounds
from rvfl_plus.core.solve import Gram, SampleWeights, Targets, dot
from rvfl_plus.pipeline import views
from rvfl_plus.pipeline.covariates import (
    CovariateKernel,
    Covariates,
    compute_covariate_features,
    fit_covariate_kernel,
)
from rvfl_plus.pipeline.preprocessing import Nuisance, standardize_privileged
from rvfl_plus.pipeline.views import View, ViewPreprocessor

CandidateScores = Float[Array, "candidates n classes"]

select_candidate = jit_top_level()(model_selection.select_candidate)
select_rounds = jit_top_level(static_argnums=0)(self_paced.select_rounds)
concatenate_views = jit_top_level()(views.concatenate_weighted_views)
fit_inverse_temperature = jit_top_level()(calibration.fit_inverse_temperature)


class ViewSpec(NamedTuple):
    """The static description of one view's preprocessing."""

    config: PipelineConfig
    site_count: int
    is_table: bool
    offset: int
    """Index of the view's first column among the columns of all views."""
    is_dual: bool


class Features(NamedTuple):
    """Preprocessed rows in the form that the solver takes: either `direct` or `gram` is set."""

    sketch: Float[Array, "n inputs"]
    direct: Float[Array, "n d"] | None
    gram: Gram | None


class SampleInfo(NamedTuple):
    """What a fit uses besides the features."""

    targets: Targets
    weights: SampleWeights
    """0 for a held-out or a padding row."""
    privileged: Float[Array, "n p"]
    covariate_kernel: CovariateKernel | None
    strata: Float[Array, "n strata"]
    """The one-hot classes, or quantile bins of the target, that have a self-paced quota each."""


@jit_top_level(static_argnums=0)
def prepare_view(
    spec: ViewSpec,
    view: View,
    nuisance: Nuisance,
    one_hot_labels: OneHotLabels,
    critical_value: Float[Array, ""],
    signs: Int[Array, " inputs"],
) -> tuple[ViewPreprocessor, Float[Array, "n d"], Features]:
    """Apply `fit_view`, and also return the result's sketch and Gram matrix."""
    preprocessor, x = views.fit_view(
        spec.config, spec.site_count, spec.is_table, view, nuisance, one_hot_labels, critical_value
    )
    links = (None, dot(x, x.T)) if spec.is_dual else (x, None)
    return preprocessor, x, Features(sketch_features(x, signs, spec.offset), *links)


@jit_top_level(static_argnums=0)
def prepare_samples(
    balance: bool,
    one_hot_labels: OneHotLabels,
    privileged: Float[Array, "n p"],
    covariates: Covariates,
    targets: Float[Array, "n 1"] | None,
) -> SampleInfo:
    """Fit everything but the views to the rows whose one-hot label is nonzero.

    For a regression, `targets` are given, and `one_hot_labels` are their quantile bins.
    """
    mask, class_sizes = one_hot_labels.sum(1), one_hot_labels.sum(0)
    class_weights = mask.sum() / (class_sizes > 0).sum() / jnp.maximum(class_sizes, 1)
    return SampleInfo(
        one_hot_labels - 1 / one_hot_labels.shape[1]
        if targets is None
        else targets * mask[:, None],
        dot(one_hot_labels, class_weights) if balance else mask,
        standardize_privileged(privileged, mask),
        fit_covariate_kernel(covariates, mask) if covariates.shape[1] else None,
        one_hot_labels,
    )


@jit_top_level()
def combine_views(
    view_features: tuple[Features, ...],
    view_weights: Float[Array, " views"],
    presence: Float[Array, "n views"],
    kernel: CovariateKernel | None,
    covariates: Covariates,
) -> Features:
    """Sum the weighted Gram matrices of the views, and multiply by the covariates' kernel."""
    scales = views.compute_view_scales(view_weights, presence)
    terms = compute_covariate_features(kernel, covariates)
    pairs: list[tuple[Array, Any]] = list(zip(scales, view_features, strict=True))
    sketch = jnp.asarray(sum(scale * features.sketch for scale, features in pairs))
    if view_features[0].direct is None:
        gram = sum(scale * features.gram * scale.T for scale, features in pairs)
        return Features(sketch, None, gram * dot(terms, terms.T))
    x = jnp.hstack([scale * features.direct for scale, features in pairs])
    return Features(sketch, (terms[:, :, None] * x[:, None]).reshape(len(x), -1), None)


def _build_design(
    method: MethodSpec, random_weights: RandomWeights, features: Features, samples: SampleInfo
) -> cascade.DesignMatrices:
    privileged = samples.privileged if method.uses_privileged else samples.privileged[:, :0]
    return cascade.build_design_matrices(
        method.architecture, random_weights, features.sketch, privileged, *features[1:]
    )


@jit_top_level(static_argnums=0)
def score_penalties(
    method: MethodSpec,
    random_weights: RandomWeights,
    features: Features,
    samples: SampleInfo,
    candidates: Penalty,
) -> CandidateScores:
    """Score every row under each pair of a ridge and an ε, with the first column alone."""
    design = _build_design(method, random_weights, features, samples)
    fit_column = cascade.build_first_column_solver(
        method.architecture, design, samples.targets, samples.weights
    )
    return lax.map(lambda pair: fit_column(Penalty(*pair)).fitted, candidates[:2])


@jit_top_level(static_argnums=0)
def score_cascade_strengths(
    method: MethodSpec,
    random_weights: RandomWeights,
    features: Features,
    samples: SampleInfo,
    candidates: Penalty,
) -> CandidateScores:
    """Score every row under one ridge and ε and each cascade strength, with the whole cascade."""
    design = _build_design(method, random_weights, features, samples)
    fit_cascade = cascade.build_cascade_solver(
        method.architecture, random_weights, design, samples.targets, samples.weights, candidates
    )
    return lax.map(lambda strength: fit_cascade(strength).fitted, candidates.cascade_strength)


@jit_top_level(static_argnums=0)
def fit_rounds(
    method: MethodSpec,
    random_weights: RandomWeights,
    features: Features,
    samples: SampleInfo,
    penalty: Penalty,
    min_ridge: Float[Array, ""],
) -> tuple[Rounds, Int[Array, ""]]:
    """Apply `self_paced.fit_rounds`, and also return the index of the published stop."""
    design = _build_design(method, random_weights, features, samples)
    problem = random_weights, design, samples.targets, samples.weights
    rounds = self_paced.fit_rounds(method, *problem, penalty, min_ridge, samples.strata)
    return rounds, self_paced.find_published_stop(rounds.losses, samples.weights)


@jit_top_level()
def compute_cosines(
    scores: CandidateScores, targets: Targets, weights: SampleWeights
) -> Float[Array, " candidates"]:
    """Apply `compute_cosine` to each candidate."""
    return jax.vmap(model_selection.compute_cosine, (0, None, None))(scores, targets, weights)[0]


@jit_top_level(static_argnums=(0, 1))
def build_network(
    architecture: Architecture,
    is_dual: bool,
    random_weights: RandomWeights,
    solutions: CascadeSolution,
    round_coefficients: Float[Array, " rounds"],
    x: Float[Array, "n d"],
    kernel: CovariateKernel | None,
    covariates: Covariates,
) -> tuple[Network, Array | None]:
    """Combine the rounds' solutions into a network and its interactions with the covariates."""
    solution = self_paced.combine_rounds(round_coefficients, solutions)
    terms = compute_covariate_features(kernel, covariates)
    term_count, (basis_size, class_count) = terms.shape[1], solution.direct.shape
    coefficients = jax.vmap(
        lambda direct: cascade.compute_direct_coefficients(
            architecture, solution._replace(direct=direct), x, is_dual
        )
    )(
        terms.T[..., None] * solution.direct
        if is_dual
        else solution.direct.reshape(term_count, basis_size // term_count, class_count)
    )
    direct = terms[0, 0] * coefficients[0]
    network = cascade.build_network(architecture, random_weights, solution, direct)
    return network, None if kernel is None else coefficients[1:]
