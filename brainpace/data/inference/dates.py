"""The times of visits and scans: calendar dates, or days since entry."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from brainpace.errors import InputError
from brainpace.io.tables import Table, parse_numeric_column

DAY_LABEL = re.compile(r"(?:.*[_-])?d(\d{4,5})")
"""OASIS-3's days since entry, as in "OAS30001_UDSb4_d0339"."""
# A spreadsheet's day numbers, from 1982 to 2064.
_SERIAL_DATE = re.compile(r"[3-5]\d{4}(?:[.,]\d+)?")
_SERIAL_DATE_OF_EPOCH = 25569
_FORMATS = ["%Y/%m/%d", "%Y%m%d", "%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y"]
_FORMATS += ["%d/%b/%Y", "%d/%b/%y", "%d%b%Y", "%b/%d/%Y", "%d/%B/%Y", "%B/%d/%Y"]


class VisitTimes(NamedTuple):
    """The time of each row of a table.

    Attributes:
        days: Days since an origin, NaN if missing, shape (n_rows,).
        origin: "date" for 1970-01-01, or "entry" for each participant's entry into the study.
    """

    days: Float[np.ndarray, " rows"]
    origin: Literal["date", "entry"]


def parse_dates(texts: Sequence[str], locate: Callable[[int], str]) -> Float[np.ndarray, " dates"]:
    """Parse dates in the one format that fits all of them.

    Args:
        texts: The dates, "" where missing. A time of day is ignored.
        locate: Gives the location of `texts[index]` for an error message.

    Returns:
        Days since 1970-01-01, NaN where missing, shape (n,).

    Raises:
        InputError: If no format fits, or two that fit give different dates.
    """
    if any(texts) and all(map(_SERIAL_DATE.fullmatch, filter(None, texts))):
        return np.array([float(text[:5] or "nan") for text in texts]) - _SERIAL_DATE_OF_EPOCH
    dates = pd.Series(texts, dtype=object).str.replace(r"[ T]\d+:.*", "", regex=True)
    dates = dates.str.replace(r"[-_., ]+", "/", regex=True)
    readings = [
        (pd.to_datetime(dates, format=form, errors="coerce") - pd.Timestamp(0)).dt.days.to_numpy(
            float, na_value=np.nan
        )
        for form in _FORMATS
    ]
    failures = [np.isnan(days) & (dates != "").to_numpy() for days in readings]
    fitting = [days for days, failed in zip(readings, failures, strict=True) if not failed.any()]
    if fitting:
        is_invalid = (np.nan_to_num(fitting) != np.nan_to_num(fitting[0])).any(0)
    else:
        is_invalid = min(failures, key=np.count_nonzero)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        cause = (
            "could be day-first or month-first" if fitting else "fits no format of the other dates"
        )
        raise InputError(
            f"{locate(index)}: the date {texts[index]!r} {cause}. Write dates as YYYY-MM-DD, or "
            'do not match by date, with `date_column="none"`.'
        )
    return fitting[0]


def get_time_origin(table: Table, column: str) -> Literal["date", "entry"]:
    """Return whether `column` of `table` holds calendar dates or days since entry."""
    cells = [cell for cell in table.cells[column] if cell]
    if "day" in column.casefold() and all(re.fullmatch(r"-?\d{1,5}([.,]\d+)?", c) for c in cells):
        return "entry"
    return "entry" if cells and all(map(DAY_LABEL.fullmatch, cells)) else "date"


def parse_visit_times(table: Table, column: str) -> VisitTimes:
    """Parse a column of visit times.

    Args:
        table: The table.
        column: A column of dates, of labels such as "d0339", or of days with "day" in its name.

    Returns:
        The time of each row.
    """
    cells = list(table.cells[column])
    if get_time_origin(table, column) == "date":
        days = parse_dates(cells, lambda index: f"{table.source}, row {table.cells.index[index]}")
        return VisitTimes(days, "date")
    labels = [DAY_LABEL.fullmatch(cell) for cell in cells]
    if any(labels):
        return VisitTimes(np.array([float(m[1]) if m else np.nan for m in labels]), "entry")
    return VisitTimes(parse_numeric_column(table, column), "entry")


def find_nearest(
    indices: Sequence[int], days: Float[np.ndarray, " rows"], day: float, max_gap_days: int
) -> int | None:
    """Select the row that is nearest in time, and of two the earlier.

    Args:
        indices: The candidate rows.
        days: The time of every row, NaN if missing, shape (n_rows,).
        day: The time to be matched.
        max_gap_days: The maximum distance.

    Returns:
        One of `indices`, or None if none is near enough.
    """
    near = [index for index in indices if abs(days[index] - day) <= max_gap_days]
    return min(near, key=lambda index: (abs(days[index] - day), days[index]), default=None)
