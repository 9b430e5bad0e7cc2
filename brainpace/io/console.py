"""Results on standard output, progress on standard error. Users' text is never markup."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TextIO

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

if TYPE_CHECKING:
    import pandas as pd

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_message_formatters: list[Callable[[str], str]] = []
# In a notebook too these write plain text to the current streams, so that redirection works.
_create_console = partial(Console, force_jupyter=False, markup=False, highlight=False, emoji=False)
_progress_console = _create_console(stderr=True, soft_wrap=True)


def _escape_text(text: object, stream: TextIO) -> str:
    """Replace control characters, and characters that `stream` cannot encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    printable_text = _CONTROL_CHARACTERS.sub("?", str(text))
    return printable_text.encode(encoding, "backslashreplace").decode(encoding)


def _print_message(text: str, stream: TextIO) -> None:
    for format_message in _message_formatters:
        text = format_message(text)
    # One write, so that lines from several threads do not interleave.
    stream.write(_escape_text(text, stream) + "\n")
    stream.flush()


@contextmanager
def format_messages(formatter: Callable[[str], str]) -> Iterator[None]:
    """Pass the text of `print_status` and `print_output` through `formatter`, in all threads.

    Args:
        formatter: A function such as `format_as_flags`. Table cells are not passed to it.

    Examples:
        >>> with format_messages(str.upper):
        ...     print_output("done")
        DONE
    """
    _message_formatters.append(formatter)
    try:
        yield
    finally:
        _message_formatters.remove(formatter)


def print_status(text: str) -> None:
    """Print a line about progress to standard error."""
    _print_message(text, sys.stderr)


def print_output(text: str) -> None:
    """Print a line of results to standard output."""
    _print_message(text, sys.stdout)


def print_table(frame: "pd.DataFrame", title: str) -> None:
    """Print a table to standard output.

    Args:
        frame: The cells, which are converted with `str`. The index is omitted.
        title: The line above the table.
    """
    headers = [_escape_text(name, sys.stdout) for name in frame.columns]
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for record in frame.itertuples(index=False):
        table.add_row(*(_escape_text(cell, sys.stdout) for cell in record))
    print_output(f"\n{title}")
    # A fixed width, because a narrow terminal would truncate the numbers.
    _create_console(width=200).print(table, "")


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on standard error, if that is a terminal.

    Args:
        description: The bar's label.
        total: The number of items.

    Yields:
        A function that takes the number of completed items.
    """
    label = TextColumn("{task.description}", markup=False)
    columns = (label, *Progress.get_default_columns()[1:], MofNCompleteColumn())
    with Progress(
        *columns,
        console=_progress_console,
        transient=True,
        disable=not _progress_console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        task = progress.add_task(_escape_text(description, sys.stderr), total=total)
        yield lambda completed_count: progress.update(task, completed=completed_count)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield `items` while `show_progress(description, total)` counts them."""
    with show_progress(description, total) as update_progress:
        for completed_count, item in enumerate(items, 1):
            yield item
            update_progress(completed_count)
