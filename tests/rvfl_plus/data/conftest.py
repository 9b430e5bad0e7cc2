import numpy as np
import pytest

from brainpace import CohortOptions
from rvfl_plus import ConnectivityOptions
from rvfl_plus.data.loading import read_dataset


@pytest.fixture
def write_scans(tmp_path):
    """Return a function that calls `save(path, scan)` for each scan, under tmp_path / "scans"."""

    def write(pattern, save, scans):
        for index, scan in enumerate(scans):
            path = tmp_path / "scans" / pattern.format(index)
            path.parent.mkdir(parents=True, exist_ok=True)
            save(path, scan)

    return write


@pytest.fixture
def read_scans(tmp_path):
    """Return a function that reads `data` for participants 0 to 39, whose classes alternate."""
    rows = [f"{index},{('CN', 'AD')[index % 2]}" for index in range(40)]
    (tmp_path / "cohort.csv").write_text("\n".join(["id,dx", *rows]))

    def read(*data, files=(), **options):
        paths = [tmp_path / name for name in data or ["scans"]]
        settings = CohortOptions(files=files), ConnectivityOptions(**options)
        return read_dataset(tmp_path / "cohort.csv", paths, settings)

    return read


@pytest.fixture
def read_features(read_scans):
    """Like `read_scans`, but validate and return the first view's features in numeric ID order."""

    def read(*data, **options):
        dataset = read_scans(*data, **options)
        dataset.validate()
        features = dataset.blocks[0].features
        order = np.argsort(dataset.cohort.scans["participant_id"].astype(int))
        return (features if isinstance(features, np.ndarray) else np.load(features))[order]

    return read
