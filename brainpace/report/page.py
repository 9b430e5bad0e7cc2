"""Writes report.html, and each of its tables and figures as files."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from brainpace.errors import InputError, require
from brainpace.evaluation.results import Results
from brainpace.evaluation.statistics import compute_intervals
from brainpace.io.files import open_atomic, write_text
from brainpace.io.tables import write_csv
from brainpace.report import comparisons, sections
from brainpace.report.combination import Runs, combine_runs, name_runs
from brainpace.report.reporter import (
    Block,
    FigureBlock,
    Heading,
    TableBlock,
    join_words,
    load_reporter,
)
from brainpace.report.style import STYLE
from brainpace.runs.directory import RunDirectory

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
}
# A column whose cells all start with a number, or are empty, is aligned to the right.
_NUMERIC_CELL = re.compile(r"[-+<]? ?\d|too few|-$")
_PIXELS_PER_INCH = 100
_TITLE_PREFIX = b"<title>brainpace"


class PageContent(NamedTuple):
    """Everything that a page shows, as plain text and blocks.

    Attributes:
        title: The text after "brainpace:".
        warnings: The notices above the summary.
        summary: Its paragraphs, of which the first is the headline.
        blocks: A generator, so that figures are drawn one at a time and in the page's style.
        methods: The Methods section.
        is_synthetic: Whether to mark each figure and table file as synthetic.
    """

    title: str
    warnings: list[str]
    summary: list[str]
    blocks: Iterable[Block]
    methods: sections.MethodsText
    is_synthetic: bool


class _TableView(NamedTuple):
    caption: str
    headers: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]


class _FigureView(NamedTuple):
    caption: str
    svg_base64: str
    width: int


def _format_latex(table: _TableView) -> str:
    escapes = str.maketrans(_LATEX_ESCAPES)
    header, *body = (
        " & ".join(cell.translate(escapes) for cell in row) + r" \\"
        for row in [table.headers, *table.rows]
    )
    alignment = "".join("r" if is_numeric else "l" for is_numeric in table.is_numeric)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def _write_table(block: TableBlock, directory: Path, is_synthetic: bool) -> _TableView:
    cells: pd.DataFrame = block.cells.astype(object).fillna("").map(str)
    cells = cells.loc[:, (cells != "").any().to_numpy()].replace("", "-")
    is_numeric = cells.map(lambda cell: bool(_NUMERIC_CELL.match(cell))).all().tolist()
    table = _TableView(
        block.caption, list(map(str, cells.columns)), cells.to_numpy().tolist(), is_numeric
    )
    write_csv(directory / f"{block.name}.csv", block.cells if block.data is None else block.data)
    comment = "% Synthetic data\n" if is_synthetic else ""
    write_text(directory / f"{block.name}.tex", comment + _format_latex(table))
    return table


def _write_figure(figure: Figure, stem: Path, is_synthetic: bool) -> bytes:
    """Write `figure` as PNG and SVG, and return the SVG."""
    if is_synthetic:
        figure.suptitle("Synthetic data", x=0.995, ha="right", color="0.4", fontsize=8)
    for file_format in ("png", "svg"):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=200, metadata={"Date": None})
        figure.set_layout_engine("none")  # Layout takes half of the drawing time.
        with open_atomic(stem.with_suffix(f".{file_format}")) as file:
            file.write(buffer.getvalue())
    return buffer.getvalue()


def _write_blocks(
    blocks: Iterable[Block], directory: Path, is_synthetic: bool
) -> dict[str, list[_TableView | _FigureView]]:
    """Write the tables and figures that are not empty, and return them by heading."""
    views: dict[str, list[_TableView | _FigureView]] = {}
    heading = ""
    for block in blocks:
        if isinstance(block, Heading):
            heading = block.text
        elif isinstance(block, TableBlock) and not block.cells.empty:
            table = _write_table(block, directory / "tables", is_synthetic)
            views.setdefault(heading, []).append(table)
        elif isinstance(block, FigureBlock) and block.figure is not None:
            svg = _write_figure(block.figure, directory / "figures" / block.name, is_synthetic)
            width = round(_PIXELS_PER_INCH * block.figure.get_figwidth())
            image = _FigureView(block.caption, base64.b64encode(svg).decode(), width)
            views.setdefault(heading, []).append(image)
    return views


def write_page(content: PageContent, directory: Path) -> Path:
    """Write report.html, figures/ and tables/ in `directory`, and return the first path."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The browser draws SVG text, and it has more glyphs than matplotlib's font.
        warnings.filterwarnings("ignore", "Glyph")
        views = _write_blocks(content.blocks, directory, content.is_synthetic)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    html = environment.get_template("page.html.jinja").render(content._asdict(), sections=views)
    write_text(directory / "report.html", html)
    return directory / "report.html"


def check_report_directory(path: str | Path, own_run: Path | None = None) -> Path:
    """Return `path`, unless a report there would replace another run's or a foreign page."""
    directory = Path(path)
    require(not directory.is_file(), f"`output_directory` must be a directory; got {directory}.")
    is_own = own_run is not None and directory.resolve() == own_run.resolve()
    require(
        is_own or not RunDirectory(directory).has_run,
        f"`output_directory` {directory} holds a run, whose own report this would replace. "
        "Name another directory.",
    )
    page = directory / "report.html"
    require(
        is_own or not page.is_file() or _TITLE_PREFIX in page.read_bytes(),
        f"{page} was not written by brainpace. Name another `output_directory`.",
    )
    return directory


def build_run_content(results: Results, title: str, contrast: Sequence[str] | None) -> PageContent:
    """Compute the text of one run's page. Nothing is drawn until its blocks are iterated."""
    reporter, runs = load_reporter(results.metadata.study), {title: results}
    primary, post_hoc = comparisons.choose_contrasts(results, reporter, contrast)
    tests = comparisons.compare_all_methods(results, reporter, primary, post_hoc)
    intervals = compute_intervals(results)
    summary = comparisons.build_summary(results, primary, tests, intervals)
    method = (primary or results.methods)[0]
    summary.append(sections.describe_changed_labels(results, method, reporter.step_name))
    return PageContent(
        title,
        sections.list_warnings(runs),
        list(filter(None, summary)),
        sections.build_run_blocks(results, reporter, intervals, tests),
        sections.build_methods_text(runs, sections.describe_statistics(results, tests)),
        results.cohort.synthetic,
    )


def _build_combined_content(runs: Runs, contrast: Sequence[str] | None) -> PageContent:
    combined = combine_runs(runs)
    tests, intervals = (
        comparisons.compare_runs(runs, combined, contrast),
        compute_intervals(combined),
    )
    return PageContent(
        join_words(runs),
        sections.list_warnings(runs),
        comparisons.build_summary(combined, None, tests, intervals, len(runs)),
        sections.build_combined_blocks(runs, combined, intervals, tests),
        sections.build_methods_text(runs, sections.describe_statistics(combined, tests)),
        combined.cohort.synthetic,
    )


def write_report(
    results: Results | Sequence[Results] | Mapping[str, Results],
    output_directory: str | Path | None = None,
    *,
    contrast: Sequence[str] | None = None,
) -> Path:
    """Write the report of a run, or compare runs: an offline HTML page, with figures and tables.

    Args:
        results: The finished jobs, from `run_study`, `compare` or `open_run`. Several runs on the
            same splits are compared, and their methods are then named "run/method". A run's name
            is its key in a dictionary, or else that of its directory, or else "run1", "run2".
        output_directory: Where to write report.html, figures/ and tables/. By default, the run's
            own directory. It is required for several runs, and for one that was kept in memory.
        contrast: Two methods to compare in the summary. Unless they are the run's primary
            contrast, the comparison is labeled post hoc and its p-value is adjusted.

    Returns:
        The path of report.html.

    Raises:
        InputError: If there is no directory to write to or it holds another run, if `contrast` is
            not two of the methods, or if the runs differ in their cohorts or splits.
    """
    runs = name_runs(results)
    first, *others = runs.values()
    own_run = None if others else first.directory
    if not (path := output_directory or own_run):
        reason = "Several runs were given" if others else "The run has no directory"
        raise InputError(f"{reason}, so `output_directory` is required.")
    directory = check_report_directory(path, own_run)
    if others:
        return write_page(_build_combined_content(runs, contrast), directory)
    title = (own_run or directory).resolve().name
    return write_page(build_run_content(first, title, contrast), directory)
