"""`brainpace fit`."""

from pathlib import Path

from absl import flags

import brainpace
import cl_ad.api
import rvfl_plus.api
from brainpace.io.console import print_output
from brainpace.runs.directory import RunDirectory
from brainpace.runs.stored_run import StoredRun

from .flags import FitOptions, InputOptions, read_settings


def run_command(flag_values: flags.FlagValues) -> None:
    """Train the final model of one method."""
    options = read_settings(FitOptions, flag_values)
    inputs = read_settings(InputOptions, flag_values)
    execution = read_settings(brainpace.Execution, flag_values)
    study = RunDirectory(Path(options.run)).read_metadata().study
    brainpace.setup(
        execution.cpu_devices, execution.coordinator, execution.hosts, execution.host_index
    )
    api = cl_ad.api if study == "cnn" else rvfl_plus.api
    run = StoredRun(options.run, study, options.method)
    dataset = api.read_run_dataset(run, inputs.cohort, inputs.data)
    api.fit_final_model(options.run, options.method, dataset=dataset, execution=execution)
    print_output(
        f"{run.method} has a final model, trained on {len(dataset)} scans. predict uses it."
    )
