import jax

from brainpace.runtime.pytrees import flatten_pytree, unflatten_pytree


def test_unflatten_pytree_restores_prng_keys():
    arrays = flatten_pytree({"key": jax.random.key(7), "counts": [3]}, "state-")
    assert list(arrays) == ["state-counts-0", "state-key"]
    restored = unflatten_pytree({"key": jax.random.key(0), "counts": [0]}, arrays, "state-")
    assert restored["counts"] == [3]
    assert jax.random.uniform(restored["key"]) == jax.random.uniform(jax.random.key(7))
