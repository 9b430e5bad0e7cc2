import itertools
import pickle
from contextlib import nullcontext
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    CLASSES,
    ROI,
    SHAPE,
    TINY,
    make_toy_scans,
    make_toy_split,
    same_arrays,
    train_toy_network,
)
from sklearn.linear_model import LogisticRegression

import cl_ad
from brainpace import Design, NumericalError
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.cross_validation import Experiment, TrainingCallback
from cl_ad import ConvNet, Strategy, TrainConfig
from cl_ad.data.volumes import VolumeSubset
from cl_ad.strategies import build_strategies, get_builtin_strategy
from cl_ad.study import CnnStudy, predict_log_probabilities
from cl_ad.training.batch_loader import BatchLoader, SharedVolumes
from cl_ad.training.checks import is_constant, raise_if_collapsed
from cl_ad.training.linear_baseline import fit_linear_model
from cl_ad.training.optimizer import compute_learning_rates, get_optimizer
from cl_ad.training.rounds import LoadedSplit, copy_to_host
from cl_ad.training.steps import CompiledModel, InputNormalization, get_compiled_model

STRATEGIES = build_strategies(TINY)


def predict_probabilities(model, volumes, config=TINY):
    return np.exp(predict_log_probabilities(Strategy(), model, volumes, 3, config))


@pytest.fixture
def applied_rates(monkeypatch):
    """The learning rate of every gradient step that the compiled function receives."""
    rates, run_steps = [], CompiledModel.run_steps

    def record_rates(self, rule, states, batches, normalization, key, hyperparameters, first_step):
        rates.extend(hyperparameters.learning_rates[np.asarray(batches.valid_mask).any(1)])
        return run_steps(
            self, rule, states, batches, normalization, key, hyperparameters, first_step
        )

    monkeypatch.setattr(CompiledModel, "run_steps", record_rates)
    return rates


@pytest.mark.parametrize("name", ["simple", "spcl2", "mmse", "robust_spl"])
def test_default_budget_gives_equal_steps_and_learning_rates(name, applied_rates):
    fit = train_toy_network(STRATEGIES[name])
    assert fit.gradient_steps == len(applied_rates) == 7 * 12
    assert fit.choices["kept_step"] == 11
    schedule = optax.warmup_cosine_decay_schedule(0, TINY.learning_rate, 8.4, 84)
    np.testing.assert_allclose(applied_rates, schedule(np.arange(84) + 0.5), rtol=1e-3, atol=1e-8)


def test_epoch_budget_takes_fewer_steps_when_paced(applied_rates):
    fit = train_toy_network(STRATEGIES["spcl2"], replace(TINY, budget="epochs"))
    expected_count = np.ceil(fit.history["n_selected"] / 16).sum()
    assert fit.gradient_steps == len(applied_rates) == expected_count < 7 * 12


def test_cosine_schedule_restarts_in_each_round():
    config = TrainConfig(learning_rate=1, schedule="cosine")
    rates = [compute_learning_rates(config, [2, 2], r, e, 1)[0] for r in (0, 1) for e in (0, 1)]
    assert rates == pytest.approx([1, 0.5, 1, 0.5])


def test_network_is_traced_once_across_strategies_and_sample_counts():
    traced_shapes = []

    class TracedNetwork(ConvNet):
        def __call__(self, volumes, mask):
            traced_shapes.append(volumes.shape)
            return super().__call__(volumes, mask)

    for name, count in (("spcl2", 100), ("task", 50)):
        strategy = replace(STRATEGIES[name], network=TracedNetwork)
        train_toy_network(strategy, split=make_toy_split(count))
    assert len(traced_shapes) == 3  # For the output count, for training and for inference.


def test_hyperparameters_change_results_without_tracing(monkeypatch):
    expected = train_toy_network(Strategy()).history["train_loss"]
    monkeypatch.delattr(CompiledModel, "compute_gradients")
    for changes in ({"weight_decay": 5.0}, {"learning_rate": 0.003}, {"epochs": 13}):
        actual = train_toy_network(Strategy(), replace(TINY, **changes)).history["train_loss"]
        assert not np.allclose(actual[:12], expected)


def test_default_optimizer_matches_optax_adamw_and_scales_wide_dense_layers():
    rng = np.random.default_rng(0)
    shapes = {"bias": (4,), "narrow": (256, 4), "wide": (2560, 4), "filters": (3, 3, 3, 200, 4)}
    params, gradients = ({k: rng.normal(size=s) for k, s in shapes.items()} for _ in range(2))
    optimizer = get_optimizer(Strategy(), TINY, 1)
    actual, _ = optimizer.update(
        gradients, optimizer.init(params), params, learning_rate=0.1, weight_decay=0.3
    )
    reference = optax.adamw(0.1, weight_decay=0.3, mask={k: k != "bias" for k in shapes})
    expected, _ = reference.update(gradients, reference.init(params), params)
    for name in shapes:
        scale = 0.1 if name == "wide" else 1
        np.testing.assert_allclose(actual[name], scale * expected[name], atol=1e-6)


def test_wide_dense_layer_starts_with_scaled_weights():
    config = replace(TINY, dense=512, epochs=1, learning_rate=1e-12)
    scaled, unscaled = (
        train_toy_network(Strategy(), replace(config, scale_dense_updates=scales)).model
        for scales in (True, False)
    )
    key = next(key for key in scaled if "head-kernel" in key)
    np.testing.assert_allclose(scaled[key], unscaled[key] / 2, atol=1e-7)


def test_centered_filters_keep_a_response_to_brightness():
    for seed in range(5):
        block = ConvNet(SHAPE, 3, TINY, nnx.Rngs(seed)).blocks[0]
        assert (block.kernel[..., block.centered_count :] > 0).all()


def test_resident_batches_match_streamed_batches(monkeypatch):
    def compute_losses(is_resident):
        monkeypatch.setattr("cl_ad.training.batch_loader._fits_on_device", lambda _: is_resident)
        return train_toy_network(STRATEGIES["spl"]).losses[:3]

    # An epoch is one full call and one padded call.
    monkeypatch.setattr("cl_ad.training.batch_loader._RESIDENT_CHUNK_SIZE", 64)
    np.testing.assert_allclose(compute_losses(True), compute_losses(False), atol=1e-3)


def test_loaders_share_one_resident_cohort(monkeypatch):
    monkeypatch.setattr("cl_ad.training.batch_loader._fits_on_device", lambda _: True)
    volumes = make_toy_scans(12)[0]
    outer = VolumeSubset(SharedVolumes(volumes), np.array([9, 2, 7, 4]))
    first, second = BatchLoader(outer, 2), BatchLoader(VolumeSubset(outer, np.array([3, 0])), 2)
    assert first.resident_volumes is second.resident_volumes
    np.testing.assert_array_equal(second.gather_volumes(np.array([[1, 0]]))[0], volumes[[9, 4]])
    assert not pickle.loads(pickle.dumps(outer)).volumes.device_copies


class InterruptingCallback(TrainingCallback):
    """Interrupts the fit after every `interval` epochs."""

    def __init__(self, interval=1):
        self.state, self.is_due = None, itertools.cycle([False] * (interval - 1) + [True])

    def load(self):
        return self.state

    def is_save_due(self):
        return next(self.is_due)

    def save(self, state):
        self.state = state
        raise KeyboardInterrupt


EARLY_STOPPING = {"patience": 1, "budget": "epochs", "schedule": "cosine", "standardize": True}


@pytest.mark.parametrize(
    ("name", "changes", "network_count"),
    [
        ("mmse", EARLY_STOPPING | {"dropout": 0.3, "augment": ("flip", "noise")}, 1),
        ("spl", EARLY_STOPPING | {"dropout": 0.3, "augment": ("flip", "noise")}, 1),
        ("robust_spl", {"ensemble": 2, "epochs": 4}, 2),
        ("random_pace@spcl1", {"epochs": 4}, 2),
        ("teacher", {"epochs": 4}, 2.5),
    ],
)
@pytest.mark.parametrize("interval", [1, 3])
def test_resume_matches_uninterrupted_fit(name, changes, network_count, interval):
    config = replace(TINY, **changes)
    strategy, callback = get_builtin_strategy(name, config), InterruptingCallback(interval)
    save_count = 0
    while True:
        try:
            actual = train_toy_network(strategy, config, callback=callback)
            break
        except KeyboardInterrupt:
            save_count += 1
    expected = train_toy_network(strategy, config)
    assert save_count == network_count * len(expected.weights) // interval
    assert same_arrays(actual.model, expected.model)
    assert actual.gradient_steps == expected.gradient_steps
    np.testing.assert_array_equal(actual.weights, expected.weights)
    np.testing.assert_array_equal(actual.margins, expected.margins)


def test_early_stopping_keeps_best_epoch():
    config = replace(TINY, epochs=60, patience=3, learning_rate=0.02, schedule="constant")
    stopped = train_toy_network(Strategy(), config)
    best_epoch = int(stopped.history["validation_loss"].argmin())
    assert len(stopped.weights) == best_epoch + 4 < 60
    shortened = train_toy_network(Strategy(), replace(config, epochs=best_epoch + 1, keep="last"))
    assert same_arrays(stopped.model, shortened.model)


def test_ensemble_averages_independent_members():
    volumes, single = make_toy_scans(8, 5)[0], train_toy_network(Strategy())
    ensemble = train_toy_network(Strategy(), replace(TINY, ensemble=2))
    second = single.model | {
        key.replace("weights1", "weights"): array
        for key, array in ensemble.model.items()
        if key.startswith("weights1")
    }
    members = [predict_probabilities(model, volumes) for model in (single.model, second)]
    assert not np.allclose(*members, atol=1e-3)
    np.testing.assert_allclose(predict_probabilities(ensemble.model, volumes), np.mean(members, 0))
    assert ensemble.gradient_steps == 2 * single.gradient_steps


def test_flip_makes_predictions_mirror_invariant():
    volumes, fit = make_toy_scans(8, 5)[0], train_toy_network(Strategy())
    mirrored = predict_probabilities(fit.model, volumes[..., ::-1])
    np.testing.assert_allclose(predict_probabilities(fit.model, volumes), mirrored)


@pytest.mark.parametrize("flip", [True, False])
def test_classes_that_differ_by_side_are_learned(flip):
    split = make_toy_split(config=replace(TINY, flip=flip))
    volumes, labels = (
        np.random.default_rng(0).normal(0.5, 0.05, (100, 8, 8, 8)),
        split.samples.labels,
    )
    volumes[labels == 0, 2:6, 2:6, 1:3] += 0.3
    volumes[labels == 2, 2:6, 2:6, 5:7] += 0.3
    fit = train_toy_network(Strategy(), split=split._replace(volumes=volumes.astype(np.float32)))
    assert not fit.choices.get("flip")
    assert (predict_probabilities(fit.model, volumes.astype(np.float32)).argmax(1) == labels).all()


def build_experiment(volumes, labels, table, strategy, config=TINY):
    cohort = build_cohort(len(labels), np.array(CLASSES)[labels], None, table=table)
    return Experiment(CnnStudy(volumes, cohort, {"method": strategy}, config, ROI), cohort)


@pytest.mark.parametrize("name", ["spcl1", "teacher", "linear"])
def test_fit_is_independent_of_test_fold(name):
    volumes, labels, table = make_toy_scans(60)
    config = replace(TINY, epochs=4, standardize=True, privileged=("MMSE",))
    original = build_experiment(volumes, labels, table, name, config)
    split = original.splits[0, 0]
    volumes, labels, table = volumes.copy(), labels.copy(), table.copy()
    volumes[split.test], labels[split.test], table.loc[split.test, "MMSE"] = 9, 0, 1
    changed = build_experiment(volumes, labels, table, name, config)
    changed.splits[0, 0] = split._replace(labels=labels)
    models = (e.run(original.jobs[0], TrainingCallback())[0] for e in (original, changed))
    assert same_arrays(*models)


def test_privileged_output_learns_its_column(tmp_path):
    volumes, labels, table = make_toy_scans(120)
    config = replace(TINY, standardize=True, privileged=("MMSE",))
    dataset = cl_ad.build_dataset(volumes, np.array(CLASSES)[labels], table=table)
    cl_ad.run_study(
        dataset, ["simple"], config=config, design=Design(fold=0), output_directory=tmp_path
    )
    model = cl_ad.load_model(tmp_path)
    inputs = (volumes - model.arrays["view-center"]) * model.arrays["view-gain"]
    outputs = nnx.jit(ConvNet.__call__)(model.module, inputs, np.ones(120, bool))
    assert model.predict_proba(volumes).shape == (120, 3)
    assert table["MMSE"].corr(table["row"] * 0 + np.asarray(outputs[:, 3])) > 0.85


def test_nan_loss_raises_with_job_and_remedy():
    strategy = Strategy(loss=lambda logits, label: jnp.log(-jnp.abs(logits[label])))
    with pytest.raises(NumericalError, match=r"method, repeat 0, fold 0: .*`learning_rate`"):
        build_experiment(*make_toy_scans(60), strategy).run_in_memory()


def test_dead_network_raises_numerical_error():
    config = replace(TINY, learning_rate=3.0, schedule="constant")
    with pytest.raises(NumericalError, match="collapsed"):
        build_experiment(*make_toy_scans(60), "simple", config).run_in_memory()


def test_collapsed_network_restarts_from_new_seed(monkeypatch):
    first_attempt, errors = train_toy_network(Strategy()), [NumericalError("collapsed")]

    def raise_once(*arguments):
        if errors:
            raise errors.pop()

    monkeypatch.setattr("cl_ad.training.fit.raise_if_collapsed", raise_once)
    fit = train_toy_network(Strategy())
    assert (fit.choices["restarts"], fit.gradient_steps) == (1, first_attempt.gradient_steps)
    assert not same_arrays(fit.model, first_attempt.model)


@pytest.mark.parametrize(("epochs", "shuffle_labels"), [(1, False), (40, True)])
def test_uninformed_network_is_not_a_collapse(epochs, shuffle_labels):
    volumes, labels, _ = make_toy_scans(60)
    design, config = (
        Design(shuffle_labels=shuffle_labels),
        replace(TINY, epochs=epochs, learning_rate=2e-3),
    )
    results = cl_ad.compare(volumes, labels, None, ["simple"], config=config, design=design)
    assert results.metrics["auc"].count() == 5


def test_constant_output_for_one_class_is_not_a_collapse():
    labels, outputs = np.arange(40) >= 36, np.zeros((40, 2))
    outputs[labels] = np.arange(1, 9).reshape(4, 2)
    assert not is_constant(outputs, labels.astype(int))
    assert is_constant(outputs, np.arange(40) % 2)


@pytest.mark.parametrize("active_count", [1, 32])
def test_nearly_constant_output_is_a_collapse_only_with_dead_units(active_count):
    split, model = make_toy_split(), get_compiled_model(None, SHAPE, 3, replace(TINY, dense=32))
    state = copy_to_host(model.init_state(jax.random.key(0)))
    state.params["hidden"]["bias"].get_value()[:] = np.where(np.arange(32) < active_count, 9, -9)
    state.params["head"]["kernel"].get_value()[:] *= 0.03
    loaded = LoadedSplit(BatchLoader(split.volumes, 16), split.samples)
    with pytest.raises(NumericalError) if active_count == 1 else nullcontext():
        raise_if_collapsed(model, Strategy(), state, InputNormalization(), loaded)


def test_bfloat16_with_average_readout_learns_with_accelerator_kernels(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    config = replace(TINY, precision="bfloat16", readout="average", augment=())
    train_losses = train_toy_network(Strategy(), config).history["train_loss"]
    assert train_losses[-1] < 0.7 * train_losses[0]


def test_linear_model_matches_scikit_learn_on_all_training_scans():
    split = make_toy_split()
    fit = fit_linear_model(split, None, 0)
    features = split.volumes.reshape(100, -1)
    deviations = features.std(0)
    features = (features - features.mean(0)) / (deviations + 0.1 * deviations.mean()) / np.sqrt(512)
    reference = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=1000)
    reference.fit(features, split.samples.labels, sample_weight=np.full(100, fit.choices["C"]))
    actual = np.exp(predict_log_probabilities(None, fit.model, split.volumes, 3, TINY))
    np.testing.assert_allclose(actual, reference.predict_proba(features), atol=0.02)
