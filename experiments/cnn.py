"""`brainpace cnn`."""

from absl import flags

import cl_ad
from cl_ad.api import name_methods
from cl_ad.config import DEFAULT_METHODS
from cl_ad.data.loading import read_dataset

from .flags import CnnOptions
from .results_display import print_dataset
from .study_command import StudyCommand


def run_command(flag_values: flags.FlagValues) -> None:
    """Read the volumes, run the study, and show its results."""
    command = StudyCommand(flag_values)
    config, run = command.read(cl_ad.TrainConfig), command.run
    options = command.cohort_options, command.read(cl_ad.VolumeOptions)
    names = command.read(CnnOptions).methods
    names = (command.stored_methods or DEFAULT_METHODS) if names is None else names
    command.check(names, config, options)
    command.set_up_devices()
    name_methods(names, config, command.cohort_options.task == "regression")

    dataset = read_dataset(command.inputs.cohort, command.inputs.data, options)
    print_dataset(dataset)
    results = cl_ad.run_study(
        dataset,
        names,
        config=config,
        design=command.design,
        output_directory=run.out,
        execution=command.execution,
        contrast=run.contrast,
        tuning=command.tuning,
        explain=run.report,
    )
    command.show_results(results)
