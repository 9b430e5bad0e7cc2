"""Settings of the cross-validation."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from brainpace.errors import require
from brainpace.settings import Settings, define_setting, range_from


@dataclass(frozen=True)
class Design(Settings):
    """How participants are split, and the controls that apply to every method."""

    folds: int = define_setting(5, "Number of folds of participants.", within=range_from(2))
    fold: int | None = define_setting(
        None, "Run only the fold with this index, from 0.", within=range_from(0)
    )
    repeats: int = define_setting(1, "Number of repeats, each with new folds.", within=(1, 1000))
    seed: int = define_setting(0, "Seed of the splits and the training.", within=range_from(0))
    split: Literal["kfold", "site"] = define_setting("kfold", "k folds, or leave one site out.")
    shuffle_labels: bool = define_setting(
        False, "Shuffle labels between participants, independently for each repeat."
    )
    label_noise: float = define_setting(
        0.0,
        "Fraction of the training participants who get a wrong class, or another one's target.",
        within=(0, 1),
    )
    probabilities: Literal["prevalence", "balanced"] = define_setting(
        "prevalence",
        "The class prior of a class-weighted model's probabilities: the training prevalence, or "
        "equal classes. The predicted class is the same under both.",
    )
    splits: str | None = define_setting(
        None, "Your own splits: a splits.csv, or a split directory of ClinicaDL."
    )
    test_fraction: float = define_setting(
        0.0, "Hold out this fraction of the participants as one fixed test set.", within=(0, 0.9)
    )

    PUBLISHED: ClassVar[dict[str, Any]] = {"probabilities": "balanced"}
    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = {"probabilities": "balanced"}
    CLASSIFICATION_ONLY: ClassVar[tuple[str, ...]] = ("probabilities",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            sum([self.split == "site", bool(self.splits), bool(self.test_fraction)]) < 2,
            'Give only one of `split="site"`, `splits` and `test_fraction`.',
        )
        require(
            not self.test_fraction or self.repeats == 1,
            f"`test_fraction` gives one test set, so `repeats` must be 1; got {self.repeats}.",
        )


@dataclass(frozen=True)
class Tuning(Settings):
    """A search over the study's settings, on inner folds of each training fold.

    Examples:
        >>> Tuning(tune=["learning_rate=0.001,0.003", "widths=8+16,16+32"], trials=3).trials
        3
    """

    tune: tuple[str, ...] = define_setting(
        (),
        "A setting and its values, as learning_rate=0.001,0.003. Join a list's items with +.",
        repeat=True,
    )
    trials: int | None = define_setting(
        None, "Try only this many random points of the grid.", within=range_from(1)
    )
    tune_folds: int = define_setting(3, "Number of inner folds of the search.", within=(2, 20))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.tune or not self.trials, "`trials` needs a grid in `tune`.")
