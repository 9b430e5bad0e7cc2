"""A dataset of volumes, from a table and a directory of images or from arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from brainpace.data.cohort import build_cohort
from brainpace.data.dataset import Dataset, PathLike, list_paths
from brainpace.data.decisions import Decision
from brainpace.data.duplicates import check_duplicates, compute_signature
from brainpace.data.loading import get_file_column, read_cohort
from brainpace.data.options import CohortOptions
from brainpace.data.sources import Source, list_files, passes_filters
from brainpace.data.validation import add_scan_columns, raise_validation_errors
from brainpace.errors import require
from brainpace.io.files import Arrays, compute_hash
from brainpace.settings import select_settings
from cl_ad.data import preprocessing
from cl_ad.data.alignment import MIN_CONTRAST_CORRELATION, Thumbnail
from cl_ad.data.grid import Volume, scale_intensity
from cl_ad.data.images import IMAGE_SUFFIXES
from cl_ad.data.intensity import check_levels
from cl_ad.data.options import VolumeOptions
from cl_ad.data.preprocessing import PreprocessedVolumes, Space
from cl_ad.data.volumes import VolumeChannels, Volumes, compute_mean_volume, iterate_chunks

Options = CohortOptions | VolumeOptions | Sequence[CohortOptions | VolumeOptions] | None
ChannelSignatures = Float[np.ndarray, "scans channels 16"]


class ChannelProfile(NamedTuple):
    """What a new scan of one channel is checked against.

    Attributes:
        thumbnail: The median thumbnail of the training scans.
        contrast_threshold: The contrast correlation below which a scan is of another modality.
        level: The median of the training scans' mean absolute values.
    """

    thumbnail: Thumbnail
    contrast_threshold: float
    level: float

    def to_arrays(self, index: int) -> Arrays:
        """Return the fields by storage key, for the channel `index`."""
        keys = (f"{key}{index or ''}" for key in ("thumbnail", "contrast_threshold", "level"))
        return dict(zip(keys, map(np.asarray, self), strict=True))

    @classmethod
    def from_arrays(cls, arrays: Arrays, index: int) -> "ChannelProfile":
        """Invert `to_arrays`. Format 1 has only the thumbnail."""
        suffix = index or ""
        threshold = arrays.get(f"contrast_threshold{suffix}", MIN_CONTRAST_CORRELATION)
        level = arrays.get(f"level{suffix}", np.nan)
        return cls(arrays[f"thumbnail{suffix}"], float(threshold), float(level))


def get_channel_signatures(reference: Arrays) -> ChannelSignatures:
    """Return the signatures of a run's scans from its `reference`, shape (n, n_channels, 16)."""
    return reference.get("channel_signatures", reference["signatures"][:, None])


def get_input_shape(reference: Arrays) -> tuple[int, ...]:
    """Return the shape of one input of the run that stored `reference`: [C,] D, H, W."""
    channel_count, grid = get_channel_signatures(reference).shape[1], reference["shape"].tolist()
    return (channel_count, *grid) if channel_count > 1 else tuple(grid)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VolumeDataset(Dataset):
    """A cohort and its volumes. `load_dataset` and `build_dataset` create one.

    Attributes:
        volumes: The scans. Indexing with an array of indices gives shape (n, D, H, W), or
            (n, C, D, H, W) for several channels.
        space: The grid and the registration template; None for arrays.
        profiles: What new scans of each channel are checked against; none for arrays.
        roi: The mask that `build_dataset` was given, shape (D, H, W).
        channel_signatures: Shape (n, C, 16) if there are several channels. `signatures` are those
            of the first.
    """

    volumes: Volumes
    space: Space | None = None
    profiles: tuple[ChannelProfile, ...] = ()
    roi: Volume | None = None
    channel_signatures: ChannelSignatures | None = None

    def get_channel_signatures(self) -> ChannelSignatures:
        """Get the signature of each channel of each scan.

        Returns:
            The signatures, shape (n, n_channels, 16).
        """
        signatures = self.channel_signatures
        return self.signatures[:, None] if signatures is None else signatures

    def list_errors(self) -> list[str]:
        """Collect what makes the dataset unfit for training.

        Returns:
            The read errors, then each image of any channel that occurs under two participants.
        """
        errors, signatures = super().list_errors(), self.get_channel_signatures()
        for index in range(1, signatures.shape[1]):
            errors += check_duplicates(self.cohort, signatures[:, index], get_file_column(index))
        return errors

    def build_roi(self) -> Volume | None:
        """Build the mask for rounds with `roi_only`.

        Returns:
            A 0/1 mask, shape (D, H, W); None for arrays that came without one.
        """
        if self.space is None:
            return self.roi
        _, options = select_settings(self.options, CohortOptions, VolumeOptions)
        return preprocessing.build_roi_mask(options, self.space.grid, self.profiles[0].thumbnail)

    def build_reference(self) -> Arrays:
        """Collect what `predict` needs to preprocess and check new scans.

        Returns:
            Arrays by storage key.
        """
        reference = {
            "signatures": self.signatures,
            "shape": np.array(self.volumes.shape[-3:]),
            "mean_volume": compute_mean_volume(self.volumes),
        }
        if self.channel_signatures is not None:
            reference["channel_signatures"] = self.channel_signatures
        if self.space is None:
            return reference
        for index, profile in enumerate(self.profiles):
            reference |= profile.to_arrays(index)
        _, options = select_settings(self.options, CohortOptions, VolumeOptions)
        if options.channel_files:
            reference["channel_files"] = np.array(options.channel_files)
        return reference | self.space.to_arrays()


def _list_sources(
    directories: Sequence[Path], options: CohortOptions, channel_files: tuple[str, ...]
) -> list[Source]:
    """List the images of each channel. No file may belong to two."""
    require(directories, "`data` names no directory.")
    require(
        len(channel_files) in (0, len(directories)),
        f"`channel_files` needs one text for each of the {len(directories)} `data`; got "
        f"{len(channel_files)}.",
    )
    sources, used_paths = [], set[Path]()
    for index, root in enumerate(directories):
        selection = CohortOptions(files=channel_files[index : index + 1])
        names = [
            n for n in list_files(root, IMAGE_SUFFIXES, options) if passes_filters(n, selection)
        ]
        paths = set(map(root.resolve().joinpath, names))
        require(
            used_paths.isdisjoint(paths),
            f"{min(used_paths & paths, default='')} is in two `data`. Each `data` is a channel: "
            "name separate directories, or select each one's files with `channel_files`.",
        )
        sources.append(Source(root, names))
        used_paths |= paths
    return sources


def _check_channel(
    names: Sequence[str], scans: PreprocessedVolumes, space: Space, profile: ChannelProfile | None
) -> tuple[ChannelProfile, list[str]]:
    """Check one channel against a run's `profile`, or else against its own. Return both results."""
    if profile is None:
        thumbnail = preprocessing.compute_median_thumbnail(scans)
        threshold = preprocessing.compute_contrast_threshold(scans, thumbnail)
        profile = ChannelProfile(thumbnail, threshold, float(np.nanmedian(scans.levels)))
        errors = preprocessing.check_alignment(names, scans, thumbnail, space)
    else:
        errors = preprocessing.check_new_scans(
            names, scans, profile.thumbnail, space, profile.contrast_threshold
        )
    if space.intensity == ("none",):
        errors += check_levels(names, scans.levels, profile.level)
    return profile, errors


def _combine_contents(hashes: Sequence[str]) -> str:
    """Hash a scan's channels together. One channel keeps its hash, and an unreadable one has ""."""
    return compute_hash(*hashes) if len(hashes) > 1 and all(hashes) else min(hashes)


def read_dataset(
    cohort: PathLike | Sequence[PathLike] | None,
    data: PathLike | Sequence[PathLike],
    options: Options = None,
    reference: Arrays | None = None,
    stored_decisions: Sequence[Decision] = (),
) -> VolumeDataset:
    """Read as `load_dataset` does, but collect errors in the dataset where reading can continue.

    Args:
        cohort: The cohort table; None for unlabeled scans.
        data: The directory of images, or one for each channel.
        options: As for `load_dataset`.
        reference: For prediction, the result of the training dataset's `build_reference`.
        stored_decisions: For prediction, the training cohort's decisions.

    Returns:
        The dataset, which is not validated yet.
    """
    cohort_options, volume_options = select_settings(options, CohortOptions, VolumeOptions)
    tables, directories = list_paths(cohort), list_paths(data)
    channel_files = volume_options.channel_files
    if reference is not None:
        channel_count = get_channel_signatures(reference).shape[1]
        require(
            len(directories) == channel_count,
            f"The run needs one `data` for each of its {channel_count} channels, in the order of "
            f"training; got {len(directories)}.",
        )
        if not channel_files and len({path.resolve() for path in directories}) < channel_count:
            channel_files = tuple(map(str, reference.get("channel_files", ())))
    sources = _list_sources(directories, cohort_options, channel_files)
    scans, errors = read_cohort(
        tables or None, sources, cohort_options, reference is None, stored_decisions
    )
    is_costly = volume_options.register or reference is not None
    if is_costly:
        raise_validation_errors(errors)
    names = [list(scans.scans[get_file_column(index)]) for index in range(len(sources))]
    paths = [[root / name for name in each] for root, each in zip(directories, names, strict=True)]
    space = (
        preprocessing.choose_space(paths[0], volume_options, len(sources))
        if reference is None
        else Space.from_arrays(reference)
    )
    channels, profiles = [], []
    for index in range(len(sources)):
        channel_space = space.select_channel(index)
        channel = preprocessing.preprocess_files(
            paths[index], channel_space, volume_options.first_axis
        )
        errors += channel.errors
        if not any(channel.contents):
            raise_validation_errors(errors)
        stored = None if reference is None else ChannelProfile.from_arrays(reference, index)
        labels = names[index] if len(sources) == 1 else list(map(str, paths[index]))
        profile, channel_errors = _check_channel(labels, channel, channel_space, stored)
        channels.append(channel)
        profiles.append(profile)
        errors += channel_errors
    contents = list(map(_combine_contents, zip(*(c.contents for c in channels), strict=True)))
    inputs = {"cohort": list(map(str, tables)), "data": list(map(str, directories))}
    images = {
        "roi": volume_options.roi,
        "template": volume_options.template,
        "reference_region": volume_options.reference_region,
    }
    dataset = VolumeDataset(
        cohort=add_scan_columns(scans, content=contents),
        signatures=channels[0].signatures,
        options=(cohort_options, volume_options),
        sources=inputs | {name: path for name, path in images.items() if path},
        read_errors=tuple(errors),
        volumes=channels[0].volumes,
        space=space,
        profiles=tuple(profiles),
    )
    if len(channels) == 1:
        return dataset
    return replace(
        dataset,
        volumes=VolumeChannels([channel.volumes for channel in channels]),
        channel_signatures=np.stack([channel.signatures for channel in channels], 1),
    )


def load_dataset(
    cohort: PathLike | Sequence[PathLike],
    data: PathLike | Sequence[PathLike],
    options: Options = None,
) -> VolumeDataset:
    """Match a table to a directory of images, resample the images, and validate the result.

    Args:
        cohort: The cohort table, or several tables to join.
        data: The directory of images, or one for each channel.
        options: A `brainpace.CohortOptions`, a `cl_ad.VolumeOptions`, or a list of both.

    Returns:
        The dataset. Its volumes are cached on disk, and are read when they are needed.

    Raises:
        InputError: With every unreadable, misaligned or duplicate scan.
    """
    dataset = read_dataset(cohort, data, options)
    dataset.validate()
    return dataset


def build_dataset(
    volumes: Float[np.ndarray, "..."],
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    table: pd.DataFrame | dict | None = None,
    sites: ArrayLike | None = None,
    roi: Float[np.ndarray, "..."] | None = None,
    positive: object = None,
    families: ArrayLike | None = None,
    task: str = "classification",
) -> VolumeDataset:
    """Build and validate a dataset from arrays.

    Args:
        volumes: Shape (n, D, H, W) or (n, C, D, H, W), with left to right last. They are used as
            given, so scale each to about [0, 1]. A memory map is streamed.
        labels: The class or the target of each scan, shape (n,).
        groups: The participant of each scan, shape (n,). By default, each scan is a participant.
        table: Columns that curricula and `covariates` use, with one row for each scan.
        sites: The site of each scan, shape (n,).
        roi: The mask of the "roi" method, shape (D, H, W).
        positive: The patient class; required if the names of two classes leave it unclear.
        families: The family of each scan, shape (n,). A family is never split between folds.
        task: "classification", or "regression" if `labels` are numbers to predict.

    Returns:
        The dataset.

    Raises:
        InputError: If a value is not finite, or one scan occurs under two participants.

    Examples:
        >>> volumes = np.random.default_rng(0).random((6, 8, 8, 8))
        >>> build_dataset(volumes, ["CN", "AD"] * 3)
        <VolumeDataset: 6 scans of 6 participants; classes AD, CN>
    """
    scans = np.asarray(volumes)
    require(
        scans.ndim in (4, 5),
        f"volumes must have shape (n, D, H, W) or (n, C, D, H, W); got {scans.shape}.",
    )
    require(
        scans.ndim == 4 or scans.shape[1] <= scans.shape[-1],
        f"volumes has shape {scans.shape}, whose last axis is too short for left to right. "
        "Channels go on axis 1: (n, C, D, H, W).",
    )
    scans = scans[:, 0] if scans.shape[1:-3] == (1,) else scans
    mask = None if roi is None else np.asarray(roi, np.float32)
    require(
        mask is None or mask.shape == scans.shape[-3:],
        f"roi must have the shape of one scan, {scans.shape[-3:]}; got {np.shape(mask)}.",  # type: ignore[arg-type]
    )
    cohort = build_cohort(len(scans), labels, groups, sites, table, positive, families, task)
    signatures, contents = [], []
    for index, volume in enumerate(v for chunk in iterate_chunks(scans) for v in chunk):
        require(np.isfinite(volume).all(), f"volumes[{index}] holds NaN or infinity.")
        # Scaled as files are, so that a rescaled copy has the same signature.
        channels = volume.reshape(-1, *volume.shape[-3:])
        signatures.append(
            [compute_signature(scale_intensity(c) if np.ptp(c) else c) for c in channels]
        )
        contents.append(compute_hash(volume))
    names = [f"volumes[{index}]" for index in range(len(scans))]
    dataset = VolumeDataset(
        cohort=add_scan_columns(cohort, file=names, content=contents),
        signatures=np.array(signatures)[:, 0],
        volumes=scans,
        roi=mask,
        channel_signatures=np.array(signatures) if scans.ndim == 5 else None,
    )
    dataset.validate()
    return dataset
