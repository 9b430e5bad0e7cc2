"""Cohorts that are built from arrays."""

import numpy as np
import pandas as pd
import pytest

from brainpace import InputError
from brainpace.data.cohort import build_cohort
from brainpace.data.duplicates import check_duplicates, compute_signature


@pytest.mark.parametrize("labels", [["Demented", "Nondemented"], [1, 2], ["a", "b"]])
def test_build_cohort_raises_on_unclear_positive_class(labels):
    with pytest.raises(InputError, match="`positive`"):
        build_cohort(2, labels, None)
    assert build_cohort(2, labels, None, positive=labels[0]).positive == 0


@pytest.mark.parametrize("labels", [["CN", "MCI"], [0, 1], [0.0, 1.0], [False, True], ["x", "AD"]])
def test_build_cohort_finds_evident_positive_class(labels):
    cohort = build_cohort(2, labels, None)
    assert cohort.classes[cohort.positive] == str(labels[1])


@pytest.mark.parametrize("as_frame", [False, True])
def test_build_cohort_reads_series_by_position(as_frame):
    labels = pd.Series(["CN", "AD", "AD"], [7, 5, 5], "category")
    table = {"MMSE": pd.Series([29, 20, 21], [9, 8, 7])}
    table = pd.DataFrame(table) if as_frame else table | {"age": pd.Series([1, 2, 3], list("abc"))}
    cohort = build_cohort(3, labels, pd.Series([2, 1, 1], list("xyz")), table=table)
    assert (list(cohort.labels), list(cohort.participant_indices)) == ([1, 0, 0], [1, 0, 0])
    assert list(cohort.table.cells["MMSE"]) == [29, 20, 21]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"groups": [1]}, r"`groups` has shape \(1,\)"),
        ({"groups": [1, None]}, "`groups` has no value for 1 scans"),
        ({"groups": None, "table": {"a": [1, 2], "b": [1]}}, "`table` has 1 rows"),
    ],
)
def test_build_cohort_names_invalid_parameter(arguments, cause):
    with pytest.raises(InputError, match=cause):
        build_cohort(2, [0, 1], **arguments)


def test_group_indices_are_transitive():
    participants, families = list("aabbcde"), ["y", "x", "y", "z", "z", None, None]
    cohort = build_cohort(7, [0] * 7, participants, families=families)
    assert list(cohort.group_indices) == [0, 0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("groups", "error_count"), [(None, 1), ([0, 1, 2, 3], 1), ([0, 1, 0, 3], 0)]
)
def test_check_duplicates_finds_rounded_copy_under_another_id(groups, error_count):
    scans = np.random.default_rng(0).normal(size=(4, 500))
    scans[2], scans[3] = scans[0].astype(np.float16), np.nan
    signatures = np.stack([compute_signature(scan) for scan in scans])
    errors = check_duplicates(build_cohort(4, [0, 1, 0, 1], groups), signatures)
    assert [error[:17] for error in errors] == ["scan 0 and scan 2"] * error_count
