"""Splits that the user supplies: a splits.csv, or a split directory of ClinicaDL."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from brainpace.data.cohort import Cohort
from brainpace.data.identifiers import normalize_participant_id
from brainpace.errors import format_items, require
from brainpace.io.tables import (
    Table,
    find_column,
    get_column_name,
    parse_numeric_column,
    read_table,
)

ROLES = ("train", "validation", "test")
Roles = np.ndarray
"""For each scan, one of `ROLES`, or "" if it is in no part of the split."""
_ID_COLUMN = "participant_id"


def _get_ids(table: Table) -> pd.Series:
    return table.cells[get_column_name(table, _ID_COLUMN)]


def _read_splits_csv(path: Path) -> pd.DataFrame:
    table = read_table(path, [_ID_COLUMN])
    records = pd.DataFrame(
        {"id": _get_ids(table), "role": table.cells[get_column_name(table, "role")].str.lower()}
    )
    for name in ("repeat", "fold"):
        values = parse_numeric_column(table, name) if find_column(table, [name]) else np.zeros(1)
        require(
            ((values >= 0) & (values % 1 == 0)).all(),
            f"{path}: every {name} must be an integer of at least 0.",
        )
        records[name] = np.resize(values.astype(int), len(records))
    unknown = sorted(set(records["role"]) - set(ROLES))
    require(not unknown, f"{path}: a role must be {format_items(ROLES)}; got {unknown}.")
    return records


def _read_clinicadl_split(directory: Path, fold: int) -> Iterator[pd.DataFrame]:
    """ClinicaDL calls the held-out part of a split "validation" or "test". Here it is the test."""
    for role, subsets in (("train", "train"), ("test", "validation|test")):
        pattern = re.compile(rf"({subsets})(_baseline)?\.tsv")
        paths = [path for path in sorted(directory.iterdir()) if pattern.fullmatch(path.name)]
        require(paths, f"`splits`: {directory} has no {subsets.replace('|', '.tsv or ')}.tsv.")
        for path in paths:
            ids = _get_ids(read_table(path, [_ID_COLUMN]))
            yield pd.DataFrame({"id": ids, "role": role, "repeat": 0, "fold": fold})


def _read_clinicadl_directory(directory: Path) -> pd.DataFrame:
    folds = {
        int(match[1]): path
        for path in directory.iterdir()
        if (match := re.fullmatch(r"split-(\d+)", path.name))
    }
    splits = (folds or {0: directory}).items()
    return pd.concat([part for fold, path in splits for part in _read_clinicadl_split(path, fold)])


def read_split_roles(path: Path, cohort: Cohort) -> dict[tuple[int, int], Roles]:
    """Read the role of each scan in each split. A scan has the role of its participant.

    Args:
        path: A table with the columns participant_id, role and optionally repeat and fold; or a
            directory that ClinicaDL's split or k-fold tool wrote.
        cohort: The cohort.

    Returns:
        By (repeat, fold), each scan's role, shape (n_scans,); "" if its participant is not listed.

    Raises:
        InputError: If a participant has two roles in a split, or is tested twice in a repeat.
    """
    require(path.exists(), f"`splits`: {path} does not exist.")
    records = _read_clinicadl_directory(path) if path.is_dir() else _read_splits_csv(path)
    records["person"] = records["id"].map(normalize_participant_id)
    records = records.drop_duplicates(["repeat", "fold", "person", "role"])
    overlaps = records[records.duplicated(["repeat", "fold", "person"])]
    require(
        overlaps.empty,
        f"{path} has participants on two sides of a split: {format_items(list(overlaps['id']))}.",
    )
    tested = records[records["role"] == "test"]
    retested = tested[tested.duplicated(["repeat", "person"])]
    require(
        retested.empty,
        f"{path} tests participants in several folds of one repeat, which the statistics would "
        f"count as new evidence: {format_items(list(retested['id']))}.",
    )
    participants = cohort.scans["participant_id"].map(normalize_participant_id)
    roles = {
        key: participants.map(split.set_index("person")["role"]).fillna("").to_numpy(str)
        for key, split in records.groupby(["repeat", "fold"])
    }
    for (repeat, fold), scan_roles in roles.items():
        require(
            {"train", "test"} <= set(scan_roles),
            f"{path}: repeat {repeat}, fold {fold} has no training or no test participant of this "
            f"cohort. Its IDs look like {format_items(list(records['id']), 2)}.",
        )
    return {(int(repeat), int(fold)): scan_roles for (repeat, fold), scan_roles in roles.items()}
