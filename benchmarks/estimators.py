"""Fit and predict with 100 sigmoid or tanh units and direct links, on 30 features."""

from graforvfl import RvflClassifier
from skelm import ELMClassifier
from sklearn.datasets import make_classification
from timing import format_row, time_interleaved

from rvfl_plus import RVFLClassifier

MODELS = {
    "fixed": lambda: RVFLClassifier(ridge=1.0),
    "tuned": RVFLClassifier,
    "GrafoRVFL": lambda: RvflClassifier(100, "sigmoid", "random_uniform", reg_alpha=1.0, seed=0),
    "scikit-elm": lambda: ELMClassifier(alpha=1.0, n_neurons=100, include_original_features=True),
}


def generate_rows(quick):
    for row_count in (500, 10_000, 100_000):
        x, y = make_classification(row_count, 30, n_informative=10, n_classes=3, random_state=0)
        functions = {
            name: lambda m=make, x=x, y=y: m().fit(x, y).predict(x) for name, make in MODELS.items()
        }
        times = time_interleaved(functions, 3 if quick else 7)
        fixed, tuned = times.pop("fixed"), times.pop("tuned")
        yield format_row(
            f"`RVFLClassifier(ridge=1)`, fit and predict, {row_count:,} rows", fixed, times
        )
        yield format_row("The same, tuning its ridge while the peer does not", tuned, times)
