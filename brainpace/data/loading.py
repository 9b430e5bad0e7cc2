"""Building a `Cohort` from tables and sources, with an account of all that is left out."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from brainpace.data import file_matching
from brainpace.data.cohort import LEFT_OUT_COLUMNS, Cohort
from brainpace.data.cohort_table import CohortTable, read_cohort_table
from brainpace.data.decisions import Decision
from brainpace.data.file_matching import FileMatching
from brainpace.data.identifiers import (
    normalize_participant_id,
    normalize_session_id,
    normalize_visit,
    strip_extension,
)
from brainpace.data.inference.image_types import (
    decide_image_type,
    find_format_copies,
    parse_image_type,
)
from brainpace.data.inference.participants import find_split_participants
from brainpace.data.inference.paths import ParsedPath
from brainpace.data.inference.visits import Match
from brainpace.data.labels import find_positive_class, sort_classes
from brainpace.data.options import CohortOptions
from brainpace.data.sources import ParsedSource, Source, parse_source
from brainpace.data.validation import raise_validation_errors
from brainpace.errors import InputError, format_items, require
from brainpace.io.tables import Table, find_column

_ROW_COLUMNS = ["participant_id", "session_id", "person", "label", "site", "age", "sex", "motion"]
_SOURCE_DECISIONS = {"participant_match", "visit_match", "path_pattern"}
_SOURCE_DECISIONS |= {"image_type", "modality", "tracer"}
_COPY_REASON = "a copy in another format"


class _Scan(NamedTuple):
    """A visit of a row, and its file in each source ("" for none)."""

    match: Match
    files: list[str]


def _add_source_suffix(name: str, source_index: int) -> str:
    """Return the name of a column or decision for one source. The first has no suffix."""
    return f"{name}_{source_index + 1}" if source_index else name


def get_file_column(source_index: int) -> str:
    """Return the column of `Cohort.scans` that holds the files of the source `source_index`."""
    return _add_source_suffix("file", source_index)


def _parse_sources(
    sources: Sequence[Source],
    table_paths: Sequence[Path],
    options: CohortOptions,
    stored_decisions: Sequence[Decision],
) -> list[ParsedSource]:
    """Parse the names of each source, except the cohort tables themselves."""
    parsed_sources = []
    for index, source in enumerate(sources):
        tables = {os.path.relpath(path.resolve(), source.root.resolve()) for path in table_paths}
        names = [name for name in source.names if os.path.normpath(name) not in tables]
        decisions = [
            decision._replace(name=name)
            for decision in stored_decisions
            for name in _SOURCE_DECISIONS
            if decision.name == _add_source_suffix(name, index)
        ]
        parsed_sources.append(parse_source(source._replace(names=names), options, decisions))
    require(
        not options.path_pattern or any(parsed.pattern for parsed in parsed_sources),
        f"`path_pattern` {options.path_pattern!r} fits no path. The paths look like "
        f"{format_items(sources[0].names, 2) or '-'}.",
    )
    return parsed_sources


def _drop_format_copies(parsed: ParsedSource) -> tuple[ParsedSource, list[str]]:
    """Return the source without the images that it also has in a preferred format, and those."""
    copies = find_format_copies(parsed.source.names)
    paths = [path for path in parsed.paths if path.name not in copies]
    return parsed._replace(paths=paths), sorted(copies)


def _list_pattern_decisions(parsed: ParsedSource, options: CohortOptions) -> list[Decision]:
    """Record the path pattern, if one applies."""
    reason = "given" if options.path_pattern else "as in the run"
    return [Decision("path_pattern", parsed.pattern, reason)] if parsed.pattern else []


def _explain_no_match(cohort: CohortTable, parsed: ParsedSource, matching: FileMatching) -> str:
    """Name the stage at which the files of a source were lost."""
    root, source = parsed.source.root, cohort.table.source
    examples = format_items([path.name for path in parsed.paths], 2) or "-"
    reasons = Counter(matching.unmatched.values())
    if any("visit" in reason or "image ID" in reason for reason in reasons):
        visits = dict.fromkeys(filter(None, (row.session_id or row.date for row in cohort.rows)))
        return (
            f"Files under {root} match participants of {source}, but none matches a visit "
            f"({format_items(list(reasons))}). Visits look like {format_items(list(visits), 3)}; "
            f"files like {examples}. Check `session_column`, `date_column` and `max_gap_days`."
        )
    if "its row is left out" in reasons:
        row_reasons = dict.fromkeys(row.reason for row in cohort.rows if row.reason)
        return (
            f"Every row of {source} that has a file under {root} is left out "
            f"({format_items(list(row_reasons))}). Check `label` and any filters."
        )
    ids = list(dict.fromkeys(row.participant_id for row in cohort.rows))
    return (
        f"No file under {root} matches a usable row of {source}. IDs look like "
        f"{format_items(ids, 2)}; files like {examples}. "
        "Check `data`, `id_column` and any filters, or give `path_pattern` or a path column."
    )


def _match_source(
    cohort: CohortTable, parsed: ParsedSource, options: CohortOptions, use_paths: bool
) -> FileMatching:
    """Match one source. Raise at once if nothing matches, or if reading the files is in vain."""
    parsed, copies = (parsed, []) if use_paths else _drop_format_copies(parsed)
    matching = file_matching.match_files(cohort, parsed, options, use_paths)
    matching.unmatched |= dict.fromkeys(copies, _COPY_REASON)
    decisions, type_errors = decide_image_type(
        matching.image_types, parsed.stored_decisions, options.mix_image_types
    )
    if type_errors or not matching.matches:
        raise_validation_errors([*type_errors, *cohort.errors, *matching.errors], 20)
        raise InputError(_explain_no_match(cohort, parsed, matching))
    matching.decisions += _list_pattern_decisions(parsed, options) + decisions
    matching.errors += file_matching.check_unique_files(cohort, matching.matches)
    return matching


def _combine_sources(matchings: Sequence[FileMatching], sources: Sequence[Source]) -> list[_Scan]:
    """Pair the files of the sources by row and visit, and keep the scans that have enough."""
    scans: dict[int, dict[str, _Scan]] = defaultdict(dict)
    for index, matching in enumerate(matchings):
        file_counts = Counter(match.row for match in matching.matches.values())
        for name, match in matching.matches.items():
            visits, visit = scans[match.row], normalize_visit(match.session_id)
            # If only one side names a visit and each has one file, they are the same scan.
            if len(visits) == file_counts[match.row] == 1 and "" in (visit, *visits):
                visit = min(visits)
            scan = visits.setdefault(visit, _Scan(match, [""] * len(sources)))
            scan.files[index] = scan.files[index] or name
    required = [index for index, source in enumerate(sources) if not source.is_optional]
    sufficient = [
        index for index, s in enumerate(sources) if s.is_optional == sources[0].is_optional
    ]
    return [
        scan
        for visits in scans.values()
        for scan in visits.values()
        if all(scan.files[i] for i in required) and any(scan.files[i] for i in sufficient)
    ]


def _make_sessions_unique(scans: pd.DataFrame, files: Sequence[str]) -> pd.Series:
    """Append the file to the session ID wherever a participant has that ID twice."""
    is_shared = scans.duplicated(["person", "session_id"], keep=False)
    qualified = (scans["session_id"] + " " + pd.Series(files, scans.index)).str.strip()
    return scans["session_id"].mask(is_shared, qualified)


def _build_scan_table(cohort: CohortTable, scans: list[_Scan], has_groups: bool) -> pd.DataFrame:
    """Build `Cohort.scans`."""
    rows = pd.DataFrame([cohort.rows[scan.match.row] for scan in scans])
    table = rows[_ROW_COLUMNS + ["group"] * has_groups].assign(
        session_id=[scan.match.session_id for scan in scans],
        gap_days=[float(scan.match.gap_days) for scan in scans],
    )
    for index in range(len(scans[0].files)):
        table[get_file_column(index)] = [scan.files[index] for scan in scans]
    first_files = [next(filter(None, scan.files)) for scan in scans]
    table["session_id"] = _make_sessions_unique(table, first_files)
    # One spelling for each participant, so that outputs can be grouped by it.
    table["participant_id"] = table.groupby("person")["participant_id"].transform("first")
    return table


def _list_left_out(
    cohort: CohortTable, matchings: Sequence[FileMatching], scans: list[_Scan]
) -> pd.DataFrame:
    """List every file and row that is not part of a scan."""
    records = []
    for index, matching in enumerate(matchings):
        records += [("file", name, reason) for name, reason in sorted(matching.unmatched.items())]
        paired = {scan.files[index] for scan in scans}
        unpaired = [name for name in matching.matches if name not in paired and not matching.errors]
        records += [("file", name, "no file in another source") for name in unpaired]
    used_rows = {scan.match.row for scan in scans}
    for row in cohort.rows:
        if row.position not in used_rows:
            name = f"{row.participant_id} {row.session_id}".strip()
            records.append(("row", f"{name} (row {row.number})", row.reason or "no file"))
    return pd.DataFrame(records, columns=LEFT_OUT_COLUMNS)


def _check_row_keys(cohort: CohortTable, scans: pd.DataFrame) -> list[str]:
    """Return an error if the inferred ID column gives one participant's visits different IDs."""
    ids = scans["participant_id"]
    split = find_split_participants(dict(zip(ids, ids, strict=True)))
    if not split and cohort.id_column.casefold() == "id" and any(row.path for row in cohort.rows):
        stems = scans["file"].map(strip_extension)
        split = find_split_participants(dict(zip(ids, stems, strict=True)))
    return [
        f"{cohort.table.source}: {cohort.id_column} seems to identify scans, since "
        f"{format_items(participant_ids, 3)} are all visits of {stem}. Name a column of "
        f'participants with `id_column`, or confirm with `id_column="{cohort.id_column}"`.'
        for stem, participant_ids in list(split.items())[:1]
    ]


def _is_synthetic(table: Table) -> bool:
    """Return whether a column "synthetic" marks any row."""
    column = find_column(table, ["synthetic"])
    return bool(column and table.cells[column].str.lower().isin(["yes", "true", "1"]).any())


def _read_with_tables(
    table_paths: Sequence[Path],
    parsed_sources: Sequence[ParsedSource],
    options: CohortOptions,
    labelled: bool,
    stored_decisions: Sequence[Decision],
) -> tuple[Cohort, list[str]]:
    """Match the sources to the tables."""
    sources = [parsed.source for parsed in parsed_sources]

    def matches_files(keys: set[str]) -> bool:
        participants = file_matching.find_participants(parsed_sources[0], keys, ())
        return any(participants.mentions) or bool(participants.errors)

    cohort = read_cohort_table(
        table_paths, options, labelled, stored_decisions, matches_files, sources[0].root.is_dir()
    )
    use_paths = any(row.path for row in cohort.rows)
    matchings = [
        _match_source(cohort, parsed, options, use_paths and index == 0)
        for index, parsed in enumerate(parsed_sources)
    ]
    scans = _combine_sources(matchings, sources)
    require(scans, "No scan has a file in every required source. Check `data` and `privileged`.")
    scans.sort(
        key=lambda scan: (
            cohort.rows[scan.match.row].person,
            normalize_session_id(scan.match.session_id),
            scan.files,
        )
    )
    scan_table = _build_scan_table(cohort, scans, bool(options.group_column))
    classes = (
        () if options.task == "regression" else sort_classes(filter(None, scan_table["label"]))
    )
    if cohort.class_order:
        classes = tuple(name for name in cohort.class_order if name in classes)
    decisions, positive = list(cohort.decisions), None
    if labelled:
        positive = find_positive_class(classes, options.positive, cohort.label_column)
    if positive is not None:
        reason = "given" if options.positive else f"by the values of {cohort.label_column}"
        decisions.append(Decision("positive", classes[positive], reason))
    for index, matching in enumerate(matchings):
        decisions += [
            d._replace(name=_add_source_suffix(d.name, index)) for d in matching.decisions
        ]
    result = Cohort(
        scan_table,
        classes,
        positive,
        cohort.table.take(pd.Index([scan.match.row for scan in scans]).to_numpy()),
        _list_left_out(cohort, matchings, scans),
        _is_synthetic(cohort.table),
        cohort.label_column,
        tuple(decisions),
        options.task,
    )
    errors = cohort.errors + [error for matching in matchings for error in matching.errors]
    if labelled and not options.id_column:
        errors += _check_row_keys(cohort, scan_table)
    return result, errors


def _get_participant_id(path: ParsedPath, is_exact: bool) -> str:
    """Return the marked ID, completed by the next number if it has none, or else the whole stem."""
    if not path.participants:
        return path.stem
    marked = path.participants[-1]
    if is_exact or re.search(r"\d", marked.text):
        return marked.text
    # BIDS forbids IDs such as sub-NYU_201 and sub-P-17, but they occur.
    following = next((word for word in path.words if word.start == marked.end + 1), None)
    if following and following.kind == "text" and following.text.isdigit():
        return path.stem[marked.start : following.end].partition("/")[0]
    return marked.text


def _read_without_table(
    parsed_sources: Sequence[ParsedSource], options: CohortOptions
) -> tuple[Cohort, list[str]]:
    """Build an unlabelled cohort whose IDs come from the names."""
    require(len(parsed_sources) == 1, "With several `data`, give `cohort` to pair their files.")
    parsed, copies = _drop_format_copies(parsed_sources[0])
    require(parsed.paths, f"{parsed.source.root} has no scans that can be read. Check `data`.")
    records, image_types = [], []
    for path in parsed.paths:
        if parsed.source.row_ids and not parsed.pattern:
            participant_id, session_id = parsed.source.row_ids[path.name]
        else:
            id_span = path.participants[-1] if path.participants else None
            visit = path.session or path.date
            participant_id = _get_participant_id(path, bool(parsed.pattern))
            session_id = visit.text if visit and not (id_span and visit.overlaps(id_span)) else ""
            image_types.append(parse_image_type(path, id_span, path.session))
        records.append((path.name, participant_id, session_id))
    decisions, type_errors = decide_image_type(
        image_types, parsed.stored_decisions, options.mix_image_types
    )
    raise_validation_errors(type_errors)
    scans = pd.DataFrame(records, columns=["file", "participant_id", "session_id"])
    scans = scans.assign(
        label="", site="", person=scans["participant_id"].map(normalize_participant_id)
    )
    scans["session_id"] = _make_sessions_unique(scans, list(scans["file"]))
    left_out = pd.DataFrame(
        [("file", name, _COPY_REASON) for name in copies], None, LEFT_OUT_COLUMNS
    )
    decisions = _list_pattern_decisions(parsed, options) + decisions
    cohort = Cohort(
        scans, (), None, left_out=left_out, decisions=tuple(decisions), task=options.task
    )
    return cohort, []


def read_cohort(
    table: str | Path | Sequence[str | Path] | None,
    sources: Sequence[Source],
    options: CohortOptions,
    labelled: bool = True,
    stored_decisions: Sequence[Decision] = (),
) -> tuple[Cohort, list[str]]:
    """Match the files of the sources to the rows of the cohort tables. No scan is opened.

    Args:
        table: A table, or several to join by participant and visit. With None, the cohort has no
            labels, and its IDs come from the names of the only source.
        sources: The directories or feature tables.
        options: Column names and filters.
        labelled: Whether a scan needs a label.
        stored_decisions: The decisions of a run, which are reused where they apply.

    Returns:
        The cohort, sorted by participant and visit, and the validation errors of single rows and
        files. The caller raises those, together with its own.

    Raises:
        InputError: If a decision needs a parameter, no file matches, or image types are mixed.
    """
    tables = [table] if isinstance(table, str | Path) else table or []
    table_paths = [Path(path) for path in tables]
    parsed_sources = _parse_sources(sources, table_paths, options, stored_decisions)
    if not table_paths:
        return _read_without_table(parsed_sources, options)
    return _read_with_tables(table_paths, parsed_sources, options, labelled, stored_decisions)
