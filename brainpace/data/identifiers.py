"""Comparison keys for participants and visits, however a table or a path spells them."""

import re
import unicodedata
from collections.abc import Container
from functools import lru_cache

_PARTICIPANT_PREFIXES = frozenset({"sub", "subj", "subject", "adni"})
_SESSION_PREFIXES = frozenset({"ses", "session", "visit"})
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_SPREADSHEET_INTEGER = re.compile(r"^(\d+)[.,]0+$")
_VISIT_SYNONYMS = (
    (re.compile(r"^(?:bl|baseline)$"), "m_0"),
    (re.compile(r"^(?:months?|mo)_(\d+)$|^(\d+)_(?:m|mo|months?)$"), r"m_\1\2"),
    (re.compile(r"^(?:v|tp|timepoint|wave|sess|mr)_(?=\d)|^sess_"), ""),
    (re.compile(r"(?<=\D)_(?=\D)"), ""),
)


@lru_cache(maxsize=2**16)
def _normalize_id(text: str, prefixes: Container[str]) -> str:
    """Join the runs of letters and of digits, without leading zeros or `prefixes`."""
    text = _SPREADSHEET_INTEGER.sub(r"\1", text.strip()).casefold().replace("subadni", "adni")
    tokens = [token.lstrip("0") or "0" for token in _TOKEN.findall(text)]
    while len(tokens) > 1 and tokens[0] in prefixes:
        tokens.pop(0)
    return "_".join(tokens) or text


def normalize_participant_id(text: str) -> str:
    """Compute the key of a participant. Runs store it, so it must never change.

    Args:
        text: A participant ID.

    Returns:
        Its runs of letters and of digits, without case, punctuation, leading zeros or "sub-".

    Examples:
        >>> [normalize_participant_id(text) for text in ("sub-0050772", "sub-ADNI123S5678")]
        ['50772', '123_s_5678']
    """
    return _normalize_id(text, _PARTICIPANT_PREFIXES)


def normalize_session_id(text: str) -> str:
    """Compute the key by which a participant's scans are sorted. Stored runs depend on that order.

    Args:
        text: A visit name.

    Returns:
        Its runs of letters and of digits, without "ses-". ADNI's "bl" is Clinica's "ses-M000".
    """
    key = _normalize_id(text, _SESSION_PREFIXES)
    return "m_0" if key == "bl" else key


@lru_cache(maxsize=2**12)
def normalize_visit(text: str) -> str:
    """Compute the key by which visits are matched.

    Args:
        text: A visit name.

    Returns:
        The result of `normalize_session_id`, with common synonyms unified.

    Examples:
        >>> [normalize_visit(text) for text in ("ses-M012", "12 months", "V01", "follow-up")]
        ['m_12', 'm_12', '1', 'followup']
    """
    key = normalize_session_id(unicodedata.normalize("NFKC", text))
    for pattern, replacement in _VISIT_SYNONYMS:
        key = pattern.sub(replacement, key)
    return key


def strip_extension(name: str) -> str:
    """Return the path `name` without its extension, such as ".1D" or ".nii.gz"."""
    return re.sub(r"\.\w+$", "", re.sub(r"(?i)\.gz$", "", name))
