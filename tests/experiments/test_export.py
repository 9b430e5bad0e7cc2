"""Exported connectome models, called with inputs that follow model.json, against `predict`."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from exports import STORED, assert_outputs_match, copy_first_fold_to_final, load_export

import rvfl_plus
from brainpace import Design
from rvfl_plus import PipelineConfig, connectivity
from rvfl_plus.export import _convert_correlations
from rvfl_plus.synthetic import simulate

STANDALONE_PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["brainpace", "cl_ad", "rvfl_plus", "flax"]))
import jax, numpy
exported = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
numpy.savez("outputs.npz", **exported.call(*numpy.load("inputs.npz").values()))
"""


def scale_to_unit_norm(values, axis):
    return values / np.linalg.norm(values, axis=axis, keepdims=True)


def build_connectome_inputs(description, series, table):
    """Follow the descriptions in model.json, with NumPy alone."""
    scans = [scale_to_unit_norm(scan - scan.mean(0), 0) for scan in series]
    if "each time point" in description["inputs"][0]["description"]:
        scans = [scale_to_unit_norm(scan, 1) for scan in scans]
        scans = [scale_to_unit_norm(scan - scan.mean(0), 0) for scan in scans]
    lagged = np.array([[(x[lag:] * x[:-lag]).sum(0) for lag in (1, 2, 3)] for x in scans])
    names = description["preprocessing"]
    inputs = {
        "correlations_1": [np.corrcoef(x.T)[np.triu_indices(x.shape[1], 1)] for x in scans],
        "autocorrelation_1": (lagged - lagged.mean(2, keepdims=True)).reshape(len(scans), -1),
        "site_indices": pd.Index(names["sites"]).get_indexer(table["site"]),
        "confounds": table[names["confounds"]],
        "covariates": table[names["covariates"]],
    }
    return [np.asarray(inputs[each["name"]], each["dtype"]) for each in description["inputs"]]


@pytest.mark.parametrize(
    ("task", "label"), [("classification", "diagnosis"), ("regression", "age")]
)
def test_connectome_export_matches_predict(task, label, tmp_path):
    series, table = simulate(56, 16, effect=0.3)
    table.loc[55, "site"] = "elsewhere"
    training, new = (
        rvfl_plus.build_dataset(
            series[part],
            table[label][part],
            table["participant_id"][part],
            sites=table["site"][part],
            task=task,
        )
        for part in (slice(48), slice(48, None))
    )
    design, prevalence = Design(folds=3, fold=0), 0.1 if task == "classification" else None
    rvfl_plus.run_study(training, ["rvfl"], design=design, output_directory=tmp_path / "folds")
    run = copy_first_fold_to_final(tmp_path / "folds", tmp_path / "run")
    path = rvfl_plus.export_model(run, tmp_path / "export", prevalence=prevalence)
    exported, description = load_export(path)
    inputs = build_connectome_inputs(description, series[48:], table[48:])
    prediction = rvfl_plus.predict(run, new, prevalence=prevalence)
    assert_outputs_match(exported.call(*inputs), description, prediction.table)
    assert prediction.validation["scans"][0] == 8
    assert list(prediction.table["label"]) == list(table[label][48:])


@pytest.mark.parametrize("name", ["rvfl-tangent", "rvfl-confounds"])
def test_format_1_export_matches_predict(cli, name, tmp_path):
    run = copy_first_fold_to_final(STORED / name, tmp_path / "run")
    cli("export", "--run", run, "--out", tmp_path / "export")
    exported, description = load_export(tmp_path / "export/model.jax")
    table_path = STORED / "time-series/cohort.csv"
    prediction = rvfl_plus.predict(run, table_path.parent, table_path)
    series = [np.loadtxt(table_path.parent / name) for name in prediction.cohort.scans["file"]]
    table = prediction.table[["participant_id"]].merge(pd.read_csv(table_path))
    inputs = build_connectome_inputs(description, series, table)
    if name == "rvfl-tangent":  # Its eigendecomposition is the only call of a library kernel.
        np.savez(tmp_path / "export/inputs.npz", *inputs)
        command = [sys.executable, "-c", STANDALONE_PROGRAM]
        subprocess.run(command, cwd=tmp_path / "export", check=True)
        outputs = np.load(tmp_path / "export/outputs.npz")
    else:
        outputs = exported.call(*inputs)
    assert_outputs_match(outputs, description, prediction.table)


@pytest.mark.parametrize("kind", ["fisher_z", "partial"])
def test_traced_connectivity_matches_host_computation(kind):
    edges = np.corrcoef(np.random.default_rng(0).normal(size=(5, 20)))[np.triu_indices(5, 1)]
    edges[3] = np.nan
    config = PipelineConfig(connectivity=kind)
    actual = jax.jit(_convert_correlations, static_argnums=0)(config, None, edges)
    expected = connectivity.compute_connectivity(edges, kind, config.shrinkage)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_export_without_final_model_names_fit_command(cli, tmp_path):
    output = cli("export", "--run", STORED / "rvfl", "--out", tmp_path / "export", status=2)
    assert "brainpace fit" in output
    assert not (tmp_path / "export").exists()


def test_export_does_not_write_into_other_directory(cli, tmp_path):
    (tmp_path / "model.json").write_text("{}")
    assert "not earlier output" in cli(
        "export", "--run", STORED / "rvfl", "--out", tmp_path, status=2
    )
