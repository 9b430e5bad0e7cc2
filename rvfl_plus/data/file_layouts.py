"""Which files of a directory are scans, and which companion files belong to a scan."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from brainpace.data.identifiers import strip_extension
from brainpace.data.options import CohortOptions
from brainpace.data.sources import list_files
from brainpace.errors import format_items, require
from brainpace.io.tables import find_column, parse_numeric_column, read_table

MATRIX_SUFFIXES = (".1d", ".txt", ".csv", ".tsv", ".npy", ".mat")
BOLD_SUFFIXES = (".nii", ".nii.gz")
CONFOUNDS_SUFFIX = r"_(desc-confounds_(timeseries|regressors)|(bold_)?confounds)\.tsv"
OUTLIERS_SUFFIX = r"(_desc-[^_]+)?_outliers\.tsv"
SIDECAR_SUFFIX = r"(_|^)bold\.json"
_DPABI_PREFIX = re.compile(r"(ROISignals|ROICorrelation_FisherZ|ROICorrelation)_")
_SCAN_SUFFIXES = ("_timeseries", "_relmat", "_conmat")
_NOT_A_SCAN = re.compile(
    r"ROI_OrderKey|ROI_CenterOfMass|desc-confounds"
    r"|(^|/)(?i:cohort|participants|phenotyp[^/]*|readme|licen[sc]e)\.(csv|tsv|txt)$"
    r"|(^|/)(rp|FD_[A-Za-z]+)_[^/]*\.txt$"
    r"|_(motion|outliers|confounds|regressors|design|sessions|scans|events|physio|stim|qc|morph"
    r"|reho|alff|coverage|dseg|xfm|rigid|affine)\.\w+$|sub-.*_bold\.\w+$"
)
_BIDS_DERIVATIVE = re.compile(r"sub-[^_]+(_[a-z]+-[^_]+)+_[a-zA-Z]+")


def is_bold_image(name: str) -> bool:
    """Return whether the file name is that of a NIfTI image."""
    return name.lower().endswith(BOLD_SUFFIXES)


def _rank_file(name: str) -> tuple[str, tuple[bool, ...]]:
    """Return the key that the files of one scan share, and this file's rank: signals are first.

    The rank is empty unless the name is one that DPABI or a BIDS pipeline gives to scans.
    """
    path = PurePosixPath(name)
    stem = strip_extension(path.name)
    if prefix := _DPABI_PREFIX.match(stem):
        rank = prefix[1] != "ROISignals", "Fisher" in prefix[1], path.suffix != ".mat"
        return str(path.parent / stem[prefix.end() :]), rank
    if stem.endswith(_SCAN_SUFFIXES):
        scan = re.sub(r"(_(stat|measure)-[^_]+)?_[a-z]+$", "", stem)
        return str(path.parent / scan), (not stem.endswith("_timeseries"),)
    return name, ()


def _select_matrix_files(names: Sequence[str]) -> tuple[list[str], bool]:
    """Return one matrix file for each scan, and whether a pipeline named any as a scan."""
    ranks = {
        name: _rank_file(name)
        for name in names
        if name.lower().endswith(MATRIX_SUFFIXES) and not _NOT_A_SCAN.search(name)
    }
    best_ranks: dict[str, tuple[bool, ...]] = {}
    for scan, rank in ranks.values():
        best_ranks[scan] = min(best_ranks.get(scan, rank), rank)
    has_named_scans = any(best_ranks.values())
    # A BIDS pipeline that names its scans gives every other table another suffix.
    return [
        name
        for name, (scan, rank) in ranks.items()
        if rank == best_ranks[scan]
        and (rank or not (has_named_scans and _BIDS_DERIVATIVE.fullmatch(Path(name).stem)))
    ], has_named_scans


def holds_matrices(root: Path, options: CohortOptions, image_suffixes: tuple[str, ...]) -> bool:
    """Test whether the scans under a path are tables of numbers, as opposed to images.

    Args:
        root: A directory, or a feature table.
        options: The `files` and `exclude` filters.
        image_suffixes: The file extensions that count as images.

    Returns:
        Whether there are time series, or more tables than images.
    """
    if root.is_file():
        return True
    names = list_files(root, MATRIX_SUFFIXES + image_suffixes, options)
    matrices, has_named_scans = _select_matrix_files(names)
    image_count = sum(name.lower().endswith(image_suffixes) for name in names)
    is_afni = any(name.lower().endswith(".1d") for name in matrices)
    return has_named_scans or is_afni or len(matrices) > image_count


def list_scan_files(root: Path, options: CohortOptions, has_atlas: bool) -> list[str]:
    """List one file for each scan. NIfTI files count only where there are no time series.

    Args:
        root: The directory.
        options: The `files` and `exclude` filters.
        has_atlas: Whether there is an atlas to extract time series from NIfTI files with.

    Returns:
        Paths relative to `root`.
    """
    names = list_files(root, MATRIX_SUFFIXES + BOLD_SUFFIXES, options)
    matrices, has_named_scans = _select_matrix_files(names)
    images = list(filter(is_bold_image, names))
    if has_named_scans or len(images) <= len(matrices):
        return matrices
    require(has_atlas, f"{root} holds NIfTI files. They need a run with a label image in `atlas`.")
    return [name for name in images if "_bold." in name] or images


def find_companions(
    paths: Sequence[Path], suffix: str, root: Path | None = None
) -> list[list[Path]]:
    """Find each scan's companion files by BIDS's inheritance principle.

    A companion applies to a scan if the scan's name has all of its entities.

    Args:
        paths: The scans.
        suffix: A regular expression for the end of a companion's name, after its entities.
        root: The highest directory to search. By default, only the scan's own is searched.

    Returns:
        Each scan's companions: from the nearest directory first, and then by most entities.
    """
    pattern = re.compile(f"(?P<entities>.*?){suffix}")

    @cache
    def index_directory(directory: Path) -> dict[str, list[list[str]]]:
        """List [name, *entities] of each candidate by its first entity, such as sub-01."""
        candidates = defaultdict(list)
        for match in filter(None, (pattern.fullmatch(path.name) for path in directory.iterdir())):
            entities = match["entities"].split("_")
            candidates[entities[0]].append([match.string, *entities])
        return candidates

    def iterate_companions(path: Path) -> Iterator[Path]:
        entities = {"", *strip_extension(path.name).split("_")}
        ancestors = [p for p in path.parents if p.is_relative_to(root)] if root else []
        for directory in ancestors or [path.parent]:
            candidates = (c for key in entities for c in index_directory(directory).get(key, ()))
            for name, *required in sorted(candidates, key=lambda c: (len(c), c), reverse=True):
                if entities.issuperset(required):
                    yield directory / name

    return [list(iterate_companions(path)) for path in paths]


def read_outlier_mask(path: Path) -> Bool[np.ndarray, " time"]:
    """Read XCP-D's outliers file: whether each time point is censored, shape (time,)."""
    table = read_table(path, ["framewise_displacement"])
    column = find_column(table, ["framewise_displacement"]) or table.cells.columns[0]
    flags = parse_numeric_column(table, column)
    require(np.isin(flags, (0, 1)).all(), f"{path}: the column {column!r} must hold 0 or 1.")
    return flags == 1


def find_order_key(path: Path, allow_shared: bool) -> Path | None:
    """Find the ROI_OrderKey of a DPABI file.

    Args:
        path: A scan.
        allow_shared: Whether to fall back to DPABISurf's one key for a whole directory.

    Returns:
        The key, or None if `path` is not DPABI's or has no key.
    """
    if not (prefix := _DPABI_PREFIX.match(path.stem)):
        return None
    names = [f"ROI_OrderKey_{path.stem[prefix.end() :]}.tsv"] + ["ROI_OrderKey.tsv"] * allow_shared
    return next((key for key in map(path.with_name, names) if key.is_file()), None)


class RegionSet(NamedTuple):
    """One of the atlases that DPABI joins in a file.

    Attributes:
        name: The atlas's file name.
        columns: Its columns in the file, shape (regions,).
        labels: The "Label in Mask" of each column, or () unless they are distinct integers.
        total_count: The number of columns of all atlases.
    """

    name: str
    columns: Int[np.ndarray, " regions"]
    labels: tuple[int, ...]
    total_count: int


def read_region_set(key: Path, roi_set: str | None) -> RegionSet:
    """Read the columns of one atlas from DPABI's ROI_OrderKey.

    Args:
        key: The key file.
        roi_set: All or part of the atlas's file name. It may be None if the key has one atlas.

    Returns:
        The atlas's columns.
    """
    table = read_table(key, ["Order"])
    names = table.cells.iloc[:, -1].str.replace(r"^.*[/\\]", "", regex=True)
    # Each sphere has its own definition, and together they form one set.
    names = names.where(names.duplicated(keep=False), "single regions")
    sets = list(names.unique())
    matches = [name for name in sets if (roi_set or "").casefold() in name.casefold()]
    matches = [roi_set] if roi_set in sets else matches
    require(
        len(matches) == 1,
        f"DPABI's files join these sets of regions: {format_items(sets, 20)}. Choose one with "
        f"`roi_set`{f'; got {roi_set!r}' if roi_set else ''}.",
    )
    columns = np.flatnonzero(names == matches[0])
    label_column = find_column(table, ["Label in Mask"])
    labels = list(table.cells[label_column].iloc[columns]) if label_column else []
    are_distinct = all(label.isdecimal() for label in labels) and len(set(labels)) == len(labels)
    return RegionSet(
        matches[0], columns, tuple(map(int, labels if are_distinct else ())), len(names)
    )
