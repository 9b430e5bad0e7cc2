"""Channels and intensity scaling, from files."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import save_image

import cl_ad
from brainpace import InputError
from cl_ad import VolumeOptions
from cl_ad.data import mni
from cl_ad.data.grid import MNI_BOX, Grid, resample_image
from cl_ad.data.loading import get_input_shape, read_dataset

GRID = Grid(MNI_BOX, (16, 20, 16))
VISITS = [(participant, visit) for participant in range(1, 4) for visit in ("M00", "M12")]
# In voxels of GRID: the reference region, and a second region of the atlas.
REGION, OTHER_REGION = np.s_[3:7, 6:12, 5:11], np.s_[9:11, 6:12, 5:11]


def get_path(root, kind, participant, visit):
    suffix = {"pet": "trc-18FFDG_pet", "anat": "T1w"}[kind]
    return root / kind / f"sub-0{participant}_ses-{visit}_{suffix}.nii"


def load_channels(root, kinds=("pet", "anat"), **options):
    directories = [root / kind for kind in kinds]
    return cl_ad.load_dataset(
        root / "cohort.csv", directories, VolumeOptions(GRID.shape, **options)
    )


def read_all(dataset):
    return dataset.volumes[np.arange(len(dataset))].astype(float)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Synthetic PET and MRI of each visit, and the PET volumes."""
    root, rng, pet_volumes = tmp_path_factory.mktemp("channels"), np.random.default_rng(0), []
    gray, white = (resample_image(mni.load_tissue_map(name), GRID) for name in ("gm", "wm"))
    for index, key in enumerate(VISITS):
        noise = rng.normal(1, 0.02, (2, *GRID.shape))
        pet_volumes.append((1.5 + 0.2 * index) * (gray + 0.25 * white) * noise[0])
        save_image(get_path(root, "pet", *key), *GRID.build_image(pet_volumes[-1]))
        anatomy = 900 * (0.4 * gray + white) * noise[1]
        save_image(get_path(root, "anat", *key), *GRID.build_image(anatomy))
    atlas = np.zeros(GRID.shape)
    atlas[REGION], atlas[OTHER_REGION] = 7, 8
    save_image(root / "atlas.nii", *GRID.build_image(atlas))
    rows = [(f"sub-0{p}", f"ses-{visit}", ["CN", "AD"][p % 2]) for p, visit in VISITS]
    table = pd.DataFrame(rows, columns=["participant_id", "session_id", "diagnosis"])
    table.to_csv(root / "cohort.csv", index=False)
    return root, np.array(pet_volumes)


@pytest.fixture
def root(written, tmp_path):
    """A copy of the files, which a test may change."""
    return shutil.copytree(written[0], tmp_path / "scans")


def test_channels_are_paired_by_participant_and_visit(root):
    pet, anatomy = (read_all(load_channels(root, [kind])) for kind in ("pet", "anat"))
    get_path(root, "pet", 1, "M00").unlink()
    get_path(root, "anat", 2, "M12").unlink()
    dataset = load_channels(root)
    assert np.array_equal(read_all(dataset), np.stack([pet, anatomy], 1)[[1, 2, 4, 5]])
    assert (dataset.cohort.left_out["reason"] == "no file in another source").sum() == 2
    assert get_input_shape(dataset.build_reference()) == (2, *GRID.shape)


def test_channel_files_separates_channels_of_one_directory(root):
    (root / "atlas.nii").unlink()
    dataset = load_channels(root, [".", "."], channel_files=("_pet", "T1w"))
    assert np.array_equal(read_all(dataset), read_all(load_channels(root)))
    new = read_dataset(root / "cohort.csv", [root, root], None, dataset.build_reference())
    assert np.array_equal(read_all(new), read_all(dataset))
    with pytest.raises(InputError, match="is in two `data`"):
        load_channels(root, [".", "anat"])


def test_copy_in_second_channel_is_refused(root):
    shutil.copy(get_path(root, "anat", 1, "M00"), get_path(root, "anat", 3, "M12"))
    with pytest.raises(InputError, match=r"T1w.nii are the same scan under two IDs"):
        load_channels(root)


def test_new_scans_need_the_channels_of_the_run_in_order(root):
    table, reference = root / "cohort.csv", load_channels(root).build_reference()
    with pytest.raises(InputError, match="each of its 2 channels"):
        read_dataset(table, root / "pet", None, reference)
    swapped = read_dataset(table, [root / "anat", root / "pet"], None, reference)
    assert len(swapped.read_errors) == 2 * len(VISITS)


def test_intensity_none_keeps_units_of_its_channel_only(root, written):
    scaled, volumes = (
        read_all(load_channels(root)),
        read_all(load_channels(root, intensity=("none", "range"))),
    )
    np.testing.assert_allclose(volumes[:, 0], written[1], atol=2e-3)
    assert np.array_equal(volumes[:, 1], scaled[:, 1])


def test_intensity_reference_divides_by_the_mean_of_the_region(root, written):
    def load_ratios(labels):
        options = {"reference_region": root / "atlas.nii", "reference_labels": labels}
        return load_channels(root, ["pet"], intensity="reference", **options)

    # The second call would get the first one's volumes if the cache ignored the region.
    for label, region in ((7, REGION), (8, OTHER_REGION)):
        dataset, expected = load_ratios([label]), [v / v[region].mean() for v in written[1]]
        np.testing.assert_allclose(read_all(dataset), expected, rtol=1e-3, atol=1e-4)
    (root / "atlas.nii").unlink()
    new = read_dataset(None, root / "pet", None, dataset.build_reference())
    assert np.array_equal(read_all(new), read_all(dataset))


@pytest.mark.parametrize(
    ("factor", "message"), [(1e3, "Convert it to their unit"), (1e6, "largest value")]
)
def test_intensity_none_refuses_another_unit(root, written, factor, message):
    reference = load_channels(root, ["pet"], intensity="none").build_reference()
    save_image(get_path(root, "pet", 1, "M00"), *GRID.build_image(factor * written[1][0]))
    with pytest.raises(InputError, match=message):
        load_channels(root, ["pet"], intensity="none")
    assert message in read_dataset(None, root / "pet", None, reference).read_errors[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intensity": ("none", "none", "range")}, "one for each of the 2 `data`"),
        ({"intensity": "reference"}, "needs a `reference_region`"),
        ({"reference_region": "atlas.nii"}, 'need `intensity="reference"`'),
        ({"channel_files": "pet"}, "one text for each of the 2 `data`"),
    ],
)
def test_invalid_channel_options_are_refused(written, options, message):
    with pytest.raises(InputError, match=message):
        load_channels(written[0], **options)


@pytest.mark.parametrize(("offset_mm", "message"), [(0, "must be positive"), (-30, "covers only")])
def test_reference_region_outside_the_brain_is_refused(root, offset_mm, message):
    corner = Grid(MNI_BOX[0] + offset_mm + np.array([[6.0], [18.0]]), (2, 2, 2))
    save_image(root / "atlas.nii", *corner.build_image(np.arange(8).reshape(2, 2, 2)))
    with pytest.raises(InputError, match=message):
        load_channels(root, intensity="reference", reference_region=root / "atlas.nii")
