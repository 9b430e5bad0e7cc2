"""Final models without training, and checks of exported functions."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np

STORED = Path(__file__).parent / "format1"


def copy_first_fold_to_final(source, destination):
    """Give a copy of a run a final model without training one."""
    run = shutil.copytree(source, destination)
    for path in run.glob("jobs/*/repeat0-fold0.npz"):
        shutil.copy(path, path.with_stem("final"))
    for path in run.glob("models/*/repeat0-fold0"):
        shutil.copytree(path, path.with_name("final"))
    return run


def load_export(path):
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    return exported, json.loads(path.with_suffix(".json").read_text())


def assert_outputs_match(outputs, description, table):
    if description["task"] == "regression":
        np.testing.assert_allclose(outputs["predicted"], table["predicted"], rtol=1e-4)
        return
    classes = np.array(description["classes"])
    probabilities = np.asarray(outputs["probabilities"])
    np.testing.assert_allclose(probabilities, table[[f"p_{c}" for c in classes]], atol=2e-4)
    assert list(classes[np.asarray(outputs["predicted"])]) == list(table["predicted"])
    by_rule = (probabilities / description["thresholds"]).argmax(1)
    assert list(classes[by_rule]) == list(table["predicted"])
