"""Time series and matrices as ABIDE, AFNI, DPABI, XCP-D, pandas and spreadsheets write them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from brainpace import InputError
from rvfl_plus import PipelineConfig, build_dataset
from rvfl_plus.data import connectome_reader, inference
from rvfl_plus.data.atlas_check import describe_block, prepare_new_block
from rvfl_plus.data.features import gather_features, measure_connectivity
from rvfl_plus.data.loading import read_dataset
from rvfl_plus.data.matrix_files import NamedMatrix

SERIES = [np.random.default_rng(i).normal(size=(30 + i, 6)) for i in range(4)]
EQUAL_SERIES = [scan[:30] for scan in SERIES]
NAMES = [f"LH_{letter}" for letter in "abcdef"]
XCPD = "sub-{0}/func/sub-{0}_task-rest_space-fsLR_seg-"


def compute_edges(series):
    return np.array([np.corrcoef(scan.T)[np.triu_indices(scan.shape[1], 1)] for scan in series])


def assert_edges(actual, series):
    np.testing.assert_allclose(actual, compute_edges(series), atol=1e-6)


def sample_series(seed, frame_count, region_count, coupling=0.5):
    """All seeds have the same population covariance."""
    weights = np.eye(region_count) + coupling * np.random.default_rng(0).normal(
        size=(region_count, region_count)
    )
    return np.random.default_rng(seed + 1).normal(size=(frame_count, region_count)) @ weights


def make_csv_writer(columns=None, transform=lambda table: table, **options):
    return lambda path, scan: transform(pd.DataFrame(scan, columns=columns)).to_csv(path, **options)


def make_roistats_writer(sub_brick):
    def add_columns(table):
        labels = {"File": "scan.nii", "Sub-brick": table.index.map(sub_brick.format)}
        return pd.DataFrame(labels).join(table.add_prefix("Mean_"))

    return make_csv_writer(None, add_columns, sep="\t", index=False)


def add_times(table):
    return table.set_axis(0.72 * table.index)


TIME_SERIES_FORMS = {
    "ABIDE": (
        "NYU_000{}_rois.1D",
        make_csv_writer(
            [f"#{2001 + i}" for i in range(6)], sep="\t", index=False, lineterminator="\r\n"
        ),
    ),
    "npy": ("{}.npy", np.save),
    "npy with regions in rows": ("{}.npy", lambda path, scan: np.save(path, scan.T)),
    "npy with an index": ("{}.npy", lambda path, s: np.save(path, np.c_[np.arange(len(s)), s])),
    "named rows": ("{}.csv", lambda path, scan: pd.DataFrame(scan.T, NAMES).to_csv(path)),
    "generic suffix with regions in rows": (
        "sub-{}_timeseries.csv",
        make_csv_writer(None, pd.DataFrame.transpose, header=False, index=False),
    ),
    "generic header with regions in rows": (
        "{}.csv",
        make_csv_writer(None, lambda table: table.T.add_prefix("V"), index=False),
    ),
    "header of times": ("{}.csv", make_csv_writer(None, lambda table: add_times(table).T)),
    "spaces": ("{}.txt", np.savetxt),
    "no labels": ("{}.csv", make_csv_writer(header=False, index=False)),
    "pandas defaults": ("{}.csv", make_csv_writer()),
    "saved twice by pandas": ("{}.csv", make_csv_writer(NAMES, pd.DataFrame.reset_index)),
    "numbered header": ("{}.csv", make_csv_writer(index=False)),
    "unsorted label header": ("{}.csv", make_csv_writer([17, 3, 2001, 40, 8, 9], index=False)),
    "index only": ("{}.csv", make_csv_writer(header=False)),
    "index with gaps": (
        "{}.csv",
        make_csv_writer(None, lambda table: table.set_axis(table.index**2), header=False),
    ),
    "time as last column": (
        "{}.csv",
        make_csv_writer(NAMES, lambda table: table.assign(onset=2.0 * table.index), index=False),
    ),
    "numeric Sub-brick": ("{}.1D", make_roistats_writer("{}")),
    "text Sub-brick": ("{}.1D", make_roistats_writer("{}[?]")),
    "R": ("{}.txt", make_csv_writer(NAMES, sep=" ", index_label=False)),
    "German Excel": (
        "{}.csv",
        make_csv_writer(NAMES, sep=";", decimal=",", index=False, encoding="utf-16"),
    ),
    "DPABI text": (
        "ROISignals_{}.txt",
        lambda path, scan: np.savetxt(path, scan, delimiter="\t", newline="\t\n"),
    ),
}


@pytest.mark.parametrize("form", TIME_SERIES_FORMS)
def test_time_series_forms_give_same_edges(read_features, write_scans, form):
    write_scans(*TIME_SERIES_FORMS[form], SERIES)
    assert_edges(read_features(), SERIES)


def apply_fisher(matrix, diagonal):
    return np.where(np.eye(len(matrix)), diagonal, np.arctanh(matrix - np.eye(len(matrix))))


CORRELATED_SERIES = [scan + 5 * scan[:, :1] * (np.arange(6) < 4) for scan in SERIES]
LOWER = np.tri(6, dtype=bool)
MATRIX_FORMS = {
    "correlation": (lambda r: r, "correlation"),
    "zero diagonal": (lambda r: r - np.eye(6), "correlation"),
    "lower triangle": (np.tril, "correlation"),
    "strict upper triangle": (lambda r: np.triu(r, 1), "correlation"),
    "empty upper cells": (lambda r: np.where(LOWER, r, np.nan), "correlation"),
    "empty lower cells": (lambda r: np.where(LOWER.T, r, np.nan), "correlation"),
    "infinite diagonal": (lambda r: apply_fisher(r, np.inf), "fisher_z"),
    "clipped diagonal": (lambda r: apply_fisher(r, np.arctanh(0.999999)), "fisher_z"),
    "missing diagonal": (lambda r: apply_fisher(r, np.nan), "fisher_z"),
    "Fisher triangle": (lambda r: np.tril(apply_fisher(r, 0)), "fisher_z"),
    "covariance": (lambda r: 1e-8 * r * np.outer(*[np.arange(1, 7)] * 2), "covariance"),
}


@pytest.mark.parametrize("is_labeled", [False, True])
@pytest.mark.parametrize("form", MATRIX_FORMS)
def test_matrix_forms_give_same_edges(read_scans, read_features, write_scans, form, is_labeled):
    convert, kind = MATRIX_FORMS[form]

    def save(path, scan):
        table = pd.DataFrame(convert(np.corrcoef(scan.T).round(12)), NAMES, NAMES)
        table.to_csv(path, header=is_labeled, index=is_labeled)

    write_scans("{}.csv", save, CORRELATED_SERIES)
    assert_edges(read_features(), CORRELATED_SERIES)
    assert ("matrix_kind", kind) in [decision[:2] for decision in read_scans().cohort.decisions]


def test_labeled_matrix_rows_are_matched_to_columns(read_features, write_scans):
    def reverse_rows_and_add_total(table):
        return pd.concat([table.corr()[::-1], table.corr().agg(["sum"])])

    write_scans("{}.csv", make_csv_writer(NAMES, reverse_rows_and_add_total), SERIES)
    assert_edges(read_features(), SERIES)


@pytest.mark.parametrize("series", [SERIES, SERIES[:2] + CORRELATED_SERIES[2:]])
def test_undetermined_matrix_kind_requires_parameter(read_features, write_scans, series):
    write_scans("{}.npy", np.save, [apply_fisher(np.corrcoef(scan.T), 0) for scan in series])
    with pytest.raises(InputError, match=r"Fisher z.*`matrix_kind`"):
        read_features()
    assert_edges(read_features(matrix_kind="fisher_z"), series)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda r, _: r + np.triu(r, 1), "not symmetric"),
        (lambda r, _: r * np.arange(1, 7), "would have to be symmetric"),
        (lambda r, _: np.c_[r, r.sum(1)], "square and symmetric"),
        (lambda r, _: r - 0.9 * np.eye(6), "not positive semidefinite"),
        (lambda r, _: np.round(500 * np.abs(r - np.eye(6))), "too large for Fisher z"),
        (lambda r, index: apply_fisher(r, np.inf) if index else r, "different diagonals"),
        (lambda r, index: r if index else SERIES[0], "cannot be mixed"),
    ],
)
def test_invalid_matrices_raise(read_features, write_scans, convert, cause):
    matrices = [convert(np.corrcoef(scan.T), i) for i, scan in enumerate(CORRELATED_SERIES)]
    write_scans("{}.npy", np.save, matrices)
    with pytest.raises(InputError, match=cause):
        read_features()


@given(
    region_count=st.integers(5, 40),
    frame_counts=st.lists(st.integers(20, 60), min_size=1, max_size=3),
    missing_counts=st.lists(st.integers(0, 2), min_size=1, max_size=4),
    scan_count=st.integers(2, 12),
    coupling=st.sampled_from([0, 0.5]),
    axis=st.sampled_from(inference.AXES),
    header=st.sampled_from(["", "V{}", "Unnamed: {}"]),
)
def test_region_axis_is_correct_or_requested(
    region_count, frame_counts, missing_counts, scan_count, coupling, axis, header
):
    files, sample = [], []
    for index in range(scan_count):
        scan = sample_series(index, frame_counts[index % len(frame_counts)], region_count, coupling)
        scan = scan[:, : region_count - missing_counts[index % len(missing_counts)]]
        sample.append(scan.T if axis == "rows" else scan)
        names = tuple(header.format(i) for i in range(sample[-1].shape[1]) if header)
        path = Path(f"sub-{index}_timeseries.csv")
        files.append(inference.collect_evidence(path, NamedMatrix(sample[-1], names), False))
    try:
        assert inference.infer_region_axis(files, sample).value == axis
    except InputError as error:
        assert "`regions_in=" in str(error)
        assert not (coupling and scan_count >= 6 and region_count >= 12 and not any(missing_counts))


@pytest.mark.parametrize("axis", inference.AXES)
def test_region_axis_of_equal_shapes_follows_shared_connectivity(read_features, write_scans, axis):
    series = [sample_series(seed, 40, 12) for seed in range(8)]
    write_scans("{}.npy", np.save, [scan.T if axis == "rows" else scan for scan in series])
    assert_edges(read_features(), series)


def test_region_axis_without_evidence_requires_parameter(read_features, write_scans):
    write_scans("sub-{}_timeseries.npy", np.save, [scan.T for scan in EQUAL_SERIES])
    with pytest.raises(InputError, match="`regions_in="):
        read_features()
    assert_edges(read_features(regions_in="rows"), EQUAL_SERIES)


def test_equally_long_scans_of_two_atlases_raise(read_features, write_scans):
    write_scans("{}.npy", np.save, [sample_series(i, 50, (12, 20)[i % 2]) for i in range(12)])
    with pytest.raises(InputError, match="conflicts"):
        read_features()


def test_region_axis_uses_files_outside_sample(read_features, write_scans, monkeypatch):
    monkeypatch.setattr(connectome_reader, "_SAMPLE_SIZE", 1)
    write_scans("{}.npy", np.save, [scan.T for scan in SERIES])
    assert_edges(read_features(), SERIES)


def format_order_key(labels):
    rows = [f"{i + 1}\t{label}\tC:\\DPABI\\{atlas}.nii" for i, (atlas, label) in enumerate(labels)]
    return "\n".join(["Order\tLabel in Mask\tROI Definition", *rows])


@pytest.mark.parametrize("key_name", ["ROI_OrderKey_Sub_00{}.tsv", "ROI_OrderKey.tsv"])
def test_dpabi_prefers_signals_and_requires_roi_set(read_features, write_scans, key_name):
    key = format_order_key([(atlas, label) for atlas in ("aal", "CC200") for label in (1, 2, 3)])
    write_scans("ROISignals_Sub_00{}.mat", lambda path, s: savemat(path, {"ROISignals": s}), SERIES)
    write_scans("ROISignals_Sub_00{}.txt", np.savetxt, SERIES)
    write_scans("ROICorrelation_Sub_00{}.txt", np.savetxt, [np.eye(6)] * 4)
    write_scans(key_name, Path.write_text, [key] * 4)
    for roi_set in (None, "other"):
        with pytest.raises(InputError, match=r"aal.nii, CC200.nii. Choose one with `roi_set`"):
            read_features(roi_set=roi_set)
    assert_edges(read_features(roi_set="cc200"), [scan[:, 3:] for scan in SERIES])


def test_dpabi_regions_are_aligned_by_label(read_features, write_scans):
    kept = [np.delete(np.arange(6), index) for index in range(4)]
    write_scans(
        "ROISignals_{}.txt", np.savetxt, [s[:, k] for s, k in zip(SERIES, kept, strict=True)]
    )
    keys = [format_order_key([("aal", 5 * label + 1) for label in labels]) for labels in kept]
    write_scans("ROI_OrderKey_{}.tsv", Path.write_text, keys)
    expected = [np.where(np.arange(6) == i, np.nan, scan) for i, scan in enumerate(SERIES)]
    assert_edges(read_features(), expected)


def test_xcpd_selects_time_series_of_one_atlas(read_features, write_scans):
    uncovered = [np.where(np.arange(6) == 5, np.nan, scan) for scan in SERIES]
    save = make_csv_writer(NAMES, sep="\t", index=False, na_rep="n/a")
    others = "pearsoncorrelation_relmat", "coverage_bold", "mean_desc-curv_morph", "mean_novel"
    for atlas in ("Gordon", "Glasser"):
        write_scans(f"{XCPD}{atlas}_stat-mean_timeseries.tsv", save, uncovered)
        for name in others:
            write_scans(f"{XCPD}{atlas}_stat-{name}.tsv", np.savetxt, SERIES)
    write_scans("sub-{0}/func/sub-{0}_task-rest_motion.tsv", np.savetxt, SERIES)
    with pytest.raises(InputError, match="Glasser"):
        read_features()
    assert_edges(read_features(files=("seg-Gordon",)), uncovered)


@pytest.mark.parametrize("is_interpolated", [True, False])
def test_xcpd_outliers_are_censored_once(read_features, write_scans, is_interpolated):
    masks = [np.arange(len(scan)) % (3 + i) == 0 for i, scan in enumerate(SERIES)]
    censored = [scan[~mask] for scan, mask in zip(SERIES, masks, strict=True)]
    save = make_csv_writer(NAMES, sep="\t", index=False)
    write_scans(XCPD + "A_timeseries.tsv", save, SERIES if is_interpolated else censored)
    save_mask = make_csv_writer(["framewise_displacement"], index=False)
    write_scans("sub-{0}/func/sub-{0}_task-rest_outliers.tsv", save_mask, [1 * m for m in masks])
    write_scans("sub-{0}/func/sub-{0}_task-other_outliers.tsv", save_mask, [[1]] * 4)
    assert_edges(read_features(), censored)
    assert_edges(read_features(format_1_reader=True), SERIES if is_interpolated else censored)


def make_row_inserter(row):
    return lambda path: path.write_text(path.read_text().replace("\n", f"\n{row}\n", 1))


def make_replacer(names, values):
    return lambda path: make_csv_writer(names, index=False)(path, values)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (make_replacer(NAMES[:5], SERIES[3][:, :5]), "5 regions, not 6"),
        (make_replacer(NAMES[::-1], SERIES[3]), "other region names"),
        (make_replacer(NAMES, 15000 * SERIES[0]), "same scan under two IDs"),
        (make_replacer(NAMES, np.ones((30, 6))), "every region is flat"),
        (lambda path: path.write_text(path.read_text()[:-50]), "line 34"),
        (make_row_inserter("1,2,,4,5,6.5"), "region 3 has no finite value"),
        (make_row_inserter("#DIV/0!,1,2,3,4,5"), "line 2: could not convert"),
        (make_row_inserter("1,2,#VALUE!,3,4,5"), "line 2: could not convert"),
        (lambda path: path.write_text(""), "fewer than three lines"),
    ],
)
def test_invalid_file_error_names_cause(read_scans, write_scans, tmp_path, corrupt, cause):
    write_scans("{}.csv", make_csv_writer(NAMES, index=False), SERIES)
    corrupt(tmp_path / "scans/3.csv")
    [error] = read_scans().list_errors()
    assert "3.csv" in error
    assert cause in error


def test_pickled_array_is_not_loaded(read_scans, write_scans, tmp_path):
    write_scans("{}.npy", np.save, SERIES)
    np.save(tmp_path / "scans/3.npy", np.array([[print] * 2] * 2))
    assert "3.npy cannot be read" in read_scans(regions_in="columns").list_errors()[0]


def test_cache_is_reused_and_rebuilt_if_damaged(
    read_scans, read_features, write_scans, monkeypatch
):
    write_scans("{}.npy", np.save, SERIES)
    first = read_scans()
    with monkeypatch.context() as patch:
        patch.delattr(connectome_reader, "read_matrix")
        assert read_scans().cohort.decisions == first.cohort.decisions
    entry = first.blocks[0].features
    entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    assert_edges(read_features(), SERIES)


def test_files_and_arrays_give_same_time_series_summaries(read_scans, write_scans):
    write_scans("{}.npy", np.save, SERIES)
    config = PipelineConfig(connectivity="correlation", normalize_frames=True)
    scores = [(scan - scan.mean(0)) / scan.std(0) for scan in SERIES]
    frames = [scan / np.sqrt(np.mean(scan**2, 1, keepdims=True)) for scan in scores]
    datasets = read_scans(), read_scans(), build_dataset(SERIES, ["CN", "AD"] * 2)
    blocks = [measure_connectivity(dataset.blocks[0], config) for dataset in datasets]
    for block in blocks:
        assert_edges(gather_features([block.features], np.arange(4)), frames)
        np.testing.assert_array_equal(block.autocorrelation, blocks[-1].autocorrelation)


def read_new_scans(dataset, directory):
    config = PipelineConfig(connectivity="correlation", normalize_frames=False)
    reference = describe_block(dataset.blocks[0], 0)
    new = read_dataset(None, directory, None, None, reference, dataset.cohort.decisions)
    block = prepare_new_block(new.blocks[0], config, reference, 0, list(new.cohort.scans["file"]))
    return gather_features([block.features], np.arange(len(new)))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_prediction_reuses_region_axis(read_scans, write_scans, tmp_path, is_transposed):
    write_scans("{}.npy", np.save, [scan.T for scan in SERIES])
    dataset = read_scans()
    (tmp_path / "new").mkdir()
    scan = SERIES[0] if is_transposed else SERIES[0][:6].T
    np.save(tmp_path / "new/sub-9.npy", scan)
    (tmp_path / "new/notes.txt").write_text("not a scan")
    expected = SERIES[0] if is_transposed else SERIES[0][:6]
    assert_edges(read_new_scans(dataset, tmp_path / "new"), [expected])


def test_prediction_reuses_matrix_kind(read_scans, write_scans, tmp_path):
    write_scans("{}.npy", np.save, [apply_fisher(np.corrcoef(s.T), 0) for s in CORRELATED_SERIES])
    dataset, correlations = read_scans(), np.corrcoef(CORRELATED_SERIES[0].T) / 2
    (tmp_path / "new").mkdir()
    np.save(tmp_path / "new/sub-9.npy", np.arctanh(correlations) * (1 - np.eye(6)))
    actual = read_new_scans(dataset, tmp_path / "new")
    np.testing.assert_allclose(actual[0], correlations[np.triu_indices(6, 1)], atol=1e-6)
