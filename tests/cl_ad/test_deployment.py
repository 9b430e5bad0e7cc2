"""Exported functions and saliency maps, against `predict` and closed forms."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from exports import STORED, assert_outputs_match, copy_first_fold_to_final, load_export
from helpers import ROI, SHAPE, TINY
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

import cl_ad
from brainpace import Design, InputError
from cl_ad.deployment.model_function import _LinearFunction
from cl_ad.deployment.scan_saliency import build_file_names
from cl_ad.training.linear_baseline import LinearModel


class Study(NamedTuple):
    run: Path
    mean_volume: np.ndarray
    new: cl_ad.VolumeDataset
    table: pd.DataFrame | None


def train_study(directory, dataset, config):
    results = cl_ad.run_study(
        dataset,
        ["simple", "linear"],
        config=replace(config, epochs=4, ensemble=2),
        design=Design(folds=3, fold=0),
        output_directory=directory / "folds",
        explain=False,
    )
    run = copy_first_fold_to_final(results.directory, directory / "run")
    return run, next(iter(results.job_results.values())).test


# Other tests compile the training steps of both fixtures' networks too.
@pytest.fixture(scope="module")
def classification(pet, tmp_path_factory):
    """Three classes of unequal size."""
    dataset = cl_ad.load_dataset(pet[2], pet[4], cl_ad.VolumeOptions(shape=(12, 16, 12)))
    run, test = train_study(tmp_path_factory.mktemp("classification"), dataset, TINY)
    volumes, scans = (
        dataset.volumes[np.arange(len(dataset))].astype(np.float32),
        dataset.cohort.scans,
    )
    new = cl_ad.build_dataset(volumes[test], scans["label"][test], scans["participant_id"][test])
    return Study(run, volumes.mean(0), new, None)


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    """Two channels and two covariates. The last new scan has a new category."""
    rng = np.random.default_rng(0)
    targets = rng.normal(20, 3, 95)
    volumes = rng.normal(0.5, 0.05, (95, 2, *SHAPE)).astype(np.float32)
    volumes[:, 1] += 0.02 * targets[:, None, None, None] * ROI
    scanners = [*rng.choice(["GE", "Philips"], 94), "Siemens"]
    table = pd.DataFrame({"age": rng.normal(50 + targets, 3), "scanner": scanners})
    training, new = (
        cl_ad.build_dataset(
            volumes[part], targets[part], table.index[part], table=table[part], task="regression"
        )
        for part in (slice(90), slice(90, None))
    )
    config = replace(TINY, standardize=True, covariates=("age", "scanner"))
    run, _ = train_study(tmp_path_factory.mktemp("regression"), training, config)
    return Study(run, volumes[:90].mean(0), new, table[90:])


@pytest.fixture(params=["classification", "regression"])
def study(request):
    return request.getfixturevalue(request.param)


def encode_covariates(description, table):
    """Follow the description in model.json, with NumPy alone."""
    age, scanner = description["preprocessing"]["covariates"]
    indicators = table["scanner"].str.lower().to_numpy()[:, None] == np.array(scanner["categories"])
    categories = (indicators - np.array(scanner["means"])) * indicators.any(1, keepdims=True)
    return np.c_[(table["age"] - age["means"][0]) / age["sd"], categories].astype(np.float32)


@pytest.mark.parametrize("method", ["simple", "linear"])
def test_export_matches_predict(study, method, tmp_path):
    run, _, new, table = study
    assert method == "linear" or cl_ad.load_model(run, method).arrays["mirror"]
    exported, description = load_export(cl_ad.export_model(run, tmp_path, method))
    covariates = [] if table is None else [encode_covariates(description, table)]
    prediction = cl_ad.predict(run, new, method=method)
    assert_outputs_match(exported.call(new.volumes, *covariates), description, prediction.table)
    assert table is None or any("siemens" in note for note in prediction.notes)


def test_saliency_sums_to_change_in_output(study, tmp_path):
    run, mean_volume, new, table = study
    cl_ad.predict(run, new, method=["simple", "linear"], saliency_directory=tmp_path)
    maps = pd.DataFrame(json.loads((tmp_path / "saliency.json").read_text())["maps"])
    baseline = np.broadcast_to(mean_volume, new.volumes.shape)
    for method, records in maps.groupby("method"):
        model = cl_ad.load_model(run, method)

        def compute_output(scans, model=model):
            if model.is_regression:
                return model.predict(scans, table=table)
            # The maps explain the output before its calibration to the prevalence.
            odds = model.predict_proba(scans, table=table) / model.decision_prior
            return logit(odds[:, model.classes.index("AD")] / odds.sum(1))

        expected = compute_output(new.volumes) - compute_output(baseline)
        images = np.array([nib.load(tmp_path / name).get_fdata() for name in records["file"]])
        assert images.shape == (len(new), *mean_volume.shape[::-1])
        actual = images.reshape(len(new), -1).sum(1)
        np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


def test_saliency_has_orientation_of_scan_and_replaces_earlier_maps(cli, tmp_path):
    [path] = (STORED / "cnn-scan").iterdir()
    image, center = nib.load(path), np.array([35, -40, 20])
    positions = nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    lesioned = image.get_fdata() * np.where(
        np.linalg.norm(positions - center, axis=-1) < 12, 0.3, 1
    )
    (tmp_path / "new").mkdir()
    nib.save(nib.Nifti1Image(lesioned, image.affine), tmp_path / "new/sub-lesion.nii")
    maps = []
    for data in (path.parent, tmp_path / "new"):
        flags = "--data", data, "--method=linear", "--saliency", "--out", tmp_path / "p.csv"
        cli("predict", "--run", STORED / "cnn", *flags)
        [map_path] = (tmp_path / "p_saliency").glob("*.nii.gz")
        saliency = nib.load(map_path)
        maps.append(saliency.get_fdata())
    peak = np.unravel_index(np.abs(maps[1] - maps[0]).argmax(), saliency.shape)
    assert np.linalg.norm(nib.affines.apply_affine(saliency.affine, peak) - center) < 16


def test_export_describes_grid_of_run(cli, tmp_path):
    run = copy_first_fold_to_final(STORED / "cnn", tmp_path / "run")
    cli("export", "--run", run, "--method=linear", "--out", tmp_path / "export")
    exported, description = load_export(tmp_path / "export/model.jax")
    steps = description["preprocessing"]
    [path] = (STORED / "cnn-scan").iterdir()
    image = nib.load(path)
    volume, to_image = image.get_fdata(), np.linalg.solve(image.affine, steps["affine"])
    for axis, size in enumerate(steps["image_shape"]):  # The axes of both grids are parallel.
        spacing, count = to_image[axis, axis], image.shape[axis]
        centers = to_image[axis, 3] + spacing * np.arange(size)
        kernel = np.maximum(1 - np.abs(np.arange(-9, count + 9) - centers[:, None]) / spacing, 0)
        volume = np.tensordot(volume, (kernel.T / kernel.sum(1))[9:-9], (0, 0))
    volume = volume.T - volume.min()
    volume = np.minimum(volume / np.percentile(volume, 99.9), 1).astype(np.float32)
    expected = cl_ad.predict(run, path.parent, method="linear").table.filter(regex="^p_")
    np.testing.assert_allclose(exported.call(volume[None])["probabilities"], expected, atol=2e-3)


def test_predict_refuses_dataset_of_other_shape():
    dataset = cl_ad.build_dataset(np.random.default_rng(0).random((2, *SHAPE)), ["AD", "NC"])
    with pytest.raises(InputError, match="must have shape"):
        cl_ad.predict(STORED / "cnn", dataset)


def test_linear_function_expands_cubes_with_remainder():
    rng = np.random.default_rng(0)
    model = LinearModel(rng.normal(size=(2 * 1 * 2 * 3, 3)), np.zeros(3), block=3)
    volumes = rng.random((4, 2, 2, 7, 11), np.float32)
    function = _LinearFunction.from_model(model, volumes.shape[1:])
    expected = model.predict_log_probabilities(volumes)
    np.testing.assert_allclose(function(jnp.asarray(volumes), None), expected, atol=1e-5)


@given(st.lists(st.tuples(*[st.text("aA/\\._-2é\0") | st.just("x" * 300)] * 2)))
def test_saliency_file_names_are_safe_and_distinct(keys):
    names = build_file_names(keys)
    assert len({name.lower() for name in names}) == len(keys)
    for name in names:
        assert len(name) < 255
        assert name.removesuffix(".nii.gz").replace("-", "").replace("_", "").isalnum()
        assert name.isascii()
        assert name[0] not in "-."
