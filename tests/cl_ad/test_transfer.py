"""`TrainConfig.init_from` and `freeze`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import CLASSES, TINY, make_toy_scans, same_arrays

import cl_ad
from brainpace import Design, InputError, Tuning
from brainpace.evaluation.jobs import Job
from brainpace.runs.directory import RunDirectory
from brainpace.runs.stored_run import StoredRun
from cl_ad.transfer import find_seen_scans

VOLUMES, LABELS, _ = make_toy_scans(72)
IDS = np.array([f"P{index}" for index in range(72)])
SOURCE, OVERLAPPING, DISJOINT = np.arange(36), np.arange(18, 54), np.arange(36, 72)
QUICK, DESIGN = replace(TINY, epochs=2), Design(folds=2, seed=1)


def build_dataset(indices, volumes=VOLUMES, ids=IDS, classes=CLASSES, **kwargs):
    labels = np.array(classes)[LABELS[indices]]
    return cl_ad.build_dataset(volumes[indices], labels, ids[indices], **kwargs)


def run_transfer(source, dataset, directory=None, design=DESIGN, tuning=None, **changes):
    config = replace(QUICK, init_from=source, **changes)
    return cl_ad.run_study(
        dataset, ["simple"], config=config, design=design, output_directory=directory, tuning=tuning
    )


def load_arrays(directory, fold=0, repeat=0):
    return RunDirectory(directory).load_model(Job("simple", repeat, fold))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    run_transfer(None, build_dataset(SOURCE), directory, Design(folds=2))
    return directory


@pytest.fixture(scope="module")
def transferred(source, tmp_path_factory):
    """A run on other participants than the source's."""
    directory = tmp_path_factory.mktemp("transferred")
    run_transfer(source, build_dataset(DISJOINT), directory)
    return directory


@pytest.mark.parametrize("match", ["id", "content"])
def test_shared_participants_are_tested_by_a_model_that_never_saw_them(source, match):
    volumes, ids = (make_toy_scans(72, 7)[0], IDS) if match == "id" else (2 * VOLUMES, IDS + "b")
    results = run_transfer(source, build_dataset(OVERLAPPING, volumes, ids))
    for result in results.get_method_results("simple").values():
        source_job = Job("simple", 0, int(result.choices["source_fold"]))
        seen = SOURCE[RunDirectory(source).read_job_result(source_job).train]
        assert not np.isin(OVERLAPPING[result.test], seen).any()
        assert np.isin(OVERLAPPING[result.test], SOURCE).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": Design(folds=3)}, "has seen held-out participants"),
        ({"design": Design(folds=2, test_fraction=0.4)}, "has seen held-out participants"),
        ({"tuning": Tuning(["dropout=0,0.1"], tune_folds=2)}, "has seen held-out participants"),
        ({"design": Design(folds=2, repeats=2)}, "It has 1 `repeats`"),
        ({"dense": 9}, r"other layers: .*hidden"),
        ({"standardize": True}, "`standardize` must be False"),
        ({"freeze": ("block",)}, "layers are blocks, blocks.0, head, hidden"),
        ({"freeze": ("all", "head")}, "no layer to train"),
        ({"init_method": "spl"}, "`init_method` must name a network"),
        ({"tuning": Tuning(["different_people=true,false"])}, "`tune` cannot search"),
    ],
)
def test_invalid_transfer_is_refused_before_training(source, options, message, monkeypatch):
    monkeypatch.delattr("cl_ad.training.fit.train_network")
    with pytest.raises(InputError, match=message):
        run_transfer(source, build_dataset(OVERLAPPING), **options)


def test_relatives_of_seen_participants_are_not_tested(source):
    families = np.r_[np.arange(18), np.arange(18)]  # Each new participant has a shared relative.
    results = run_transfer(source, build_dataset(OVERLAPPING, families=families))
    for job, result in results.get_method_results("simple").items():
        seen = SOURCE[RunDirectory(source).read_job_result(job).train]
        assert not np.isin(families[result.test] + 18, seen).any()


def test_different_people_ignores_ids_but_not_contents(source):
    options = {"design": Design(folds=3, fold=0), "different_people": True}
    run_transfer(source, build_dataset(SOURCE, make_toy_scans(72, 7)[0]), **options)
    with pytest.raises(InputError, match="has seen held-out participants"):
        run_transfer(source, build_dataset(SOURCE), **options)


def test_inherited_participants_count_as_seen(source, transferred):
    run = StoredRun(transferred, "cnn", None)
    actual = find_seen_scans(run, run.job_results, build_dataset(SOURCE, ids=IDS + "b"), True)
    expected = RunDirectory(source).read_job_result(Job("simple", 0, 0)).train
    assert np.flatnonzero(actual).tolist() == sorted(expected)
    with pytest.raises(InputError, match="has seen held-out participants"):
        run_transfer(transferred, build_dataset(SOURCE))


def test_transfer_is_independent_of_test_fold(source, transferred, tmp_path):
    test = DISJOINT[RunDirectory(transferred).read_job_result(Job("simple", 0, 0)).test]
    volumes = VOLUMES.copy()
    volumes[test] = make_toy_scans(len(test), 7)[0]
    run_transfer(source, build_dataset(DISJOINT, volumes), tmp_path, replace(DESIGN, fold=0))
    assert same_arrays(load_arrays(tmp_path), load_arrays(transferred))


@pytest.mark.parametrize(("classes", "keeps_head"), [(CLASSES, True), (("a", "b", "c"), False)])
def test_head_is_new_only_for_other_classes(source, classes, keeps_head, tmp_path):
    dataset, design = build_dataset(DISJOINT, classes=classes), replace(DESIGN, fold=0)
    run_transfer(source, dataset, tmp_path, design, learning_rate=1e-9)
    actual, expected = load_arrays(tmp_path), load_arrays(source)
    for layer, is_copied in (("hidden", True), ("head", keeps_head)):
        key = f"weights-params-{layer}-kernel-value"
        assert np.allclose(actual[key], expected[key], atol=1e-6) == is_copied


def test_frozen_layers_keep_weights_and_statistics(source, tmp_path):
    design = replace(DESIGN, fold=0)
    run_transfer(source, build_dataset(DISJOINT), tmp_path, design, freeze=("blocks",))
    actual, expected = load_arrays(tmp_path), load_arrays(source)
    for key in (key for key in expected if key.startswith("weights")):
        assert np.array_equal(actual[key], expected[key]) == ("blocks" in key), key


def test_transferred_run_resumes_and_fits_after_its_source_changes(source, transferred, tmp_path):
    moved, run = (shutil.copytree(path, tmp_path / path.name) for path in (source, transferred))
    cl_ad.fit_final_model(moved, dataset=build_dataset(SOURCE))
    dataset = build_dataset(DISJOINT)
    RunDirectory(run).get_job_path("jobs", Job("simple", 0, 0), ".npz").unlink()
    run_transfer(moved, dataset, run)
    assert same_arrays(load_arrays(run), load_arrays(transferred))
    cl_ad.fit_final_model(run, dataset=dataset)
    assert np.array_equal(
        *(load_arrays(run, *key)["inherited-signatures"] for key in [(-1, -1), ()])
    )
    # A new run on other participants starts from the source's final model.
    results = run_transfer(moved, dataset, design=replace(DESIGN, fold=0))
    assert results.choices["source_fold"].tolist() == [-1]
    for other, message in ((None, "`init_from`: was"), (transferred, "has changed")):
        with pytest.raises(InputError, match=message):
            run_transfer(other, dataset, run, different_people=False)
