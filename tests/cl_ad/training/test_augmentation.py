from typing import get_args

import jax
import numpy as np
import pytest
from helpers import make_toy_split

from cl_ad import TrainConfig
from cl_ad.training.augmentation import TRANSFORMATIONS, Augmentation
from cl_ad.training.laterality import is_lateralized

IMPULSE = np.zeros((9, 9, 9), np.float32)
IMPULSE[4, 4, 2] = 1


def draw_augmented(name, volume=IMPULSE):
    keys = jax.random.split(jax.random.key(0), 200)
    return np.asarray(jax.jit(jax.vmap(Augmentation(frozenset([name])), (0, None)))(keys, volume))


def test_transformations_match_config_choices():
    choices = get_args(get_args(TrainConfig.__annotations__["augment"])[0])
    assert choices == tuple(TRANSFORMATIONS)


def test_augmentation_applies_named_transformation():
    flip, shift, intensity, noise = map(draw_augmented, ("flip", "shift", "intensity", "noise"))
    assert np.argwhere(flip.any(0)).tolist() == [[4, 4, 2], [4, 4, 6]]
    assert shift.any(0).sum() == shift[:, 3:6, 3:6, 1:4].any(0).sum() == 27
    assert (intensity[:, 4, 4, 2].min(), intensity.max()) == pytest.approx((0.9, 1.1), abs=0.01)
    assert (noise - IMPULSE).std() == pytest.approx(0.02, rel=0.02)


def test_translate_interpolates_a_ramp_exactly():
    ramp = np.broadcast_to(np.arange(80, dtype=np.float32)[:, None], (3, 80, 3))
    offsets = (draw_augmented("translate", ramp) - ramp)[:, :, 3:-3]
    np.testing.assert_allclose(np.ptp(offsets, axis=(1, 2, 3)), 0, atol=1e-4)
    assert (offsets.min(), offsets.max()) == pytest.approx((-2, 2), abs=0.1)


def test_contrast_is_odd_and_scale_equivariant():
    volume = np.linspace(0, 1, 27, dtype=np.float32).reshape(3, 3, 3)
    adjusted = draw_augmented("contrast", volume)
    np.testing.assert_allclose(
        draw_augmented("contrast", -500 * volume), -500 * adjusted, rtol=1e-4
    )
    gains = adjusted[:, 2, 2, 2]
    exponents = np.log2(adjusted[:, 1, 1, 1] / gains) * -1
    assert (np.log(gains).std(), np.log(exponents).std()) == pytest.approx((0.1, 0.1), abs=0.02)


@pytest.mark.parametrize(
    ("sides", "expected"), [((0, 0), False), ((1, 1), False), ((1, -1), True), ((1, 0), True)]
)
def test_is_lateralized_detects_one_sided_class_differences(sides, expected):
    samples = make_toy_split().samples
    volumes = np.random.default_rng(0).normal(0, 0.1, (100, 8, 8, 8)).astype(np.float32)
    # Most variance between registered brains is symmetric.
    volumes += 0.5 * volumes[..., ::-1]
    volumes[:, 3:5, 3:5, [1, 6]] += 0.2 * samples.labels[:, None, None, None] * sides
    assert is_lateralized(volumes, samples) == expected
