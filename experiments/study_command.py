"""What the commands `cnn` and `rvfl` share."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from absl import flags

import brainpace
from brainpace.evaluation.results import Results
from brainpace.execution.study_run import RunRequest
from brainpace.flags import SettingsFlags
from brainpace.io.console import print_output
from brainpace.runs.directory import RunDirectory
from brainpace.runtime.devices import is_primary_host
from brainpace.settings import Settings

from .flags import InputOptions, RunOptions, read_settings
from .results_display import print_results


class StudyCommand:
    """The flags that both studies take, as settings."""

    def __init__(self, flag_values: flags.FlagValues) -> None:
        self._flag_values = flag_values
        self.run = read_settings(RunOptions, flag_values)
        directory = RunDirectory(Path(self.run.out))
        self._stored = directory.read_metadata() if directory.has_run else None
        self.inputs = self.read(InputOptions)
        self.cohort_options = self.read(brainpace.CohortOptions)
        self.design = self.read(brainpace.Design)
        self.tuning = self.read(brainpace.Tuning)
        self.execution = self.read(brainpace.Execution)

    @property
    def stored_methods(self) -> tuple[str, ...] | None:
        """The built-in methods of a format-1 run, whose default methods may differ from today's."""
        if self._stored is None or self._stored.format > 1:
            return None
        return tuple(name for name in self._stored.methods if ":" not in name) or None

    def read[S: Settings](self, settings_class: type[S]) -> S:
        """Build settings from the flags. A stored run keeps the defaults that it started with."""
        defaults = self._stored.get_format_defaults(settings_class) if self._stored else None
        return SettingsFlags(settings_class, self._flag_values).read(defaults)

    def check(self, methods: Iterable[str], config: Settings, options: Sequence[Settings]) -> None:
        """Refuse invalid flags before any scan is read."""
        settings = config, self.design, self.execution
        names = {name: name for name in methods}
        RunRequest(names, *settings, self.run.out, self.run.contrast, self.tuning).check(options)

    def set_up_devices(self) -> None:
        """Configure JAX. It must precede every computation, in a user's module too."""
        execution = self.execution
        brainpace.setup(
            execution.cpu_devices, execution.coordinator, execution.hosts, execution.host_index
        )

    def show_results(self, results: Results) -> None:
        """Print the results, and write the report if it was requested."""
        if not is_primary_host():
            return
        print_results(results)
        if self.run.report:
            print_output(f"Report: {brainpace.write_report(results)}")
