"""The edges with the largest weights, and their stability over folds."""

import numpy as np
import pandas as pd

from brainpace.evaluation.results import Results
from brainpace.io.files import write_arrays
from brainpace.io.tables import write_csv
from brainpace.runs.directory import RunDirectory
from rvfl_plus.config import PipelineConfig
from rvfl_plus.connectivity import build_matrix, count_regions
from rvfl_plus.data.atlas_check import is_table_view
from rvfl_plus.data.bold import Atlas
from rvfl_plus.pipeline.model import PipelineModel

_MAX_MODEL_COUNT = 25
_MAX_TOP_COUNT = 100
_MAX_TABLE_ROWS = 1000


def write_explanation(directory: RunDirectory, results: Results, atlas: Atlas | None) -> None:
    """Write the best method's weights on the first view, as edges.csv and for the report.

    Args:
        directory: The run directory.
        results: Its results. Nothing is written if "elm", which has no direct links, is the only
            method.
        atlas: The label image of the first view, for the regions' coordinates.
    """
    method = next((name for name in results.ranking() if name != "elm"), None)
    if method is None:
        return
    reference, config = directory.read_reference(), results.metadata.restore(PipelineConfig)
    class_index, width = results.cohort.positive or 0, len(reference["mean-0"])
    jobs = list(results.get_method_results(method))[:_MAX_MODEL_COUNT]
    models = (PipelineModel.from_arrays(directory.load_model(job), config) for job in jobs)
    weights = np.array([model.compute_feature_weights(class_index)[:width] for model in models])
    mean, top_count = weights.mean(0), min(_MAX_TOP_COUNT, max(width // 10, 1))
    thresholds = np.sort(np.abs(weights), axis=1)[:, -top_count, None]
    stability = ((np.abs(weights) >= thresholds) & (weights * mean > 0)).mean(0)
    names = reference["names-0"]
    arrays = {
        "method": np.array(method),
        "target": np.array(class_index),
        "top": np.array(top_count),
    }
    if is_table_view(reference, 0):
        table = pd.DataFrame({"feature": names})
    else:
        region_count = count_regions(width)
        names = names if len(names) else np.arange(1, region_count + 1).astype(str)
        first, second = np.triu_indices(region_count, 1)
        table = pd.DataFrame({"region": names[first], "other_region": names[second]})
        arrays |= {"weights": build_matrix(mean, 0), "stability": build_matrix(stability, 0)}
        arrays |= {"centres": atlas.compute_centers()} if atlas else {}
    order = np.argsort(-np.abs(mean))[:_MAX_TABLE_ROWS]
    write_csv(
        directory.path / "edges.csv", table.assign(weight=mean, stability=stability).iloc[order]
    )
    write_arrays(directory.path / "figures" / "explanation.npz", arrays)
