"""A synthetic resting-state cohort, for the demo, the tests and the benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd

from brainpace.io.tables import write_csv

_NETWORK_COUNT = 6
_SITE_NAMES = "ABC"


def simulate(
    people: int = 120, regions: int = 40, effect: float = 0.25, seed: int = 0, first: int = 0
) -> tuple[list[np.ndarray], pd.DataFrame]:
    """Simulate time series from six networks at three sites. In patients, two are coupled.

    Args:
        people: Number of participants. Every second one is a patient.
        regions: Number of regions.
        effect: Coupling coefficient of the two networks in patients.
        seed: Seed of the atlas, the site effects and the participants.
        first: Number of the first participant, to draw a second cohort with the same atlas.

    Returns:
        One array of shape (time, regions) for each participant, and the cohort table with the
        columns participant_id, diagnosis, site, age and synthetic.

    Examples:
        >>> series, table = simulate(people=2, regions=8)
        >>> series[0].shape, list(table["diagnosis"])
        ((120, 8), ['control', 'autism'])
    """
    atlas_rng = np.random.default_rng(seed)
    loadings = np.eye(_NETWORK_COUNT)[np.arange(regions) % _NETWORK_COUNT]
    loadings += 0.25 * atlas_rng.normal(size=loadings.shape)
    site_effects = 0.1 * atlas_rng.normal(size=(len(_SITE_NAMES), *loadings.shape))
    series, records = [], []
    for index in range(first, first + people):
        rng = np.random.default_rng([seed, index + 1])
        is_patient, site_index = index % 2, index % len(_SITE_NAMES)
        networks = rng.normal(size=(120 + 20 * site_index, _NETWORK_COUNT))
        networks[:, 1] += is_patient * effect * networks[:, 0]
        mixing = loadings + site_effects[site_index] + 0.15 * rng.normal(size=loadings.shape)
        series.append(networks @ mixing.T + rng.normal(size=(len(networks), regions)))
        records.append(
            {
                "participant_id": f"sub-SYN{index:04d}",
                "diagnosis": ("control", "autism")[is_patient],
                "site": _SITE_NAMES[site_index],
                "age": round(rng.uniform(8, 30), 1),
                "synthetic": "yes",
            }
        )
    return series, pd.DataFrame(records)


def write_cohort(out: Path, series: list[np.ndarray], table: pd.DataFrame) -> Path:
    """Write a simulated cohort in the format of ABIDE's .1D files.

    Args:
        out: The output directory, created if necessary.
        series: One array of shape (time, regions) for each row of `table`.
        table: The cohort table, with a participant_id column.

    Returns:
        The path of the cohort table.
    """
    out.mkdir(parents=True, exist_ok=True)
    for name, scan in zip(table["participant_id"], series, strict=True):
        header = "\t".join(f"#{region + 1}" for region in range(scan.shape[1]))
        np.savetxt(out / f"{name}_synthetic.1D", scan, "%.6f", "\t", header=header, comments="")
    write_csv(out / "cohort.csv", table)
    return out / "cohort.csv"
