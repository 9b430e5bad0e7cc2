"""Which file belongs to which row of the cohort table."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from brainpace.data.cohort_table import CohortTable
from brainpace.data.decisions import Decision, get_decision_value
from brainpace.data.identifiers import normalize_participant_id, normalize_session_id
from brainpace.data.inference.image_types import ImageType, parse_image_type
from brainpace.data.inference.participants import Mention, ParticipantMatching, match_participants
from brainpace.data.inference.paths import ParsedPath, Span, parse_path
from brainpace.data.inference.visits import Match, NamedFile, match_visits
from brainpace.data.options import CohortOptions
from brainpace.data.sources import ParsedSource, passes_filters
from brainpace.errors import format_items


@dataclass
class FileMatching:
    """The result of matching one source.

    Attributes:
        matches: The row of each file that has a usable one.
        image_types: The image type of each of those files.
        unmatched: The reason why each other file is left out.
        decisions: How the files were matched.
        errors: Validation errors.
    """

    matches: dict[str, Match] = field(default_factory=dict)
    image_types: list[ImageType] = field(default_factory=list)
    unmatched: dict[str, str] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def find_participants(
    parsed: ParsedSource,
    known_keys: Collection[str],
    visit_keys: Collection[str],
) -> ParticipantMatching:
    """Find the participant of each name of a source.

    Args:
        parsed: The source.
        known_keys: The normalized IDs of the cohort table.
        visit_keys: The normalized visits of the cohort table.

    Returns:
        The participants, and the rule that locates them.
    """
    paths = parsed.paths
    if parsed.pattern:
        # Without words, a name that does not fit the pattern mentions no participant.
        paths = [path._replace(words=()) for path in paths]
    stored_rule = get_decision_value(parsed.stored_decisions, "participant_match")
    allow_prefix = not parsed.source.row_ids
    matching = match_participants(paths, known_keys, visit_keys, stored_rule, allow_prefix)
    if parsed.pattern:
        return matching._replace(rule=f"{{participant}} in {parsed.pattern}")
    if parsed.source.row_ids:
        cells = [Span(path.stem, 0, len(path.stem)) for path in paths]
        mentions = [Mention(normalize_participant_id(cell.text), cell) for cell in cells]
        exact = [mention if mention.key in known_keys else None for mention in mentions]
        # FreeSurfer's IDs are directory names, which only contain the participant ID.
        if 2 * sum(map(bool, exact)) >= sum(map(bool, matching.mentions)):
            return ParticipantMatching(exact, "the ID cell", {})
        return matching._replace(rule=matching.rule.replace("the file name", "the ID cell"))
    return matching


def _find_by_roster_id(paths: Sequence[ParsedPath], keys: Collection[str]) -> ParticipantMatching:
    """Match ADNI's and AIBL's IDs by their last number, which is the RID of their tables."""
    mentions: list[Mention | None] = []
    for path in paths:
        span = path.participants[-1] if path.participants else Span("", 0, 0)
        adni_id = re.fullmatch(r"(?:\d+_s|aibl)_(\d+)", normalize_participant_id(span.text))
        mentions.append(Mention(adni_id[1], span) if adni_id and adni_id[1] in keys else None)
    return ParticipantMatching(mentions, "the RID at the end of ADNI's ID", {})


def _match_by_name(
    cohort: CohortTable, parsed: ParsedSource, options: CohortOptions
) -> FileMatching:
    """Match by the participants, visits and dates that the paths name."""
    keys = {row.person for row in cohort.rows} - {""}
    participants = find_participants(parsed, keys, {row.visit for row in cohort.rows})
    if cohort.id_column.casefold() == "rid" and not any(participants.mentions):
        participants = _find_by_roster_id(parsed.paths, keys)
    matching = FileMatching(errors=list(participants.errors.values()))
    files = []
    exact_keys = {m.key for m in participants.mentions if m and not m.has_prefix}
    for index, (path, mention) in enumerate(zip(parsed.paths, participants.mentions, strict=True)):
        if mention and mention.has_prefix and mention.key in exact_keys:
            matching.unmatched[path.name] = "derived from a file without its prefix; see `files`"
        elif mention:
            files.append(NamedFile(path, mention))
        elif index not in participants.errors:
            matching.unmatched[path.name] = "no row for its participant"
    results, visit_rule = match_visits(cohort, files, options)
    for (path, mention), result in zip(files, results, strict=True):
        if isinstance(result, Exception):
            matching.errors.append(str(result))
        elif isinstance(result, str) or cohort.rows[result.row].reason:
            reason = result if isinstance(result, str) else "its row is left out"
            matching.unmatched[path.name] = reason
        elif parsed.source.row_ids:
            if result.session_id and not cohort.rows[result.row].session_id:
                label = re.sub(r"(?i)^ses-|[\W_]", "", result.session_id)
                result = result._replace(session_id=f"ses-{label}")
            matching.matches[path.name] = result
        else:
            matching.matches[path.name] = result
            matching.image_types.append(parse_image_type(path, mention.span, result.visit_span))
    participant_count = len({file.participant.key for file in files})
    counts = f"{len(files)} of {len(parsed.paths)} names, {participant_count} participants"
    visit_reason = "the most specific evidence in both the names and the table"
    if not any(row.visit or row.date or row.image_id for row in cohort.rows):
        visit_reason = "the table has no visits, so each scan takes its participant's label"
    matching.decisions = [
        Decision("participant_match", participants.rule, counts),
        Decision("visit_match", visit_rule, visit_reason),
    ]
    return matching


def _match_by_path_column(
    cohort: CohortTable, parsed: ParsedSource, options: CohortOptions
) -> FileMatching:
    """Match by the table's column of paths, which are relative to the source or to the table."""
    root, table_name = parsed.source.root, cohort.table.source
    paths = {path.name: path for path in parsed.paths}
    matching = FileMatching(decisions=[Decision("participant_match", "path column", "by its name")])
    for row in (row for row in cohort.rows if row.path and not row.reason):
        name = row.path.replace("\\", "/")
        if name not in paths:
            locations = (base / name for base in (root, Path(table_name).parent))
            file = next(filter(Path.is_file, locations), None)
            if file is None:
                matching.errors.append(
                    f"{table_name}, row {row.number}: there is no file {name} under {root}. "
                    "Correct the path, or empty the cell to leave the row out."
                )
                continue
            name = Path(os.path.relpath(file, root)).as_posix()
        # The listing has neither files outside the source nor the data file of an Analyze pair.
        is_unlisted = name.startswith("../") or name.lower().endswith(".img")
        if name not in paths and not (is_unlisted and passes_filters(name, options)):
            matching.unmatched[name] = "skipped by `files` or `exclude`, or not a scan"
            continue
        if name in matching.matches:
            first_number = cohort.rows[matching.matches[name].row].number
            matching.errors.append(
                f"{table_name}, rows {first_number}, {row.number}: both name {name}, so they are "
                "the same scan. Keep one row."
            )
        path = paths.get(name) or parse_path(name)
        session = path.session.text if path.session and path.session.text[:4] == "ses-" else ""
        matching.matches[name] = Match(row.position, row.session_id or session, "path column")
        marked = path.participants[-1] if path.participants else None
        id_start, visit_start = path.stem.rfind(row.participant_id), path.stem.rfind(row.session_id)
        id_span, visit_span = (
            Span(text, start, start + len(text)) if text and start >= 0 else None
            for text, start in ((row.participant_id, id_start), (row.session_id, visit_start))
        )
        # A numeric ID or visit may be any number in the path, as in "mwp1".
        id_span = marked or (None if row.participant_id.isdigit() else id_span)
        visit_span = None if row.session_id.isdigit() else visit_span
        matching.image_types.append(parse_image_type(path, id_span, visit_span))
    unlisted = sorted(paths.keys() - matching.matches.keys())
    matching.unmatched |= dict.fromkeys(unlisted, "not in the path column")
    return matching


def match_files(
    cohort: CohortTable, parsed: ParsedSource, options: CohortOptions, use_paths: bool
) -> FileMatching:
    """Match the files of one source to the rows of the table.

    Args:
        cohort: The table.
        parsed: The source.
        options: Filters and `max_gap_days`.
        use_paths: Whether to match by the table's column of paths, and not by the names.

    Returns:
        The matches, and an account of the other files.
    """
    return (_match_by_path_column if use_paths else _match_by_name)(cohort, parsed, options)


def check_unique_files(cohort: CohortTable, matches: Mapping[str, Match]) -> list[str]:
    """Return a validation error for each scan of `cohort` that has several files in `matches`."""
    files = defaultdict(list)
    for name, match in matches.items():
        files[match.row, normalize_session_id(match.session_id)].append(name)
    return [
        f"{cohort.table.source}, row {cohort.rows[row].number}: {len(names)} files for one scan "
        f"({format_items(names)}). Choose with `files` or `exclude`, name their visits with "
        "`path_pattern`, or add a path column."
        for (row, _), names in files.items()
        if len(names) > 1
    ]
