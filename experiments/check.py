"""`brainpace check`. It does not import JAX."""

from pathlib import Path

from absl import flags

from brainpace.data.dataset import Dataset
from brainpace.data.options import CohortOptions
from brainpace.data.validation import raise_validation_errors, require_positive_class
from brainpace.errors import InputError, format_as_flags
from brainpace.evaluation.confounds import compute_confound_scores
from brainpace.evaluation.design import Design
from brainpace.evaluation.splits import make_splits
from brainpace.io.console import print_output, print_table
from cl_ad.data import loading as volume_loading
from cl_ad.data.images import IMAGE_SUFFIXES
from cl_ad.data.options import VolumeOptions
from rvfl_plus.data import file_layouts
from rvfl_plus.data import loading as connectome_loading
from rvfl_plus.data.options import ConnectivityOptions

from .flags import CheckOptions, InputOptions, read_settings
from .results_display import print_dataset


def _read_dataset(flag_values: flags.FlagValues) -> Dataset:
    inputs, options = (
        read_settings(InputOptions, flag_values),
        read_settings(CohortOptions, flag_values),
    )
    scan_options = read_settings(ConnectivityOptions, flag_values)
    study = read_settings(CheckOptions, flag_values).study
    if study is None and not scan_options.atlas:
        has_matrices = file_layouts.holds_matrices(Path(inputs.data[0]), options, IMAGE_SUFFIXES)
        study = "rvfl" if has_matrices else "cnn"
    if study == "cnn":
        volume_options = read_settings(VolumeOptions, flag_values)
        return volume_loading.read_dataset(inputs.cohort, inputs.data, (options, volume_options))
    return connectome_loading.read_dataset(inputs.cohort, inputs.data, (options, scan_options))


def run_command(flag_values: flags.FlagValues) -> None:
    """Print the cohort, the no-scan baselines and every validation error."""
    dataset = _read_dataset(flag_values)
    cohort = dataset.cohort
    print_dataset(dataset)
    try:
        scores = compute_confound_scores(cohort, make_splits(cohort, Design(repeats=3)))
        if len(scores):
            chance = "" if cohort.is_regression else "; chance AUC 0.5"
            title = f"What predicts the label with no scan (3 x 5 folds{chance})"
            print_table(scores.round(3), title)
        require_positive_class(cohort)
    except InputError as error:
        print_output(format_as_flags(f"Before training: {error}"))
    raise_validation_errors(dataset.list_errors(), None)
    print_output("No problems found in the table or the files.")
