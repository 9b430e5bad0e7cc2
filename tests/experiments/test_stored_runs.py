"""Runs that the first release wrote. Their scans are synthetic, and are stored beside them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import brainpace
import cl_ad
import rvfl_plus

STORED = Path(__file__).parents[1] / "support" / "format1"


@pytest.mark.parametrize(("name", "study"), [("cnn", cl_ad), ("rvfl", rvfl_plus)])
def test_format_1_run_opens_with_tables_report_and_models(cli, name, study, tmp_path):
    run_directory = Path(shutil.copytree(STORED / name, tmp_path / "run"))
    stored = pd.read_csv(run_directory / "predictions.csv")
    results = brainpace.open_run(run_directory)
    np.testing.assert_allclose(results.predictions.iloc[:, 7:], stored.iloc[:, 7:])
    history = pd.read_csv(run_directory / "history.csv")
    pd.testing.assert_frame_equal(results.history, history, check_dtype=False, atol=1e-6)
    cli("report", "--run", run_directory)
    for method in results.methods:
        actual = study.predict(run_directory, STORED / f"{name}-scan", method=method).table
        expected = stored[stored["method"] == method].merge(actual[["participant_id"]])
        assert len(expected) == 1
        np.testing.assert_allclose(actual.iloc[:, 3:], expected.iloc[:, 7:], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("cnn-register", "volumes"),
        ("rvfl-selection", "time-series"),
        ("rvfl-tangent", "time-series"),
        ("rvfl-confounds", "time-series"),
        ("rvfl-table", "features.csv"),
    ],
)
def test_format_1_run_predicts_stored_probabilities(cli, name, data, tmp_path):
    run_directory = shutil.copytree(STORED / name, tmp_path / "run")
    flags = ["--run", run_directory, "--data", STORED / data, "--out", tmp_path / "p.csv"]
    if name.startswith("rvfl"):
        flags += ["--cohort", STORED / "time-series/cohort.csv"]
    cli("predict", *flags)
    expected = pd.read_csv(STORED / f"expected/{name}.csv")
    actual = pd.read_csv(tmp_path / "p.csv").iloc[:, : expected.shape[1]]
    # Registration amplifies rounding: two processors differ by 0.01 in these probabilities.
    pd.testing.assert_frame_equal(actual, expected, atol=0.03 if "register" in name else 2e-3)
    cli("report", "--run", run_directory)


STOPPED_COMMANDS = {
    "cnn-stopped": "cnn --cohort volumes/cohort.csv --data volumes --shape 12,12,12 --widths 4 "
    "--dense 8 --folds 3 --fold 0 --epochs 8 --methods simple,spcl2 --dropout 0.1 "
    "--augment flip,shift,intensity,noise --schedule cosine --learning_rate 0.003",
    "rvfl-stopped": "rvfl --cohort time-series/cohort.csv --data time-series --folds 3 --hidden 8 "
    "--methods spl_cmc",
}


@pytest.mark.parametrize("name", STOPPED_COMMANDS)
def test_format_1_stopped_run_resumes_to_stored_predictions(cli, name, tmp_path, monkeypatch):
    run_directory = shutil.copytree(STORED / name, tmp_path / "run")
    monkeypatch.chdir(STORED)
    output = cli(*STOPPED_COMMANDS[name].split(), "--noreport", "--out", run_directory)
    assert ("Resuming spcl2" in output) == (name == "cnn-stopped")
    expected = pd.read_csv(STORED / f"expected/{name}.csv")
    actual = pd.read_csv(run_directory / "predictions.csv")
    pd.testing.assert_frame_equal(actual, expected, atol=2e-3)


def test_newer_format_is_refused(cli, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    assert "Upgrade" in cli("report", "--run", tmp_path, status=2)
