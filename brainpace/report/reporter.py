"""The interface between the report and a study, and the blocks that a page is made of."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from brainpace.errors import InputError
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays, read_arrays

ENTRY_POINT_GROUP = "brainpace.reporters"


class Heading(NamedTuple):
    """The start of a section. A section without tables or figures is omitted."""

    text: str


class TableBlock(NamedTuple):
    """A numbered table. An empty one is omitted, and so is each empty column.

    Attributes:
        name: The stem of its files in tables/.
        caption: The caption, as plain text.
        cells: The formatted cells and headers, for the page and the LaTeX file.
        data: The unrounded values, for the CSV file; by default `cells`.
    """

    name: str
    caption: str
    cells: pd.DataFrame
    data: pd.DataFrame | None = None


class FigureBlock(NamedTuple):
    """A numbered figure.

    Attributes:
        name: The stem of its files in figures/.
        caption: The caption, as plain text.
        figure: The figure, or None to omit the block.
    """

    name: str
    caption: str
    figure: Figure | None


Block = Heading | TableBlock | FigureBlock


class StudyReporter(Protocol):
    """What a study contributes to the report. Importing it must not import JAX.

    A study registers one under its name in the entry point group "brainpace.reporters".

    Attributes:
        baselines: Methods to compare against. The first one that a run has is its baseline.
        proposed_methods: Methods for the primary contrast, in order of preference. A user's own
            method precedes them.
        controls: Methods that every other method is also compared against.
        step_name: The axis label for a row of the history, such as "Epoch".
        references: Full references by in-text citation. Those that the text cites are listed.
    """

    baselines: Sequence[str]
    proposed_methods: Sequence[str]
    controls: Sequence[str]
    step_name: str
    references: Mapping[str, str]

    def is_builtin(self, method: str) -> bool:
        """Return whether `method` is the study's own, and not the user's."""

    def describe_method(self, method: str, results: Results) -> str:
        """Return a definition of `method`, as one or more sentences."""

    def describe_pipeline(self, results: Results) -> str:
        """Return the paragraph on preprocessing, the model and its training."""

    def build_blocks(self, results: Results) -> Iterable[Block]:
        """Return the study's own sections, which follow the shared ones."""


def load_reporter(study: str) -> StudyReporter:
    """Load the reporter that is registered for `study`."""
    # `entry_points()` reads one distribution per name, so a stale egg-info would hide the rest.
    for distribution in distributions():
        for entry_point in distribution.entry_points.select(group=ENTRY_POINT_GROUP, name=study):
            return entry_point.load()
    raise InputError(
        f"No installed package provides a report for the study {study!r}. Reinstall brainpace."
    )


def read_explanation(results: Results) -> Arrays:
    """Read the arrays that the study stored for its figures; empty if there are none."""
    if results.directory is None:
        return {}
    path = results.directory / "figures" / "explanation.npz"
    return read_arrays(path) if path.exists() else {}


def format_percent(value: float, sign: str = "") -> str:
    """Format a fraction as a percentage without its unit, or NaN as an empty string.

    >>> format_percent(0.1234), format_percent(0.05, "+"), format_percent(float("nan"))
    ('12.3', '+5.0', '')
    """
    return "" if pd.isna(value) else f"{100 * value:{sign}z.1f}"


def format_p_value(value: float) -> str:
    """Format a p-value with three decimals, or NaN as an empty string."""
    return "" if pd.isna(value) else "< 0.001" if value < 0.001 else f"{value:.3f}"


def join_words(items: Iterable[object]) -> str:
    """Join the items that are not empty, as in "a, b and c"."""
    words = [str(item) for item in items if item not in (None, "", False)]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


@cache
def _load_macros(package: str, template_name: str) -> Any:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."), undefined=jinja2.StrictUndefined
    )
    environment.filters.update(
        percent=format_percent,
        p_value=format_p_value,
        words=join_words,
        basename=lambda path: PurePath(path).name,
        number=lambda value: f"{value:g}",
    )
    return environment.get_template(template_name).module


def render_text(package: str, template_name: str, macro: str, /, *args: Any, **kwargs: Any) -> str:
    """Render a Jinja macro as plain text. The page escapes it later.

    Args:
        package: The package that holds the template.
        template_name: The template's file name. It may use the filters percent, p_value, words,
            basename and number.
        macro: The macro's name.
        *args: The macro's positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        The text, with each run of whitespace replaced by one space.
    """
    text = getattr(_load_macros(package, template_name), macro)(*args, **kwargs)
    return re.sub(r"\s+", " ", text).strip()


render_caption = partial(render_text, __package__, "captions.jinja")
render_summary = partial(render_text, __package__, "summary.jinja")
render_methods = partial(render_text, __package__, "methods.jinja")
