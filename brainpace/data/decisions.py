"""Inferences that hold for a whole cohort. A run prints and stores them; `predict` reuses them."""

from collections.abc import Iterable
from typing import NamedTuple


class Decision(NamedTuple):
    """One inference about the cohort.

    Attributes:
        name: What was decided, such as "id_column" or "regions_in". It is a storage key.
        value: The result, as text.
        reason: The evidence for it.
    """

    name: str
    value: str
    reason: str


def get_decision_value(decisions: Iterable[Decision], name: str) -> str:
    """Return the value of the first of `decisions` that is called `name`, or "" if none is."""
    return next((decision.value for decision in decisions if decision.name == name), "")
