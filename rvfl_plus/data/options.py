"""Settings for reading time series, connectivity matrices and feature tables."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from brainpace.errors import require
from brainpace.settings import Settings, define_setting, range_from


@dataclass(frozen=True)
class ConnectivityOptions(Settings):
    """Settings for reading time series, connectivity matrices and feature tables."""

    regions_in: Literal["columns", "rows"] | None = define_setting(
        None, "The region axis of time series, if the files do not determine it."
    )
    matrix_kind: Literal["correlation", "fisher_z", "covariance"] | None = define_setting(
        None, "What connectivity matrices contain, if their values do not determine it."
    )
    atlas: str | None = define_setting(
        None, "A label image: to extract regions from 4-D NIfTI, and to draw edges on a brain."
    )
    roi_set: str | None = define_setting(
        None, "Which of the atlases in DPABI's ROI_OrderKey to use."
    )
    drop_volumes: int = define_setting(0, "Drop this many first time points.", within=range_from(0))
    band_pass: tuple[float, ...] = define_setting(
        (), "LOW,HIGH in Hz, for 4-D NIfTI.", within=(0, 100)
    )
    repetition_time: float | None = define_setting(
        None,
        "Seconds between frames, for `band_pass`. By default, from JSON sidecars and headers.",
        within=(0.05, 10),
    )
    nuisance: tuple[str, ...] = define_setting(
        (), "Columns of fMRIPrep's confounds file to regress out of 4-D NIfTI; * is a wildcard."
    )
    drop_features: tuple[str, ...] = define_setting(
        (), "Columns of a feature table to ignore; * is a wildcard."
    )
    keep_features: tuple[str, ...] = define_setting(
        (), "Columns of a feature table to use although they resemble row numbers or IDs."
    )
    format_1_reader: bool = define_setting(
        False,
        "Read files as format-1 runs did: infer each matrix's kind alone, ignore sidecars and "
        "outlier files, keep row numbers, and require every view.",
    )

    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = {"format_1_reader": True}

    def __post_init__(self) -> None:
        super().__post_init__()
        is_interval = len(self.band_pass) == 2 and self.band_pass[0] < self.band_pass[1]
        require(
            not self.band_pass or is_interval,
            f"`band_pass` needs LOW,HIGH, as 0.01,0.1; got {self.band_pass}.",
        )
