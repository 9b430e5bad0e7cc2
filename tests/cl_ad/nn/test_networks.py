import inspect
from dataclasses import replace
from typing import get_args

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import SHAPE, TINY, make_toy_scans

from brainpace.runtime.jit import jit_top_level
from cl_ad import ConvNet, Strategy, TrainConfig, losses
from cl_ad.nn.architectures import NETWORKS
from cl_ad.nn.convnet import choose_widths, compute_feature_shape
from cl_ad.training.augmentation import Augmentation
from cl_ad.training.optimizer import get_optimizer
from cl_ad.training.steps import (
    Batches,
    CompiledModel,
    Hyperparameters,
    InputNormalization,
    TrainingRule,
)

KEY = jax.random.key(0)
RULE = TrainingRule(
    losses.cross_entropy, Augmentation(frozenset()), get_optimizer(Strategy(), TINY, 1)
)


class FlaxNetwork(nnx.Module):
    """The same function as ConvNet with one block, from Flax's own layers."""

    def __init__(self, shape, n_classes, config, rngs):
        self.conv = nnx.Conv(1, 4, (3, 3, 3), padding="VALID", rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.hidden, self.head = nnx.Linear(108, 8, rngs=rngs), nnx.Linear(8, n_classes, rngs=rngs)

    def __call__(self, volumes, mask):
        maps = nnx.max_pool(nnx.relu(self.conv(volumes[..., None])), (2, 2, 2), (2, 2, 2))
        maps = self.norm(maps, mask=mask[:, None, None, None, None])
        return self.head(nnx.relu(self.hidden(maps.reshape(len(maps), -1))))


def count_parameters(name, shape, class_count):
    shapes = CompiledModel(NETWORKS[name], shape, class_count, TrainConfig()).state_shapes
    return sum(leaf.size for leaf in jax.tree.leaves(shapes.params))


def test_networks_match_config_choices():
    assert get_args(TrainConfig.__annotations__["network"]) == tuple(NETWORKS)


def test_networks_have_published_sizes():
    module = nnx.eval_shape(lambda: ConvNet((40, 98, 98), 3, TrainConfig(), nnx.Rngs(0)))
    assert [block.kernel.shape[-1] for block in module.blocks] == [8, 16, 32]
    assert module.hidden.kernel.shape == (9600, 64)
    assert count_parameters("sfcn", (160, 192, 160), 40) == pytest.approx(2.95e6, rel=0.01)
    assert count_parameters("resnet", (64, 64, 64), 2) == pytest.approx(14.35e6, rel=0.01)
    dense_count = 128 * 6 * 7 * 6 * 1300
    assert count_parameters("conv5_fc3", (169, 208, 179), 2) == pytest.approx(dense_count, rel=0.01)


def test_default_widths_keep_a_third_block_only_with_256_voxels():
    for size in range(10, 80):
        shape = size, 70, 62
        voxel_count = np.prod(compute_feature_shape(shape, 3)) if size >= 22 else 0
        assert len(choose_widths(shape)) == (3 if voxel_count >= 256 else 2)


@pytest.mark.parametrize("center_filters", [False, True])
def test_convnet_matches_flax_layers(center_filters):
    config = replace(TINY, center_filters=center_filters)
    module, reference = (net(SHAPE, 3, config, nnx.Rngs(0)) for net in (ConvNet, FlaxNetwork))
    kernel = np.array(module.blocks[0].kernel[...])
    for index in range(3 * center_filters):
        kernel[..., index] -= kernel[..., index].mean()
    reference.conv.kernel[...] = jax.numpy.asarray(kernel)
    reference.hidden, reference.head = module.hidden, module.head
    volumes, mask = make_toy_scans(6)[0], np.arange(6) != 2
    with jax.default_matmul_precision("highest"):
        actual, expected = (
            nnx.jit(type(m).__call__)(m, volumes, mask)[mask] for m in (module, reference)
        )
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("network", [ConvNet, FlaxNetwork, NETWORKS["conv5_fc3"]])
def test_padding_changes_neither_gradients_nor_statistics(network):
    model, (volumes, labels, _) = CompiledModel(network, SHAPE, 3, TINY), make_toy_scans(8)
    state, mask = model.init_state(KEY), np.arange(8) % 3 != 1

    @jit_top_level()
    def compute_leaves(volumes, labels, mask):
        batch = Batches(volumes, labels, None, np.ones(8), mask)
        (_, (statistics, *_)), gradients = model.compute_gradients(
            RULE, state, batch, InputNormalization(), KEY, 0.0
        )
        return jax.tree.leaves((gradients, statistics))

    corrupted = np.where(mask[:, None, None, None], volumes, 100 * volumes), labels * mask, mask
    for actual, expected in zip(
        compute_leaves(*corrupted), compute_leaves(volumes, labels, mask), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "platform", "name", "expected_type"),
    [
        ("gpu", "cuda", "published", "16x19x48x48x64xbf16"),  # The first block, folded.
        ("tpu", "tpu", "published", "16x19x48x48x64xbf16"),
        ("gpu", "cuda", "sfcn", "16x40x98x98x32xbf16"),
        ("gpu", "cuda", "resnet", "16x2x4x4x512xbf16"),
    ],
)
def test_run_steps_lowers_for_accelerators(backend, platform, name, expected_type, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    jit, recorded_options = jax.jit, []

    def record_options(function, compiler_options=None, **options):
        """Drop the compiler options, which `export` rejects in a nested call."""
        recorded_options.append(compiler_options)
        return jit(function, **options)

    monkeypatch.setattr(jax, "jit", record_options)
    model = CompiledModel(
        NETWORKS[name], (40, 98, 98), 3, replace(TrainConfig(), precision="bfloat16")
    )
    rule = RULE._replace(augment=Augmentation(frozenset(["flip", "translate", "contrast"])))
    states = model.state_shapes, jax.eval_shape(rule.optimizer.init, model.state_shapes.params)
    volumes, ones = jax.ShapeDtypeStruct((8, 16, 40, 98, 98), np.float16), np.ones((8, 16))
    leaves, tree = jax.tree.flatten(
        (states, Batches(volumes, ones.astype(int), None, ones, ones > 0))
    )
    run_steps = jit_top_level(static_argnums=(0, 1))(inspect.unwrap(CompiledModel.run_steps))

    def run_epoch(*flat):
        hyperparameters = Hyperparameters(np.ones(8), 0.1, 0.0)
        arguments = InputNormalization(), KEY, hyperparameters, 0
        return jax.tree.leaves(run_steps(model, rule, *tree.unflatten(flat), *arguments))

    text = jax.export.export(jit(run_epoch), platforms=[platform])(*leaves).mlir_module()
    assert expected_type in text
    is_deterministic = {"xla_gpu_exclude_nondeterministic_ops": True} in recorded_options
    assert is_deterministic == (backend == "gpu")
