import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import cl_ad
import rvfl_plus
from brainpace import Design, InputError
from brainpace_experiments.main import main
from rvfl_plus.synthetic import simulate, write_cohort


@pytest.fixture(scope="module")
def run_directory(fmri, tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    assert main([*map(str, fmri), "--methods=elm,rvfl", "--noreport", f"--out={path}"]) == 0
    return path


@pytest.fixture(scope="module")
def new_scans(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("new"), *simulate(6, 16, 0.8, first=100)).parent


def test_external_validation_excludes_training_participants(cli, run_directory, tmp_path):
    series, table = simulate(34, 16, effect=0.8, first=46)
    # Two participants keep their IDs, and a third is a training scan under a new ID.
    series[2] = 100 * simulate(1, 16, effect=0.8)[0][0]
    table["site"] = table["site"].replace("C", "elsewhere")
    cohort = write_cohort(tmp_path / "new", series, table)
    prediction = rvfl_plus.predict(run_directory, cohort.parent, cohort)
    assert prediction.method == "rvfl"
    assert prediction.validation["site"].tolist() == ["all", "A", "B", "elsewhere"]
    assert prediction.validation["scans"][0] == 31
    assert prediction.validation["auc"][0] > 0.9
    inputs = "--data", cohort.parent, "--cohort", cohort
    output = cli("predict", "--run", run_directory, *inputs, "--out", tmp_path / "p.csv")
    assert "3 models of rvfl" in output
    assert "pooled training mean" in output
    written = pd.read_csv(tmp_path / "p.csv")
    assert list(written)[:5] == [
        "participant_id",
        "session_id",
        "predicted",
        "p_autism",
        "p_control",
    ]
    np.testing.assert_allclose(written["p_autism"], prediction.table["p_autism"])


def test_external_validation_is_saved_for_several_methods(cli, run_directory, tmp_path):
    series, table = simulate(20, 16, effect=0.2, first=47)
    series[1] = 100 * simulate(1, 16, effect=0.8)[0][0]
    cohort = write_cohort(tmp_path / "new", series, table)
    flags = "--data", cohort.parent, "--cohort", cohort, "--method=rvfl,elm", "--noreport"
    for _ in range(2):  # The second command replaces the files of the first.
        output = cli("predict", "--run", run_directory, *flags, "--out", tmp_path / "p.csv")
    assert "18 scans of 18 participants" in output
    assert "Differences from rvfl" in output
    written = pd.read_csv(tmp_path / "p.csv")
    metrics = pd.read_csv(tmp_path / "p_report/metrics.csv", keep_default_na=False)
    pooled = metrics[metrics["site"] == ""].set_index(["method", "metric"])["value"].astype(float)
    for method in ("rvfl", "elm"):
        rows = written[written["method"] == method]
        assert list(rows["label"]) == list(table["diagnosis"])
        assert list(rows["in_training"]) == [True, True] + [False] * 18
        alone = rvfl_plus.predict(run_directory, cohort.parent, cohort, method).table
        np.testing.assert_allclose(rows["p_autism"], alone["p_autism"])
        new = rows[2:]
        assert pooled[method, "auc"] == pytest.approx(
            roc_auc_score(new["label"] == "autism", new["p_autism"])
        )
        assert pooled[method, "balanced_accuracy"] == pytest.approx(
            balanced_accuracy_score(new["label"], new["predicted"])
        )


def test_external_validation_excludes_relatives_of_training_participants(tmp_path):
    series, table = simulate(54, 16, effect=0.8)
    families = np.array([*range(48), 0, 50, 50, 51, 52, 53])
    training, new = (
        rvfl_plus.build_dataset(
            series[part],
            table["diagnosis"][part],
            table["participant_id"][part],
            sites=table["site"][part],
            families=families[part],
        )
        for part in (slice(48), slice(48, None))
    )
    rvfl_plus.run_study(training, ["rvfl"], design=Design(folds=3), output_directory=tmp_path)
    assert list(rvfl_plus.predict(tmp_path, new).table["in_training"]) == [True] + [False] * 5
    assert not rvfl_plus.predict(tmp_path, new, different_people=True).table["in_training"].any()


@pytest.mark.parametrize("name", ["metrics.csv", "validation.json"])
def test_predict_does_not_write_into_other_directory(cli, run_directory, new_scans, tmp_path, name):
    (tmp_path / "p_report").mkdir()
    (tmp_path / "p_report" / name).write_text("{}")
    flags = "--data", new_scans, "--cohort", new_scans / "cohort.csv", "--out", tmp_path / "p.csv"
    assert "not earlier output" in cli("predict", "--run", run_directory, *flags, status=2)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["{}"]


def test_predict_refuses_training_cohort_as_validation(cli, run_directory, fmri, tmp_path):
    flags = "--run", run_directory, *fmri[1:5], "--out", tmp_path / "p.csv"
    assert "no external validation" in cli("predict", *flags, status=2)


def test_predict_does_not_overwrite_other_files(cli, run_directory, fmri):
    path = run_directory / "predictions.csv"
    expected = path.read_text()
    cli("predict", "--run", run_directory, *fmri[3:5], "--out", path, status=2)
    assert path.read_text() == expected


def test_predict_ignores_tables_and_notes_among_scans(run_directory, new_scans, tmp_path):
    directory = shutil.copytree(new_scans, tmp_path / "new")
    for name in ("participants.tsv", "Phenotypic_V1.csv", "README.txt"):
        shutil.copy(directory / "cohort.csv", directory / name)
    assert len(rvfl_plus.predict(run_directory, directory).table) == 6


@pytest.mark.parametrize("prevalence", [0.1, (0.1, 0.9), {"control": 0.9, "autism": 0.1}])
def test_prevalence_scales_odds_and_keeps_decisions(run_directory, new_scans, prevalence):
    # The training set has equal classes.
    balanced = rvfl_plus.predict(run_directory, new_scans).table
    rare = rvfl_plus.predict(run_directory, new_scans, prevalence=prevalence).table
    odds = [table["p_autism"] / table["p_control"] for table in (rare, balanced)]
    np.testing.assert_allclose(odds[0], odds[1] / 9)
    assert list(rare["predicted"]) == list(balanced["predicted"])


@pytest.mark.parametrize("prevalence", [0, 10, (0.5, 0.1), {"autism": 0.1}])
def test_invalid_prevalence_is_refused(run_directory, new_scans, prevalence):
    with pytest.raises(InputError, match="prevalence"):
        rvfl_plus.predict(run_directory, new_scans, prevalence=prevalence)


@pytest.mark.parametrize(("count", "expected_message"), [(16, "mean connectome"), (9, "9 regions")])
def test_predict_refuses_other_atlas(run_directory, tmp_path, count, expected_message):
    series, table = simulate(6, 16, first=100)
    regions = np.random.default_rng(0).permutation(16)[:count]
    write_cohort(tmp_path, [scan[:, regions] for scan in series], table).unlink()
    with pytest.raises(InputError, match=expected_message):
        rvfl_plus.predict(run_directory, tmp_path)


def test_predict_applies_stored_registration_and_refuses_other_space(cli, pet, tmp_path):
    flags = [*pet, "--methods=linear", "--fold=0", "--noreport", "--where=session_id=ses-M000"]
    cli(*flags, "--out", tmp_path / "plain")
    cli(*flags, "--register", "--out", tmp_path / "registered")
    source = sorted(pet[4].glob("*M000*"))[0]
    image = nib.load(source)
    for name, shift in (("original", 0), ("shifted", 25)):
        (tmp_path / name).mkdir()
        affine = image.affine + np.outer([1, 1, 0, 0], [0, 0, 0, shift])
        nib.save(nib.Nifti1Image(image.get_fdata(), affine), tmp_path / name / source.name)
    with pytest.raises(InputError, match="not aligned with the scans that the run was trained on"):
        cl_ad.predict(tmp_path / "plain", tmp_path / "shifted")
    expected, actual = (
        cl_ad.predict(tmp_path / "registered", tmp_path / name).table.filter(regex="^p_")
        for name in ("original", "shifted")
    )
    np.testing.assert_allclose(actual, expected, atol=0.05)
