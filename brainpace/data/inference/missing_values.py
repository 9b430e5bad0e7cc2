"""Which numbers are codes for a missing value. Each column is decided from all of its cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from brainpace.data.decisions import Decision
from brainpace.data.labels import normalize_label
from brainpace.data.options import CohortOptions
from brainpace.io.tables import (
    SPREADSHEET_ERROR,
    Table,
    find_column,
    get_column_name,
    parse_numeric_column,
)

_ADNI_CODES = ("-1", "-4")
_SENTINELS = ("-99", "-999", "-9999", "-99999", "-999999", "-888", "-777", "-8888", "-7777")
CODES = frozenset({*_ADNI_CODES, *_SENTINELS, "999", "9999", "99999"})
"""The numbers that may be inferred to mean missing."""
_SPELLINGS = {
    code + suffix: code
    for code in CODES
    for suffix in ("", *(mark + "0" * count for mark in ".," for count in range(1, 7)))
}
# The IDs of ADNI and of AIBL, which has the same codes, as their tables and Clinica write them.
_ADNI_ID = re.compile(r"(?:sub-)?(?:ADNI)?_?\d{3}_?S_?\d{4,5}|(?:sub-)?AIBL\d+", re.IGNORECASE)
_SIGNED_NAME = re.compile(
    r"forget|learning|change|diff|delta|slope|pacc|days|(?<![a-z])z(?![a-z])|zscore"
    r"|adni_?(?:mem|ef|lan|vs)|phc_",
    re.IGNORECASE,
)


def is_adni_table(table: Table, id_column: str | None) -> bool:
    """Return whether the headers of `table`, or the IDs in `id_column`, are ADNI's or AIBL's."""
    keys = table.columns_by_key.keys()
    if "ptid" in keys or ("rid" in keys and keys & {"viscode", "viscode2"}):
        return True
    return id_column is not None and any(map(_ADNI_ID.fullmatch, table.cells[id_column]))


def _is_missing_code(code: str, name: str, values: np.ndarray, code_count: int) -> bool:
    """Decide one code in the column `name`, whose other numbers are `values`."""
    if code in _ADNI_CODES:
        if not (values < 0).any():
            return not _SIGNED_NAME.search(name)
        # A continuous signed score equals an integer repeatedly only where that is a code.
        is_continuous = (values % 1 != 0).mean() > 0.9
        return bool(is_continuous and code_count > max(Counter(values).values()))
    if not len(values):
        return code.startswith("-")
    if code.startswith("-") and values.min() >= 0:
        return True
    return bool(np.abs(values).max() < abs(float(code)) / 2)


def _infer_codes(
    table: Table, is_adni: bool, name_columns: Collection[str | None]
) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """Return, for each column, the candidate codes that are missing and those that are real."""
    missing: dict[str, set[str]] = defaultdict(set)
    real: dict[str, set[str]] = defaultdict(set)
    for name, column in zip(table.cells.columns, table.cells.to_numpy().T, strict=True):
        distinct = set(column)
        if errors := {c for c in distinct if c[:1] in "#E" and SPREADSHEET_ERROR.fullmatch(c)}:
            missing[name] |= errors
        codes = {_SPELLINGS[cell] for cell in distinct & _SPELLINGS.keys()}
        codes -= set() if is_adni else set(_ADNI_CODES)
        if not codes:
            continue
        others = [cell for cell in column if _SPELLINGS.get(cell) not in codes]
        other_cells = Table(pd.DataFrame({"x": others}, dtype=object), "", table.decimal_separator)
        values = parse_numeric_column(other_cells, "x", strict=False)
        for code in codes:
            count = sum(_SPELLINGS.get(cell) == code for cell in column)
            if name in name_columns and not code.startswith("-"):
                continue
            if _is_missing_code(code, name, values[np.isfinite(values)], count):
                missing[name].add(code)
            elif code.startswith("-"):
                real[name].add(code)
    return missing, real


def _format_codes(codes: dict[str, set[str]]) -> str:
    """Write codes as "-1 in MMSE | FAQ; -4 in MMSE"."""
    columns = defaultdict(list)
    for name, values in codes.items():
        for value in values:
            columns[value].append(name)
    return "; ".join(f"{code} in {' | '.join(columns[code])}" for code in sorted(columns))


def _parse_codes(decisions: Sequence[Decision], decision_name: str) -> list[tuple[str, str]]:
    """Invert `_format_codes`, as pairs of a column and a code. Each table has its own decision."""
    text = "; ".join(decision.value for decision in decisions if decision.name == decision_name)
    entries = [entry.partition(" in ") for entry in text.split("; ") if entry]
    return [(name, code) for code, _, names in entries for name in names.split(" | ")]


def _blank_cells(table: Table, codes: dict[str, set[str]]) -> tuple[Table, dict[str, set[str]]]:
    """Empty the cells that hold a code of their column; also return the codes that occurred."""
    values, occurring = table.cells.to_numpy(copy=True), defaultdict(set)
    for index, name in enumerate(table.cells.columns):
        by_key = {normalize_label(code): code for code in codes.get(name, ())}
        for cell in set(values[:, index]) if by_key else ():
            if code := by_key.get(normalize_label(cell)):
                occurring[name].add(code)
                values[values[:, index] == cell, index] = ""
    cells = pd.DataFrame(values, table.cells.index, table.cells.columns, dtype=object)
    return replace(table, cells=cells), occurring


def apply_missing_codes(
    table: Table,
    options: CohortOptions,
    id_column: str | None,
    name_columns: Collection[str | None] = (),
    stored_decisions: Sequence[Decision] = (),
) -> tuple[Table, list[Decision]]:
    """Empty the cells that hold a code for a missing value.

    A number such as -999 is a code where it is far from the column's other values. In ADNI's and
    AIBL's tables, -1 and -4 are codes except in a column of signed scores.

    Args:
        table: The table, as text.
        options: Gives `missing_values`.
        id_column: The column of participant IDs, in which no code is inferred.
        name_columns: Columns of sites or visits, in which a positive number is never a code.
        stored_decisions: The decisions of a run, which override the inference for its columns.

    Returns:
        The table, and the decisions "missing_values" and "real_values" if they apply.
    """
    codes: dict[str, set[str]] = defaultdict(set)
    real: dict[str, set[str]] = defaultdict(set)
    reason = "given by `missing_values`"
    if "adni" in options.missing_values and "ptid" in table.columns_by_key:
        cells = table.cells.mask(table.cells.isin(_ADNI_CODES).to_numpy(), "")
        table = replace(table, cells=cells)
    if "auto" in options.missing_values:
        is_adni = is_adni_table(table, id_column)
        codes, real = _infer_codes(table, is_adni, {id_column, *name_columns})
        reason = f"outside the column's other values{', or a code of ADNI' if is_adni else ''}"
        for name, code in _parse_codes(stored_decisions, "missing_values"):
            codes[name].add(code)
            real[name].discard(code)
        for name, code in _parse_codes(stored_decisions, "real_values"):
            codes[name].discard(code)
    for item in set(options.missing_values) - {"auto", "adni", "none"}:
        column, _, code = item.rpartition("=")
        names = [find_column(table, [column])] if column else set(table.cells.columns) - {id_column}
        for name in filter(None, names):
            codes[name].add(code)
            real[name].discard(normalize_label(code))
    table, occurring = _blank_cells(table, codes)
    decisions = [
        Decision("missing_values", _format_codes(occurring), reason),
        Decision("real_values", _format_codes(real), "the column has signed values"),
    ]
    return table, [decision for decision in decisions if decision.value]


def require_code_columns(table: Table, options: CohortOptions) -> None:
    """Raise `InputError` if `options.missing_values` names a column that `table` lacks."""
    for item in options.missing_values:
        if column := item.rpartition("=")[0]:
            get_column_name(table, column)
