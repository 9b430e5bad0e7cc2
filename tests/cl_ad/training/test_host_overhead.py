"""What an accelerator would wait for: compilations, and transfers to and from the host."""

from collections import Counter
from dataclasses import replace
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest
from helpers import TINY, make_toy_split, train_toy_network

from brainpace.evaluation.cross_validation import TrainingCallback
from cl_ad import Strategy
from cl_ad.data.volumes import VolumeSubset
from cl_ad.training import fit
from cl_ad.training.batch_loader import BatchLoader, SharedVolumes
from cl_ad.training.epochs import compute_outputs, precompile_inference
from cl_ad.training.linear_baseline import DatasetSplit
from cl_ad.training.steps import CompiledModel, InputNormalization, get_compiled_model


class NeverDueCallback(TrainingCallback):
    def is_save_due(self):
        return False


@pytest.fixture
def train_resident_fold(monkeypatch):
    """Train on the first `count` scans of one shared cohort, as on an accelerator."""
    monkeypatch.setattr("cl_ad.training.batch_loader._fits_on_device", lambda _: True)
    volumes, samples = make_toy_split()
    cohort = SharedVolumes(volumes)

    def train(count, **changes):
        indices, config = np.arange(count), replace(TINY, **changes)
        split = DatasetSplit(
            VolumeSubset(cohort, indices), replace(samples.take(indices), config=config)
        )
        train_toy_network(Strategy(), config, split, NeverDueCallback())

    return train


def test_other_fold_and_hyperparameters_compile_nothing(train_resident_fold, caplog):
    train_resident_fold(90, epochs=2)
    with jax.log_compiles():
        train_resident_fold(70, epochs=3, learning_rate=0.003, weight_decay=0.2)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
    assert "Compiling" in caplog.text


def test_transfers_depend_on_epochs_and_not_on_steps(train_resident_fold, monkeypatch):
    counts = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (counts.update([name]), function(*args))[1])

    def count_transfers(scan_count, epoch_count):
        counts.clear()
        train_resident_fold(scan_count, epochs=epoch_count)
        return counts.copy()

    train_resident_fold(30, epochs=1)
    count_calls(CompiledModel, "run_steps")
    count_calls(BatchLoader, "put_on_mesh")
    count_calls(fit, "flatten_pytree")
    count_calls(fit, "copy_to_host")
    assert count_transfers(30, 2) == count_transfers(100, 2)
    # An epoch sends its indices and its targets, and copies no weights back.
    assert count_transfers(100, 3) - count_transfers(100, 2) == {"run_steps": 1, "put_on_mesh": 2}


def test_precompiled_inference_is_not_compiled_again(caplog):
    volumes, _ = make_toy_split()
    model = get_compiled_model(None, volumes.shape[1:], 3, replace(TINY, dense=5))
    loader, normalization = BatchLoader(volumes, TINY.batch_size), InputNormalization()
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), model.state_shapes)
    with jax.log_compiles():
        precompile_inference(model, loader, normalization).result()
        compute_outputs(model, loader.put_on_mesh(zeros), loader, np.arange(3), normalization)
    # `log_compiles` applies to this thread alone.
    assert "XLA compilation of jit(run_inference)" not in caplog.text


def test_small_cohort_is_read_once():
    volumes, _ = make_toy_split()
    source = MagicMock(shape=volumes.shape)
    source.__getitem__.side_effect = volumes.__getitem__
    cohort = SharedVolumes(source)
    for indices in ([3, 1], [2]):
        np.testing.assert_array_equal(cohort[np.array(indices)], volumes[indices])
    assert source.__getitem__.call_count == 1
