"""User-defined methods: loading them by `module:name`, and detecting changes to their code."""

import importlib
import sys
from collections.abc import Iterable
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from brainpace.errors import InputError, require
from brainpace.execution.value_hash import PROJECT_PACKAGES, ValueHasher
from brainpace.io.files import compute_hash

# Distinguishes a value hash from format 1's hash of whole source files.
_VALUE_HASH_PREFIX = "value-"


def load_plugin(reference: str) -> Any:
    """Import the object that `reference` names, from the working directory or from `sys.path`.

    Args:
        reference: A module and an attribute, as in "my_module:my_strategy".

    Returns:
        The attribute's value.

    Raises:
        InputError: If `reference` is malformed, or the module or the attribute does not exist.
    """
    module_name, _, name = reference.partition(":")
    require(
        name.isidentifier() and all(part.isidentifier() for part in module_name.split(".")),
        f"{reference!r} must have the form my_module:my_strategy, with no directory and no .py.",
    )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{reference}: {error}. Run the command in the directory that contains the module."
        ) from error
    require(hasattr(module, name), f"{reference}: {module.__file__} defines no {name}.")
    return getattr(module, name)


def select_loaded_references(names: Iterable[str]) -> list[str]:
    """Return the method names that refer to a loaded plugin, unlike a label such as "lr:0.1"."""
    parts = {name: name.partition(":") for name in names}
    return [
        name
        for name, (module_name, _, attribute) in parts.items()
        if module_name in sys.modules and hasattr(sys.modules[module_name], attribute)
    ]


def compute_value_hash(value: object) -> str:
    """Hash `value` together with the user code that it depends on.

    The hash covers the bytecode of the user's functions and classes, their closures, default
    arguments and the global variables that they refer to, recursively. Functions and classes of
    this project and of installed libraries contribute only their names. Comments, docstrings,
    line numbers and unrelated definitions do not contribute. Compute it before `value` is called,
    because a call can modify global variables.

    Args:
        value: Any object, typically a strategy or a function that builds one.

    Returns:
        A hash that is equal in every process of the same Python minor version.

    Examples:
        >>> def build_loss(scale):
        ...     return lambda logits, label: -scale * logits[label]
        >>> compute_value_hash(build_loss(1.0)) == compute_value_hash(build_loss(1.0))
        True
        >>> compute_value_hash(build_loss(1.0)) == compute_value_hash(build_loss(2.0))
        False
    """
    return _VALUE_HASH_PREFIX + ValueHasher().compute_hash(value)


def compute_code_hash(method: object) -> str:
    """Compute the hash that a run stores for one method.

    Args:
        method: The name of a built-in method, a "module:name" reference, or a strategy value.

    Returns:
        An empty string for a built-in method, otherwise the value hash.
    """
    if not isinstance(method, str):
        return compute_value_hash(method)
    if ":" not in method:
        return ""
    plugin = load_plugin(method)
    hasher = ValueHasher(user_package=method.partition(":")[0].partition(".")[0])
    return _VALUE_HASH_PREFIX + hasher.compute_hash(plugin)


def matches_code_hash(stored_hash: str, method: object) -> bool:
    """Check that the code of a method is the code that a run was started with.

    Args:
        stored_hash: The hash in the run's metadata: a value hash, or format 1's hash of files.
        method: The name of a built-in method, a "module:name" reference, or a strategy value.

    Returns:
        True if the code is unchanged.
    """
    if isinstance(method, str) and ":" in method and not stored_hash.startswith(_VALUE_HASH_PREFIX):
        return stored_hash == _compute_source_files_hash(method)
    return stored_hash == compute_code_hash(method)


def _compute_source_files_hash(reference: str) -> str:
    """Hash the module's file and the files that it imports from the same source tree."""
    load_plugin(reference)
    module = sys.modules[reference.partition(":")[0]]
    path = Path(module.__file__ or "")
    depth = module.__name__.count(".") + (path.name == "__init__.py")
    finder = ModuleFinder([str(path.parents[depth])], excludes=list(PROJECT_PACKAGES))
    finder.import_hook(module.__name__)
    imported_files = [imported.__file__ for imported in finder.modules.values()]  # type: ignore[attr-defined]
    return compute_hash(*sorted({path, *map(Path, filter(None, imported_files))}))
