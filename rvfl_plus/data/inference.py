"""Cohort-wide decisions about matrix files: their content, region axis and matrix kind.

Each file contributes `FileEvidence`. A decision uses the evidence of all files, and raises an
`InputError` that names the settling parameter if the evidence conflicts or is absent.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from brainpace.data.decisions import Decision
from brainpace.errors import InputError, format_items, require
from brainpace.io.tables import normalize_column_name
from rvfl_plus.data.matrix_files import TIME_INDEX_NAME, NamedMatrix

Square = Float[np.ndarray, "regions regions"]
AXES = ("rows", "columns")
_REGION_WORD = re.compile(r"(roi|region|parcel|node|label|area|network|(nz)?mean)s?(name|id)?")
_AXIS_QUESTION = 'Set `regions_in="columns"` or `regions_in="rows"`.'
_KIND_QUESTION = 'Set `matrix_kind` to "correlation", "fisher_z" or "covariance".'
_MAX_PATTERN_SIZE = 100
_CORRELATION_BOUND = 1.001


class MatrixEvidence(NamedTuple):
    """What the values of one connectivity matrix show about its kind.

    Attributes:
        diagonal: "one", "zero or missing", "infinite", "positive" or "other".
        exceeds_one: Whether an off-diagonal value is outside [-1, 1].
        near_one_count: The number of edges whose magnitude is in (0.9, 1].
        is_named_fisher: Whether the file's name contains "fisher".
    """

    diagonal: str
    exceeds_one: bool
    near_one_count: int
    is_named_fisher: bool


class FileEvidence(NamedTuple):
    """What one file shows about the cohort's layout.

    Attributes:
        name: The file's name.
        shape: (rows, columns), without index columns.
        matrix: The evidence of a symmetric or triangular matrix, or None for other content.
        axes: (region axis, reason) for the file's format and for its labels, where they show it.
    """

    name: str
    shape: tuple[int, ...]
    matrix: MatrixEvidence | None
    axes: tuple[tuple[str, str], ...]


def complete_matrix(path: Path, values: Float[np.ndarray, "rows columns"]) -> np.ndarray | None:
    """Return a connectivity matrix in full, mirroring it if only one triangle is filled.

    Args:
        path: The file, for the error message.
        values: Its values, shape (rows, columns).

    Returns:
        The symmetric matrix, or None if `values` is not a connectivity matrix.

    Raises:
        InputError: If it has the diagonal of a connectivity matrix, but is not symmetric.
    """
    size = min(values.shape)
    if values.shape != (size, size):
        corner = values[:size, :size]
        require(
            _classify_diagonal(corner) in ("positive", "other")
            or len(set(_get_off_diagonal_magnitudes(corner))) < size,
            f"{path} has the diagonal of a connectivity matrix, but its shape is {values.shape}. "
            "Remove the extra rows or columns, so that it is square and symmetric.",
        )
        return None
    is_empty = np.isnan(values) | (values == 0)
    below = np.tri(len(values), k=-1, dtype=bool)
    if is_empty[below].all():
        return np.where(below, values.T, values)
    if is_empty[below.T].all():
        return np.where(below.T, values.T, values)
    tolerance = 1e-4 * np.abs(values[np.isfinite(values)]).max(initial=0)
    if np.allclose(values, values.T, atol=tolerance, equal_nan=True):
        return values
    require(
        _classify_diagonal(values) in ("positive", "other"),
        f"{path} has the diagonal of a connectivity matrix, but is not symmetric. Directed "
        "connectivity is not supported: average the matrix with its transpose.",
    )
    return None


def _classify_diagonal(matrix: Square) -> str:
    diagonal = np.diag(matrix)
    values = diagonal[~np.isnan(diagonal) & (np.abs(diagonal) > 0)]
    if not len(values):
        return "zero or missing"
    if np.allclose(values, 1, atol=5e-4):
        return "one"
    # After rounding or clipping, arctanh(1) is one of a few constants from 2.6 to 18.8.
    is_repeated = len(set(values)) <= max(1, min(5, len(values) // 2))
    if np.isinf(values).any() or (is_repeated and values.min() > 2.6 and values.max() < 18.8):
        return "infinite"
    return "positive" if values.min() > 0 else "other"


def _get_off_diagonal_magnitudes(matrix: Square) -> np.ndarray:
    magnitudes = np.abs(matrix[np.tri(len(matrix), k=-1, dtype=bool)])
    return magnitudes[magnitudes > 0]


def _classify_labels(names: Sequence[str]) -> str | None:
    """Return "regions" or "time" if labels show which they name. V1, V2, ... show neither."""
    stems = {re.sub(r"[\d\W_]+", "", name).casefold() for name in names}
    if len(stems) != 1:
        return "regions" if stems and 2 * len(set(names)) > len(names) else None
    [stem] = stems
    if _REGION_WORD.fullmatch(stem):
        return "regions"
    return "time" if TIME_INDEX_NAME.fullmatch(stem) else None


def collect_evidence(path: Path, matrix: NamedMatrix, is_connectivity: bool) -> FileEvidence:
    """Collect one file's evidence.

    Args:
        path: The file.
        matrix: Its content, completed by `complete_matrix` if it is a connectivity matrix.
        is_connectivity: Whether it is a connectivity matrix.

    Returns:
        The evidence.
    """
    if is_connectivity:
        magnitudes = _get_off_diagonal_magnitudes(matrix.values)
        exceeds_one = bool((magnitudes > _CORRELATION_BOUND).any())
        evidence = MatrixEvidence(
            _classify_diagonal(matrix.values),
            exceeds_one,
            int(((magnitudes > 0.9) & (magnitudes < 0.9999)).sum()),
            "fisher" in path.name.lower(),
        )
        return FileEvidence(path.name, matrix.values.shape, evidence, ())
    axes = []
    if path.suffix.lower() == ".1d" or path.name.startswith("ROISignals_"):
        axes.append(("columns", "the file format has one row for each time point"))
    for axis, names in enumerate((matrix.row_names, matrix.column_names)):
        if meaning := _classify_labels(names):
            region_axis = AXES[axis if meaning == "regions" else 1 - axis]
            axes.append((region_axis, f"the {AXES[axis]} are labeled as {meaning}"))
    if any(TIME_INDEX_NAME.fullmatch(normalize_column_name(name)) for name in matrix.index_names):
        axes = [vote for vote in axes if vote[0] == "columns"]
        axes.append(("columns", "there is a time column"))
    return FileEvidence(path.name, matrix.values.shape, None, tuple(axes))


def _measure_shared_pattern(series: Sequence[np.ndarray]) -> float:
    """Return the mean correlation between scans' connectomes, or 0 if chance explains it."""
    size = min(_MAX_PATTERN_SIZE, *(scan.shape[1] for scan in series))
    first, second = np.triu_indices(size, 1)
    lags, patterns = second - first - 1, []
    for scan in series:
        values = np.where(np.isfinite(scan), scan, 0)[:, :size]
        values = values - values.mean(0)
        values /= np.maximum(np.linalg.norm(values, axis=0), 1e-30)
        edges = (values.T @ values)[first, second]
        # Time points, too, share a pattern: their autocorrelation, which depends on the lag only.
        edges -= (np.bincount(lags, edges) / np.bincount(lags))[lags]
        patterns.append(edges / max(np.linalg.norm(edges), 1e-30))
    similarities = (np.array(patterns) @ np.array(patterns).T)[np.triu_indices(len(series), 1)]
    similarities = similarities[similarities < 0.9999]  # Copies agree along both axes.
    degrees_of_freedom = len(similarities) * (len(lags) - size + 1)
    is_significant = similarities.sum() > 6 * len(similarities) / max(degrees_of_freedom, 1) ** 0.5
    return float(similarities.mean()) if is_significant else 0.0


def _infer_axis_from_values(sample: Sequence[np.ndarray]) -> list[tuple[str, str]]:
    """Regions correlate similarly in all participants, and time points do not."""
    scores = [_measure_shared_pattern([scan.T for scan in sample]), _measure_shared_pattern(sample)]
    axis = int(np.argmax(scores))
    reason = f"the {AXES[axis]} correlate similarly in all scans"
    return [(AXES[axis], reason)] if scores[axis] > max(0.1, 4 * scores[1 - axis]) else []


def _infer_axis_from_shapes(shapes: Sequence[tuple[int, ...]]) -> list[tuple[str, str]]:
    """Scans share the number of regions, and differ in the number of time points."""
    counts = [Counter(sizes) for sizes in zip(*shapes, strict=True)]
    mode_counts = [max(count.values()) for count in counts]
    axis = int(np.argmax(mode_counts))
    varying = counts[1 - axis]
    largest = max(varying)
    # Equally long scans of which some lack a few regions look the same, with the axes swapped.
    spread = largest - min(varying)
    may_lack_regions = spread <= 2 or (spread <= largest / 10 and len(varying) < len(shapes))
    if mode_counts[axis] - mode_counts[1 - axis] <= 1 or may_lack_regions:
        return []
    return [(AXES[axis], f"scans share the number of {AXES[axis]}, but not of {AXES[1 - axis]}")]


def _format_shapes(files: Sequence[FileEvidence]) -> str:
    examples = {file.shape: file.name for file in reversed(files)}
    shapes = [shape for shape, _ in Counter(file.shape for file in files).most_common()]
    return format_items([f"{shape[0]} x {shape[1]} ({examples[shape]})" for shape in shapes], 3)


def infer_region_axis(
    files: Sequence[FileEvidence], sample: Sequence[np.ndarray], default: str | None = None
) -> Decision:
    """Decide whether the regions of time series are in rows or in columns.

    Args:
        files: The evidence of every time series.
        sample: The values of some of them, each of shape (rows, columns).
        default: The axis to use if there is no evidence.

    Returns:
        The decision "regions_in".

    Raises:
        InputError: If the evidence conflicts, or if there is neither evidence nor `default`.
    """
    votes = list(dict.fromkeys(vote for file in files for vote in file.axes))
    votes += _infer_axis_from_shapes([file.shape for file in files])
    votes += _infer_axis_from_values(sample) if len(sample) > 1 else []
    reasons = {axis: "; ".join(why for voted, why in votes if voted == axis) for axis in AXES}
    if all(reasons.values()):
        raise InputError(
            f"The evidence on the region axis conflicts. For columns: {reasons['columns']}. For "
            f"rows: {reasons['rows']}. The shapes are {_format_shapes(files)}. Check that all "
            f"files have the same atlas and axis order. {_AXIS_QUESTION}"
        )
    if votes:
        return Decision("regions_in", votes[0][0], reasons[votes[0][0]])
    if default:
        return Decision("regions_in", default, "the default")
    is_square = all(file.shape[0] == file.shape[1] for file in files)
    raise InputError(
        f"Nothing distinguishes regions from time points in files of shape {_format_shapes(files)}"
        f"{', which as connectivity matrices would have to be symmetric' * is_square}. "
        + _AXIS_QUESTION
    )


def reuse_region_axis(files: Sequence[FileEvidence], axis: str, region_count: int) -> Decision:
    """Apply a run's region axis to new scans, unless only the other axis has its region count.

    Args:
        files: The evidence of every new time series.
        axis: The run's region axis.
        region_count: The run's number of regions.

    Returns:
        The decision "regions_in".
    """
    other_axis = AXES[1 - AXES.index(axis)]
    is_transposed = all(
        file.shape[AXES.index(other_axis)] == region_count
        and all(voted == other_axis for voted, _ in file.axes)
        for file in files
    )
    if is_transposed and any(file.shape[AXES.index(axis)] != region_count for file in files):
        return Decision("regions_in", other_axis, f"the run has {region_count} regions")
    return Decision("regions_in", axis, "as in the run")


def _infer_kind_from_values(matrices: Sequence[MatrixEvidence], diagonal: str) -> tuple[str, str]:
    """Return the kind and the reason, or "" and why the kind is undetermined."""
    count = len(matrices)
    exceeding_count = sum(matrix.exceeds_one for matrix in matrices)
    is_named_fisher = all(matrix.is_named_fisher for matrix in matrices)
    if diagonal == "infinite":
        return "fisher_z", "the diagonal is arctanh(1)"
    if diagonal in ("positive", "other"):
        return "covariance", "the diagonal is neither 0, 1 nor infinite"
    exceeding = f"{exceeding_count} of {count} matrices have values outside [-1, 1]"
    if exceeding_count >= 0.9 * count:
        return "fisher_z", exceeding
    if is_named_fisher and (exceeding_count or diagonal != "one"):
        return "fisher_z", f"the files are named so, and the diagonal is {diagonal}"
    if exceeding_count:
        return "", f"only {exceeding}"
    if any(matrix.is_named_fisher for matrix in matrices):
        return "", "file names contain 'Fisher', but all values are in [-1, 1]"
    if diagonal == "one":
        return "correlation", "the diagonal is one, and all values are in [-1, 1]"
    if sum(matrix.near_one_count for matrix in matrices) >= 10:
        return "correlation", "values approach 1, and none exceeds it"
    return "", f"the diagonal is {diagonal}, and the values stay well within [-1, 1]"


def infer_matrix_kind(
    files: Sequence[FileEvidence], matrix_kind: str | None, stored: Mapping[str, str]
) -> list[Decision]:
    """Decide whether matrices hold correlations, Fisher z values or covariances.

    Args:
        files: The evidence of every matrix.
        matrix_kind: The user's setting. In prediction it can be the run's, which yields to clear
            evidence if the new matrices have another diagonal.
        stored: A run's decisions by name. Its kind applies to matrices with the same diagonal.

    Returns:
        The decisions "matrix_diagonal" and "matrix_kind".

    Raises:
        InputError: If the evidence conflicts or is absent.
    """
    matrices = [file.matrix for file in files if file.matrix]
    examples = {file.matrix.diagonal: file.name for file in reversed(files) if file.matrix}
    diagonal, kind = ", ".join(sorted(examples)), ""
    if stored.get("matrix_diagonal") == diagonal:
        kind, reason = stored["matrix_kind"], "as in the run"
    elif len(examples) == 1:
        kind, reason = _infer_kind_from_values(matrices, diagonal)
    else:
        reason = "they have different diagonals, " + format_items(
            [f"{example_diagonal} in {name}" for example_diagonal, name in examples.items()]
        )
        reason += ", and kinds must not be mixed"
    if matrix_kind and not (kind and stored.get("matrix_kind") == matrix_kind):
        kind, reason = matrix_kind, "as set"
    require(kind, f"The matrices could be correlations or Fisher z: {reason}. {_KIND_QUESTION}")
    return [
        Decision("matrix_diagonal", diagonal, f"in all {len(files)} matrices"),
        Decision("matrix_kind", kind, reason),
    ]


def convert_format_1_matrix(matrix: Square, evidence: MatrixEvidence) -> Square:
    """Convert one matrix to correlations by its own values, as format-1 runs require."""
    if np.isinf(np.diag(matrix)).any() or evidence.is_named_fisher:
        return np.tanh(matrix)
    if evidence.diagonal in ("one", "zero or missing"):
        return np.tanh(matrix) if evidence.exceeds_one else matrix
    return _normalize_covariance(matrix)


def _normalize_covariance(matrix: Square) -> Square:
    variances = np.diag(matrix)
    deviations = np.sqrt(np.where(variances > 0, variances, np.nan))
    return matrix / deviations / deviations[:, None]


def convert_to_correlations(path: Path, matrix: Square, kind: str) -> Square:
    """Convert a symmetric matrix to correlations.

    Args:
        path: The file, for error messages.
        matrix: Its values, shape (regions, regions).
        kind: "correlation", "fisher_z" or "covariance".

    Returns:
        The correlations, shape (regions, regions). The diagonal is undefined.

    Raises:
        InputError: If the values are impossible for `kind`.
    """
    magnitudes = _get_off_diagonal_magnitudes(matrix)
    remedy = "Only correlations, Fisher z values and covariances can be read; see `matrix_kind`."
    if kind == "correlation":
        largest = magnitudes.max(initial=0)
        require(
            largest <= _CORRELATION_BOUND,
            f"{path} is not a correlation matrix: it has a magnitude of {largest:g}. {remedy}",
        )
        return matrix
    if kind == "fisher_z":
        # 3 is a correlation of 0.995, and no finite arctanh in float64 exceeds 18.8.
        finite = magnitudes[np.isfinite(magnitudes)]
        require(
            (finite > 3).sum() <= len(finite) / 10 and finite.max(initial=0) < 18.8,
            f"{path} has values up to {finite.max(initial=0):g}, too large for Fisher z. {remedy}",
        )
        return np.tanh(matrix)
    correlations = _normalize_covariance(matrix)
    # The tolerance allows for rounded values of a singular matrix.
    require(
        not (np.diag(matrix) < 0).any()
        and np.isfinite(correlations).any()
        and np.linalg.eigvalsh(np.nan_to_num(correlations, posinf=9, neginf=-9))[0] > -0.05,
        f"{path} is not a covariance matrix: it is not positive semidefinite. {remedy}",
    )
    return correlations
