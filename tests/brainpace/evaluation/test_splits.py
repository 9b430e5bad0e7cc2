from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainpace import Design, InputError
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.splits import make_splits, require_disjoint


def make_cohort(seed, participant_count=60, order_seed=None):
    """Return participants with 1 to 3 scans each, in 3 classes and 4 sites."""
    scan_counts = np.random.default_rng(seed).integers(1, 4, participant_count)
    ids = np.repeat(np.arange(participant_count), scan_counts)
    ids = ids if order_seed is None else np.random.default_rng(order_seed).permutation(ids)
    return build_cohort(len(ids), ids % 3, ids, ids % 4)


def make_family_cohort(seed):
    """Return 40 families of 1 to 3 participants, with random labels and sites."""
    rng = np.random.default_rng(seed)
    families = np.repeat(np.arange(40), rng.integers(1, 4, 40))
    labels, sites = rng.integers(0, 2, (2, len(families)))
    return build_cohort(len(families), labels, None, sites, families=families), families


@given(st.integers(0, 999), st.integers(30, 90), st.integers(2, 6))
def test_splits_partition_participants_into_stratified_folds(seed, count, folds):
    cohort = make_cohort(seed, count)
    participants = cohort.participant_indices
    splits = make_splits(cohort, Design(folds=folds, seed=seed), validation_parts=5)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(cohort)))
    for split in splits:
        parts = [set(participants[part]) for part in (split.train, split.validation, split.test)]
        assert sum(map(len, parts)) == len(set().union(*parts)) == count
        assert abs(len(parts[1]) - (count - len(parts[2])) / 5) < 1
    for label in range(3):
        sizes = [len(set(participants[s.test[cohort.labels[s.test] == label]])) for s in splits]
        assert max(sizes) - min(sizes) <= 1


@given(st.integers(0, 999), st.sampled_from(["kfold", "site"]))
def test_splits_keep_families_together(seed, split_kind):
    cohort, families = make_family_cohort(seed)
    splits = make_splits(cohort, Design(split=split_kind, seed=seed), validation_parts=4)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(cohort)))
    for split in splits:
        parts = [set(families[part]) for part in (split.train, split.validation, split.test)]
        assert sum(map(len, parts)) == 40


@given(st.integers(0, 999))
def test_shuffled_labels_move_between_whole_families(seed):
    cohort, families = make_family_cohort(seed)
    shuffled = make_splits(cohort, Design(shuffle_labels=True, seed=seed, fold=0))[0].labels
    before, after = (
        [tuple(sorted(labels[families == family])) for family in range(40)]
        for labels in (cohort.labels, shuffled)
    )
    assert Counter(before) == Counter(after)
    assert before != after


def test_splits_equal_those_of_format_1():
    """The expected values come from the release that wrote format 1."""
    design = Design(folds=3, seed=1, shuffle_labels=True, label_noise=0.2)
    split = make_splits(make_cohort(0, 18), design, validation_parts=4, permutation=2)[1]
    assert (split.test.tolist(), split.validation.tolist(), split.seed) == (
        [18, 19, 20, 23, 24, 28, 29, 30, 7, 9, 13, 14, 15],
        [16, 17, 25, 26, 27, 10],
        1578976864,
    )
    assert "".join(map(str, split.labels)) == "11122000211022220011100002222220000"


@given(st.integers(0, 999))
def test_splits_are_independent_of_row_order_and_other_jobs(seed):
    first, second = make_cohort(seed), make_cohort(seed, order_seed=seed)
    expected = make_splits(first, Design(repeats=3), 5)[7]
    actual = make_splits(second, Design(repeats=2, fold=2), 5)[1]
    assert actual.seed == expected.seed
    np.testing.assert_array_equal(
        second.participant_indices[actual.train], first.participant_indices[expected.train]
    )


def test_require_disjoint_raises_on_shared_participant():
    with pytest.raises(InputError, match="two sides"):
        require_disjoint(np.array([0, 1, 1]), np.array([0, 1]), np.array([2]))


def test_shuffled_labels_are_per_participant_and_per_repeat():
    cohort = make_cohort(0)
    splits = make_splits(cohort, Design(shuffle_labels=True, repeats=2, fold=0))
    first, second = (split.labels for split in splits)
    assert (first != second).mean() > 0.4
    assert (first != cohort.labels).mean() > 0.4
    assert len(set(zip(cohort.participant_indices, first, strict=True))) == 60


def test_permutation_stays_within_sites():
    labels, sites = np.r_[[0] * 15, [1] * 5, [0] * 5, [1] * 15], np.repeat([0, 1], 20)
    shuffled = make_splits(build_cohort(40, labels, None, sites), Design(), permutation=3)[0].labels
    assert (shuffled[:20].sum(), shuffled[20:].sum()) == (5, 15)
    assert (shuffled != labels).any()


def test_label_noise_excludes_test_fold():
    cohort = make_cohort(0)
    for split in make_splits(cohort, Design(label_noise=0.25), 5):
        is_wrong = split.labels != cohort.labels
        assert not is_wrong[split.test].any()
        assert len(set(cohort.participant_indices[is_wrong])) == 12


def test_site_split_tests_one_site_per_fold():
    cohort = make_cohort(0)
    splits = make_splits(cohort, Design(split="site"))
    assert [set(cohort.site_indices[split.test]) for split in splits] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize(
    ("labels", "families", "cause"),
    [
        ([0] * 10 + [1] * 3, None, r"Fewer participants .* class 1 \(3\)"),
        ([0] * 7 + [1] * 6, [*range(7), *"xxxyyy"], r"Fewer groups .* class 1 \(2\)"),
    ],
)
def test_class_smaller_than_fold_count_raises(labels, families, cause):
    with pytest.raises(InputError, match=cause):
        make_splits(build_cohort(13, labels, None, families=families), Design())
