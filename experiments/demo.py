"""`brainpace demo`: both studies on small synthetic cohorts, the first with wrong labels."""

import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

from absl import flags

import brainpace
import cl_ad
from brainpace.errors import require
from brainpace.io.console import print_output
from brainpace.report.page import build_run_content
from rvfl_plus import synthetic

from . import cnn, rvfl
from .flags import DemoOptions, parse_command_flags, read_settings

# The size was chosen for its cost, on seeds 100 and 101. The demo uses seed 0.
_PARTICIPANT_COUNT = 80
_CNN_FLAGS = (
    "--methods=simple,robust_spl --classes=AD,NC --label_noise=0.25 --shape=16,22,16 --epochs=40"
)


def _write_cohort(directory: Path, write: Callable[[Path], object]) -> list[str]:
    """Write a cohort atomically, so that an interrupted demo can resume. Return its flags."""
    if not directory.exists():
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            write(Path(temporary_directory) / "cohort")
            (Path(temporary_directory) / "cohort").rename(directory)
    return [f"--cohort={directory / 'cohort.csv'}", f"--data={directory}"]


def run_command(flag_values: flags.FlagValues) -> None:
    """Write two synthetic cohorts, and run a study on each."""
    root = Path(read_settings(DemoOptions, flag_values).out)
    require(not root.is_file(), f"--out {root} is a file. Name a directory.")
    root.mkdir(parents=True, exist_ok=True)
    print_output("1. A 3D-CNN on synthetic PET, with 25 % wrong training labels\n")
    inputs = _write_cohort(
        root / "synthetic-pet", lambda path: cl_ad.write_phantom(path, _PARTICIPANT_COUNT)
    )
    arguments = [*inputs, *_CNN_FLAGS.split(), f"--out={root / 'cnn'}"]
    cnn.run_command(parse_command_flags("cnn", arguments))
    print_output("\n2. The self-paced RVFL+ cascade, on synthetic fMRI\n")
    inputs = _write_cohort(
        root / "synthetic-fmri", lambda path: synthetic.write_cohort(path, *synthetic.simulate())
    )
    rvfl.run_command(parse_command_flags("rvfl", [*inputs, f"--out={root / 'rvfl'}"]))
    print_output(f"\nThe summary of {root / 'cnn' / 'report.html'} (SYNTHETIC data):")
    for paragraph in build_run_content(brainpace.open_run(root / "cnn"), "", None).summary:
        print_output("\n" + textwrap.fill(paragraph, 80))
