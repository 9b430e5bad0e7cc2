"""The training samples as a strategy sees them, and the priors that are computed from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from brainpace.data.labels import find_control_class, find_positive_class, get_class_index
from brainpace.errors import format_items, require
from brainpace.evaluation.splits import assign_stratified_folds
from brainpace.io.tables import Table, parse_numeric_column
from cl_ad.config import TrainConfig

SampleMask = Bool[np.ndarray, " n"]
Prior = Float[np.ndarray, " n"]


@dataclass(frozen=True, eq=False)
class Samples:
    """The training scans of one fold. Test scans are never included.

    Attributes:
        labels: Class index of each scan, shape (n,). In regression, the index of its stratum.
        classes: The class names. In regression, the strata are up to three quantile bins.
        table: The rows of the cohort table, one for each scan.
        config: The settings of the study.
        positive: Index of the patient class, if it is known.
        participants: Participant of each scan, shape (n,). By default, each scan is a participant.
        groups: Family of each scan, which inner folds keep together, shape (n,). By default,
            `participants`.
        teacher: Implements `predict_out_of_fold`. The trainer sets it.
        targets: In regression, the targets as z-scores of the training fold, shape (n,).
        covariates: The encoded `config.covariates`, shape (n, n_features); None if there are none.
    """

    labels: Int[np.ndarray, " n"]
    classes: tuple[str, ...]
    table: Table
    config: TrainConfig
    positive: int | None = None
    participants: Int[np.ndarray, " n"] | None = None
    groups: Int[np.ndarray, " n"] | None = None
    teacher: Callable[[], np.ndarray] | None = None
    targets: Float[np.ndarray, " n"] | None = None
    covariates: Float[np.ndarray, "n features"] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_regression(self) -> bool:
        """Whether the target is continuous."""
        return self.targets is not None

    @property
    def output_count(self) -> int:
        """The number of values that a model predicts: one for each class, or 1 in regression."""
        return 1 if self.is_regression else len(self.classes)

    @property
    def participant_indices(self) -> Int[np.ndarray, " n"]:
        """`participants`, or its default, shape (n,)."""
        return np.arange(len(self)) if self.participants is None else self.participants

    @property
    def group_indices(self) -> Int[np.ndarray, " n"]:
        """`groups`, or its default, shape (n,)."""
        return self.participant_indices if self.groups is None else self.groups

    def split_into_folds(self, fold_count: int, seed: int) -> list[SampleMask]:
        """Split the groups into stratified inner folds.

        Args:
            fold_count: Number of folds.
            seed: Seeds the assignment.

        Returns:
            The held-out mask, shape (n,), of each fold that leaves every class in training.
        """
        sites, rng = np.zeros_like(self.labels), np.random.default_rng(seed)
        folds = assign_stratified_folds(self.labels, self.group_indices, sites, fold_count, rng)
        masks = [folds == fold for fold in np.unique(folds)]
        return [mask for mask in masks if np.isin(self.labels, self.labels[~mask]).all()]

    def take(self, indices: Int[np.ndarray, " selected"]) -> "Samples":
        """Select samples.

        Args:
            indices: Their positions, shape (n_selected,).

        Returns:
            The selected samples.
        """
        return replace(
            self,
            labels=self.labels[indices],
            table=self.table.take(indices),
            participants=self.participant_indices[indices],
            groups=self.group_indices[indices],
            teacher=lambda: self.predict_out_of_fold()[indices],
            targets=None if self.targets is None else self.targets[indices],
            covariates=None if self.covariates is None else self.covariates[indices],
        )

    def predict_out_of_fold(self) -> Float[np.ndarray, "n classes"]:
        """Cross-validate the strategy's network within these samples, with no curriculum.

        Returns:
            Each scan's probabilities from a network that did not train on its participant, shape
            (n, n_classes); in regression its predicted z-score, shape (n, 1). They are constant in
            the dry run that checks a strategy.
        """
        if self.teacher is None:
            return np.full((len(self), self.output_count), 1 / self.output_count)
        return self.teacher()

    def column(self, name: str) -> Float[np.ndarray, " n"]:
        """Read a numeric column of the cohort table.

        Args:
            name: The column's name.

        Returns:
            Its values, NaN where missing, shape (n,).
        """
        return parse_numeric_column(self.table, name)

    def _get_intermediate_index(self) -> int:
        return get_class_index(self.classes, self.config.intermediate, "`intermediate`")

    def intermediate(self, required: bool = True) -> SampleMask:
        """Select the scans of the class `config.intermediate`.

        Args:
            required: With two classes, whether to raise `InputError` or to select no scan.

        Returns:
            The mask, shape (n,).
        """
        require(not self.is_regression, 'It needs classes, and `task="regression"` has none.')
        if len(self.classes) > 2:
            return self.labels == self._get_intermediate_index()
        require(not required, "It needs a class between two others, and there are two classes.")
        return np.zeros(len(self), bool)

    def hard(self) -> SampleMask:
        """Select the scans whose `config.score` is missing or disagrees with their label.

        Only patients and controls can disagree: other classes have no expected side of the cutoff.

        Returns:
            The mask, shape (n,).
        """
        require(not self.is_regression, 'It needs classes, and `task="regression"` has none.')
        scores = self.column(self.config.score)
        require(np.isfinite(scores).any(), f"No scan has a value of {self.config.score}.")
        patients = self.positive if self.positive is not None else find_positive_class(self.classes)
        require(patients is not None, "Name the class with low scores in `positive`.")
        candidates = set(range(len(self.classes))) - {patients}
        if len(self.classes) > 2:
            candidates.discard(self._get_intermediate_index())
        controls = candidates.pop() if len(candidates) == 1 else find_control_class(self.classes)
        impaired = scores < self.config.cutoff
        disagrees = np.where(
            self.labels == patients, ~impaired, impaired & (self.labels == controls)
        )
        return (disagrees | np.isnan(scores)) & ~self.intermediate(required=False)

    def get_class_ranks(self) -> Int[np.ndarray, " classes"]:
        """Order the classes by `config.class_order`.

        Without that setting, `config.intermediate` is the middle one of three classes.

        Returns:
            Each class's position, shape (n_classes,).
        """
        class_count, names = len(self.classes), self.config.class_order
        order = [get_class_index(self.classes, name, "`class_order`") for name in names]
        if not order and class_count <= 3:
            order = list(range(class_count))
            if class_count == 3:
                order.insert(1, order.pop(self._get_intermediate_index()))
        require(
            sorted(order) == list(range(class_count)),
            f"`class_order` must list each of {format_items(self.classes)} once; "
            f"got {format_items(names) or 'none'}.",
        )
        return np.argsort(order)


def score_prior(samples: Samples) -> Prior:
    """Compute the prior of `spcl1`.

    Args:
        samples: The training samples.

    Returns:
        0.33 for easy scans, 0.66 for the intermediate class and 0.99 for hard scans, shape (n,).
    """
    return np.select([samples.hard(), samples.intermediate(required=False)], [0.99, 0.66], 0.33)


def task_prior(samples: Samples) -> Prior:
    """Compute the prior of `spcl2`.

    Args:
        samples: The training samples.

    Returns:
        0.99 for the intermediate class and 0.33 for the others, shape (n,).
    """
    return np.where(samples.intermediate(), 0.99, 0.33)


def column_prior(samples: Samples, name: str) -> Prior:
    """Compute a prior from the ranks of a column.

    Args:
        samples: The training samples.
        name: A numeric column of the cohort table. Missing values rank last.

    Returns:
        Values from 0.33 for the lowest rank to 0.99 for the highest, shape (n,).
    """
    ranks = pd.Series(samples.column(name)).rank(method="min", na_option="bottom").to_numpy() - 1
    return 0.33 + 0.66 * ranks / max(ranks.max(), 1)


def teacher_prior(samples: Samples) -> Prior:
    """Compute a prior from out-of-fold predictions within the training set (a transfer teacher).

    Args:
        samples: The training samples.

    Returns:
        Each scan's out-of-fold cross-entropy or absolute error, at least 1e-6, shape (n,).
    """
    if samples.targets is not None:
        return np.maximum(np.abs(samples.predict_out_of_fold()[:, 0] - samples.targets), 1e-6)
    probabilities = samples.predict_out_of_fold()[np.arange(len(samples)), samples.labels]
    return np.maximum(-np.log(np.maximum(probabilities, 1e-30)), 1e-6)
