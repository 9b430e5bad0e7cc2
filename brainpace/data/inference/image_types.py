"""The image type that paths name: modality, tracer, sequence and processing."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from brainpace.data.decisions import Decision, get_decision_value
from brainpace.data.identifiers import strip_extension
from brainpace.data.inference.paths import ParsedPath, Span

# Entities that identify a scan or its participant. In a BIDS name, any other is part of the type.
_INSTANCE_ENTITIES = {"sub", "ses", "sess", "run", "dir", "chunk", "split", "sample", "cohort"}
_INSTANCE_ENTITIES |= {"site", "age", "sex", "group", "dx", "date", "visit", "scan", "id"}
# In any other name, "key-value" may be an ID, so only these count.
_TYPE_ENTITIES = {"trc", "acq", "ce", "rec", "reg", "space", "desc", "seg", "segm", "atlas", "task"}
_TYPE_ENTITIES |= {"suvr", "res", "stat", "pvc", "label", "modulated", "fwhm", "echo", "hemi"}
_BIDS_SUFFIX = re.compile(r"_(T[12]w|FLAIR|pet|bold|mask|[dp]\w*seg|dwi|[^\W_]+map)$")
_TISSUE_PREFIX = re.compile(r"(?:s\d*)?(?:(?:m0?w|w|r)[cp][0-6]|[cp][0-6](?=[A-Za-z]))")
_TRACERS = {
    name: re.compile(rf"(?<![^\W_])(?:18F|11C|F18|C11)?(?:{aliases})(?![^\W_])", re.IGNORECASE)
    for name, aliases in {
        "FDG": "fdg(?:pet)?",
        "AV45": "av-?45|florbetapir|fbp",
        "PIB": "pib",
        "FBB": "fbb|florbetaben",
        "AV1451": "av-?1451|flortaucipir|ftp",
        "FMM": "fmm|flutemetamol|flute",
    }.items()
}
_MODALITIES = {
    name: re.compile(rf"(?<![^\W_])(?<!space-)(?:{aliases})(?![^\W_])", re.IGNORECASE)
    for name, aliases in {
        "PET": "pet",
        "BOLD": "bold",
        "FLAIR": "flair",
        "T2": "t2w?",
        "T1": "t1w?|mp[-_]?rage|f?spgr",
    }.items()
}
_MPRAGE = re.compile(
    r"(?:adni|accelerated|sag(?:ittal)?|3d|t1)*mprage(?:adni|repeat|confirmed|iso|(?:grappa|sense)2?)*"
)
# IDs, dates and times. Without them, the paths of a cohort have few distinct components.
_LONG_NUMBER = re.compile(r"(?<![^\W_])(?:[IS]?\d{5,}|\d{4}-\d\d-\d\d[\d_.]*|sub-[^\W_]+)")
_FORMAT_RANKS = {".nii": 0, ".nii.gz": 0, ".mgz": 1, ".hdr": 2, ".img": 2}
_FORMAT_DIRECTORY = re.compile(r"(?<![^/])(?:analy[sz]e|nifti|nii|img|hdr|mgz)/", re.IGNORECASE)


class ImageType(NamedTuple):
    """What a path says about the type of its image. A part that it does not name is empty.

    Attributes:
        parts: SPM prefix, BIDS entities and suffix, and series description, as the path has them.
        modality: "PET", "BOLD", "FLAIR", "T2" or "T1".
        tracer: The usual abbreviation of the PET tracer.
    """

    parts: tuple[str, ...]
    modality: str
    tracer: str


def _get_format_rank(name: str) -> int | None:
    """Return the rank of an image format, lowest preferred, or None if `name` is not an image."""
    return _FORMAT_RANKS.get(name[len(strip_extension(name)) :].lower())


@lru_cache(maxsize=2**12)
def _search_vocabulary(component: str) -> tuple[str, ...]:
    """Return the modality and the tracer that one component of a path names, or ""."""
    return tuple(
        next((name for name, word in vocabulary.items() if word.search(component)), "")
        for vocabulary in (_MODALITIES, _TRACERS)
    )


def parse_image_type(path: ParsedPath, id_span: Span | None, visit_span: Span | None) -> ImageType:
    """Extract the image type from a path.

    Args:
        path: The path.
        id_span: Its participant ID, if known.
        visit_span: Its visit, if known, since a visit may be called "T2".

    Returns:
        The type.

    Examples:
        >>> from brainpace.data.inference.paths import parse_path
        >>> path = parse_path("mwp1sub-01_run-2_acq-fdg_pet.nii")
        >>> parse_image_type(path, path.participants[0], None)
        ImageType(parts=('mwp1', 'acq-fdg', 'pet'), modality='PET', tracer='FDG')
    """
    text, name_start = path.stem, path.stem.rfind("/") + 1
    for span in filter(None, (id_span, visit_span)):
        text = text[: span.start] + " " * len(span.text) + text[span.end :]
    modality = tracer = ""
    if _get_format_rank(path.name) is not None:
        # The file name takes precedence, then the nearest directory.
        hits = [_search_vocabulary(_LONG_NUMBER.sub("", part)) for part in text.split("/")[::-1]]
        modality, tracer = (next(filter(None, names), "") for names in zip(*hits, strict=True))
        modality = modality or ("PET" if tracer else "")
    prefix = path.stem[name_start : id_span.start] if id_span else ""
    if not (prefix.isalnum() and prefix.islower()):
        tissue_prefix = _TISSUE_PREFIX.match(text, name_start)
        prefix = tissue_prefix[0] if tissue_prefix else ""
    is_bids = "sub-" in path.stem[name_start:]
    entities = [
        entity.text
        for entity in path.entities
        if (key := entity.text.partition("-")[0]) not in _INSTANCE_ENTITIES
        and (is_bids or key in _TYPE_ENTITIES)
        # Outside PET, "acq" names a site's protocol and not a tracer.
        and (key != "acq" or modality == "PET")
        and not any(span and span.overlaps(entity) for span in (id_span, visit_span))
    ]
    suffix = _BIDS_SUFFIX.search(path.stem, name_start) if is_bids else None
    # The directory above the date may be the participant's own.
    description = "" if id_span and id_span.text in path.description else path.description
    parts = [prefix, *entities, suffix[1] if suffix else "", description]
    return ImageType(tuple(filter(None, parts)), modality, tracer)


def _normalize_part(part: str) -> str:
    """Remove case and punctuation, and unify the descriptions of ADNI's MP-RAGE sequence."""
    key = re.sub(r"[\W_]+", "", part).casefold()
    return "mprage" if _MPRAGE.fullmatch(key) else key


def _list_variants(image_types: Counter[ImageType]) -> list[tuple[str, int]]:
    """Count the files of each variant, by the first attribute in which the types differ."""
    names: dict[frozenset[str], str] = {}
    by_parts, by_modality, by_tracer = Counter[str](), Counter[str](), Counter[str]()
    for image_type, count in image_types.most_common():
        key = frozenset(map(_normalize_part, image_type.parts))
        by_parts[names.setdefault(key, "_".join(image_type.parts))] += count
        by_modality[image_type.modality] += count
        by_tracer[image_type.tracer] += count
    del by_modality[""], by_tracer[""]
    return max((by_parts, by_modality, by_tracer), key=lambda counts: len(counts) > 1).most_common()


def decide_image_type(
    image_types: Sequence[ImageType], stored_decisions: Sequence[Decision], allow_mixed: bool
) -> tuple[list[Decision], list[str]]:
    """Check that the scans of one source have one type, which is that of a stored run.

    Args:
        image_types: The type of each scan.
        stored_decisions: The decisions of the run whose models will be applied, if any.
        allow_mixed: Whether to accept any types.

    Returns:
        The decisions "image_type", "modality" and "tracer", where the paths name them, and the
        validation errors.
    """
    counts = Counter(image_types)
    variants, decisions, errors = _list_variants(counts), [], []
    if len(variants) > 1:
        summary = "; ".join(f"{name or 'other'} ({n} files)" for name, n in variants[:12])
        decisions.append(Decision("image_type", summary, "accepted by `mix_image_types`"))
        errors.append(
            f"The files are of several types: {summary}. Choose one with `files` or `exclude`, "
            "or accept them all with `mix_image_types`."
        )
    elif variants and variants[0][0]:
        decisions.append(Decision("image_type", variants[0][0], "every path names it"))
    for name, values in (
        ("modality", {image_type.modality for image_type in counts} - {""}),
        ("tracer", {image_type.tracer for image_type in counts} - {""}),
    ):
        if len(values) == 1:
            value, stored = min(values), get_decision_value(stored_decisions, name)
            decisions.append(Decision(name, value, "the paths name it"))
            if stored and stored != value:
                errors.append(
                    f"The paths name the {name} {value}, but the run was trained on {stored}. "
                    "Check `data`, or if the names are misleading, give `mix_image_types`."
                )
    return decisions, [] if allow_mixed else errors


def find_format_copies(names: Sequence[str]) -> dict[str, str]:
    """Find images that are also present in a preferred format: NIfTI, then MGZ, then Analyze.

    Args:
        names: The paths of one source.

    Returns:
        The preferred path for each copy. Both have the same name, and the same directory apart
        from one that is named after a format.

    Examples:
        >>> find_format_copies(["a.nii", "analyze/a.hdr", "b.hdr"])
        {'analyze/a.hdr': 'a.nii'}
    """
    ranks = {name: rank for name in names if (rank := _get_format_rank(name)) is not None}
    preferred: dict[str, str] = {}
    copies = {}
    for name in sorted(ranks, key=ranks.__getitem__):
        original = preferred.setdefault(_FORMAT_DIRECTORY.sub("", strip_extension(name)), name)
        if ranks[original] < ranks[name]:
            copies[name] = original
    return copies
