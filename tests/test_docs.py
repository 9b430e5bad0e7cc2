"""The manual's examples run, its flags and links exist, and the public API is documented."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from absl import flags

from brainpace_experiments.flags import COMMANDS, define_command_flags

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# The arguments of uv, python and Slurm.
FOREIGN_FLAGS = re.compile(r"(?m)^\s*(uv|python) .*|`(uv|python) [^`]*`|srun .*? brainpace|--gres")


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# The tutorial's example needs its shell commands, and test_tutorial.py runs both.
EXAMPLE_PAGES = [page for page in PAGES if read_examples(page) and page.name != "tutorial.md"]


def list_anchors(page):
    """Return the fragment identifiers that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(ROOT / "docs/generate_api.py"))


@pytest.fixture(scope="module")
def known_flags():
    names = {"--flagfile", "--help", "--helpfull", "--version"}
    for command in COMMANDS:
        define_command_flags(command, flag_values := flags.FlagValues())
        names |= {f"--{name}" for name in flag_values}
        names |= {f"--no{name}" for name in flag_values if flag_values[name].boolean}
    return names


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "example"}
    for example in read_examples(page):
        exec(compile(example, str(page), "exec"), scope)
    if "results" in scope:
        assert scope["results"].metrics["auc"].min() > 0.7


def test_example_strategy_runs_from_command_line(cli, pet, tmp_path, monkeypatch):
    (tmp_path / "my_module.py").write_text(read_examples(ROOT / "docs/strategies.md")[0])
    monkeypatch.chdir(tmp_path)
    arguments = ["--methods", "my_module:my_strategy", "--epochs", 4, "--fold", 0, "--noreport"]
    assert "my_module:my_strategy" in cli(*pet, *arguments, "--out", "run").split("Results")[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_flags_exist(page, known_flags):
    text = FOREIGN_FLAGS.sub("", page.read_text())
    assert set(re.findall(r"(?<![\w-])--[a-z]\w+", text)) - known_flags == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in set(re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_public_names_are_documented(generator):
    assert generator.find_all_docstring_errors() == []


def test_docstring_check_finds_each_omission(generator):
    def scale(values, *, factor) -> float:
        pass

    def find_errors(docstring):
        scale.__doc__ = docstring
        return list(generator.find_docstring_errors(generator.Export("scale", scale)))

    partial = "Scale.\n\nArgs:\n    values: Numbers, each multiplied by\n        factor: a word.\n"
    assert find_errors(None) == ["scale has no docstring"]
    assert find_errors(partial) == ["scale lacks Args for factor", "scale lacks Returns"]
    assert find_errors(f"{partial}    factor: A number.\n\nReturns:\n    The product.") == []
