"""Small synthetic inputs that several tests use."""

import nibabel as nib
import numpy as np
import pandas as pd

from brainpace.evaluation.cross_validation import TrainingCallback
from brainpace.io.tables import Table
from cl_ad import Samples, TrainConfig
from cl_ad.training.fit import train_network
from cl_ad.training.linear_baseline import DatasetSplit

SHAPE = (8, 8, 8)
TINY = TrainConfig(epochs=12, widths=(4,), dense=8, learning_rate=0.01)
CLASSES = ("AD", "MCI", "NC")
ROI = np.pad(np.ones((4, 4, 4), np.float32), 2)


def make_toy_scans(count, seed=0):
    """Return (volumes, labels, table). The center is darker in the more impaired classes."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    volumes = rng.normal(0.5, 0.05, (count, *SHAPE)) + 0.15 * labels[:, None, None, None] * ROI
    mmse = np.array([18.0, 26.0, 29.0])[labels]
    mmse[[0, 3]], mmse[2], mmse[5] = 24, 23, np.nan
    return volumes.astype(np.float32), labels, pd.DataFrame({"MMSE": mmse, "row": np.arange(count)})


def make_toy_split(count=100, seed=0, config=TINY):
    volumes, labels, table = make_toy_scans(count, seed)
    return DatasetSplit(volumes, Samples(labels, CLASSES, Table(table), config))


def train_toy_network(strategy, config=TINY, split=None, callback=None):
    validation = make_toy_split(18, 1, config) if config.validation_parts else None
    split, callback = split or make_toy_split(config=config), callback or TrainingCallback()
    return train_network(strategy, split, validation, ROI, 0, callback)


def same_arrays(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def save_image(path, data, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(data, affine), path)
    return path
