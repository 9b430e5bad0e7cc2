"""Transfer from a stored run: which scans its models saw, and which model a fold may start from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from brainpace.data.duplicates import Signatures, find_matching_signatures
from brainpace.data.identifiers import normalize_participant_id
from brainpace.errors import InputError, format_items, require
from brainpace.evaluation.cross_validation import TrainingSplit
from brainpace.evaluation.design import Design
from brainpace.evaluation.jobs import Job
from brainpace.io.files import Arrays, compute_hash
from brainpace.runs.directory import RunDirectory
from brainpace.runs.stored_run import StoredRun
from cl_ad.config import TrainConfig
from cl_ad.data.loading import VolumeDataset, get_channel_signatures, get_input_shape
from cl_ad.data.preprocessing import Space
from cl_ad.training.linear_baseline import LINEAR_MODEL_KEY
from cl_ad.training.model import split_members
from cl_ad.training.transfer import select_source_state

ScanMask = Bool[np.ndarray, " scans"]
_IDENTITY_KEY, _SIGNATURE_KEY = "inherited-identities", "inherited-signatures"
_INPUT_KEY = "--init_from"


def _list_participant_keys(participant_ids: Iterable[str]) -> list[str]:
    """Normalize the IDs, which a cohort from arrays does not do."""
    return [normalize_participant_id(text) or text for text in participant_ids]


class SeenScans(NamedTuple):
    """The scans that a model was trained or validated on, itself or through its sources.

    Attributes:
        participants: Their normalized participant IDs.
        families: Their values of `group_column`.
        contents: The hashes of their files.
        signatures: The signatures of all their channels, shape (n, 16).
    """

    participants: frozenset[str]
    families: frozenset[str]
    contents: frozenset[str]
    signatures: Signatures

    def to_arrays(self) -> Arrays:
        """Return the record by storage key, for a model that inherits it."""
        identities = json.dumps([sorted(values) for values in self[:3]])
        return {
            _IDENTITY_KEY: np.frombuffer(identities.encode(), np.uint8),
            _SIGNATURE_KEY: self.signatures,
        }

    @classmethod
    def from_job(cls, run: StoredRun, job: Job, model: Arrays) -> "SeenScans":
        """Collect the scans of `job`, and those that its stored `model` inherited."""
        result = run.directory.read_job_result(job)
        indices = np.r_[result.train, result.validation]
        scans = run.results.cohort.scans.iloc[indices]
        own = _list_participant_keys(scans["person"]), scans.get("group", ()), scans["content"]
        signatures = get_channel_signatures(run.reference)[indices].reshape(-1, 16)
        inherited: list[list[str]] = [[], [], []]
        if _IDENTITY_KEY in model:
            inherited = json.loads(model[_IDENTITY_KEY].tobytes())
            signatures = np.unique(np.vstack([signatures, model[_SIGNATURE_KEY]]), axis=0)
        participants, families, contents = (
            frozenset([*first, *second]) - {""}
            for first, second in zip(own, inherited, strict=True)
        )
        return cls(participants, families, contents, signatures)

    def find_scans(self, dataset: VolumeDataset, by_id: bool) -> ScanMask:
        """Mark every scan of the participants of `dataset` who were seen, and of their relatives.

        Args:
            dataset: The scans to look up, on the model's grid.
            by_id: Whether an equal ID is the same participant or family. Contents always count.

        Returns:
            The mask, shape (n_scans,).
        """
        cohort, signatures = dataset.cohort, dataset.get_channel_signatures()
        is_seen = cohort.scans["content"].isin(self.contents).to_numpy(copy=True)
        pairs = find_matching_signatures(signatures.reshape(-1, 16), self.signatures)
        is_seen[[index // signatures.shape[1] for index, _ in pairs]] = True
        if by_id:
            keys = _list_participant_keys(cohort.scans["person"])
            is_seen |= [key in self.participants for key in keys]
        if by_id and "group" in cohort.scans:
            is_seen |= cohort.scans["group"].isin(self.families).to_numpy()
        return np.isin(cohort.group_indices, cohort.group_indices[is_seen])


def find_seen_scans(
    run: StoredRun, jobs: Iterable[Job], dataset: VolumeDataset, by_id: bool
) -> ScanMask:
    """Mark the scans of participants whom a run's models or their sources saw, and of relatives.

    Args:
        run: The stored run.
        jobs: The jobs of the models.
        dataset: The scans to look up, on the run's grid.
        by_id: Whether an equal ID is the same participant. Contents always count.

    Returns:
        The mask, shape (n_scans,).
    """
    is_transfer = "init_from" in run.metadata.sources
    records = (
        SeenScans.from_job(run, job, run.directory.load_model(job) if is_transfer else {})
        for job in jobs
    )
    return np.any([record.find_scans(dataset, by_id) for record in records], axis=0)


def _hash_model(model: Arrays) -> str:
    return compute_hash(*(part for key in sorted(model) for part in (key, model[key])))


class SourceModel(NamedTuple):
    """A model that a fold may start from, without its weights.

    Attributes:
        job: Its job in the source run.
        model_hash: The hash of its stored arrays.
        config: The settings that it was trained with.
        shapes: The shape of each array of its state, by storage key.
        seen: The scans that it saw.
        seen_mask: The scans of the new cohort whose participant or family it saw, shape (n_scans,).
    """

    job: Job
    model_hash: str
    config: TrainConfig
    shapes: Mapping[str, tuple[int, ...]]
    seen: SeenScans
    seen_mask: ScanMask


@dataclass(frozen=True, eq=False)
class TransferSource:
    """The models of one method of a stored run, in order of preference.

    Attributes:
        directory: The source run.
        design: Its cross-validation.
        models: Its finished models.
        has_same_target: Whether it predicts the same classes, or the same continuous column.
        participant_ids: The participant of each scan of the new cohort, for error messages.
    """

    directory: RunDirectory
    design: Design
    models: Sequence[SourceModel]
    has_same_target: bool
    participant_ids: np.ndarray

    def select_model(self, training: TrainingSplit) -> SourceModel:
        """Return the first model that saw no scan of the cohort outside `training`.

        Raises:
            InputError: If there is none.
        """
        is_held_out = np.ones(len(self.participant_ids), bool)
        is_held_out[np.r_[training.indices, training.validation_indices]] = False
        model = min(self.models, key=lambda model: (model.seen_mask & is_held_out).sum())
        overlap = list(dict.fromkeys(self.participant_ids[model.seen_mask & is_held_out]))
        own_splits = self.directory.path / "splits.csv"
        splitting = f'`folds={self.design.folds}`, or on the same cohort `splits="{own_splits}"`'
        require(
            not overlap,
            f"Every model of `init_from` {self.directory.path} has seen held-out participants of "
            f"a fold, itself or through its own source: at least {len(overlap)} "
            f"({format_items(overlap, 5)}). Split as that run does ({splitting}), and omit "
            "`tune`, whose inner folds it has seen. Or leave the shared participants out. If only "
            "the IDs coincide, set `different_people`.",
        )
        return model

    def keeps_head(self, model: SourceModel, config: TrainConfig) -> bool:
        """Return whether the outputs of `model` mean the same under the new run's `config`."""
        return self.has_same_target and model.config.privileged == config.privileged

    def load_states(self, model: SourceModel, config: TrainConfig) -> list[Arrays]:
        """Read the layers of each ensemble member of `model` that apply under `config`."""
        arrays = self.directory.load_model(model.job)
        require(
            _hash_model(arrays) == model.model_hash,
            f"The model {model.job} of `init_from` {self.directory.path} changed during this run.",
        )
        keeps_head = self.keeps_head(model, config)
        return [select_source_state(member, keeps_head) for member in split_members(arrays)]

    def assign_folds(self, design: Design) -> Int[np.ndarray, "repeats scans"] | None:
        """Put each shared participant in the test fold of a model that did not see them.

        Args:
            design: The new run's cross-validation.

        Returns:
            `Cohort.fixed_folds`; None if nothing is shared, or if the designs do not correspond.
        """
        masks = {model.job[1:]: model.seen_mask for model in self.models if not model.job.is_final}
        is_k_fold = design.split == "kfold" and not (design.splits or design.test_fraction)
        if not (is_k_fold and design.folds == self.design.folds and np.any(list(masks.values()))):
            return None
        repeat_count = max(masks)[0] + 1
        # Further repeats would have the same test sets, and count as new folds in the statistics.
        require(
            design.repeats <= repeat_count,
            f"`init_from` shares participants with this cohort, so its folds are reused. It has "
            f"{repeat_count} `repeats`; got {design.repeats}.",
        )
        unseen = np.zeros(len(self.participant_ids), bool)
        is_seen = np.array(
            [[masks.get((r, f), unseen) for f in range(design.folds)] for r in range(repeat_count)]
        )
        return np.where(is_seen.any(1) & ~is_seen.all(1), is_seen.argmin(1), -1)

    def hash_inputs(self, design: Design) -> dict[str, str]:
        """Return the entries of `RunMetadata.inputs` that must not change when a run resumes."""
        inputs = {_INPUT_KEY: compute_hash(self.models[0].job.method)}
        inputs |= {f"{_INPUT_KEY} {model.job}": model.model_hash for model in self.models}
        folds = self.assign_folds(design)
        return inputs | {
            f"{_INPUT_KEY} folds of repeat {r}": compute_hash(None if folds is None else folds[r])
            for r in range(design.repeats)
        }


def _open_source_run(path: Path, method: str | None) -> StoredRun:
    """The best method is no default, since its rank depends on the new run's test participants."""
    run = StoredRun(path, "cnn", None)
    methods = run.results.methods
    networks = [name for name in methods if name != "linear"]
    if method is None and ("simple" in networks or len(networks) == 1):
        method = "simple" if "simple" in networks else networks[0]
    require(
        method in networks,
        f"`init_method` must name a network of {path} ({format_items(networks, 20) or 'none'}); "
        f"got {method!r}.",
    )
    return StoredRun(path, "cnn", method)


def _require_same_inputs(run: StoredRun, dataset: VolumeDataset) -> None:
    """Weights, and the signatures that detect shared scans, are valid on one grid only."""
    expected, actual = get_input_shape(run.reference), dataset.volumes.shape[1:]
    require(
        expected == actual,
        f"`init_from` takes volumes of shape {expected}; got {actual}. Use its `shape` and its "
        "number of channels.",
    )
    if dataset.space is None or "box" not in run.reference:
        return
    source, target = Space.from_arrays(run.reference), dataset.space
    require(
        np.allclose(source.grid.box, target.grid.box, atol=1e-3),
        f"`init_from` has the box {source.grid.box.round().tolist()} mm, and these scans "
        f"{target.grid.box.round().tolist()}. Use the same `template` or `register` in both runs.",
    )
    hashes = {
        compute_hash(*space._replace(grid=source.grid, clip_outliers=True).to_arrays().values())
        for space in (source, target)
    }
    require(
        len(hashes) == 1,
        "`init_from` preprocessed its scans differently. Use its `register`, `template`, "
        "`intensity` and `reference_region`.",
    )


def open_transfer_source(
    dataset: VolumeDataset, config: TrainConfig, stored_inputs: Iterable[str] = ()
) -> TransferSource:
    """Read what the models of `config.init_from` saw.

    Args:
        dataset: The new run's dataset.
        config: The new run's settings.
        stored_inputs: The keys of `RunMetadata.inputs`, if the new run is being resumed. Models
            that it already lists stay first, so that a resumed job keeps its source.

    Returns:
        The source, which prefers its final model, and then its folds in order.

    Raises:
        InputError: If the source is no run of a network on the same kind of input.
    """
    try:
        run = _open_source_run(Path(config.init_from or "").resolve(), config.init_method)
    except InputError as error:
        raise InputError(f"`init_from` cannot be used. {error}") from error
    _require_same_inputs(run, dataset)
    ranks = {key: rank for rank, key in enumerate(stored_inputs)}
    jobs = [*filter(run.directory.is_done, [run.final_job]), *sorted(run.job_results)]
    jobs.sort(key=lambda job: ranks.get(f"{_INPUT_KEY} {job}", len(ranks)))

    def describe_model(job: Job) -> SourceModel:
        arrays = run.directory.load_model(job)
        require(LINEAR_MODEL_KEY not in arrays, f"{job.method} of `init_from` is not a network.")
        seen = SeenScans.from_job(run, job, arrays)
        return SourceModel(
            job,
            _hash_model(arrays),
            run.restore_config(TrainConfig, arrays),
            {key: array.shape for key, array in split_members(arrays)[0].items()},
            seen,
            seen.find_scans(dataset, not config.different_people),
        )

    source, target = run.results.cohort, dataset.cohort
    return TransferSource(
        run.directory,
        run.metadata.restore(Design),
        [describe_model(job) for job in jobs],
        source.classes == target.classes
        and (not target.is_regression or source.label_column == target.label_column),
        target.scans["participant_id"].to_numpy(),
    )
