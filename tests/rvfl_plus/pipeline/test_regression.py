from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

import brainpace
import rvfl_plus
from brainpace import Design, InputError, Tuning
from brainpace.evaluation.cross_validation import Experiment, TrainingCallback
from brainpace.runs.directory import RunDirectory
from brainpace.runs.permutation_test import compute_p_values, read_permutations
from rvfl_plus import PipelineConfig
from rvfl_plus.core.calibration import fit_score_line
from rvfl_plus.study import ConnectomeStudy

# A synthetic table: four factors in 120 columns. The first factor and the site give the target.
RNG = np.random.default_rng(0)
FACTORS, SITES = RNG.normal(size=(48, 4)), np.arange(48) % 3
X = FACTORS @ RNG.normal(size=(4, 120)) + RNG.normal(size=(48, 120)) + SITES[:, None]
TARGETS = 60 + 8 * FACTORS[:, 0] + 5 * SITES + RNG.normal(size=48)
FIRST_FOLD, ONE_RIDGE = Design(3, 0), PipelineConfig(ridge=0.5)
ALL_OPTIONS = PipelineConfig(
    ridge=0.5,
    covariates="score",
    p_threshold=0.5,
    hidden=4,
    layers=2,
    columns=1,
    cascade_strengths=0.5,
    stopping="held_out",
    standard_errors=0,
)


def build_dataset(targets=TARGETS, x=X, **kwargs):
    kwargs = {"sites": SITES, "table": {"score": FACTORS[:, 1]}} | kwargs
    return rvfl_plus.build_dataset(x, targets, task="regression", **kwargs)


def run_linear(dataset, **kwargs):
    kwargs = {"config": ONE_RIDGE, "design": FIRST_FOLD} | kwargs
    return rvfl_plus.run_study(dataset, ["linear"], **kwargs)


def test_linear_regression_matches_scikit_learn_ridge_with_site_intercepts():
    [job] = run_linear(build_dataset()).job_results.values()
    x, y = (pd.DataFrame(values) for values in (X, TARGETS))
    x_means, y_means = (f.iloc[job.train].groupby(SITES[job.train]).mean() for f in (x, y))
    x, offsets = X - x_means.to_numpy()[SITES], y_means.to_numpy()[SITES, 0]
    x = StandardScaler().fit(x[job.train]).transform(x) / 120**0.5
    expected = Ridge(0.5).fit(x[job.train], (TARGETS - offsets)[job.train]).predict(x[job.test])
    actual = job.predicted - offsets[job.test]
    slope, bias = np.polyfit(expected, actual, 1)
    np.testing.assert_allclose(actual, slope * expected + bias, atol=0.01)
    assert 1 < slope < 1.4  # The calibration undoes some of the shrinkage.
    assert np.abs(job.predicted - TARGETS[job.test]).mean() < 2


def test_regression_is_equivariant_to_target_unit():
    expected = run_linear(build_dataset()).predictions["predicted"]
    actual = run_linear(build_dataset(1e9 + TARGETS / 1e3)).predictions["predicted"]
    np.testing.assert_allclose((actual - 1e9) * 1e3, expected, atol=0.01)


def test_shuffled_targets_give_error_of_training_mean():
    results = run_linear(build_dataset(), design=Design(3, repeats=10, shuffle_labels=True))
    assert -0.35 < results.metrics["r2"].mean() < 0
    assert results.choices["inner_mae"].mean() > 0.6 * TARGETS.std()


def test_score_line_resists_outliers_and_never_reverses_scores():
    scores = np.linspace(-1, 1, 100)
    targets = np.where(np.arange(100) % 10, 2 * scores, -4 * scores)  # Least squares gives 1.4.
    assert fit_score_line(scores, targets).matrix.item() == pytest.approx(2, abs=0.15)
    assert fit_score_line(scores, -scores).matrix.item() == pytest.approx(0, abs=1e-4)


def test_regression_fit_is_independent_of_test_fold():
    def build_experiment(targets, x):
        dataset = build_dataset(targets, x, privileged=targets)
        arguments = ["spl_cmc"], ALL_OPTIONS, [dataset.privileged]
        study = ConnectomeStudy(dataset.blocks, dataset.cohort, *arguments)
        return Experiment(study, dataset.cohort, FIRST_FOLD)

    original = build_experiment(TARGETS, X)
    split, [job] = original.splits[0, 0], original.jobs
    is_test = np.isin(np.arange(48), split.test)
    targets = np.where(is_test, -9 * TARGETS, TARGETS)
    modified = build_experiment(targets, X + 3 * is_test[:, None] * X[::-1])
    modified.splits[0, 0] = split._replace(labels=targets)
    expected, result = original.run(job, TrainingCallback())
    np.testing.assert_equal(modified.run(job, TrainingCallback())[0], expected)
    assert np.abs(result.predicted - TARGETS[split.test]).mean() < 3
    # Each quintile of the within-site target has a quota, so that no extreme is dropped whole.
    train = pd.Series(TARGETS[split.train])
    quintiles = pd.qcut((train - train.groupby(SITES[split.train]).transform("mean")).rank(), 5)
    assert pd.Series(result.weights[0]).groupby(quintiles).mean().between(0.65, 0.86).all()


def test_regression_command_tunes_resumes_and_fits_final_model(cli, tmp_path):
    ids, run = [f"sub-{index:02d}" for index in range(48)], tmp_path / "run"
    cohort = pd.DataFrame({"participant_id": ids, "site": SITES, "age": TARGETS - 60})
    cohort.to_csv(tmp_path / "cohort.csv", index=False)
    features = pd.DataFrame(X, pd.Index(ids, name="participant_id")).add_prefix("volume_")
    features.to_csv(tmp_path / "features.csv")
    flags = ["rvfl", "--cohort", tmp_path / "cohort.csv", "--data", tmp_path / "features.csv"]
    flags += ["--out", run, "--label", "age", "--task", "regression", "--methods", "linear"]
    flags += ["--folds", 3, "--ridge", 0.5, "--tune", "ridge=1000,0.5", "--noreport"]
    cli(*flags, "--fold", 0)
    assert cli(*flags, "--permutations", 2).count("Finished") == 2
    results, predictions = brainpace.open_run(run), pd.read_csv(run / "predictions.csv")
    actual = predictions.sort_values("participant_id")["label"]
    np.testing.assert_allclose(actual, cohort["age"])
    assert results.cohort.label_column == "age"
    assert results.metrics["mae"].max() < 3 < pd.read_csv(run / "permutations.csv")["mae"].min()
    assert compute_p_values(results, read_permutations(RunDirectory(run)))["p"].item() == 1 / 3
    assert (results.tuning.query("chosen")["ridge"] == "0.5").all()
    cli("fit", "--run", run)
    model = rvfl_plus.load_model(run, fold="final")
    assert np.abs(model.predict(X, sites=SITES) - cohort["age"]).mean() < 2
    with pytest.raises(InputError, match="no probabilities"):
        model.predict_proba(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": PipelineConfig(balance=False)}, "`balance` applies to classes"),
        ({"config": PipelineConfig.paper()}, 'recipe="paper"'),
        ({"design": Design(probabilities="balanced")}, "`probabilities` applies to classes"),
        ({"tuning": Tuning("calibration=affine,temperature")}, "`calibration` applies to"),
        ({"config": replace(ONE_RIDGE, covariates="months")}, "copy of the label"),
        ({"config": replace(ONE_RIDGE, confounds="months")}, "copy of the label"),
    ],
)
def test_regression_refuses_settings_before_writing(arguments, message, tmp_path):
    dataset = build_dataset(table={"months": (12 * TARGETS).round()})
    with pytest.raises(InputError, match=message):
        run_linear(dataset, output_directory=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_feature_that_restates_target_raises():
    with pytest.raises(InputError, match="is the label"):
        build_dataset(x=np.c_[X, np.where(SITES, 2020 - TARGETS.round(), np.nan)])
