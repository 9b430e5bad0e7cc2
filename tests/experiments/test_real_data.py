import re

import numpy as np
import pandas as pd
import pytest

import rvfl_plus
from brainpace import Design


@pytest.fixture
def abide_flags(real_data):
    return ["--cohort", real_data / "abide/Phenotypic_V1_0b_preprocessed1.csv", "--data"]


def test_check_names_exactly_the_misaligned_ixi_scans(cli, real_data):
    directory = real_data / "ixi"
    flags = ["--cohort", directory / "participants.tsv", "--data", directory]
    output = cli("check", *flags, "--label", "age_group", status=2)
    assert set(re.findall(r"IXI\d+", output)) == {"IXI175", "IXI256", "IXI438"}


def test_check_loads_irregular_abide_files(cli, abide_flags, real_data):
    output = cli("check", *abide_flags, real_data / "abide/odd_aal_text")
    assert re.search("6 scans of 6 participants", output)
    assert "have flat regions" in output


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_shuffled_nyu_labels_score_at_chance_in_inner_and_outer_folds(
    abide_flags, real_data, recipe
):
    files = sorted((real_data / "abide/nyu50_aal_text").iterdir())
    labels = pd.read_csv(abide_flags[1], index_col="SUB_ID")["DX_GROUP"][
        [int(f.name[4:11]) for f in files]
    ]
    results = rvfl_plus.compare(
        [np.loadtxt(file) for file in files],
        labels,
        methods=["spl_cmc"],
        positive=1,
        config=rvfl_plus.PipelineConfig.from_mapping({"recipe": recipe}),
        design=Design(repeats=20, shuffle_labels=True),
    )
    assert results.metrics["accuracy"].mean() == pytest.approx(0.5, abs=0.08)
    assert results.choices["inner_accuracy"].mean() == pytest.approx(0.5, abs=0.08)


def test_spl_cmc_classifies_autism_in_cc200(cli, abide_flags, real_data, tmp_path):
    flags = ["--methods", "spl_cmc", "--fold", 0, "--noreport", "--out", tmp_path]
    cli("rvfl", *abide_flags, real_data / "abide/cc200", *flags)
    assert pd.read_csv(tmp_path / "metrics.csv")["auc"].item() > 0.7
