"""Directories that a command may write again. A JSON manifest identifies them as its own."""

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from brainpace.errors import require
from brainpace.io.files import TEMPORARY_SUFFIX, write_text

_VERSION_KEY = "brainpace_version"


def write_manifest(path: Path, content: Mapping[str, object]) -> None:
    """Write `content` as JSON, with the version of brainpace. Call it before any other write."""
    document = {_VERSION_KEY: version("brainpace"), **content}
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def _is_manifest(path: Path) -> bool:
    with suppress(OSError, ValueError):
        document = json.loads(path.read_bytes())
        return isinstance(document, dict) and _VERSION_KEY in document
    return False


def check_output_directory(directory: Path, manifest_name: str) -> None:
    """Raise `InputError` unless `directory` is absent, is empty, or has the named manifest."""
    is_empty = directory.is_dir() and all(p.suffix == TEMPORARY_SUFFIX for p in directory.iterdir())
    require(
        not directory.exists() or is_empty or _is_manifest(directory / manifest_name),
        f"{directory} exists, and is not earlier output: it has no {manifest_name} from brainpace. "
        "Move it, or choose another output name.",
    )
