"""The files of `predict`: a CSV file, and beside it a directory for an external validation."""

import re
from pathlib import Path

import brainpace.report
from brainpace.data.dataset import PathLike
from brainpace.errors import require
from brainpace.io.tables import write_csv
from brainpace.runs.output_directory import check_output_directory, write_manifest
from brainpace.runs.prediction import Prediction

_HEADER = re.compile(rb"participant_id,session_id,predicted(\n|,p_|,label,in_training|,method\n)")
_MANIFEST_NAME = "validation.json"


def get_report_directory(output_path: Path) -> Path:
    """Return the directory for the external validation that belongs to a CSV file."""
    return output_path.with_name(f"{output_path.stem}_report")


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is absent, empty, or a file of earlier predictions."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(100)
    return not start or bool(_HEADER.match(start))


def check_output_path(output_path: Path, has_validation: bool) -> None:
    """Raise `InputError` if `write_prediction` would replace anything but its earlier output."""
    require(
        _is_replaceable(output_path),
        f"{output_path} holds something other than predictions. Name a new file in `output_path`.",
    )
    if has_validation:
        check_output_directory(get_report_directory(output_path), _MANIFEST_NAME)


def write_prediction(
    prediction: Prediction, output_path: PathLike, *, report: bool = True
) -> Path | None:
    """Save predictions, and their external validation if they have one.

    For NAME.csv, the validation goes to the directory NAME_report: metrics.csv, differences.csv,
    validation.json and report.html.

    Args:
        prediction: The result of `cl_ad.predict` or `rvfl_plus.predict`.
        output_path: The CSV file for `prediction.table`.
        report: Whether to write report.html.

    Returns:
        The validation's directory; None if the scans have no labels.

    Raises:
        InputError: If the file or the directory holds anything but earlier output of this function.
    """
    path, validation = Path(output_path), prediction.external
    check_output_path(path, validation is not None)
    write_csv(path, prediction.table)
    if validation is None:
        return None
    directory, run = get_report_directory(path), validation.run
    manifest = {
        "run": str(Path(run.directory or "").resolve()),
        "run_fingerprint": run.metadata.fingerprint,
        "predictions": path.name,
        "models": dict(validation.models),
        "synthetic": run.metadata.synthetic or validation.cohort.synthetic,
        "notes": validation.notes,
    }
    write_manifest(directory / _MANIFEST_NAME, manifest)
    (directory / "report.html").unlink(missing_ok=True)  # It would show earlier data.
    write_csv(directory / "metrics.csv", validation.metrics)
    write_csv(directory / "differences.csv", validation.differences)
    if report:
        brainpace.report.write_validation_report(validation, directory)
    return directory
