"""Parsing a path into typed parts. Other modules decide what they mean for a cohort."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from brainpace.data.identifiers import strip_extension
from brainpace.errors import require

_START, _END = r"(?<![^\W_])", r"(?![^\W_])"
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_MONTH_NAME = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_TIME = r"(?:[T_ -]\d\d(?P<colon>[_:.-])\d\d(?P=colon)\d\d(?:\.\d+)?|[T_ ]\d\d[:h-]\d\d|T\d{4,6})?"
# In order of preference, since ADNI's file names also hold the date of processing, compactly.
_DATES = [
    re.compile(rf"(?<!\d)(?P<date>{date}){_TIME}(?!\d)")
    for date in (
        rf"{_YEAR}(?P<dash>[-_./]){_MONTH}(?P=dash){_DAY}",
        rf"{_DAY}(?P<dash>[-_.]){_DAY}(?P=dash)(?:{_YEAR})|{_DAY}[-_]?{_MONTH_NAME}[-_]?{_YEAR}",
        rf"\d\d?(?P<dash>[-.])\d\d?(?P=dash){_YEAR}|{_YEAR}-\d\d?-\d\d?",
        rf"{_START}{_YEAR}{_MONTH}{_DAY}(?![^\W_T])",
    )
]
_SESSION = re.compile(
    rf"{_START}(?:sess?-(?:\d{{4}}-\d\d-\d\d|[^\W_]+)|(?i:ses|session|visit)[-_ ]?\d+{_END})"
)
_ACQUISITION = rf"(?i:run|echo|res|series|acq|chunk|split)[-_]\d[^\W_]*{_END}"
_WORD = re.compile(
    rf"(?P<session>{_SESSION.pattern})|(?P<acquisition>{_ACQUISITION})|(?P<text>[^\W_]+)"
)
# An SPM prefix, such as mwp1, may end in a digit.
_ADNI_ID = re.compile(r"(?:(?<!\d)|(?<=[cp]\d))\d{3}_S_\d{4,5}(?!\d)", re.IGNORECASE)
_BIDS_ID = re.compile(r"sub-[^\W_]+", re.IGNORECASE)
_IMAGE_ID = re.compile(rf"(?<=[/_])I(\d+){_END}")
_DAY_NUMBER = re.compile(rf"{_START}d(\d{{4,5}}){_END}")
_ENTITY = re.compile(r"(?<=_)([a-z]+)-([^_./]+)")
_ADNI_SERIES = re.compile(rf"([^/]+)/{_YEAR}-\d\d-\d\d(?:_[\d_.]+/[^/]+|[^/]*/[IS]\d+)/[^/]+$")
_PATTERN_FIELDS = {
    "{participant}": r"(?P<participant>[^/]+?)",
    "{visit}": r"(?P<visit>[^\W_]+)",
    "*": r"[^/]*",
}


class Span(NamedTuple):
    """A substring of a path.

    Attributes:
        text: The substring.
        start: The offset of its first character.
        end: The offset after its last character.
    """

    text: str
    start: int
    end: int

    def overlaps(self, other: "Span | Word") -> bool:
        """Return whether this span shares a character with `other`."""
        return self.start < other.end and other.start < self.end


class Word(NamedTuple):
    """An indivisible part of a path. A date or "run-2" is one word, so no number in it is an ID.

    Attributes:
        text: The word.
        start: The offset of its first character.
        end: The offset after its last character.
        kind: The type of the word.
        component: The index of its directory or file name within the path.
    """

    text: str
    start: int
    end: int
    kind: Literal["text", "date", "session", "acquisition"]
    component: int


class ParsedPath(NamedTuple):
    """The typed parts of a path. A part that is absent is empty or None.

    Attributes:
        name: The path.
        stem: The path without its extension. Offsets refer to it.
        words: Its words, in order.
        participants: IDs that are marked as such: by "sub-", ADNI's form, or `path_pattern`.
        session: A visit that is marked as such, as "ses-M012" or "visit_2".
        date: The date, without its time.
        day: OASIS-3's days since entry, as in "d0129".
        image_id: ADNI's image number.
        entities: The "key-value" parts of the file name.
        description: The series description in a directory tree from ADNI or AIBL.
    """

    name: str
    stem: str
    words: tuple[Word, ...]
    participants: tuple[Span, ...]
    session: Span | None
    date: Span | None
    day: Span | None
    image_id: str
    entities: tuple[Span, ...]
    description: str


def _get_span(match: re.Match[str], group: int | str = 0) -> Span:
    """Return one group of `match`."""
    return Span(match[group], *match.span(group))


def _find_last(pattern: re.Pattern[str], text: str, group: int | str = 0) -> Span | None:
    """Return one group of the last match of `pattern` in `text`."""
    matches = list(pattern.finditer(text))
    return _get_span(matches[-1], group) if matches else None


def _find_dates(stem: str) -> list[re.Match[str]]:
    """Find the dates that do not overlap, the preferred one first."""
    dates: list[re.Match[str]] = []
    for pattern in _DATES if "19" in stem or "20" in stem else ():
        for match in reversed(list(pattern.finditer(stem))):
            if not any(_get_span(match).overlaps(_get_span(date)) for date in dates):
                dates.append(match)
    return dates


def _split_words(stem: str, dates: list[re.Match[str]]) -> Iterator[Word]:
    """Yield the words of `stem`, with each of `dates` as one word."""
    offset = 0
    for date in [*sorted(dates, key=re.Match.start), None]:
        for match in _WORD.finditer(stem, offset, date.start() if date else len(stem)):
            component = stem.count("/", 0, match.start())
            yield Word(match[0], *match.span(), match.lastgroup, component)  # type: ignore[arg-type]
        if date:
            yield Word(date[0], *date.span(), "date", stem.count("/", 0, date.start()))
            offset = date.end()


def compile_path_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `CohortOptions.path_pattern`.

    Args:
        pattern: Consecutive components of a path, with "{participant}", optionally "{visit}" (one
            word), and "*" for any text within a component. The extension may be omitted.

    Returns:
        A regular expression for `parse_path`.
    """
    parts = re.split(r"(\{[^{}]*\}|\*)", pattern.replace("\\", "/").strip("/"))
    fields = [part for part in parts[1::2] if part != "*"]
    require(
        sorted(fields) in (["{participant}"], ["{participant}", "{visit}"]),
        "`path_pattern` must contain {participant} once, and may contain {visit} once; "
        f"got {pattern!r}.",
    )
    body = "".join(_PATTERN_FIELDS.get(part) or re.escape(part) for part in parts)
    # The greedy prefix prefers the file name to a directory.
    return re.compile(rf"^(?:.*/)?{body}(?:/|$)")


def parse_path(
    name: str, pattern: re.Pattern[str] | None = None, has_extension: bool = True
) -> ParsedPath:
    """Parse a path into typed parts.

    Args:
        name: A relative path with forward slashes.
        pattern: The result of `compile_path_pattern`. If given, it alone marks the participant.
        has_extension: Whether `name` ends in a file extension.

    Returns:
        The parts.

    Examples:
        >>> path = parse_path("3/MPRAGE/2007-11-20_09_30_45.0/I90000/scan_run-2.nii")
        >>> [word.text for word in path.words]
        ['3', 'MPRAGE', '2007-11-20_09_30_45.0', 'I90000', 'scan', 'run-2']
        >>> path.date.text, path.image_id, path.description
        ('2007-11-20', '90000', 'MPRAGE')
    """
    stem = strip_extension(name) if has_extension else name
    dates, session = _find_dates(stem), _find_last(_SESSION, stem)
    if pattern is None:
        matches = list(_ADNI_ID.finditer(stem)) or list(_BIDS_ID.finditer(stem))
        participants = tuple(map(_get_span, matches))
    else:
        match = pattern.search(stem) or pattern.search(name)
        participants = (_get_span(match, "participant"),) if match else ()
        session = _get_span(match, "visit") if match and "visit" in pattern.groupindex else session
    image_id, series = _find_last(_IMAGE_ID, stem, 1), _ADNI_SERIES.search(stem)
    return ParsedPath(
        name,
        stem,
        tuple(_split_words(stem, dates)),
        participants,
        session,
        _get_span(dates[0], "date") if dates else None,
        _find_last(_DAY_NUMBER, stem),
        image_id.text if image_id else "",
        tuple(map(_get_span, _ENTITY.finditer(stem, stem.rfind("/") + 1))),
        series[1] if series else "",
    )


def iterate_phrases(path: ParsedPath, max_word_count: int) -> Iterator[tuple[int, int, Span]]:
    """Enumerate the runs of consecutive words that lie within one component.

    Args:
        path: The path.
        max_word_count: The maximum length of a run.

    Yields:
        The indices of the first and the last word, and the span of the run.
    """
    for first_index, first in enumerate(path.words):
        run = path.words[first_index : first_index + max_word_count]
        for last_index, last in enumerate(run, first_index):
            if last.component == first.component:
                span = Span(path.stem[first.start : last.end], first.start, last.end)
                yield first_index, last_index, span


class Position(NamedTuple):
    """Where a value lies in the paths of one layout. Negative indices count from the end.

    Attributes:
        component: The index of the directory or file name.
        word: The index, within it, of the value's first word or (if negative) of its last.
    """

    component: int
    word: int

    def __str__(self) -> str:
        word = f"word {self.word + 1}" if self.word >= 0 else f"word {-self.word} from the end"
        if self.component == -1:
            return f"{word} of the file name"
        if self.component < 0:
            return f"{word} of the directory {-self.component - 1} above the file"
        return f"{word} of path component {self.component + 1}"


def list_positions(path: ParsedPath, first_index: int, last_index: int) -> list[Position]:
    """Describe a run of words in each way that could hold for other paths too.

    Args:
        path: The path.
        first_index: The index of the run's first word.
        last_index: The index of its last word.

    Returns:
        Four positions: from each end of the path, and from each end of the component.
    """
    component = path.words[first_index].component
    siblings = [index for index, word in enumerate(path.words) if word.component == component]
    return [
        Position(component_index, word_index)
        for component_index in (component - path.stem.count("/") - 1, component)
        for word_index in (first_index - siblings[0], last_index - siblings[-1] - 1)
    ]
