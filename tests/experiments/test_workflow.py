"""Tuning, the user's own splits, and the final model."""

import contextlib
import shutil
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import brainpace
import cl_ad
import rvfl_plus
from brainpace import Design, InputError, NumericalError, Tuning
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.cross_validation import Experiment, FitResult, TrainingCallback
from brainpace.evaluation.results import build_splits_table
from brainpace.evaluation.splits import make_splits
from brainpace.runs.tuning import TunedStudy, list_candidates
from cl_ad import TrainConfig

LABELS = np.arange(60) % 2
PARTICIPANTS = np.array([f"sub-{index:02}" for index in range(60)])
COHORT = build_cohort(60, LABELS, PARTICIPANTS)
# Column 1 is the most informative.
FEATURES = np.random.default_rng(0).normal(size=(60, 3)) + np.outer(LABELS, [0.5, 3, 0])


@dataclass
class ColumnStudy:
    """A classifier on one column, which stores its state in mid-fit. Column None diverges."""

    features: np.ndarray
    column: int | None
    validation_parts: int = 0
    methods: tuple = ("column",)
    fitted_indices: list = field(default_factory=list)

    def check(self, method, training):
        pass

    def fit(self, method, training, callback):
        if self.column is None:
            raise NumericalError("diverged")
        if not callback.load():
            callback.save({"mean": self.features[training.indices, self.column].mean()})
        self.fitted_indices.append(np.r_[training.indices, training.validation_indices])
        ones = np.ones((1, len(training.indices)))
        model = {"mean": self.features[training.indices, self.column].mean()}
        return FitResult(model, {"seconds": np.zeros(1)}, ones, ones, {})

    def predict(self, method, model, indices):
        p = 1 / (1 + np.exp(model["mean"] - self.features[indices, self.column]))
        return np.column_stack([1 - p, p])


def build_search(features=FEATURES, columns=(0, None, 1, 2), validation_parts=0):
    studies = [ColumnStudy(features, column, validation_parts) for column in columns]
    study = TunedStudy(studies, [{"column": column} for column in columns], COHORT, 3)
    return Experiment(study, COHORT, Design(folds=3, fold=0))


@pytest.mark.parametrize("validation_parts", [0, 4])
def test_search_selects_best_candidate_without_test_fold(validation_parts):
    experiment = build_search(validation_parts=validation_parts)
    results = experiment.run_in_memory()
    [result] = results.job_results.values()
    assert results.tuning["chosen"].tolist() == [False, False, True, False]
    assert results.tuning["auc"].isna().tolist() == [False, True, False, False]
    fitted = [indices for study in experiment.study.studies for indices in study.fitted_indices]
    assert len(fitted) == 3 * 3 + 1
    assert set(np.concatenate(fitted)) == set(result.train)
    assert result.weights.sum() == (30 if validation_parts else 40)
    folds = results.validation_predictions.query("candidate == 0").groupby("inner_fold")
    expected = np.mean([roc_auc_score(fold["label"], fold["p_1"]) for _, fold in folds])
    assert results.tuning["auc"][0] == pytest.approx(expected)


def test_search_is_independent_of_test_fold():
    first = build_search()
    test, features = first.splits[0, 0].test, FEATURES.copy()
    features[test] = 100 * np.outer(LABELS[test], [0, -1, 1])
    models = [e.run(first.jobs[0], TrainingCallback())[0] for e in (first, build_search(features))]
    np.testing.assert_equal(*models)


def test_search_resumed_after_each_checkpoint_repeats_no_fit():
    class InterruptingCallback(TrainingCallback):
        state = None

        def load(self):
            return self.state

        def save(self, state):
            self.state = {name: np.array(value) for name, value in state.items()}
            raise KeyboardInterrupt

    experiment, callback, actual = build_search(), InterruptingCallback(), None
    while actual is None:
        with contextlib.suppress(KeyboardInterrupt):
            actual = experiment.run(experiment.jobs[0], callback)[1]
    expected = build_search().run(experiment.jobs[0], TrainingCallback())[1]
    np.testing.assert_equal(actual.search, expected.search)
    assert sum(len(study.fitted_indices) for study in experiment.study.studies) == 3 * 3 + 1


def test_candidates_are_grid_or_seeded_subset():
    tuning = Tuning(["learning_rate=0.001,0.003", "widths=8+16,4", "standardize=true,false"])
    grid = list_candidates(tuning, TrainConfig(), seed=0)
    assert len(grid) == 8
    assert grid[1] == {"learning_rate": 0.001, "widths": (8, 16), "standardize": False}
    subsets = [list_candidates(replace(tuning, trials=3), TrainConfig(), s) for s in (0, 0, 1)]
    assert subsets[0] == subsets[1] != subsets[2]
    assert len([candidate for candidate in grid if candidate in subsets[0]]) == 3


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("seed=1,2", "NAME=VALUE"), ("hidden=a", "type int"), ("hidden=0,1", "--hidden must be in")],
)
def test_invalid_grid_is_refused(cli, fmri, tmp_path, text, expected_message):
    assert expected_message in cli(*fmri, "--tune", text, "--out", tmp_path, status=2)
    assert not any(tmp_path.iterdir())


def test_splits_csv_reproduces_its_run(tmp_path):
    expected = make_splits(COHORT, Design(folds=3, repeats=2), validation_parts=4)
    build_splits_table(COHORT, expected).to_csv(tmp_path / "splits.csv", index=False)
    design = Design(splits=tmp_path / "splits.csv")
    np.testing.assert_equal(make_splits(COHORT, design, validation_parts=4), expected)
    assert [len(split.train) for split in make_splits(COHORT, design)] == [40] * 6


def write_clinicadl_split(directory, **subsets):
    directory.mkdir(parents=True)
    for name, ids in subsets.items():
        table = pd.DataFrame({"participant_id": ids, "session_id": "ses-M000"})
        table.to_csv(directory / f"{name}.tsv", sep="\t", index=False)


def test_clinicadl_directory_gives_folds(tmp_path):
    ids = PARTICIPANTS
    write_clinicadl_split(tmp_path / "split-0", train=ids[:30], validation_baseline=ids[30:50])
    write_clinicadl_split(tmp_path / "split-1", train=ids[20:50], validation_baseline=ids[:20])
    actual = [
        (s.train.tolist(), s.test.tolist()) for s in make_splits(COHORT, Design(splits=tmp_path))
    ]
    assert actual == [([*range(30)], [*range(30, 50)]), ([*range(20, 50)], [*range(20)])]


def test_splits_with_overlapping_participant_or_family_are_refused(tmp_path):
    write_clinicadl_split(tmp_path / "a", train=PARTICIPANTS[:30], test=["0029", "sub-30"])
    with pytest.raises(InputError, match="two sides of a split: 0029"):
        make_splits(COHORT, Design(splits=tmp_path / "a"))
    write_clinicadl_split(tmp_path / "b", train=PARTICIPANTS[:31], test=PARTICIPANTS[31:])
    twins = build_cohort(60, LABELS, PARTICIPANTS, families=np.arange(60) // 2)
    with pytest.raises(InputError, match="two sides"):
        make_splits(twins, Design(splits=tmp_path / "b"))


def test_test_fraction_holds_out_one_stratified_set():
    [split] = make_splits(COHORT, Design(test_fraction=0.3))
    assert np.bincount(LABELS[split.test]).tolist() == [9, 9]
    assert len(split.train) == 42


def test_tuned_run_predicts_with_chosen_settings_then_with_final_model(cli, fmri, tmp_path):
    scans, run = shutil.copytree(fmri[4], tmp_path / "scans"), tmp_path / "run"
    flags = [
        "--tune=shrinkage=0.2,0.9",
        "--tune_folds=2",
        "--methods=linear",
        "--test_fraction=0.25",
    ]
    cli("rvfl", "--cohort", scans / "cohort.csv", "--data", scans, *flags, "--out", run)
    assert pd.read_csv(run / "tuning.csv")["shrinkage"].tolist() == [0.2, 0.9]
    dataset = rvfl_plus.load_dataset(fmri[2], fmri[4])
    [result] = brainpace.open_run(run).job_results.values()
    actual = rvfl_plus.load_model(run).predict_proba(dataset)
    np.testing.assert_allclose(actual[result.test], result.probabilities, atol=1e-4)

    metrics = (run / "metrics.csv").read_text()
    cli("fit", "--run", run)
    assert (run / "metrics.csv").read_text() == metrics
    predict = "predict", "--run", run, *fmri[1:5], "--out", tmp_path / "p.csv"
    # The test participants of the run are training participants of the final model.
    assert "no external validation" in cli(*predict, status=2)
    prediction = rvfl_plus.predict(run, scans)
    assert "Using the final model of linear." in prediction.notes
    series, table = rvfl_plus.synthetic.simulate(48, 16, effect=0.8)
    expected = rvfl_plus.load_model(run, fold="final").predict_proba(series)[:, 0]
    actual = prediction.table.sort_values("participant_id")["p_autism"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)

    table.assign(diagnosis=table["diagnosis"][::-1].to_numpy()).to_csv(scans / "cohort.csv")
    assert "label changed" in cli("fit", "--run", run, status=2)


def test_tuned_network_predicts_with_chosen_architecture_and_has_final_model(pet, tmp_path):
    dataset = cl_ad.load_dataset(pet[2], pet[4], cl_ad.VolumeOptions(shape=(12, 16, 12)))
    results = cl_ad.run_study(
        dataset,
        ["simple"],
        config=TrainConfig(epochs=8, widths=(4,), dense=3),
        design=Design(folds=3, fold=0),
        tuning=Tuning("dense=8", tune_folds=2),
        output_directory=tmp_path,
    )
    [result] = results.job_results.values()
    actual = cl_ad.load_model(results).predict_proba(dataset.volumes[result.test])
    np.testing.assert_allclose(actual, result.probabilities, atol=1e-4)
    model = cl_ad.load_model(results, cl_ad.fit_final_model(results), fold="final")
    assert model.module.hidden.kernel.shape[1] == 8
