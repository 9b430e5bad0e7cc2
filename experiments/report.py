"""`brainpace report`. It needs only the run directories, and does not import JAX."""

from pathlib import Path

from absl import flags

import brainpace
from brainpace.io.console import print_output
from brainpace.report.combination import combine_runs, name_runs
from brainpace.runs.directory import RunDirectory

from .flags import ReportOptions, read_settings
from .results_display import print_results


def run_command(flag_values: flags.FlagValues) -> None:
    """Rewrite the tables and the report of a run, or compare several runs."""
    options = read_settings(ReportOptions, flag_values)
    first, *others = (RunDirectory(Path(path)) for path in options.run)
    if others or options.out:
        runs = [directory.read_results() for directory in (first, *others)]
    else:
        first.read_metadata()  # Refuses another directory before a lock file is created in it.
        runs = [first.write_tables()]
    path = brainpace.write_report(runs, options.out, contrast=options.contrast or None)
    print_results(combine_runs(name_runs(runs)) if len(runs) > 1 else runs[0])
    print_output(f"Report: {path}")
