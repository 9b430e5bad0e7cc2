"""The user's tables, joined and reduced to the columns that every cohort has under some name."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from brainpace.data.decisions import Decision
from brainpace.data.identifiers import normalize_participant_id, normalize_visit
from brainpace.data.inference import columns, missing_values
from brainpace.data.inference.joins import KeyedTable, join_bids_sessions, join_tables
from brainpace.data.inference.label_codes import decode_labels
from brainpace.data.labels import format_targets, normalize_label, parse_class_specs, unify_spelling
from brainpace.data.options import CohortOptions
from brainpace.errors import InputError, format_items, require
from brainpace.io.tables import (
    Table,
    find_column,
    get_column_name,
    parse_numeric_column,
    read_table,
)

_KEY_OPTIONS = ("id_column", "session_column", "date_column")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Row(NamedTuple):
    """One row of the cohort table. Text that is missing is empty, and a number NaN.

    Attributes:
        position: Its index in `CohortTable.rows`.
        number: Its row number in the file.
        participant_id: The ID, as written.
        person: The normalized ID.
        session_id: The visit, as written.
        visit: The normalized visit.
        date: The visit's date or day, as written.
        image_id: The digits of ADNI's image ID.
        path: The scan's file.
        label: The class, after `classes` is applied, or the regression target.
        has_label: Whether the label's cell is filled.
        site: The site.
        group: The normalized family.
        sex: The sex.
        age: The age.
        motion: The head motion.
        reason: Why the row is left out, or "".
        fails_visit_filter: Whether it fails a `where` condition on the visit or the date.
        is_repeated: Whether an earlier row describes the same scan.
    """

    position: int
    number: int
    participant_id: str
    person: str
    session_id: str
    visit: str
    date: str
    image_id: str
    path: str
    label: str
    has_label: bool
    site: str
    group: str
    sex: str
    age: float
    motion: float
    reason: str
    fails_visit_filter: bool
    is_repeated: bool = False


@dataclass(frozen=True, eq=False)
class CohortTable:
    """The joined tables, and what was decided about them.

    Attributes:
        rows: One item for each row of `table`.
        table: The user's own columns.
        id_column: The column of participant IDs.
        date_column: The column of dates or days, or None.
        label_column: The label's column, or "".
        class_order: The classes that `CohortOptions.classes` names, in its order.
        decisions: The decisions about columns, codes and joins.
        errors: Validation errors that do not prevent matching.
    """

    rows: list[Row]
    table: Table
    id_column: str
    date_column: str | None
    label_column: str
    class_order: tuple[str, ...]
    decisions: tuple[Decision, ...]
    errors: list[str]


def _read_with_hints(path: Path, *options: CohortOptions) -> Table:
    """Read a table whose header has an ID column."""
    return read_table(path, [*(o.id_column or "" for o in options), *columns.ID_NAMES])


def _restrict_options(options: CohortOptions, table: Table) -> CohortOptions:
    """Unset the key columns that `table` lacks, since they may refer to another table."""
    absent: dict[str, Any] = {
        name: None
        for name in _KEY_OPTIONS
        if (column := getattr(options, name)) not in (None, "none")
        and not find_column(table, [column])
    }
    return replace(options, **absent)


def _decide_keys(
    table: Table,
    options: CohortOptions,
    stored_decisions: Sequence[Decision],
    matches_files: Callable[[set[str]], bool],
) -> KeyedTable:
    """Decide the key columns and the missing-value codes of one table."""
    id_decision = columns.decide_id_column(table, options, stored_decisions, matches_files)
    id_column = id_decision.value if id_decision else None
    if id_column:
        table = join_bids_sessions(table, Path(table.source), id_column)
    session = columns.decide_session_column(table, options, id_column, stored_decisions)
    date = columns.decide_date_column(table, options, id_column, stored_decisions)
    row_keys = tuple(name for name in columns.list_id_columns(table) if name != id_column)
    class_column = None if options.task == "regression" else options.label
    names = [options.site_column, options.group_column, class_column, *columns.SITE_NAMES]
    name_columns = [session.value, *row_keys, *(find_column(table, [n]) for n in names if n)]
    table, code_decisions = missing_values.apply_missing_codes(
        table, options, id_column, name_columns, stored_decisions
    )
    decisions = [id_decision, session, date if date.value else None, *code_decisions]
    if table.decimal_separator == ",":
        reason = f"numbers in {Path(table.source).name} use it, so 1.210 is 1210"
        decisions.append(Decision("decimal_separator", "comma", reason))
    keys = id_column, session.value or None, date.value or None
    return KeyedTable(table, *keys, row_keys, tuple(filter(None, decisions)))


def read_keyed_table(path: Path, options: CohortOptions) -> KeyedTable:
    """Read a table of features, and decide its key columns and missing-value codes.

    Args:
        path: The file.
        options: Its column names apply where the table has those columns.

    Returns:
        The table. `id_column` is None if no column has a suitable name.
    """
    table = _read_with_hints(path, options)
    return _decide_keys(table, _restrict_options(options, table), (), lambda keys: True)


def inherit_options(
    options: CohortOptions, stored_options: CohortOptions, paths: Sequence[Path]
) -> CohortOptions:
    """Complete the options of `predict` with those that a run was given.

    Args:
        options: The options for the new scans. They take precedence.
        stored_options: The options of the run.
        paths: The new cohort tables, which may be none.

    Returns:
        `options`, with the run's column names and missing-value codes wherever a new table has
        those columns, and with the run's `decode_diagnoses` and `task`.
    """
    tables = [_read_with_hints(path, options, stored_options) for path in paths]

    def has_column(name: str) -> bool:
        return any(find_column(table, [name]) for table in tables)

    inherited = {
        name: column
        for name in ("label", "site_column", *_KEY_OPTIONS)
        if (column := getattr(stored_options, name)) and not getattr(options, name)
        if has_column(column) or column == "none"
    }
    if options.missing_values == CohortOptions().missing_values:
        inherited["missing_values"] = [
            item
            for item in stored_options.missing_values
            if "=" not in item or has_column(item.rpartition("=")[0])
        ]
    decode = options.decode_diagnoses and stored_options.decode_diagnoses
    return replace(options, decode_diagnoses=decode, task=stored_options.task, **inherited)


def _evaluate_condition(table: Table, condition: str) -> tuple[str, Bool[np.ndarray, " rows"]]:
    """Return the column of a `where` condition, and which rows satisfy it."""
    parts = re.fullmatch(r"(.+?)\s*(<=|>=|!=|==?|<|>)\s*(.*)", condition)
    if not parts:
        raise InputError(f"`where` {condition!r} should look like 'SITE=NYU|KKI' or 'age<18'.")
    column, comparison, text = get_column_name(table, parts[1]), parts[2], parts[3]
    if comparison in _COMPARISONS:
        is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text.strip())
        require(is_number, f"`where` {condition!r} must compare with a number.")
        return column, _COMPARISONS[comparison](parse_numeric_column(table, column), float(text))
    cells = table.cells[column].map(normalize_label)
    values, distinct = set(map(normalize_label, text.split("|"))), set(cells)
    # A missing-value code has been emptied, so it selects the empty cells.
    if codes := (values - distinct) & missing_values.CODES:
        values = values - codes | {""}
    absent = sorted(values - distinct - {""})
    require(not absent, f"`where` {condition!r}: no row has {format_items(absent)} in {column}.")
    return column, cells.isin(values).to_numpy() != (comparison == "!=")


def _mark_repeated_rows(rows: list[Row], source: str) -> tuple[list[Row], list[str]]:
    """Leave out rows that repeat another. Two labels or sites for one scan are an error."""
    by_scan = defaultdict(list)
    for row in rows:
        if not row.reason:
            by_scan[row.person, row.visit, row.image_id, row.date, row.path].append(row)
    rows, errors = list(rows), []
    for copies in by_scan.values():
        for row in copies[1:]:
            rows[row.position] = row._replace(reason="repeats another row", is_repeated=True)
        for name in ("label", "site") if len(copies) > 1 else ():
            if len(values := list(dict.fromkeys(getattr(row, name) for row in copies))) > 1:
                errors.append(
                    f"{source}, rows {format_items([row.number for row in copies])}: one scan of "
                    f"{copies[0].participant_id} has two values of {name} ({format_items(values)})"
                    ". Keep one row, or name the column of visits with `session_column`."
                )
    return rows, errors


def _read_joined_table(
    paths: Sequence[Path],
    options: CohortOptions,
    stored_decisions: Sequence[Decision],
    matches_files: Callable[[set[str]], bool],
) -> KeyedTable:
    """Read and join the tables. A column that `options` names must be in at least one."""
    tables = [_read_with_hints(path, options) for path in paths]
    restricted = [_restrict_options(options, table) for table in tables]
    for name in _KEY_OPTIONS:
        if getattr(options, name) and not any(getattr(each, name) for each in restricted):
            get_column_name(tables[0], getattr(options, name))
    keyed_tables = [
        _decide_keys(table, table_options, stored_decisions, matches_files)
        for table, table_options in zip(tables, restricted, strict=True)
    ]
    for keyed in keyed_tables:
        require(
            keyed.id_column,
            f"{keyed.table.source} has no column participant_id. Name the column of IDs with "
            f"`id_column`; the columns are {format_items(list(keyed.table.cells.columns), 25)}.",
        )
    return join_tables(keyed_tables, options)


def read_cohort_table(
    paths: Sequence[Path],
    options: CohortOptions,
    labelled: bool,
    stored_decisions: Sequence[Decision],
    matches_files: Callable[[set[str]], bool],
    use_paths: bool,
) -> CohortTable:
    """Read, join and filter the cohort tables.

    Args:
        paths: The tables.
        options: Column names and filters.
        labelled: Whether a row needs a label.
        stored_decisions: The decisions of a run, which are reused where the table has the columns.
        matches_files: Whether any file names one of a set of normalized IDs.
        use_paths: Whether a column of file paths applies.

    Returns:
        The table, with the reason why each row is left out.
    """
    keyed = _read_joined_table(paths, options, stored_decisions, matches_files)
    table, id_column, row_count = keyed.table, keyed.id_column or "", len(keyed.table.cells)
    missing_values.require_code_columns(table, options)
    label = columns.decide_label_column(table, options, stored_decisions, labelled)
    site = columns.decide_site_column(table, options, stored_decisions)
    group = columns.decide_group_column(table, options, id_column)

    def get_text(*names: str | None) -> list[str]:
        column = find_column(table, list(filter(None, names)))
        return list(table.cells[column]) if column else [""] * row_count

    def get_numbers(*names: str) -> np.ndarray:
        column = find_column(table, names)
        return parse_numeric_column(table, column, False) if column else np.full(row_count, np.nan)

    labels, label_codes = get_text(None), None
    if label.value and options.task == "regression":
        labels = format_targets(parse_numeric_column(table, label.value, strict=False))
    elif label.value:
        labels, label_codes = decode_labels(table, label.value, options, stored_decisions)
    has_label = np.array(labels, object) != ""
    class_names = parse_class_specs(labels, options.classes) if label.value else {}
    labels = [class_names.get(name, "") for name in labels] if class_names else labels
    participant_keys = list(map(normalize_participant_id, get_text(id_column)))
    failures = {"no participant ID": np.array(participant_keys, object) == ""}
    fails_visit_filter = np.zeros(row_count, bool)
    for condition in options.where:
        column, is_kept = _evaluate_condition(table, condition)
        failures[f"fails `where` {condition}"] = ~is_kept
        fails_visit_filter |= ~is_kept & columns.is_visit_column(
            column, keyed.session_column, keyed.date_column
        )
    if label.value and options.task == "regression":
        # Text such as "90+" is an error, but only in a row that is kept.
        kept_cells = table.cells[~np.any(list(failures.values()), 0)]
        parse_numeric_column(replace(table, cells=kept_cells), label.value)
    failures["no label"] = ~has_label & labelled
    failures["not in `classes`"] = has_label & (np.array(labels, object) == "")
    # Stored runs identify a scan by its session ID, which a column such as "timepoint" gives only
    # where it distinguishes rows. It is compared with the paths in any case.
    names_sessions = (
        options.session_column
        or find_column(table, columns.STANDARD_SESSION_NAMES)
        or len(set(participant_keys)) < row_count
    )
    fields = {
        "position": range(row_count),
        "number": table.cells.index,
        "participant_id": get_text(id_column),
        "person": participant_keys,
        "session_id": get_text(keyed.session_column if names_sessions else None),
        "visit": map(normalize_visit, get_text(keyed.session_column)),
        "date": get_text(keyed.date_column),
        "image_id": [re.sub(r"\D", "", cell) for cell in get_text("image_data_id", "image_id")],
        "path": get_text(*columns.PATH_NAMES) if use_paths else get_text(None),
        "label": labels,
        "has_label": has_label.tolist(),
        "site": unify_spelling(get_text(site.value)),
        "group": map(normalize_label, get_text(group.value)) if group else get_text(None),
        "sex": unify_spelling(get_text("sex", "PTGENDER", "gender")),
        "age": get_numbers("age", "AGE_AT_SCAN"),
        "motion": get_numbers("func_mean_fd", "mean_fd", "fd_mean", "motion"),
        "reason": np.select(list(failures.values()), list(failures), "").tolist(),
        "fails_visit_filter": fails_visit_filter.tolist(),
    }
    values = zip(*(fields[name] for name in Row._fields[:-1]), strict=True)
    rows, errors = _mark_repeated_rows([Row(*row) for row in values], table.source)
    decisions = tuple(filter(None, (*keyed.decisions, label, label_codes, site, group)))
    class_order = tuple(dict.fromkeys(class_names.values()))
    return CohortTable(
        rows, table, id_column, keyed.date_column, label.value, class_order, decisions, errors
    )
