"""The Python API: the same path as the commands."""

import shutil

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import brainpace
import cl_ad
import rvfl_plus
from brainpace import Design, InputError
from rvfl_plus.synthetic import simulate

DESIGN = Design(folds=3)
CONFIG = cl_ad.TrainConfig(epochs=8, widths=(4,), dense=8)


@pytest.fixture(scope="module")
def connectomes(fmri):
    return rvfl_plus.load_dataset(cohort=fmri[2], data=fmri[4])


@pytest.fixture(scope="module")
def stored_results(connectomes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return rvfl_plus.run_study(
        connectomes, ["elm", "rvfl"], design=DESIGN, output_directory=directory
    )


@pytest.fixture
def run_copy(stored_results, tmp_path):
    return shutil.copytree(stored_results.directory, tmp_path / "run")


@pytest.fixture(scope="module")
def series(connectomes):
    """The time series of the `fmri` files, in the dataset's order."""
    arrays, table = simulate(48, 16, effect=0.8)
    by_id = dict(zip(table["participant_id"], arrays, strict=True))
    return [by_id[name] for name in connectomes.cohort.scans["participant_id"]]


def get_test_probabilities(results, method, fold=0):
    result = results.job_results[method, 0, fold]
    return result.test, result.probabilities


def test_command_files_and_arrays_give_equal_predictions(
    cli, fmri, connectomes, series, stored_results, tmp_path
):
    cli(*fmri, "--methods=elm,rvfl", "--noreport", "--out", tmp_path)
    expected = stored_results.predictions
    pd.testing.assert_frame_equal(brainpace.open_run(tmp_path).predictions, expected)
    table = connectomes.cohort.scans
    columns = table["label"], table["person"]
    in_memory = rvfl_plus.compare(series, *columns, ["rvfl"], design=DESIGN, sites=table["site"])
    expected = expected[expected["method"] == "rvfl"]
    np.testing.assert_allclose(in_memory.predictions["p_autism"], expected["p_autism"], atol=1e-3)


def test_connectome_model_reproduces_test_fold(connectomes, series, stored_results):
    model = rvfl_plus.load_model(stored_results, "rvfl", fold=1)
    indices, expected = get_test_probabilities(stored_results, "rvfl", fold=1)
    np.testing.assert_allclose(model.predict_proba(connectomes)[indices], expected, atol=1e-5)
    table = connectomes.cohort.scans
    actual = model.predict_proba(series, sites=table["site"])
    np.testing.assert_allclose(actual[indices], expected, atol=1e-3)
    assert (model.predict(connectomes) == table["label"]).mean() > 0.8
    with pytest.raises(InputError, match="no finished job rvfl, repeat 0, fold 7"):
        rvfl_plus.load_model(stored_results, "rvfl", fold=7)


def test_cnn_model_reproduces_test_fold_and_exposes_module(pet, tmp_path):
    dataset = cl_ad.load_dataset(pet[2], pet[4], cl_ad.VolumeOptions(shape=(12, 16, 12)))
    design = Design(folds=3, fold=0)
    results = cl_ad.run_study(
        dataset, ["simple"], config=CONFIG, design=design, output_directory=tmp_path, explain=False
    )
    model = cl_ad.load_model(tmp_path, method="simple", fold=0)
    indices, expected = get_test_probabilities(results, "simple")
    volumes = dataset.volumes[indices]
    np.testing.assert_allclose(model.predict_proba(volumes), expected, atol=1e-4)
    assert list(model.predict(volumes)) == list(results.predictions["predicted"])
    assert isinstance(model.module, nnx.Module)
    with pytest.raises(InputError, match=r"shape \(n, 12, 16, 12\)"):
        model.predict_proba(volumes[:, 1:])


@pytest.mark.parametrize("groups", [None, np.arange(24)])
@pytest.mark.parametrize(("study", "shape"), [(cl_ad, (8, 8, 8)), (rvfl_plus, (40, 8))])
def test_compare_refuses_duplicate_scans(study, shape, groups):
    scans = np.random.default_rng(0).random((12, *shape))
    with pytest.raises(InputError, match="same scan"):
        study.compare(np.concatenate([scans, scans]), np.arange(24) % 2, groups)


def test_results_have_short_repr_and_escaped_html(stored_results):
    assert repr(stored_results) == "<Results: elm, rvfl; 6 jobs; 48 synthetic scans>"
    assert "<td>rvfl</td>" in stored_results._repr_html_()


def test_probabilities_follow_prevalence_and_decisions_stay_balanced():
    features, labels = np.random.default_rng(0).normal(size=(300, 20)), np.arange(300) % 10 == 0
    calibrated, balanced = (
        rvfl_plus.compare(features, labels, methods=["linear"], design=design).predictions
        for design in (Design(folds=3), Design(folds=3, probabilities="balanced"))
    )
    assert calibrated["p_True"].mean() == pytest.approx(0.1, abs=0.03)
    assert balanced["p_True"].mean() == pytest.approx(0.5, abs=0.1)
    assert list(calibrated["predicted"]) == list(balanced["predicted"])


@pytest.mark.parametrize(
    ("pattern", "is_needed_to_open"),
    [
        ("jobs/rvfl/*fold1.npz", True),
        ("cohort.csv", True),
        ("models/reference.npz", False),
        ("models/rvfl/*fold1/manifest.ocdbt", False),
    ],
)
def test_damaged_run_file_is_named_and_recomputed(
    connectomes, stored_results, run_copy, pattern, is_needed_to_open
):
    [path] = run_copy.glob(pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    name = path.parent.name if path.suffix == ".ocdbt" else path.name
    read = (
        brainpace.open_run
        if is_needed_to_open
        else lambda run: rvfl_plus.load_model(run, "rvfl", 1)
    )
    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        read(run_copy)
    results = rvfl_plus.run_study(connectomes, ["rvfl"], design=DESIGN, output_directory=run_copy)
    pd.testing.assert_frame_equal(results.predictions, stored_results.predictions)
    read(run_copy)


def test_contrast_given_on_resume_is_stored_as_post_hoc(connectomes, run_copy):
    methods = ["elm", "rvfl"]
    rvfl_plus.run_study(
        connectomes, methods, design=DESIGN, output_directory=run_copy, contrast=methods
    )
    metadata = brainpace.open_run(run_copy).metadata
    assert (metadata.contrast, metadata.planned_contrast) == (("elm", "rvfl"), None)


def test_workers_require_output_directory(connectomes):
    with pytest.raises(InputError, match="output_directory"):
        rvfl_plus.run_study(connectomes, execution=brainpace.Execution(jobs=2))
