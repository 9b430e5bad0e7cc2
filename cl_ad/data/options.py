"""Settings for reading volumes."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from brainpace.errors import require
from brainpace.settings import Settings, define_setting

MAX_PREPARED_VOXELS = 2**24


@dataclass(frozen=True)
class VolumeOptions(Settings):
    """Settings that bring scans to one grid."""

    shape: tuple[int, ...] = define_setting(
        (38, 46, 38), "Voxels from bottom to top, back to front, left to right.", within=(4, 512)
    )
    register: bool = define_setting(False, "Align each scan affinely to MNI, or to `template`.")
    template: str | None = define_setting(None, "An image that defines the space and the box.")
    first_axis: Literal["left", "right"] | None = define_setting(
        None,
        "For headers with no orientation: the side that the first axis runs toward.",
    )
    roi: str | None = define_setting(
        None, "A mask or atlas for the method roi. By default, spheres in MNI space."
    )
    roi_labels: tuple[int, ...] = define_setting((), "The atlas's label numbers to use.")
    clip_outliers: bool = define_setting(
        True, "Raise isolated, very negative voxels to the background level before scaling."
    )
    intensity: tuple[Literal["range", "none", "reference"], ...] = define_setting(
        ("range",),
        "Scale each scan to [0, 1], keep the file's units, or divide by the mean of "
        "`reference_region`. One value, or one for each `data`.",
    )
    reference_region: str | None = define_setting(
        None, 'A mask or atlas for `intensity="reference"`, such as the pons or the cerebellum.'
    )
    reference_labels: tuple[int, ...] = define_setting(
        (), "The label numbers of `reference_region` to use."
    )
    channel_files: tuple[str, ...] = define_setting(
        (), "For channels in one directory: a text for each `data` that its paths must contain."
    )

    PUBLISHED: ClassVar[dict[str, Any]] = {"shape": (40, 98, 98)}
    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = {"shape": (40, 98, 98), "clip_outliers": False}

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.shape) == 3, f"`shape` needs three sizes; got {self.shape}.")
        require(
            self.shape[0] * self.shape[1] * self.shape[2] <= MAX_PREPARED_VOXELS,
            f"`shape` {self.shape} is over the limit of {MAX_PREPARED_VOXELS:,} voxels.",
        )
        require(self.roi or not self.roi_labels, "`roi_labels` needs an atlas in `roi`.")
        require(self.intensity, "`intensity` needs at least one value; got none.")
        # A run stores the path apart from its settings, so `choose_space` requires it.
        require(
            "reference" in self.intensity or not (self.reference_region or self.reference_labels),
            '`reference_region` and `reference_labels` need `intensity="reference"`.',
        )
