"""The directories and feature tables that hold a cohort's scans: listing and parsing names."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from brainpace.data.decisions import Decision, get_decision_value
from brainpace.data.inference.paths import ParsedPath, Span, compile_path_pattern, parse_path
from brainpace.data.options import CohortOptions
from brainpace.errors import require


class Source(NamedTuple):
    """A directory of scans, or a table of features.

    Attributes:
        root: The directory or the table.
        names: The relative paths that a study can read, or a name for each row of the table.
        is_optional: Whether a scan may lack a file here. If the first source is optional, a scan
            needs a file in at least one optional source.
        row_ids: For a table, the participant ID and the visit (or "") of each of `names`.
    """

    root: Path
    names: list[str]
    is_optional: bool = False
    row_ids: Mapping[str, tuple[str, str]] | None = None


class ParsedSource(NamedTuple):
    """A source whose names are parsed.

    Attributes:
        source: The source.
        paths: The typed parts of each name.
        pattern: The path pattern that marks the IDs, or "".
        stored_decisions: The decisions that a run made about this source.
    """

    source: Source
    paths: list[ParsedPath]
    pattern: str
    stored_decisions: Sequence[Decision]


def passes_filters(name: str, options: CohortOptions) -> bool:
    """Return whether the path `name` satisfies `options.files` and `options.exclude`."""

    def contains(text: str) -> bool:
        return text in name or fnmatchcase(name, f"*{text}*")

    return all(map(contains, options.files)) and not any(map(contains, options.exclude))


def list_files(root: Path, suffixes: tuple[str, ...], options: CohortOptions) -> list[str]:
    """List the files of a directory tree, except hidden files and run directories.

    Args:
        root: The directory.
        suffixes: The accepted endings of a file name, in lowercase.
        options: Gives `files` and `exclude`.

    Returns:
        The sorted paths, relative to `root`, with forward slashes.
    """
    require(root.is_dir(), f"{root}: there is no such directory. Check `data`.")
    names, visited = [], set()
    for directory, subdirectories, files in root.walk(follow_symlinks=True):
        resolved = directory.resolve()
        if resolved in visited or ("run.json" in files and directory != root):
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(n for n in subdirectories if not n.startswith((".", "__")))
        prefix = "" if directory == root else f"{directory.relative_to(root).as_posix()}/"
        names += [prefix + f for f in files if f.lower().endswith(suffixes) and f[0] != "."]
    return sorted(name for name in names if passes_filters(name, options))


def _parse_row_id(
    name: str, participant_id: str, visit: str, pattern: re.Pattern[str] | None
) -> ParsedPath:
    """Parse the key cells of a feature table's row as if they were the path "ID/visit"."""
    path = parse_path(participant_id, pattern, has_extension=False)._replace(name=name)
    if not visit:
        return path
    joined, start = parse_path(f"{participant_id}/{visit}", None, False), len(participant_id) + 1
    return path._replace(
        session=Span(visit, start, start + len(visit)), date=joined.date, day=joined.day
    )


def parse_source(
    source: Source, options: CohortOptions, stored_decisions: Sequence[Decision]
) -> ParsedSource:
    """Parse every name of a source, once.

    Args:
        source: The source.
        options: Gives `path_pattern`.
        stored_decisions: The decisions of a run. Its pattern is reused if it fits every name.

    Returns:
        The parsed source. A pattern that fits no name does not apply to it.
    """
    pattern = options.path_pattern or get_decision_value(stored_decisions, "path_pattern")
    for text in dict.fromkeys([pattern, ""]):
        regex = compile_path_pattern(text) if text else None
        paths = [
            _parse_row_id(name, *source.row_ids[name], regex)
            if source.row_ids
            else parse_path(name, regex)
            for name in source.names
        ]
        if (any if options.path_pattern else all)(path.participants for path in paths):
            break
    return ParsedSource(source, paths, text, stored_decisions)
