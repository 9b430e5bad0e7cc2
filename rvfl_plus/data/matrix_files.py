"""Reading a matrix from text, .npy or .mat, without its header and index columns."""

import csv
import math
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from brainpace.errors import InputError, require
from brainpace.io.tables import MISSING, choose_delimiter, normalize_column_name, read_text

MAX_VALUE_COUNT = 2**25
TIME_INDEX_NAME = re.compile(
    r"(t|tr|time(point|stamp|s|sec|seconds)?|tp|vol(ume)?|frame|subbrick)(index|number)?"
)
"""Matches the normalized name of a column that counts time points."""
_INDEX_NAME = re.compile(rf"|node|index|unnamed\d*|level\d|{TIME_INDEX_NAME.pattern}")
_COMMENT = re.compile(r'[ "]*#(?!N/A|NAME\?|[A-Z/0]+!)')  # Not a spreadsheet error, as #DIV/0!.
_MAX_INDEX_COUNT = 3


class NamedMatrix(NamedTuple):
    """The numbers of a file, and the labels around them.

    Attributes:
        values: The numbers, shape (rows, columns).
        column_names: The header, or () if there is none.
        row_names: The text label of each row, or () if there are none.
        index_names: The names of the index and label columns that were removed.
    """

    values: Float[np.ndarray, "rows columns"]
    column_names: tuple[str, ...] = ()
    row_names: tuple[str, ...] = ()
    index_names: tuple[str, ...] = ()


def _parse_number(cell: str) -> float:
    cell = cell.strip().strip('"').replace(",", ".").replace("−", "-")
    return math.nan if cell.casefold() in MISSING else float(cell)


def _is_number(cell: str) -> bool:
    try:
        _parse_number(cell)
    except ValueError:
        return False
    return True


def _split_line(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None and '"' not in line:
        return line.split()
    line = line if delimiter else line.strip()
    rows = csv.reader([line], delimiter=delimiter or " ", skipinitialspace=not delimiter)
    return [cell.strip() for cell in next(rows)]


def _parse_lines(
    path: Path, lines: dict[int, str], delimiter: str | None, width: int, columns: list[int]
) -> np.ndarray:
    """Parse `columns` of `lines`, which are keyed by line number and have `width` cells."""
    # Missing values, labels and decimal commas take the slow path, which can name a bad line.
    with suppress(ValueError):
        values = np.loadtxt(
            map(str.rstrip, lines.values()), delimiter=delimiter, comments=None, ndmin=2
        )
        if values.shape[1] == width == len(columns):
            return values
    rows = []
    for line_number, line in lines.items():
        cells = _split_line(line, delimiter)
        require(
            len(cells) >= width and not any(cells[width:]),
            f"{path}, line {line_number}: {len(cells)} values, where other lines have {width}.",
        )
        try:
            rows.append([_parse_number(cells[column]) for column in columns])
        except ValueError as error:
            raise InputError(
                f"{path}, line {line_number}: {error}. Write n/a for a missing value."
            ) from error
    return np.array(rows)


def _is_data_line(cells: list[str]) -> bool:
    """A majority of numbers suffices, so that a corrupt first row is an error, not a header."""
    filled = [cell for cell in cells[1:] if cell] or cells[:1]
    is_triangle_row = not any(cells[2:]) and _is_number(filled[-1])
    return is_triangle_row or 2 * sum(map(_is_number, filled)) > len(filled)


def _read_text_matrix(path: Path) -> NamedMatrix:
    all_lines = enumerate(read_text(path).rstrip("\x1a").splitlines(), 1)
    lines = {number: line for number, line in all_lines if line.strip(" \t,;")}
    line_numbers = [number for number, line in lines.items() if not _COMMENT.match(line)]
    require(len(line_numbers) > 2, f"{path} has fewer than three lines of numbers.")
    sample = [lines[number] for number in line_numbers[len(line_numbers) // 2 :][:3]]
    delimiter = choose_delimiter(sample, "\t;,")
    sample_rows = [_split_line(line, delimiter) for line in sample]
    width = max(map(len, sample_rows))

    first_rows = ((number, _split_line(lines[number], delimiter)) for number in line_numbers[:50])
    start = next((n for n, row in first_rows if 2 * len(row) >= width and _is_data_line(row)), 0)
    require(start, f"{path} has no rows of numbers: it is not a time series or a matrix.")
    body = {number: lines[number] for number in line_numbers[line_numbers.index(start) :]}
    previous = [line for number, line in lines.items() if number < start][-1:]
    header = [
        cell.lstrip("#").strip() for line in previous for cell in _split_line(line, delimiter)
    ]
    # DPABI and spreadsheets end lines with a delimiter. A triangle fills its first or last line.
    end_rows = [_split_line(lines[number], delimiter) for number in (start, line_numbers[-1])]
    while not any("".join(row[width - 1 : width]) for row in [*sample_rows, *end_rows, header]):
        width -= 1
    header = header[:width] if not any(header[width:]) else []
    header = [""] * (len(header) == width - 1 > 1) + header
    header = header if len(header) == width and sum(map(bool, header)) >= width - 1 else []

    text_columns = [
        column
        for column in range(width)
        if not any(_is_number("".join(row[column : column + 1])) for row in sample_rows)
    ]
    columns = [column for column in range(width) if column not in text_columns]
    require(len(text_columns) <= _MAX_INDEX_COUNT, f"{path} has {len(text_columns)} text columns.")
    values = _parse_lines(path, body, delimiter, width, columns)
    text_rows = [_split_line(line, delimiter) for line in body.values()] if text_columns else []
    labels = ([row[column] for row in text_rows] for column in text_columns)
    return NamedMatrix(
        values,
        tuple(header[column] for column in columns if header),
        tuple(max(labels, key=lambda names: len(set(names)), default=())),
        tuple(header[column] for column in text_columns if header),
    )


def _find_index_columns(values: np.ndarray) -> list[int]:
    """Find the columns that count rows, or give their times or their integer labels."""
    # Signals do not increase in every step; if many columns do, the rows differ in their means.
    increasing = np.flatnonzero((values[1:] > values[:-1]).all(0))
    columns = []
    for column in increasing if len(increasing) <= _MAX_INDEX_COUNT or len(values) < 5 else ():
        steps = np.diff(values[:, column])
        is_uniform = len(values) >= 5 and np.allclose(steps, steps[0], 1e-3, 0)
        is_counter = len(values) >= 3 and (steps == 1).all()
        if is_uniform or is_counter or (column == 0 and len(values) >= 20):
            columns.append(int(column))
    first, second = values[:, 0], values[:, min(1, values.shape[1] - 1)]
    are_labels = len(first) >= 3 and (first == first.round()).all() and np.isfinite(first).all()
    if are_labels and len(set(first)) == len(first) and (second != second.round()).any():
        columns.append(0)
    return columns


def _remove_indices(matrix: NamedMatrix) -> NamedMatrix:
    """Turn a first row of labels into the header, and remove index columns."""
    values, column_names, row_names, index_names = matrix
    # The corner cell is skipped, because it can be the header of an index column.
    if not column_names and 0 in _find_index_columns(values[:, 1:].T):
        column_names = tuple(f"{label:.12g}" for label in values[0])
        values, row_names = values[1:], row_names[1:]
    indices = set(_find_index_columns(values))
    for column, name in enumerate(column_names[:_MAX_INDEX_COUNT]):
        if column not in indices and not _INDEX_NAME.fullmatch(normalize_column_name(name)):
            break
        indices.add(column)
    if not indices:
        return NamedMatrix(values, column_names, row_names, index_names)
    return NamedMatrix(
        np.delete(values, list(indices), 1),
        tuple(name for column, name in enumerate(column_names) if column not in indices),
        row_names,
        index_names + tuple(name for column, name in enumerate(column_names) if column in indices),
    )


def _align_labeled_rows(matrix: NamedMatrix) -> NamedMatrix:
    """If rows have the columns' names, keep those rows only, in the columns' order."""
    names = matrix.column_names
    if not names or len(set(names)) < len(names) or not set(names) <= set(matrix.row_names):
        return matrix
    rows = [matrix.row_names.index(name) for name in names]
    return matrix._replace(values=matrix.values[rows], row_names=names)


def _validate_shape(path: Path, shape: tuple[int, ...]) -> None:
    require(len(shape) == 2 and min(shape) > 1, f"{path} must hold a matrix, not shape {shape}.")
    require(
        math.prod(shape) <= MAX_VALUE_COUNT,
        f"{path} has shape {shape}, over the limit of {MAX_VALUE_COUNT:,} values.",
    )


def _read_matlab_matrix(path: Path) -> np.ndarray:
    from scipy.io import loadmat, matlab, whosmat

    try:
        shapes = {
            name: shape
            for name, shape, kind in whosmat(path)
            if kind in ("double", "single") and min(shape) > 1
        }
    except NotImplementedError as error:
        raise InputError(
            f"{path} is a MATLAB 7.3 file. Save it with -v7, or use the .txt."
        ) from error
    except matlab.MatReadError as error:
        raise ValueError(error) from error
    require(len(shapes) == 1, f"{path} must hold one matrix, but has {list(shapes) or 'none'}.")
    [(name, shape)] = shapes.items()
    _validate_shape(path, shape)
    return loadmat(path, variable_names=[name])[name]


def read_matrix(path: Path) -> NamedMatrix:
    """Read a time series or a connectivity matrix. Nothing in the file is executed.

    Args:
        path: A .npy file, a .mat file up to version 7, or delimited text.

    Returns:
        The float64 values as they are stored, without index columns, and their labels.

    Raises:
        InputError: If the file is unreadable, or does not hold one matrix of real numbers.
    """
    try:
        match path.suffix.lower():
            case ".npy":
                matrix = NamedMatrix(np.lib.format.open_memmap(path, "r"))
            case ".mat":
                matrix = NamedMatrix(_read_matlab_matrix(path))
            case _:
                matrix = _read_text_matrix(path)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, IndexError, csv.Error, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy or export it again.") from error
    _validate_shape(path, matrix.values.shape)
    require(matrix.values.dtype.kind in "uif", f"{path} does not hold real numbers.")
    matrix = _remove_indices(matrix._replace(values=np.array(matrix.values, float)))
    _validate_shape(path, matrix.values.shape)
    return _align_labeled_rows(matrix)
