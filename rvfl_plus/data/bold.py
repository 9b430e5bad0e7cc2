"""Regional time series from preprocessed 4-D NIfTI, through nilearn's masker."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from jaxtyping import Float, Int

from brainpace.data.decisions import Decision
from brainpace.data.identifiers import strip_extension
from brainpace.errors import InputError, format_items, require
from brainpace.io.images import IMAGE_ERRORS, has_orientation, open_image, read_voxels
from brainpace.io.tables import parse_numeric_column, read_table, read_text
from rvfl_plus.data.file_layouts import SIDECAR_SUFFIX, find_companions
from rvfl_plus.data.options import ConnectivityOptions

_MIN_REPETITION_TIME, _MAX_REPETITION_TIME = 0.05, 10


class Atlas(NamedTuple):
    """A label image.

    Attributes:
        labels: Each voxel's region label, or 0 for the background, shape (x, y, z).
        affine: Maps voxel indices to millimeters, shape (4, 4).
        has_orientation: Whether the header stated `affine`.
    """

    labels: Int[np.ndarray, "x y z"]
    affine: Float[np.ndarray, "4 4"]
    has_orientation: bool = True

    @property
    def regions(self) -> Int[np.ndarray, " regions"]:
        """The sorted region labels, shape (regions,)."""
        return np.setdiff1d(self.labels, [0])

    def compute_centers(self) -> Float[np.ndarray, "regions 3"]:
        """Return each region's center of mass in millimeters, shape (regions, 3)."""
        from scipy.ndimage import center_of_mass

        voxels = center_of_mass(self.labels != 0, self.labels, self.regions)
        return nib.affines.apply_affine(self.affine, voxels)


def read_atlas(path: Path) -> Atlas:
    """Read the 3-D image of integer labels at `path`."""
    image = open_image(path, 3)
    labels = read_voxels(image)
    require(np.allclose(labels, labels.round(), 0, 1e-3), f"{path} must hold integer labels.")
    return Atlas(labels.round().astype(np.int32), image.affine, has_orientation(image))


def _read_header_time(path: Path) -> float | None:
    with suppress(InputError):  # `extract_time_series` reports it.
        header = open_image(path, 4).header
        unit = {"sec": 1, "msec": 1e-3}.get(header.get_xyzt_units()[1], 0)
        seconds = float(header.get_zooms()[3]) * unit
        return seconds if _MIN_REPETITION_TIME < seconds < _MAX_REPETITION_TIME else None
    return None


def _read_sidecar_time(path: Path) -> float | None:
    text = read_text(path)
    try:
        seconds = json.loads(text.lstrip("\ufeff")).get("RepetitionTime")
        seconds = None if seconds is None else float(seconds)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a valid JSON sidecar ({error}).") from error
    require(
        seconds is None or _MIN_REPETITION_TIME < seconds < _MAX_REPETITION_TIME,
        f"{path}: RepetitionTime is {seconds}, and must be in seconds. Correct it, or set "
        "`repetition_time`.",
    )
    return seconds


def _read_sidecar_times(paths: Sequence[Path], root: Path) -> list[float | None]:
    """Read each image's own sidecar, or else those that it inherits."""
    times = []
    for path, inherited in zip(paths, find_companions(paths, SIDECAR_SUFFIX, root), strict=True):
        own = path.with_name(f"{strip_extension(path.name)}.json")
        sidecars = [sidecar for sidecar in (own, *inherited) if sidecar.is_file()]
        times.append(next(filter(None, map(_read_sidecar_time, sidecars)), None))
    return times


def _format_times(times: Sequence[float]) -> str:
    return ", ".join(f"{seconds:g}" for seconds in sorted({round(time, 4) for time in times}))


def infer_repetition_times(
    paths: Sequence[Path], root: Path, options: ConnectivityOptions, stored: str | None = None
) -> tuple[list[float], Decision]:
    """Decide the scans' repetition times, which can differ between sites.

    A JSON sidecar must agree with the header, unless the header has 1 s, the value that programs
    write by default.

    Args:
        paths: The 4-D images.
        root: The directory of the dataset, for inherited sidecars.
        options: `repetition_time` overrides all files.
        stored: A run's decision. If it is one value, it applies to scans that state none.

    Returns:
        Each scan's repetition time in seconds, and the decision "repetition_time".

    Raises:
        InputError: If the sources conflict, or a scan has none.
    """
    header_times = list(map(_read_header_time, paths))
    if seconds := options.repetition_time:
        stated = _format_times(list(filter(None, header_times))) or "none"
        reason = f"in seconds, as set; the headers state {stated}"
        return [seconds] * len(paths), Decision("repetition_time", f"{seconds:g}", reason)
    sidecar_times = [None] * len(paths) if options.format_1_reader else None
    pairs = list(zip(sidecar_times or _read_sidecar_times(paths, root), header_times, strict=True))
    conflicts = [
        f"{path.name} ({sidecar:g} s and {header:g} s)"
        for path, (sidecar, header) in zip(paths, pairs, strict=True)
        if sidecar and header and header != 1 and not math.isclose(sidecar, header, rel_tol=0.01)
    ]
    require(
        not conflicts,
        "The JSON sidecar and the header disagree on the repetition time of "
        f"{format_items(conflicts, 3)}. Correct them, or set `repetition_time`.",
    )
    stored_time = float(stored) if stored and "," not in stored else None
    known_times = {sidecar or header for sidecar, header in pairs} | {stored_time}
    is_one_default = not options.format_1_reader and bool(known_times - {1, None})
    sources = [
        (sidecar, "JSON sidecar")
        if sidecar
        else (header, "header")
        if header and not (header == 1 and is_one_default)
        else (stored_time, "run")
        for sidecar, header in pairs
    ]
    unknown = [path.name for path, (time, _) in zip(paths, sources, strict=True) if not time]
    require(
        not unknown,
        f"`band_pass` needs the repetition time of {format_items(unknown, 3)}: there is no JSON "
        "sidecar, and the header has no value or the default of 1 s. Set `repetition_time`.",
    )
    times = [time for time, _ in sources if time]
    counts = Counter(source for _, source in sources)
    reason = ", ".join(f"from the {source} for {count} scans" for source, count in counts.items())
    return times, Decision("repetition_time", _format_times(times), f"in seconds, {reason}")


def _read_confounds(
    path: Path, options: ConnectivityOptions, frame_count: int
) -> Float[np.ndarray, "time columns"]:
    table = read_table(path)
    for pattern in options.nuisance:
        require(
            any(fnmatchcase(name, pattern) for name in table.cells),
            f"{path} has no column {pattern!r}. Check `nuisance`.",
        )
    columns = {
        name: parse_numeric_column(table, name)
        for name in table.cells
        if any(fnmatchcase(name, pattern) for pattern in options.nuisance)
    }
    require(
        len(table.cells) == frame_count,
        f"{path} has {len(table.cells)} rows, and its image has {frame_count} frames.",
    )
    # The first row of a derivative is n/a by definition.
    incomplete = [
        f"{name!r} ({np.isnan(values).sum()} of {frame_count} rows)"
        for name, values in columns.items()
        if np.isnan(values[max(options.drop_volumes, 1) :]).mean() > 0.1
    ]
    require(
        not incomplete or options.format_1_reader,
        f"{path} has n/a in {format_items(incomplete)}, which therefore cannot be regressed out. "
        "Skip the scan with `exclude`, or train with other `nuisance` columns.",
    )
    return np.nan_to_num(np.column_stack(list(columns.values())))


def extract_time_series(
    path: Path,
    atlas: Atlas,
    options: ConnectivityOptions,
    confounds_path: Path | None,
    repetition_time: float | None,
) -> Float[np.ndarray, "time regions"]:
    """Average a 4-D image over each region, and clean the signals.

    Args:
        path: The image.
        atlas: The regions. It is resampled to the image's grid.
        options: `drop_volumes`, `nuisance` and `band_pass`.
        confounds_path: fMRIPrep's confounds file, which `nuisance` needs.
        repetition_time: Seconds between frames, which `band_pass` needs.

    Returns:
        The signals, shape (time, regions). A region outside the field of view is constant.
    """
    from nilearn.maskers import NiftiLabelsMasker

    image, start = open_image(path, 4), options.drop_volumes
    is_same_grid = image.shape[:3] == atlas.labels.shape and np.allclose(image.affine, atlas.affine)
    require(
        (has_orientation(image) and atlas.has_orientation)
        or is_same_grid
        or options.format_1_reader,
        f"{path if atlas.has_orientation else 'The `atlas`'} has no orientation in its header "
        "(qform and sform codes are 0), so the regions cannot be located. Restore the affine.",
    )
    confounds, filtering = None, {}
    if options.nuisance:
        if confounds_path is None:
            raise InputError(f"`nuisance` needs a _desc-confounds_timeseries.tsv file for {path}.")
        confounds = _read_confounds(confounds_path, options, image.shape[3])[start:]
    if options.band_pass and repetition_time:
        low, high = options.band_pass
        require(
            low < 0.5 / repetition_time,
            f"`band_pass` starts at {low:g} Hz, above the Nyquist frequency of {path}, "
            f"{0.5 / repetition_time:g} Hz.",
        )
        filtering = {"t_r": repetition_time, "high_pass": low, "low_pass": high}
    labels = nib.Nifti1Image(atlas.labels, atlas.affine)
    masker = NiftiLabelsMasker(labels, standardize=None, reports=False, **filtering)
    try:
        signals = masker.fit_transform(image.slicer[..., start:], confounds=confounds)
    except (IndexError, *IMAGE_ERRORS) as error:
        raise InputError(f"{path} cannot be used with this atlas ({error}).") from error
    series = np.zeros((len(signals), len(atlas.regions)))
    covered_labels = [masker.region_ids_[column] for column in range(signals.shape[1])]
    series[:, np.searchsorted(atlas.regions, covered_labels)] = signals
    return series
