"""Row and column counts rounded up to a few sizes, so that similar tables share compiled code."""

import numpy as np


def round_up_row_count(row_count: int) -> int:
    """Round up to a multiple of 16; above 128 rows, by at most an eighth."""
    step = max(16, 1 << max(row_count.bit_length() - 4, 0))
    return -(-row_count // step) * step


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Append zeros along the first axis, up to `row_count` rows."""
    padded = np.zeros((row_count, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
