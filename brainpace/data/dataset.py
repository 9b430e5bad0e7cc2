"""What the datasets of both studies have in common, and their validation."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from brainpace.data.cohort import Cohort
from brainpace.data.duplicates import Signatures, check_duplicates
from brainpace.data.labels import describe_task
from brainpace.data.validation import raise_validation_errors, require_positive_class
from brainpace.settings import Settings

PathLike = str | os.PathLike[str]


def list_paths(paths: PathLike | Sequence[PathLike] | None) -> list[Path]:
    """Return none, one or several paths as a list."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    return [Path(path) for path in paths or ()]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """A cohort and its scans. Each study has a subclass that holds the scans' values.

    Attributes:
        cohort: One row for each scan, with its participant, label and site. Arrays of the
            dataset and a model's outputs follow the order of `cohort.scans`, not of your table.
        signatures: A short projection of each scan, by which copies are found.
        options: The settings that the files were read with.
        sources: The paths that were read, by parameter name.
        notes: Findings that are not errors.
        read_errors: What was wrong with the table or the files.
    """

    cohort: Cohort
    signatures: Signatures
    options: tuple[Settings, ...] = ()
    sources: Mapping[str, str | list[str]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    read_errors: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.cohort)

    def __repr__(self) -> str:
        participant_count = self.cohort.participant_indices.max() + 1
        return (
            f"<{type(self).__name__}: {len(self)} scans of {participant_count} participants; "
            f"{describe_task(self.cohort.classes)}>"
        )

    def list_errors(self) -> list[str]:
        """Collect what makes the dataset unfit for training.

        Returns:
            The read errors, then each scan that occurs under two participants.
        """
        return [*self.read_errors, *check_duplicates(self.cohort, self.signatures)]

    def validate(self) -> None:
        """Raise `InputError` if `list_errors` has any, or if the positive class is unclear."""
        raise_validation_errors(self.list_errors())
        require_positive_class(self.cohort)
