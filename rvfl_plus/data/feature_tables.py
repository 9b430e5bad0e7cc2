"""Ready features from a table or a directory of tables, without columns that leak the label."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from brainpace.data.cohort import Cohort
from brainpace.data.cohort_table import read_keyed_table
from brainpace.data.decisions import Decision
from brainpace.data.identifiers import normalize_participant_id, normalize_session_id
from brainpace.data.labels import find_target_copies
from brainpace.data.options import CohortOptions
from brainpace.errors import InputError, format_items, require
from brainpace.io.files import compute_hash
from brainpace.io.tables import Table, normalize_column_name, parse_numeric_column
from rvfl_plus.data.features import FeatureBlock
from rvfl_plus.data.options import ConnectivityOptions

# The first cell that asegstats2table and aparcstats2table write, above the participant IDs.
_FREESURFER_HEADER = re.compile(
    r"Measure:\w+|[lr]h\.[\w.+-]+\.(area|volume|thickness\w*|\w+curv|foldind|curvind)"
)
_KEY_NAME = re.compile(
    r"(?i:unnamed\W*[\d.]+|index|level_\d|row[\W_]*(n|no|num|number|names?|index)?|rid|.*uid"
    r"|(.*[\W_])?id)|.*[a-z]I[Dd]"
)
_MAX_TABLE_COUNT = 200
_MIN_ROW_COUNT = 8
_MAX_CHANCE_DUPLICATES = 1e-3


class FeatureTable(NamedTuple):
    """The features of one view, before they are matched to a cohort.

    Attributes:
        values: One column for each feature, indexed by row names that `read_cohort` reports.
        row_ids: The participant ID and the visit, or "", of each row name.
        decisions: What was inferred from the files.
    """

    values: pd.DataFrame
    row_ids: dict[str, tuple[str, str]]
    decisions: tuple[Decision, ...]


class _KeyedFeatures(NamedTuple):
    table: Table
    """Without the ID and visit columns."""
    ids: pd.Series
    sessions: pd.Series
    key_columns: Collection[str]
    decisions: Sequence[Decision]


def _read_keyed_features(path: Path, options: CohortOptions) -> _KeyedFeatures:
    keyed = read_keyed_table(path, options)
    cells, id_column = keyed.table.cells, keyed.id_column
    if _FREESURFER_HEADER.fullmatch(cells.columns[0]):
        id_column = cells.columns[0]
    ids = cells[id_column] if id_column else keyed.table.row_names
    # Unnamed numbers can be row numbers, which would match participants at random.
    if ids is None or (not id_column and ids.str.isdecimal().all()):
        raise InputError(
            f"{path} has no column of participant IDs. Name it with `id_column`; the columns are "
            f"{format_items(list(cells.columns))}."
        )
    sessions = cells[keyed.session_column] if keyed.session_column else pd.Series("", cells.index)
    cells = cells.drop(columns=[name for name in (id_column, keyed.session_column) if name])
    decisions = [
        decision._replace(name=f"feature_{decision.name}")
        for decision in keyed.decisions
        if decision.name in ("missing_values", "decimal_separator")
    ]
    has_id = ids != ""
    table = replace(keyed.table, cells=cells[has_id])
    return _KeyedFeatures(table, ids[has_id], sessions[has_id], keyed.row_key_columns, decisions)


def select_feature_tables(root: Path, names: Sequence[str], options: CohortOptions) -> list[Path]:
    """Find out whether a directory holds tables of participants, as FreeSurfer's does.

    Args:
        root: The directory.
        names: The files under it that can be scans.
        options: The name of the ID column.

    Returns:
        FreeSurfer's tables if there are any; otherwise all files if each is a table of several
        participants; otherwise [].
    """

    def is_freesurfer_table(path: Path) -> bool:
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            return bool(_FREESURFER_HEADER.fullmatch(re.split(r"[\s,;]", file.read(200))[0]))
        return False

    def is_feature_table(path: Path) -> bool:
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            with suppress(InputError):
                ids = _read_keyed_features(path, options).ids
                # The rows of a time series or a matrix can have labels too, but in no ID column.
                return bool(ids.name) and ids.nunique() > 1
        return False

    paths = [root / name for name in names]
    if len(paths) > _MAX_TABLE_COUNT:
        return []
    freesurfer_paths = list(filter(is_freesurfer_table, paths))
    return freesurfer_paths or (paths if all(map(is_feature_table, paths)) else [])


def is_row_number(values: Float[np.ndarray, " n"]) -> bool:
    """Test whether a column numbers its rows, also after they were filtered, shuffled or scaled.

    Args:
        values: The column, in the table's order, shape (n,).

    Returns:
        Whether a measurement is very unlikely to have these values.

    Examples:
        >>> is_row_number(np.array([3.0, 4, 6, 7, 8, 11, 12, 13]))
        True
        >>> is_row_number(np.array([29.0, 30, 24, 27, 30, 18, 22, 28]))
        False
    """
    count, steps = len(values), np.diff(values)
    if count < _MIN_ROW_COUNT or not np.isfinite(values).all():
        return False
    if len(set(values)) < count:
        # Concatenated tables restart their numbers.
        return any((steps == step).mean() > 0.8 for step in (1, -1))
    gaps = np.diff(np.sort(values))
    if np.allclose(gaps, gaps.mean(), 1e-2, 0):
        return True
    # n draws from R integers are all distinct with a probability of about exp(-n² / 2R).
    is_dense = count**2 > 20 * (np.ptp(values) + 1)
    return bool((values == values.round()).all() and (is_dense or np.ptp(np.sign(steps)) == 0))


def _parse_features(
    features: _KeyedFeatures, options: ConnectivityOptions, stored_names: Collection[str] | None
) -> tuple[pd.DataFrame, list[str]]:
    """Return the numeric features, and the names of the row numbers and IDs that were ignored."""
    columns, ignored = {}, []
    # A participant number repeats across visits, so each participant counts once.
    is_first_row = ~features.ids.duplicated().to_numpy()
    id_numbers = features.ids.str.extract(r"([0-9]+)\D*$")[0].to_numpy(float)
    for name in features.table.cells:
        if any(fnmatchcase(name, pattern) for pattern in options.drop_features):
            continue
        if stored_names is not None and name not in stored_names:
            continue
        is_screened = not (
            stored_names is not None or options.format_1_reader or name in options.keep_features
        )
        if is_screened and (name in features.key_columns or _KEY_NAME.fullmatch(name)):
            ignored.append(name)
            continue
        try:
            values = parse_numeric_column(features.table, name)
        except InputError as error:
            remedy = "" if stored_names else " If it is no feature, name it in `drop_features`."
            raise InputError(f"{error}{remedy}") from None
        if is_screened and (
            is_row_number(values)
            or is_row_number(values[is_first_row])
            or np.array_equal(values, id_numbers)
        ):
            ignored.append(name)
        else:
            columns[name] = values
    return pd.DataFrame(columns, features.table.cells.index), ignored


def _join_tables(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Join by index. A repeated column is kept once, or prefixed if its values differ."""
    joined = pd.concat(tables, axis=1)
    counts, columns = Counter(joined.columns.get_level_values(1)), {}
    for (table_name, name), column in joined.items():
        if counts[name] == 1:
            columns[name] = column
        elif (copies := joined.xs(name, axis=1, level=1)).nunique(axis=1).max() <= 1:
            columns[name] = copies.max(axis=1)
        else:
            columns[f"{table_name}:{name}"] = column
    return pd.DataFrame(columns)


def read_feature_tables(
    paths: Sequence[Path],
    cohort_options: CohortOptions,
    options: ConnectivityOptions,
    stored_names: Sequence[str] | None = None,
) -> FeatureTable:
    """Read tables with one row for each scan, and join them by participant and visit.

    Args:
        paths: The tables.
        cohort_options: The names of the ID and visit columns, where a table has them.
        options: `drop_features` and `keep_features`.
        stored_names: For prediction, the run's features. They are selected by name.

    Returns:
        The features.
    """
    tables, row_ids, ignored = {}, {}, []
    row_names: dict[str, str] = {}
    table_decisions: dict[Decision, None] = {}
    unprefixed = stored_names and {*stored_names, *(n.partition(":")[2] for n in stored_names)}
    for path in paths:
        features = _read_keyed_features(path, cohort_options)
        values, ignored_here = _parse_features(features, options, unprefixed or None)
        ignored += ignored_here
        table_decisions |= dict.fromkeys(features.decisions)
        keys, occurrences = [], Counter[tuple[str, str]]()
        for row, participant, session in zip(
            values.index, features.ids, features.sessions, strict=True
        ):
            visit = normalize_participant_id(participant), normalize_session_id(session)
            occurrences[visit] += 1
            keys.append(key := f"{visit} {occurrences[visit]}")
            session_part = re.sub(r"(?i)^ses-|[\W_]", "", session)
            name = f"sub-{re.sub(r'(?i)^sub-', '', participant)}"
            name += f"/ses-{session_part}/row.{row}" if session else f"/row.{row}"
            row_ids[row_names.setdefault(key, name)] = participant, session
        tables[path.name] = values.set_axis(keys)
    values = _join_tables(tables).rename(index=row_names)
    if stored_names:
        absent = [name for name in stored_names if name not in values]
        require(not absent, f"{paths[0]} lacks the run's features {format_items(absent)}.")
        values = values[list(stored_names)]
    require(values.size, f"{paths[0]} has no feature columns. See `keep_features`.")
    decisions = [Decision("feature_count", str(values.shape[1]), f"in {len(paths)} table(s)")]
    if ignored:
        reason = "row numbers or IDs can reveal the label; `keep_features` overrides this"
        names = format_items(list(dict.fromkeys(ignored)), 20)
        decisions.append(Decision("ignored_columns", names, reason))
    return FeatureTable(values, row_ids, (*table_decisions, *decisions))


def _find_distinctive_rows(values: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, " n"]:
    """Find the rows that another participant is very unlikely to equal by chance.

    A row's probability is the product of its values' frequencies among the other distinct rows.
    Each is at least the column's resolution relative to its range.
    """
    distinct, inverse = np.unique(np.nan_to_num(values, nan=np.inf), axis=0, return_inverse=True)
    log_probabilities = np.zeros(len(distinct))
    for column in distinct.T:
        levels, indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        finite = levels[np.isfinite(levels)].astype(float)
        resolution = np.diff(finite).min() / np.ptp(finite) if len(finite) > 1 else 1
        frequencies = np.maximum((counts[indices] - 1) / max(len(column) - 1, 1), resolution)
        log_probabilities += np.where(np.isfinite(column), np.log(frequencies), 0)
    pair_count = len(values) ** 2 / 2
    return (log_probabilities < np.log(_MAX_CHANCE_DUPLICATES / pair_count))[inverse]


def build_table_block(name: str, table: pd.DataFrame) -> FeatureBlock:
    """Build a block from ready features.

    Args:
        name: The view's name.
        table: Shape (n, d), with NaN for missing values. A row of NaN lacks the view.

    Returns:
        The block, in memory.
    """
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(table.to_numpy(np.float32))
    require(not np.isinf(values).any(), f"{name} holds infinity. Use NaN for missing values.")
    hashes = [compute_hash(row) for row in values]
    signatures = np.array([list(bytes.fromhex(text)) for text in hashes], np.float32)
    # A few hundred columns decide it; more would only cost time.
    signatures[~_find_distinctive_rows(values[:, :: 1 + values.shape[1] // 256])] = np.nan
    is_absent = np.isnan(values).all(1)
    return FeatureBlock(
        name=name,
        kind="table",
        features=values,
        names=table.columns.to_numpy(str),
        contents=["" if absent else text for text, absent in zip(hashes, is_absent, strict=True)],
        signatures=signatures,
        frame_counts=np.full(len(values), np.nan),
    )


def _reveals_label(column: np.ndarray, labels: np.ndarray) -> bool:
    """Test whether a column's value, or whether it is missing, is a function of the class."""
    class_count, is_known = len(set(labels)), np.isfinite(column)

    def count_levels(values: np.ndarray, classes: np.ndarray) -> int:
        """Return the number of distinct values, or 0 if they vary within a class."""
        is_function = len(set(zip(values, classes, strict=True))) == len(set(classes))
        return len(set(values)) if is_function else 0

    level_count = count_levels(column[is_known], labels[is_known])
    if is_known.sum() < _MIN_ROW_COUNT:
        return bool(is_known.all()) and level_count == class_count
    return level_count > 1 or count_levels(is_known, labels) > 1


def find_label_columns(block: FeatureBlock, cohort: Cohort) -> list[str]:
    """Find the features that are the label: by name, recoded, one-hot, or by being missing.

    Args:
        block: A table block.
        cohort: Its scans.

    Returns:
        The features' names.
    """
    values, labels = np.asarray(block.features)[block.is_present], cohort.labels[block.is_present]
    label_name = normalize_column_name(cohort.label_column)

    def is_label(column: np.ndarray) -> bool:
        if cohort.is_regression:
            return bool(find_target_copies(column[:, None], labels)[0])
        has_few_values = np.isnan(column).any() or len(np.unique(column)) <= len(cohort.classes)
        return bool(has_few_values) and _reveals_label(column, labels)

    return [
        str(name)
        for name, column in zip(block.names, values.T, strict=True)
        if normalize_column_name(name) == label_name != "" or is_label(column)
    ]
