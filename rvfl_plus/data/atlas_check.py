"""What a run stores about each view, by which `predict` detects another atlas or other features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from brainpace.data.validation import raise_validation_errors
from brainpace.errors import format_items, require
from brainpace.evaluation.metrics import compute_nan_mean
from brainpace.io.files import Arrays
from rvfl_plus.config import PipelineConfig
from rvfl_plus.connectivity import Edges, count_regions
from rvfl_plus.data.features import FeatureBlock, gather_features, measure_connectivity

_SAMPLE_SIZE = 400
# Below this, the training scans are too dissimilar for their mean to identify an atlas.
_MIN_TRAINING_CORRELATION = 0.15


def _correlate_edges(edges: Edges, mean: Edges) -> float:
    is_known = np.isfinite(edges + mean)
    if is_known.sum() <= 10 or not (np.ptp(edges[is_known]) and np.ptp(mean[is_known])):
        return 0.0
    return float(np.corrcoef(edges[is_known], mean[is_known])[0, 1])


def describe_block(block: FeatureBlock, index: int) -> Arrays:
    """Summarize a training view for a run's reference arrays.

    Args:
        block: The view, as `measure_connectivity` returns it.
        index: Its position among the run's views.

    Returns:
        By storage key: the mean of half of a sample of scans, the median correlation of the other
        half with it, the names of the regions or features, and the kind of input.
    """
    indices = np.flatnonzero(block.is_present)
    edges = gather_features([block.features], indices[:: 1 + len(indices) // _SAMPLE_SIZE])
    mean = compute_nan_mean(edges[::2], 0).astype(np.float32)
    correlations = [_correlate_edges(row, mean) for row in edges[1::2]] or [0.0]
    return {
        f"mean-{index}": mean,
        f"likeness-{index}": np.array(np.median(correlations)),
        f"names-{index}": block.names,
        f"is_table-{index}": np.array(block.kind == "table"),
        f"is_time_series-{index}": np.array(block.autocorrelation is not None),
    }


def is_table_view(reference: Arrays, index: int) -> bool:
    """Return whether view `index` of the run with the arrays `reference` was a feature table."""
    return bool(reference.get(f"is_table-{index}", reference.get("plain_features")))


def _has_names(names: np.ndarray) -> bool:
    """Arrays without names are numbered from 0."""
    return list(names) != list(map(str, range(len(names))))


def _check_mean_connectome(
    block: FeatureBlock, reference: Arrays, index: int, file_names: Sequence[object]
) -> list[str]:
    mean, expected = reference[f"mean-{index}"], reference[f"likeness-{index}"]
    if block.kind == "table" or not expected > _MIN_TRAINING_CORRELATION:
        return []
    indices = np.flatnonzero(block.is_present)
    edges = gather_features([block.features], indices)
    correlations = np.array([_correlate_edges(row, mean) for row in edges])
    # One noisy scan can be far below the expected value; the median of several cannot.
    is_cohort_low = len(indices) >= 5 and np.median(correlations) < 0.7 * expected
    return [
        f"{file_names[scan]} correlates {correlation:.2f} with the run's mean connectome; its "
        f"training scans correlate {expected:.2f}. Check the atlas, the order of regions and the "
        "preprocessing."
        for scan, correlation in zip(indices.tolist(), correlations, strict=True)
        if correlation < (0.7 if is_cohort_low else 0.4) * expected
    ]


def prepare_new_block(
    block: FeatureBlock,
    config: PipelineConfig,
    reference: Arrays,
    index: int,
    file_names: Sequence[object],
) -> FeatureBlock:
    """Convert a view of new scans to a run's features, and check it against the run.

    Args:
        block: The view, as a dataset holds it.
        config: The run's configuration.
        reference: The run's reference arrays.
        index: The view's position among the run's views.
        file_names: Each scan's name, for error messages.

    Returns:
        The block, as `measure_connectivity` returns it.

    Raises:
        InputError: If the view has another kind of input, another atlas or other features.
    """
    is_table, count = is_table_view(reference, index), len(reference[f"mean-{index}"])
    require(
        is_table == (block.kind == "table"),
        f"{block.name} must hold {'a feature table' if is_table else 'time series or matrices'}, "
        f"as the run's view {index + 1} did. Check the order of `data`.",
    )
    if reference.get(f"is_time_series-{index}"):
        require(
            block.normalized_features is not None or not config.normalize_frames,
            f"{block.name} holds matrices, but the run normalized frames: it needs time series.",
        )
    else:
        block = replace(block, normalized_features=None, autocorrelation=None)
    unit = "features" if is_table else "regions"
    actual, expected = (n if is_table else count_regions(n) for n in (block.feature_count, count))
    require(
        block.feature_count == count,
        f"These scans have {actual} {unit}, and the run's had {expected}. Use the {unit} that it "
        "was trained with.",
    )
    names = reference[f"names-{index}"]
    require(
        not (_has_names(names) and _has_names(block.names)) or np.array_equal(names, block.names),
        f"The {unit} here ({format_items(list(block.names), 3)}) are not the run's "
        f"({format_items(list(names), 3)}), or are in another order.",
    )
    block = measure_connectivity(block, config)
    raise_validation_errors(_check_mean_connectome(block, reference, index, file_names))
    return block
