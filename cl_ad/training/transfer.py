"""Initial weights from another run's model, and the layers that training must not change."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from brainpace.errors import format_items, require
from brainpace.io.files import Arrays
from brainpace.runtime.pytrees import flatten_pytree, unflatten_pytree

COVARIATE_LAYER = "covariate_kernel"
"""The parameter that is added to a network for covariates. The name is a storage key."""
_TASK_LAYERS = ("head", COVARIATE_LAYER)


def is_in_layers(path: Sequence[object], layers: Sequence[str]) -> bool:
    """Return whether the attribute `path` lies in one of `layers`, such as "blocks.0"."""
    return any((".".join(map(str, path)) + ".").startswith(f"{layer}.") for layer in layers)


def _get_attribute_path(key_path: tuple) -> list[str]:
    return jax.tree_util.keystr(key_path, simple=True, separator=".").split(".")


def map_frozen_leaves(layers: Sequence[str], function: Callable, frozen: Any, other: Any) -> Any:
    """Combine two pytrees of one structure: `function` of `frozen` in `layers`, else `other`."""
    return jax.tree.map_with_path(
        lambda path, a, b: function(a) if is_in_layers(_get_attribute_path(path), layers) else b,
        frozen,
        other,
    )


def list_frozen_layers(params: Any, names: Sequence[str]) -> tuple[str, ...]:
    """Resolve `TrainConfig.freeze`.

    Args:
        params: The network's parameters, or their shapes.
        names: Attribute paths of layers, or "all" for every layer but the head.

    Returns:
        The attribute paths.

    Raises:
        InputError: If the network has no such layer, or if no layer is left to train.
    """
    if not names:
        return ()
    paths = [_get_attribute_path(path) for path, _ in jax.tree.leaves_with_path(params)]
    paths = [path for path in paths if path[0] != COVARIATE_LAYER]
    # A path ends with the name of a parameter and with its field "value".
    known = dict.fromkeys(".".join(p[:end]) for p in paths for end in range(1, max(len(p) - 1, 2)))
    layers = [name for name in names if name != "all"]
    if "all" in names:
        layers += dict.fromkeys(path[0] for path in paths if path[0] != "head")
    unknown = [name for name in layers if name not in known]
    require(
        not unknown,
        f"`freeze` names {format_items(unknown)}; the network's layers are "
        f"{format_items(list(known), 30)}.",
    )
    require(
        not all(is_in_layers(path, layers) for path in paths),
        f"`freeze` leaves no layer to train; got {format_items(names)}.",
    )
    return tuple(layers)


def select_source_state[T](member: Mapping[str, T], keeps_head: bool) -> dict[str, T]:
    """Drop the layers of a stored `member` that are specific to its covariates and its classes."""
    dropped = _TASK_LAYERS[keeps_head:]
    return {key: array for key, array in member.items() if key.split("-")[1] not in dropped}


def check_source_state(state_shapes: dict[str, Any], actual: Mapping[str, tuple]) -> None:
    """Raise `InputError` unless a source's `actual` shapes, by storage key, fit `state_shapes`."""
    placeholders = jax.tree.map(lambda leaf: np.array(leaf.shape, int), state_shapes)
    expected = {key: tuple(s.tolist()) for key, s in flatten_pytree(placeholders, "").items()}
    differences = [
        f"{'.'.join(key.split('-')[1:-1])} ({actual.get(key, 'absent')} there, "
        f"{expected.get(key, 'absent')} here)"
        for key in {**expected, **actual}
        if actual.get(key) != expected.get(key)
        and (key in actual or key.split("-")[1] not in _TASK_LAYERS)
    ]
    require(
        not differences,
        f"The network of `init_from` has other layers: {format_items(differences, 3)}. Use its "
        "`network`, `widths`, `readout` and `dense`.",
    )


def copy_source_state(state: dict[str, Any], source: Arrays) -> dict[str, Any]:
    """Overwrite the leaves of `state`, in its storage form, that `source` has."""
    return unflatten_pytree(state, flatten_pytree(state, "") | source, "")
