"""Which of a participant's rows each file belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from brainpace.data.cohort_table import CohortTable, Row
from brainpace.data.identifiers import normalize_visit
from brainpace.data.inference import dates
from brainpace.data.inference.participants import Mention
from brainpace.data.inference.paths import (
    ParsedPath,
    Position,
    Span,
    iterate_phrases,
    list_positions,
)
from brainpace.data.options import CohortOptions
from brainpace.errors import InputError, format_items

# Words that name a visit even where the table lacks it.
_VISIT_WORD = re.compile(
    r"bl|sc|baseline|screening|pre|post|(?:fu|follow[-_ ]?up)[-_]?\d*"
    r"|(?:m|v|y|tp|mo|wk|yr|months?|weeks?|years?|wave|timepoint)[-_]?\d{1,3}"
    r"|\d{1,3}[-_]?(?:m|mo|wk|yr|months?|weeks?|years?)",
    re.IGNORECASE,
)
_ACQUISITION_KEYS = ("acq-", "desc-", "task-", "rec-", "ce-", "space-", "atlas-", "seg-", "fwhm-")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MAX_VISIT_WORDS = 4


class NamedFile(NamedTuple):
    """A file whose participant is in the table.

    Attributes:
        path: Its path.
        participant: The participant that the path names.
    """

    path: ParsedPath
    participant: Mention


class Match(NamedTuple):
    """A file and its row.

    Attributes:
        row: The index of the row.
        session_id: The visit of the scan, or "".
        rule: The evidence by which the row was selected.
        gap_days: The days from the visit to the scan, or NaN.
        visit_span: The part of the path that names the visit, if any.
        is_fallback: Whether a nearer visit was skipped because it has no label.
    """

    row: int
    session_id: str
    rule: str
    gap_days: float = np.nan
    visit_span: Span | None = None
    is_fallback: bool = False


class _AmbiguousVisitError(InputError):
    """One file could belong to several visits. The other files can still be matched."""


def _get_own_part(file: NamedFile, span: Span | None) -> Span | None:
    """Return `span`, unless it is part of the participant ID."""
    return None if span and span.overlaps(file.participant.span) else span


def _list_free_phrases(file: NamedFile) -> list[tuple[int, int, Span]]:
    """List the runs of untyped words outside the ID and outside BIDS entities."""
    words, id_span = file.path.words, file.participant.span
    excluded = [id_span, *(e for e in file.path.entities if e.text.startswith(_ACQUISITION_KEYS))]
    if not id_span.text.isdigit():
        copies = re.finditer(re.escape(id_span.text), file.path.stem)
        excluded += [Span(copy[0], *copy.span()) for copy in copies]
    return [
        (first, last, span)
        for first, last, span in iterate_phrases(file.path, _MAX_VISIT_WORDS)
        if all(word.kind == "text" for word in words[first : last + 1])
        and not any(map(span.overlaps, excluded))
    ]


def _follows_id(file: NamedFile, span: Span) -> bool:
    """Return whether `span` is the next word after the participant ID."""
    return span.start == file.participant.span.end + 1


@dataclass(frozen=True, eq=False)
class _VisitMatcher:
    """The evidence of a whole source, from which each file's row follows."""

    cohort: CohortTable
    files: Sequence[NamedFile]
    options: CohortOptions

    @cached_property
    def rows_by_participant(self) -> dict[str, list[Row]]:
        rows = defaultdict(list)
        for row in self.cohort.rows:
            if not row.is_repeated:
                rows[row.person].append(row)
        return rows

    @cached_property
    def visits(self) -> set[str]:
        return {row.visit for row in self.cohort.rows} - {""}

    @cached_property
    def time_origin(self) -> str:
        column = self.cohort.date_column
        return dates.get_time_origin(self.cohort.table, column) if column else ""

    @cached_property
    def row_days(self) -> np.ndarray:
        return dates.parse_visit_times(self.cohort.table, self.cohort.date_column or "").days

    @cached_property
    def has_known_sessions(self) -> bool:
        sessions = (file.path.session for file in self.files)
        return any(normalize_visit(span.text) in self.visits for span in filter(None, sessions))

    def get_date(self, file: NamedFile) -> str:
        """Return the date in a file's path, as it is written."""
        span = _get_own_part(file, file.path.date)
        return span.text if span else ""

    def get_own_visit(self, file: NamedFile) -> str:
        """Return the marked visit, the day or the date in a file's path."""
        spans = (_get_own_part(file, span) for span in (file.path.session, file.path.day))
        return next((span.text for span in spans if span), self.get_date(file))

    @cached_property
    def has_several_visits(self) -> bool:
        """Whether the paths name two visits of a participant whose rows are used."""
        visits = {
            (file.participant.key, self.get_own_visit(file))
            for file in self.files
            if not all(row.reason for row in self.rows_by_participant[file.participant.key])
        }
        return len(visits) > len({key for key, _ in visits})

    def get_session_id(self, file: NamedFile) -> str:
        """Name a scan's visit after its path. Stored runs identify the scan by this name."""
        visit, date = self.get_own_visit(file), self.get_date(file)
        if self.has_several_visits or visit.startswith("ses-"):
            return visit
        return date if _ISO_DATE.fullmatch(date) else ""

    @cached_property
    def file_days(self) -> dict[str, float]:
        """The day number of each date in the paths."""
        names = {date: file.path.name for file in self.files if (date := self.get_date(file))}
        # Each spelling is decided separately, since one source may merge several downloads.
        by_form = defaultdict(list)
        for date in names:
            by_form[re.sub(r"\w", "0", date)].append(date)
        days: dict[str, float] = {}
        for texts in by_form.values():
            locations = [names[text] for text in texts]
            days |= zip(texts, dates.parse_dates(texts, locations.__getitem__), strict=True)
        return days

    @cached_property
    def visit_names(self) -> dict[str, list[Span]]:
        """For each path, the unmarked words or the number that name a visit."""
        if not self.visits:
            return {}
        known, typed = defaultdict(list), defaultdict(list)
        numbers: dict[Position, list[tuple[NamedFile, Span]]] = defaultdict(list)
        for file in self.files:
            for first, last, span in _list_free_phrases(file):
                if span.text.isdigit():
                    for position in list_positions(file.path, first, last):
                        numbers[position].append((file, span))
                elif normalize_visit(span.text) in self.visits:
                    known[file.path.name].append(span)
                elif _VISIT_WORD.fullmatch(span.text):
                    typed[file.path.name].append(span)
        # Keep the longest runs, so that "post_2" is not also "post".
        names = {
            name: [
                s
                for s in spans
                if not any(s.overlaps(t) and len(t.text) > len(s.text) for t in spans)
            ]
            for name, spans in (typed | known).items()
        }
        return names if known else names | self.select_numbers(numbers)

    def select_numbers(
        self, numbers: dict[Position, list[tuple[NamedFile, Span]]]
    ) -> dict[str, list[Span]]:
        """Select the position, if any, whose numbers vary and are the participants' visits."""
        hit_counts = {}
        for position, entries in numbers.items():
            hits = [
                visit
                for file, span in entries
                for visit in {row.visit for row in self.rows_by_participant[file.participant.key]}
                if visit == normalize_visit(span.text)
            ]
            min_fraction = 0.5 if all(_follows_id(*entry) for entry in entries) else 0.9
            if len(set(hits)) > 1 and len(hits) >= min_fraction * len(entries):
                hit_counts[position] = len(hits)
        selected = defaultdict(list)
        for position, count in hit_counts.items():
            for file, span in numbers[position] if count == max(hit_counts.values()) else ():
                selected[file.path.name].append(span)
        return selected

    @cached_property
    def visit_word_counts(self) -> set[int]:
        """The lengths of the paths that name a visit."""
        return {len(f.path.words) for f in self.files if f.path.name in self.visit_names}

    def select_row(self, file: NamedFile, rows: list[Row]) -> Row | None:
        """Select among rows that the same evidence matches. They must agree on label and site."""
        usable = [row for row in rows if not row.reason]
        if not usable:
            return rows[0] if rows else None
        if len({(row.label, row.site) for row in usable}) > 1:
            raise self.build_question(file, usable)
        return usable[0]

    def build_question(self, file: NamedFile, rows: list[Row]) -> InputError:
        """Build the error for a file whose visit is unknown."""
        return _AmbiguousVisitError(
            f"{file.path.name} could be any of rows {format_items([row.number for row in rows])} "
            f"of {self.cohort.table.source}, or another visit. Name its visit with `path_pattern` "
            "or a path column, or choose one visit with `where`."
        )

    def match_named(self, file: NamedFile, span: Span, rule: str) -> Match | str:
        """Match the visit that `span` names."""
        visit, rows = normalize_visit(span.text), self.rows_by_participant[file.participant.key]
        row = self.select_row(file, [row for row in rows if row.visit == visit])
        if row is None:
            return "no row for its visit"
        session_id = row.session_id or self.get_session_id(file)
        return Match(row.position, session_id, rule, visit_span=span)

    def match_nearest(self, file: NamedFile, day: float, session_id: str, rule: str) -> Match | str:
        """Match the nearest visit that has a label, or else the nearest."""
        rows, max_gap = self.rows_by_participant[file.participant.key], self.options.max_gap_days
        nearest = dates.find_nearest([row.position for row in rows], self.row_days, day, max_gap)
        if nearest is None:
            return f"no visit within {max_gap} days"
        labelled = [row.position for row in rows if row.has_label]
        closest = dates.find_nearest(labelled, self.row_days, day, max_gap)
        index = nearest if closest is None else closest
        same_day = [row for row in rows if self.row_days[row.position] == self.row_days[index]]
        row = self.select_row(file, same_day) or rows[0]
        if rule == "date" or normalize_visit(session_id) == row.visit:
            session_id = row.session_id or session_id
        is_fallback = bool(self.row_days[index] != self.row_days[nearest])
        rule = f"the nearest labelled visit by {rule}"
        return Match(row.position, session_id, rule, day - self.row_days[index], None, is_fallback)

    def match_only_row(self, file: NamedFile, session_id: str) -> Match | str:
        """Match a file whose visit cannot be compared with the table's."""
        all_rows = self.rows_by_participant[file.participant.key]
        # A filter chooses the visit if it is about visits, or if the choice cannot matter.
        has_one_label = len({row.label for row in all_rows}) == 1
        rows = [r for r in all_rows if not (r.fails_visit_filter or (r.reason and has_one_label))]
        if all(row.reason for row in rows):
            return Match((rows or all_rows)[0].position, session_id, "participant alone")
        other_numbers = [
            span
            for _, _, span in (_list_free_phrases(file) if rows[0].visit.isdigit() else ())
            if re.fullmatch(r"\d\d?", span.text) and _follows_id(file, span)
            if normalize_visit(span.text) != rows[0].visit
        ]
        if len(rows) > 1 or other_numbers:
            raise self.build_question(file, rows)
        return Match(rows[0].position, rows[0].session_id or session_id, "participant alone")

    def match_file(self, file: NamedFile) -> Match | str:
        """Apply the most specific evidence that both the path and the table have."""
        path, rows = file.path, self.rows_by_participant[file.participant.key]
        session, day = _get_own_part(file, path.session), _get_own_part(file, path.day)
        date, has_visits = self.get_date(file), any(row.visit for row in rows)
        own_name = self.get_session_id(file)
        if path.image_id and any(row.image_id for row in rows):
            row = self.select_row(file, [row for row in rows if row.image_id == path.image_id])
            if row is None:
                return "no row for its image ID"
            return Match(row.position, row.session_id or own_name, "image ID")
        if day and self.time_origin == "entry":
            return self.match_nearest(file, float(day.text[1:]), own_name, "days since entry")
        is_dated = date and self.time_origin == "date"
        if session and has_visits and (self.has_known_sessions or not is_dated):
            return self.match_named(file, session, "marked visit name")
        if is_dated:
            name = date if _ISO_DATE.fullmatch(date) else own_name
            return self.match_nearest(file, self.file_days[date], name, "date")
        if has_visits and self.visit_names:
            spans = self.visit_names.get(path.name, [])
            if len({normalize_visit(span.text) for span in spans}) > 1:
                raise self.build_question(file, rows)
            if spans:
                return self.match_named(file, spans[-1], "visit name")
            if len(self.visits) > 1 or len(path.words) in self.visit_word_counts:
                return "names no visit of the table, as other files do"
        return self.match_only_row(file, own_name)


def _drop_competing_fallbacks(results: list[Match | str | InputError]) -> None:
    """Leave out a scan whose nearest visit has no label, if a nearer scan has the labelled one."""
    by_visit = defaultdict(list)
    for index, result in enumerate(results):
        if isinstance(result, Match):
            rank = result.is_fallback, abs(result.gap_days)
            by_visit[result.row, result.session_id].append((rank, index))
    for entries in by_visit.values():
        for rank, index in entries:
            if rank[0] and rank > min(entries)[0]:
                results[index] = "its nearest visit has no label"


def match_visits(
    cohort: CohortTable, files: Sequence[NamedFile], options: CohortOptions
) -> tuple[list[Match | str | InputError], str]:
    """Match each file of one source to a row of its participant.

    The evidence, in order: ADNI's image ID, days since entry, a marked visit ("ses-"), a date, and
    a visit's name in the path. A file with none of these matches only if there is one row.

    Args:
        cohort: The table.
        files: The files whose participant is in the table.
        options: Gives `max_gap_days`.

    Returns:
        For each file its match, or the reason why it has no row, or the question that it raises;
        and a description of the evidence that was used.
    """
    matcher = _VisitMatcher(cohort, files, options)
    results: list[Match | str | InputError] = []
    for file in files:
        try:
            results.append(matcher.match_file(file))
        except _AmbiguousVisitError as error:
            results.append(error)
    _drop_competing_fallbacks(results)
    counts = Counter(result.rule for result in results if isinstance(result, Match))
    return results, "; ".join(rule for rule, _ in counts.most_common())
