"""One training step and one inference batch, through the trainer's own functions."""

import math

import jax
import numpy as np
import torch
import torch_peer
from timing import format_row, time_interleaved

from cl_ad import Strategy, TrainConfig, losses
from cl_ad.training.augmentation import Augmentation
from cl_ad.training.batch_loader import BatchLoader
from cl_ad.training.epochs import Supervision, compute_outputs, train_epoch
from cl_ad.training.optimizer import get_optimizer
from cl_ad.training.steps import (
    Hyperparameters,
    InputNormalization,
    TrainingRule,
    get_compiled_model,
)

DEFAULT_SHAPE, PUBLISHED_SHAPE = (38, 46, 38), (40, 98, 98)
ROUND_COUNT = 11
VARIANTS = ("channels-last", "compiled", "eager")
OTHER_SIZES = [
    ((91, 109, 91), 16),
    ((169, 208, 179), 2),
    (PUBLISHED_SHAPE, 2),
    (PUBLISHED_SHAPE, 64),
]


def build_steps(shape, config, count):
    """Return functions that run `count` training steps and `count` inference batches."""
    model, indices = (
        get_compiled_model(None, shape, 3, config),
        np.arange(config.batch_size * count),
    )
    volumes = np.random.default_rng(0).random((len(indices), *shape), np.float32)
    loader = BatchLoader(volumes.astype(np.float16), config.batch_size)
    optimizer, normalization = get_optimizer(Strategy(), config, count), InputNormalization()
    augmentation = Augmentation(frozenset([*config.augment, *["flip"] * config.flip]))
    rule = TrainingRule(losses.cross_entropy, augmentation, optimizer)
    state = model.init_state(jax.random.key(0))
    states = loader.put_on_mesh((state, model.init_optimizer(optimizer, state)))
    supervision = Supervision(indices % 3, np.zeros((len(indices), 0)), np.ones(len(indices)))
    key, hyperparameters = np.zeros(2, np.uint32), Hyperparameters(np.full(count, 1e-3), 0.0, 0.0)

    def run_training_steps():
        nonlocal states
        arguments = indices, supervision, normalization, key, hyperparameters
        states = train_epoch(model, rule, states, loader, *arguments)[0]

    return run_training_steps, lambda: compute_outputs(
        model, states[0], loader, indices, normalization
    )


def time_steps(description, shape, config, variants, has_inference=True):
    """Yield the rows of one configuration, against the fastest of PyTorch's `variants`."""
    # An accelerator runs many steps in one call, so it is timed over an epoch of up to 64.
    count = min(64, max(4, 2**29 // (config.batch_size * math.prod(shape))))
    count = 1 if jax.default_backend() == "cpu" else count
    functions = build_steps(shape, config, count)
    peer_functions = {f"PyTorch, {v}": torch_peer.build_steps(shape, config, v) for v in variants}
    size = f"{config.batch_size} x {'x'.join(map(str, shape))}, {description}"
    for index, work in enumerate(("Training step", "Inference")[: 1 + has_inference]):
        peers = {
            name: lambda s=steps[index]: torch.stack([s() for _ in range(count)]).cpu()
            for name, steps in peer_functions.items()
        }
        times = time_interleaved({"brainpace": functions[index]} | peers, ROUND_COUNT)
        times = {name: value / count for name, value in times.items()}
        yield format_row(f"{work}, {size}", times.pop("brainpace"), times)


def generate_rows(quick):
    """Yield this group's rows. With `quick`, PyTorch compiles only for the first three cases."""
    main_variants, other_variants = (VARIANTS[:2], VARIANTS[:1]) if quick else (VARIANTS, VARIANTS)
    yield from time_steps("paper recipe", PUBLISHED_SHAPE, TrainConfig.paper(), main_variants)
    if torch_peer.DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        config = TrainConfig.paper(precision="bfloat16")
        yield from time_steps("paper recipe, bfloat16", PUBLISHED_SHAPE, config, main_variants)
    yield from time_steps("default recipe", DEFAULT_SHAPE, TrainConfig(), main_variants)
    config = TrainConfig(augment=(), flip=False)
    yield from time_steps("two channels", (2, *DEFAULT_SHAPE), config, other_variants, False)
    for name in ("conv5_fc3", "sfcn", "resnet"):
        config = TrainConfig(network=name)
        yield from time_steps(f"`{name}`", DEFAULT_SHAPE, config, other_variants, False)
    for shape, batch_size in OTHER_SIZES:
        config = TrainConfig.paper(batch_size=batch_size)
        yield from time_steps("paper recipe", shape, config, other_variants)
