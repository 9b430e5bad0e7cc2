"""A search over a study's settings, on inner folds of each training fold."""

import copy
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from brainpace.data.cohort import Cohort
from brainpace.errors import InputError, NumericalError, format_items, require
from brainpace.evaluation.cross_validation import FitResult, Study, TrainingCallback, TrainingSplit
from brainpace.evaluation.design import Tuning
from brainpace.evaluation.jobs import SearchRecord
from brainpace.evaluation.metrics import orient_scores
from brainpace.evaluation.probabilities import Probabilities
from brainpace.evaluation.splits import Indices, assign_stratified_folds
from brainpace.io.files import Arrays
from brainpace.settings import Settings, parse_field_type

MAX_CANDIDATES = 1000
_MAX_GRID_SIZE = 2**62
# Storage keys: of a tuned model, and of an unfinished search.
_SETTINGS_KEY, _INDEX_KEY = "tuned_settings", "tuned_index"
_PROBABILITIES_KEY, _FINISHED_KEY = "search-probabilities", "search-finished"
_BOOLEANS = {"true": True, "false": False}
Candidate = dict[str, object]


def _parse_axis(text: str, config: Settings) -> tuple[str, list[object]]:
    """Parse "name=value,value" into the field's name and its validated values."""
    name, _, values = (part.strip() for part in text.partition("="))
    settings = {setting.name: setting for setting in fields(config)}
    require(
        name in settings and values,
        f"`tune` must be NAME=VALUE,VALUE with a name among {format_items(list(settings), 60)}; "
        f"got {text!r}.",
    )
    kind = parse_field_type(settings[name])

    def parse_item(item: str) -> object:
        return _BOOLEANS[item.lower()] if kind.item_type is bool else kind.item_type(item)

    def parse_value(value: str) -> object:
        if kind.is_tuple:
            return tuple(parse_item(item) for item in value.split("+") if item)
        return parse_item(value)

    try:
        return name, list(dict.fromkeys(parse_value(value.strip()) for value in values.split(",")))
    except (KeyError, ValueError) as error:
        raise InputError(
            f"`tune` needs values of type {kind.item_type.__name__} for {name}; got {values!r}."
        ) from error


def list_candidates(tuning: Tuning, config: Settings, seed: int) -> list[Candidate]:
    """Expand the search space.

    Args:
        tuning: The grid, and how many of its points to try.
        config: The settings that the grid overrides.
        seed: Seeds the choice of points. All methods and folds get the same ones.

    Returns:
        The overrides of each candidate, in grid order; none if nothing is tuned.
    """
    axes = dict(_parse_axis(text, config) for text in tuning.tune)
    require(len(axes) == len(tuning.tune), f"`tune` names a setting twice: {tuning.tune}.")
    if not axes:
        return []
    shape = [len(values) for values in axes.values()]
    size = int(np.prod(shape, dtype=object))
    count = min(tuning.trials or size, size)
    require(
        count <= MAX_CANDIDATES and size <= _MAX_GRID_SIZE,
        f"`tune` has {size:,} points, over the limit of {MAX_CANDIDATES:,}. Set `trials`.",
    )
    points = np.unravel_index(
        np.sort(np.random.default_rng(seed).choice(size, count, False)), shape
    )
    return [
        {name: values[i] for (name, values), i in zip(axes.items(), point, strict=True)}
        for point in zip(*points, strict=True)
    ]


def apply_tuned_settings[S: Settings](config: S, model: Arrays) -> S:
    """Return `config` with the settings that the search chose for `model`, if it was tuned."""
    if _SETTINGS_KEY not in model:
        return config
    return replace(config, **json.loads(model[_SETTINGS_KEY].tobytes()))


class _Progress(NamedTuple):
    """Validation probabilities of the fits so far, and how many of the fits have finished."""

    probabilities: Float[np.ndarray, "candidates n classes"]
    finished_count: int

    def to_arrays(self) -> Arrays:
        return {
            _PROBABILITIES_KEY: self.probabilities,
            _FINISHED_KEY: np.array(self.finished_count),
        }


@dataclass
class _SearchCallback(TrainingCallback):
    """Stores the search's progress with the state of the current fit, so that both resume."""

    outer: TrainingCallback
    progress: _Progress
    state: Arrays
    is_refit: bool

    def load(self) -> Arrays | None:
        return self.state or None

    def is_save_due(self) -> bool:
        return self.outer.is_save_due()

    def save(self, state: Arrays) -> None:
        self.outer.save(state | self.progress.to_arrays())

    def log(self, step: int, scalars: dict[str, float]) -> None:
        if self.is_refit:
            self.outer.log(step, scalars)


@dataclass(frozen=True, eq=False)
class TunedStudy:
    """A study that selects among candidates by AUC or MAE on inner folds, and refits the best.

    Attributes:
        studies: The study under each candidate's settings.
        candidates: The overrides of each of `studies`.
        cohort: The cohort, for its groups and sites.
        fold_count: The number of inner folds.
    """

    studies: Sequence[Study]
    candidates: Sequence[Mapping[str, object]]
    cohort: Cohort
    fold_count: int

    @property
    def methods(self) -> Sequence[str]:
        """The names of the methods."""
        return self.studies[0].methods

    @property
    def validation_parts(self) -> int:
        """0, because each candidate holds out its own validation part if it needs one."""
        return 0

    def _assign_folds(self, training: TrainingSplit, count: int, stream: int) -> np.ndarray:
        cohort, indices = self.cohort, training.indices
        rng = np.random.default_rng([training.seed, stream])
        groups, sites = cohort.group_indices[indices], cohort.site_indices[indices]
        return assign_stratified_folds(training.labels, groups, sites, count, rng)

    def _select(self, study: Study, training: TrainingSplit, mask: np.ndarray) -> TrainingSplit:
        """Restrict `training` to `mask`, and hold out the validation part that `study` needs."""
        indices, labels = training.indices[mask], training.labels[mask]
        is_validation = np.zeros(len(indices), bool)
        if study.validation_parts:
            selected = training._replace(indices=indices, labels=labels)
            is_validation = self._assign_folds(selected, study.validation_parts, 3) == 0
        parts = (values[m] for m in (~is_validation, is_validation) for values in (indices, labels))
        return TrainingSplit(*parts, seed=training.seed)  # type: ignore[misc]

    def check(self, method: str, training: TrainingSplit, /) -> None:
        """Raise `InputError` if a candidate cannot be applied to an inner fold."""
        folds = self._assign_folds(training, self.fold_count, 2)
        for fold in range(self.fold_count):
            require(
                len(np.unique(training.labels[folds == fold])) >= self.cohort.output_count,
                f"A {'training fold' if self.cohort.is_regression else 'class'} is too small for "
                f"`tune_folds` of {self.fold_count}. Lower it.",
            )
            for study in self.studies:
                study.check(method, self._select(study, training, folds != fold))

    def fit(self, method: str, training: TrainingSplit, callback: TrainingCallback, /) -> FitResult:
        """Score every candidate on inner folds of `training`, and train the best on all of it."""
        folds, state = self._assign_folds(training, self.fold_count, 2), dict(callback.load() or {})
        shape = len(self.studies), len(folds), self.cohort.output_count
        probabilities = np.array(state.pop(_PROBABILITIES_KEY, np.full(shape, np.nan)))
        progress = _Progress(probabilities, int(state.pop(_FINISHED_KEY, 0)))
        fits = itertools.product(range(len(self.studies)), range(self.fold_count))
        for index, fold in itertools.islice(fits, progress.finished_count, None):
            # A study may cache its last fold. Discarding the copy keeps memory constant.
            study = copy.copy(self.studies[index])
            inner_callback = _SearchCallback(callback, progress, state, is_refit=False)
            try:
                fit = study.fit(
                    method, self._select(study, training, folds != fold), inner_callback
                )
                held_out = training.indices[folds == fold]
                probabilities[index, folds == fold] = study.predict(method, fit.model, held_out)
            except NumericalError:
                pass  # A candidate that diverges keeps NaN, and is never chosen.
            progress, state = _Progress(probabilities, progress.finished_count + 1), {}
            callback.save(progress.to_arrays())
        descriptions = np.array([json.dumps(candidate) for candidate in self.candidates])
        record = SearchRecord(descriptions, folds, probabilities)
        metric = "mae" if self.cohort.is_regression else "auc"
        scores = record.compute_metrics(training.labels, self.cohort.positive)[metric]
        if np.isnan(scores).all():
            raise NumericalError("every candidate of `tune` failed on an inner fold.")
        best = int(np.nanargmax(orient_scores(scores, metric)))
        study = copy.copy(self.studies[best])
        refit = self._select(study, training, np.ones(len(folds), bool))
        fit = study.fit(method, refit, _SearchCallback(callback, progress, state, is_refit=True))
        description = np.frombuffer(descriptions[best].encode(), np.uint8)
        return _expand_to(training, refit, fit)._replace(
            model=fit.model | {_SETTINGS_KEY: description, _INDEX_KEY: np.array(best)},
            choices=fit.choices | {"candidate": best, f"tuning_{metric}": float(scores[best])},
            search=record,
        )

    def predict(self, method: str, model: Arrays, indices: Indices, /) -> Probabilities:
        """Predict with the study of the candidate that was chosen for `model`."""
        return self.studies[int(model[_INDEX_KEY])].predict(method, model, indices)


def _expand_to(training: TrainingSplit, refit: TrainingSplit, fit: FitResult) -> FitResult:
    """Give the per-scan records of `fit` an entry for the scans that it held out for validation."""
    is_trained = np.isin(training.indices, refit.indices)

    def expand(values: np.ndarray, fill_value: float) -> np.ndarray:
        expanded = np.full((len(values), len(is_trained)), fill_value, values.dtype)
        expanded[:, is_trained] = values
        return expanded

    margins = None if fit.margins is None else expand(fit.margins.T, np.nan).T
    return fit._replace(
        losses=expand(fit.losses, np.nan), weights=expand(fit.weights, 0), margins=margins
    )
