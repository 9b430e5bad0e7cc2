"""The connectome pipeline against nilearn, scikit-learn, SciPy and mrmrs."""

import tempfile
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from nilearn.connectome import ConnectivityMeasure
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from threadpoolctl import threadpool_limits
from timing import build_input_flags, format_duration, format_row, measure_seconds, run_brainpace

import rvfl_plus
from brainpace import Design
from brainpace.evaluation.cross_validation import (
    Experiment,
    TrainingCallback,
    TrainingSplit,
    compute_covered_seconds,
    record_compilation,
)
from brainpace.runtime.threads import count_usable_cores
from rvfl_plus.data.features import measure_connectivity
from rvfl_plus.study import ConnectomeStudy
from rvfl_plus.synthetic import simulate, write_cohort

warnings.filterwarnings("ignore", module="nilearn")
# With --quick, nilearn runs on this many scans. Each of its iterations is linear in the scans.
QUICK_SCAN_COUNT = 40


def limit_to_fastest_thread_count(series):
    """Give nilearn one BLAS thread or all of them, whichever is faster on a few scans."""

    def time_tangent_space(thread_count):
        with threadpool_limits(thread_count):
            return measure_seconds(lambda: ConnectivityMeasure(kind="tangent").fit(series[:10]))

    return threadpool_limits(min((count_usable_cores(), 1), key=time_tangent_space))


def fit_nilearn_fold(series, y, train, test):
    measure = ConnectivityMeasure(kind="tangent", vectorize=True, discard_diagonal=True)
    model = LogisticRegression().fit(measure.fit_transform([series[i] for i in train]), y[train])
    return model.predict_proba(measure.transform([series[i] for i in test]))


def time_nilearn_study(paths, quick):
    """Return the name and the time of the peer's five folds, from text files."""
    name, scale = "`loadtxt`, nilearn tangent, logistic", 1
    if quick:
        name += f" (extrapolated: one fold of {QUICK_SCAN_COUNT} scans x 5 x {len(paths)}/"
        name += f"{QUICK_SCAN_COUNT})"
        paths, scale = paths[:QUICK_SCAN_COUNT], len(paths) / QUICK_SCAN_COUNT
    series, y = [], np.arange(len(paths)) % 2
    read_duration = measure_seconds(lambda: series.extend(map(np.loadtxt, paths)))
    folds = list(StratifiedKFold(5).split(y, y))[: 1 if quick else 5]
    with limit_to_fastest_thread_count(series):
        fold_durations = [measure_seconds(partial(fit_nilearn_fold, series, y, *f)) for f in folds]
    return {name: scale * (read_duration + 5 * np.mean(fold_durations))}


def time_text_files(quick):
    with tempfile.TemporaryDirectory() as directory:
        table = write_cohort(Path(directory) / "scans", *simulate(884, 200, effect=0.1))
        peer = time_nilearn_study(sorted(table.parent.glob("*.1D")), quick)
        flags = ["rvfl", *build_input_flags(table), "--noreport", "--out"]
        duration = run_brainpace(*flags, Path(directory) / "every").seconds
        work = "`rvfl`, 884 text files of 200 regions, 5 folds, the four default methods"
        yield format_row(work, duration, peer)
        if not quick:
            duration = run_brainpace(*flags, Path(directory) / "one", "--methods", "rvfl").seconds
            yield format_row("The same, `--methods rvfl`", duration, peer)


def time_cascade(scan_count, region_count=200):
    """Compare `spl_cmc` with `rvfl` on one of five folds, with the default settings.

    A fit is the tuning on three inner folds, the final solve and the calibration. The fold's
    features are the preprocessing and the Gram matrices of those four training sets, which all
    methods of a run share. Neither row includes reading, connectivity, compilation or prediction.
    """
    config, methods = rvfl_plus.PipelineConfig(), ["rvfl", "spl_cmc"]
    series, table = simulate(scan_count, region_count, effect=0.1)
    dataset = rvfl_plus.build_dataset(series, table["diagnosis"], sites=table["site"])
    blocks = [measure_connectivity(block, config) for block in dataset.blocks]
    study = ConnectomeStudy(blocks, dataset.cohort, methods, config)
    training = TrainingSplit.from_split(Experiment(study, dataset.cohort).splits[0, 0])
    choices = {}

    def time_fit(method):
        with record_compilation() as spans:
            duration = measure_seconds(
                lambda: choices.update(study.fit(method, training, TrainingCallback()).choices)
            )
        return duration - compute_covered_seconds(spans)

    # The study caches the fold's features, but only the last method's tuning.
    rvfl_with_features, cascade, rvfl = map(time_fit, ("rvfl", "spl_cmc", "rvfl"))
    work = (
        f"`spl_cmc`, one fold of {scan_count:,} connectomes of {region_count} regions, with the "
        f"fold's features (selected strength {choices['cascade_strength']:g})"
    )
    for label, shared in ((work, rvfl_with_features - rvfl), ("The same, without them", 0)):
        durations = cascade + shared, rvfl + shared
        cells = " | `rvfl` | ".join(map(format_duration, durations))
        yield f"| {label} | {cells} | {durations[0] / durations[1]:.1f} times the time |"


def time_paper_recipe(participant_count, repeats):
    import numpy_peer  # It needs mrmrs, which is optional.

    series, y = simulate(participant_count, 116, effect=0.1)[0], np.arange(participant_count) % 2

    def run_comparison(design):
        rvfl_plus.compare(
            series,
            y,
            methods=["spl_cmc"],
            config=rvfl_plus.PipelineConfig.paper(),
            design=design,
            positive=1,
        )

    run_comparison(Design(fold=0))
    duration = measure_seconds(lambda: run_comparison(Design(repeats=repeats)))
    peer_duration = measure_seconds(lambda: numpy_peer.cross_validate(series, y, repeats))
    work = f"Paper recipe, `spl_cmc`, {repeats} x 5-fold, {participant_count:,} participants, warm"
    return format_row(work, duration, {"SciPy, mrmrs, NumPy": peer_duration})


def time_tangent(quick):
    series = simulate(1035, 116)[0]
    duration = measure_seconds(lambda: rvfl_plus.Connectivity("tangent").fit_transform(series))
    count = QUICK_SCAN_COUNT if quick else len(series)
    measure = ConnectivityMeasure(kind="tangent", vectorize=True)
    with limit_to_fastest_thread_count(series):
        peer_duration = measure_seconds(lambda: measure.fit_transform(series[:count]))
    name = "nilearn" + f" (extrapolated: {count} scans x {len(series)}/{count})" * quick
    peer = {name: peer_duration * len(series) / count}
    return format_row("Tangent connectivity, 1,035 x 116 regions", duration, peer)


def generate_rows(quick):
    yield from time_cascade(884)
    yield from time_cascade(5000, 116 if quick else 200)
    yield from time_text_files(quick)
    yield time_tangent(quick)
    if find_spec("mrmrs") is None:
        yield "| Paper recipe, `spl_cmc` | not measured | mrmrs is not installed | | |"
        return
    yield time_paper_recipe(50, 10)
    yield time_paper_recipe(1102, 2 if quick else 10)
