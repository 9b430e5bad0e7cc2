"""The cohort: one row for each scan, with its participant, label and site."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import get_args

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from brainpace.data.decisions import Decision
from brainpace.data.labels import (
    Labels,
    find_positive_class,
    find_target_copies,
    format_targets,
    require_known_positive,
    sort_classes,
)
from brainpace.data.options import Task
from brainpace.errors import InputError, require
from brainpace.io.tables import Table

LEFT_OUT_COLUMNS = ["kind", "name", "reason"]


@dataclass(frozen=True, eq=False)
class Cohort:
    """The scans of a study, without their contents.

    Attributes:
        scans: One row for each scan. It has the columns participant_id, session_id, person (the
            normalized participant ID), label and site, and may have group, age, sex, motion,
            gap_days, length, content and one file column for each source.
        classes: The class names, in the order of the class indices; none for a regression.
        positive: The index of the patient class, or None if it is unknown.
        table: The user's own columns, one row for each scan.
        left_out: The kind ("file" or "row"), name and reason of everything that was excluded.
        synthetic: Whether the table marks the data as synthetic.
        label_column: The name of the label in `table`, or "".
        decisions: What was inferred from the table and the files.
        task: "classification" or "regression".
        fixed_folds: The test fold that each scan must have in each repeat, or -1 if it is free.
            Transfer sets it.
    """

    scans: pd.DataFrame
    classes: tuple[str, ...]
    positive: int | None
    table: Table = field(default_factory=lambda: Table(pd.DataFrame()))
    left_out: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=LEFT_OUT_COLUMNS))
    synthetic: bool = False
    label_column: str = ""
    decisions: tuple[Decision, ...] = ()
    task: Task = "classification"
    fixed_folds: Int[np.ndarray, "repeats scans"] | None = None

    def __len__(self) -> int:
        return len(self.scans)

    @property
    def is_regression(self) -> bool:
        """Whether the label is a number."""
        return self.task == "regression"

    @property
    def output_count(self) -> int:
        """The number of a model's outputs: one for each class, or one for a regression."""
        return 1 if self.is_regression else len(self.classes)

    @cached_property
    def labels(self) -> Labels:
        """Each scan's index into `classes`, or its float64 target; -1 or NaN if it has no label."""
        if self.is_regression:
            return np.array([float(text or "nan") for text in self.scans["label"]])
        return pd.Index(self.classes).get_indexer(self.scans["label"])

    @cached_property
    def participant_indices(self) -> Int[np.ndarray, " scans"]:
        """Each scan's participant, numbered by sorted ID so that row order has no effect."""
        return pd.factorize(self.scans["person"], sort=True)[0]

    @cached_property
    def group_indices(self) -> Int[np.ndarray, " scans"]:
        """Each scan's independent unit, which splits and resampling keep together.

        Participants who share a value of the column "group" are one unit, transitively. Any other
        participant is a unit alone, so without groups this equals `participant_indices`.
        """
        if "group" not in self.scans:
            return self.participant_indices
        participants, groups = self.participant_indices, self.scans["group"].to_numpy()
        # Propagate the lowest participant index until each connected component has one value.
        units = pd.Series(participants)
        while True:
            merged = units.where(groups == "", units.groupby(groups).transform("min"))
            merged = merged.groupby(participants).transform("min")
            if merged.equals(units):
                return pd.factorize(units, sort=True)[0]
            units = merged

    @cached_property
    def site_names(self) -> tuple[str, ...]:
        """The distinct sites, sorted."""
        return tuple(sorted(set(self.scans["site"]) - {""}))

    @cached_property
    def site_indices(self) -> Int[np.ndarray, " scans"]:
        """Each scan's index into `site_names`, or -1 if its site is unknown."""
        return pd.Index(self.site_names, dtype=object).get_indexer(self.scans["site"])

    def is_label_copy(self, values: Float[np.ndarray, " scans"]) -> bool:
        """Detect a column that restates the label, and so must not be an input.

        Args:
            values: The column, with NaN where it is missing, shape (n_scans,).

        Returns:
            Whether its values map one-to-one to the classes, or `find_target_copies` finds it.
        """
        if self.is_regression:
            return bool(find_target_copies(values[:, None], self.labels)[0])
        codes = np.unique(values, return_inverse=True)[1]
        pair_count = len(set(zip(codes, self.labels, strict=True)))
        return bool(pair_count == codes.max() + 1 == len(self.classes))

    def count_by_class(self) -> pd.DataFrame:
        """Count the participants and scans of each class.

        Returns:
            A frame with the columns class, participants and scans, in the order of `classes`.
        """
        counts = self.scans.groupby("label")["person"].agg(participants="nunique", scans="size")
        return counts.reindex(self.classes).rename_axis("class").reset_index()


def _convert_to_text(name: str, values: ArrayLike, scan_count: int) -> list[str]:
    """Convert one value for each scan to text, by position. Missing values become ""."""
    array = np.asarray(values, dtype=object)
    require(
        array.shape == (scan_count,),
        f"`{name}` has shape {array.shape}; expected ({scan_count},), one value for each scan.",
    )
    return ["" if pd.isna(value) else str(value) for value in array]


def _parse_targets(texts: pd.Series) -> list[str]:
    """Validate regression targets, and return them in the form of `format_targets`."""
    message = '`labels` must be finite numbers for `task="regression"`'
    try:
        values = np.array([float(text) for text in texts])
    except ValueError as error:
        raise InputError(f"{message}; {error}.") from error
    require(np.isfinite(values).all(), f"{message}; got {values[~np.isfinite(values)][:1]}.")
    return format_targets(values)


def _build_table(table: pd.DataFrame | Mapping | None, scan_count: int) -> Table:
    """Align the columns of `table` with the scans by position, whatever their index."""
    if isinstance(table, Mapping):
        columns = {name: pd.Series(values).reset_index(drop=True) for name, values in table.items()}
        row_counts, cells = {len(values) for values in columns.values()}, pd.DataFrame(columns)
    else:
        cells = pd.DataFrame(table).reset_index(drop=True)
        row_counts = set() if table is None else {len(cells)}
    require(
        row_counts <= {scan_count},
        f"`table` has {max(row_counts - {scan_count}, default=0)} rows; expected {scan_count}, "
        "one for each scan.",
    )
    return Table(cells.reindex(range(scan_count)).rename(columns=str))


def build_cohort(
    scan_count: int,
    labels: ArrayLike,
    groups: ArrayLike | None,
    sites: ArrayLike | None = None,
    table: pd.DataFrame | Mapping | None = None,
    positive: object = None,
    families: ArrayLike | None = None,
    task: str = "classification",
) -> Cohort:
    """Build a cohort from arrays. A pandas object is read by position; its index is ignored.

    Args:
        scan_count: Number of scans.
        labels: Class or target of each scan, shape (scan_count,).
        groups: Participant ID of each scan, shape (scan_count,). With None, each scan is a
            separate participant.
        sites: Site of each scan, shape (scan_count,).
        table: Further columns, each of shape (scan_count,).
        positive: The patient class. Required for two classes whose names do not identify it.
        families: Family or twin pair of each scan, shape (scan_count,), as
            `CohortOptions.group_column` gives it for files. A missing value means no relatives.
        task: "classification", or "regression" if `labels` are numbers to predict.

    Returns:
        The cohort, with its classes sorted.

    Raises:
        InputError: If a shape is wrong, a label or ID is missing, or `positive` is unclear.

    Examples:
        >>> cohort = build_cohort(3, ["CN", "AD", "AD"], None, families=["a", None, "a"])
        >>> cohort.classes[cohort.positive], cohort.group_indices.tolist()
        ('AD', [0, 1, 0])
    """
    require(task in get_args(Task), f"`task` must be {' or '.join(get_args(Task))}; got {task!r}.")
    participant_ids = np.arange(scan_count) if groups is None else groups
    scans = pd.DataFrame(
        {
            "label": _convert_to_text("labels", labels, scan_count),
            "participant_id": _convert_to_text("groups", participant_ids, scan_count),
            "site": "" if sites is None else _convert_to_text("sites", sites, scan_count),
        }
    )
    for name, column in (("labels", "label"), ("groups", "participant_id")):
        missing_count = (scans[column] == "").sum()
        require(not missing_count, f"`{name}` has no value for {missing_count} scans.")
    scans["person"] = scans["participant_id"]
    scans["session_id"] = scans.groupby("person").cumcount().astype(str)
    if families is not None:
        scans["group"] = _convert_to_text("families", families, scan_count)
    if task == "regression":
        require(positive is None, '`positive` applies to classes, not to `task="regression"`.')
        scans["label"] = _parse_targets(scans["label"])
        return Cohort(scans, (), None, _build_table(table, scan_count), task="regression")
    classes = sort_classes(scans["label"])
    positive_index = find_positive_class(classes, positive)
    require_known_positive(classes, positive_index)
    return Cohort(scans, classes, positive_index, _build_table(table, scan_count))
