"""Time series to connectivity, on the host with LAPACK and one thread per scan.

Scans differ in length and each matrix is decomposed once, so compilation would gain nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt

import numpy as np
from jaxtyping import Float, Real

from brainpace.errors import NumericalError, require
from brainpace.runtime.threads import map_in_threads

TimeSeries = Real[np.ndarray, "time regions"]
Matrix = Float[np.ndarray, "regions regions"]
Edges = Float[np.ndarray, "*scans edges"]
AUTOCORRELATION_LAGS = (1, 2, 3)
_MIN_EIGENVALUE = 1e-6
_MAX_KARCHER_ITERATIONS = 50


def extract_edges(matrix: Matrix) -> Edges:
    """Return the upper triangle of a (regions, regions) matrix in row-major order, as float32."""
    return matrix[~np.tri(len(matrix), dtype=bool)].astype(np.float32)


def count_regions(edge_count: int) -> int:
    """Return the size of the matrix whose upper triangle has `edge_count` entries."""
    return (1 + isqrt(1 + 8 * edge_count)) // 2


def build_matrix(edges: Edges, diagonal: float | int = 1) -> Matrix:
    """Invert `extract_edges`.

    Args:
        edges: The upper triangle, shape (edges,).
        diagonal: The value of every diagonal entry.

    Returns:
        The symmetric matrix, shape (regions, regions).
    """
    size = count_regions(len(edges))
    upper = np.zeros((size, size), edges.dtype)
    upper[~np.tri(size, dtype=bool)] = edges
    return upper + upper.T + diagonal * np.eye(size, dtype=edges.dtype)


def _normalize_regions(series: TimeSeries) -> tuple[TimeSeries, np.ndarray]:
    """Return centered unit-norm columns, and the mask of flat or missing ones, which are 0."""
    series = np.asarray(series, float)
    mean = series.mean(0)
    centered = series - mean
    norms = np.sqrt(np.einsum("tr,tr->r", centered, centered))
    is_flat = ~(norms > 1e-10 * np.sqrt(len(series)) * np.abs(mean))
    centered /= np.where(is_flat, 1, norms)
    centered[:, is_flat] = 0
    return centered, is_flat


def normalize_frames(series: TimeSeries) -> TimeSeries:
    """Standardize each region, then scale each frame to the same norm over regions.

    High-amplitude frames, such as those with head motion, then cannot dominate a correlation.

    Args:
        series: One scan, shape (time, regions).

    Returns:
        The normalized series, shape (time, regions). A flat or missing region is 0.

    Examples:
        >>> frames = normalize_frames(np.array([[1.0, 2], [2, 0], [6, 7]]))
        >>> np.linalg.norm(frames, axis=1).round(6)
        array([1., 1., 1.])
    """
    normalized, _ = _normalize_regions(series)
    return normalized / np.maximum(np.linalg.norm(normalized, axis=1, keepdims=True), 1e-7)


def compute_correlation(series: TimeSeries) -> Matrix:
    """Compute Pearson's correlation between regions.

    Args:
        series: One scan, shape (time, regions).

    Returns:
        The matrix, shape (regions, regions), with NaN in the row and the column of a flat or
        missing region.
    """
    normalized, is_flat = _normalize_regions(series)
    matrix = normalized.T @ normalized
    matrix[is_flat] = matrix[:, is_flat] = np.nan
    return matrix


def compute_autocorrelation(series: TimeSeries) -> Float[np.ndarray, " features"]:
    """Compute each region's autocorrelation at lags 1 to 3, minus the mean over regions.

    The mean depends mostly on the repetition time and the band-pass filter.

    Args:
        series: One scan, shape (time, regions).

    Returns:
        Float32 values in lag-major order, shape (3 * regions,); NaN for a flat or missing region.
    """
    normalized, is_flat = _normalize_regions(series)
    values = np.array(
        [np.einsum("tr,tr->r", normalized[lag:], normalized[:-lag]) for lag in AUTOCORRELATION_LAGS]
    )
    values -= values.sum(1, keepdims=True) / max((~is_flat).sum(), 1)
    return np.where(is_flat, np.nan, values).ravel().astype(np.float32)


def _map_eigenvalues(matrix: Matrix, function: Callable[[np.ndarray], np.ndarray]) -> Matrix:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def _compute_logarithm(matrix: Matrix) -> Matrix:
    return _map_eigenvalues(matrix, lambda values: np.log(np.maximum(values, _MIN_EIGENVALUE)))


def _build_shrunk_matrix(correlations: Edges, shrinkage: float) -> Matrix:
    """Shrink toward the identity. A missing edge is 0 here; callers restore its NaN."""
    return build_matrix(np.nan_to_num(correlations) * np.float32(1 - shrinkage))


def _compute_partial_correlation(matrix: Matrix) -> Matrix:
    precision = _map_eigenvalues(matrix, lambda values: 1 / np.maximum(values, _MIN_EIGENVALUE))
    scale = np.sqrt(np.diag(precision))
    return -precision / scale / scale[:, None]


def compute_connectivity(correlations: Edges, kind: str, shrinkage: float) -> Edges:
    """Convert one scan's correlations to a connectivity measure.

    Args:
        correlations: The upper triangle, shape (edges,); NaN where missing.
        kind: A value of `PipelineConfig.connectivity`. "tangent" returns the correlations,
            because it needs a reference that is fitted inside the training fold.
        shrinkage: Weight of the identity before a logarithm or an inverse.

    Returns:
        The measure, shape (edges,).
    """
    if kind in ("correlation", "tangent"):
        return correlations
    if kind == "fisher_z":
        return np.arctanh(np.clip(correlations, -1 + 1e-6, 1 - 1e-6))
    function = {"log_euclidean": _compute_logarithm, "partial": _compute_partial_correlation}[kind]
    edges = extract_edges(function(_build_shrunk_matrix(correlations, shrinkage)))
    return np.where(np.isnan(correlations), np.nan, edges)


def compute_connectomes(
    series: Sequence[np.ndarray] | np.ndarray,
    kind: str,
    shrinkage: float,
    normalizes_frames: bool = False,
) -> Edges:
    """Compute the connectivity of several scans.

    Args:
        series: One array of shape (time, regions) for each scan.
        kind: As in `compute_connectivity`.
        shrinkage: As in `compute_connectivity`.
        normalizes_frames: Whether to apply `normalize_frames` first.

    Returns:
        The edges, shape (scans, edges); NaN for those of a flat region.
    """
    shapes = {np.shape(scan)[1:] for scan in series}
    require(
        len(shapes) == 1 and len(min(shapes)) == 1,
        "Time series must be (time, regions) arrays with the same number of regions; "
        f"got trailing shapes {sorted(shapes)}.",
    )

    def process_scan(scan: object) -> np.ndarray:
        frames = np.asarray(scan, float)
        frames = normalize_frames(frames) if normalizes_frames else frames
        return compute_connectivity(extract_edges(compute_correlation(frames)), kind, shrinkage)

    return np.stack(list(map_in_threads(process_scan, series)))


def _compute_whitened_logarithm(whitening: Matrix, shrinkage: float, correlations: Edges) -> Matrix:
    return _compute_logarithm(whitening @ _build_shrunk_matrix(correlations, shrinkage) @ whitening)


def fit_tangent_whitening(correlations: Edges, shrinkage: float, tolerance: float = 2e-3) -> Matrix:
    """Compute the inverse square root of the scans' geometric mean by Karcher iteration.

    Args:
        correlations: The training scans, shape (scans, edges).
        shrinkage: Weight of the identity in each scan's matrix.
        tolerance: The iteration stops after a step whose root mean square is below this.

    Returns:
        The whitening matrix, shape (regions, regions).

    Raises:
        NumericalError: If the iteration does not converge.
    """
    scan_count, size = len(correlations), count_regions(correlations.shape[1])
    whitening = _map_eigenvalues(
        _build_shrunk_matrix(np.nan_to_num(correlations).mean(0), shrinkage),
        lambda values: np.maximum(values, _MIN_EIGENVALUE) ** -0.5,
    )
    for _ in range(_MAX_KARCHER_ITERATIONS):
        step, sum_of_squares = np.zeros((size, size)), 0.0
        project = partial(_compute_whitened_logarithm, whitening, shrinkage)
        for logarithm in map_in_threads(project, correlations):
            step += logarithm / scan_count
            sum_of_squares += np.square(logarithm).sum()
        # A unit step overshoots for dispersed scans: the curvature is about 1 + variance / 6.
        variance = (sum_of_squares / scan_count - np.square(step).sum()) / size
        update = _map_eigenvalues(-step / (1 + variance / 6), np.exp)
        whitening = _map_eigenvalues(whitening @ update @ whitening, np.sqrt).astype(np.float32)
        if np.sqrt(np.square(step).mean()) < tolerance:
            return whitening
    raise NumericalError(
        f"the tangent space's mean did not converge. Raise `shrinkage` above {shrinkage}."
    )


def project_to_tangent(correlations: Edges, whitening: Matrix, shrinkage: float) -> Edges:
    """Project scans to the tangent space at a fitted reference.

    Args:
        correlations: Shape (scans, edges); NaN where missing.
        whitening: The result of `fit_tangent_whitening`, shape (regions, regions).
        shrinkage: The value that `whitening` was fitted with.

    Returns:
        The tangent vectors, shape (scans, edges); NaN where `correlations` is.
    """
    project = partial(_compute_whitened_logarithm, whitening, shrinkage)
    edges = [extract_edges(logarithm) for logarithm in map_in_threads(project, correlations)]
    return np.where(np.isnan(correlations), np.nan, np.stack(edges))
