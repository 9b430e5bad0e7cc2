"""Which columns hold the participant, visit, date, label and site."""

import re
from collections.abc import Callable, Sequence

import pandas as pd

from brainpace.data.decisions import Decision, get_decision_value
from brainpace.data.identifiers import normalize_participant_id
from brainpace.data.inference.dates import DAY_LABEL
from brainpace.data.labels import normalize_label
from brainpace.data.options import CohortOptions
from brainpace.errors import format_items, require
from brainpace.io.tables import Table, find_column, get_column_name, normalize_column_name

# Each list is in order of preference. Stored runs depend on the order.
_STANDARD_ID_NAMES = ("participant_id", "PTID", "SUB_ID", "subject_id", "subject", "participant")
_OTHER_ID_NAMES = ("patient_id", "OASISID", "ScanDir ID", "src_subject_id", "RID", "eid", "PATNO")
ID_NAMES = (*_STANDARD_ID_NAMES, *_OTHER_ID_NAMES, "MRN", "id")
STANDARD_SESSION_NAMES = ("session_id", "VISCODE2", "VISCODE", "session", "visit", "visit_id")
_OTHER_SESSION_NAMES = ("visit_code", "visit_name", "visit_number", "ses", "timepoint", "wave")
SESSION_NAMES = (*STANDARD_SESSION_NAMES, *_OTHER_SESSION_NAMES, "event_id", "event_name")
_EXAM_DATE_NAMES = ("EXAMDATE", "exam_date", "examination_date", "acq_date")
_DATE_NAMES = (*_EXAM_DATE_NAMES, "VISDATE", "visit_date", "scan_date", "session_date", "date")
_DAY_NAMES = ("days_to_visit", "days_from_entry", "days_since_entry", "days_to_scan", "days")
PATH_NAMES = ("path", "file_path")
LABEL_NAMES = ("DX_GROUP", "diagnosis", "DX", "label", "group", "class", "research_group")
SITE_NAMES = ("site", "site_id", "site_name")
_PARTICIPANT_NAME = re.compile(
    r"(?:participant|subject|subj|sub|patient|pat|person|individual|volunteer|donor|case)"
    r"(?:id|no|nr|num|number|code|key|label|name)?"
)
_KEY_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:p?id|code|no|nr|number|key)|^name|^initials)$|[a-z](?:ID|Id|No)$"
)
_FAMILY_NAME = re.compile(r"(?:rel)?(?:family|fam|twinpair|pair|household)(?:id|no|number)?|fid")
_MAX_ROWS_PER_PARTICIPANT = 12


def _find_columns(table: Table, names: Sequence[str]) -> list[str]:
    """List the columns that have one of `names`, in the order of `names`."""
    return list(dict.fromkeys(filter(None, (find_column(table, [name]) for name in names))))


def _decide_explicitly(
    name: str, table: Table, column: str | None, stored_decisions: Sequence[Decision]
) -> Decision | None:
    """Take the option `name`, whose value is `column`, or else a stored run's column."""
    if column:
        is_disabled = column == "none" and not find_column(table, [column]) and name != "label"
        return Decision(name, "" if is_disabled else get_column_name(table, column), "given")
    stored = get_decision_value(stored_decisions, name)
    if stored and (column := find_column(table, [stored])):
        return Decision(name, column, "as in the run")
    return None


def _determines(first: pd.Series, second: pd.Series) -> bool:
    """Return whether rows that agree in `first` agree in `second`, ignoring empty cells."""
    pairs = {(a, b) for a, b in zip(first, second, strict=True) if a and b}
    return len(pairs) == len({a for a, _ in pairs})


def list_id_columns(table: Table) -> list[str]:
    """List the columns of `table` whose name says that they identify participants or rows."""
    others = [
        columns[0]
        for key, columns in table.columns_by_key.items()
        if _PARTICIPANT_NAME.fullmatch(key) and len(columns) == 1
        # A column "patient" or "case" may be a label.
        if table.cells[columns[0]].nunique() > min(3, len(table.cells) - 1)
    ]
    columns = _find_columns(table, [*ID_NAMES[:-1], *others, "id"])
    return [column for column in columns if table.cells[column].any()]


def _list_repeating_keys(table: Table, options: CohortOptions) -> list[str]:
    """List columns that repeat as participant IDs do in a table of visits."""
    visit_names = [options.session_column] if options.session_column else SESSION_NAMES
    visit_column = find_column(table, visit_names)
    other_names = [options.label, options.site_column, options.group_column, *LABEL_NAMES]
    other_keys = {normalize_column_name(name or "") for name in (*other_names, *SITE_NAMES)}
    columns = []
    for name, column in table.cells.items():
        count, key = column.nunique(), normalize_column_name(name)
        is_repeating = max(3, len(column) / _MAX_ROWS_PER_PARTICIPANT) <= count < len(column)
        if not is_repeating or not column.all() or name == visit_column or key in other_keys:
            continue
        completes_visit = (
            visit_column is not None
            and len(column) >= 1.5 * count
            and not table.cells[visit_column].is_unique
            and len(set(zip(column, table.cells[visit_column], strict=True))) == len(column)
        )
        has_id_form = column.str.fullmatch(r"[^\W\d]+[-_]?\d+").all() and 4 * count >= len(column)
        is_key = completes_visit or has_id_form or _KEY_NAME.search(name)
        if is_key and not _FAMILY_NAME.fullmatch(key):
            columns.append(name)
    return columns


def decide_id_column(
    table: Table,
    options: CohortOptions,
    stored_decisions: Sequence[Decision] = (),
    matches_files: Callable[[set[str]], bool] = lambda keys: True,
) -> Decision | None:
    """Decide which column identifies participants, as opposed to rows.

    Args:
        table: The table.
        options: Gives `id_column`.
        stored_decisions: The decisions of a run.
        matches_files: Whether any file names one of a set of normalized IDs. It chooses among
            columns that group the rows identically.

    Returns:
        The decision "id_column", or None if no column has a suitable name.

    Raises:
        InputError: If the columns disagree on which rows are one participant.
    """
    if options.id_column:
        return Decision("id_column", get_column_name(table, options.id_column), "given")
    stored = _decide_explicitly("id_column", table, None, stored_decisions)
    if stored and normalize_column_name(stored.value) != "id":
        return stored
    candidates = list_id_columns(table)
    if not candidates:
        return None
    keys = {name: table.cells[name].map(normalize_participant_id) for name in candidates}
    first = candidates[0]
    is_generic = normalize_column_name(first) == "id"
    rivals = [
        name
        for name in candidates[1:]
        if not _determines(keys[name], keys[first])
        # ADNI's row key ID starts again in each phase, so it repeats by chance.
        and (name.casefold() != "id" or keys[name].nunique() < keys[first].nunique())
    ]
    if is_generic and keys[first].is_unique and not stored:
        rivals = _list_repeating_keys(table, options)
    require(
        not rivals,
        f"{table.source}: the column of participants could be {first} or {format_items(rivals)}, "
        "which group the rows differently. Name it with `id_column`. If related participants "
        "share a value, also give `group_column`.",
    )
    equivalent = [
        name
        for name in candidates
        if _determines(keys[first], keys[name]) and _determines(keys[name], keys[first])
    ]
    column = first
    if find_column(table, PATH_NAMES) and not find_column(table, _STANDARD_ID_NAMES):
        # Equivalent columns differ only in the keys that a run stores, and those are `id`'s.
        column = next((name for name in equivalent if name.casefold() == "id"), first)
    elif not all(keys[name].equals(keys[first]) for name in equivalent):
        column = next((name for name in equivalent if matches_files(set(keys[name]) - {""})), first)
    reason = f"by its name; {len(set(keys[column]) - {''})} participants in {len(table.cells)} rows"
    if row_keys := [name for name in candidates if name not in equivalent]:
        reason += f"; {format_items(row_keys)} identifies rows, not participants"
    return Decision("id_column", column, reason)


def decide_session_column(
    table: Table,
    options: CohortOptions,
    id_column: str | None,
    stored_decisions: Sequence[Decision] = (),
) -> Decision:
    """Decide which column names the visits.

    Args:
        table: The table.
        options: Gives `session_column`.
        id_column: The column of participant IDs, if any.
        stored_decisions: The decisions of a run.

    Returns:
        The decision "session_column": of the columns with a visit's name, the first that
        distinguishes the most rows of a participant, or "".
    """
    name = "session_column"
    if explicit := _decide_explicitly(name, table, options.session_column, stored_decisions):
        return explicit
    # VISCODE differs between ADNI's phases; VISCODE2 is the harmonized code.
    ignored = "VISCODE" if "viscode2" in table.columns_by_key else ""
    candidates = _find_columns(table, [name for name in SESSION_NAMES if name != ignored])
    if not candidates:
        return Decision(name, "", "no column has a visit's name")
    ids = table.cells[id_column] if id_column else [""] * len(table.cells)
    column = max(candidates, key=lambda c: len(set(zip(ids, table.cells[c], strict=True))))
    return Decision(name, column, "by its name")


def decide_date_column(
    table: Table,
    options: CohortOptions,
    id_column: str | None,
    stored_decisions: Sequence[Decision] = (),
) -> Decision:
    """Decide which column gives the time of each visit.

    Args:
        table: The table.
        options: Gives `date_column`.
        id_column: The column of participant IDs, if any.
        stored_decisions: The decisions of a run.

    Returns:
        The decision "date_column": a column of dates or of days since entry, or "".
    """
    name = "date_column"
    if explicit := _decide_explicitly(name, table, options.date_column, stored_decisions):
        return explicit
    for column in _find_columns(table, _DATE_NAMES + _DAY_NAMES):
        if table.cells[column].any():
            return Decision(name, column, "by its name")
    for column, cells in zip(table.cells.columns, table.cells.to_numpy().T, strict=True):
        if (
            column != id_column
            and any(cells)
            and all(map(DAY_LABEL.fullmatch, filter(None, cells)))
        ):
            return Decision(name, get_column_name(table, column), "its values end in a day number")
    return Decision(name, "", "no column has a date's name")


def decide_label_column(
    table: Table, options: CohortOptions, stored_decisions: Sequence[Decision], is_required: bool
) -> Decision:
    """Decide which column to predict.

    Args:
        table: The table.
        options: Gives `label`.
        stored_decisions: The decisions of a run.
        is_required: Whether a table without a label is an error.

    Returns:
        The decision "label": the only column with a label's name, or "".
    """
    if explicit := _decide_explicitly("label", table, options.label, stored_decisions):
        return explicit
    # These names are diagnoses, whose numeric codes are no regression target.
    candidates = [] if options.task == "regression" else _find_columns(table, LABEL_NAMES)
    require(
        len(candidates) == 1 or not (candidates or is_required),
        f"{table.source}: name the column to predict with `label`. "
        f"It could be {format_items(candidates or list(table.cells.columns), 25)}.",
    )
    if not candidates:
        return Decision("label", "", "no column has a label's name")
    return Decision("label", candidates[0], "the only column with a label's name")


def decide_site_column(
    table: Table, options: CohortOptions, stored_decisions: Sequence[Decision]
) -> Decision:
    """Decide which column names the sites.

    Args:
        table: The table.
        options: Gives `site_column`.
        stored_decisions: The decisions of a run.

    Returns:
        The decision "site_column", whose value may be "".

    Raises:
        InputError: If neither of two columns with a site's name subdivides the other.
    """
    name = "site_column"
    if explicit := _decide_explicitly(name, table, options.site_column, stored_decisions):
        return explicit
    candidates = _find_columns(table, SITE_NAMES)
    if not candidates:
        return Decision(name, "", "no column has a site's name")
    first, *others = (table.cells[column].map(normalize_label) for column in candidates)
    require(
        all(_determines(first, other) or _determines(other, first) for other in others),
        f"{table.source}: the columns {format_items(candidates)} group the rows differently. "
        "Name the sites' column with `site_column`.",
    )
    alternatives = f", before {format_items(candidates[1:])}" if others else ""
    return Decision(name, candidates[0], f"by its name{alternatives}")


def decide_group_column(table: Table, options: CohortOptions, id_column: str) -> Decision | None:
    """Resolve the column of families, or point out one that is not used.

    Args:
        table: The table.
        options: Gives `group_column`.
        id_column: The column of participant IDs.

    Returns:
        The decision "group_column", or None if there is nothing to report.
    """
    if options.group_column:
        return Decision("group_column", get_column_name(table, options.group_column), "given")
    for name, column in table.cells.items():
        if _FAMILY_NAME.fullmatch(normalize_column_name(name)) and not _determines(
            column, table.cells[id_column]
        ):
            reason = f"participants share values of {name}; if they are related, name it with"
            return Decision("group_column", "", f"{reason} `group_column`")
    return None


def is_visit_column(column: str, *key_columns: str | None) -> bool:
    """Return whether `column` is one of `key_columns`, or has the name of a visit's column."""
    keys = map(normalize_column_name, SESSION_NAMES)
    return column in key_columns or normalize_column_name(column) in keys
