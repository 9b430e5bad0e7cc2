"""Cross-validation splits that keep participants and groups together, and the label controls."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from brainpace.data.cohort import Cohort
from brainpace.data.labels import Labels, compute_strata, is_continuous, suggest_regression
from brainpace.data.split_files import Roles, read_split_roles
from brainpace.errors import format_items, require
from brainpace.evaluation.design import Design

Codes = Int[np.ndarray, " _scans"]
"""One integer for each scan: a class, participant, group, site or fold index."""
Indices = Int[np.ndarray, " _rows"]
"""Indices of scans."""
FINAL_KEY = (-1, -1)
"""The (repeat, fold) of the model that trains on every scan."""
# Independent random streams. Stored runs depend on these values.
_FOLD_STREAM, _VALIDATION_STREAM, _SHUFFLE_STREAM, _NOISE_STREAM, _TRAINING_STREAM = range(5)


class Split(NamedTuple):
    """One fold of one repeat.

    Attributes:
        repeat: The repeat index.
        fold: The fold index.
        train: Indices of the training scans.
        validation: Indices of the validation scans, which may be none.
        test: Indices of the test scans.
        labels: Label of every scan after any shuffling or label noise, shape (n_scans,).
        seed: The seed for training.
    """

    repeat: int
    fold: int
    train: Indices
    validation: Indices
    test: Indices
    labels: Labels
    seed: int


def _compute_modes(values: Codes, unit_indices: Codes) -> Int[np.ndarray, " units"]:
    """Return the most frequent of the non-negative `values` within each unit."""
    counts = np.zeros((unit_indices.max() + 1, values.max() + 1), int)
    np.add.at(counts, (unit_indices, values), 1)
    return counts.argmax(1)


def _summarize_labels(labels: Labels, unit_indices: Codes) -> Labels:
    """Return each unit's most frequent class, or its mean target."""
    if is_continuous(labels):
        return np.bincount(unit_indices, labels) / np.bincount(unit_indices)
    return _compute_modes(labels, unit_indices)


def _sort_by_stratum(
    labels: Labels, group_indices: Codes, site_indices: Codes, rng: np.random.Generator
) -> Int[np.ndarray, " groups"]:
    """Order the groups by class and then site, or by target quintile; at random within those."""
    # Balancing targets within each site would copy a site's chance deviation from the training
    # folds to the test fold, and a model that knows the site would then predict random targets.
    sites = _compute_modes(site_indices + 1, group_indices) * (not is_continuous(labels))
    strata = compute_strata(_summarize_labels(labels, group_indices))
    return np.lexsort((rng.random(len(sites)), sites, strata))


def assign_stratified_folds(
    labels: Labels,
    group_indices: Codes,
    site_indices: Codes,
    fold_count: int,
    rng: np.random.Generator,
) -> Codes:
    """Assign groups to folds round-robin, stratified by their most frequent class and site.

    Args:
        labels: Class index or target of each scan, shape (n_scans,). Targets are stratified by
            the quintile of each group's mean, and not by site.
        group_indices: The unit that must stay in one fold, shape (n_scans,). See
            `Cohort.group_indices`.
        site_indices: Site index of each scan, or -1 if unknown, shape (n_scans,).
        fold_count: Number of folds.
        rng: Generator that shuffles the groups within each stratum.

    Returns:
        Fold index of each scan in [0, fold_count), shape (n_scans,).
    """
    group_indices = np.unique(group_indices, return_inverse=True)[1]
    order = _sort_by_stratum(labels, group_indices, site_indices, rng)
    group_folds = np.empty(len(order), int)
    group_folds[order] = rng.permutation(fold_count)[np.arange(len(order)) % fold_count]
    return group_folds[group_indices]


def shuffle_labels(
    cohort: Cohort, labels: Labels, blocks: Codes, rng: np.random.Generator
) -> Labels:
    """Permute labels between participants, preserving the dependence within groups.

    A group takes the labels of a group with as many participants, in random order (whole-block
    and within-block permutation). So concordant twins stay concordant, and the number of
    participants in each class is unchanged. Groups whose size is unique exchange labels as a pool.

    Args:
        cohort: The cohort, for its participants and groups.
        labels: Label of each scan, shape (n_scans,). A participant has the most frequent class,
            or the mean target.
        blocks: Labels move only within a block, such as a site. At least -1, shape (n_scans,).
        rng: Generator of the permutation.

    Returns:
        The new label of each scan, shape (n_scans,).
    """
    participants = cohort.participant_indices
    groups = np.empty(participants.max() + 1, int)
    groups[participants] = cohort.group_indices
    group_blocks, sizes = _compute_modes(blocks + 1, cohort.group_indices), np.bincount(groups)
    _, stratum_indices, stratum_sizes = np.unique(
        np.c_[group_blocks, sizes], axis=0, return_inverse=True, return_counts=True
    )
    strata = np.where(stratum_sizes[stratum_indices] > 1, sizes, 0)[groups], group_blocks[groups]
    group_ranks = rng.random(len(sizes))[groups]
    source_order = np.lexsort((rng.random(len(groups)), group_ranks, *strata))
    shuffled = np.empty(len(groups), labels.dtype)
    shuffled[np.lexsort((groups, *strata))] = _summarize_labels(labels, participants)[source_order]
    return shuffled[participants]


def _add_label_noise(
    labels: Labels, participants: Codes, indices: Indices, fraction: float, rng: np.random.Generator
) -> Labels:
    """Give a wrong label to `fraction` of the participants who have a scan in `indices`."""
    candidates = np.unique(participants[indices])
    selected = rng.choice(candidates, round(fraction * len(candidates)), replace=False)
    if is_continuous(labels):
        # The target of another of these participants, so never one of the test fold.
        shifts = rng.integers(1, max(len(candidates), 2), len(selected))
        donors = candidates[(np.searchsorted(candidates, selected) + shifts) % len(candidates)]
        targets = _summarize_labels(labels, participants)
        targets[selected] = targets[donors]
        return np.where(np.isin(participants, selected), targets[participants], labels)
    class_count, offsets = labels.max() + 1, np.zeros(participants.max() + 1, int)
    offsets[selected] = rng.integers(1, class_count, len(selected))
    return (labels + offsets[participants]) % class_count


def require_disjoint(group_indices: Codes, *parts: Indices) -> None:
    """Check that no group has scans in two parts of a split.

    Args:
        group_indices: Group or participant index of each scan, shape (n_scans,).
        *parts: The scan indices of each part.

    Raises:
        InputError: If a group is in two parts.
    """
    groups = np.concatenate([np.unique(group_indices[indices]) for indices in parts])
    require(
        len(groups) == len(np.unique(groups)), "A participant or group is on two sides of a split."
    )


def _require_enough_groups(cohort: Cohort, design: Design) -> None:
    """Check that the cohort can fill the folds of `design`."""
    require(
        cohort.is_regression or len(cohort.classes) > 1,
        f"Only one class remains ({format_items(cohort.classes)}). Check `label` and any filters.",
    )
    if design.split == "site":
        require(
            len(cohort.site_names) > 1 and (cohort.site_indices >= 0).all(),
            '`split="site"` needs two sites or more, and a site for every scan (`site_column`).',
        )
    if design.split == "site" or design.splits or design.test_fraction:
        return
    units = "groups" if "group" in cohort.scans else "participants"
    require(
        not cohort.is_regression or cohort.group_indices.max() + 1 >= design.folds,
        f"Fewer {units} than the {design.folds} folds. Lower `folds`.",
    )
    labels = _summarize_labels(cohort.labels, cohort.participant_indices)[
        cohort.participant_indices
    ]
    small_classes = [
        f"{name} ({group_count})"
        for index, name in enumerate(cohort.classes)
        if (group_count := len(np.unique(cohort.group_indices[labels == index]))) < design.folds
    ]
    require(
        not small_classes,
        f"Fewer {units} than the {design.folds} folds in class {format_items(small_classes)}. "
        f"Lower `folds`, or merge or drop classes with `classes`."
        + suggest_regression(cohort.classes),
    )


def _assign_roles(cohort: Cohort, design: Design, repeat: int, labels: Labels) -> dict[int, Roles]:
    """Return each scan's role, "train" or "test", in each fold of one repeat."""
    groups, sites = cohort.group_indices, cohort.site_indices
    rng = np.random.default_rng([design.seed, _FOLD_STREAM, repeat, 0])
    if design.split == "site":
        scan_folds = _compute_modes(sites, groups)[groups]
    elif design.test_fraction:
        order = _sort_by_stratum(labels, groups, sites, rng)
        # Every 1 / test_fraction-th group of the stratified order.
        is_test = np.diff(np.floor(np.arange(len(order) + 1) * design.test_fraction + 0.5)) > 0
        is_test = np.isin(groups, order[is_test])
        require(
            len(np.unique(labels[is_test])) >= cohort.output_count,
            f"`test_fraction` of {design.test_fraction} leaves "
            f"{'every scan' if cohort.is_regression else 'a class'} out of the test set.",
        )
        return {0: np.where(is_test, "test", "train")}
    else:
        scan_folds = np.full(len(cohort), -1)
        if cohort.fixed_folds is not None:
            scan_folds = cohort.fixed_folds[min(repeat, len(cohort.fixed_folds) - 1)].copy()
        if (is_free := scan_folds < 0).any():
            free_values = labels[is_free], groups[is_free], sites[is_free]
            scan_folds[is_free] = assign_stratified_folds(*free_values, design.folds, rng)
    return {int(f): np.where(scan_folds == f, "test", "train") for f in np.unique(scan_folds)}


def _build_split(
    cohort: Cohort,
    design: Design,
    key: tuple[int, int],
    labels: Labels,
    roles: Roles,
    validation_parts: int,
) -> Split:
    """Add label noise and the validation part to the roles of the fold `key`, (repeat, fold)."""
    participants, groups = cohort.participant_indices, cohort.group_indices

    def create_rng(stream: int) -> np.random.Generator:
        # Seeds are unsigned, and the key of the final model is negative.
        return np.random.default_rng([design.seed, stream, *(index % 2**32 for index in key)])

    order = np.argsort(participants, kind="stable")
    test = order[roles[order] == "test"]
    rest = order[np.isin(roles[order], ("train", "validation"))]
    if design.label_noise:
        rng = create_rng(_NOISE_STREAM)
        labels = _add_label_noise(labels, participants, rest, design.label_noise, rng)
    is_validation = (roles[rest] == "validation") & bool(validation_parts)
    if validation_parts and len(rest) and not is_validation.any():
        sites, rng = cohort.site_indices[rest], create_rng(_VALIDATION_STREAM)
        parts = assign_stratified_folds(labels[rest], groups[rest], sites, validation_parts, rng)
        is_validation = parts == 0
    train, validation = rest[~is_validation], rest[is_validation]
    require_disjoint(groups, train, validation, test)
    require(
        not cohort.is_regression or len(np.unique(labels[train])) > 1,
        f"The training targets of fold {key[1]} do not vary. Check `label` and any filters.",
    )
    absent = [name for i, name in enumerate(cohort.classes) if i not in labels[train]]
    require(
        not absent and (not validation_parts or len(validation)),
        f"Fold {key[1]} has no {format_items(absent) or 'validation'} scans to train with. "
        "Add participants, or merge or drop classes with `classes`.",
    )
    seed = int(create_rng(_TRAINING_STREAM).integers(2**31))
    return Split(*key, train, validation, test, labels, seed)


def make_final_split(cohort: Cohort, design: Design, validation_parts: int) -> Split:
    """Build the split of a final model, which has every scan and no test part."""
    roles = np.full(len(cohort), "train")
    return _build_split(cohort, design, FINAL_KEY, cohort.labels, roles, validation_parts)


def make_splits(
    cohort: Cohort, design: Design, validation_parts: int = 0, permutation: int | None = None
) -> list[Split]:
    """Build every split of a run. No participant or group is in two parts of a split.

    Args:
        cohort: The cohort.
        design: The folds, repeats, seed and label controls.
        validation_parts: Hold out one in this many training groups for validation; 0 for none.
        permutation: The index of a draw of the permutation test, which first shuffles the labels
            within sites.

    Returns:
        The splits, by repeat and then by fold.

    Raises:
        InputError: If a class is too small for the folds.

    Examples:
        >>> from brainpace.data.cohort import build_cohort
        >>> cohort = build_cohort(8, [0, 1] * 4, None)
        >>> [len(split.test) for split in make_splits(cohort, Design(folds=2))]
        [4, 4]
    """
    _require_enough_groups(cohort, design)
    file_roles = read_split_roles(Path(design.splits), cohort) if design.splits else {}
    repeats = sorted({repeat for repeat, _ in file_roles} or range(design.repeats))
    require(
        design.repeats <= repeats[-1] + 1,
        f"`repeats` is {design.repeats}, but `splits` has only {len(repeats)}. Omit it.",
    )
    splits = []
    for repeat in repeats:
        labels = cohort.labels
        if design.shuffle_labels:
            rng = np.random.default_rng([design.seed, _SHUFFLE_STREAM, repeat, 0])
            labels = shuffle_labels(cohort, labels, np.zeros(len(labels), int), rng)
        if permutation is not None:
            rng = np.random.default_rng([design.seed, _SHUFFLE_STREAM, permutation, 1])
            labels = shuffle_labels(cohort, labels, cohort.site_indices, rng)
        fold_roles = {key[1]: roles for key, roles in file_roles.items() if key[0] == repeat}
        fold_roles = fold_roles or _assign_roles(cohort, design, repeat, labels)
        require(
            design.fold is None or design.fold in fold_roles,
            f"`fold` must be one of {format_items(list(fold_roles), 30)}; got {design.fold}.",
        )
        splits += [
            _build_split(cohort, design, (repeat, fold), labels, roles, validation_parts)
            for fold, roles in fold_roles.items()
            if design.fold in (None, fold)
        ]
    return splits
