"""The flags of each command. All of them are fields of settings classes."""

from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from absl import flags

import cl_ad.config as cnn
import rvfl_plus.config as rvfl
from brainpace.data.options import CohortOptions
from brainpace.errors import require
from brainpace.evaluation.design import Design, Tuning
from brainpace.execution.options import Execution
from brainpace.flags import SettingsFlags, define_flags
from brainpace.settings import Settings, define_setting, range_from
from cl_ad.data.options import VolumeOptions
from rvfl_plus.data.options import ConnectivityOptions


def _define_methods(
    names: tuple[str, ...], defaults: tuple[str, ...], others: str
) -> tuple[str, ...] | None:
    text = f"Any of {', '.join(names)}, and {others}. By default, {','.join(defaults)}."
    return define_setting(None, text)


def _define_prevalence() -> tuple[float, ...]:
    return define_setting(
        (),
        "Calibrate the probabilities to this fraction of patients, or to these fractions of the "
        "run's classes in order. By default, to those of the training set.",
        within=(0, 1),
    )


@dataclass(frozen=True)
class InputOptions(Settings):
    """The input files."""

    cohort: tuple[str, ...] = define_setting(
        (), "The cohort table. Several are joined by participant and visit.", repeat=True
    )
    data: tuple[str, ...] = define_setting(
        (),
        "The directory of scans. Repeat it for the channels of volumes, or for several connectomes "
        "and feature tables.",
        repeat=True,
    )


@dataclass(frozen=True)
class RunOptions(Settings):
    """The run."""

    out: str = define_setting("", "The run directory. The same command resumes it.")
    recipe: Literal["default", "paper"] = define_setting(
        "default", "With paper, the published protocol supplies the flags that are not given."
    )
    contrast: tuple[str, ...] = define_setting((), "The two methods of the primary contrast.")
    report: bool = define_setting(True, "Write report.html and the explanations.")


@dataclass(frozen=True)
class CnnOptions(Settings):
    """The methods."""

    methods: tuple[str, ...] | None = _define_methods(
        cnn.METHODS, cnn.DEFAULT_METHODS, "random_pace@NAME or your own MODULE:NAME"
    )


@dataclass(frozen=True)
class RvflOptions(Settings):
    """The methods."""

    methods: tuple[str, ...] | None = _define_methods(
        rvfl.METHODS, rvfl.DEFAULT_METHODS, "cmc_LxC for L layers of C columns"
    )
    privileged: str = define_setting(
        "",
        "Table columns, or a directory of scans, to use in training only. It adds rvfl_plus to "
        "the default methods.",
    )
    permutations: int = define_setting(
        0, "Test against this many label permutations.", within=range_from(0)
    )


@dataclass(frozen=True)
class CheckOptions(Settings):
    """The check."""

    study: Literal["cnn", "rvfl"] | None = define_setting(
        None, "The study to read the files for. By default, it is inferred from them."
    )


@dataclass(frozen=True)
class PredictOptions(Settings):
    """The prediction."""

    run: str = define_setting("", "The run directory.")
    out: str = define_setting(
        "", "The CSV file for the predictions. NAME.csv has its external validation in NAME_report."
    )
    method: tuple[str, ...] = define_setting((), "One method or several. By default, the best.")
    report: bool = define_setting(True, "Write report.html for an external validation.")
    different_people: bool = define_setting(
        False, "IDs that also occur in the run belong to other participants."
    )
    prevalence: tuple[float, ...] = _define_prevalence()
    saliency: bool = define_setting(
        False, "For volumes, write a NIfTI map for each scan. NAME.csv has them in NAME_saliency."
    )


@dataclass(frozen=True)
class ExportOptions(Settings):
    """The export."""

    run: str = define_setting("", "The run directory.")
    out: str = define_setting("", "The directory for model.jax and model.json.")
    method: str | None = define_setting(None, "The method. By default, the run's best.")
    prevalence: tuple[float, ...] = _define_prevalence()


@dataclass(frozen=True)
class FitOptions(Settings):
    """The final model."""

    run: str = define_setting("", "The run directory. Give `cohort` and `data` if its files moved.")
    method: str | None = define_setting(None, "The method. By default, the run's best.")


@dataclass(frozen=True)
class ReportOptions(Settings):
    """The report."""

    run: tuple[str, ...] = define_setting(
        (), "The run directory. Several runs on the same splits are compared.", repeat=True
    )
    out: str | None = define_setting(
        None, "The directory for the report. By default the run's own; several runs need one."
    )
    contrast: tuple[str, ...] = define_setting(
        (), "The two methods to contrast. Among several runs, each is named RUN/METHOD."
    )


@dataclass(frozen=True)
class PhantomOptions(Settings):
    """The synthetic cohort."""

    out: str = define_setting("", "A new directory.")
    subjects: int = define_setting(406, "Number of participants.", within=(3, 100_000))
    seed: int = define_setting(0, "The random seed.", within=range_from(0))


@dataclass(frozen=True)
class DemoOptions(Settings):
    """The demo."""

    out: str = define_setting("brainpace-demo", "The directory for the cohorts and the runs.")


class Command(NamedTuple):
    """A command's description, its flags, and which of them are required or left out."""

    description: str
    settings_classes: tuple[type[Settings], ...]
    required: tuple[str, ...] = ()
    omitted: frozenset[str] = frozenset()


_STUDY_FLAGS = InputOptions, RunOptions, CohortOptions, Design, Tuning, Execution
COMMANDS = {
    "demo": Command("Run both studies on small synthetic cohorts.", (DemoOptions,)),
    "check": Command(
        "Read a cohort, list every problem, and train nothing.",
        (InputOptions, CheckOptions, CohortOptions, VolumeOptions, ConnectivityOptions),
        ("cohort", "data"),
    ),
    "cnn": Command(
        "Compare curricula for a 3D-CNN on volumes.",
        (*_STUDY_FLAGS, CnnOptions, cnn.TrainConfig, VolumeOptions),
        ("cohort", "data", "out"),
    ),
    "rvfl": Command(
        "Compare RVFL+ cascades on connectomes.",
        (*_STUDY_FLAGS, RvflOptions, rvfl.PipelineConfig, ConnectivityOptions),
        ("cohort", "data", "out"),
    ),
    "fit": Command(
        "Train one method of a run on all participants.",
        (FitOptions, InputOptions, Execution),
        ("run",),
    ),
    "predict": Command(
        "Apply a run's models to new scans, and score them if there are labels.",
        (InputOptions, PredictOptions, CohortOptions, VolumeOptions, ConnectivityOptions),
        ("run", "data", "out"),
        # The run determines these.
        frozenset(
            {
                "positive",
                "task",
                *(s.name for s in fields(VolumeOptions) + fields(ConnectivityOptions)),
            }
        )
        - {"first_axis", "channel_files", "matrix_kind", "repetition_time", "roi_set"},
    ),
    "export": Command(
        "Write a final model that runs without brainpace.", (ExportOptions,), ("run", "out")
    ),
    "report": Command(
        "Write a run's tables and report again, finished or not.", (ReportOptions,), ("run",)
    ),
    "phantom": Command("Write a synthetic FDG-like cohort.", (PhantomOptions,), ("out",)),
}


def define_command_flags(command: str, flag_values: flags.FlagValues) -> None:
    """Define the flags of `command`, one of `COMMANDS`, in `flag_values`."""
    for settings_class in COMMANDS[command].settings_classes:
        names = {setting.name for setting in fields(settings_class)} - COMMANDS[command].omitted
        define_flags(settings_class, flag_values, names=names)


def parse_command_flags(command: str, arguments: list[str]) -> flags.FlagValues:
    """Parse the `arguments` that follow `command`.

    Raises:
        absl.flags.Error: If a flag is unknown or malformed.
        InputError: If a required flag is missing, or an argument belongs to no flag.
    """
    flag_values = flags.FlagValues()
    define_command_flags(command, flag_values)
    joined: list[str] = []
    for argument in arguments:
        # absl takes the value of a boolean flag only after "=".
        previous = joined[-1].removeprefix("--") if joined else ""
        follows_boolean = previous in flag_values and flag_values[previous].boolean
        if follows_boolean and argument.lower() in ("true", "false", "1", "0"):
            argument = f"{joined.pop()}={argument}"
        joined.append(argument)
    positional = flag_values([command, *joined])[1:]
    require(not positional, f"{' '.join(positional)}: this is not the value of any flag.")
    missing = [f"--{name}" for name in COMMANDS[command].required if not flag_values[name].value]
    require(not missing, f"{command} needs {', '.join(missing)}.")
    return flag_values


def read_settings[S: Settings](settings_class: type[S], flag_values: flags.FlagValues) -> S:
    """Build `settings_class` from the parsed flags."""
    return SettingsFlags(settings_class, flag_values).value
