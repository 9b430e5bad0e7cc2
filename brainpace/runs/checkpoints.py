"""Models on disk: flat dictionaries of arrays, in Orbax's format. No other module imports Orbax."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

from brainpace.errors import InputError
from brainpace.io.files import Arrays

# Orbax refuses arrays with no elements, so their shapes are stored under this prefix.
_EMPTY_PREFIX = "empty-"
_METADATA_SIZE = 2**16


def _create_checkpointer() -> ocp.Checkpointer:
    # Only the primary host saves, so it must not wait for other hosts.
    options = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _check_free_space(directory: Path, model: Arrays) -> None:
    """Write the model's size to a temporary file, which also detects an exceeded quota.

    A write that fails inside Orbax prints tracebacks from its threads, even after it has returned.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        file.writelines([os.urandom(_METADATA_SIZE), *(a.tobytes() for a in model.values())])


@contextmanager
def _suppress_thread_tracebacks() -> Iterator[None]:
    """Orbax logs an error once for each of its threads, and also raises it."""
    logger, previous_hook = logging.getLogger("absl"), sys.unraisablehook
    was_disabled, logger.disabled = logger.disabled, True

    def filter_unraisable_error(details: "sys.UnraisableHookArgs") -> None:
        if str(details.exc_value) != "Event loop is closed":
            previous_hook(details)

    sys.unraisablehook = filter_unraisable_error
    try:
        yield
        # After an error the filter stays, because pending operations complete later.
        sys.unraisablehook = previous_hook
    finally:
        logger.disabled = was_disabled


def save_model(directory: Path, model: Arrays) -> None:
    """Write a model atomically.

    Args:
        directory: The checkpoint directory. An existing one is replaced.
        model: Arrays by storage key.

    Raises:
        OSError: If the model cannot be written, as on a full disk.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    for path in [directory, *directory.parent.glob(f"{directory.name}.orbax*")]:
        shutil.rmtree(path, ignore_errors=True)
    arrays = {name: array for name, array in model.items() if array.size}
    arrays |= {_EMPTY_PREFIX + name: np.array(model[name].shape) for name in model.keys() - arrays}
    try:
        _check_free_space(directory.parent, model)
        with _suppress_thread_tracebacks():
            _create_checkpointer().save(directory.resolve(), arrays)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise OSError(f"Could not write {directory}: {error}") from error


def load_model(directory: Path) -> Arrays:
    """Read a model that `save_model` wrote.

    Args:
        directory: The checkpoint directory.

    Returns:
        Arrays by storage key.

    Raises:
        InputError: If the checkpoint is missing or damaged.
    """
    try:
        with _suppress_thread_tracebacks():
            checkpointer = _create_checkpointer()
            metadata = checkpointer.metadata(directory.resolve()).item_metadata.tree
            target = {name: np.zeros(entry.shape, entry.dtype) for name, entry in metadata.items()}
            model = checkpointer.restore(directory.resolve(), target)
    except Exception as error:  # Orbax raises a plain Exception for a failed read.
        raise InputError(f"{directory} is missing or damaged: {error}") from error
    for name in [name for name in model if name.startswith(_EMPTY_PREFIX)]:
        model[name.removeprefix(_EMPTY_PREFIX)] = np.zeros(model.pop(name), np.float32)
    return model
