"""4-D images with an atlas and fMRIPrep's companion files."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from brainpace import InputError
from rvfl_plus import ConnectivityOptions
from rvfl_plus.data.bold import infer_repetition_times

SERIES = [np.random.default_rng(i).normal(size=(60 + i, 6)) for i in range(4)]
DRIFTS = [np.linspace(-1, 1, len(scan)) for scan in SERIES]
LABELS = np.arange(27).reshape(3, 3, 3) % 6
AFFINE = np.diag([2.0, 2, 2, 1])
BOLD = "sub-{}_task-rest_space-MNI_cohort-2_desc-preproc_bold.nii.gz"


def save_bold(path, scan, seconds=2.0, affine=AFFINE):
    image = nib.Nifti1Image(scan.T[LABELS], affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header.set_zooms((2, 2, 2, seconds))
    nib.save(image, path)


def save_confounds(path, drift):
    columns = {"trans_x": drift, "csf": np.nan, "dvars": np.r_[np.nan, drift[1:] ** 2]}
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False, na_rep="n/a")


@pytest.fixture
def atlas(tmp_path):
    nib.save(nib.Nifti1Image((LABELS + 1).astype(np.int16), AFFINE), tmp_path / "atlas.nii")
    return tmp_path / "atlas.nii"


@pytest.mark.parametrize(
    "suffix", ["desc-confounds_timeseries", "desc-confounds_regressors", "bold_confounds"]
)
def test_nuisance_is_regressed_after_dropped_volumes(read_features, write_scans, atlas, suffix):
    write_scans(BOLD, save_bold, [s + 5 * d[:, None] for s, d in zip(SERIES, DRIFTS, strict=True)])
    write_scans(f"sub-{{}}_task-rest_{suffix}.tsv", save_confounds, DRIFTS)
    write_scans(f"sub-{{}}_task-rest_run-2_{suffix}.tsv", save_confounds, [DRIFTS[0][:9]] * 4)
    expected = []
    for scan, drift in zip(SERIES, DRIFTS, strict=True):
        design = np.vander(drift[2:], 2)
        residuals = scan[2:] - design @ np.linalg.lstsq(design, scan[2:])[0]
        expected.append(np.corrcoef(residuals.T)[np.triu_indices(6, 1)])
    actual = read_features(atlas=atlas, drop_volumes=2, nuisance="trans_*")
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_empty_regressor_raises_and_missing_first_row_does_not(read_features, write_scans, atlas):
    write_scans(BOLD, save_bold, SERIES)
    with pytest.raises(InputError, match="`nuisance` needs"):
        read_features(atlas=atlas, nuisance="csf")
    write_scans("sub-{}_task-rest_desc-confounds_timeseries.tsv", save_confounds, DRIFTS)
    assert np.isfinite(read_features(atlas=atlas, nuisance="dvars")).all()
    with pytest.raises(InputError, match="n/a in 'csf'"):
        read_features(atlas=atlas, nuisance=("c*", "dvars"))


def test_image_without_orientation_raises(read_features, write_scans, atlas):
    write_scans(BOLD, lambda path, scan: save_bold(path, scan, affine=None), SERIES)
    with pytest.raises(InputError, match="no orientation"):
        read_features(atlas=atlas)


@pytest.mark.filterwarnings("error")
def test_nilearn_warnings_become_notes(read_scans, write_scans, atlas):
    shifted = AFFINE + np.outer([0, 0, 1, 0], [0, 0, 0, 2])
    write_scans(BOLD, lambda path, scan: save_bold(path, scan, affine=shifted), SERIES)
    dataset = read_scans(atlas=atlas, band_pass=(0.01, 0.3))
    assert not dataset.list_errors()
    assert [note for note in dataset.notes if "nilearn" in note and "Nyquist" in note]


@pytest.mark.parametrize(
    ("headers", "sidecars", "options", "expected"),
    [
        ((2, 3), (None, None), {}, [2, 3]),
        ((1, 1), (2, 0.8), {}, [2, 0.8]),
        ((1, 1), "inherited", {}, [2.5, 2.5]),
        ((1, 1), (2, 2), {"format_1_reader": True}, [1, 1]),
        ((3, 3), (2, 2), {"repetition_time": 2}, [2, 2]),
        ((2, 3), (2, 2), {}, "disagree"),
        ((2, 1), (None, None), {}, "default of 1 s"),
        ((2, 2), (2, 2000), {}, "must be in seconds"),
    ],
)
def test_repetition_time_uses_all_sources(tmp_path, headers, sidecars, options, expected):
    paths = [tmp_path / f"sub-{index}" / BOLD.format(index) for index in range(2)]
    if sidecars == "inherited":
        (tmp_path / "task-rest_bold.json").write_text('{"RepetitionTime": 2.5}')
        sidecars = None, None
    for path, header, sidecar in zip(paths, headers, sidecars, strict=True):
        path.parent.mkdir()
        save_bold(path, SERIES[0], header)
        content = {"RepetitionTime": sidecar} if sidecar else {}
        path.with_suffix("").with_suffix(".json").write_text(json.dumps(content))
    arguments = paths, tmp_path, ConnectivityOptions(**options)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=f"{expected}.*`repetition_time`"):
            infer_repetition_times(*arguments)
    else:
        assert infer_repetition_times(*arguments)[0] == expected
