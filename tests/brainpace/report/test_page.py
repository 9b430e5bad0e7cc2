import base64
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from simulated_results import simulate_results

import brainpace
import cl_ad.config
import rvfl_plus.config
from brainpace import Design, InputError, write_report
from brainpace.data.decisions import Decision
from brainpace.report.sections import build_methods_text, describe_statistics

SVG_PREFIX = "data:image/svg+xml;base64,"
MARKUP = "<b>$\\x$</b>"


class Page(HTMLParser):
    """The elements and the table cells of a whole page."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.tables = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])

    def handle_data(self, text):
        if self.elements and self.elements[-1][0] in ("td", "th") and text.strip():
            self.tables[-1][-1].append(text)


def find_external_references(html):
    """List everything that would make a browser fetch or run something, images included."""
    elements, styles = Page(html).elements, [html]
    for source in [a["src"] for _, a in elements if a.get("src", "").startswith(SVG_PREFIX)]:
        svg = base64.b64decode(source.removeprefix(SVG_PREFIX)).decode()
        styles.append(svg)
        for node in ElementTree.fromstring(svg).iter():
            attributes = {key.rpartition("}")[2]: value for key, value in node.attrib.items()}
            elements.append((node.tag.rpartition("}")[2], attributes))
    references = [tag for tag, _ in elements if tag in ("script", "link", "iframe", "object")]
    references += [
        value
        for _, attributes in elements
        for key, value in attributes.items()
        if key in ("src", "srcset", "href") and not value.startswith(("data:", "#"))
    ]
    return references + re.findall(r"@import|url\((?!#)[^)]*\)", "".join(styles))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report of an in-memory run with three classes, visits, sites and label noise."""
    results = simulate_results(
        {"simple": 0.7, "spl": 0.8, MARKUP: 0.9},
        size=90,
        classes=("=1+1", "CN", MARKUP),
        visits=2,
        sites=np.arange(180) // 90,
        design=Design(label_noise=0.2),
        decisions=(Decision("id_column", "PTID", "its name is known"),),
    )
    results = replace(results, cohort=replace(results.cohort, synthetic=True))
    return write_report(results, tmp_path_factory.mktemp("report") / "new")


def test_page_is_offline(report):
    html = report.read_text()
    assert html.count(SVG_PREFIX) >= 5
    assert find_external_references(html) == []


def test_offline_check_reads_whole_page_and_images(report):
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><image href="inner.png"/></svg>'
    tail = f'<img src="outer.png"><img src="{SVG_PREFIX}{base64.b64encode(svg).decode()}"></body>'
    html = report.read_text().replace("</body>", tail)
    assert find_external_references(html) == ["outer.png", "inner.png"]


def test_figures_and_tables_are_numbered_and_saved(report):
    html, directory = report.read_text(), report.parent
    for label, patterns in {
        "Figure": ("figures/*.svg", "figures/*.png"),
        "Table": ("tables/*.csv", "tables/*.tex"),
    }.items():
        numbers = re.findall(rf"<strong>{label} (\d+)\.</strong> \w", html)
        for pattern in patterns:
            assert numbers == [str(n) for n, _ in enumerate(directory.glob(pattern), 1)]


def test_tables_have_readable_distinct_columns(report):
    tables = Page(report.read_text()).tables
    for headers, *rows in tables:
        assert not [header for header in headers if "_" in header]
        assert all(set(column) != {"-"} for column in zip(*rows, strict=True))
    metrics = pd.DataFrame(tables[0][1:], columns=tables[0][0])
    assert not metrics.T.duplicated().any()
    exact = pd.read_csv(report.parent / "tables/metrics_by_scan.csv").set_index(
        ["method", "metric"]
    )
    assert metrics["AUC"][0].startswith(f"{100 * exact['mean']['simple', 'auc']:.1f} ± ")


def test_outputs_escape_html_latex_and_formulas(report):
    assert "b" not in {tag for tag, _ in Page(report.read_text()).elements}
    assert "&lt;b&gt;$\\x$" in report.read_text()
    assert r"\$\textbackslash{}x\$" in (report.parent / "tables/cohort.tex").read_text()
    for path in report.parent.glob("tables/*.csv"):
        assert not re.search(r'(^|,)"?=', path.read_text(), re.MULTILINE), path.name


def test_page_states_provenance(report):
    html = report.read_text()
    for expected in ("SYNTHETIC DATA", "20 % of the training participants", "its name is known"):
        assert expected in html
    assert "Partial run" not in html
    assert "Synthetic data" in (report.parent / "figures/roc.svg").read_text()


@pytest.mark.parametrize(
    ("study", "methods"), [("cnn", cl_ad.config.METHODS), ("rvfl", rvfl_plus.config.METHODS)]
)
def test_methods_text_defines_every_method_and_citation(study, methods):
    results = simulate_results(dict.fromkeys(methods, 0.7), size=20, study=study)
    text = build_methods_text({"run": results}, describe_statistics(results, []))
    assert len(set(text.definitions.values())) == len(methods)
    prose = " ".join([*text.pipelines, *text.definitions.values(), text.statistics])
    assert "user-defined" not in prose
    citations = re.findall(r"([A-Z]\w+)(?: et al\.| and \w+)? ((?:19|20)\d\d)[);]", prose)
    assert citations
    for author, year in citations:
        assert any(author in reference and year in reference for reference in text.references)


@pytest.mark.parametrize(
    ("design", "sources", "expected"),
    [
        (Design(), {}, "same 5-fold splits"),
        (Design(test_fraction=0.25), {}, "same stratified test set of 25 %"),
        (Design(), {"splits": "splits.csv"}, "same predefined splits"),
    ],
)
def test_methods_text_describes_split_scheme(design, sources, expected):
    results = simulate_results({"simple": 0.7}, size=40, design=design, sources=sources)
    text = build_methods_text({"run": results}, "")
    assert expected in text.design
    assert "tuned" not in text.pipelines[0]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"output_directory": None}, "`output_directory` is required"),
        ({"output_directory": __file__}, "must be a directory"),
        ({"contrast": ("spl", "spl")}, "`contrast` must name two"),
        ({"contrast": ("spl", "focal")}, "`contrast` must name two"),
    ],
)
def test_write_report_rejects_invalid_arguments(kwargs, message, tmp_path):
    results = simulate_results({"simple": 0.7, "spl": 0.8}, size=20)
    with pytest.raises(InputError, match=message):
        write_report(results, **{"output_directory": tmp_path} | kwargs)
    assert not list(tmp_path.iterdir())


def test_reporters_do_not_import_jax():
    script = "import sys, brainpace.report.page as page\n"
    script += "page.load_reporter('cnn'), page.load_reporter('rvfl'); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_shared_report_names_no_study():
    pattern = r"cl_ad|rvfl|spcl|\b(cnn|spl|cmc)\b"
    for path in Path(brainpace.__file__).parent.glob("report/*.[pj]*"):
        assert not re.search(pattern, path.read_text()), path
