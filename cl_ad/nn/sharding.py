"""Operations on a batch that devices share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from brainpace.runtime.devices import BATCH_AXIS


def replicate[Tree](tree: Tree) -> Tree:
    """Give every device of the current mesh, if there is one, all of each array in `tree`."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    return lax.with_sharding_constraint(tree, jax.P()) if has_mesh else tree


def map_over_shards(function: Callable[..., Array], shared: Array, *batches: Array) -> Array:
    """Compute `function(shared, *batches)` on each device's samples of `batches`."""
    if BATCH_AXIS in jax.sharding.get_abstract_mesh().axis_names:
        spec = jax.P(BATCH_AXIS)
        in_specs = jax.P(), *[spec] * len(batches)
        function = jax.shard_map(function, in_specs=in_specs, out_specs=spec, check_vma=False)
    return function(shared, *batches)


def map_valid_samples(
    function: Callable[..., Array], mask: Bool[Array, " batch"], *batches: Array
) -> Array:
    """Apply `function` to one sample at a time. Where `mask` is False, the result is zero."""
    result = jax.eval_shape(function, *(batch[0] for batch in batches))

    def process_sample(i: Array, results: Array) -> Array:
        return results.at[order[i]].set(function(*(batch[order[i]] for batch in batches)))

    order = jnp.flatnonzero(mask, size=len(mask))
    return lax.fori_loop(
        0, mask.sum(), process_sample, jnp.zeros((len(mask), *result.shape), result.dtype)
    )
