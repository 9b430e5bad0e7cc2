import itertools

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from nilearn.image import resample_img
from scipy.spatial.transform import Rotation

from brainpace import InputError
from cl_ad import build_dataset
from cl_ad.data import alignment, mni, registration
from cl_ad.data.grid import MNI_BOX, Grid, resample_image
from cl_ad.data.images import read_image
from cl_ad.data.options import VolumeOptions
from cl_ad.data.preprocessing import (
    Space,
    build_roi_mask,
    check_new_scans,
    choose_space,
    compute_contrast_threshold,
    compute_median_thumbnail,
    preprocess_files,
    preprocess_volume,
)

SPACE = Space(Grid(MNI_BOX, (20, 24, 20)), None)
SOURCE = Grid(MNI_BOX + np.array([[-12], [12]]), (41, 52, 43))


def save_image(path, data, affine):
    nib.save(nib.Nifti1Image(data, affine), path)
    return path


@pytest.fixture(scope="module")
def brain():
    """A PET-like image with integer values, which is brighter on the right."""
    gray, white = (resample_image(mni.load_tissue_map(name), SOURCE) for name in ("gm", "wm"))
    return SOURCE.build_image(np.round((800 * gray + 200 * white) * np.linspace(1, 1.2, 43)))


@pytest.fixture(scope="module")
def expected_volume(brain, tmp_path_factory):
    return preprocess_volume(
        save_image(tmp_path_factory.mktemp("expected_volume") / "a.nii", *brain), SPACE, None
    )


def build_affine(degrees=(0, 0, 0), shift=(0, 0, 0), zoom=1.0):
    return from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * zoom, shift)


@given(st.permutations(range(3)), st.sampled_from(list(itertools.product((1, -1), repeat=3))))
def test_preprocessing_is_invariant_to_axis_order_and_flips(
    brain, expected_volume, tmp_path_factory, order, flips
):
    path = tmp_path_factory.getbasetemp() / "turned.nii"
    nib.save(nib.Nifti1Image(*brain).as_reoriented(np.column_stack([order, flips])), path)
    assert np.array_equal(preprocess_volume(path, SPACE, None), expected_volume)


def build_scaled_integer_image(data, affine):
    image = nib.Nifti1Image((2 * data).astype(np.int16), affine)
    image.header.set_slope_inter(0.5, 0)
    return image


@pytest.mark.parametrize(
    ("name", "build_image"),
    [
        ("a.nii.gz", nib.Nifti2Image),
        ("a.hdr", nib.Nifti1Pair),
        ("a.mgz", nib.MGHImage),
        ("a.nii", build_scaled_integer_image),
        ("a.nii", lambda data, affine: nib.Nifti1Image(data[..., None], affine)),
        ("a.nii", lambda data, affine: nib.Nifti1Image(np.where(data == 0, np.nan, data), affine)),
    ],
)
def test_preprocessing_is_invariant_to_file_format(
    brain, expected_volume, tmp_path, name, build_image
):
    nib.save(build_image(*brain), tmp_path / name)
    np.testing.assert_allclose(
        preprocess_volume(tmp_path / name, SPACE, None), expected_volume, atol=5e-4
    )


@pytest.mark.parametrize("degrees", [0, 20])
def test_resampling_agrees_with_nilearn(brain, degrees):
    image, grid = (
        brain._replace(affine=build_affine((degrees, 0, 0)) @ brain.affine),
        Grid(MNI_BOX / 2, (20, 26, 21)),
    )
    expected = resample_img(nib.Nifti1Image(*image), grid.affine, grid.shape[::-1], "linear")
    np.testing.assert_allclose(resample_image(image, grid).T, expected.get_fdata(), atol=0.2)


def test_preprocess_files_reports_each_invalid_file(brain, tmp_path):
    good = save_image(tmp_path / "good.nii.gz", *brain)
    save_image(tmp_path / "frames.nii", np.stack([brain.data] * 2, -1), brain.affine)
    save_image(tmp_path / "blank.nii", 0 * brain.data, brain.affine)
    (tmp_path / "truncated.nii.gz").write_bytes(good.read_bytes()[:9000])
    (tmp_path / "cannot be read.nii").write_text("text")
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "limit.nii").write_bytes(header.binaryblock + bytes(100))
    bad = sorted(set(tmp_path.iterdir()) - {good})
    errors = preprocess_files([*bad, good], SPACE, None).errors
    for path, error in zip(bad, errors, strict=True):
        assert path.name.split(".")[0] in error.replace(str(path), "")
        assert str(path) in error


def test_missing_orientation_requires_first_axis(brain, tmp_path):
    nib.save(nib.AnalyzeImage(*brain), tmp_path / "a.hdr")
    with pytest.raises(InputError, match="`first_axis="):
        read_image(tmp_path / "a.hdr")
    assert np.array_equal(read_image(tmp_path / "a.hdr", "right").data, brain.data)
    assert np.array_equal(read_image(tmp_path / "a.hdr", "left").data, brain.data[::-1])


def test_cache_key_depends_on_content_and_settings(brain, tmp_path, monkeypatch):
    first, second = (save_image(tmp_path / name, *brain) for name in ("a.nii", "b.nii"))
    cached = preprocess_files([first], SPACE, None).volumes.paths
    assert (
        preprocess_files([first], Space(Grid(MNI_BOX, (8, 8, 8)), None), None).volumes.paths
        != cached
    )
    assert (
        preprocess_files(
            [save_image(first, brain.data**2, brain.affine)], SPACE, None
        ).volumes.paths
        != cached
    )
    monkeypatch.delattr("cl_ad.data.preprocessing.preprocess_volume")
    assert preprocess_files([second], SPACE, None).volumes.paths == cached


def build_thumbnail(image, change=None):
    image = image if change is None else image._replace(affine=change @ image.affine)
    return alignment.build_thumbnail(resample_image(image, SPACE.grid), SPACE.grid)


def test_alignment_check_detects_rotation(brain):
    changes = [
        build_affine(shift=(1, 1, 0)),
        build_affine((10, 0, 0)),
        build_affine((0, 10, 0)),
        build_affine(shift=(0, 0, 8)),
    ]
    error = alignment.estimate_misalignment(
        np.stack([build_thumbnail(brain, c) for c in changes]), build_thumbnail(brain), MNI_BOX
    )
    assert list(error.is_misaligned) == [False, True, True, True]
    assert error.correlation[1:3].min() > 0.9


def test_default_roi_requires_mni_space(brain, tmp_path):
    assert build_roi_mask(VolumeOptions(), SPACE.grid, build_thumbnail(brain)).any()
    with pytest.raises(InputError, match=r"`roi`.*`register`"):
        build_roi_mask(
            VolumeOptions(), SPACE.grid, build_thumbnail(brain, build_affine(shift=(0, 18, -10)))
        )
    native = save_image(
        tmp_path / "a.nii", brain.data, build_affine(shift=(90, 120, 70)) @ brain.affine
    )
    box = choose_space([native], VolumeOptions()).grid.box
    np.testing.assert_allclose(box, SOURCE.box + np.array([90, 120, 70]), atol=1e-3)


def test_roi_mask_selects_atlas_labels(tmp_path):
    sides = np.where(SOURCE.compute_coordinates()[..., 0] < -20, 7, 3)
    options = VolumeOptions(
        roi=str(save_image(tmp_path / "a.nii", *SOURCE.build_image(sides))), roi_labels=(7,)
    )
    assert np.array_equal(
        build_roi_mask(options, SPACE.grid, np.zeros(alignment.THUMBNAIL_SHAPE)),
        SPACE.grid.compute_coordinates()[..., 0] < -20,
    )


@pytest.mark.parametrize(
    "file", [None, "ixi/t1/sub-IXI012_T1w.nii.gz", "fdg_template/TEMPLATE_FDGPET_100.nii"]
)
def test_registration_recovers_affine_transforms_within_2_mm(file, brain, request):
    image = read_image(request.getfixturevalue("real_data") / file) if file else brain
    template = registration.downsample_image(mni.load_tissue_map("t1"))
    points = SOURCE.compute_coordinates()[brain.data.T > 400]
    expected_points = apply_affine(registration.find_transform(image, template), points)
    assert np.linalg.norm(expected_points - points, axis=1).mean() < 4
    for change in (
        build_affine((10, -5, 8), (20, -30, 15), 1.08),
        build_affine((-18, 0, 0), (100, 100, 50), 0.9),
    ):
        transform = registration.find_transform(
            image._replace(affine=change @ image.affine), template
        )
        assert (
            np.linalg.norm(apply_affine(transform @ change, points) - expected_points, axis=1).max()
            < 2
        )


def test_damaged_cache_entry_is_rebuilt(brain, expected_volume, tmp_path):
    paths = [save_image(tmp_path / "a.nii", *brain)]
    [entry] = preprocess_files(paths, SPACE, None).volumes.paths
    content = entry.read_bytes()
    entry.write_bytes(content[:9000] + bytes(len(content) - 9000))
    assert np.array_equal(
        preprocess_files(paths, SPACE, None).volumes[np.arange(1)][0], expected_volume
    )


@pytest.mark.parametrize(("count", "factor"), [(1, -30), (1, -0.5), (40, -1e6)])
def test_negative_outliers_do_not_rescale_scan(brain, expected_volume, tmp_path, count, factor):
    data = brain.data.copy()
    data[4, 5 : 5 + count, 4] = factor * data.max()
    path = save_image(tmp_path / "a.nii", data, brain.affine)
    np.testing.assert_allclose(preprocess_volume(path, SPACE, None), expected_volume, atol=2e-3)
    format_1_space = Space.from_arrays({"box": MNI_BOX, "shape": np.array(SPACE.grid.shape)})
    assert np.abs(preprocess_volume(path, format_1_space, None) - expected_volume).max() > 0.01


def test_negative_noise_is_not_clipped(brain, tmp_path):
    noise = np.random.default_rng(0).normal(0, 150, brain.data.shape)
    path = save_image(tmp_path / "a.nii", brain.data + noise, brain.affine)
    expected = preprocess_volume(path, SPACE._replace(clip_outliers=False), None)
    assert np.array_equal(preprocess_volume(path, SPACE, None), expected)


def check_against_training(training_paths, new_paths, space):
    training, new = (preprocess_files(paths, space, None) for paths in (training_paths, new_paths))
    reference = compute_median_thumbnail(training)
    threshold = compute_contrast_threshold(training, reference)
    return check_new_scans([path.name for path in new_paths], new, reference, space, threshold)


def test_new_scans_must_have_training_modality(brain, tmp_path):
    gray, white = (resample_image(mni.load_tissue_map(name), SOURCE) for name in ("gm", "wm"))
    pet = save_image(tmp_path / "pet.nii", *brain)
    t1 = save_image(tmp_path / "t1.nii", *SOURCE.build_image(0.6 * gray + white))
    # Another scanner: other tissue intensities, a bias field and noise.
    noise = np.random.default_rng(0).normal(0, 0.05, gray.shape)
    volume = (0.8 * gray + white) * np.linspace(0.8, 1.2, 43) + np.abs(noise)
    other_t1 = save_image(tmp_path / "other.nii", *SOURCE.build_image(volume))
    [error] = check_against_training([t1], [other_t1, pet], SPACE)
    assert error.startswith("pet.nii") and "another modality" in error
    assert "another modality" in check_against_training([pet], [t1], SPACE)[0]


@pytest.mark.parametrize("register", [False, True])
def test_real_t1_and_pet_scans_are_distinguished(real_data, register):
    t1, pet = sorted(real_data.glob("ixi/t1/*"))[:2], list(real_data.glob("fdg_template/*.nii"))
    space = choose_space(t1, VolumeOptions(shape=(20, 24, 20), register=register))
    [error] = check_against_training(t1[:1], t1[1:] + pet, space)
    assert error.startswith("TEMPLATE") and "another modality" in error
    [error] = check_against_training(pet, t1[:1], space)
    assert "another modality" in error and "`register`" not in error


def test_build_dataset_rejects_rescaled_copy():
    volumes = np.random.default_rng(0).random((4, 6, 6, 6))
    volumes[3] = 0.5 * volumes[0] + 0.1
    with pytest.raises(InputError, match=r"volumes\[0\] and volumes\[3\] are the same scan"):
        build_dataset(volumes, ["CN", "AD"] * 2)
