"""The standardization of a regression target on one training fold."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rvfl_plus.core.calibration import ScoreMap
from rvfl_plus.pipeline.preprocessing import MIN_SITE_SIZE, compute_site_mean_weights


class StandardizedTargets(NamedTuple):
    """The training targets as the solver takes them, and what restores their unit."""

    values: Float[np.ndarray, " n"]
    mean: float
    scale: float
    site_offsets: Float[np.ndarray, " sites_and_pooled"] | None
    """What each site adds to a test scan's prediction. The last entry, 0, is for site -1."""

    def restore_unit(self, score_map: ScoreMap) -> ScoreMap:
        """Extend `score_map`, whose outputs are standardized, to the unit of the target."""
        return ScoreMap(score_map.matrix * self.scale, score_map.bias * self.scale + self.mean)


def standardize_targets(
    targets: Float[np.ndarray, " n"],
    site_indices: Int[np.ndarray, " n"],
    site_count: int,
    shrinks_site_means: bool,
) -> StandardizedTargets:
    """Center the targets as the features are centered, and scale them to an SD of 1.

    Features without their site means cannot explain how the target differs between sites.
    Centering both gives the regression that has an intercept for each site.

    Args:
        targets: The training targets, shape (n,).
        site_indices: Their sites, or -1, shape (n,).
        site_count: Number of sites whose means are removed; 0 for none.
        shrinks_site_means: Whether the features of test scans get shrunken site means.

    Returns:
        The standardized targets.
    """
    values, site_offsets = targets - targets.mean(), None
    if site_count:
        is_at_site = site_indices == np.arange(site_count + 1)[:, None]
        sizes = is_at_site.sum(1).astype(float)
        site_offsets = (sizes >= MIN_SITE_SIZE) * (is_at_site @ values) / np.maximum(sizes, 1)
        values = values - site_offsets[site_indices]
        if shrinks_site_means:
            site_offsets = site_offsets * compute_site_mean_weights(sizes)
    scale = float(values.std()) or 1.0
    return StandardizedTargets(values / scale, float(targets.mean()), scale, site_offsets)
