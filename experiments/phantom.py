"""`brainpace phantom`."""

from pathlib import Path

from absl import flags

import cl_ad
from brainpace.io.console import print_output

from .flags import PhantomOptions, read_settings


def run_command(flag_values: flags.FlagValues) -> None:
    """Write a synthetic cohort."""
    options = read_settings(PhantomOptions, flag_values)
    table_path = cl_ad.write_phantom(Path(options.out), options.subjects, options.seed)
    print_output(f"Wrote a SYNTHETIC cohort of {options.subjects} participants: {table_path}")
