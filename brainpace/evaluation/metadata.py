"""The description of a run, which a run directory stores as run.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from brainpace.data.decisions import Decision
from brainpace.data.options import Task
from brainpace.errors import require
from brainpace.evaluation.jobs import Job
from brainpace.settings import Settings

FORMAT = 2


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """What a run computed, from which inputs, and with which settings.

    Attributes:
        format: The version of the directory format that started the run.
        study: The study's name, which is also its command.
        recipe: "paper" if the settings are the published protocol, else "default".
        settings: The fields of every settings class, by name. `restore` gives typed settings.
        sources: The paths that the data was read from, by parameter, and the
            "working_directory" that they are relative to.
        inputs: Hashes of the inputs other than the scans, by name.
        methods: For each method, a hash of its code; empty for a built-in method.
        contrast: The two methods that the user last chose to contrast, if any.
        planned_contrast: The last `contrast` that was chosen before both methods had results.
        fingerprint: A hash of the scans' identities, labels and contents.
        classes: The class names, in the order of the probability columns.
        positive: The index of the patient class, if there is one.
        synthetic: Whether the data is synthetic.
        versions: The versions of Python and of the main packages.
        devices: The kinds of device that ran the jobs.
        jobs: Every job that was requested, finished or not.
        decisions: What was inferred about the cohort.
        task: "classification" or "regression".
        definitions: For each method that is not a built-in one under its own name, its definition
            in prose.
    """

    format: int = FORMAT
    study: str = ""
    recipe: str = "default"
    settings: Mapping[str, object] = field(default_factory=dict)
    sources: Mapping[str, str | list[str]] = field(default_factory=dict)
    inputs: Mapping[str, str] = field(default_factory=dict)
    methods: Mapping[str, str] = field(default_factory=dict)
    contrast: tuple[str, ...] | None = None
    planned_contrast: tuple[str, ...] | None = None
    fingerprint: str = ""
    classes: tuple[str, ...] = ()
    positive: int | None = None
    synthetic: bool = False
    versions: Mapping[str, str] = field(default_factory=dict)
    devices: tuple[str, ...] = ()
    jobs: tuple[Job, ...] = ()
    decisions: tuple[Decision, ...] = ()
    task: Task = "classification"
    definitions: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_regression(self) -> bool:
        """Whether the run predicts a number."""
        return self.task == "regression"

    def restore[S: Settings](self, settings_class: type[S]) -> S:
        """Return the run's instance of `settings_class`.

        Args:
            settings_class: A subclass of `Settings`, such as `brainpace.Design`.

        Returns:
            The stored settings. Fields that are newer than the run take the value that
            reproduces its behavior.
        """
        return settings_class.from_mapping({**settings_class.FORMAT_1_DEFAULTS, **self.settings})

    def get_format_defaults(self, settings_class: type[Settings]) -> dict[str, object]:
        """Find the former defaults that this run uses, so that its command still resumes it.

        Args:
            settings_class: A subclass of `Settings`.

        Returns:
            Values by field name; none for a run of the current format.
        """
        if self.format > 1:
            return {}
        stored = self.restore(settings_class)
        return {
            name: value
            for name, value in settings_class.FORMAT_1_DEFAULTS.items()
            if getattr(stored, name) in (value, (value,))
        }

    def to_json(self) -> str:
        """Serialize the metadata.

        Returns:
            The content of run.json.
        """
        document = {
            "format": self.format,
            "study": self.study,
            "recipe": self.recipe,
            "settings": self.settings,
            "sources": self.sources,
            "inputs": self.inputs,
            "methods": self.methods,
            "contrast": self.contrast,
            "planned_contrast": self.planned_contrast,
            "fingerprint": self.fingerprint,
            "classes": self.classes,
            "positive": self.positive,
            "synthetic": self.synthetic,
            "versions": self.versions,
            "devices": self.devices,
            "jobs": self.jobs,
            "decisions": self.decisions,
            "task": self.task,
            "definitions": self.definitions,
        }
        return json.dumps(document, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "RunMetadata":
        """Parse run.json.

        Args:
            text: Its content.

        Returns:
            The metadata.

        Raises:
            InputError: If its format is newer than this release.
            ValueError, KeyError, TypeError: If it is damaged.
        """
        document = json.loads(text)
        require(
            document["format"] <= FORMAT,
            f"The run has format {document['format']}. Upgrade brainpace to open it.",
        )
        planned_contrast = document.get("planned_contrast", document["contrast"])
        return cls(
            format=document["format"],
            study=document["study"],
            recipe=document["recipe"],
            settings=document["settings"],
            sources=document["sources"],
            inputs=document["inputs"],
            methods=document["methods"],
            contrast=tuple(document["contrast"] or ()) or None,
            planned_contrast=tuple(planned_contrast or ()) or None,
            fingerprint=document["fingerprint"],
            classes=tuple(document["classes"]),
            positive=document["positive"],
            synthetic=document["synthetic"],
            versions=document["versions"],
            devices=tuple(document["devices"]),
            jobs=tuple(Job(*job) for job in document["jobs"]),
            decisions=tuple(Decision(*entry) for entry in document.get("decisions", ())),
            task=document.get("task", "classification"),
            definitions=document.get("definitions", {}),
        )
