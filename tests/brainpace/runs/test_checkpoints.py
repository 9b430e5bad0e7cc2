import resource

import numpy as np
import pytest

from brainpace import InputError
from brainpace.runs import checkpoints

MODEL = {f"weights-{seed}": np.random.default_rng(seed).random(30_000) for seed in range(8)}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_save_model_on_full_disk_raises_one_error(tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Could not write .*model: .*File too large"):
            checkpoints.save_model(tmp_path / "model", MODEL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not caplog.records
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_truncated", [True, False])
def test_load_model_names_damaged_checkpoint(tmp_path, is_truncated):
    model = MODEL | {"no_features": np.zeros((3, 0), np.float32)}
    checkpoints.save_model(tmp_path / "model", model)
    np.testing.assert_equal(checkpoints.load_model(tmp_path / "model"), model)
    path = max(tmp_path.rglob("d/*"), key=lambda path: path.stat().st_size)
    content = path.read_bytes()
    path.write_bytes(content[:-5000] + (b"" if is_truncated else bytes(5000)))
    with pytest.raises(InputError, match="model is missing or damaged"):
        checkpoints.load_model(tmp_path / "model")
