"""`brainpace export`."""

from pathlib import Path

from absl import flags

import brainpace
import cl_ad
import rvfl_plus
from brainpace.io.console import print_output
from brainpace.runs.directory import RunDirectory

from .flags import ExportOptions, read_settings


def run_command(flag_values: flags.FlagValues) -> None:
    """Write the final model of one method, and its description."""
    options = read_settings(ExportOptions, flag_values)
    study = RunDirectory(Path(options.run)).read_metadata().study
    brainpace.setup()
    path = (cl_ad if study == "cnn" else rvfl_plus).export_model(
        options.run, options.out, options.method, prevalence=options.prevalence or None
    )
    print_output(f"Function: {path}")
    print_output(f"Its inputs, preprocessing and outputs: {path.with_suffix('.json')}")
