"""The training callback of a job in a run directory: resume state and TensorBoard events."""

import math
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from brainpace.errors import InputError
from brainpace.evaluation.cross_validation import TrainingCallback
from brainpace.evaluation.jobs import Job
from brainpace.io.console import print_status
from brainpace.io.files import Arrays, read_arrays, write_arrays
from brainpace.runs.directory import RunDirectory
from brainpace.runtime import devices

_FLUSH_INTERVAL_SECONDS = 5.0
_SAVE_INTERVAL_SECONDS = 10.0


def _create_event_writer(directory: Path) -> Any:
    """Return a synchronous writer: a background thread could block forever on a full disk."""
    # tensorboardX imports PyTorch, if installed, for one type annotation. None blocks an import.
    blocks_torch = "torch" not in sys.modules
    if blocks_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from tensorboardX.event_file_writer import EventsWriter
    finally:
        if blocks_torch:
            del sys.modules["torch"]
    directory.mkdir(parents=True, exist_ok=True)
    return EventsWriter(str(directory.resolve() / "events"))


class CheckpointCallback(TrainingCallback):
    """Stores a job's latest training state and its TensorBoard log, on the primary host.

    Args:
        directory: The run directory.
        job: The job, whose lock the caller holds.
    """

    def __init__(self, directory: RunDirectory, job: Job) -> None:
        self._job = job
        self._state_path = directory.get_job_path("jobs", job, ".resume") / "state.npz"
        self._log_directory = directory.get_job_path("tensorboard", job)
        self._event_writer: Any = None
        self._flush_time = self._save_time = -math.inf

    def load(self) -> Arrays | None:
        """Return the stored state, or None if there is none or it is damaged."""
        if not self._state_path.exists():
            return None
        try:
            state = read_arrays(self._state_path)
        except InputError as error:
            print_status(f"{error} Restarting {self._job}.")
            return None
        print_status(f"Resuming {self._job}.")
        return state

    def is_save_due(self) -> bool:
        """Return whether nothing was saved in the last 10 seconds. A GPU's epoch is far shorter."""
        return time.monotonic() - self._save_time >= _SAVE_INTERVAL_SECONDS

    def save(self, state: Arrays) -> None:
        """Replace the stored state atomically."""
        if devices.is_primary_host():
            write_arrays(self._state_path, state)
        self._save_time = time.monotonic()

    def delete_state(self) -> None:
        """Delete the stored state, once the job's result is stored."""
        shutil.rmtree(self._state_path.parent, ignore_errors=True)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        """Append `scalars` at `step` to the TensorBoard log."""
        if not devices.is_primary_host():
            return
        self._event_writer = self._event_writer or _create_event_writer(self._log_directory)
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        for name, value in scalars.items():
            event = Event(summary=scalar(name, value), step=step, wall_time=time.time())
            self._event_writer.write_event(event)
        # A flush calls fsync, which can take longer than an epoch on a GPU.
        if time.monotonic() - self._flush_time > _FLUSH_INTERVAL_SECONDS:
            self._event_writer.flush()
            self._flush_time = time.monotonic()

    def close(self) -> None:
        """Flush and close the TensorBoard log."""
        if self._event_writer is not None:
            self._event_writer.close()
