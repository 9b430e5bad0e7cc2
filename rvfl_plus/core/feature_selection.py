"""The t-test filter and mRMR. A row whose one-hot label is all zero is excluded."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy
from jaxtyping import Bool, Float, Int

from rvfl_plus.core.solve import dot

Features = Float[Array, "n d"]
OneHotLabels = Float[Array, "n classes"]
"""One-hot labels; all zero for an excluded row."""


def _center_columns(
    x: Features, one_hot_labels: OneHotLabels
) -> tuple[Features, Float[Array, " d"]]:
    """Return the centered columns, with excluded rows at 0, and their sums of squares."""
    mask = one_hot_labels.sum(1)
    centered = (x - dot(mask, x) / jnp.maximum(mask.sum(), 1)) * mask[:, None]
    return centered, dot(mask, jnp.square(centered))


def compute_f_statistic(x: Features, one_hot_labels: OneHotLabels) -> Float[Array, " d"]:
    """Compute the one-way ANOVA statistic, which for two classes is Student's t squared.

    Args:
        x: Features, shape (n, d).
        one_hot_labels: Shape (n, classes).

    Returns:
        The statistic of each feature, shape (d,); 0 for a constant one.
    """
    class_sizes = one_hot_labels.sum(0)
    centered, total = _center_columns(x, one_hot_labels)
    between = dot(1 / jnp.maximum(class_sizes, 1), jnp.square(dot(one_hot_labels.T, centered)))
    class_count = (class_sizes > 0).sum()
    within = jnp.maximum(total - between, 1e-7 * total)
    varies = total > 1e-11 * dot(one_hot_labels.sum(1), jnp.square(x))
    degrees_ratio = (class_sizes.sum() - class_count) / jnp.maximum(class_count - 1, 1)
    return jnp.where(varies, between / jnp.where(varies, within, 1) * degrees_ratio, 0)


def select_significant(
    statistic: Float[Array, " d"], critical_value: Float[Array, ""]
) -> Bool[Array, " d"]:
    """Return the mask of features above `critical_value`; it always includes the best one."""
    return (statistic > critical_value).at[statistic.argmax()].set(True)


def _compute_mutual_information(
    levels: Float[Array, "3 n d"], one_hot_labels: OneHotLabels
) -> Float[Array, " d"]:
    """Compute the mutual information of each three-level feature with the labels."""
    joint = jax.vmap(lambda level: dot(one_hot_labels.T, level))(levels) / one_hot_labels.sum()

    def compute_entropy(p: Array) -> Array:
        return -xlogy(p, p).reshape(-1, p.shape[-1]).sum(0)

    return compute_entropy(joint.sum(0)) + compute_entropy(joint.sum(1)) - compute_entropy(joint)


def select_mrmr(
    x: Features,
    one_hot_labels: OneHotLabels,
    candidate_mask: Bool[Array, " d"],
    count: int,
    measure: str = "f_test",
    form: str = "quotient",
) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """Select features by minimum redundancy and maximum relevance (Ding and Peng 2005).

    Each step measures redundancy with the last selected feature only, so no (d, d) matrix exists.

    Args:
        x: Features, shape (n, d).
        one_hot_labels: Shape (n, classes).
        candidate_mask: The features that may be selected, shape (d,).
        count: Number of steps.
        measure: "f_test" uses the F statistic and the absolute correlation.
            "mutual_information" discretizes each feature at half an SD from its mean.
        form: Whether relevance and redundancy form a "difference" or a "quotient".

    Returns:
        The indices in order of selection, and a mask that is false once no candidate remains;
        both of shape (count,).
    """
    centered, sums_of_squares = _center_columns(x, one_hot_labels)
    normalized = centered * lax.rsqrt(jnp.maximum(sums_of_squares, 1e-30))
    mask = one_hot_labels.sum(1)
    if measure == "f_test":
        relevance = compute_f_statistic(x, one_hot_labels)

        def compute_redundancy(index: Array) -> Array:
            return jnp.abs(dot(normalized[:, index], normalized))
    else:
        z = normalized * jnp.sqrt(mask.sum())
        levels = jnp.stack([z < -0.5, jnp.abs(z) <= 0.5, z > 0.5]).astype(x.dtype)
        relevance = _compute_mutual_information(levels, one_hot_labels)

        def compute_redundancy(index: Array) -> Array:
            return _compute_mutual_information(levels, levels[:, :, index].T * mask[:, None])

    def select_next(carry: tuple[Array, Array], selected_count: Array) -> tuple[tuple, tuple]:
        remaining, total_redundancy = carry
        mean = total_redundancy / jnp.maximum(selected_count, 1)
        merit = relevance - mean if form == "difference" else relevance / jnp.maximum(mean, 1e-3)
        index = jnp.where(remaining, merit, -jnp.inf).argmax()
        carry = remaining.at[index].set(False), total_redundancy + compute_redundancy(index)
        return carry, (index, remaining[index])

    return lax.scan(select_next, (candidate_mask, jnp.zeros_like(relevance)), jnp.arange(count))[1]
