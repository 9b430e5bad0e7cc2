"""A directory's time series, matrices or 4-D images as one feature block, cached by content."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brainpace.data.decisions import Decision
from brainpace.errors import InputError, format_items, require
from brainpace.io.cache import (
    get_cache_directory,
    read_cached_array,
    read_cached_arrays,
    write_cached_array,
    write_cached_arrays,
)
from brainpace.io.console import track_progress
from brainpace.io.files import compute_hash
from brainpace.runtime.threads import map_in_threads
from rvfl_plus.connectivity import count_regions
from rvfl_plus.data import bold, features, file_layouts, inference
from rvfl_plus.data.features import Connectome, FeatureBlock
from rvfl_plus.data.file_layouts import RegionSet
from rvfl_plus.data.inference import FileEvidence
from rvfl_plus.data.matrix_files import NamedMatrix, read_matrix
from rvfl_plus.data.options import ConnectivityOptions

# Part of each cache key: increment it when a change alters the features or the decisions.
_CACHE_VERSION = 3
_SAMPLE_SIZE = 24
# Resampling the atlas is intended, and uncovered regions are reported as flat.
_EXPECTED_WARNING = re.compile("(?i)resampl|labels were removed|nifti1image|data type|casting")


class StoredView(NamedTuple):
    """What a run recorded of one view, for reading new scans in the same way.

    Attributes:
        feature_count: The number of features.
        names: The names of the regions, or of a table's features. It can be empty.
        decisions: The values of the view's decisions, by name. Format-1 runs have none.
    """

    feature_count: int
    names: tuple[str, ...]
    decisions: Mapping[str, str]


class _ScanFiles(NamedTuple):
    path: Path
    confounds: Path | None = None
    order_key: Path | None = None
    outliers: Path | None = None
    repetition_time: float | None = None


class _Reading(NamedTuple):
    connectome: Connectome | None = None
    region_names: tuple[str, ...] = ()
    evidence: FileEvidence | None = None
    error: str = ""


def _read_with_evidence(path: Path) -> tuple[NamedMatrix, FileEvidence]:
    matrix = read_matrix(path)
    completed = inference.complete_matrix(path, matrix.values)
    matrix = matrix if completed is None else matrix._replace(values=completed)
    return matrix, inference.collect_evidence(path, matrix, completed is not None)


def _censor_outliers(series: np.ndarray, scan: _ScanFiles) -> np.ndarray:
    """Set the time points that XCP-D interpolated to NaN, unless it removed them."""
    if scan.outliers is None:
        return series
    is_outlier = file_layouts.read_outlier_mask(scan.outliers)
    require(
        len(series) in (len(is_outlier), (~is_outlier).sum()),
        f"{scan.path} has {len(series)} time points, but {scan.outliers.name} lists "
        f"{len(is_outlier)}, of which {is_outlier.sum()} are outliers.",
    )
    is_interpolated = len(series) == len(is_outlier)
    return np.where(is_outlier[:, None], np.nan, series) if is_interpolated else series


@dataclass(frozen=True)
class _MatrixReader:
    """Reads matrix files under one set of decisions."""

    options: ConnectivityOptions
    read_file: Callable[[Path], tuple[NamedMatrix, FileEvidence]]
    region_sets: Mapping[Path, RegionSet]
    labels: tuple[int, ...]
    """The union of DPABI's labels in all scans, or () to keep each file's own columns."""
    decisions: Mapping[str, str] = field(default_factory=dict)

    def _select_regions(self, values: np.ndarray, scan: _ScanFiles, key: Path) -> np.ndarray:
        """Keep the columns of one DPABI atlas. A label that this scan lacks gets NaN."""
        region_set = self.region_sets[key]
        require(
            region_set.total_count == values.shape[1]
            or (self.options.format_1_reader and region_set.columns.max() < values.shape[1]),
            f"{key} lists {region_set.total_count} regions, but {scan.path} has {values.shape[1]}.",
        )
        if not self.labels:
            return values[:, region_set.columns]
        columns = dict(zip(region_set.labels, region_set.columns, strict=True))
        padded = np.column_stack([values, np.full(len(values), np.nan)])
        return padded[:, [columns.get(label, -1) for label in self.labels]]

    def _summarize(self, scan: _ScanFiles, matrix: NamedMatrix, evidence: FileEvidence) -> _Reading:
        values, names = matrix.values, matrix.column_names
        if not evidence.matrix and self.decisions["regions_in"] == "rows":
            values, names = np.ascontiguousarray(values.T), matrix.row_names
        if key := scan.order_key:
            values, names = self._select_regions(values, scan, key), tuple(map(str, self.labels))
            values = self._select_regions(values.T, scan, key) if evidence.matrix else values
        if not evidence.matrix:
            series = _censor_outliers(values, scan)[self.options.drop_volumes :]
            return _Reading(features.summarize_time_series(scan.path, series), names, evidence)
        features.validate_region_count(scan.path, len(values))
        if kind := self.decisions.get("matrix_kind"):
            values = inference.convert_to_correlations(scan.path, values, kind)
        else:
            values = inference.convert_format_1_matrix(values, evidence.matrix)
        return _Reading(features.summarize_correlations(scan.path, values), names, evidence)

    def read_scan(self, scan: _ScanFiles) -> _Reading:
        """Read a scan. If the decisions that it needs are missing, return only its evidence."""
        evidence = None
        try:
            matrix, evidence = self.read_file(scan.path)
            if evidence.matrix:
                is_decided = "matrix_kind" in self.decisions or self.options.format_1_reader
            else:
                is_decided = "regions_in" in self.decisions
            return (
                self._summarize(scan, matrix, evidence)
                if is_decided
                else _Reading(None, (), evidence)
            )
        except InputError as error:
            return _Reading(evidence=evidence, error=str(error))


def _decide_layout(
    files: Sequence[FileEvidence],
    sample: Sequence[np.ndarray],
    options: ConnectivityOptions,
    stored: StoredView | None,
) -> list[Decision]:
    """Decide the region axis of time series and the kind of matrices, from all `files`."""
    series, matrices = [f for f in files if not f.matrix], [f for f in files if f.matrix]
    if series and matrices and not options.format_1_reader:
        raise InputError(
            f"{len(matrices)} files are symmetric matrices "
            f"({format_items([file.name for file in matrices], 3)}), and {len(series)} are not "
            f"({format_items([file.name for file in series], 3)}). Time series and matrices "
            "cannot be mixed: choose with `files` or `exclude`."
        )
    decisions, stored_values = [], stored.decisions if stored else {}
    if series and stored:
        axis = stored_values.get("regions_in") or options.regions_in or "columns"
        region_count = count_regions(stored.feature_count)
        decisions.append(inference.reuse_region_axis(series, axis, region_count))
    elif series and options.regions_in:
        decisions.append(Decision("regions_in", options.regions_in, "as set"))
    elif series:
        default = "columns" if options.format_1_reader else None
        decisions.append(inference.infer_region_axis(series, sample, default))
    if matrices and (options.matrix_kind or not options.format_1_reader):
        decisions += inference.infer_matrix_kind(matrices, options.matrix_kind, stored_values)
    return decisions


def _read_scans(
    read_scan: Callable[[_ScanFiles], _Reading], scans: Sequence[_ScanFiles]
) -> list[_Reading]:
    readings = []
    for reading in track_progress(map_in_threads(read_scan, scans), "Reading scans", len(scans)):
        edge_count = len(reading.connectome.edges) if reading.connectome else 0
        require(
            len(scans) * edge_count <= features.MAX_VALUE_COUNT,
            f"{len(scans):,} scans of {edge_count:,} edges are over the limit of "
            f"{features.MAX_VALUE_COUNT:,} values.",
        )
        readings.append(reading)
    return readings


def _read_matrix_files(
    scans: Sequence[_ScanFiles], options: ConnectivityOptions, stored: StoredView | None
) -> tuple[list[_Reading], list[Decision]]:
    """Read under the decisions of a sample, and again only if all files decide otherwise."""
    keys = sorted({scan.order_key for scan in scans if scan.order_key})
    read_key = partial(file_layouts.read_region_set, roi_set=options.roi_set)
    region_sets = dict(zip(keys, map(read_key, keys), strict=True))
    require(
        keys or not options.roi_set or options.format_1_reader or stored
        or not scans[0].path.name.startswith("ROI"),
        f"`roi_set` is {options.roi_set!r}, but there is no ROI_OrderKey beside {scans[0].path}.",
    )  # fmt: skip
    labels = {label for region_set in region_sets.values() for label in region_set.labels}
    if options.format_1_reader or not all(each.labels for each in region_sets.values()):
        labels = set()
    elif labels and stored and all(name.isdecimal() for name in stored.names):
        labels = set(map(int, stored.names)) or labels

    sampled = {}
    for scan in scans[:: -(-len(scans) // _SAMPLE_SIZE)]:
        with suppress(InputError):  # `read_scan` reports it.
            sampled[scan.path] = _read_with_evidence(scan.path)
    sample = [matrix.values for matrix, evidence in sampled.values() if not evidence.matrix]
    reader = _MatrixReader(
        options,
        lambda path: sampled.get(path) or _read_with_evidence(path),
        region_sets,
        tuple(sorted(labels)),
    )
    with suppress(InputError):  # All files together can have evidence that the sample lacks.
        decisions = _decide_layout([e for _, e in sampled.values()], sample, options, stored)
        reader = replace(reader, decisions={name: value for name, value, _ in decisions})
    readings = _read_scans(reader.read_scan, scans)
    try:
        evidence = [reading.evidence for reading in readings if reading.evidence]
        decisions = _decide_layout(evidence, sample, options, stored)
    except InputError as error:
        unreadable = [reading.error for reading in readings if not reading.evidence]
        raise InputError("\n".join([str(error), *unreadable[:20]])) from None
    if (values := {name: value for name, value, _ in decisions}) != reader.decisions:
        readings = _read_scans(replace(reader, decisions=values).read_scan, scans)
    if names := sorted({region_set.name for region_set in region_sets.values()}):
        decisions.append(Decision("roi_set", format_items(names, 3), "from DPABI's ROI_OrderKey"))
    if count := sum(bool(scan.outliers) for scan in scans if "regions_in" in values):
        decisions.append(Decision("outliers", "censored", f"{count} scans have an _outliers.tsv"))
    return readings, decisions


def _read_images(
    scans: Sequence[_ScanFiles], options: ConnectivityOptions, atlas: bold.Atlas
) -> tuple[list[_Reading], list[str]]:
    """Return the readings, and each distinct warning of nilearn as a note."""

    def read_scan(scan: _ScanFiles) -> _Reading:
        try:
            series = bold.extract_time_series(
                scan.path, atlas, options, scan.confounds, scan.repetition_time
            )
            return _Reading(features.summarize_time_series(scan.path, series))
        except InputError as error:
            return _Reading(error=str(error))

    # The warning filters are global, so one context covers all threads.
    with warnings.catch_warnings(record=True, action="always") as records:
        readings = _read_scans(read_scan, scans)
    messages = (
        " ".join(str(record.message).split())
        for record in records
        if record.category in (UserWarning, RuntimeWarning)
    )
    notes = [f"nilearn: {text}" for text in messages if not _EXPECTED_WARNING.search(text)]
    return readings, list(dict.fromkeys(notes))[:5]


def _find_scan_files(
    paths: Sequence[Path], options: ConnectivityOptions, is_image: bool
) -> list[_ScanFiles]:
    if is_image:
        confounds = file_layouts.find_companions(paths, file_layouts.CONFOUNDS_SUFFIX)
        return [
            _ScanFiles(path, confounds=companions[0] if companions and options.nuisance else None)
            for path, companions in zip(paths, confounds, strict=True)
        ]
    outliers = file_layouts.find_companions(paths, file_layouts.OUTLIERS_SUFFIX)
    return [
        _ScanFiles(
            path,
            order_key=file_layouts.find_order_key(path, allow_shared=not options.format_1_reader),
            outliers=companions[0] if companions and not options.format_1_reader else None,
        )
        for path, companions in zip(paths, outliers, strict=True)
    ]


def _hash_scan_files(scan: _ScanFiles) -> str:
    try:
        return compute_hash(
            *filter(None, (scan.path, scan.confounds, scan.order_key, scan.outliers))
        )
    except OSError:
        return "unreadable"  # Reading the scan reports the cause.


def _find_mismatches(values: Mapping[Path, object], message: str) -> list[str]:
    """Format `message` with the value, the mode and an example, for each value but the mode."""
    if not values:
        return []
    [(mode, _)] = Counter(values.values()).most_common(1)
    example = next(path.name for path, value in values.items() if value == mode)
    return [
        f"{path} has {message.format(value, mode)} {example}. Use one atlas, or `exclude` it."
        for path, value in values.items()
        if value != mode
    ]


def _assemble_block(
    paths: Sequence[Path | None], readings: Mapping[Path, _Reading], contents: Sequence[str]
) -> FeatureBlock:
    """Check that the scans have the same regions, and stack them."""
    connectomes = {path: each.connectome for path, each in readings.items() if each.connectome}
    counts = {path: count_regions(len(scan.edges)) for path, scan in connectomes.items()}
    names = {path: each.region_names for path, each in readings.items() if each.region_names}
    errors = list(dict.fromkeys(reading.error for reading in readings.values() if reading.error))
    errors += _find_mismatches(counts, "{} regions, not {} like") or _find_mismatches(
        names, "other region names, or another order, than"
    )
    scans = [connectomes.get(path) if path else None for path in paths]
    if errors:
        return FeatureBlock(
            name="",
            kind="connectome",
            features=np.zeros((len(paths), 0), np.float32),
            names=np.array((), str),
            contents=contents,
            signatures=features.compute_signatures(scans),
            frame_counts=np.full(len(paths), np.nan),
            errors=tuple(errors),
        )
    block = features.stack_connectomes("", scans, contents)
    flat = [path.name for path, scan in connectomes.items() if np.isnan(scan.edges).any()]
    note = f"{len(flat)} scans have flat regions, whose edges count as missing: "
    count = Decision("region_count", str(max(counts.values())), f"in all {len(counts)} scans")
    return replace(
        block,
        names=np.array(next(iter(names.values()), ()), str),
        decisions=(count,),
        notes=(note + format_items(flat),) if flat else (),
    )


def _get_cache_paths(key: str) -> tuple[Path, Path, Path]:
    """Return the entries for the summaries, the correlations and the normalized correlations."""
    directory = get_cache_directory("connectomes")
    normalized_key = compute_hash(key, "normalized")
    return directory / f"{key}.npz", directory / f"{key}.npy", directory / f"{normalized_key}.npy"


def _save_block(key: str, block: FeatureBlock) -> FeatureBlock:
    """Write the block to the cache, and return it with its features on disk."""
    summary_path, features_path, normalized_path = _get_cache_paths(key)
    arrays = {
        "names": block.names,
        "signatures": block.signatures,
        "frame_counts": block.frame_counts,
        "decisions": np.array(block.decisions, str),
        "notes": np.array(block.notes, str),
    }
    write_cached_array(features_path, np.asarray(block.features))
    if block.normalized_features is not None:
        write_cached_array(normalized_path, np.asarray(block.normalized_features))
        arrays["autocorrelation"] = np.asarray(block.autocorrelation)
        arrays["normalized_autocorrelation"] = np.asarray(block.normalized_autocorrelation)
        block = replace(block, normalized_features=normalized_path)
    write_cached_arrays(summary_path, arrays)
    return replace(block, features=features_path)


def _load_block(key: str, contents: Sequence[str]) -> FeatureBlock | None:
    """Return the cached block, or None if one of its entries is missing or damaged."""
    summary_path, features_path, normalized_path = _get_cache_paths(key)
    arrays = read_cached_arrays(summary_path)
    if arrays is None:
        return None
    is_time_series = "autocorrelation" in arrays
    entries = [features_path] + [normalized_path] * is_time_series
    if any(read_cached_array(path, memory_map=True) is None for path in entries):
        return None
    return FeatureBlock(
        name="",
        kind="connectome",
        features=features_path,
        names=arrays["names"],
        contents=contents,
        signatures=arrays["signatures"],
        frame_counts=arrays["frame_counts"],
        autocorrelation=arrays.get("autocorrelation"),
        normalized_features=normalized_path if is_time_series else None,
        normalized_autocorrelation=arrays.get("normalized_autocorrelation"),
        decisions=tuple(Decision(*row) for row in arrays["decisions"].tolist()),
        notes=tuple(arrays["notes"].tolist()),
    )


def read_connectome_block(
    root: Path,
    file_names: Sequence[str],
    options: ConnectivityOptions,
    atlas: bold.Atlas | None = None,
    stored: StoredView | None = None,
) -> FeatureBlock:
    """Read one view's scans, each once, or load their summaries from the cache.

    Args:
        root: The view's directory.
        file_names: Each scan's path under `root`, or "" if the scan lacks the view.
        options: How to read the files.
        atlas: The regions to extract from 4-D images.
        stored: For prediction, the run's record of this view.

    Returns:
        The block, without a name. Its `errors` name every unreadable or inconsistent file.

    Raises:
        InputError: If a decision needs a parameter, because its evidence conflicts or is absent.
    """
    all_paths = [root / name if name else None for name in file_names]
    paths = list(dict.fromkeys(filter(None, all_paths)))
    atlas = atlas if file_layouts.is_bold_image(paths[0].name) else None
    scans, time_decisions = _find_scan_files(paths, options, atlas is not None), []
    if atlas and options.band_pass:
        stored_time = stored.decisions.get("repetition_time") if stored else None
        times, decision = bold.infer_repetition_times(paths, root, options, stored_time)
        scans = [scan._replace(repetition_time=t) for scan, t in zip(scans, times, strict=True)]
        time_decisions.append(decision)
    atlas_hash = compute_hash(atlas.labels, atlas.affine) if atlas else ""
    hashes = dict(zip(paths, map_in_threads(_hash_scan_files, scans), strict=True))
    contents = [hashes[path] + atlas_hash if path else "" for path in all_paths]
    key = compute_hash(
        _CACHE_VERSION,
        contents,
        [path.name for path in paths],
        [scan.repetition_time for scan in scans],
        atlas and atlas.has_orientation,
        replace(options, atlas=None),
        stored,
    )
    if (block := _load_block(key, contents)) is None:
        decisions: list[Decision] = []
        notes: list[str] = []
        if atlas:
            readings, notes = _read_images(scans, options, atlas)
        else:
            readings, decisions = _read_matrix_files(scans, options, stored)
        block = _assemble_block(all_paths, dict(zip(paths, readings, strict=True)), contents)
        block = replace(
            block, decisions=(*decisions, *block.decisions), notes=(*notes, *block.notes)
        )
        block = block if block.errors else _save_block(key, block)
    return replace(block, decisions=(*block.decisions, *time_decisions))
