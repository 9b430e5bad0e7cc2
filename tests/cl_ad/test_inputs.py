"""Channels, covariates and regression, on arrays."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import CLASSES, ROI, SHAPE, TINY, make_toy_scans, same_arrays
from sklearn.linear_model import Ridge

import cl_ad
from brainpace import Design, InputError
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.cross_validation import Experiment, TrainingCallback
from brainpace.io.tables import Table
from cl_ad import Samples, Strategy, losses
from cl_ad.data.covariates import CovariateEncoding
from cl_ad.nn.architectures import NETWORKS
from cl_ad.regression import build_residual_curriculum
from cl_ad.study import CnnStudy
from cl_ad.training.laterality import is_lateralized
from cl_ad.training.steps import Batches, CompiledModel, InputNormalization, TrainingRule

# The tests that train a network share its compiled code.
MULTIMODAL = replace(TINY, standardize=True, covariates=("age", "scanner"))
ONE_FOLD = Design(folds=3, fold=0)


def make_multimodal_scans(count=90):
    """The second channel tells AD from the others, and only age tells MCI from NC."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 3
    volumes = rng.normal(0.5, 0.05, (count, 2, *SHAPE)).astype(np.float32)
    volumes[labels == 0, 1] += 0.3 * ROI
    age = 70 + np.array([0, 8, -8])[labels] + rng.normal(0, 2, count)
    table = pd.DataFrame({"age": age, "scanner": rng.choice(["GE", "Philips"], count)})
    return volumes, np.array(CLASSES)[labels], table


def make_regression_scans(count=90):
    """The second channel and age each explain half of the score's variance."""
    volumes, _, table = make_multimodal_scans(count)
    rng = np.random.default_rng(1)
    atrophy = rng.normal(0, 1, count)
    volumes[:, 1] = volumes[:, 0, ::-1] - 0.1 * atrophy[:, None, None, None] * ROI
    scores = 100 - 7 * atrophy - table["age"].to_numpy()
    return volumes, scores, table.assign(rescaled=12 * scores.round())


def build_experiment(scans, method, config, task="classification"):
    volumes, labels, table = scans
    cohort = build_cohort(len(labels), labels, None, table=table, task=task)
    return Experiment(CnnStudy(volumes, cohort, {method: method}, config, ROI), cohort, ONE_FOLD)


def test_linear_classifier_combines_second_channel_with_covariates():
    results = build_experiment(make_multimodal_scans(), "linear", MULTIMODAL).run_in_memory()
    assert results.metrics["accuracy"].item() > 0.9


@pytest.mark.parametrize(
    ("task", "method"),
    [("classification", "linear"), ("regression", "linear"), ("regression", "teacher")],
)
def test_fit_is_independent_of_test_fold(task, method):
    is_regression, config = task == "regression", replace(MULTIMODAL, epochs=4)
    volumes, labels, table = make_regression_scans() if is_regression else make_multimodal_scans()
    original = build_experiment((volumes, labels, table), method, config, task)
    split = original.splits[0, 0]
    volumes, labels, table = volumes.copy(), labels.copy(), table.copy()
    volumes[split.test], labels[split.test] = 9, 500 if is_regression else "AD"
    table.loc[split.test, ["age", "scanner"]] = 500, "Siemens"
    changed = build_experiment((volumes, labels, table), method, config, task)
    changed.splits[0, 0] = split._replace(labels=changed.cohort.labels)
    models = (e.run(original.jobs[0], TrainingCallback())[0] for e in (original, changed))
    assert same_arrays(*models)


@pytest.mark.parametrize("name", NETWORKS)
def test_network_accepts_channels_and_covariates(name):
    model = CompiledModel(NETWORKS[name], (3, 9, 10, 11), 2, TINY, covariate_count=4)
    outputs = jax.eval_shape(
        lambda state: model.apply_module(
            model.build_module(state),
            jnp.ones((5, *model.shape)),
            jnp.ones(5, bool),
            jnp.ones((5, 4)),
        ),
        model.state_shapes,
    )
    assert outputs.shape == (5, 2)


def test_augment_gets_one_key_for_all_channels_of_a_scan():
    inputs = []

    class RecordingNetwork(cl_ad.ConvNet):
        def __call__(self, volumes, mask):
            inputs.append(volumes)
            return self.head(jnp.ones((len(volumes), TINY.dense)))

    def add_offset(key, volume):
        assert volume.shape == SHAPE
        return volume + jax.random.uniform(key)

    model = CompiledModel(RecordingNetwork, (2, *SHAPE), 3, TINY)

    @jax.jit
    def compute_offsets(key):
        state = jax.tree.map(jnp.zeros_like, model.state_shapes)
        batch = Batches(jnp.zeros((2, 2, *SHAPE)), jnp.arange(2), None, 1, jnp.ones(2, bool))
        rule = TrainingRule(losses.cross_entropy, add_offset, None)
        model.compute_gradients(rule, state, batch, InputNormalization(), key, 0.0)
        return inputs[-1][:, :, 0, 0, 0]

    offsets = np.asarray(compute_offsets(jax.random.key(0)))
    assert offsets[0, 0] == offsets[0, 1] != offsets[1, 0] == offsets[1, 1]


def test_is_lateralized_detects_a_side_in_any_channel():
    volumes, labels = make_multimodal_scans()[0], np.arange(90) % 3
    samples = Samples(labels, CLASSES, Table(pd.DataFrame()), TINY)
    assert not is_lateralized(volumes, samples)
    volumes[labels == 1, 1, 2:6, 2:6, :2] += 1
    volumes[labels == 2, 1, 2:6, 2:6, -2:] += 1
    assert is_lateralized(volumes, samples)


def test_duplicate_in_second_channel_is_refused():
    volumes, labels, _ = make_multimodal_scans(6)
    volumes[4, 1] = 3 * volumes[1, 1]
    with pytest.raises(InputError, match="scan 1 and scan 4 are the same scan"):
        cl_ad.build_dataset(volumes, labels)


def test_covariate_encoding_uses_training_statistics_and_reports_new_values():
    training = {"age": ["60", "80", "", "70"], "APOE4": ["0", "1.0", "1", "1"], "sex": list("FFmM")}
    encoding = CovariateEncoding.fit(
        Table(pd.DataFrame(training)), ["AGE", "APOE4:category", "sex"]
    )
    new = Table(pd.DataFrame({"age": [900, None], "APOE4": [1.0, 2.0], "sex": ["f", "M"]}))
    restored = CovariateEncoding.from_arrays(encoding.to_arrays())
    expected = [[830 / np.std([60, 80, 70]), -0.25, 0.25, 0.5, -0.5], [0, 0, 0, -0.5, 0.5]]
    np.testing.assert_allclose(restored.encode(new), expected, rtol=1e-6)
    notes = " ".join(restored.describe_unusual_values(new))
    assert "age is over 6 SDs" in notes and "not a training category (2)" in notes
    with pytest.raises(InputError, match="needs the covariates age, APOE4, sex"):
        restored.encode(None)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2", "3", "4", "5", ">1700"] * 15, "'>1700'"),
        ([f"{60 + index % 20} y" for index in range(90)], "Write plain numbers"),
        ([""] * 90, "is empty"),
        ([f"id{index}" for index in range(90)], "60 categories"),
        (["dementia", "impaired", "normal"] * 30, "restates the label"),
    ],
)
def test_invalid_covariate_is_refused_before_training(values, message):
    volumes, labels, _ = make_multimodal_scans()
    config = replace(TINY, covariates=("column",))
    with pytest.raises(InputError, match=message):
        build_experiment((volumes, labels, {"column": values}), "linear", config).check()


@pytest.mark.parametrize("method", ["roi", "robust_spl", "teacher", "linear"])
def test_regression_combines_second_channel_with_covariates(method):
    experiment = build_experiment(make_regression_scans(), method, MULTIMODAL, "regression")
    assert experiment.run_in_memory().metrics["r2"].item() > 0.7  # Either input alone gives 0.5.


def test_linear_regression_matches_scikit_learn_ridge():
    volumes, scores, _ = scans = make_regression_scans()
    experiment = build_experiment(scans, "linear", TINY, "regression")
    result = experiment.run(experiment.jobs[0], TrainingCallback())[1]
    features = volumes.reshape(90, -1).astype(float)
    deviations = features[result.train].std(0)
    features = features / (deviations + 0.1 * deviations.mean()) / np.sqrt(1024)
    reference = Ridge(1 / result.choices["C"].item()).fit(
        features[result.train], scores[result.train]
    )
    expected = reference.predict(features[result.test])
    np.testing.assert_allclose(result.probabilities[:, 0], expected, atol=0.01)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("focal", {}, "needs classes"),
        ("random_pace@task", {}, "needs classes"),
        ("spcl2", {}, "name a column in `prior`"),
        (Strategy(loss=losses.focal), {}, "Its loss fails"),
        (Strategy(loss=lambda outputs, target: (outputs[0] + target) ** 2), {}, "first output"),
        ("simple", {"covariates": ("rescaled",)}, "restates the label"),
        ("simple", {"class_order": ("a", "b")}, "class_order"),
    ],
)
def test_regression_refuses_what_needs_classes(method, changes, message):
    volumes, scores, table = make_regression_scans()
    config, methods = replace(TINY, **changes), {"method": method}
    with pytest.raises(InputError, match=message):
        cl_ad.compare(volumes, scores, None, methods, config=config, table=table, task="regression")


@pytest.mark.parametrize("slope", [0.0, 0.3, 1.0])
def test_residual_curriculum_excludes_wrong_targets_but_not_extreme_ones(slope):
    rng = np.random.default_rng(0)
    true_targets = np.r_[rng.normal(0, 0.5, 92), np.full(8, -4.0)]  # A tail, as MMSE has.
    targets = true_targets + 3 * (np.arange(100) < 5)
    pairs = np.c_[slope * true_targets + rng.normal(0, 0.05, 100), targets].astype(np.float32)
    curriculum, (_, labels, table) = build_residual_curriculum(), make_toy_scans(100)
    state, _ = curriculum.init(Samples(labels, CLASSES, Table(table), TINY), jax.random.key(0))
    for _ in range(2):
        state, weights = jax.jit(curriculum.update)(state, pairs, np.float32(1))
    assert np.flatnonzero(weights == 0).tolist() == (list(range(5)) if slope else [])
