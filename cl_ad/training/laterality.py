"""Detects classes that differ by side, for which a left-right flip would change the label."""

__lazy_modules__ = ["scipy.stats"]

import warnings

import numpy as np
from scipy.stats import f as f_distribution
from scipy.stats import f_oneway

from cl_ad.data.volumes import Volumes, VolumeSubset, iterate_chunks
from cl_ad.samples import Samples
from cl_ad.training.linear_baseline import compute_block_means

_MAX_FEATURE_COUNT = 2**13
_MAX_SCAN_COUNT = 1000
_FAMILY_WISE_ERROR_RATE = 0.01


def is_lateralized(volumes: Volumes, samples: Samples) -> bool:
    """Compare how well the antisymmetric and the symmetric part of the scans separate the classes.

    Args:
        volumes: The training scans, with left to right last, shape (n, D, H, W).
        samples: Their labels and groups. One scan of each group is tested.

    Returns:
        Whether the largest voxelwise ANOVA F of the antisymmetric part is significant after
        Bonferroni correction, and exceeds the largest F of the symmetric part.
    """
    indices = np.unique(samples.group_indices, return_index=True)[1]
    indices = indices[:: -(-len(indices) // _MAX_SCAN_COUNT)]
    labels = samples.labels[indices]
    classes = np.unique(labels)
    if not 1 < len(classes) < len(labels):
        return False
    block = int(np.ceil((np.prod(volumes.shape[1:]) / _MAX_FEATURE_COUNT) ** (1 / 3)))
    parts = np.concatenate(
        [
            [compute_block_means(chunk + sign * chunk[..., ::-1], block) for sign in (1, -1)]
            for chunk in iterate_chunks(VolumeSubset(volumes, indices))
        ],
        axis=1,
    )
    # Background voxels are constant, and have no F.
    with warnings.catch_warnings(action="ignore"):
        f_values = f_oneway(*(parts[:, labels == c] for c in classes), axis=1).statistic
    symmetric, antisymmetric = np.nan_to_num(f_values).max(1)
    p_value = f_distribution.sf(antisymmetric, len(classes) - 1, len(labels) - len(classes))
    return bool(p_value < _FAMILY_WISE_ERROR_RATE / parts.shape[2] and antisymmetric > symmetric)
