"""Feature tables, their leaking columns, and several views."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

import rvfl_plus
from brainpace import InputError
from rvfl_plus.data.atlas_check import describe_block
from rvfl_plus.data.features import gather_features
from rvfl_plus.data.loading import read_dataset

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(40, 3)).astype(np.float32)
TABLE = pd.DataFrame(VALUES, columns=["a", "b", "c"]).assign(
    participant_id=[f"sub-{i}" for i in range(40)]
)
IS_PATIENT = np.arange(40) % 2
LABELS = ["CN", "AD"] * 20


@pytest.mark.parametrize(
    "column",
    [
        {"Unnamed: 0": np.arange(40)},
        {"X": np.arange(1, 41)},
        {"shuffled": RNG.permutation(40)},
        {"filtered": np.cumsum(RNG.integers(1, 90, 40))[::-1]},
        {"restarted": np.r_[0:25, 0:15]},
        {"standardized": np.linspace(-1.7, 1.7, 40)},
        {"scan_id": RNG.integers(10**6, size=40)},
        {"ImageID": [f"I{number}" for number in range(40)]},
    ],
)
def test_row_numbers_and_ids_are_ignored(read_scans, read_features, tmp_path, column):
    TABLE.assign(**column)[::-1].to_csv(tmp_path / "table.csv", index=False)
    np.testing.assert_array_equal(read_features("table.csv"), VALUES)
    decisions = [decision[:2] for decision in read_scans("table.csv").cohort.decisions]
    assert ("ignored_columns", *column) in decisions


def test_integer_measurements_and_named_columns_are_kept(read_features, tmp_path):
    columns = {"volume": RNG.integers(3000, 90000, 40), "score": RNG.integers(30, size=40)}
    TABLE.assign(**columns, rank=np.arange(40)).to_csv(tmp_path / "table.csv", index=False)
    assert read_features("table.csv").shape == (40, 5)
    assert read_features("table.csv", keep_features="rank").shape == (40, 6)


@pytest.mark.parametrize(
    "column",
    [
        {"DX": RNG.normal(size=40)},
        {"code": 2 - IS_PATIENT},
        {"code": np.where(np.arange(40) < 3, np.nan, IS_PATIENT)},
        {"ados": np.where(IS_PATIENT, RNG.normal(size=40), np.nan)},
    ],
)
def test_label_columns_raise_until_dropped(read_features, tmp_path, column):
    TABLE.assign(**column).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match=f"{min(column)} is the label.*`drop_features`"):
        read_features("table.csv")
    np.testing.assert_array_equal(read_features("table.csv", drop_features=list(column)), VALUES)


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (np.c_[VALUES, np.arange(40)], "row number"),
        (np.c_[VALUES, IS_PATIENT], "is the label"),
        (np.tile(VALUES[:20], (2, 1)), "same scan"),
        (np.r_[VALUES[:39, :2], VALUES[:1, :2]], "same scan"),
        ([RNG.normal(size=(30, 5))] * 40, "same scan"),
    ],
)
def test_build_dataset_rejects_leaks(features, cause):
    with pytest.raises(InputError, match=cause):
        rvfl_plus.build_dataset(features, LABELS)


def test_chance_duplicates_of_coarse_features_are_accepted():
    iris = load_iris()
    for features in (iris.data, iris.data[:, :1], RNG.integers(3, size=(150, 6))):
        assert len(np.unique(features, axis=0)) < 150
        assert len(rvfl_plus.build_dataset(features, iris.target)) == 150


def test_copy_in_narrow_table_raises(read_features, tmp_path):
    table = TABLE.copy()
    table.iloc[7, :3] = table.iloc[2, :3]
    table.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match="same scan"):
        read_features("table.csv")


def test_freesurfer_directory_is_one_optional_view(read_scans, write_scans, tmp_path):
    write_scans("{}.1D", np.savetxt, RNG.normal(size=(6, 20, 4)))
    (tmp_path / "anatomy").mkdir()
    headers = {"aseg": "Measure:volume", "lh": "lh.aparc.area", "rh": "rh.aparc.area"}
    for column, (name, header) in enumerate(headers.items()):
        table = pd.DataFrame({header: [f"Site_000{i}" for i in range(5)], name: VALUES[:5, column]})
        table = table.assign(eTIV=VALUES[5:10, 0]).sample(frac=1, random_state=column)
        table.to_csv(tmp_path / f"anatomy/{name}.tsv", sep="\t", index=False)
    (tmp_path / "anatomy/subjects.txt").write_text("Site_0000\nSite_0001\n")
    dataset = read_scans("scans", "anatomy")
    dataset.validate()
    series, anatomy = dataset.blocks
    assert (series.kind, anatomy.kind, anatomy.name) == ("connectome", "table", "anatomy")
    assert list(anatomy.names) == ["aseg", "eTIV", "lh", "rh"]
    assert list(anatomy.is_present) == [True] * 5 + [False]
    np.testing.assert_array_equal(anatomy.features[:, [0, 2, 3]], [*VALUES[:5], [np.nan] * 3])


def test_scan_that_lacks_time_series_view_has_missing_row(read_scans, write_scans, tmp_path):
    TABLE[:4].to_csv(tmp_path / "table.csv", index=False)
    write_scans("{}.1D", np.savetxt, RNG.normal(size=(3, 20, 4)))
    block = read_scans("table.csv", "scans").blocks[1]
    is_missing = np.isnan(gather_features([block.features, block.autocorrelation], np.arange(4)))
    assert is_missing.mean(1).tolist() == [0, 0, 0, 1]


def test_prediction_selects_features_by_name(read_scans, tmp_path):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    reference = describe_block(read_scans("table.csv").blocks[0], 0)
    TABLE[:3].assign(notes="text").iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False)
    dataset = read_dataset(None, tmp_path / "new.csv", reference=reference)
    np.testing.assert_array_equal(dataset.blocks[0].features, VALUES[:3])
    TABLE.drop(columns="b").to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(InputError, match="lacks the run's features b"):
        read_dataset(None, tmp_path / "new.csv", reference=reference)


def test_abide_freesurfer_tables_load_unchanged(real_data):
    abide = real_data / "abide"
    data = [abide / "nyu50_aal_text", abide / "freesurfer"]
    dataset = rvfl_plus.load_dataset(abide / "Phenotypic_V1_0b_preprocessed1.csv", data)
    block = dataset.blocks[1]
    # Both parcellations repeat each hemisphere's total area and mean thickness.
    assert block.feature_count == 55 + 2 * (75 + 75 + 74 + 35 + 35 + 34 - 2)
    table = pd.read_csv(data[1] / "lh.aparc_table_thickness.tsv", sep="\t", index_col=0)
    ids = [name.removesuffix("_rois_aal.1D") for name in dataset.cohort.scans["file"]]
    actual = block.features[:, list(block.names).index("lh_cuneus_thickness")]
    np.testing.assert_allclose(actual, table["lh_cuneus_thickness"].reindex(ids), rtol=1e-6)
