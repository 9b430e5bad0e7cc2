import os
import tempfile
from importlib.util import cache_from_source
from pathlib import Path

import pytest
from hypothesis import settings
from jaxtyping import _import_hook, install_import_hook

import brainpace

# These modules' type annotations, array shapes included, are checked at every call.
SHAPE_CHECKED_MODULES = [
    "brainpace.data.cohort",
    "brainpace.data.duplicates",
    "brainpace.evaluation.confounds",
    "brainpace.evaluation.label_issues",
    "brainpace.evaluation.metrics",
    "brainpace.evaluation.probabilities",
    "brainpace.evaluation.splits",
    "brainpace.evaluation.statistics",
    "brainpace.pacing",
    "brainpace.self_paced",
    "cl_ad.curricula",
    "cl_ad.data.alignment",
    "cl_ad.data.covariates",
    "cl_ad.data.grid",
    "cl_ad.data.images",
    "cl_ad.data.intensity",
    "cl_ad.data.preprocessing",
    "cl_ad.data.volumes",
    "cl_ad.losses",
    "cl_ad.nn",
    "cl_ad.regression",
    "cl_ad.samples",
    "cl_ad.strategies",
    "cl_ad.training.augmentation",
    "cl_ad.training.epochs",
    "cl_ad.training.optimizer",
    "cl_ad.training.steps",
    "rvfl_plus.connectivity",
    "rvfl_plus.core",
    "rvfl_plus.data.bold",
    "rvfl_plus.data.feature_tables",
    "rvfl_plus.data.features",
    "rvfl_plus.data.inference",
    "rvfl_plus.data.matrix_files",
    "rvfl_plus.estimators.fit",
    "rvfl_plus.estimators.kernel",
    "rvfl_plus.pipeline",
]
# jaxtyping 0.3.11 overrides two importlib functions whose signatures changed in Python 3.15.
_source_to_code = _import_hook._JaxtypingLoader.source_to_code
_import_hook._JaxtypingLoader.source_to_code = lambda *args: _source_to_code(*args[:3])
_import_hook.cache_from_source = lambda path, _, **kwargs: cache_from_source(path, **kwargs)
install_import_hook(SHAPE_CHECKED_MODULES, "beartype.beartype")

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    # Parallel workers and subprocesses inherit this cache, and so share compiled code.
    if "BRAINPACE_CACHE" not in os.environ:
        cache_directory = tempfile.TemporaryDirectory()
        config.add_cleanup(cache_directory.cleanup)
        os.environ["BRAINPACE_CACHE"] = cache_directory.name
    brainpace.setup()


@pytest.fixture(scope="session")
def real_data():
    if "BRAINPACE_TEST_DATA" not in os.environ:
        pytest.skip("needs ABIDE and IXI in BRAINPACE_TEST_DATA")
    return Path(os.environ["BRAINPACE_TEST_DATA"]).resolve()


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process, checks its status and returns its output."""
    from brainpace_experiments.main import main

    def run(*arguments, status=0):
        actual_status = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert actual_status == status, output
        return output

    return run


@pytest.fixture(scope="session")
def pet(tmp_path_factory):
    """Flags for a synthetic PET cohort and a network that is quick to train."""
    from cl_ad.data.phantom import write_phantom

    table = write_phantom(tmp_path_factory.mktemp("pet") / "scans", subjects=24)
    size_flags = ["--shape", "12,16,12", "--widths", "4", "--dense", "8", "--folds", "3"]
    return ["cnn", "--cohort", table, "--data", table.parent, *size_flags]


@pytest.fixture(scope="session")
def fmri(tmp_path_factory):
    """Flags for a synthetic fMRI cohort."""
    from rvfl_plus.synthetic import simulate, write_cohort

    table = write_cohort(tmp_path_factory.mktemp("fmri"), *simulate(48, 16, effect=0.8))
    return ["rvfl", "--cohort", table, "--data", table.parent, "--folds", "3"]
