"""`brainpace rvfl`."""

from pathlib import Path

from absl import flags

import brainpace
import rvfl_plus
from rvfl_plus.api import adapt_config, name_methods
from rvfl_plus.data.loading import read_dataset

from .flags import RvflOptions
from .results_display import print_dataset
from .study_command import StudyCommand


def run_command(flag_values: flags.FlagValues) -> None:
    """Read the connectomes, run the study, and show its results."""
    command = StudyCommand(flag_values)
    inputs, run, study = command.inputs, command.run, command.read(RvflOptions)
    is_feature_table = all(Path(path).is_file() for path in inputs.data)
    config = adapt_config(command.read(rvfl_plus.PipelineConfig), is_feature_table)
    options = command.cohort_options, command.read(rvfl_plus.ConnectivityOptions)
    methods = name_methods(study.methods, config, bool(study.privileged))
    command.check(methods, config, options)
    brainpace.setup(command.execution.cpu_devices)

    dataset = read_dataset(inputs.cohort, inputs.data, options, study.privileged)
    print_dataset(dataset)
    results = rvfl_plus.run_study(
        dataset,
        list(methods),
        config=config,
        design=command.design,
        output_directory=run.out,
        execution=command.execution,
        contrast=run.contrast,
        tuning=command.tuning,
        permutations=study.permutations,
        explain=run.report,
    )
    command.show_results(results)
