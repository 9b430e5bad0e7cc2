"""Settings for reading a cohort table and matching it to files."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from brainpace.settings import Settings, define_setting, range_from

Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class CohortOptions(Settings):
    """How to read the cohort tables and match them to files. What is not given is inferred.

    Examples:
        >>> CohortOptions(classes=["CN", "AD"], exclude="AV45").exclude
        ('AV45',)
    """

    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = {
        "missing_values": ("adni",),
        "decode_diagnoses": False,
        "mix_image_types": True,
    }
    CLASSIFICATION_ONLY: ClassVar[tuple[str, ...]] = ("positive", "classes")

    label: str | None = define_setting(None, "The column to predict.")
    positive: str | None = define_setting(None, "The patient class, which sensitivity refers to.")
    id_column: str | None = define_setting(None, "The column of participant IDs.")
    session_column: str | None = define_setting(None, "The column of visits, or 'none'.")
    site_column: str | None = define_setting(None, "The column of sites, or 'none'.")
    classes: tuple[str, ...] = define_setting(
        (), "Classes to keep or merge, in order, as CN,MCI=EMCI+LMCI,AD."
    )
    where: tuple[str, ...] = define_setting(
        (), "Keep rows, as 'SITE=NYU|KKI' or 'age<18'.", repeat=True
    )
    files: tuple[str, ...] = define_setting(
        (), "Use only files whose path contains this text; * is a wildcard.", repeat=True
    )
    exclude: tuple[str, ...] = define_setting(
        (), "Skip files whose path contains this text.", repeat=True
    )
    max_gap_days: int = define_setting(
        90, "The maximum number of days between a scan and its visit.", within=range_from(0)
    )
    group_column: str | None = define_setting(
        None, "The column of families or twin pairs, which no split separates."
    )
    date_column: str | None = define_setting(
        None, "The column of visit dates, or of days since entry, or 'none'."
    )
    path_pattern: str | None = define_setting(
        None, "The position of the ID in a path, as '*_{participant}_{visit}'; * is a wildcard."
    )
    missing_values: tuple[str, ...] = define_setting(
        ("auto",),
        "Missing-value codes, as auto,99,MMSE=-1. auto infers them by column; adni is -1 and -4 "
        "in every column of a table with PTID.",
    )
    mix_image_types: bool = define_setting(
        False, "Accept paths that name different tracers, sequences or processing."
    )
    decode_diagnoses: bool = define_setting(
        True, "Replace the numeric diagnoses of ADNI's DXSUM with CN, MCI and AD."
    )
    task: Task = define_setting(  # noqa: RUF009
        "classification", "Whether the label is a class, or a number such as age or MMSE."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task == "regression":
            self.check_for_regression()
