from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    CLASSES,
    ROI,
    TINY,
    make_toy_scans,
    make_toy_split,
    same_arrays,
    train_toy_network,
)

import cl_ad
from brainpace import Design, InputError
from cl_ad import Curriculum, Round, Strategy, losses
from cl_ad.config import METHODS
from cl_ad.samples import column_prior, task_prior
from cl_ad.strategies import build_strategies, get_builtin_strategy
from cl_ad.training.rounds import compute_class_weights

STRATEGIES = build_strategies(TINY)
LABELS = make_toy_split().samples.labels
# Two AD scans with an MMSE of 24, a control with 23, and a control with none.
IS_HARD = np.isin(np.arange(100), [0, 3, 2, 5])
IS_MCI = LABELS == 1
ALL = np.ones(100, bool)


@cache
def fit_strategy(name):
    return train_toy_network(get_builtin_strategy(name, TINY))


def get_selection_masks(name):
    return fit_strategy(name).weights > 0


def compare_on_toy_scans(strategies, classes=CLASSES, **options):
    volumes, labels, table = make_toy_scans(120)
    names = np.array(classes)[labels if len(classes) == 3 else np.arange(120) % len(classes)]
    options = {"config": TINY, "design": Design(fold=0), "table": table, "roi": ROI} | options
    return cl_ad.compare(volumes, names, None, strategies, **options)


def make_mislabeled_split(fraction, config):
    """Return the toy split with two visits for each participant, and the mask of wrong labels."""
    split, participants = make_toy_split(120, config=config), np.arange(120) % 60
    is_wrong = participants < 60 * fraction
    labels = (split.samples.labels + is_wrong * (1 + participants // 3 % 2)) % 3
    samples = replace(split.samples, labels=labels, participants=participants)
    return split._replace(samples=samples), is_wrong


@pytest.mark.parametrize("name", METHODS)
def test_method_returns_consistent_results(name):
    results = compare_on_toy_scans([name])
    [result] = results.job_results.values()
    assert results.metrics["auc"].item() > 0.8
    assert (len(result.train), len(result.validation)) == (96, 0)
    assert result.gradient_steps == (0 if name == "linear" else 6 * TINY.epochs)
    np.testing.assert_allclose(result.probabilities.sum(1), 1)
    assert len(results.history) == (1 if name == "linear" else TINY.epochs)
    assert list(results.history["n_selected"]) == list((result.weights > 0).sum(1))
    assert result.weights[-1].all() or name == "robust_spl"
    assert np.isfinite(results.losses(name).to_numpy()[result.weights.T > 0]).all()


@pytest.mark.parametrize("name", ["spcl1", "spcl2", "random_pace", "anti_spl"])
def test_pace_grows_from_two_percent_to_all_at_three_quarters(name):
    expected = np.ceil(100 * 0.02 ** (1 - np.minimum(np.arange(12) / 9, 1)) - 1e-6)
    assert list(get_selection_masks(name).sum(1)) == list(expected)


@pytest.mark.parametrize(("name", "is_late"), [("spcl1", IS_MCI | IS_HARD), ("spcl2", IS_MCI)])
def test_spcl_starts_with_one_of_each_easy_class(name, is_late):
    assert sorted(LABELS[get_selection_masks(name)[0] & ~is_late]) == [0, 2]


def test_spcl_selects_lowest_product_of_prior_and_losses():
    epoch_losses = fit_strategy("spcl2").losses.astype(float)
    normalized = np.maximum(epoch_losses / np.nanmax(epoch_losses, 1, keepdims=True), 1e-6)
    gamma = np.where(IS_MCI, 0.99, 0.33) * np.cumprod(normalized, 0)
    for selected, scores in zip(get_selection_masks("spcl2")[1:9], gamma, strict=False):
        for in_class in np.arange(3)[:, None] == LABELS:
            highest = scores[selected & in_class].max(initial=0)
            assert highest <= scores[~selected & in_class].min(initial=1)
        assert scores[selected & IS_MCI].max(initial=0) <= scores[~selected].min()


def test_spcl_follows_reversed_prior():
    curriculum = cl_ad.self_paced_curriculum(lambda samples: 1.32 - task_prior(samples))
    assert list(LABELS[train_toy_network(Strategy(curriculum=curriculum)).weights[0] > 0]) == [1, 1]


def test_column_prior_increases_with_rank():
    prior = column_prior(make_toy_split().samples, "MMSE")
    assert (prior[6], prior[5]) == pytest.approx((0.33, 0.99))
    assert prior[6] < prior[2] < prior[0] < prior[1] < prior[8] < prior[5]


def test_spl_selects_losses_under_median_after_first_epoch():
    selected, first_losses = get_selection_masks("spl"), fit_strategy("spl").losses[0]
    assert selected[0].all()
    assert selected[9:].all()
    assert selected[1].sum() == (first_losses < np.median(first_losses)).sum()
    for in_class in np.arange(3)[:, None] == LABELS:
        highest = first_losses[selected[1] & in_class].max()
        assert highest <= first_losses[~selected[1] & in_class].min(initial=np.inf)


def test_controls_select_highest_loss_or_one_random_order():
    selected, scores = get_selection_masks("anti_spl")[7], fit_strategy("anti_spl").losses[6]
    for in_class in np.arange(3)[:, None] == LABELS:
        assert scores[selected & in_class].min() >= scores[~selected & in_class].max(initial=0)
    assert (np.diff(get_selection_masks("random_pace")[3:].astype(int), axis=0) >= 0).all()


@pytest.mark.parametrize("name", ["spl", "mmse", "teacher"])
def test_random_pace_matches_counts_of_any_strategy(name):
    expected, actual = get_selection_masks(name), get_selection_masks(f"random_pace@{name}")
    assert list(actual.sum(1)) == list(expected.sum(1))
    assert (actual != expected).any()
    assert fit_strategy(f"random_pace@{name}").gradient_steps == fit_strategy(name).gradient_steps


@pytest.mark.parametrize("fraction", [0, 0.1, 0.3])
def test_robust_spl_excludes_mislabeled_participants(fraction):
    config = replace(TINY, epochs=30)
    split, is_wrong = make_mislabeled_split(fraction, config)
    is_excluded = train_toy_network(STRATEGIES["robust_spl"], config, split).weights[-1] == 0
    assert (is_excluded == is_wrong).mean() >= 0.95
    assert np.array_equal(is_excluded[:60], is_excluded[60:])


def test_teacher_includes_mislabeled_samples_last():
    config = replace(TINY, epochs=24, center_filters=False)  # The toy classes differ in brightness.
    split, is_wrong = make_mislabeled_split(0.2, config)
    fit = train_toy_network(STRATEGIES["teacher"], config, split)
    assert fit.weights[0].sum() == 60
    assert fit.weights[:6, is_wrong].mean() < 0.1 < 0.6 < fit.weights[:6, ~is_wrong].mean()
    assert fit.choices["teacher_steps"] == pytest.approx(fit.gradient_steps, rel=0.2)


def test_inner_folds_keep_groups_together():
    samples = replace(make_toy_split().samples, groups=np.arange(100) // 4)
    masks = np.array(samples.split_into_folds(3, 0))
    assert (masks.sum(0) == 1).all()
    assert np.array_equal(masks, np.repeat(masks[:, ::4], 4, axis=1))


@pytest.mark.parametrize(
    ("name", "masks"), [("mmse", [~IS_HARD & ~IS_MCI, ~IS_HARD, ALL]), ("task", [~IS_MCI, ALL])]
)
def test_rounds_train_on_exactly_their_samples(name, masks):
    assert np.array_equal(get_selection_masks(name), np.repeat(masks, 12 // len(masks), axis=0))


def test_roi_round_ignores_voxels_outside_mask():
    strategy, split = (
        replace(STRATEGIES["roi"], augment=lambda key, volume: volume),
        make_toy_split(),
    )
    permuted = split._replace(volumes=np.where(ROI > 0, split.volumes, split.volumes[::-1]))
    expected, actual = (train_toy_network(strategy, split=s).losses for s in (split, permuted))
    assert np.array_equal(actual[:6], expected[:6])
    assert not np.array_equal(actual[6], expected[6])


def test_new_head_resets_last_layer():
    continued, reset = (
        train_toy_network(Strategy((Round(), Round(new_head=new_head)))).history["train_loss"]
        for new_head in (False, True)
    )
    assert np.array_equal(continued[:6], reset[:6])
    assert reset[6] == pytest.approx(np.log(3), abs=0.1)
    assert continued[6] < 0.9


def test_results_are_independent_of_method_name():
    results = compare_on_toy_scans({"a": "spcl2", "b": STRATEGIES["spcl2"]})
    assert np.array_equal(*(result.probabilities for result in results.job_results.values()))
    assert same_arrays(train_toy_network(STRATEGIES["spl"]).model, fit_strategy("spl").model)


def test_paper_recipe_varies_class_weights_and_length():
    samples = make_toy_split().samples.take(np.r_[0:30, 31:100:3])
    paper_samples = replace(samples, config=cl_ad.TrainConfig.paper())
    balanced = len(samples) / 3 / np.array([10, 33, 10])
    for name in METHODS[:8]:
        np.testing.assert_allclose(compute_class_weights(STRATEGIES[name], samples), balanced)
        expected = balanced if name in ("simple", "mmse", "task", "roi") else 1
        np.testing.assert_allclose(compute_class_weights(STRATEGIES[name], paper_samples), expected)
    fit = train_toy_network(STRATEGIES["task"], replace(TINY, epochs=2, epochs_per_round=True))
    assert list(fit.history["round"]) == [0, 0, 1, 1]


def test_strategy_uses_custom_parts():
    step_counts = []

    def build_optimizer(config, step_count):
        step_counts.append(step_count)
        sgd = optax.sgd(optax.cosine_decay_schedule(0.05, step_count), momentum=0.9)
        return optax.chain(optax.add_noise(1e-6, 0.5, jax.random.key(0)), sgd)

    def select_even_rows(state, difficulties, progress):
        return state, difficulties["row"] % 2 == 0

    strategy = Strategy(
        loss=lambda outputs, target: losses.coral(outputs, target["label"]),
        build_targets=lambda samples: {"label": samples.labels, "row": samples.column("row")},
        compute_probabilities=losses.compute_coral_probabilities,
        compute_difficulty=lambda outputs, target: target,
        curriculum=Curriculum(
            lambda samples, key: (key, jnp.ones(len(samples))),
            select_even_rows,
            ends_with_all=False,
        ),
        build_optimizer=build_optimizer,
        augment=lambda key, volume: volume + 0.01 * jax.random.normal(key, volume.shape),
    )
    [result] = compare_on_toy_scans({"custom": strategy}).job_results.values()
    assert step_counts == [result.gradient_steps]
    assert np.array_equal(result.weights[-1], result.train % 2 == 0)
    assert (result.probabilities.argmax(1) == result.labels[result.test]).mean() > 0.9


@pytest.mark.parametrize("classes", [("AD", "NC"), ("AD", "MCI", "NC", "SMC")])
def test_score_strategies_accept_two_or_four_classes(classes):
    table = {"MMSE": np.where(np.arange(120) % len(classes), 29, 18)}
    config = replace(TINY, epochs=3)
    results = compare_on_toy_scans(["mmse", "spcl1"], classes, table=table, config=config)
    assert list(results.predictions.columns[7:]) == [f"p_{name}" for name in classes]


@pytest.mark.parametrize(
    ("strategy", "options", "reason"),
    [
        ("task", {"classes": ("AD", "NC")}, "between two others"),
        ("spcl2", {"classes": ("a", "b", "c")}, "`intermediate`"),
        ("ordinal", {"classes": ("a", "b", "c", "d")}, "`class_order`"),
        ("mmse", {"table": None}, "no column 'MMSE'"),
        ("mmse", {"config": replace(TINY, epochs=2)}, "at least 3"),
        ("robust_spl", {"config": replace(TINY, epochs=2)}, "at least 3 epochs"),
        ("random_pace@spl", {"config": replace(TINY, epochs=2)}, "at least 3 epochs"),
        (Strategy(curriculum=cl_ad.self_paced()._replace(span=0.05)), {}, "at least 21 epochs"),
        ("roi", {"roi": None}, "mask"),
        ("spl", {"config": replace(TINY, widths=(4, 4))}, "too small"),
        ("simple", {"config": replace(TINY, privileged="CDR")}, "no column 'CDR'"),
        (Strategy(loss=losses.coral), {}, "compute_probabilities"),
        (Strategy(compute_probabilities=lambda outputs: outputs[1:]), {}, r"expected \(3,\)"),
        (Strategy(build_targets=lambda samples: samples.labels[1:]), {}, "96 rows"),
        (Strategy(augment=lambda key, volume: volume[1:]), {}, "augment returned"),
    ],
)
def test_inapplicable_strategy_raises_before_training(strategy, options, reason, monkeypatch):
    monkeypatch.delattr("cl_ad.training.fit.train_network")
    with pytest.raises(InputError, match=f"method name cannot apply.*{reason}"):
        compare_on_toy_scans({"name": strategy}, **options)
