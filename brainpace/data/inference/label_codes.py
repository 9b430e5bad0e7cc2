"""The numeric diagnoses of ADNI's and AIBL's tables."""

import re
from collections.abc import Sequence

from brainpace.data.decisions import Decision, get_decision_value
from brainpace.data.inference.missing_values import is_adni_table
from brainpace.data.labels import normalize_label, unify_spelling
from brainpace.data.options import CohortOptions
from brainpace.io.tables import Table, find_column

_ADNI_DIAGNOSES = {"1": "CN", "2": "MCI", "3": "AD"}
# DXCHANGE codes a stable, converted or reverted state. These are the states after the change.
_ADNI_CHANGES = {"4": "MCI", "5": "AD", "6": "AD", "7": "CN", "8": "MCI", "9": "CN"}
_LABEL_CODES = {
    "DIAGNOSIS": _ADNI_DIAGNOSES,
    "DXCURREN": _ADNI_DIAGNOSES,
    "DXCHANGE": _ADNI_DIAGNOSES | _ADNI_CHANGES,
}


def decode_labels(
    table: Table, column: str, options: CohortOptions, stored_decisions: Sequence[Decision]
) -> tuple[list[str], Decision | None]:
    """Read the labels, with the numeric diagnoses of ADNI's DXSUM replaced by their names.

    Args:
        table: The table.
        column: The label's column.
        options: The codes are kept if `classes` or `positive` names one.
        stored_decisions: The decisions of a run, which may have kept the codes.

    Returns:
        The label of each row, and the decision "label_codes" if the column has ADNI's codes.
    """
    labels, codes = unify_spelling(table.cells[column]), _LABEL_CODES.get(column, {})
    is_dxsum = is_adni_table(table, None) and find_column(table, ["VISCODE", "VISCODE2"])
    keys = set(map(normalize_label, set(labels))) - {""}
    is_coded = keys & codes.keys() and "0" not in keys and all(map(str.isdigit, keys))
    if not (options.decode_diagnoses and is_dxsum and is_coded):
        return labels, None
    named_values = re.split(r"[=+]", "+".join([*options.classes, options.positive or ""]))
    if keys & set(named_values) or get_decision_value(stored_decisions, "label_codes") == "kept":
        return labels, Decision("label_codes", "kept", "the classes are named by their codes")
    decoded = [codes.get(normalize_label(label), label) for label in labels]
    value = ", ".join(f"{key}={codes[key]}" for key in sorted(keys & codes.keys()))
    return decoded, Decision("label_codes", value, f"ADNI's coding of {column}")
