"""What both studies share: cohorts, splits, pacing, metrics, statistics, runs and reports."""

# Resolved on first use, so that `--help` never imports JAX. Python 3.12 imports them eagerly.
__lazy_modules__ = [
    "brainpace",
    "brainpace.data.options",
    "brainpace.errors",
    "brainpace.evaluation.design",
    "brainpace.evaluation.metadata",
    "brainpace.evaluation.results",
    "brainpace.evaluation.statistics",
    "brainpace.execution.options",
    "brainpace.flags",
    "brainpace.prediction_files",
    "brainpace.report",
    "brainpace.runs.directory",
    "brainpace.runs.external_validation",
    "brainpace.runs.prediction",
    "brainpace.runtime.devices",
]

from brainpace import pacing, self_paced
from brainpace.data.options import CohortOptions
from brainpace.errors import InputError, JobError, NumericalError
from brainpace.evaluation.design import Design, Tuning
from brainpace.evaluation.metadata import RunMetadata
from brainpace.evaluation.results import Results
from brainpace.evaluation.statistics import compare_methods
from brainpace.execution.options import Execution
from brainpace.flags import define_flags
from brainpace.prediction_files import write_prediction
from brainpace.report import write_report
from brainpace.runs.directory import open_run
from brainpace.runs.external_validation import ExternalValidation
from brainpace.runs.prediction import Prediction
from brainpace.runtime.devices import setup

__all__ = [
    "CohortOptions",
    "Design",
    "Execution",
    "ExternalValidation",
    "InputError",
    "JobError",
    "NumericalError",
    "Prediction",
    "Results",
    "RunMetadata",
    "Tuning",
    "compare_methods",
    "define_flags",
    "open_run",
    "pacing",
    "self_paced",
    "setup",
    "write_prediction",
    "write_report",
]
