"""The CNN study's Methods section."""

from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pytest
from flax import nnx
from simulated_results import simulate_regression, simulate_results

import cl_ad
from brainpace import Design
from brainpace.report.sections import build_methods_text
from cl_ad import curricula, losses
from cl_ad.report import REPORTER
from cl_ad.report.definitions import define_methods
from cl_ad.study import CnnStudy


class TinyNet(nnx.Module):
    """One convolution and a
    linear readout.

    Not part of the summary.
    """

    def __init__(self, shape, output_count, config, rngs):
        self.conv = nnx.Conv(1, 4, (3, 3, 3), rngs=rngs)
        self.head = nnx.Linear(4, output_count, rngs=rngs)


def test_define_methods_describes_own_parts_and_aliases():
    dataset = cl_ad.build_dataset(np.random.default_rng(0).random((4, 8, 8, 8)), ["AD", "CN"] * 2)
    methods = {
        "simple": cl_ad.Strategy(network=TinyNet, loss=partial(losses.focal, focus=3.0)),
        "paced": cl_ad.Strategy(curriculum=curricula.self_paced()),
        "alias": "focal",
        "spl": "spl",
    }
    study = CnnStudy(dataset.volumes, dataset.cohort, methods, cl_ad.TrainConfig())
    definitions = define_methods(study)
    assert list(definitions) == ["simple", "paced", "alias"]
    for expected in (
        'TinyNet ("One convolution and a linear readout")',
        f"{27 * 4 + 4 + 4 * 2 + 2} parameters",
        "conv (Conv, 3 × 3 × 3 × 1 × 4), head (Linear, 4 × 2).",
        "loss came from focal(focus=3.0)",
    ):
        assert expected in definitions["simple"]
    assert "curriculum" not in definitions["simple"]
    assert "curriculum was self_paced," in definitions["paced"]
    results = simulate_results(dict.fromkeys(methods, 0.7), size=20, definitions=definitions)
    text = build_methods_text({"run": results}, "")
    assert text.definitions["simple"] == definitions["simple"]
    assert any("Focal loss" in reference for reference in text.references)


def describe_pipeline(sources, **settings):
    settings = asdict(Design()) | {"shape": (8, 8, 8)} | settings
    results = simulate_results({"simple": 0.7}, size=20, settings=settings, sources=sources)
    choices = {"source_fold": np.array(1.0)} if "init_from" in sources else {}
    job_results = {job: r._replace(choices=choices) for job, r in results.job_results.items()}
    return REPORTER.describe_pipeline(replace(results, job_results=job_results))


@pytest.mark.parametrize(
    ("sources", "settings", "expected"),
    [
        ({"data": ["x/pet", "x/t1"]}, {}, "2 images (pet and t1), which were stacked"),
        ({}, {"intensity": ["none"]}, "intensities were kept in the units of the file."),
        (
            {"data": ["pet", "t1"], "reference_region": "x/aal.nii"},
            {"intensity": ["reference", "range"], "reference_labels": [7, 8]},
            "region aal.nii (labels 7 and 8) in channel 1, and scaled to [0, 1] in channel 2.",
        ),
        ({}, {"widths": None, "default_widths": [8, 16]}, "blocks of 8 and 16 filters, and a"),
        ({}, {"center_filters": True}, "constrained to sum to zero"),
        ({}, {"covariates": ["age", "apoe:category"]}, "covariates age and apoe entered"),
        ({"init_from": "x/ad_cn"}, {}, "in the run ad_cn, which had not been trained on"),
        ({"init_from": "ad_cn"}, {"freeze": ["blocks.0"]}, "The layers blocks.0 were frozen."),
    ],
)
def test_pipeline_text_states_setting_only_when_used(sources, settings, expected):
    assert expected in describe_pipeline(sources, **settings)
    assert expected not in describe_pipeline({"data": ["pet"]})


def test_regression_definitions_name_no_class():
    results = simulate_regression(dict.fromkeys(["simple", "robust_spl", "teacher", "linear"], 1))
    text = build_methods_text({"run": results}, "")
    prose = " ".join([*text.pipelines, *text.definitions.values()]).lower()
    assert not [word for word in ("class", "cross-entropy", "logistic") if word in prose]
    assert any("Huber" in reference for reference in text.references)
