"""The errors that commands report without a traceback.

A message names a parameter in backticks, as `folds` or `split="site"`, or a settings field as
Design.folds. `format_as_flags` turns both into the flag for the command line.
"""

import re
from collections.abc import Sequence

_PARAMETER = re.compile(
    r'`(?P<name>[a-z][a-z0-9_]*)(?:="?(?P<value>[^`"]*)"?)?`'
    r"|(?<![\w/.-])(?:Design|Execution|Tuning|[A-Z][a-z]+(?:Config|Options))\.(?P<field>[a-z][a-z0-9_]*)"
)
_FLAG_NAMES = {"output_directory": "out", "output_path": "out"}


class InputError(ValueError):
    """Invalid files or settings. The message names the cause and a remedy."""


class NumericalError(ArithmeticError):
    """A non-finite loss or a failed solve. It is never reported as a metric."""


class JobError(RuntimeError):
    """Jobs that were assigned to other processes did not finish."""


def format_as_flags(message: str) -> str:
    """Replace each parameter name in `message` with its command-line flag.

    >>> format_as_flags('Design.folds is ignored with `split="site"`.')
    '--folds is ignored with --split site.'
    """

    def format_flag(match: re.Match[str]) -> str:
        name = match["name"] or match["field"]
        return f"--{_FLAG_NAMES.get(name, name)} {match['value'] or ''}".strip()

    return _PARAMETER.sub(format_flag, message)


def format_items(items: Sequence[object], max_count: int = 8, separator: str = ", ") -> str:
    """Join the first `max_count` items, and append the number of omitted ones."""
    text = separator.join(str(item) for item in items[:max_count])
    return text + (f" and {len(items) - max_count} more" if len(items) > max_count else "")


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)
