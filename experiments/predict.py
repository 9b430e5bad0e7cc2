"""`brainpace predict`."""

from functools import partial
from pathlib import Path

import pandas as pd
from absl import flags

import brainpace
import cl_ad
import rvfl_plus
from brainpace.data.validation import print_cohort_summary
from brainpace.errors import require
from brainpace.io.console import print_output, print_table
from brainpace.prediction_files import check_output_path, get_report_directory
from brainpace.runs.directory import RunDirectory

from .flags import InputOptions, PredictOptions, read_settings

_MAIN_METRICS = ("balanced_accuracy", "auc", "mae")


def _format_intervals(table: pd.DataFrame, column: str) -> list[str]:
    return [
        f"{value:.3f} ({low:.3f} to {high:.3f})".replace(" (nan to nan)", "").replace("nan", "-")
        for value, low, high in table[[column, "low", "high"]].to_numpy()
    ]


def _print_validation(validation: brainpace.ExternalValidation) -> None:
    """Print every metric for all scans, and then two of them for each site and each contrast."""
    metrics = validation.metrics.assign(value=_format_intervals(validation.metrics, "value"))
    is_pooled = metrics["site"] == ""
    counts = f"{metrics['scans'][0]} scans of {metrics['participants'][0]} participants"
    qualifier = " on SYNTHETIC data" if validation.cohort.synthetic else ""
    print_table(
        metrics.loc[is_pooled, ["method", "metric", "value"]],
        f"External validation{qualifier}: {counts}, with 95 % intervals",
    )
    if metrics["site"].nunique() > 2:
        by_site = metrics[~is_pooled & metrics["metric"].isin(_MAIN_METRICS)]
        print_table(by_site[["method", "site", "scans", "metric", "value"]], "By site")
    differences = validation.differences[validation.differences["metric"].isin(_MAIN_METRICS)]
    if len(differences):
        print_table(
            differences[["method", "metric"]].assign(
                difference=_format_intervals(differences, "difference")
            ),
            f"Differences from {differences['baseline'].iloc[0]}",
        )


def run_command(flag_values: flags.FlagValues) -> None:
    """Write the predictions for new scans, and print the external validation."""
    inputs, options = (
        read_settings(InputOptions, flag_values),
        read_settings(PredictOptions, flag_values),
    )
    output_path = Path(options.out)
    check_output_path(output_path, has_validation=bool(inputs.cohort))
    study = RunDirectory(Path(options.run)).read_metadata().study
    require(study == "cnn" or not options.saliency, "`saliency` needs a run of brainpace cnn.")
    saliency_directory = output_path.with_name(f"{output_path.stem}_saliency")
    brainpace.setup()
    volumes = read_settings(cl_ad.VolumeOptions, flag_values)
    series = read_settings(rvfl_plus.ConnectivityOptions, flag_values)
    if study == "cnn":
        predict = partial(
            cl_ad.predict,
            first_axis=volumes.first_axis,
            channel_files=volumes.channel_files,
            saliency_directory=saliency_directory if options.saliency else None,
        )
    else:
        predict = partial(
            rvfl_plus.predict,
            matrix_kind=series.matrix_kind,
            repetition_time=series.repetition_time,
            roi_set=series.roi_set,
        )
    prediction = predict(
        options.run,
        inputs.data,
        inputs.cohort,
        options.method,
        options=read_settings(brainpace.CohortOptions, flag_values),
        different_people=options.different_people,
        prevalence=options.prevalence or None,
    )
    brainpace.write_prediction(prediction, output_path, report=options.report)
    print_cohort_summary(prediction.cohort)
    for note in prediction.notes:
        print_output(note)
    if prediction.external:
        _print_validation(prediction.external)
        print_output(f"External validation: {get_report_directory(output_path)}")
    if options.saliency:
        print_output(f"Saliency maps: {saliency_directory}")
    print_output(f"Predictions: {output_path}")
