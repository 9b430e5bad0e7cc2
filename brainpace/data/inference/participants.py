"""Which participant each path names.

An ID is either marked ("sub-", ADNI's form, `path_pattern`), or at the position where the paths
of the cohort name the most distinct participants. A number at any other position is never an ID.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from brainpace.data.identifiers import normalize_participant_id
from brainpace.data.inference.paths import (
    ParsedPath,
    Position,
    Span,
    iterate_phrases,
    list_positions,
)
from brainpace.errors import format_items

# Smoothed, modulated, warped and resliced images, and the tissue classes of SPM and CAT12.
_SPM_PREFIX = re.compile(r"(?:s\d+(?=[a-z])|m0(?=w)|[smwrua])*(?:[cp][0-6])?")
_VISIT_SUFFIX = re.compile(
    r"[-_/ ](?:ses-[^\W_]+|bl|baseline|follow-?up|pre|post"
    r"|(?:v|m|tp|mr|fu|ses|session|visit|run|month)[-_]?\d{1,3})(?![^\W_]).*",
    re.IGNORECASE,
)
_MAX_PREFIX_LENGTH = 10
_MAX_ID_WORDS = 8


class Mention(NamedTuple):
    """A participant's ID in a path.

    Attributes:
        key: The normalized ID.
        span: Its position.
        has_prefix: Whether its word starts with a prefix, as SPM writes one.
    """

    key: str
    span: Span
    has_prefix: bool = False


class ParticipantMatching(NamedTuple):
    """The participants of a list of paths.

    Attributes:
        mentions: For each path, its participant, or None if the table does not have one.
        rule: Where the IDs are in the paths.
        errors: The validation error for each index of a path that is ambiguous.
    """

    mentions: list[Mention | None]
    rule: str
    errors: dict[int, str]


type _MentionsByPosition = dict[Position, dict[int, Mention]]


def _find_marked_mentions(
    path: ParsedPath, known_keys: Collection[str], max_word_count: int
) -> list[Mention | None]:
    """Resolve each marked ID. After "sub-", an ID may continue over several words."""
    mentions = []
    for marked in path.participants:
        ends = [marked.end]
        if marked.text[:4].lower() == "sub-":
            ends += [word.end for word in path.words if word.end > marked.end][: max_word_count - 1]
        spans = [Span(path.stem[marked.start : end], marked.start, end) for end in ends[:0:-1]]
        candidates = (
            Mention(normalize_participant_id(span.text), span)
            for span in (*spans, marked)
            if "/" not in span.text or span is marked
        )
        mentions.append(next((m for m in candidates if m.key in known_keys), None))
    return mentions


def _is_prefix(text: str, length: int) -> bool:
    """Return whether `text` starts with a prefix of SPM, or with letters before a long number."""
    precedes_number = text[:length].isalpha() and re.match(r"\d{5}", text[length:])
    return bool(precedes_number or _SPM_PREFIX.fullmatch(text[:length]))


def _find_unmarked_mentions(
    path: ParsedPath, known_keys: Collection[str], max_word_count: int, allow_prefix: bool
) -> list[tuple[int, int, Mention]]:
    """Find the longest runs of words that are known IDs, with their first and last word indices."""
    name_start = path.stem.rfind("/") + 1
    candidates = []
    for first_index, last_index, span in iterate_phrases(path, max_word_count):
        offsets = [0]
        if allow_prefix and span.start == name_start and span.text[0].islower():
            lengths = range(1, min(len(path.words[first_index].text), _MAX_PREFIX_LENGTH))
            offsets += [length for length in lengths if _is_prefix(span.text, length)]
        for offset in offsets:
            if (key := normalize_participant_id(span.text[offset:])) in known_keys:
                id_span = Span(span.text[offset:], span.start + offset, span.end)
                candidates.append((first_index, last_index, Mention(key, id_span, offset > 0)))
                break
    return [
        (first, last, mention)
        for first, last, mention in candidates
        if not any(a <= first and last <= b and (a, b) != (first, last) for a, b, _ in candidates)
    ]


def _get_id_form(text: str) -> str:
    """Reduce an ID to its sequence of letter runs and digit runs."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", normalize_participant_id(text)))


def _has_unknown_id(
    path: ParsedPath, position: Position, min_lengths: dict[str, int], max_word_count: int
) -> bool:
    """Return whether `path` has text like the known IDs (forms and lengths) at `position`."""
    return any(
        len(span.text) + 3 > min_lengths.get(_get_id_form(span.text), len(span.text) + 3)
        for first, last, span in iterate_phrases(path, max_word_count)
        if position in list_positions(path, first, last)
    )


def _get_keys(mentions: dict[int, Mention]) -> set[str]:
    """Return the distinct participants."""
    return {mention.key for mention in mentions.values()}


def _is_repetition(first: dict[int, Mention], second: dict[int, Mention]) -> bool:
    """Return whether most paths of `first` name the same participant again in `second`."""
    repeats = (i in second and m != second[i] and m.key == second[i].key for i, m in first.items())
    return 2 * sum(repeats) > len(first)


def _compute_support(mentions: dict[int, Mention], by_position: _MentionsByPosition) -> int:
    """Count the distinct participants at a position, twice if the paths repeat their IDs."""
    is_repeated = any(_is_repetition(mentions, other) for other in by_position.values())
    return len(_get_keys(mentions)) * (2 if is_repeated else 1)


def _find_conflicts(
    position: Position, by_position: _MentionsByPosition, layout: set[int], visits: set[str]
) -> dict[int, Mention]:
    """Find paths in `layout` that name another participant at a comparably supported position."""
    selected = by_position[position]
    keys, support = _get_keys(selected), _compute_support(selected, by_position)
    conflicts: dict[int, Mention] = {}
    for mentions in by_position.values():
        rivals = {i: m for i, m in mentions.items() if i in layout and m != selected.get(i)}
        rival_keys = _get_keys(rivals)
        are_visits = rival_keys <= visits and not keys <= visits
        is_supported = 2 * len(rival_keys) >= support or _is_repetition(selected, mentions)
        if is_supported and not are_visits:
            conflicts |= {
                i: m for i, m in rivals.items() if i not in selected or selected[i].key != m.key
            }
    return conflicts


def _index_by_position(
    paths: dict[int, ParsedPath], known_keys: Collection[str], word_count: int, allow_prefix: bool
) -> _MentionsByPosition:
    """Collect the known IDs in `paths` under each position that describes them."""
    by_position: _MentionsByPosition = defaultdict(dict)
    for index, path in paths.items():
        for first, last, mention in _find_unmarked_mentions(
            path, known_keys, word_count, allow_prefix
        ):
            for position in list_positions(path, first, last):
                by_position[position][index] = mention
    return by_position


def find_split_participants(ids: Mapping[str, str]) -> dict[str, list[str]]:
    """Find participants who occur under several IDs, which differ only by a visit.

    Args:
        ids: For each participant ID, the text to examine: the ID itself, or its file's stem.

    Returns:
        For each participant whom several texts name, the IDs of those texts.

    Examples:
        >>> find_split_participants({text: text for text in ("P1_bl", "P1_m12", "P2_bl", "P_3")})
        {'P1': ['P1_bl', 'P1_m12']}
    """
    by_stem = defaultdict(list)
    for participant_id, text in ids.items():
        by_stem[_VISIT_SUFFIX.sub("", text)].append(participant_id)
    return {
        stem: found for stem, found in by_stem.items() if len(found) > 1 and re.search(r"\d", stem)
    }


def match_participants(
    paths: Sequence[ParsedPath],
    known_keys: Collection[str],
    visit_keys: Collection[str] = (),
    stored_rule: str = "",
    allow_prefix: bool = True,
) -> ParticipantMatching:
    """Decide where the paths of a cohort hold the participant ID.

    Args:
        paths: All paths of one source.
        known_keys: The normalized IDs of the table.
        visit_keys: The normalized visits of the table, which explain other numbers in a path.
        stored_rule: The rule of a stored run. It settles a tie between positions.
        allow_prefix: Whether an ID may follow a prefix of SPM, as in "mwp1P000.nii".

    Returns:
        The participant of each path, and the rule.

    Examples:
        >>> from brainpace.data.inference.paths import parse_path
        >>> paths = [parse_path(f"batch_1/{number}.nii") for number in (2, 3, 4, 900)]
        >>> matching = match_participants(paths, {"1", "2", "3", "4"})
        >>> [mention and mention.key for mention in matching.mentions], matching.rule
        (['2', '3', '4', None], 'word 1 of the file name')
    """
    word_count = min(max((key.count("_") for key in known_keys), default=0) + 2, _MAX_ID_WORDS)
    mentions: list[Mention | None] = [None] * len(paths)
    errors: dict[int, str] = {}
    for index, path in enumerate(paths):
        marked = _find_marked_mentions(path, known_keys, word_count)
        names = {mention.key: mention.span.text for mention in marked if mention}
        if len(names) > 1:
            errors[index] = (
                f"{path.name} names several participants ({format_items(list(names.values()))}). "
                "Rename it, or give `path_pattern` or a path column."
            )
        elif marked:
            mentions[index] = marked[-1]
    rules = ["a marked ID (sub-, or ADNI's form)"] if any(mentions) else []
    unmarked = {index: path for index, path in enumerate(paths) if not path.participants}
    by_position = _index_by_position(unmarked, known_keys, word_count, allow_prefix)
    # Each pass takes one layout: the paths with a known or unknown ID at the best position.
    while by_position:
        position = max(
            by_position,
            key=lambda p: (
                _compute_support(by_position[p], by_position),
                len(by_position[p]),
                str(p) == stored_rule,
                not _get_keys(by_position[p]) <= set(visit_keys),
                p.component < 0,
            ),
        )
        selected = by_position[position]
        min_lengths: dict[str, int] = {}
        for text in sorted({mention.span.text for mention in selected.values()}, key=len):
            min_lengths.setdefault(_get_id_form(text), len(text))
        candidates = {index for found in by_position.values() for index in found}
        layout = set(selected) | {
            index
            for index in candidates - set(selected)
            if _has_unknown_id(paths[index], position, min_lengths, word_count)
        }
        # Beside an established layout, one short number is a coincidence, as in "mask_2.nii".
        keys = _get_keys(selected)
        if not (rules and len(keys) == 1 and re.fullmatch(r"\d{1,3}", min(keys))):
            rules.append(str(position))
            for index, mention in selected.items():
                mentions[index] = mention
            if str(position) != stored_rule:
                conflicts = _find_conflicts(position, by_position, layout, set(visit_keys))
                for index, rival in conflicts.items():
                    mentions[index] = None
                    errors[index] = (
                        f"{paths[index].name} names several participants: the ID could be "
                        f"{position}, or {rival.span.text!r}. Give `path_pattern`, such as "
                        "'{participant}_*', or a path column."
                    )
        by_position = {
            other: remaining
            for other, found in by_position.items()
            if (remaining := {i: mention for i, mention in found.items() if i not in layout})
        }
    return ParticipantMatching(mentions, "; ".join(rules), errors)
