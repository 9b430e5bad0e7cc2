"""Peak memory at ten times the typical cohort size. It needs 15 GB of disk."""

import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from timing import build_input_flags, format_duration, format_megabytes, format_row, run_brainpace

from cl_ad.data import mni
from cl_ad.data.grid import MNI_BOX, Grid, resample_image
from rvfl_plus.synthetic import simulate


def write_volumes(directory, count):
    """Write small files. Memory use depends on the preprocessed shape only."""
    grid, rng = Grid(MNI_BOX, (24, 30, 24)), np.random.default_rng(0)
    gray_matter = resample_image(mni.load_tissue_map("gm"), grid)
    for index in range(count):
        volume = gray_matter * rng.uniform(0.8, 1.2, gray_matter.shape)
        nib.save(nib.Nifti1Image(*grid.build_image(volume)), directory / f"sub-{index}.nii")


def write_time_series(directory, count):
    """Write time series of 200 regions."""
    for start in range(0, count, 1000):
        for index, series in enumerate(simulate(1000, 200, first=start)[0], start):
            np.save(directory / f"sub-{index}.npy", series.astype(np.float16))


def measure_peak_memory(work, write_scans, count, flags):
    """Return the row for one fold of a command on `count` scans."""
    with tempfile.TemporaryDirectory() as name:
        directory, table, ids = Path(name), Path(name) / "cohort.csv", np.arange(count)
        write_scans(directory, count)
        cohort = pd.DataFrame({"participant_id": ids, "label": ids % 2, "synthetic": "yes"})
        cohort.to_csv(table, index=False)
        run_flags = "--fold", 0, "--noreport", "--out", directory / "run"
        usage = run_brainpace(*flags, *build_input_flags(table), *run_flags)
    work = f"Peak memory, one fold of {count:,} {work} ({format_duration(usage.seconds)})"
    return format_row(work, usage.memory, format_value=format_megabytes)


def generate_rows(quick):
    """Yield this group's rows."""
    flags = "cnn", "--methods", "simple", "--shape", "40,98,98", "--epochs", 1
    yield measure_peak_memory("volumes of 40x98x98, one epoch", write_volumes, 14_000, flags)
    work, flags = "connectomes of 200 regions, `rvfl`", ("rvfl", "--methods", "rvfl")
    yield measure_peak_memory(work, write_time_series, 10_000, flags)
