"""Detection of one scan under two IDs, by content, even after rescaling or conversion."""

from functools import lru_cache

import numpy as np
from jaxtyping import Float, Shaped

from brainpace.data.cohort import Cohort

_SIGNATURE_LENGTH = 16
# Above the rounding of float16 or of text, and far below the noise between two real scans.
_RELATIVE_TOLERANCE = 2e-3
_MAX_MATCHES = 8
Signatures = Float[np.ndarray, "_scans 16"]


@lru_cache(maxsize=4)
def _generate_signs(size: int) -> np.ndarray:
    """Use arithmetic and no generator, since stored signatures must match in later releases."""
    mixed = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(mixed >> np.uint64(63), 1, -1).astype(np.float32)


def compute_signature(values: Shaped[np.ndarray, "..."]) -> Float[np.ndarray, " 16"]:
    """Project a scan onto fixed pseudorandom directions, which approximately preserves distances.

    Args:
        values: The preprocessed scan, of any shape.

    Returns:
        The signature, shape (16,).
    """
    flat = np.pad(np.ravel(values).astype(np.float32), (0, -values.size % _SIGNATURE_LENGTH))
    return (flat * _generate_signs(len(flat))).reshape(_SIGNATURE_LENGTH, -1).sum(1)


def find_matching_signatures(first: Signatures, second: Signatures) -> list[tuple[int, int]]:
    """Find the signatures that are equal up to rounding. One with NaN matches nothing.

    Args:
        first: Signatures, shape (n, 16).
        second: Signatures, shape (m, 16).

    Returns:
        Pairs of an index into `first` and one into `second`, at most 8 for each of `first`.
    """
    radii = _RELATIVE_TOLERANCE * np.linalg.norm(first, axis=1)
    order = np.argsort(second[:, 0])
    starts = np.searchsorted(second[order, 0], first[:, 0] - radii, "left")
    ends = np.searchsorted(second[order, 0], first[:, 0] + radii, "right")
    pairs = []
    for i in np.flatnonzero(np.isfinite(radii)):
        neighbors = order[starts[i] : ends[i]]
        is_close = np.linalg.norm(second[neighbors] - first[i], axis=1) <= radii[i]
        pairs += [(int(i), int(j)) for j in np.sort(neighbors[is_close])[:_MAX_MATCHES]]
    return pairs


def check_duplicates(
    cohort: Cohort, signatures: Signatures, file_column: str = "file"
) -> list[str]:
    """Find scans that occur under two participants, and so could be on both sides of a split.

    Args:
        cohort: The cohort.
        signatures: The signature of each scan, NaN if it was not read, shape (n_scans, 16).
        file_column: The column of `cohort.scans` that names the files. If there is no such
            column, messages give the indices of the scans.

    Returns:
        One validation error for each copy.
    """
    participants = cohort.participant_indices
    originals: dict[int, int] = {}
    for i, j in find_matching_signatures(signatures, signatures):
        if j < i and participants[i] != participants[j]:
            originals.setdefault(i, j)
    if file_column in cohort.scans:
        names, remedy = list(cohort.scans[file_column]), "skip it with `exclude`"
    else:
        names = [f"scan {index}" for index in range(len(cohort))]
        remedy = "give both the same participant ID in `groups`"
    return [
        f"{names[original]} and {names[copy]} are the same scan under two IDs. "
        f"Remove the duplicate, or {remedy}."
        for copy, original in originals.items()
    ]
