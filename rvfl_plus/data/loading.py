"""A dataset of connectomes or ready features, from files or from arrays."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from brainpace.data.cohort import Cohort, build_cohort
from brainpace.data.dataset import Dataset, PathLike, list_paths
from brainpace.data.decisions import Decision
from brainpace.data.duplicates import check_duplicates
from brainpace.data.loading import get_file_column, read_cohort
from brainpace.data.options import CohortOptions, Task
from brainpace.data.sources import Source
from brainpace.data.validation import add_scan_columns
from brainpace.errors import InputError, format_items, require
from brainpace.io.files import Arrays, compute_hash
from brainpace.io.tables import normalize_column_name, parse_numeric_column
from brainpace.settings import select_settings
from rvfl_plus.connectivity import count_regions
from rvfl_plus.data import feature_tables, file_layouts
from rvfl_plus.data.bold import Atlas, read_atlas
from rvfl_plus.data.connectome_reader import StoredView, read_connectome_block
from rvfl_plus.data.feature_tables import FeatureTable
from rvfl_plus.data.features import FeatureBlock, build_time_series_block
from rvfl_plus.data.options import ConnectivityOptions

Options = CohortOptions | ConnectivityOptions | Sequence[CohortOptions | ConnectivityOptions] | None
type Scans = Sequence[np.ndarray] | np.ndarray | pd.DataFrame | pd.Series

# Resuming compares this key, so it keeps the spelling of format 1.
PRIVILEGED_DIRECTORY_KEY = "a folder"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConnectomeDataset(Dataset):
    """A cohort and its features. `load_dataset` and `build_dataset` create one.

    Attributes:
        blocks: One view for each item of `data`: the scans' correlations, or ready features.
        privileged: Features for training only, of shape (n, p).
        privileged_scans: Correlations for training only.
        privileged_key: What the privileged features are, as a resumed run compares it.
        atlas: The label image of the first source.
    """

    blocks: tuple[FeatureBlock, ...]
    privileged: Float[np.ndarray, "n p"] | None = None
    privileged_scans: FeatureBlock | None = None
    privileged_key: str = ""
    atlas: Atlas | None = None

    @property
    def is_feature_table(self) -> bool:
        """Whether every view holds ready features."""
        return all(block.kind == "table" for block in self.blocks)

    def list_errors(self) -> list[str]:
        """Collect what makes the dataset unfit for training.

        Returns:
            The read errors, then each scan of any view that occurs under two participants.
        """
        return super().list_errors() + [
            error
            for index, block in enumerate(self.blocks[1:], 1)
            for error in check_duplicates(self.cohort, block.signatures, get_file_column(index))
        ]


def parse_numeric_columns(cohort: Cohort, names: Sequence[str]) -> Float[np.ndarray, "n columns"]:
    """Return the table columns `names` as numbers, NaN where missing, shape (n, len(names))."""
    columns = np.array([parse_numeric_column(cohort.table, name) for name in names], np.float32)
    return columns.reshape(len(names), len(cohort)).T


def _format_decision_name(name: str, view_index: int) -> str:
    return f"{name}_{view_index + 1}" if view_index else name


def _restore_views(reference: Arrays, decisions: Sequence[Decision]) -> list[StoredView]:
    views = []
    for index in range(sum(key.startswith("mean-") for key in reference)):
        suffix = _format_decision_name("", index)
        values = {
            d.name.removesuffix(suffix): d.value for d in decisions if d.name.endswith(suffix)
        }
        names = tuple(reference[f"names-{index}"].tolist())
        views.append(StoredView(len(reference[f"mean-{index}"]), names, values))
    return views


def _combine_contents(blocks: Sequence[FeatureBlock]) -> list[str]:
    return [compute_hash(row) for row in zip(*(block.contents for block in blocks), strict=True)]


def _name_views(paths: Sequence[Path]) -> list[str]:
    """Return each path's last component, numbered if it is not unique."""
    names = [path.resolve().name for path in paths]
    return [f"{name} ({i + 1})" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _drop_files_without_id(names: list[str]) -> list[str]:
    """With no table to match against, a file such as notes.txt among numbered ones is no scan."""
    numbered = [name for name in names if re.search(r"\d|sub-", str(Path(name).with_suffix("")))]
    return numbered if len(numbered) >= len(names) / 2 else names


def _open_source(
    path: Path,
    tables: Sequence[Path],
    cohort_options: CohortOptions,
    options: ConnectivityOptions,
    has_atlas: bool,
    stored: StoredView | None,
) -> tuple[Source, FeatureTable | None]:
    """List a view's scans, and read the view if it is a table or a directory of tables."""
    table_paths = [path]
    if not path.is_file():
        excluded = {table.name: table.resolve() for table in tables}
        names = [
            name
            for name in file_layouts.list_scan_files(path, cohort_options, has_atlas)
            if Path(name).name not in excluded or (path / name).resolve() not in excluded.values()
        ]
        table_paths = feature_tables.select_feature_tables(path, names, cohort_options)
        if not table_paths:
            return Source(path, names if tables else _drop_files_without_id(names)), None
    stored_names = stored.names if stored else None
    table = feature_tables.read_feature_tables(table_paths, cohort_options, options, stored_names)
    return Source(path, list(table.row_ids), row_ids=table.row_ids), table


def _check_feature_leaks(block: FeatureBlock, cohort: Cohort, remedy: str) -> FeatureBlock:
    """Refuse features that are the label, and note those that the cohort table has too."""
    names = feature_tables.find_label_columns(block, cohort)
    require(
        not names,
        f"{block.name}: the column {format_items(names)} is the label"
        f"{'' if cohort.is_regression else ', or is missing in exactly one class'}. {remedy}",
    )
    cohort_names = {normalize_column_name(str(name)) for name in cohort.table.cells}
    shared = [name for name in block.names if normalize_column_name(name) in cohort_names]
    note = (
        f"{block.name} shares the columns {format_items(shared)} with the cohort table. They are "
        "features at test time, and a clinical score can reveal the label."
    )
    return replace(block, notes=(*block.notes, note)) if shared else block


def _split_privileged(privileged: PathLike | Sequence[str] | None) -> tuple[list[Path], list[str]]:
    """Return (the directory of scans, if any; the table columns)."""
    if not privileged:
        return [], []
    if isinstance(privileged, Sequence) and not isinstance(privileged, str):
        return [], list(privileged)
    if Path(privileged).is_dir():
        return [Path(privileged)], []
    return [], [name.strip() for name in str(privileged).split(",") if name.strip()]


def read_dataset(
    cohort: PathLike | Sequence[PathLike] | None,
    data: PathLike | Sequence[PathLike],
    options: Options = None,
    privileged: PathLike | Sequence[str] | None = None,
    reference: Arrays | None = None,
    stored_decisions: Sequence[Decision] = (),
) -> ConnectomeDataset:
    """Read as `load_dataset` does, but collect errors in the dataset where reading can continue.

    Args:
        cohort: The cohort table; None for unlabeled scans.
        data: As for `load_dataset`.
        options: As for `load_dataset`.
        privileged: As for `load_dataset`.
        reference: For prediction, the run's reference arrays.
        stored_decisions: For prediction, the training cohort's decisions.

    Returns:
        The dataset, which is not validated yet.
    """
    cohort_options, scan_options = select_settings(options, CohortOptions, ConnectivityOptions)
    tables, paths = list_paths(cohort), list_paths(data)
    privileged_paths, privileged_columns = _split_privileged(privileged)
    stored_views: Sequence[StoredView | None] = [None] * (len(paths) + len(privileged_paths))
    if reference is None:
        atlas = read_atlas(Path(scan_options.atlas)) if scan_options.atlas else None
    else:
        atlas = (
            Atlas(reference["atlas"], reference["atlas_affine"]) if "atlas" in reference else None
        )
        stored_views = _restore_views(reference, stored_decisions)
        require(
            len(paths) == len(stored_views),
            f"The run needs {len(stored_views)} `data` sources, in its order; got {len(paths)}.",
        )
    require(paths, "`data` must name a directory of scans or a feature table.")
    sources, view_tables = [], []
    for index, (path, stored) in enumerate(
        zip(paths + privileged_paths, stored_views, strict=True)
    ):
        source, table = _open_source(
            path, tables, cohort_options, scan_options, bool(atlas), stored
        )
        is_optional = 0 < index < len(paths) and not scan_options.format_1_reader
        sources.append(source._replace(is_optional=is_optional))
        view_tables.append(table)
    scans, errors = read_cohort(
        tables or None, sources, cohort_options, reference is None, stored_decisions
    )

    blocks, decisions = [], list(scans.decisions)
    for index, view_name in enumerate(_name_views(paths + privileged_paths)):
        names, table = list(scans.scans[get_file_column(index)]), view_tables[index]
        if table is None:
            root, stored = sources[index].root, stored_views[index]
            block = read_connectome_block(root, names, scan_options, atlas, stored)
        else:
            block = feature_tables.build_table_block(view_name, table.values.reindex(names))
            block = replace(block, decisions=table.decisions)
            if reference is None and index < len(paths):
                block = _check_feature_leaks(block, scans, "Name it in `drop_features`.")
        if absent_count := (~block.is_present).sum():
            block = replace(block, notes=(*block.notes, f"{absent_count} scans lack {view_name}."))
        blocks.append(replace(block, name=view_name))
        decisions += [
            d._replace(name=_format_decision_name(d.name, index)) for d in block.decisions
        ]
        errors += block.errors
    if atlas and not errors and blocks[0].kind == "connectome":
        region_count = count_regions(blocks[0].feature_count)
        require(
            len(atlas.regions) == region_count,
            f"`atlas` has {len(atlas.regions)} regions, and the scans have {region_count}.",
        )
    optional_sources = {"privileged": privileged, "atlas": scan_options.atlas}
    return ConnectomeDataset(
        cohort=add_scan_columns(
            replace(scans, decisions=tuple(decisions)),
            length=blocks[0].frame_counts,
            content=_combine_contents(blocks),
        ),
        signatures=blocks[0].signatures,
        options=(cohort_options, scan_options),
        sources={"cohort": list(map(str, tables)), "data": list(map(str, paths))}
        | {name: str(value) for name, value in optional_sources.items() if value},
        notes=tuple(note for block in blocks for note in block.notes),
        read_errors=tuple(errors),
        blocks=tuple(blocks[: len(paths)]),
        privileged=parse_numeric_columns(scans, privileged_columns) if privileged_columns else None,
        privileged_scans=blocks[-1] if privileged_paths else None,
        privileged_key=PRIVILEGED_DIRECTORY_KEY
        if privileged_paths
        else ",".join(privileged_columns),
        atlas=atlas,
    )


def load_dataset(
    cohort: PathLike | Sequence[PathLike],
    data: PathLike | Sequence[PathLike],
    options: Options = None,
    *,
    privileged: PathLike | Sequence[str] | None = None,
) -> ConnectomeDataset:
    """Match a table to time series, matrices or ready features, and validate the result.

    Args:
        cohort: The cohort table, or several tables to join.
        data: A directory of scans, a feature table or a directory of feature tables; or several of
            these, as views. Every scan has the first view, and can lack the others.
        options: A `brainpace.CohortOptions`, a `rvfl_plus.ConnectivityOptions`, or a list of both.
        privileged: Table columns, or a directory of scans, to use in training only.

    Returns:
        The dataset.

    Raises:
        InputError: With every unreadable, inconsistent or duplicate scan.
    """
    dataset = read_dataset(cohort, data, options, privileged)
    dataset.validate()
    return dataset


def build_blocks(scans: Scans | Mapping[str, Scans]) -> tuple[FeatureBlock, ...]:
    """Build one block for each view of `scans`, which is as in `build_dataset`."""
    blocks = []
    for name, view in (scans if isinstance(scans, Mapping) else {"scans": scans}).items():
        items = list(view.to_numpy() if isinstance(view, pd.DataFrame | pd.Series) else view)
        first = next((item for item in items if item is not None), None)
        require(first is not None, f"{name} holds no scans.")
        if np.ndim(first) != 1:  # type: ignore[arg-type]
            blocks.append(build_time_series_block(name, items))
            continue
        rows = [np.full(np.shape(first), np.nan) if item is None else item for item in items]  # type: ignore[arg-type]
        try:
            values = np.array(rows, float)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} must hold equally many numbers for each scan: {error}"
            ) from None
        columns = view.columns if isinstance(view, pd.DataFrame) else None
        blocks.append(feature_tables.build_table_block(name, pd.DataFrame(values, columns=columns)))
    counts = {block.name: len(block.contents) for block in blocks}
    require(len(set(counts.values())) == 1, f"Views must have equally many scans; got {counts}.")
    return tuple(blocks)


def _check_array_leaks(block: FeatureBlock, cohort: Cohort) -> FeatureBlock:
    """Refuse row numbers too: dropping a column would change the shape that a model accepts."""
    if block.kind != "table":
        return block
    columns = zip(block.names, np.asarray(block.features).T, strict=True)
    names = [name for name, column in columns if feature_tables.is_row_number(column)]
    require(
        not names,
        f"{block.name}: the column {format_items(names)} is a row number or an ID, which can "
        "reveal the label. Remove it.",
    )
    return _check_feature_leaks(block, cohort, "Remove it.")


def build_dataset(
    scans: Scans | Mapping[str, Scans],
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    table: pd.DataFrame | dict | None = None,
    sites: ArrayLike | None = None,
    privileged: ArrayLike | None = None,
    positive: object = None,
    families: ArrayLike | None = None,
    task: Task = "classification",
) -> ConnectomeDataset:
    """Build and validate a dataset from arrays.

    Args:
        scans: One (time, regions) array for each scan, or ready features of shape (n, d). For
            several views, a mapping from names to either; None stands for a scan that lacks one.
        labels: The class or the target of each scan, shape (n,).
        groups: The participant of each scan, shape (n,). By default, each scan is a participant.
        table: The columns that the configuration names, with one row for each scan.
        sites: The site of each scan, shape (n,).
        privileged: Features to use in training only, shape (n, p).
        positive: The patient class; required if the names of two classes leave it unclear.
        families: The family of each scan, shape (n,). A family is never split between folds.
        task: "classification", or "regression" if `labels` are numbers to predict.

    Returns:
        The dataset.

    Raises:
        InputError: If shapes disagree, one scan occurs under two participants, or a feature is
            the label or a row number.

    Examples:
        >>> series = np.random.default_rng(0).normal(size=(6, 40, 8))
        >>> build_dataset(series, ["control", "autism"] * 3)
        <ConnectomeDataset: 6 scans of 6 participants; classes autism, control>
    """
    blocks = build_blocks(scans)
    scan_count = len(blocks[0].contents)
    cohort = build_cohort(scan_count, labels, groups, sites, table, positive, families, task)
    blocks = tuple(_check_array_leaks(block, cohort) for block in blocks)
    columns = None if privileged is None else np.column_stack([np.asarray(privileged, np.float32)])
    require(
        columns is None or len(columns) == len(cohort),
        f"privileged must have one row for each of the {len(cohort)} scans.",
    )
    names = {
        get_file_column(view): [f"{block.name}[{index}]" for index in range(len(cohort))]
        for view, block in enumerate(blocks)
    }
    contents = _combine_contents(blocks)
    dataset = ConnectomeDataset(
        cohort=add_scan_columns(cohort, **names, length=blocks[0].frame_counts, content=contents),
        signatures=blocks[0].signatures,
        notes=tuple(note for block in blocks for note in block.notes),
        blocks=blocks,
        privileged=columns,
        privileged_key="" if columns is None else compute_hash(columns),
    )
    dataset.validate()
    return dataset
