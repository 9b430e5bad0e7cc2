"""Feature blocks: the features of every scan in one view."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from brainpace.data.decisions import Decision
from brainpace.data.duplicates import Signatures, compute_signature
from brainpace.errors import InputError, require
from brainpace.io.cache import read_cached_array, write_cached_array
from brainpace.io.files import compute_hash
from brainpace.runtime.threads import map_in_threads
from rvfl_plus import connectivity
from rvfl_plus.config import PipelineConfig

Block = Float[np.ndarray, "_scans _features"] | Path
"""Features of shape (n, d): in memory, or as a cached .npy file."""
MAX_REGION_COUNT = 1_200
MAX_VALUE_COUNT = 2**31
_MIN_FRAME_COUNT = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FeatureBlock:
    """One view of a cohort. A scan that lacks the view has NaN in all of its rows.

    Attributes:
        name: The view's name.
        kind: "connectome" for the edges of correlation matrices, or "table" for ready features.
        features: float32 values, shape (n, d).
        names: The names of the regions, or of a table's features. Empty if files name none.
        contents: A hash of each scan's input, or "" if the scan lacks the view.
        signatures: Signatures for duplicate detection, shape (n, 16).
        frame_counts: The number of time points, or NaN without time series, shape (n,).
        autocorrelation: For time series, regional autocorrelations, shape (n, 3 * regions).
        normalized_features: For time series, `features` after frame normalization.
        normalized_autocorrelation: For time series, `autocorrelation` after it.
        decisions: What was inferred from the files.
        notes: Findings that are not errors.
        errors: What is wrong with the files. If there are any, `features` has no columns.
    """

    name: str
    kind: Literal["connectome", "table"]
    features: Block
    names: np.ndarray
    contents: Sequence[str]
    signatures: Signatures
    frame_counts: Float[np.ndarray, " n"]
    autocorrelation: Float[np.ndarray, "n lagged"] | None = None
    normalized_features: Block | None = None
    normalized_autocorrelation: Float[np.ndarray, "n lagged"] | None = None
    decisions: tuple[Decision, ...] = ()
    notes: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()

    @property
    def is_present(self) -> Bool[np.ndarray, " n"]:
        """Whether each scan has this view, shape (n,)."""
        return np.array([bool(content) for content in self.contents])

    @property
    def feature_count(self) -> int:
        """The number of columns of `features`."""
        return _open_block(self.features).shape[1]


def _open_block(block: Block) -> np.ndarray:
    """Map a cached block, whose checksum was verified when its `FeatureBlock` was made."""
    try:
        return np.load(block, mmap_mode="r") if isinstance(block, Path) else block
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"The cache entry {block} is missing or damaged. Load the scans again to rebuild it. "
            "BRAINPACE_CACHE must be visible from every node."
        ) from error


def gather_features(
    blocks: Sequence[Block], indices: Int[np.ndarray, " k"]
) -> Float[np.ndarray, "k features"]:
    """Copy some scans' features from several blocks into one array.

    Args:
        blocks: The blocks, each of shape (n, d_i).
        indices: The scans, shape (k,).

    Returns:
        float32 values, shape (k, sum of d_i).
    """
    parts = [np.asarray(_open_block(block)[indices], np.float32) for block in blocks]
    if len(parts) == 1:
        return parts[0]
    return np.hstack([np.zeros((len(indices), 0), np.float32), *parts])


def measure_connectivity(block: FeatureBlock, config: PipelineConfig) -> FeatureBlock:
    """Convert a block of correlations to the measure that a pipeline uses.

    Args:
        block: A dataset's block. A table is returned unchanged, and a cached block stays cached.
        config: `connectivity`, `shrinkage` and `normalize_frames`.

    Returns:
        The block, with the `features` and the `autocorrelation` that `config` selects.
    """
    if config.normalize_frames and block.normalized_features is not None:
        block = replace(
            block,
            features=block.normalized_features,
            autocorrelation=block.normalized_autocorrelation,
        )
    kind, shrinkage = config.connectivity, config.shrinkage
    if block.kind == "table" or kind in ("correlation", "tangent"):
        return block

    def compute_edges() -> np.ndarray:
        edges = gather_features([block.features], np.arange(len(block.contents)))

        def convert_scan(index: int) -> None:
            edges[index] = connectivity.compute_connectivity(edges[index], kind, shrinkage)

        list(map_in_threads(convert_scan, np.flatnonzero(block.is_present).tolist()))
        return edges

    if not isinstance(block.features, Path):
        return replace(block, features=compute_edges())
    path = block.features.with_stem(compute_hash(block.features.name, kind, shrinkage))
    if read_cached_array(path, memory_map=True) is None:
        write_cached_array(path, compute_edges())
    return replace(block, features=path)


class Connectome(NamedTuple):
    """The summaries of one scan. Those of time series are None for a ready matrix.

    Attributes:
        edges: Correlations, NaN for a flat or missing region, shape (edges,).
        frame_count: The number of time points, or NaN.
        autocorrelation: Shape (3 * regions,).
        normalized_edges: `edges` after frame normalization.
        normalized_autocorrelation: `autocorrelation` after it.
    """

    edges: np.ndarray
    frame_count: float = np.nan
    autocorrelation: np.ndarray | None = None
    normalized_edges: np.ndarray | None = None
    normalized_autocorrelation: np.ndarray | None = None


def validate_region_count(source: object, region_count: int) -> None:
    """Raise `InputError`, naming `source`, unless `region_count` is within the limits."""
    require(
        2 <= region_count <= MAX_REGION_COUNT,
        f"{source} has {region_count:,} regions; the limits are 2 and {MAX_REGION_COUNT:,}.",
    )


def summarize_correlations(source: object, matrix: connectivity.Matrix) -> Connectome:
    """Summarize a correlation matrix, shape (regions, regions). Errors name `source`."""
    edges = connectivity.extract_edges(matrix)
    require(np.isfinite(edges).any(), f"{source}: every region is flat.")
    return Connectome(edges)


def summarize_time_series(source: object, series: Float[np.ndarray, "time regions"]) -> Connectome:
    """Validate one scan's time series, and compute its summaries.

    Args:
        source: The file or argument that error messages name.
        series: Shape (time, regions). A censored time point or a missing region is all NaN.

    Returns:
        The summaries.
    """
    validate_region_count(source, series.shape[1])
    is_missing = np.isnan(series)
    is_censored = is_missing.all(1)
    is_invalid = ~np.isfinite(series) & ~is_missing.all(0) & ~is_censored[:, None]
    if is_invalid.any():
        frame, region = np.argwhere(is_invalid)[0] + 1
        raise InputError(
            f"{source}: region {region} has no finite value at time point {frame}. "
            "Remove that time point, or mark the whole region n/a."
        )
    series = series[~is_censored]
    require(len(series) >= _MIN_FRAME_COUNT, f"{source} has only {len(series)} time points.")
    normalized = connectivity.normalize_frames(series)
    return Connectome(
        summarize_correlations(source, connectivity.compute_correlation(series)).edges,
        float(len(series)),
        connectivity.compute_autocorrelation(series),
        connectivity.extract_edges(connectivity.compute_correlation(normalized)),
        connectivity.compute_autocorrelation(normalized),
    )


def _stack_rows(rows: Sequence[np.ndarray | None]) -> np.ndarray:
    """Stack equally long rows as float32, with NaN in place of None."""
    absent = np.full_like(next(row for row in rows if row is not None), np.nan)
    return np.stack([absent if row is None else row for row in rows], dtype=np.float32)


def compute_signatures(connectomes: Sequence[Connectome | None]) -> Signatures:
    """Return each scan's signature, or NaN in place of None, shape (n, 16)."""
    absent = np.full(16, np.nan, np.float32)
    return np.array(
        [compute_signature(np.nan_to_num(s.edges)) if s else absent for s in connectomes]
    )


def stack_connectomes(
    name: str, connectomes: Sequence[Connectome | None], contents: Sequence[str]
) -> FeatureBlock:
    """Build a block from scans of one atlas.

    Args:
        name: The view's name.
        connectomes: Each scan's summaries, or None if it lacks the view.
        contents: Each scan's content hash, or "" if it lacks the view.

    Returns:
        The block, in memory. It has time-series summaries only if every scan has them.
    """
    features = _stack_rows([scan.edges if scan else None for scan in connectomes])
    block = FeatureBlock(
        name=name,
        kind="connectome",
        features=features,
        names=np.array((), str),
        contents=contents,
        signatures=compute_signatures(connectomes),
        frame_counts=np.array([scan.frame_count if scan else np.nan for scan in connectomes]),
    )
    if any(scan and scan.autocorrelation is None for scan in connectomes):
        return block
    return replace(
        block,
        autocorrelation=_stack_rows([s.autocorrelation if s else None for s in connectomes]),
        normalized_features=_stack_rows([s.normalized_edges if s else None for s in connectomes]),
        normalized_autocorrelation=_stack_rows(
            [s.normalized_autocorrelation if s else None for s in connectomes]
        ),
    )


def build_time_series_block(name: str, series: Sequence[object]) -> FeatureBlock:
    """Build a block from arrays.

    Args:
        name: The view's name.
        series: One (time, regions) array for each scan, or None for a scan that lacks the view.

    Returns:
        The block, in memory.
    """
    shapes = {np.shape(scan)[1:] for scan in series if scan is not None}  # type: ignore[call-overload]
    require(
        len(shapes) == 1 and len(min(shapes)) == 1,
        f"{name} must hold (time, regions) arrays with the same number of regions; got trailing "
        f"shapes {sorted(shapes)}.",
    )

    def summarize_scan(index: int) -> Connectome | None:
        if series[index] is None:
            return None
        return summarize_time_series(f"{name}[{index}]", np.asarray(series[index], float))

    connectomes = list(map_in_threads(summarize_scan, range(len(series))))
    contents = [compute_hash(scan.edges) if scan else "" for scan in connectomes]
    return stack_connectomes(name, connectomes, contents)
