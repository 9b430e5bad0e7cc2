"""Joining tables by participant and visit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from brainpace.data.decisions import Decision
from brainpace.data.identifiers import normalize_participant_id, normalize_visit
from brainpace.data.inference.columns import LABEL_NAMES, SESSION_NAMES
from brainpace.data.inference.dates import find_nearest, get_time_origin, parse_visit_times
from brainpace.data.labels import normalize_label
from brainpace.data.options import CohortOptions
from brainpace.errors import format_items, require
from brainpace.io.tables import Table, find_column, parse_numeric_column, read_table


class KeyedTable(NamedTuple):
    """A table and the columns that identify its rows. A column that it lacks is None.

    Attributes:
        table: The table, with missing-value codes emptied.
        id_column: The column of participant IDs.
        session_column: The column of visits.
        date_column: The column of dates or of days since entry.
        row_key_columns: Other columns whose names say that they are identifiers.
        decisions: How the columns and the codes were decided.
    """

    table: Table
    id_column: str | None
    session_column: str | None
    date_column: str | None
    row_key_columns: tuple[str, ...]
    decisions: tuple[Decision, ...]


def join_bids_sessions(table: Table, path: Path, id_column: str) -> Table:
    """Expand a BIDS participants.tsv to one row for each session.

    Args:
        table: The table.
        path: Its file, beside which "sub-X/sub-X_sessions.tsv" files may lie.
        id_column: The column of participant IDs.

    Returns:
        The joined table. A participant whose sessions file is absent or empty keeps one row.
    """
    if path.name != "participants.tsv" or find_column(table, SESSION_NAMES):
        return table
    sessions = {
        normalize_participant_id(file.parent.name): read_table(
            file, SESSION_NAMES, allow_empty=True
        ).cells.to_dict("records")
        for file in sorted(path.parent.glob("sub-*/sub-*_sessions.tsv"))
    }
    if not sessions:
        return table
    row_numbers, records = [], []
    for row_number, row in zip(table.cells.index, table.cells.to_dict("records"), strict=True):
        for session in sessions.get(normalize_participant_id(row[id_column])) or [{}]:
            row_numbers.append(row_number)
            records.append({**row, **session, id_column: row[id_column]})
    return replace(table, cells=pd.DataFrame(records, row_numbers, dtype=object).fillna(""))


def _find_label_column(table: Table, options: CohortOptions) -> str | None:
    """Return the column of `table` that could be the label."""
    return find_column(table, [options.label] if options.label else LABEL_NAMES)


def _get_participant_keys(base: KeyedTable, other: KeyedTable) -> tuple[list[str], list[str]]:
    """Return both tables' participants, from a column that both have if there is one."""
    names = [base.id_column, other.id_column, *base.row_key_columns]
    shared = [
        name
        for name in filter(None, names)
        if find_column(base.table, [name]) and find_column(other.table, [name])
        if name.casefold() != "id"
    ]
    first, second = (
        list(
            map(
                normalize_participant_id, t.table.cells[find_column(t.table, shared) or t.id_column]
            )
        )
        for t in (base, other)
    )
    return first, second


def _pair_rows(
    base: KeyedTable, other: KeyedTable, options: CohortOptions
) -> tuple[list[list[int]], str]:
    """Return the rows of `other` that belong to each row of `base`, and the rule."""
    base_keys, other_keys = _get_participant_keys(base, other)
    by_participant = defaultdict(list)
    for index, key in enumerate(other_keys):
        by_participant[key].append(index)
    candidates = [by_participant[key] if key else [] for key in base_keys]
    origins = {t.date_column and get_time_origin(t.table, t.date_column) for t in (base, other)}
    if base.session_column and other.session_column and origins != {"entry"}:
        visits = [normalize_visit(cell) for cell in other.table.cells[other.session_column]]
        pairs = []
        for indices, cell in zip(candidates, base.table.cells[base.session_column], strict=True):
            visit = normalize_visit(cell)
            rows = [index for index in indices if visits[index] == visit]
            # ADNI records some baseline scores, such as the MMSE, at the screening visit.
            screening = [index for index in indices if visit == "m_0" and visits[index] == "sc"]
            pairs.append(rows or screening)
        return pairs, "participant and visit" + (", with sc for bl" if "sc" in visits else "")
    if base.date_column and other.date_column and len(origins) == 1:
        days = parse_visit_times(other.table, other.date_column).days
        pairs = []
        base_days = parse_visit_times(base.table, base.date_column).days
        for indices, day in zip(candidates, base_days, strict=True):
            nearest = find_nearest(indices, days, day, options.max_gap_days)
            pairs.append([i for i in indices if nearest is not None and days[i] == days[nearest]])
        return pairs, f"participant and nearest visit within {options.max_gap_days} days"
    require(
        not (other.session_column or other.date_column) or max(map(len, candidates)) < 2,
        f"{other.table.source} has several visits of a participant, but shares neither visit "
        f"names nor dates with {base.table.source}. Name them with `session_column` or "
        "`date_column`.",
    )
    return candidates, "participant"


def _convert_decimals(table: Table, name: str, separator: str) -> list[str]:
    """Return a column, with its numbers rewritten for a table that uses `separator`."""
    cells = list(table.cells[name])
    if separator == table.decimal_separator:
        return cells
    values = parse_numeric_column(table, name, strict=False)
    return [
        repr(float(value)).replace(".", separator or ".")
        if np.isfinite(value) and {".", ","} & set(cell)
        else cell
        for cell, value in zip(cells, values, strict=True)
    ]


def _add_absent_participants(base: KeyedTable, other: KeyedTable) -> KeyedTable:
    """Append a row to `base` for each participant whom only `other` has."""
    base_keys, other_keys = _get_participant_keys(base, other)
    absent = other.table.cells[~np.isin(other_keys, ["", *base_keys])]
    key_cells = {
        name: absent[find_column(other.table, [name]) or other.id_column]
        for name in filter(None, [base.id_column, *base.row_key_columns])
    }
    cells = pd.concat([base.table.cells, pd.DataFrame(key_cells)]).fillna("")
    return base._replace(table=replace(base.table, cells=cells))


def _list_conflicts(value_sets: Sequence[set[str]]) -> list[int]:
    """List the indices of the sets that have several values, apart from spelling and ""."""
    return [
        index
        for index, values in enumerate(value_sets)
        if len(values) > 1 and len(set(map(normalize_label, values)) - {""}) > 1
    ]


def _join_pair(
    base: KeyedTable, other: KeyedTable, options: CohortOptions
) -> tuple[Table, Decision]:
    """Add the columns of `other` to the rows of `base`."""
    pairs, rule = _pair_rows(base, other, options)
    require(
        any(pairs),
        f"No row of {other.table.source} matches a row of {base.table.source} by {rule}. "
        "Check `id_column` and `session_column`.",
    )
    path, label_column = Path(other.table.source), _find_label_column(other.table, options)
    cells, added, emptied, renamed = base.table.cells.copy(), {}, [], []
    # The time of a participant's only row is not the time of each visit.
    has_own_times = base.date_column or rule == "participant"
    skipped = [other.id_column, other.session_column, other.date_column if has_own_times else None]
    for name in other.table.cells.columns.drop_duplicates(keep=False):
        if name in skipped:
            continue
        source = _convert_decimals(other.table, name, base.table.decimal_separator)
        value_sets = [{source[index] for index in indices} for indices in pairs]
        joined = np.array([max(values, default="") for values in value_sets], object)
        conflicts = _list_conflicts(value_sets)
        joined[conflicts] = ""
        emptied += [name] if conflicts else []
        if not (existing := find_column(base.table, [name])):
            added[name] = joined
        elif differing := _list_conflicts(list(map(set, np.c_[cells[existing], joined]))):
            conflicts += differing
            renamed.append(f"{name} ({path.stem})")
            added[renamed[-1]] = joined
        else:
            cells[existing] = np.where(cells[existing] == "", joined, cells[existing])
        require(
            name != label_column or not conflicts,
            f"{base.table.source}, row {format_items(list(cells.index[conflicts]))}: "
            f"{path} gives a conflicting value of {name}. Correct the tables, or rename one "
            "column and name the other with `label`.",
        )
    notes = [f"{sum(map(bool, pairs))} of {len(pairs)} rows have a match"]
    notes += [f"{format_items(emptied)} is empty where repeated rows disagree"] if emptied else []
    notes += [f"differing columns are added as {format_items(renamed)}"] if renamed else []
    cells = pd.concat([cells, pd.DataFrame(added, cells.index, dtype=object)], axis=1)
    decision = Decision("join", f"{path.name} by {rule}", "; ".join(notes))
    return replace(base.table, cells=cells), decision


def join_tables(tables: Sequence[KeyedTable], options: CohortOptions) -> KeyedTable:
    """Join tables by participant and visit.

    The rows are those of the first table that has the label and visits, or else several visits of
    a participant, or else the label. The others are matched to it by visit name, by the nearest
    date, or by participant.

    Args:
        tables: The tables, each with an ID column.
        options: Gives `label` and `max_gap_days`.

    Returns:
        The joined table, with a decision "join" for each added table.
    """

    def rank_table(keyed: KeyedTable) -> tuple[bool, bool, bool]:
        has_label = _find_label_column(keyed.table, options) is not None
        has_visits = bool(keyed.session_column or keyed.date_column)
        is_longitudinal = has_visits and not keyed.table.cells[keyed.id_column].is_unique
        return has_label and has_visits, is_longitudinal, has_label

    base, *others = sorted(tables, key=rank_table, reverse=True) if len(tables) > 1 else tables
    for other in others:
        if _find_label_column(other.table, options):
            base = _add_absent_participants(base, other)
        table, decision = _join_pair(base, other, options)
        codes = [d for d in other.decisions if d.name in ("missing_values", "real_values")]
        date_column = base.date_column or find_column(table, [other.date_column or ""])
        base = base._replace(
            table=table, date_column=date_column, decisions=(*base.decisions, decision, *codes)
        )
    return base
