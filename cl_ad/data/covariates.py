"""Table columns as inputs of a model. Their encoding is fitted to the training scans."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from brainpace.errors import format_items, require
from brainpace.io.files import Arrays
from brainpace.io.tables import Table, find_column, get_column_name, parse_numeric_column

_CATEGORY_SUFFIX = ":category"
_STORAGE_KEY = "covariate_encoding"
_MAX_CATEGORY_COUNT = 200
_MAX_DIGIT_CATEGORY_COUNT = 10
_MAX_USUAL_Z_SCORE = 6


def _read_categories(table: Table, name: str) -> np.ndarray:
    """Return each cell as case-folded text, or "" if it is missing. 1, 1.0 and "1" are equal."""
    cells = table.cells[get_column_name(table, name)].to_numpy(object, na_value="")
    texts = pd.Series([str(cell).strip().casefold() for cell in cells], dtype=object)
    return texts.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True).to_numpy(object)


class ColumnEncoding(NamedTuple):
    """The features of one column: (value - mean) / sd, or an indicator minus its mean.

    Attributes:
        name: The column.
        categories: The training categories; none for a numeric column.
        means: The training mean of the value, or of each category's indicator.
        sd: The training SD of the value; 1 for categories.
    """

    name: str
    categories: Sequence[str]
    means: Sequence[float]
    sd: float

    def encode(self, table: Table) -> Float[np.ndarray, "n features"]:
        """Encode the rows of `table`. A missing value or a new category gives NaN."""
        if not self.categories:
            return (parse_numeric_column(table, self.name)[:, None] - self.means) / self.sd
        indicators = _read_categories(table, self.name)[:, None] == np.array(
            self.categories, object
        )
        return np.where(indicators.any(1, keepdims=True), indicators - np.array(self.means), np.nan)


def _fit_column(table: Table, covariate: str) -> ColumnEncoding:
    name = get_column_name(table, covariate.removesuffix(_CATEGORY_SUFFIX))
    texts = _read_categories(table, name)
    texts = texts[texts != ""]
    require(len(texts), f"The `covariates` column {name!r} is empty in a training fold.")
    is_declared = covariate.endswith(_CATEGORY_SUFFIX) or table.cells[name].dtype == "category"
    # A column that is mostly numbers is numeric, so that a cell such as ">1700" is an error.
    numeric_count = np.isfinite(parse_numeric_column(table, name, strict=False)).sum()
    if not is_declared and 2 * numeric_count >= len(texts):
        values = parse_numeric_column(table, name)
        sd = float(np.nanstd(values)) if np.nanmin(values) < np.nanmax(values) else 1.0
        return ColumnEncoding(name, (), [float(np.nanmean(values))], sd)
    categories, counts = np.unique(texts, return_counts=True)
    # "3/4" and "1.5T" are categories, but many texts such as "72 y" are numbers with a unit.
    digit_texts = [text for text in categories if text.lstrip("+-<>")[:1].isdigit()]
    require(
        is_declared or len(digit_texts) <= _MAX_DIGIT_CATEGORY_COUNT,
        f"The `covariates` column {name!r} has values such as {format_items(digit_texts, 3)}. "
        f"Write plain numbers, or for categories name it {name}{_CATEGORY_SUFFIX}.",
    )
    require(
        len(categories) <= min(_MAX_CATEGORY_COUNT, max(2, len(texts) // 2)),
        f"The `covariates` column {name!r} has {len(categories)} categories in {len(texts)} scans, "
        f"such as {format_items(list(categories), 3)}. Merge them, or write plain numbers.",
    )
    return ColumnEncoding(name, categories.tolist(), (counts / len(texts)).tolist(), 1.0)


class CovariateEncoding(NamedTuple):
    """Maps table rows to features whose training mean is 0, which also stands for a missing value.

    Examples:
        >>> table = Table(pd.DataFrame({"age": [60, 80, None], "sex": ["F", "m", "M"]}))
        >>> CovariateEncoding.fit(table.take(np.arange(2)), ["age", "sex"]).encode(table).tolist()
        [[-1.0, 0.5, -0.5], [1.0, -0.5, 0.5], [0.0, -0.5, 0.5]]
    """

    columns: tuple[ColumnEncoding, ...]

    @classmethod
    def fit(cls, table: Table, covariates: Sequence[str]) -> "CovariateEncoding":
        """Fit the encoding.

        Args:
            table: The rows of the training scans.
            covariates: Column names, each with an optional suffix ":category".

        Returns:
            The encoding.

        Raises:
            InputError: If a column is absent or empty, or mixes numbers with text.
        """
        return cls(tuple(_fit_column(table, covariate) for covariate in covariates))

    @property
    def feature_count(self) -> int:
        """The number of features."""
        return sum(len(column.means) for column in self.columns)

    def encode(self, table: Table | None) -> Float[np.ndarray, "n features"]:
        """Encode the rows of `table` as float32 features, shape (n, feature_count).

        Raises:
            InputError: If `table` lacks a column, or has text in a numeric one.
        """
        absent = [c.name for c in self.columns if table is None or not find_column(table, [c.name])]
        require(
            not absent,
            f"The model needs the covariates {format_items(absent)}. Give a table that has them.",
        )
        assert table is not None
        features = np.hstack([column.encode(table) for column in self.columns])
        return np.nan_to_num(features).astype(np.float32)

    def describe_unusual_values(self, table: Table) -> list[str]:
        """Return a sentence for each column of `table` with missing, new or extreme values."""
        notes = []
        for column in self.columns:
            features, texts = column.encode(table), _read_categories(table, column.name)
            if (is_imputed := np.isnan(features[:, 0])).any():
                unknown = sorted(set(texts[is_imputed]) - {""})
                cause = f" or not a training category ({format_items(unknown)})" if unknown else ""
                notes.append(
                    f"{column.name} is missing{cause} for {is_imputed.sum()} scans, which get the "
                    "training mean."
                )
            if extreme_count := (np.abs(features) > _MAX_USUAL_Z_SCORE).sum():
                notes.append(
                    f"{column.name} is over {_MAX_USUAL_Z_SCORE} SDs from the training mean for "
                    f"{extreme_count} scans. Check its unit and its missing-value codes."
                )
        return notes

    def to_json(self) -> str:
        """Serialize the encoding as a list with one object for each column."""
        keys = "name", "categories", "means", "sd"
        return json.dumps([dict(zip(keys, column, strict=True)) for column in self.columns])

    def to_arrays(self) -> Arrays:
        """Return the encoding by storage key."""
        return {_STORAGE_KEY: np.frombuffer(self.to_json().encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "CovariateEncoding | None":
        """Return the encoding of the stored model `arrays`, or None if it has no covariates."""
        if _STORAGE_KEY not in arrays:
            return None
        columns = json.loads(arrays[_STORAGE_KEY].tobytes())
        return cls(tuple(ColumnEncoding(*column.values()) for column in columns))
