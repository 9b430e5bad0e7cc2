"""Settings of the connectome study."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from brainpace.errors import require
from brainpace.settings import Settings, define_setting

METHODS = ("elm", "rvfl", "rvfl_plus", "cmc", "spl_cmc", "linear")
DEFAULT_METHODS = ("elm", "rvfl", "cmc", "spl_cmc")
Activation = Literal["sigmoid", "sine", "hard_limit", "triangular", "radial_basis"]
ConnectivityKind = Literal["log_euclidean", "correlation", "fisher_z", "partial", "tangent"]
CascadeScores = Literal["held_out", "residuals", "in_sample"]
Stopping = Literal["blend", "held_out", "published"]
ACTIVATIONS = get_args(Activation)
CONNECTIVITIES = get_args(ConnectivityKind)
_POSITIVE = (1e-12, 1e12)


@dataclass(frozen=True)
class PipelineConfig(Settings):
    """Settings of the pipeline from connectomes to labels. It is fitted on training folds only.

    Where a field lists candidates, inner folds select one. The first is the baseline, which
    another candidate must beat by `standard_errors`.

    Examples:
        >>> PipelineConfig(covariates="age").covariates
        ('age',)
        >>> PipelineConfig.paper().features
        50
    """

    connectivity: ConnectivityKind = define_setting(  # noqa: RUF009
        "log_euclidean", "The connectivity measure."
    )
    shrinkage: float = define_setting(
        0.5, "Shrinkage toward the identity before a logarithm or an inverse.", within=(0, 0.999)
    )
    normalize_frames: bool = define_setting(
        True, "Scale each frame of a time series to the same norm before correlating."
    )
    autocorrelation: float = define_setting(
        0.05, "Weight of the regions' autocorrelation, relative to the edges.", within=(0, 1000)
    )
    combine_views: Literal["weighted", "concatenated"] = define_setting(
        "weighted", "Give each view a weight on inner folds, or treat all as one table."
    )
    remove_site: bool = define_setting(True, "Subtract each site's training mean.")
    shrink_site_means: bool = define_setting(
        True, "For test scans, shrink a small site's mean connectome toward the pooled mean."
    )
    combat: bool = define_setting(False, "Harmonize the sites' means and variances, by ComBat.")
    confounds: tuple[str, ...] = define_setting((), "Numeric columns to regress out, such as age.")
    covariates: tuple[str, ...] = define_setting(
        (), "Numeric columns that are known at test time and that the model may use, such as age."
    )
    covariate_weights: tuple[float, ...] = define_setting(
        (0.5, 0.25, 0.0), "Candidate weights of the covariates' interactions.", within=(0, 1)
    )
    weight_edges: bool = define_setting(
        True, "Give more weight to edges whose training mean is high."
    )
    p_threshold: float = define_setting(
        1.0, "Select edges whose t-test has a lower p-value.", within=(1e-30, 1)
    )
    features: int = define_setting(
        0, "Number of edges that mRMR selects; 0 disables it.", within=(0, 10_000)
    )
    relevance: Literal["f_test", "mutual_information"] = define_setting("f_test", "mRMR's measure.")
    mrmr_form: Literal["difference", "quotient"] = define_setting("quotient", "mRMR's form.")
    unit_rows: bool = define_setting(
        True,
        "Scale each scan's features to unit norm. Tables, and views of under 50 features, are "
        "divided by one constant instead.",
    )
    unit_table_rows: bool = define_setting(
        False, "Scale each row to unit norm in tables and narrow views too."
    )
    hidden: int = define_setting(100, "Random hidden units in a column.", within=(1, 10_000))
    hidden_gain: float = define_setting(
        0.1, "Scale of the hidden units, relative to the direct links.", within=_POSITIVE
    )
    activation: Activation = define_setting(  # noqa: RUF009
        "sigmoid", "Activation of the hidden units."
    )
    layers: int = define_setting(4, "Layers of the cascade.", within=(1, 64))
    columns: int = define_setting(2, "Columns in each layer.", within=(1, 64))
    ridge: tuple[float, ...] | None = define_setting(
        None,
        "Candidates for 1/C. By default 1, 0.3, 3 and 10; for tables and regression also 0.1 and "
        "0.01.",
        within=_POSITIVE,
    )
    epsilon: tuple[float, ...] = define_setting(
        (1000.0, 100.0, 10.0, 1.0), "Candidates for the privileged features' ε.", within=_POSITIVE
    )
    cascade_epsilon: float | None = define_setting(
        None, "A fixed ε for the previous layer's output. By default it is tuned.", within=_POSITIVE
    )
    cascade_strengths: tuple[float, ...] | None = define_setting(
        None,
        "Candidates for that 1/ε, in units of the Gram matrices; 0 disconnects the layers. By "
        "default 0, 0.5, 1.5 and 5; for in-sample scores 0.1, 1, 10 and 100.",
        within=(0, 1e6),
    )
    cascade_scores: CascadeScores = define_setting(  # noqa: RUF009
        "held_out", "A layer's output: leave-one-out scores or residuals, or in-sample scores."
    )
    shares: tuple[float, ...] = define_setting(
        (0.7, 0.8, 0.9, 1.0),
        "The fraction of each class, or quintile of the target, in each self-paced round.",
        within=(0.01, 1),
    )
    stopping: Stopping = define_setting(  # noqa: RUF009
        "blend",
        "Select a blend of rounds or one round on inner folds, or stop by the published rule.",
    )
    standard_errors: float = define_setting(
        1.0, "The gain on inner folds that a candidate needs over the first.", within=(0, 100)
    )
    calibration: Literal["affine", "temperature"] = define_setting(
        "affine", "The map from scores to logits, which is fitted on inner folds."
    )
    balance: bool = define_setting(True, "Weight classes by inverse frequency.")
    intercept: bool = define_setting(True, "Fit an unpenalized intercept.")
    inner_folds: int = define_setting(3, "Folds that tune and calibrate.", within=(2, 20))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("ridge", "epsilon", "shares", "cascade_strengths", "covariate_weights"):
            require(getattr(self, name) != (), f"PipelineConfig.{name} needs at least one value.")
        shared = sorted(set(self.confounds) & set(self.covariates))
        require(
            not shared,
            f"The columns {shared} are in both PipelineConfig.confounds, whose effect is removed, "
            "and PipelineConfig.covariates, whose effect is used. Choose one.",
        )

    @property
    def removes_site_means(self) -> bool:
        """Whether site means are subtracted, which ComBat includes."""
        return self.remove_site or self.combat

    CLASSIFICATION_ONLY: ClassVar[tuple[str, ...]] = ("balance", "calibration")
    # Where the paper gives no value, these are the RVFL+ authors' defaults.
    PUBLISHED: ClassVar[dict[str, Any]] = {
        "connectivity": "correlation",
        "normalize_frames": False,
        "autocorrelation": 0.0,
        "combine_views": "concatenated",
        "remove_site": False,
        "weight_edges": False,
        "p_threshold": 0.05,
        "features": 50,
        "unit_rows": False,
        "hidden_gain": 1.0,
        "ridge": (10.0,),
        "epsilon": (1000.0,),
        "cascade_scores": "in_sample",
        "shares": (0.5, 0.6, 0.7, 0.8, 0.9, 1.0),
        "stopping": "published",
        "standard_errors": 0.0,
        "calibration": "temperature",
        "balance": False,
        "intercept": False,
    }
    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = {
        "normalize_frames": False,
        "autocorrelation": 0.0,
        "combine_views": "concatenated",
        "shrink_site_means": False,
        "unit_table_rows": True,
        "ridge": (0.3, 1.0, 3.0),
        "cascade_epsilon": 1000.0,
        "stopping": "held_out",
        "standard_errors": 0.0,
        "calibration": "temperature",
    }
