"""Image files to validated volumes on one grid, cached by content and settings."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from brainpace.data.duplicates import Signatures, compute_signature
from brainpace.errors import InputError, require
from brainpace.io.cache import get_cache_directory, read_cached_array, write_cached_array
from brainpace.io.console import track_progress
from brainpace.io.files import Arrays, compute_hash
from brainpace.io.images import list_image_files
from brainpace.runtime.threads import map_in_threads
from cl_ad.data import alignment, mni, registration
from cl_ad.data.alignment import Thumbnail
from cl_ad.data.grid import (
    MNI_BOX,
    Grid,
    Volume,
    choose_box,
    compute_field_of_view,
    resample_image,
    scale_intensity,
)
from cl_ad.data.images import Image, clip_negative_outliers, open_volume, read_image
from cl_ad.data.intensity import ReferenceRegion, check_value_range, read_mask
from cl_ad.data.options import VolumeOptions
from cl_ad.data.volumes import VolumeFiles

# Part of each cache key: increment it when a change alters the preprocessed voxels.
_CACHE_VERSION = 2


class Space(NamedTuple):
    """All that determines how a file becomes a volume. It is stored with a run's models.

    Attributes:
        grid: The target grid.
        template: The image that scans are registered to, or None for no registration.
        clip_outliers: Whether to apply `clip_negative_outliers`.
        intensity: The scaling of each channel, as in `VolumeOptions`.
        reference_region: The region of the scaling "reference".
    """

    grid: Grid
    template: Image | None
    clip_outliers: bool = True
    intensity: tuple[str, ...] = ("range",)
    reference_region: ReferenceRegion | None = None

    def select_channel(self, index: int) -> "Space":
        """Return the space of the channel `index` alone, which shares its cache with other runs."""
        intensity = self.intensity[index]
        region = self.reference_region if intensity == "reference" else None
        return self._replace(intensity=(intensity,), reference_region=region)

    def to_arrays(self) -> Arrays:
        """Return the fields by storage key."""
        arrays = {"box": self.grid.box, "shape": np.array(self.grid.shape)}
        if self.template is not None:
            arrays |= {"template": self.template.data, "template_affine": self.template.affine}
        if self.intensity != ("range",):
            arrays["intensity"] = np.array(self.intensity)
        if self.reference_region:
            arrays["reference_points"] = self.reference_region.points
        # Keys are absent for format 1's behavior: resuming compares a hash of these arrays.
        return arrays | ({"clip_outliers": np.array(True)} if self.clip_outliers else {})

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Space":
        """Restore the space from the result of `to_arrays`."""
        is_registered, points = "template" in arrays, arrays.get("reference_points")
        return cls(
            Grid(arrays["box"], tuple(arrays["shape"].tolist())),
            Image(arrays["template"], arrays["template_affine"]) if is_registered else None,
            "clip_outliers" in arrays,
            tuple(map(str, arrays.get("intensity", ["range"]))),
            None if points is None else ReferenceRegion(points),
        )


class PreprocessedVolumes(NamedTuple):
    """A cohort's scans on one grid.

    Attributes:
        volumes: The cached volumes, shape (n, D, H, W).
        contents: A hash of each scan's files, or "" if the scan is unreadable.
        signatures: Signatures for duplicate detection, shape (n, 16).
        thumbnails: Downsampled volumes, shape (n, *THUMBNAIL_SHAPE).
        errors: One message for each unreadable scan.
        levels: The mean absolute value of each volume, NaN if it is unreadable, shape (n,).
    """

    volumes: VolumeFiles
    contents: list[str]
    signatures: Signatures
    thumbnails: alignment.Thumbnails
    errors: list[str]
    levels: Float[np.ndarray, " n"]


def choose_space(paths: Sequence[Path], options: VolumeOptions, channel_count: int = 1) -> Space:
    """Choose the grid from a template or from the headers, never from the scans' values.

    Args:
        paths: The cohort's image files, of its first channel.
        options: The shape, template, registration and intensity settings.
        channel_count: Number of channels.

    Returns:
        The space.
    """
    require(
        len(options.intensity) in (1, channel_count),
        f"`intensity` needs one value, or one for each of the {channel_count} `data`; got "
        f"{','.join(options.intensity)}.",
    )
    intensity, region = options.intensity * (channel_count // len(options.intensity)), None
    if "reference" in intensity:
        require(options.reference_region, '`intensity="reference"` needs a `reference_region`.')
        mask_path, labels = options.reference_region or "", options.reference_labels
        mask = read_mask(mask_path, labels, options.first_axis, "reference_labels")
        region = ReferenceRegion.from_mask(mask)
    template = read_image(Path(options.template), options.first_axis) if options.template else None
    if template is not None:
        box = choose_box(compute_field_of_view(template.data.shape, template.affine))
    elif options.register:
        template, box = mni.load_tissue_map("t1"), MNI_BOX
    else:
        box_counts: Counter[tuple[float, ...]] = Counter()
        for path in paths[:: max(1, len(paths) // 100)]:
            with suppress(InputError):  # `preprocess_files` reports it.
                image, affine = open_volume(path, options.first_axis)
                box = choose_box(compute_field_of_view(image.shape, affine))
                box_counts[tuple(box.round(3).ravel())] += 1
        box = np.reshape(box_counts.most_common(1)[0][0], (2, 3)) if box_counts else MNI_BOX
    space = Space(Grid(box, options.shape), None, options.clip_outliers, intensity, region)
    if options.register and template is not None:
        registration.import_simple_itk()
        return space._replace(template=registration.downsample_image(template))
    return space


def preprocess_volume(path: Path, space: Space, first_axis: str | None) -> Volume:
    """Read, register, resample and scale one scan.

    Args:
        path: The image file.
        space: The target space of one channel.
        first_axis: As in `VolumeOptions`.

    Returns:
        float16 values, in [0, 1] under the scaling "range", shape `space.grid.shape`.
    """
    image = read_image(path, first_axis)
    if space.clip_outliers:
        image = clip_negative_outliers(image)
    if space.template is not None:
        try:
            transform = registration.find_transform(image, space.template)
        except RuntimeError as error:
            raise InputError(
                f"{path} could not be registered. Inspect it, or skip it with `exclude`."
            ) from error
        image = image._replace(affine=transform @ image.affine)
    volume = resample_image(image, space.grid)
    require(
        volume.min() < volume.max(),
        f"{path} is constant within the cohort's box, {space.grid.box.round().tolist()} mm. "
        "Align it with the other scans, or skip it with `exclude`.",
    )
    if space.intensity == ("range",):
        return scale_intensity(volume).astype(np.float16)
    if space.reference_region:
        volume = volume / space.reference_region.compute_mean(image, path)
    check_value_range(volume, path)
    return volume.astype(np.float16)


def preprocess_files(
    paths: Sequence[Path], space: Space, first_axis: str | None
) -> PreprocessedVolumes:
    """Preprocess scans in parallel. A valid cache entry is reused, and a damaged one rebuilt.

    Args:
        paths: The image files.
        space: The target space of one channel.
        first_axis: As in `VolumeOptions`.

    Returns:
        The volumes, and a message for each unreadable file.
    """
    cache_directory = get_cache_directory("volumes")
    settings_hash = compute_hash(_CACHE_VERSION, first_axis, *space.to_arrays().values())
    signatures = np.full((len(paths), 16), np.nan, np.float32)
    thumbnails = np.zeros((len(paths), *alignment.THUMBNAIL_SHAPE), np.float32)
    cache_paths, contents = [cache_directory] * len(paths), [""] * len(paths)
    levels = np.full(len(paths), np.nan)

    def process_scan(index: int) -> str:
        """Fill the scan's entry of each output, or return an error message."""
        try:
            content = compute_hash(*list_image_files(paths[index]))
        except OSError as error:
            return f"{paths[index]} cannot be read ({error.strerror})."
        cache_path = cache_directory / f"{compute_hash(settings_hash, content)}.npy"
        volume = read_cached_array(cache_path)
        if volume is None:
            try:
                volume = preprocess_volume(paths[index], space, first_axis)
            except InputError as error:
                return str(error)
            write_cached_array(cache_path, volume)
        values = volume.astype(np.float32)
        levels[index] = np.abs(values).mean()
        if space.intensity != ("range",) and np.ptp(values):
            # So that a rescaled copy is a duplicate, and the alignment check is unchanged.
            values = scale_intensity(values)
        signatures[index] = compute_signature(values)
        thumbnails[index] = alignment.build_thumbnail(values, space.grid)
        cache_paths[index], contents[index] = cache_path, content
        return ""

    messages = map_in_threads(process_scan, range(len(paths)))
    errors = list(filter(None, track_progress(messages, "Preprocessing scans", len(paths))))
    volumes = VolumeFiles(cache_paths, (len(paths), *space.grid.shape))
    return PreprocessedVolumes(volumes, contents, signatures, thumbnails, errors, levels)


def _sample_thumbnails(preprocessed: PreprocessedVolumes) -> alignment.Thumbnails:
    """Return the thumbnails of up to 200 readable scans."""
    indices = np.flatnonzero([bool(content) for content in preprocessed.contents])
    return preprocessed.thumbnails[indices[:: 1 + len(indices) // 200]]


def compute_median_thumbnail(preprocessed: PreprocessedVolumes) -> Thumbnail:
    """Return the cohort's median thumbnail, which a few misaligned scans do not affect."""
    return np.median(_sample_thumbnails(preprocessed), axis=0)


def compute_contrast_threshold(preprocessed: PreprocessedVolumes, reference: Thumbnail) -> float:
    """Compute the contrast correlation below which a new scan is of another modality.

    Args:
        preprocessed: The training scans.
        reference: Their median thumbnail.

    Returns:
        `MIN_CONTRAST_CORRELATION`, or less if the training scans themselves come close to it.
    """
    correlations = alignment.compute_contrast_correlation(
        _sample_thumbnails(preprocessed), reference
    )
    return float(np.fmin(alignment.MIN_CONTRAST_CORRELATION, np.quantile(correlations, 0.02) - 0.3))


def check_alignment(
    names: Sequence[str], preprocessed: PreprocessedVolumes, reference: Thumbnail, space: Space
) -> list[str]:
    """Check that a cohort's scans are aligned with each other.

    Args:
        names: Each scan's file name.
        preprocessed: The scans.
        reference: Their median thumbnail.
        space: Their space.

    Returns:
        One message for each misaligned scan.
    """
    error = alignment.estimate_misalignment(preprocessed.thumbnails, reference, space.grid.box)
    remedy = "Align with `register`" if space.template is None else "Try another `template`"
    return [
        f"{names[index]} is not aligned with the other scans: {_format_error(error, index)}. "
        f"{remedy}, or skip it with `exclude`."
        for index in np.flatnonzero(error.is_misaligned).tolist()
        if preprocessed.contents[index]
    ]


def _format_error(error: alignment.AlignmentError, index: int) -> str:
    return f"offset {error.offset_mm[index]:.0f} mm, correlation {error.correlation[index]:.2f}"


def check_new_scans(
    names: Sequence[str],
    preprocessed: PreprocessedVolumes,
    reference: Thumbnail,
    space: Space,
    contrast_threshold: float,
) -> list[str]:
    """Check that new scans have the position and the modality of a run's training scans.

    Args:
        names: Each new scan's file name.
        preprocessed: The new scans.
        reference: The run's median thumbnail.
        space: The run's space.
        contrast_threshold: The run's result of `compute_contrast_threshold`.

    Returns:
        One message for each scan that the run's models cannot be applied to.
    """
    error = alignment.estimate_misalignment(preprocessed.thumbnails, reference, space.grid.box)
    contrasts = alignment.compute_contrast_correlation(preprocessed.thumbnails, reference)
    remedy = "Align it to their space" if space.template is None else "Check its header and extent"
    messages = []
    for index in (index for index, content in enumerate(preprocessed.contents) if content):
        # Each measure is affected by the other's cause, so misalignment leaves the cause open.
        if error.is_misaligned[index]:
            messages.append(
                f"{names[index]} is not aligned with the scans that the run was trained on, or is "
                f"of another modality: {_format_error(error, index)}. {remedy}, or skip it with "
                "`exclude`."
            )
        elif contrasts[index] < contrast_threshold:
            messages.append(
                f"{names[index]} is of another modality than the scans that the run was trained "
                f"on: its tissue contrast correlates {contrasts[index]:.2f} with theirs, below "
                f"{contrast_threshold:.2f}. Use a run of its modality, or skip it with `exclude`."
            )
    return messages


def build_roi_mask(options: VolumeOptions, grid: Grid, reference: Thumbnail) -> Volume:
    """Resample the user's mask or atlas regions to the grid, or build the default spheres.

    Args:
        options: The `roi` and `roi_labels` settings.
        grid: The scans' grid.
        reference: The median thumbnail, which must be in MNI space for the default spheres.

    Returns:
        A 0/1 mask, shape `grid.shape`.
    """
    if options.roi is None:
        require(
            alignment.is_in_mni(reference, grid.box),
            "The default region of interest is in MNI space, and these scans are not. "
            "Give a mask in `roi`, or align them with `register`.",
        )
        return mni.build_default_roi(grid)
    image = read_mask(options.roi, options.roi_labels, options.first_axis, "roi_labels")
    mask = resample_image(image, grid) >= 0.5
    require(mask.any(), f"{options.roi} covers no voxel of the scans. Check its space.")
    return mask.astype(np.float32)
