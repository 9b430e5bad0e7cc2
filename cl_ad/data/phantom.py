"""A synthetic FDG-like cohort in MNI space. No voxel or score here comes from a patient."""

from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

from brainpace.errors import require
from brainpace.io.console import track_progress
from brainpace.io.tables import write_csv
from brainpace.runtime.threads import map_in_threads
from cl_ad.data import mni
from cl_ad.data.grid import Grid, Volume, resample_image

_GRID = Grid(np.array([[-84.0, -120.0, -66.0], [84.0, 84.0, 90.0]]), (52, 68, 56))
_VOXEL_MM = 3.0


class _ClassStatistics(NamedTuple):
    """The published cohort's statistics, as (mean, SD) where paired. Severity is our choice."""

    participant_count: int
    scan_count: int
    age: tuple[float, float]
    male_fraction: float
    mmse: tuple[float, float]
    severity: tuple[float, float]


_CLASS_STATISTICS = {
    "NC": _ClassStatistics(104, 365, (76.9, 4.8), 0.638, (29.1, 1.1), (0.0, 0.15)),
    "MCI": _ClassStatistics(207, 714, (76.0, 7.3), 0.662, (26.6, 3.2), (0.45, 0.2)),
    "AD": _ClassStatistics(95, 314, (76.5, 7.1), 0.599, (21.6, 4.4), (1.0, 0.22)),
}


def _sample_smooth_field(rng: np.random.Generator, scale_mm: float) -> Volume:
    field = ndimage.gaussian_filter(
        rng.standard_normal(_GRID.shape, np.float32), scale_mm / _VOXEL_MM
    )
    return field / field.std()


def _sample_diagnoses(subjects: int, rng: np.random.Generator) -> np.ndarray:
    ends = np.cumsum([statistics.participant_count for statistics in _CLASS_STATISTICS.values()])
    counts = np.diff(np.round(ends / ends[-1] * subjects).astype(int), prepend=0)
    return rng.permutation(np.repeat(list(_CLASS_STATISTICS), counts))


def write_phantom(out: Path, subjects: int = 406, seed: int = 0) -> Path:
    """Write a synthetic cohort: cohort.csv, and one NIfTI file for each visit.

    Args:
        out: A new or empty directory.
        subjects: The number of participants.
        seed: The seed of all random values.

    Returns:
        The path of the cohort table.
    """
    require(
        3 <= subjects <= 100_000 and seed >= 0,
        f"`subjects` must be in [3, 100000] and `seed` at least 0; got {subjects} and {seed}.",
    )
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"`out` {out} is not empty. Name a new directory.",
    )
    out.mkdir(parents=True, exist_ok=True)
    gray, white = (resample_image(mni.load_tissue_map(name), _GRID) for name in ("gm", "wm"))
    affected = np.exp(-0.5 * (mni.compute_region_distance(_GRID.compute_coordinates()) / 0.85) ** 4)
    voxels = np.indices(_GRID.shape, np.float32)
    diagnoses = _sample_diagnoses(subjects, np.random.default_rng(seed))

    def write_participant(participant_index: int) -> list[dict[str, object]]:
        rng = np.random.default_rng([seed, participant_index + 1])
        diagnosis = diagnoses[participant_index]
        statistics = _CLASS_STATISTICS[diagnosis]
        severity_score, age = rng.normal(), rng.normal(*statistics.age)
        sex = "M" if rng.random() < statistics.male_fraction else "F"
        uptake_pattern = np.exp(0.04 * _sample_smooth_field(rng, 12))
        warp = voxels + np.stack(
            [0.8 / _VOXEL_MM * _sample_smooth_field(rng, 15) for _ in range(3)]
        )
        cognition_score = -0.6 * severity_score + 0.7 * rng.normal()
        records: list[dict[str, object]] = []
        follow_up_probability = (statistics.scan_count / statistics.participant_count - 1) / 5
        mean_severity = statistics.severity[0] + statistics.severity[1] * severity_score
        for visit in range(1 + rng.binomial(5, follow_up_probability)):
            severity = mean_severity * (0.96 + 0.03 * visit)
            uptake = gray * uptake_pattern * (1 - 0.45 * severity * affected) + 0.25 * white
            coordinates = warp + rng.normal(0, 0.5 / _VOXEL_MM, (3, 1, 1, 1)).astype(np.float32)
            scan = ndimage.map_coordinates(uptake, coordinates, order=1)
            scan += 0.2 * np.sqrt(np.abs(scan)) * rng.standard_normal(scan.shape, np.float32)
            scan = ndimage.gaussian_filter(scan, rng.uniform(3.0, 3.6) / _VOXEL_MM).clip(0)
            ids = {
                "participant_id": f"sub-SYN{seed}n{participant_index:04d}",
                "session_id": f"ses-M{6 * visit:03d}",
            }
            image = nib.Nifti1Image(
                (scan.T * rng.uniform(800, 1600)).astype(np.int16), _GRID.affine
            )
            image.header["descrip"] = b"SYNTHETIC brainpace phantom"
            nib.save(image, out / f"{'_'.join(ids.values())}_desc-synthetic_pet.nii.gz")
            mmse = statistics.mmse[0] + statistics.mmse[1] * (cognition_score + 0.4 * rng.normal())
            records.append(
                ids
                | {"diagnosis": diagnosis, "MMSE": int(np.clip(round(mmse), 0, 30))}
                | {"age": round(age + visit / 2, 1), "sex": sex, "synthetic": "yes"}
            )
        return records

    all_records = track_progress(
        map_in_threads(write_participant, range(subjects)), "Synthetic participants", subjects
    )
    write_csv(
        out / "cohort.csv", pd.DataFrame([record for records in all_records for record in records])
    )
    return out / "cohort.csv"
