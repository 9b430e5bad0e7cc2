"""Reporting what reading a cohort found: its summary, its decisions and its validation errors."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from brainpace.data.cohort import Cohort
from brainpace.data.labels import require_known_positive, suggest_regression
from brainpace.errors import InputError, format_as_flags, format_items
from brainpace.io.console import print_output, print_table

_MAX_VALUE_LENGTH = 200


def add_scan_columns(cohort: Cohort, **columns: object) -> Cohort:
    """Return `cohort` with `columns`, each of shape (n_scans,), added to its `scans`."""
    return replace(cohort, scans=cohort.scans.assign(**columns))


def summarize_left_out(cohort: Cohort) -> pd.DataFrame:
    """Group the files and rows that were left out.

    Args:
        cohort: The cohort.

    Returns:
        A frame with the columns kind, reason, count and examples.
    """
    names = cohort.left_out.groupby(["kind", "reason"], sort=False)["name"]
    return names.agg(count="size", examples=lambda n: format_items(list(n), 2)).reset_index()


def print_cohort_summary(cohort: Cohort) -> None:
    """Print the size of `cohort`, what was left out, the decisions and the classes."""
    title = "SYNTHETIC cohort" if cohort.synthetic else "Cohort"
    size = f"{len(cohort)} scans of {cohort.scans['person'].nunique()} participants"
    groups = f" in {cohort.group_indices.max() + 1} groups" if "group" in cohort.scans else ""
    print_output(f"{title}: {size}{groups}.")
    for kind, reason, count, examples in summarize_left_out(cohort).itertuples(index=False):
        noun = kind if count == 1 else f"{kind}s"
        print_output(f"Left out {count} {noun}, {format_as_flags(reason)}: {examples}")
    if cohort.decisions:
        print_output("\nDecisions")
    for name, value, reason in cohort.decisions:
        ellipsis = "..." if len(value) > _MAX_VALUE_LENGTH else ""
        text = value[:_MAX_VALUE_LENGTH] + ellipsis or "none"
        print_output(f"  {name}: {text} ({format_as_flags(reason)})")
    if cohort.classes:
        note = "" if cohort.positive is None else f" (patients: {cohort.classes[cohort.positive]})"
        print_table(cohort.count_by_class(), f"Classes{note}")
    if hint := suggest_regression(cohort.classes):
        print_output(format_as_flags(hint.strip()))
    if cohort.is_regression and len(targets := pd.Series(cohort.labels).dropna()):
        print_output(
            f"\nTarget {cohort.label_column}: mean {targets.mean():.4g}, SD {targets.std():.4g}, "
            f"range {targets.min():.4g} to {targets.max():.4g}.\n"
        )


def raise_validation_errors(errors: Sequence[str], max_count: int | None = 200) -> None:
    """Raise one `InputError` that lists all errors, if there are any.

    Args:
        errors: The messages.
        max_count: The maximum number to list, or None for all.
    """
    if errors:
        lines = [f"{len(errors)} problem{'s' * (len(errors) > 1)}:", *errors[:max_count]]
        omitted_count = len(errors) - len(errors[:max_count])
        lines += [f"and {omitted_count} more."] if omitted_count else []
        raise InputError("\n  ".join(lines))


def require_positive_class(cohort: Cohort) -> None:
    """Raise `InputError` if `cohort` has two classes and no positive one."""
    require_known_positive(cohort.classes, cohort.positive)
