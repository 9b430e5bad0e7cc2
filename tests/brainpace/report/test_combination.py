from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated_results import simulate_regression, simulate_results

from brainpace import Design, InputError, compare_methods, write_report
from brainpace.evaluation.statistics import adjust_holm
from brainpace.report.combination import build_settings_table, combine_runs, name_runs
from brainpace.report.comparisons import compare_runs
from brainpace.report.sections import build_methods_text, list_warnings

SIZE = 40


def simulate_run(**kwargs):
    return simulate_results({"simple": 0.7}, **{"size": SIZE} | kwargs)


def reverse_scans(results):
    """Return the same results, with the rows of the cohort in reverse order."""
    last = len(results.cohort) - 1
    cohort = replace(results.cohort, scans=results.cohort.scans[::-1].reset_index(drop=True))
    job_results = {
        job: r._replace(train=last - r.train, test=last - r.test, labels=r.labels[::-1])
        for job, r in results.job_results.items()
    }
    return replace(results, cohort=cohort, job_results=job_results)


def select_method(results, method):
    return replace(results, methods=(method,), job_results=results.get_method_results(method))


def test_comparison_between_runs_matches_comparison_within_one_run():
    results = simulate_results({"simple": 0.6, "spl": 0.9}, size=SIZE)
    runs = {
        "a": select_method(results, "simple"),
        "b": reverse_scans(select_method(results, "spl")),
    }
    combined = combine_runs(runs)
    (actual,) = compare_runs(runs, combined, None)
    assert actual[:3] == ("b/spl", "a/simple", "post hoc")
    assert actual.test == pytest.approx(compare_methods(results, "spl", "simple"))
    columns = ["participant_id", "label", "predicted"]
    assert combined.predictions[columns].equals(results.predictions[columns])


def test_compare_runs_pairs_equal_methods_and_adjusts_every_contrast():
    accuracies = {"simple": 0.7, "spl": 0.8}
    runs = {name: simulate_results(accuracies, seed=seed) for seed, name in enumerate("ab")}
    comparisons = compare_runs(runs, combine_runs(runs), None)
    assert [item[:2] for item in comparisons] == [
        ("b/simple", "a/simple"),
        ("b/spl", "a/spl"),
        ("a/spl", "a/simple"),
        ("b/spl", "a/simple"),
    ]
    expected = adjust_holm(np.array([item.test.p for item in comparisons]))
    assert [item.adjusted_p for item in comparisons] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"size": SIZE + 1}, "different cohorts.*\n  scans only in b: 40 0$"),
        ({"classes": ("AD", "MCI")}, "classification of AD, CN and classification of AD, MCI"),
        ({"classes": ("CN", "AD")}, "the positive class differs\n  the label differs for 0 0, 1 0"),
        ({"sites": np.arange(SIZE) % 2}, "the site differs"),
        (
            {"design": Design(seed=1)},
            "different splits.*\n.*fold 0 has a difference in the test set",
        ),
        ({"design": Design(repeats=2)}, r"\(repeat, fold\) only in b: \(1, 0\)"),
        ({"design": Design(shuffle_labels=True)}, "different splits"),
    ],
)
def test_combine_runs_names_difference(kwargs, message):
    with pytest.raises(InputError, match=message):
        combine_runs({"a": simulate_run(), "b": simulate_run(**kwargs)})


def test_combine_runs_refuses_other_task():
    with pytest.raises(InputError, match="classification of AD, CN and regression"):
        combine_runs({"a": simulate_run(), "b": simulate_regression({"simple": 1}, size=SIZE)})


def test_combine_runs_counts_validation_part_as_training():
    first = simulate_run()

    def remove_training_scans(count_as_validation):
        job_results = {
            job: r._replace(train=r.train[4:], validation=r.train[: 4 * count_as_validation])
            for job, r in first.job_results.items()
        }
        return replace(first, job_results=job_results)

    assert len(combine_runs({"a": first, "b": remove_training_scans(True)}).methods) == 2
    with pytest.raises(InputError, match="a difference in the training set"):
        combine_runs({"a": first, "b": remove_training_scans(False)})


def test_name_runs_uses_shortest_distinct_path():
    results = simulate_run()
    first, second, third = (replace(results, directory=Path(p)) for p in ("x/r", "y/r", "y/s"))
    assert list(name_runs([first, third])) == ["r", "s"]
    assert list(name_runs([first, second])) == ["x/r", "y/r"]
    assert list(name_runs([results, results])) == ["run1", "run2"]
    with pytest.raises(InputError, match="more than once"):
        name_runs([first, first])
    for invalid in ([], {}, "run", [results, "run"]):
        with pytest.raises(InputError, match="must be one or more Results"):
            name_runs(invalid)


def test_text_attributes_differences_to_their_run():
    runs = {
        "clean": simulate_run(sources={"init_from": "source", "working_directory": "/"}),
        "noisy": simulate_run(design=Design(label_noise=0.2)),
    }
    assert build_settings_table(runs).cells.to_numpy().tolist() == [
        ["label_noise", "0.0", "0.2"],
        ["init_from", "source", "none"],
    ]
    (warning,) = list_warnings(runs)
    assert warning.startswith("Run noisy: 20 %")
    clean, noisy = build_methods_text(runs, "").pipelines
    assert clean.startswith("Run clean:")
    assert ("wrong class" in clean, "wrong class" in noisy) == (False, True)


def test_write_report_compares_runs_of_different_studies(tmp_path):
    settings = asdict(Design()) | {"hidden": 10}
    other = simulate_results({"rvfl": 0.95}, size=SIZE, study="rvfl", settings=settings)
    runs = {"pet": simulate_run(), "fmri": other}
    with pytest.raises(InputError, match="Several runs were given, so `output_directory`"):
        write_report(runs)
    html = write_report(runs, tmp_path, contrast=("pet/simple", "fmri/rvfl")).read_text()
    for expected in ("pet/simple against fmri/rvfl: -", "exploratory", "Pao", "Gracias"):
        assert expected in html
    assert "primary" not in html
    assert pd.read_csv(tmp_path / "tables/runs.csv")["Setting"].tolist() == ["study"]


def test_write_report_keeps_foreign_page_and_report_of_another_run(tmp_path):
    (tmp_path / "report.html").write_text("<title>My paper</title>")
    with pytest.raises(InputError, match="not written by brainpace"):
        write_report(simulate_run(), tmp_path)
    (tmp_path / "run.json").write_text("{}")
    own = replace(simulate_run(), directory=tmp_path)
    for results in ([own, simulate_run()], simulate_run()):
        with pytest.raises(InputError, match="holds a run"):
            write_report(results, tmp_path)
