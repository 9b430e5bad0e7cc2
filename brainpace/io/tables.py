"""Reading users' tables as text, and writing tables whose text is never run as a formula."""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd
from jaxtyping import Float

from brainpace.errors import InputError, format_items, require
from brainpace.io.files import write_text

MAX_ROWS = 200_000
MAX_BYTES = 2**30
MISSING = {"", "n/a", "na", "nan", "#n/a", "null", ".", "-", "?", "-9999", "-9999.0"}
"""Casefolded cells that are missing in every column of every table."""
SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z/0]+[!?]|N/A|NV)|Err:\d+")
"""Cells such as #DIV/0!, #NAME? and #WERT!."""
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_FORMULA = r"^(?='*(?:[=@\t\r]|[+-](?![\d.]+(?:[eE][+-]?\d+)?$)))"
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(?:[ '’]\d{3})+(?:[.,]\d+)?")
_OTHER_SEPARATOR = {".": ",", ",": "."}
# For each decimal separator: numbers with thousands separators, and numbers that prove it.
_GROUPED_NUMBERS = {
    decimal: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+(?:[{decimal}]\d+)?")
    for decimal, thousands in _OTHER_SEPARATOR.items()
}
_DECIMAL_EVIDENCE = {
    decimal: re.compile(
        rf"^(?!{_AMBIGUOUS_NUMBER.pattern}$)(?=.*[.,])"
        rf"(?:[+-]?\d*[{decimal}]\d+(?:[eE][+-]?\d+)?|{grouped.pattern})$",
        re.MULTILINE,
    )
    for decimal, grouped in _GROUPED_NUMBERS.items()
}


def normalize_column_name(name: str) -> str:
    """Return the comparison key of the column `name`: no case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


@dataclass(frozen=True, eq=False)
class Table:
    """A user's table.

    Attributes:
        cells: The cells, indexed by row number in the source.
        source: The name that error messages use for the table.
        decimal_separator: "." or "," if the whole table determines it, and otherwise "".
        row_names: The first column, if it has no header, as R and pandas write it.
    """

    cells: pd.DataFrame
    source: str = "The table"
    decimal_separator: str = ""
    row_names: pd.Series | None = None

    def take(self, indices: np.ndarray) -> "Table":
        """Return the rows at `indices`, shape (n,), without the row names."""
        return replace(self, cells=self.cells.iloc[indices], row_names=None)

    @cached_property
    def columns_by_key(self) -> dict[str, list[str]]:
        """The column names under each value of `normalize_column_name`."""
        columns: dict[str, list[str]] = {}
        for name in self.cells.columns:
            columns.setdefault(normalize_column_name(name), []).append(name)
        return columns


def read_text(path: Path) -> str:
    """Return the text of the file at `path`, which is UTF-8, UTF-16 or Windows-1252."""
    require(path.is_file(), f"{path}: there is no such file.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of 1 GiB for text.")
    # A high threshold, since tables of codes and numbers do not resemble prose.
    matches = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=10)
    # Valid UTF-8 is never an accident, except as UTF-16 without a BOM, which has null bytes.
    utf_8 = (m for m in matches if "utf_8" in m.could_be_from_charset and b"\0" not in m.raw)
    text = next(utf_8, matches.best())
    require(text is not None, f"{path} is not text. Save it as CSV in UTF-8.")
    return str(text)


def choose_delimiter(lines: Sequence[str], candidates: str = "\t;,|") -> str | None:
    """Detect the delimiter of a text table.

    Args:
        lines: The lines of the table.
        candidates: The possible delimiters, the preferred one first.

    Returns:
        The delimiter that splits the most lines into equally many cells, or None if none occurs.
    """

    def count_consistent_lines(delimiter: str) -> int:
        widths = Counter(len(row) for row in csv.reader(lines[:200], delimiter=delimiter))
        return max((count for width, count in widths.items() if width > 1), default=0)

    delimiter = max(candidates, key=count_consistent_lines)
    return delimiter if count_consistent_lines(delimiter) else None


def _read_sheet_rows(path: Path) -> list[list[str]]:
    """Read the first sheet that has cells. Cells of the error type become empty."""
    require(path.is_file(), f"{path}: there is no such file.")
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False)
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .xlsx workbook ({error}). Save it as CSV.") from error
    return next((s.fillna("").to_numpy().tolist() for s in sheets.values() if s.size), [])


def _read_text_rows(path: Path) -> tuple[list[list[str]], str]:
    """Return the rows of a text table, and its delimiter."""
    lines = io.StringIO(read_text(path).rstrip("\x1a"), newline=None).readlines()
    try:
        delimiter = choose_delimiter(lines) or ","
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)), delimiter
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}). Look for an open quote.") from error


def _find_decimal_separators(text: str) -> list[str]:
    """List the decimal separators that an unambiguous number in the lines of `text` uses."""
    return [mark for mark, pattern in _DECIMAL_EVIDENCE.items() if pattern.search(text)]


def _infer_decimal_separator(rows: list[list[str]], delimiter: str) -> str:
    """Decide the decimal separator from all cells; return "" if they conflict or do not tell."""
    text = "\n".join("\n".join(row) for row in rows)
    if "," not in text and _DECIMAL_EVIDENCE["."].search(text):
        return "."
    separators = _find_decimal_separators(text)
    if not separators and delimiter == ";" and re.search(r"\d,\d", text):
        return ","
    return separators[0] if len(separators) == 1 else ""


def read_table(path: Path, header_hints: Collection[str] = (), allow_empty: bool = False) -> Table:
    """Read a CSV, TSV or .xlsx table as text.

    Args:
        path: The file.
        header_hints: The header is the first row that has one of these names, or else the first
            row that is more than half full.
        allow_empty: Whether a table may have no rows.

    Returns:
        The table. Cells are stripped, and those in `MISSING` are empty. The index holds the row
        numbers that an editor shows.

    Raises:
        InputError: If the file is not a table.
    """
    is_workbook = path.suffix.lower() == ".xlsx"
    raw_rows, delimiter = (_read_sheet_rows(path), "") if is_workbook else _read_text_rows(path)
    require(len(raw_rows) <= MAX_ROWS, f"{path} is over the limit of {MAX_ROWS:,} rows.")
    stripped = ([cell.strip().strip("\u200b\ufeff") for cell in row] for row in raw_rows)
    rows = {n: row for n, row in enumerate(stripped, 1) if any(row) and row[0][:2] != "# "}
    if allow_empty and len(rows) < 2:
        return Table(pd.DataFrame(), str(path))
    require(len(rows) > 1, f"{path} has no rows below a header.")
    cell_counts = {number: len(row) - row.count("") for number, row in rows.items()}
    max_count = max(cell_counts.values())
    candidates = [number for number in rows if 2 * cell_counts[number] > max_count][:50]
    hints = {normalize_column_name(hint) for hint in header_hints} - {""}
    header_number = next(
        (n for n in candidates if hints and hints & set(map(normalize_column_name, rows[n]))),
        candidates[0],
    )
    header = rows[header_number]
    body = {n: row for n, row in rows.items() if n > header_number and row != header}
    require(body or allow_empty, f"{path} has no rows below a header.")
    long_rows = [number for number, row in body.items() if any(row[len(header) :])]
    require(
        not long_rows,
        f"{path}, row {format_items(long_rows)}: more cells than the header has. "
        f"Put quotes around any cell that contains '{delimiter}'.",
    )
    values = [
        ["" if cell.casefold() in MISSING else cell for cell in row[: len(header)]]
        + [""] * (len(header) - len(row))
        for row in body.values()
    ]
    cells = pd.DataFrame(values, list(body), header, dtype=object)
    return Table(
        cells.loc[:, [bool(name) for name in header]],
        str(path),
        "." if is_workbook else _infer_decimal_separator(values, delimiter),
        cells.iloc[:, 0] if not header[0] and cells.iloc[:, 0].any() else None,
    )


def find_column(table: Table, names: Sequence[str]) -> str | None:
    """Look up a column, ignoring case, spaces and punctuation.

    Args:
        table: The table.
        names: The names to try, in order.

    Returns:
        The table's spelling of the first of `names` that it has, or None.

    Raises:
        InputError: If several columns have that name.
    """
    for name in names:
        matches = table.columns_by_key.get(normalize_column_name(name), [])
        if matches.count(name) == 1:
            return name
        require(
            len(matches) < 2,
            f"{table.source} has {len(matches)} columns called {name!r}. "
            "Rename or remove all but one.",
        )
        if matches:
            return matches[0]
    return None


def get_column_name(table: Table, name: str) -> str:
    """Return the spelling of the column `name` in `table`; raise `InputError` if it is absent."""
    column = find_column(table, [name])
    if column is None:
        raise InputError(
            f"{table.source} has no column {name!r}. "
            f"Its columns are {format_items(list(table.cells.columns), 25)}."
        )
    return column


def _normalize_numbers(cells: list[str], table_separator: str) -> list[str]:
    """Rewrite one column's numbers with a decimal point and no thousands separator.

    A number such as 1,234 follows its column, or else its table. If neither tells, it is returned
    in a form that does not parse.
    """
    text = "\n".join(cells)
    if table_separator == "." and not re.search(r"[^\n\d.eE+-]", text, re.ASCII):
        return cells
    cells = [unicodedata.normalize("NFKC", cell).replace("−", "-") for cell in cells]
    cells = [re.sub("[ '’]", "", c) if _SPACED_NUMBER.fullmatch(c) else c for c in cells]
    separators = _find_decimal_separators("\n".join(cells))
    separator = separators[0] if len(separators) == 1 else table_separator
    # 1.210 beside 850 may be 1210.
    has_hundreds = any(re.fullmatch(r"[1-9]\d\d", cell) for cell in cells)

    def normalize_number(cell: str) -> str:
        if SPREADSHEET_ERROR.fullmatch(cell):
            return ""
        if _AMBIGUOUS_NUMBER.fullmatch(cell):
            if not separator:
                return "ambiguous" if "," in cell or has_hundreds else cell
            decimal = separator
        else:
            decimal = next((m for m, p in _GROUPED_NUMBERS.items() if p.fullmatch(cell)), "")
        return (cell.replace(_OTHER_SEPARATOR[decimal], "") if decimal else cell).replace(",", ".")

    return [normalize_number(cell) for cell in cells]


def parse_numeric_column(
    table: Table, name: str, strict: bool = True
) -> Float[np.ndarray, " rows"]:
    """Convert a column to numbers, with the decimal and thousands separators of its table.

    Args:
        table: The table.
        name: The column.
        strict: Whether a cell that is not a number is an error, or else NaN.

    Returns:
        The values, NaN where a cell is empty or a spreadsheet's error, shape (n_rows,).

    Examples:
        >>> cells = pd.DataFrame({"volume": ["1.210", "850,5", "#DIV/0!"]})
        >>> parse_numeric_column(Table(cells), "volume").tolist()
        [1210.0, 850.5, nan]
    """
    column = table.cells[get_column_name(table, name)]
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan)
    cells = [str(cell) for cell in column.to_numpy(object, na_value="")]
    texts = np.array(_normalize_numbers(cells, table.decimal_separator), object)
    values = np.asarray(pd.to_numeric(texts, errors="coerce"), float)
    invalid = np.flatnonzero(~np.isfinite(values) & (texts != ""))
    if strict and len(invalid):
        cause = ", whose separator could mark decimals or thousands"
        raise InputError(
            f"{table.source}, row {table.cells.index[invalid[0]]}: {name} is "
            f"{cells[invalid[0]]!r}{cause if texts[invalid[0]] == 'ambiguous' else ''}. "
            "Write a plain number such as 1234.5, or leave it empty."
        )
    return np.where(np.isfinite(values), values, np.nan)


def _replace_text(frame: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    """Apply `re.sub` to the header and to every cell of the text columns."""
    frame = frame.rename(columns=lambda name: re.sub(pattern, replacement, str(name)))
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        changes = {text: re.sub(pattern, replacement, str(text)) for text in frame[name].unique()}
        frame[name] = frame[name].map(changes)
    return frame


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` to `path` atomically. Text that a spreadsheet would run gets an apostrophe."""
    write_text(path, _replace_text(frame, _FORMULA, "'").to_csv(index=False, lineterminator="\n"))


def read_csv(path: Path) -> pd.DataFrame:
    """Return the cells of the file that `write_csv` wrote to `path`, as text."""
    frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    return _replace_text(frame, "^'" + _FORMULA[1:], "")
