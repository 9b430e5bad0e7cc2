"""Class priors, and probabilities under another prior."""

import numpy as np
from jaxtyping import Float, Int, Shaped

Probabilities = Float[np.ndarray, "n classes"]
"""A model's outputs: class probabilities, or one column of predicted regression targets."""
ClassPrior = Float[np.ndarray, " classes"]


def compute_prevalence(labels: Int[np.ndarray, " n"], class_count: int) -> ClassPrior:
    """Return the fraction of `labels` in each class, shape (class_count,)."""
    return np.bincount(labels, minlength=class_count) / len(labels)


def decide_labels(outputs: Probabilities, classes: tuple[str, ...]) -> Shaped[np.ndarray, " n"]:
    """Return the name of each row's most probable class, or with no `classes` its one value."""
    return np.array(classes)[outputs.argmax(1)] if classes else outputs[:, 0]


def reweight_classes(probabilities: Probabilities, factors: ClassPrior | None) -> Probabilities:
    """Apply Bayes' rule for a change of class prior.

    Args:
        probabilities: Shape (n, n_classes).
        factors: New prior over old prior, up to a constant, shape (n_classes,); None for no change.

    Returns:
        Probabilities under the new prior, shape (n, n_classes).

    Examples:
        >>> reweight_classes(np.array([[0.5, 0.5]]), np.array([0.9, 0.1])).tolist()
        [[0.9, 0.1]]
    """
    if factors is None:
        return probabilities
    weighted = probabilities * factors
    return weighted / weighted.sum(1, keepdims=True)
