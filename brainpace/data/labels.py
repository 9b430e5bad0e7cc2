"""Labels: the spelling, merging and order of classes, the positive class, and strata."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int, Real

from brainpace.errors import InputError, format_items, require

Labels = Real[np.ndarray, " _scans"]
"""One label for each scan: an integer class index, or the floating-point target of a regression."""
MAX_CLASSES = 50
_MAX_NUMERIC_CLASSES = 5
_STRATUM_COUNT = 5
_MIN_COPY_CORRELATION = 0.99
# With fewer pairs, one of many columns reaches that correlation by chance.
_MIN_COPY_PAIR_COUNT = 10
_CONTROL_NAMES = {"cn", "nc", "hc", "td", "tc", "tdc", "con", "ctl", "ctrl", "control", "controls"}
_CONTROL_NAMES |= {"healthy", "normal", "healthy control", "negative", "no", "false"}
_PATIENT_NAMES = {"ad", "dementia", "alzheimer", "alzheimers", "alzheimer's", "asd", "autism"}
_PATIENT_NAMES |= {"patient", "patients", "case", "positive", "yes", "true"}


def is_continuous(labels: Labels) -> bool:
    """Return whether `labels` are regression targets, which have a floating-point type."""
    return bool(np.issubdtype(labels.dtype, np.floating))


def compute_strata(labels: Labels, count: int | None = None) -> Int[np.ndarray, " _scans"]:
    """Group scans by label, to stratify folds or quotas.

    Args:
        labels: Class indices, which are returned as they are, or targets. Shape (n,).
        count: The maximum number of quantile bins of targets; 5 by default.

    Returns:
        The stratum of each scan, shape (n,). Equal targets share a bin, and no bin is empty.

    Examples:
        >>> compute_strata(np.array([30.0, 12.0, 30.0, 25.0]), 2).tolist()
        [1, 0, 1, 0]
    """
    if not is_continuous(labels):
        return labels
    ordered = np.sort(labels)
    doubled_midranks = sum(np.searchsorted(ordered, labels, side) for side in ("left", "right"))
    bins = doubled_midranks * (count or _STRATUM_COUNT) // (2 * len(labels))
    return np.unique(bins, return_inverse=True)[1]


def find_target_copies(
    columns: Float[np.ndarray, "n d"], targets: Float[np.ndarray, " n"]
) -> Bool[np.ndarray, " d"]:
    """Find the columns that restate a regression target, as in another unit or after rounding.

    Args:
        columns: Shape (n, d); NaN where missing.
        targets: Shape (n,); NaN where missing.

    Returns:
        Whether each column's absolute correlation with `targets` is over 0.99, shape (d,).
    """
    is_known = np.isfinite(columns) & np.isfinite(targets)[:, None]
    counts = is_known.sum(0)
    x, y = (np.where(is_known, values, 0) for values in (columns, targets[:, None]))
    x, y = ((values - values.sum(0) / np.maximum(counts, 1)) * is_known for values in (x, y))
    bounds = _MIN_COPY_CORRELATION * np.linalg.norm(x, axis=0) * np.linalg.norm(y, axis=0)
    return (np.abs((x * y).sum(0)) > bounds) & (counts >= _MIN_COPY_PAIR_COUNT)


def format_targets(values: Iterable[float]) -> list[str]:
    """Write regression targets as the shortest text that restores them; "" for NaN."""
    return ["" if np.isnan(value) else repr(float(value)) for value in values]


def suggest_regression(classes: Sequence[str]) -> str:
    """Return a sentence, after a space, that names the task if `classes` are many numbers."""
    is_numeric = all(re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", name, re.I) for name in classes)
    hint = ' To predict the label as a number, set `task="regression"`.'
    return hint if is_numeric and len(classes) > _MAX_NUMERIC_CLASSES else ""


def describe_task(classes: Sequence[str]) -> str:
    """Return "classes CN, AD" for a repr, or "regression" if there are no `classes`."""
    return f"classes {', '.join(classes)}" if classes else "regression"


def normalize_label(label: object) -> str:
    """Return the comparison key of `label`: no case, letter width, extra spaces or final ".0"."""
    words = unicodedata.normalize("NFKC", str(label)).casefold().split()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(words))


def unify_spelling(labels: Iterable[str]) -> list[str]:
    """Replace each of `labels` with the most frequent spelling that has the same key."""
    labels = list(labels)
    counts = Counter(labels)
    keys = {label: normalize_label(label) for label in counts}
    spellings = {keys[label]: label for label in sorted(counts, key=lambda s: (counts[s], s))}
    return [spellings[keys[label]] for label in labels]


def sort_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """List the classes in their default order.

    Args:
        labels: The label of each scan.

    Returns:
        The distinct labels: integers by value, then the others by name.

    Raises:
        InputError: If there are more than `MAX_CLASSES`.
    """
    keys = {label: normalize_label(label) for label in dict.fromkeys(labels)}
    integers = {label: int(key) for label, key in keys.items() if re.fullmatch(r"-?\d+", key)}
    classes = sorted(keys, key=lambda s: (s not in integers, integers.get(s), keys[s]))
    require(
        len(classes) <= MAX_CLASSES,
        f"The label has {len(classes)} values ({format_items(classes)}), over the limit of "
        f"{MAX_CLASSES} classes. Choose a categorical column with `label`."
        + suggest_regression(classes),
    )
    return tuple(classes)


def find_class_index(classes: Sequence[str], name: object) -> int | None:
    """Return the index of `name` in `classes`, compared by `normalize_label`, or None."""
    keys = [normalize_label(label) for label in classes]
    return keys.index(normalize_label(name)) if normalize_label(name) in keys else None


def get_class_index(classes: Sequence[str], name: object, parameter: str) -> int:
    """Look up a class that a parameter names.

    Args:
        classes: The class names.
        name: The class to look up.
        parameter: How the error message refers to the parameter, such as "`positive`".

    Returns:
        The index of `name` in `classes`.

    Raises:
        InputError: If there is no such class.
    """
    index = find_class_index(classes, name)
    if index is None:
        raise InputError(
            f"{parameter} names {name!r}, but the classes are {format_items(classes)}."
        )
    return index


def parse_class_specs(
    labels: Iterable[str], specs: Sequence[str], strict: bool = True
) -> dict[str, str]:
    """Resolve `CohortOptions.classes` against the labels that occur.

    Args:
        labels: The label of each row. Empty labels are ignored.
        specs: One item for each class: "CN", "EMCI+LMCI" or "MCI=EMCI+LMCI".
        strict: Whether naming a label that does not occur is an error.

    Returns:
        The class of each label that `specs` names, in the order of `specs`.

    Examples:
        >>> parse_class_specs(["AD", "EMCI", "LMCI", "CN"], ["cn", "MCI=EMCI+LMCI"])
        {'CN': 'CN', 'EMCI': 'MCI', 'LMCI': 'MCI'}
    """
    distinct = sorted(set(labels) - {""})

    def is_label(text: str) -> bool:
        return find_class_index(distinct, text) is not None

    class_names: dict[str, str] = {}
    for spec in specs:
        # A label may itself contain "=" or "+".
        name, _, terms = ("", "", spec) if is_label(spec) else spec.rpartition("=")
        members = [
            distinct[get_class_index(distinct, term, "`classes`")]
            for term in ([terms] if is_label(terms) else terms.split("+"))
            if strict or is_label(term)
        ]
        require(not class_names.keys() & members, f"`classes` names {format_items(members)} twice.")
        default_name = members[0] if len(members) == 1 and "+" not in terms else terms
        class_names |= dict.fromkeys(members, name.strip() or default_name)
    return class_names


def merge_classes(labels: Sequence[str], specs: Sequence[str], strict: bool = True) -> list[str]:
    """Apply `CohortOptions.classes` to labels.

    Args:
        labels: The label of each row.
        specs: As for `parse_class_specs`.
        strict: As for `parse_class_specs`.

    Returns:
        The class of each row, or "" if `specs` does not name its label.
    """
    class_names = parse_class_specs(labels, specs, strict)
    return [class_names.get(label, "") for label in labels]


def find_control_class(classes: Sequence[str]) -> int | None:
    """Return the index of the only one of `classes` that has a name for controls, or None."""
    indices = [i for i, label in enumerate(classes) if normalize_label(label) in _CONTROL_NAMES]
    return indices[0] if len(indices) == 1 else None


def find_positive_class(
    classes: Sequence[str], positive: object = None, label_column: str = ""
) -> int | None:
    """Identify the patient class.

    Args:
        classes: The class names, in any order.
        positive: The class that the user named, if any.
        label_column: The name of the label column. ABIDE's DX_GROUP codes autism as 1.

    Returns:
        The index of the patient class, or None if the names do not identify it.
    """
    if positive is not None:
        return get_class_index(classes, positive, "`positive`")
    keys = [normalize_label(label) for label in classes]
    is_abide = normalize_label(label_column) == "dx_group" and sorted(keys) == ["1", "2"]
    if is_abide or sorted(keys) == ["0", "1"]:
        return keys.index("1")
    control = find_control_class(classes)
    if len(classes) == 2 and control is not None:
        return 1 - control
    indices = [i for i, key in enumerate(keys) if key in _PATIENT_NAMES]
    return indices[0] if len(indices) == 1 else None


def require_known_positive(classes: Sequence[str], positive_index: int | None) -> None:
    """Raise `InputError` if there are two `classes` and `positive_index` is None."""
    require(
        len(classes) != 2 or positive_index is not None,
        f"Which of {' and '.join(classes)} is the patient class? Name it with `positive`.",
    )
