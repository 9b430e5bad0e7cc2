"""Settings of the CNN study."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from brainpace.errors import require
from brainpace.settings import Settings, define_setting, range_from

METHODS = (
    "simple", "focal", "mmse", "task", "roi", "spl", "spcl1", "spcl2",
    "robust_spl", "superloss", "teacher", "ordinal", "class_balanced",
    "random_pace", "anti_spl", "linear",
)  # fmt: skip
DEFAULT_METHODS = ("simple", "spl", "robust_spl")

# The published training procedure, which was also the default of format-1 runs.
_PUBLISHED_TRAINING: dict[str, Any] = {
    "epochs": 100,
    "budget": "epochs",
    "learning_rate": 1e-3,
    "schedule": "constant",
    "weight_decay": 0.0,
    "scale_dense_updates": False,
    "patience": 50,
    "keep": "best",
    "validate": True,
    "augment": (),
    "flip": False,
    "widths": (8, 16, 32),
    "center_filters": False,
}


@dataclass(frozen=True)
class TrainConfig(Settings):
    """The network, its training, and the inputs of the curricula.

    Examples:
        >>> TrainConfig(epochs=30).schedule, TrainConfig.paper().schedule
        ('warmup_cosine', 'constant')
    """

    epochs: int = define_setting(50, "Total number of epochs.", within=(1, 100_000))
    epochs_per_round: bool = define_setting(False, "Train each round for `epochs` epochs.")
    class_weights: Literal["balanced", "published", "none"] = define_setting(
        "balanced",
        "Inverse frequency for every strategy, for the published ones only, or for none.",
    )
    batch_size: int = define_setting(16, "Scans in a batch.", within=(1, 4096))
    learning_rate: float = define_setting(
        2e-3, "Peak learning rate of AdamW.", within=range_from(1e-12)
    )
    schedule: Literal["warmup_cosine", "constant", "cosine"] = define_setting(
        "warmup_cosine",
        "Learning rate: linear warm-up then cosine decay by step, over all rounds; constant; or "
        "cosine decay by epoch in each round.",
    )
    weight_decay: float = define_setting(0.05, "Decoupled weight decay.", within=range_from(0))
    patience: int | None = define_setting(
        None, "Stop after this many epochs with no lower validation loss.", within=range_from(1)
    )
    keep: Literal["best", "last"] | None = define_setting(
        None,
        "Keep the weights of the best validation epoch, or of the last epoch. By default the "
        "last, unless `patience` is set. With last, all epochs run, whatever `patience` is.",
    )
    widths: tuple[int, ...] | None = define_setting(
        None,
        "Filters in each block of the published network. By default 8,16,32, without the last "
        "block if it would leave under 256 voxels.",
        within=(1, 1024),
    )
    readout: Literal["flatten", "average"] = define_setting(
        "flatten",
        "Input of the dense layer: every voxel of the last block, or each filter's mean.",
    )
    dense: int = define_setting(64, "Units in the dense layer.", within=(1, 8192))
    dropout: float = define_setting(0.0, "Dropout before the dense layer.", within=(0, 0.99))
    precision: Literal["float32", "bfloat16"] = define_setting(
        "float32", "Data type of the feature maps on a GPU or TPU. CPUs use float32."
    )
    standardize: bool = define_setting(
        False, "Z-score each voxel with the mean and SD of the training scans."
    )
    augment: tuple[Literal["flip", "shift", "intensity", "noise", "translate", "contrast"], ...] = (
        define_setting(("shift", "contrast"), "Random transformations of training scans.")
    )
    pacing: Literal["linear", "root", "quadratic", "exponential", "logarithmic", "step"] = (
        define_setting("exponential", "Pacing schedule of SPCL and the controls.")
    )
    start_share: float = define_setting(
        0.02, "Fraction of samples that SPCL and the controls start with.", within=(1e-6, 1)
    )
    memory: float = define_setting(1.0, "Weight of past losses in SPCL.", within=(0, 1))
    weighting: Literal["hard", "linear", "logarithmic", "mixture"] = define_setting(
        "hard", "Sample weights of SPL."
    )
    prior: str | None = define_setting(
        None, "A column that replaces SPCL's prior: low values are easy."
    )
    intermediate: str = define_setting("MCI", "The class that lies between the other two.")
    score: str = define_setting("MMSE", "The column of clinical scores; higher is healthier.")
    cutoff: float = define_setting(24.0, "The lowest score that means no dementia.")
    network: Literal["published", "conv5_fc3", "sfcn", "resnet"] = define_setting(
        "published", "The architecture."
    )
    budget: Literal["steps", "epochs"] = define_setting(
        "steps",
        "What is equal between strategies: gradient steps (an epoch repeats the included scans "
        "until it has as many as the training set), or epochs of one pass over the included scans.",
    )
    flip: bool = define_setting(
        True,
        "Flip training scans left to right at random, and average the predictions for a scan and "
        "its mirror image. Skipped in a fold whose classes differ by side. Turn it off for a "
        "lateralized disease.",
    )
    ensemble: int = define_setting(
        1, "Networks to train in each fold. Their probabilities are averaged.", within=(1, 100)
    )
    validate: bool = define_setting(
        False,
        "Hold out a fifth of the training participants for a validation loss, even when the last "
        "epoch is kept.",
    )
    scale_dense_updates: bool = define_setting(
        True,
        "Multiply the initial weights and the learning rate of a dense layer with over 256 inputs "
        "by 256 / inputs, which counters dead units, and restart a network that collapses anyway.",
    )
    privileged: tuple[str, ...] = define_setting(
        (), "Numeric columns that are used in training only, as auxiliary regression targets."
    )
    privileged_weight: float = define_setting(
        1.0, "Weight of the auxiliary mean squared error.", within=range_from(0)
    )
    class_order: tuple[str, ...] = define_setting(
        (),
        "The classes in order, for the ordinal method. By default `intermediate` is the middle "
        "of three classes.",
    )
    covariates: tuple[str, ...] = define_setting(
        (),
        "Columns that the model uses besides the scan, and that prediction needs too. Write "
        "NAME:category for numbers that are codes.",
    )
    init_from: str | None = define_setting(
        None, "A run directory. Each fold starts from a model of it that never saw the test fold."
    )
    init_method: str | None = define_setting(
        None, "The method of `init_from`. By default its only network, or simple."
    )
    freeze: tuple[str, ...] = define_setting(
        (),
        "Layers that keep the weights of `init_from`, as blocks or blocks.0; all is every layer "
        "but the head.",
    )
    different_people: bool = define_setting(
        False, "IDs that also occur in `init_from` belong to other participants."
    )
    center_filters: bool = define_setting(
        True,
        "Constrain three quarters of the published network's first filters to sum to zero, so "
        "that they respond to local contrast, and start the others as local averages.",
    )

    # The published comparison varies class weights and training length too.
    PUBLISHED: ClassVar[dict[str, Any]] = _PUBLISHED_TRAINING | {
        "epochs_per_round": True,
        "class_weights": "published",
    }
    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = _PUBLISHED_TRAINING
    CLASSIFICATION_ONLY: ClassVar[tuple[str, ...]] = ("class_order", "intermediate", "cutoff")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.widths != (), "TrainConfig.widths needs at least one block; got none.")

    @property
    def keeps_best(self) -> bool:
        """Whether the weights of the best validation epoch are kept."""
        return self.keep == "best" or (self.keep is None and self.patience is not None)

    @property
    def validation_parts(self) -> int:
        """One part in this many of the training participants is held out; 0 for none."""
        return 5 if self.validate or self.keeps_best else 0
