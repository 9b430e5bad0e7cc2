"""Pytrees as flat dictionaries of host arrays, the form in which models are stored.

A storage key is the path of a leaf, joined by "-". To keep keys independent of field names, pass
dictionaries with explicit keys.
"""

from typing import Any

import jax
import numpy as np

from brainpace.io.files import Arrays


def _format_key(prefix: str, path: tuple) -> str:
    return prefix + jax.tree_util.keystr(path, simple=True, separator="-")


def is_prng_key(leaf: Any) -> bool:
    """Return whether `leaf` is a typed PRNG key, which NumPy cannot hold."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def flatten_pytree(tree: Any, prefix: str) -> Arrays:
    """Copy the leaves of a pytree to the host.

    Args:
        tree: A pytree of arrays. None has no leaves, so it is not stored.
        prefix: Text that starts every storage key.

    Returns:
        The leaves by storage key.

    Examples:
        >>> flatten_pytree({"layers": [1, 2], "bias": None}, "model-")
        {'model-layers-0': array(1), 'model-layers-1': array(2)}
    """
    leaves = jax.tree.leaves_with_path(tree)
    return {
        _format_key(prefix, path): np.array(
            jax.random.key_data(leaf) if is_prng_key(leaf) else leaf
        )
        for path, leaf in leaves
    }


def unflatten_pytree(like: Any, arrays: Arrays, prefix: str) -> Any:
    """Invert `flatten_pytree`.

    Args:
        like: A pytree with the expected structure. Its leaves only mark PRNG keys.
        arrays: Leaves by storage key. Other entries are ignored.
        prefix: Text that starts every storage key.

    Returns:
        A pytree with the structure of `like`.

    Raises:
        KeyError: If `arrays` lacks a leaf of `like`.
    """

    def restore_leaf(path: tuple, leaf: Any) -> Any:
        array: Any = arrays[_format_key(prefix, path)]
        return jax.random.wrap_key_data(array) if is_prng_key(leaf) else array

    return jax.tree.map_with_path(restore_leaf, like)
