"""Cohorts of tables and file names. `read_cohort` opens no scan, so no scan is written."""

from brainpace import CohortOptions
from brainpace.data.loading import read_cohort
from brainpace.data.sources import Source


def match_names(directory, tables, names, *, stored=(), labelled=True, **options):
    """Write `tables` (one text, or texts by file name), and return (cohort, errors) for `names`."""
    tables = {"cohort.csv": tables} if isinstance(tables, str) else tables or {}
    for file_name, text in tables.items():
        (directory / file_name).write_text(text)
    paths = [directory / file_name for file_name in tables]
    sources = [Source(directory, sorted(names))]
    return read_cohort(paths, sources, CohortOptions(**options), labelled, stored)


def format_table(header, rows):
    """Return CSV text."""
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def get_rows(cohort, *columns):
    """Return `columns` of each scan, as tuples."""
    return list(cohort.scans[list(columns)].itertuples(index=False, name=None))


def get_decisions(cohort):
    """Return the value of each decision, by name."""
    return {decision.name: decision.value for decision in cohort.decisions}


def get_left_out_files(cohort):
    """Return the reason for each file that was left out."""
    return {name: reason for kind, name, reason in cohort.left_out.to_numpy() if kind == "file"}


def format_adni_path(participant_id, date, image_id, description="FDG"):
    """Return a path as ADNI's download tool writes it."""
    name = f"ADNI_{participant_id}_PT_{description}_Br_20070122123023427_1_S25144_I{image_id}.nii"
    return f"ADNI/{participant_id}/{description}/{date}_11_15_31.0/I{image_id}/{name}"
